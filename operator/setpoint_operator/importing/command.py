"""Reads a vLLM command line into a draft."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Self

from setpoint_operator.importing.draft import Draft
from setpoint_operator.importing.shell import UNKNOWN, Command, Variables, commands_in
from setpoint_operator.manifest import ManifestError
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
    **dict.fromkeys(("--node-rank", "--master-addr", "--master-port"), "for several pods, set spec.nodes"),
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
NO_KEY = (
    "anyone who reaches the Service can then use the model. Put the key in a Secret, and set spec.tenants"
)
_OF_A_GROUP = ("--nnodes", "-n", "--node-rank", "-r", "--master-addr", "--master-port", "--headless")
_LISTS = ("--served-model-name", "--api-key", "--lora-modules", "--ignore-patterns", "--logits-processors")
_SWITCH = re.compile("--(enable-|disable-|no-|enforce-|trust-|skip-|async-).*")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")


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
    exported: Mapping[str, str]
    folder: str | None = None  # that its script goes to

    @classmethod
    def find(cls, words: Sequence[str], variables: Variables) -> Self | None:
        commands = list(_commands_in(Command(list(words)), variables))
        found = [(each, start) for each in commands if (start := _start_of_arguments(each.words))]
        if not found:
            return None
        command, start = found[0]
        if len(found) > 1 or command.is_fallback:
            raise ManifestError("the container's script runs vLLM twice, or only after `||`; give it plainly")
        launchers = [each for each in command.words[: start - 2][:1] if not re.search("python|^exec$", each)]
        others = [each.words[0] for each in commands if each is not command and each.words[0] != "set"]
        assigned = dict(each.split("=", 1) for each in command.words[:start] if re.match(r"\w+=", each))
        folder = next((each.words[-1] for each in reversed(commands) if each.words[0] == "cd"), None)
        return cls(
            *_read(command.words[start:]), launchers + others, {**command.exported, **assigned}, folder
        )

    def value_of(self, name: str) -> str | None:
        return next(
            (each.values[0] for each in reversed(self.flags) if each.name == name and each.values), None
        )

    def with_config(self, settings: Mapping[str, object]) -> Self:
        """Those of its --config file, which its own flags overrule."""
        model, flags = _read([word for each in settings.items() for word in _as_words(*each)])
        own = [each for each in self.flags if each.name != "--config"]
        kept = [each for each in flags if each.name not in {flag.name for flag in own}]
        return replace(self, model=self.model or model, flags=[*kept, *own])

    def draft(self, name: str | None = None, *, model: str | None = None) -> Draft:
        if not self.model:
            raise ManifestError(
                "the vLLM command names no model for certain; put it right after `serve`. "
                "A --config file is read only from a ConfigMap in the same file"
            )
        if re.search(f"[${UNKNOWN}]", self.model):
            shown = self.model.replace(UNKNOWN, "$")
            raise ManifestError(f"the model is {shown}, a variable whose value isn't in the file")
        draft = Draft(model or self.model, name)
        if model:
            draft.set("servedModelName", self.model, "the model's name")
        if self.around:
            draft.leave_out(
                f"beside vLLM, the command has {', '.join(self.around)}",
                "put what it needs in pod.initContainers",
            )
        return draft

    def add_flags(self, draft: Draft) -> None:
        # A budget comes before the knobs that it limits.
        for flag in sorted(self.flags, key=lambda each: each.name != "--max-num-batched-tokens"):
            _add_flag(flag, draft)
        if draft.get("engine.capacity"):
            draft.to_check.append(
                "engine.capacity keeps vLLM's memory as it was, and the tuner can't go past it. "
                "To give it room, raise that, or remove it for vLLM's default"
            )


def _as_words(name: str, value: object) -> list[str]:
    if value is False and name.startswith(("enable-", "async-")):  # these may be on by default
        return [f"--no-{name}"]
    if isinstance(value, bool) or value == []:
        return [f"--{name}"] if value else []
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(each if isinstance(each, str) else json.dumps(each) for each in values)]


def _add_flag(flag: Flag, draft: Draft) -> None:
    value = flag.values[0] if flag.values else ""
    if draft.get("nodes") and flag.name in _OF_A_GROUP:  # the operator gives these
        return
    if draft.get("nodes") and (flag.name, value) == ("--distributed-executor-backend", "ray"):
        draft.leave_out("Ray", "a group runs on vLLM's own executor")
    elif why := _LEFT_OUT.get(written := flag.words[0].partition("=")[0].replace("_", "-")):
        draft.leave_out(written, why)
    elif flag.name == "--api-key":
        if not draft.get("tenants"):
            draft.leave_out(flag.name, NO_KEY)
        elif flag.values[1:]:
            draft.leave_out(
                f"all but the first key of {flag.name}", "give each a tenant, or a line in that Secret"
            )
    elif any(UNKNOWN in each for each in flag.words):
        draft.leave_out(
            flag.name.replace(UNKNOWN, "$"),
            "only a running pod knows its value, so any flag or key in it is lost",
        )
    elif flag.name in ("--nnodes", "-n") and value != "1":
        draft.wont_start.append(f"{flag.name} {value} spreads a replica over several pods; set spec.nodes")
    else:
        _carry_over(flag, value, draft)


def _carry_over(flag: Flag, value: str, draft: Draft) -> None:
    if flag.name in _NUMBERS:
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


def _commands_in(command: Command, variables: Variables) -> Iterator[Command]:
    """Itself, unless it hands a script to a shell. `env` and `exec` are seen through."""
    words, exported = list(command.words), dict(command.exported)
    while words and PurePosixPath(words[0]).name in ("env", "exec"):
        words.pop(0)
        while words and re.match(r"\w+=", words[0]):
            name, _, exported[name] = words.pop(0).partition("=")
    shells = (index for index, word in enumerate(words) if PurePosixPath(word).name in _SHELLS)
    flags = range(next(shells, len(words)) + 1, len(words) - 1)
    at = next((index + 1 for index in flags if re.fullmatch("-[a-z]*c[a-z]*", words[index])), None)
    if at is None:
        yield from [replace(command, words=words, exported=exported)] if words else []
        return
    numbered = {str(number): word for number, word in enumerate(words[at + 1 :])}
    variables = replace(variables, values=variables.values | exported)
    for each in commands_in(
        words[at], replace(variables, values=variables.values | numbered), words[at + 2 :]
    ):
        inner = Command(each.words, exported | dict(each.exported), command.is_fallback or each.is_fallback)
        yield from _commands_in(inner, variables)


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
    models = first.values or [each.values[0] for each in flags if each.name == "--model" and each.values][-1:]
    for flag in flags:
        taken = 0 if _SWITCH.fullmatch(flag.name) and "=" not in flag.words[0] else 1
        while len(flag.values) > taken and flag.name not in _LISTS and _may_stand_alone(flag, models):
            word = flag.words.pop()
            flag.values.pop()
            if models:
                flags.append(Flag(word, [word]))
            else:
                models = [word]
    flags += [Flag(word, [word]) for word in models[1:] if UNKNOWN in word]
    return models[0] if models else None, [each for each in flags if each.name != "--model"]


def _may_stand_alone(flag: Flag, models: Sequence[str]) -> bool:
    """Whether its last word is no value of its own, but the model, or more flags from a variable."""
    word = flag.values[-1]
    if models:
        return word.startswith(UNKNOWN)
    is_sure = flag.name in OWNED_FLAGS or "=" in flag.words[0] or _SWITCH.fullmatch(flag.name)
    return bool(is_sure or re.fullmatch(r"[\w.-]*(/[\w.-]+)+", word))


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
