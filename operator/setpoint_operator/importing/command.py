"""Reads a vLLM command line into a draft."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Self

from setpoint_operator.importing.draft import Draft
from setpoint_operator.manifest import ManifestError, parse_spec
from setpoint_operator.spec.extra_args import OWNED_FLAGS, owned_flag

_NUMBERS = {
    "--max-num-seqs": ("engine.capacity.maxNumSeqs", "engine.maxNumSeqs"),
    "--max-num-batched-tokens": ("engine.capacity.maxNumBatchedTokens", "engine.maxNumBatchedTokens"),
    "--long-prefill-token-threshold": ("engine.chunkSize",),
    "--gpu-memory-utilization": ("engine.gpuMemoryUtilization",),
    "--device-memory-utilization": ("engine.gpuMemoryUtilization",),
    "--max-model-len": ("engine.maxModelLen",),
    "--tensor-parallel-size": ("engine.tensorParallelSize",),
    "-tp": ("engine.tensorParallelSize",),
}
_WORDS = {
    "--served-model-name": "servedModelName",
    "--revision": "source.revision",
    "--dtype": "engine.dtype",
}
_DTYPES = {"half": "float16", "float": "float32"}
_SCALES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_LEFT_OUT = {
    "--hf-token": "put the token in a Secret, and set spec.source.tokenSecretRef",
    "--download-dir": "to keep downloads, set spec.source.cacheClaimName",
    **dict.fromkeys(
        (
            *("--swap-space", "--disable-log-requests", "--guided-decoding-backend", "--preemption-mode"),
            *("--device", "--task", "--num-scheduler-steps", "--rope-scaling", "--use-v2-block-manager"),
            *("--max-seq-len-to-capture", "--disable-frontend-multiprocessing", "--enable-reasoning"),
            *("--speculative-model", "--num-speculative-tokens"),
        ),
        "today's vLLM has no such flag",
    ),
}
_LISTS = ("--served-model-name", "--api-key")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
_OPERATORS = set("&|;<>\n")


@dataclass
class Flag:
    name: str  # in full, if it is one of ours
    words: list[str]  # as written
    values: list[str] = field(default_factory=list)


@dataclass
class VllmCommand:
    model: str | None
    flags: list[Flag]
    around: list[str]  # what else its shell would run

    @classmethod
    def find(cls, words: Sequence[str]) -> Self | None:
        commands = _commands_in(words)
        for command in commands:
            if (start := _start_of_arguments(command)) is not None:
                before = [each for each in command[:start] if "=" in each]  # variables set for it
                others = [each[0] for each in commands if each is not command]
                return cls(*_read(command[start:]), [each.partition("=")[0] for each in before] + others)
        return None

    def draft(self, name: str | None = None, *, model: str | None = None) -> Draft:
        if not self.model:
            raise ManifestError("the vLLM command names no model, and a --config file isn't read")
        draft = Draft(model or self.model, name)
        if model:
            draft.set("servedModelName", self.model, "the model's name")
        if self.around:
            draft.leave_out(f"beside vLLM, the command has {', '.join(self.around)}", "pods run vLLM alone")
        return draft

    def add_flags(self, draft: Draft) -> None:
        # A budget comes before the knobs that it limits.
        for flag in sorted(self.flags, key=lambda each: each.name != "--max-num-batched-tokens"):
            _add_flag(flag, draft)
        if draft.get("engine.capacity") and not any(parse_spec(draft.spec).engine.capacity.given):
            draft.to_check.append("this engine.capacity counts as not set; make its maxNumSeqs 1025")
        elif draft.get("engine.capacity"):
            draft.to_check.append(
                "engine.capacity keeps vLLM's memory as it was, and the tuner can't go past it. "
                "To give it room, raise that, or remove it for vLLM's default"
            )


def _add_flag(flag: Flag, draft: Draft) -> None:
    value = flag.values[0] if flag.values else ""
    if why := _LEFT_OUT.get(written := flag.words[0].partition("=")[0].replace("_", "-")):
        draft.leave_out(written, why)
    elif any(re.search(r"\$[({A-Za-z_]", each) for each in flag.values):
        draft.leave_out(flag.name, "its value comes from a variable that isn't in the file")
    elif flag.name in _NUMBERS:
        is_default = value.lower() in ("auto", "-1") or (value == "0" and "threshold" in flag.name)
        if is_default and value != "0":
            draft.leave_out(f"{flag.name} {value}", "give engine.maxModelLen a number that fits")
        for path in () if is_default else _NUMBERS[flag.name]:
            draft.set(path, _as_number(value), f"{flag.name} {value}")
    elif flag.name in _WORDS:
        draft.set(
            _WORDS[flag.name], _DTYPES.get(value, value) if flag.name == "--dtype" else value, flag.name
        )
        if flag.values[1:]:
            draft.leave_out(f"{flag.name} {' '.join(flag.values[1:])}", "it takes one value")
    elif flag.name in OWNED_FLAGS:
        draft.leave_out(flag.name, OWNED_FLAGS[flag.name])
    else:
        draft.extend("engine.extraArgs", flag.words, flag.name)


def _as_number(text: str) -> float | str:
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])|(\d{1,9})", text):
        return int(float(match[1] or match[3]) * _SCALES[match[2] or ""])
    with suppress(ValueError):
        return float(text)
    return text


def _commands_in(words: Sequence[str]) -> list[list[str]]:
    """One, unless it hands a script to a shell."""
    flags = [index for index, word in enumerate(words[:-1]) if re.fullmatch("-[a-z]*c[a-z]*", word)]
    if not (flags and PurePosixPath(words[0]).name in _SHELLS):
        return [list(words)]
    script = re.sub(r"(?m)^\s*#.*$", "", words[flags[0] + 1]).replace("\\\n", " ")
    reader = shlex.shlex(script, posix=True, punctuation_chars="".join(_OPERATORS))
    reader.whitespace, reader.whitespace_split, reader.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in reader:
            if not (word and set(word) <= _OPERATORS):
                commands[-1].append(word)
                continue
            if word[0] == ">" and commands[-1][-1:] == ["2"]:  # as in 2>&1
                commands[-1].pop()
            commands.append([])
    except ValueError as error:
        raise ManifestError(f"the container's script can't be read: {error}") from None
    return [command for command in commands if command]


def _start_of_arguments(words: Sequence[str]) -> int | None:
    for index, word in enumerate(words):
        if word.startswith("vllm.entrypoints.") and word.endswith("api_server"):
            return index + 1
        is_command = PurePosixPath(word).name == "vllm" or word == "vllm.entrypoints.cli.main"
        if is_command and words[index + 1 : index + 2] == ["serve"]:
            return index + 2
    return None


def _read(arguments: Sequence[str]) -> tuple[str | None, list[Flag]]:
    first, *flags = _grouped(arguments)
    models = first.values or [each.values[0] for each in flags if each.name == "--model" and each.values]
    for flag in flags:  # it may be among them, or after them
        takes_one = flag.name in OWNED_FLAGS or "=" in flag.words[0]
        may_hold_it = flag is flags[-1] or (takes_one and flag.name not in _LISTS)
        if not models and may_hold_it and len(flag.values) > takes_one:
            models = [flag.values.pop()]
            flag.words.pop()
    return models[-1] if models else None, [each for each in flags if each.name != "--model"]


def _grouped(arguments: Sequence[str]) -> Iterator[Flag]:
    """First comes a nameless one, with whatever is before the flags."""
    flag = Flag("", [])
    for word in arguments:
        if word.startswith("-") and not word[1:2].isdigit():
            yield flag
            name, equals, value = word.partition("=")
            flag = Flag(owned_flag(name) or name.replace("_", "-"), [word], [value] if equals else [])
        else:
            flag.words.append(word)
            flag.values.append(word)
    yield flag
