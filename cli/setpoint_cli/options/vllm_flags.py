"""Reads a vLLM command line as one of ours, or says what to do about each flag that has no match here."""

import json
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import takewhile

from setpoint_cli.support import CommandError

_SPECULATION = "--speculative-config"
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-sc": _SPECULATION,
}
# Switches that change no answer here, and why. They are dropped, with a note.
NEEDLESS = {
    "--trust-remote-code": "a checkpoint's code is never run",
    "--disable-log-requests": "requests are never logged",
    "--no-enable-log-requests": "requests are never logged",
    "--disable-uvicorn-access-log": "requests are never logged",
    "--disable-log-stats": "statistics are only at /metrics",
    "--enable-prompt-tokens-details": "usage always has them",
    "--disable-custom-all-reduce": "ranks use only NCCL or gloo",
    "--enable-auto-tool-choice": "a model whose template has tools always takes them",
    "--enable-tokenizer-info-endpoint": "/tokenizer_info is always there",
}
# The same, for flags that take a value.
_NEEDLESS_SETTINGS = {
    "--uvicorn-log-level": "requests are never logged",
    "--max-log-len": "requests are never logged",
    **dict.fromkeys(("--max-loras", "--max-cpu-loras", "--max-lora-rank"), "only memory limits adapters"),
}
# Values that ask for what the engine does anyway. These are dropped too.
ALREADY_SO = {
    "--max-model-len": ("auto", "-1"),
    "--pipeline-parallel-size": ("1",),
    "--data-parallel-size": ("1",),
    "--distributed-executor-backend": ("mp",),
    "--kv-cache-dtype": ("auto",),
    "--load-format": ("auto", "safetensors"),
    "--tokenizer-mode": ("auto",),
    "--generation-config": ("auto",),
    "--scheduling-policy": ("priority",),
}
_IN_THE_CHECKPOINT = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors")
_OR_VLLM = "; to have vLLM do it, set `runtime: vllm` in a manifest"
_ADVICE = {
    "--config": "give its settings as flags, or write a manifest for `setpoint up`",
    "--data-parallel-size": "set spec.replicas in a manifest, for `setpoint up` or a cluster",
    "--enforce-eager": "remove it; a GPU always decodes through CUDA graphs, and a CPU has none",
    "--exclude-tools-when-tool-choice-none": "leave `tools` out of those requests",
    "--speculative-model --spec-method --spec-model --spec-tokens": "give it in --speculative-config",
    "--seed": "send `seed` with each request",
    "--scheduling-policy": "remove it; requests of equal `priority` are first come, first served",
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token": "set HF_TOKEN",
    "--guided-decoding-backend --structured-outputs-config": "remove it; structured outputs always work",
    "--ssl-keyfile --ssl-certfile --allowed-origins --root-path": "leave that to a proxy in front",
    "--enable-log-requests": "remove it; requests are never logged",
}
# What vLLM can do and this engine can't.
_MISSING = {
    "--pipeline-parallel-size --distributed-executor-backend": (
        "only --tensor-parallel-size divides a model, on one machine"
    ),
    "--enable-expert-parallel": "ranks divide each expert, and don't share out whole ones",
    "--generation-config --override-generation-config": (
        "defaults come from the model's generation_config.json; send others with each request"
    ),
    "--tokenizer --tokenizer-mode --chat-template --load-format --hf-overrides --rope-scaling": (
        "serve a folder with the safetensors, config.json, tokenizer.json and chat_template.jinja you want"
    ),
    "--kv-cache-dtype": "the KV cache has the precision of --dtype",
    "--cpu-offload-gb": "weights stay on the device",
    "--tool-parser-plugin --reasoning-parser-plugin": "only the built-in formats are read",
    "--task --runner --limit-mm-per-prompt": "only text generation is served",
}
LACKING = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}
LACKING |= {flag: advice + _OR_VLLM for flags, advice in _MISSING.items() for flag in flags.split()}
_VLLMS = {"--model", *NEEDLESS, *_NEEDLESS_SETTINGS, *ALREADY_SO, *LACKING}


