"""The rows that set the engine against its peers, the memory's bandwidth and its own 16 bits."""

import time
from functools import partial
from pathlib import Path

from benchmarks.speed import perplexities
from benchmarks.speed.contestants import LLAMA_FLAGS, TORCH_DTYPE, folder_of, llama_cpp, ours, vllm
from benchmarks.speed.table import Row, Side, constant
from testkit import hardware
from testkit.processes import running

LOSS = "times the perplexity at 16 bits"


def rows(setup):
    yield from _against_vllm(setup, "vllm", "large", setup.model, {"chat": 1.4, "rag": 1.4})
    yield from _against_vllm(setup, "vllm-small", "small", setup.small_model, {"chat": 1.6, "rag": 1.4})
    large = partial(ours, setup, setup.model)

    limit = Side("memory", partial(_bandwidth_limit, setup))
    yield Row("bandwidth", "large", "`single`, 16 bits", "memory bandwidth", large("single"), (limit,), 0.85)
    for name in ("chat", "rag"):
        narrow = large(name, "--quantization", "int8")
        yield Row(f"int8-{name}", "large", f"`{name}`, int8", "ours at 16 bits", narrow, (large(name),), 1.5)
    for name, target in {"single": 1.1, "chat": 2}.items():
        settings = tuple(llama_cpp(setup, name, "Q4_0", flags) for flags in LLAMA_FLAGS)
        narrow = large(name, "--quantization", "int4")
        yield Row(f"int4-{name}", "int4", f"`{name}`, int4", "llama.cpp's Q4_0", narrow, settings, target)

    q4_0 = Side("llama.cpp Q4_0", lambda: _loss(partial(perplexities.llama_cpp, setup), "BF16", "Q4_0"))
    for name, against, theirs in [
        ("int8", "1% more", constant(1.01, LOSS)),
        ("int4", "llama.cpp's Q4_0", q4_0),
    ]:
        side = Side(f"ours {name}", partial(_loss, partial(perplexities.ours, setup), None, name))
        yield Row(
            f"perplexity-{name}", "perplexity", name, against, side, (theirs,), 1, LOSS, True, is_exact=True
        )

    start = Side("our start", partial(_seconds_to_ready, setup))
    yield Row("start", "start", "A cached model is ready", "10 s", start, (constant(10, "s"),), 1, "s", True)


def _against_vllm(setup, prefix, group, model, targets):
    against = f"vLLM {setup.vllm_flags or f'compiled, in {TORCH_DTYPE}'}"
    for name, target in targets.items():
        work = f"`{name}`, {Path(model).name}"
        row = partial(Row, group=group, work=work, against=against, ours=ours(setup, model, name))
        theirs = (vllm(setup, model, name),)
        yield row(f"{prefix}-{name}", theirs=theirs, target=target)
        yield row(
            f"{prefix}-{name}-first", theirs=theirs, target=1, unit="s to a first token", less_is_better=True
        )


def _bandwidth_limit(setup):
    """Each token reads every weight once."""
    weights = sum(path.stat().st_size for path in folder_of(setup.model).glob("model*.safetensors"))
    bandwidth = hardware.read_bandwidth(setup.threads)
    return {"tokens/s": bandwidth / weights, "GB/s": bandwidth / 1e9}


def _loss(perplexity, wide, narrow):
    before, after = perplexity(wide), perplexity(narrow)
    return {LOSS: after / before, "before": before, "after": after}


def _seconds_to_ready(setup):
    folder_of(setup.model)
    began = time.perf_counter()
    with running("serve", setup.model, "--device", "cpu", "--threads", setup.threads):
        return {"s": time.perf_counter() - began}
