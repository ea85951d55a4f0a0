"""The rows for the small model against llama.cpp and Transformers, and for Granite against vLLM."""

from dataclasses import replace

from benchmarks.speed.contestants import LLAMA_FLAGS, llama_cpp, ours, transformers, vllm
from benchmarks.speed.table import Row

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def rows(setup):
    small = replace(setup, model=setup.small_model)
    for name, target in {"chat": 1.5, "rag": 1.2, "single": 1}.items():
        for prefix, flags, kinds, least in [
            ("llama", (), ("F16", "BF16"), target),
            ("llama-q8", ("--quantization", "int8"), ("Q8_0",), 1),
        ]:
            theirs = tuple(llama_cpp(small, name, kind, each) for kind in kinds for each in LLAMA_FLAGS)
            side = ours(small, small.model, name, *flags)
            yield Row(
                f"{prefix}-{name}", prefix, f"`{name}`, the small model", "llama.cpp", side, theirs, least
            )
    for batching, target in {"static": 5.7, "continuous": 3}.items():
        side, theirs = ours(small, small.model, "chat"), transformers(small, "chat", batching)
        yield Row(
            f"transformers-{batching}",
            "transformers",
            "`chat`, the small model",
            theirs.name,
            side,
            (theirs,),
            target,
        )
    side, theirs = (engine(setup, GRANITE, "chat") for engine in (ours, vllm))
    yield Row("vllm-experts", "experts", "`chat`, Granite", "vLLM", side, (theirs,), 1.5)