def translate(arguments: Sequence[str], ours: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """Our arguments, and notes on those that were dropped. All that we lack is refused at once.

    Without `ours`, the flags that the command takes, one that isn't known here is left for it to judge.
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    first = list(takewhile(lambda word: not _is_flag(word), arguments[:end]))
    models, kept, notes, problems, known = first, list[str](), [], [], {*ours, *_VLLMS}
    for flag, values, as_given in _joining_keys(_flags(arguments[len(first) : end], known)):
        if flag == "--model" and values:
            models = [*models, *values]
        elif reason := NEEDLESS.get(flag) or _NEEDLESS_SETTINGS.get(flag):
            notes.append(f"{flag} isn't needed: {reason}.")
            kept += values[flag in _NEEDLESS_SETTINGS :]  # what the flag doesn't take is the model
        elif values and values[0] in ALREADY_SO.get(flag, ()):
            notes.append(f"{flag} {values[0]} isn't needed: it is the default.")
            kept += values[1:]
        elif flag == "--quantization" and values and values[0] in _IN_THE_CHECKPOINT:
            notes.append(
                f"{flag} {values[0]} isn't needed: the checkpoint's config.json says how it is stored."
            )
            kept += values[1:]
        elif problem := _problem(flag, values, has_model=bool(models)):
            problems.append(problem)
        elif ours and flag not in known:
            problems.append(_unknown(flag, known))
        elif flag == "--lora-modules" and values:  # it takes several, and may be followed by the model
            modules = values[:1] + list(takewhile(lambda word: "=" in word or "{" in word, values[1:]))
            kept += [*(f"{flag}={each}" for each in modules), *values[len(modules) :]]
        else:
            kept += as_given
    if problems:
        raise CommandError("\nerror: ".join(problems))
    return [*models, *kept, *arguments[end:]], notes


def _problem(flag: str, values: list[str], *, has_model: bool) -> str | None:
    if advice := LACKING.get(flag.partition(".")[0]):  # --hf-overrides.rope_theta
        return f"vLLM's {flag} has no match here: {advice}"
    if flag == "--quantization" and values and values[0] not in ("none", "int8", "int4"):
        return (
            "--quantization takes only int8 or int4, which round an unquantized checkpoint as it loads on a "
            "CPU; one that is already quantized needs no flag" + _OR_VLLM
        )
    if flag == "--api-key" and has_model and len(values) > 1:  # or the rest could be listed as model names
        return "--api-key takes one key; for several, set spec.tenants in a manifest"
    return None


def _unknown(flag: str, known: set[str]) -> str:
    if longer := _starting_with(flag, known):
        return f"{flag} could be {' or '.join(longer)}; spell it out"
    guess = "".join(f" (did you mean {each}?)" for each in get_close_matches(flag, known, n=1, cutoff=0.8))
    return f"{flag} isn't a flag here{guess}{_OR_VLLM}"


def _starting_with(flag: str, known: set[str]) -> list[str]:
    return sorted(each for each in known if flag.startswith("--") and each.startswith(flag))


def _flags(arguments: Sequence[str], known: set[str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each flag in its long spelling, its values up to the next flag, and both as arguments."""
    position = 0
    while position < len(arguments):
        name, equals, attached = arguments[position].partition("=")
        flag = name.replace("_", "-") if name.startswith("--") else _SHORT.get(name, name)
        if len(longer := _starting_with(flag, known)) == 1:  # as vLLM's argparse takes a prefix
            flag = longer[0]
        position += 1
        # A key may start with a dash.
        start = position + (flag == "--api-key" and not equals)
        rest = [*arguments[position:start], *takewhile(lambda word: not _is_flag(word), arguments[start:])]
        position += len(rest)
        yield flag, [attached] * bool(equals) + rest, [flag + equals + attached, *rest]


def _joining_keys(
    flags: Iterator[tuple[str, list[str], list[str]]],
) -> Iterator[tuple[str, list[str], list[str]]]:
    """vLLM takes a JSON flag one key at a time too, as in `--speculative-config.method ngram`."""
    keys: dict[str, object] = {}
    after: list[str] = []
    for flag, values, as_given in flags:
        name, _, key = flag.partition(".")
        if key and values and _SHORT.get(name, name) == _SPECULATION:
            keys[key.replace("-", "_")] = int(values[0]) if values[0].isdecimal() else values[0]
            after += values[1:]
        else:
            yield flag, values, as_given
    if keys:
        yield _SPECULATION, [json.dumps(keys), *after], [_SPECULATION, json.dumps(keys), *after]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()
