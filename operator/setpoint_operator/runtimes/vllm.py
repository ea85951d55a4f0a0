"""A stock vLLM, with our plugin loaded through its own flags."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from setpoint_engine.core.config import Runtime, SchedulerConfig
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_operator.runtimes.interface import (
    Environment,
    MissingRuntimeError,
    Platform,
    PodFolders,
    PodNeeds,
    as_flags,
)
from setpoint_operator.spec import Spec
from setpoint_operator.spec.deployment import SPECULATION_FLAGS
from setpoint_operator.spec.extra_args import value_in
from setpoint_operator.spec.units import amount
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import Profile
from setpoint_vllm import MIDDLEWARE, SCHEDULER

VERSION = "0.32.0"
CUDA_IMAGE, CPU_IMAGE = f"vllm/vllm-openai:v{VERSION}", f"vllm/vllm-openai-cpu:v{VERSION}"
PROGRAM_VARIABLE = "SETPOINT_VLLM"
_ONE_API_SERVER = "--api-server-count=1"
_WAYS_TO_DIVIDE = ("--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp")
_OWN_FLAGS = (
    f"--scheduler-cls={SCHEDULER}",
    f"--middleware={MIDDLEWARE}",
    "--scheduling-policy=priority",
    _ONE_API_SERVER,
    "--enable-prompt-tokens-details",  # so that usage has the cached tokens
)
_FOR_ADAPTERS = ("--enable-lora", "--max-loras=8")  # before extraArgs, which may say otherwise
_ON_AN_H100, _ON_OTHER_GPUS, _ON_A_CPU = Capacity(1024, 8192), Capacity(256, 2048), Capacity(128, 2048)
_CPU_CACHE_GIB = 4
_ORIGINS = TypeAdapter(list[str])


class Vllm:
    program = "vllm"
    check_program = "python3"
    needs_plugin = True
    refusal_codes: tuple[int, ...] = (1, 2)

    def pod_needs(self, spec: Spec, platform: Platform) -> PodNeeds:
        return PodNeeds(
            CUDA_IMAGE if spec.resources.gpus else CPU_IMAGE,
            fetch_image=platform.cpu_image,
            host="::" if platform.is_ipv6 else "0.0.0.0",
            flags=_for_another_tokenizer(spec) if self.can_pin(spec) else (),
            commit_flag="--revision",
            shared_memory=True,
            writes_tmp=True,
            security={"runAsGroup": 0},  # its image supports any user who is in that group
        )

    def can_pin(self, spec: Spec) -> bool:
        """vLLM would look for the model's commit in the config's repository too, or on the other hub."""
        config = value_in(spec.engine.extra_args, "--hf-config-path") or spec.model
        is_modelscope = any(
            each.name == "VLLM_USE_MODELSCOPE" and (each.value or "").lower() in ("true", "1")
            for each in spec.pod.env or ()
        )
        return spec.is_on_hub and not is_modelscope and (config == spec.model or config.startswith("/"))

    def always_drafts(self, spec: Spec) -> bool:
        flags = spec.engine.extra_args or ()
        return bool(spec.engine.speculative) or any(each.startswith(SPECULATION_FLAGS) for each in flags)

    def allowed_origins(self, spec: Spec) -> list[str]:
        try:
            return _ORIGINS.validate_json(value_in(spec.engine.extra_args, "--allowed-origins") or '["*"]')
        except ValueError:  # vLLM will refuse it, and say why
            return []

    def fixed_at_start(self, spec: Spec) -> object:
        engine = spec.engine
        return [
            engine.capacity.given,
            engine.knobs.get(Knob.MEMORY),
            _draft_length(spec),
            spec.adapters is None,
        ]

    def local_program(self) -> list[str]:
        named = os.environ.get(PROGRAM_VARIABLE)
        if found := shutil.which(named or self.program):
            return [found]
        problem = (
            f"{PROGRAM_VARIABLE} is {named}, which isn't a program" if named else "there is no `vllm` on PATH"
        )
        raise MissingRuntimeError(
            f"runtime: vllm needs vLLM, and {problem}. For a GPU, install it in an environment of its own:\n"
            f"  python3 -m venv vllm && vllm/bin/pip install vllm=={VERSION}\n"
            f"  export {PROGRAM_VARIABLE}=$PWD/vllm/bin/vllm\n"
            "For a CPU, see https://docs.vllm.ai/en/latest/getting_started/installation/cpu"
        )

    def arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        engine = spec.engine
        # vLLM sizes its memory by these two, so where none is given it is left to choose for the device.
        sequences, tokens = engine.capacity.given
        flags = {
            "max-num-seqs": sequences,
            "max-num-batched-tokens": tokens,
            "gpu-memory-utilization": engine.knobs.get(Knob.MEMORY),
            "dtype": engine.dtype if engine.dtype != "auto" else None,
            "max-model-len": engine.max_model_len,
            "revision": spec.source.revision,
            "served-model-name": spec.served_name if folder else spec.served_model_name,
            "tensor-parallel-size": engine.tensor_parallel_size if engine.tensor_parallel_size > 1 else None,
            "speculative-config": _speculative_config(spec),
            **_across_nodes(spec),
        }
        extra = [*(() if spec.adapters is None else _FOR_ADAPTERS), *(engine.extra_args or ())]
        if spec.source.revision and self.can_pin(spec):
            extra += _for_another_tokenizer(spec)
        return self.by_hand(folder or spec.model, [*extra, *listening, *as_flags(flags)])

    def local_check_program(self) -> list[str]:
        """Its own environment's Python. With ours, the check does what it can without vLLM."""
        python = Path(self.local_program()[0]).resolve().with_name(self.check_program)
        return [str(python) if python.is_file() else sys.executable]

    def check_arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        flags = [*listening, *as_flags({"revision": spec.source.revision})]
        return [
            "-m",
            "setpoint_vllm.check",
            *flags,
            folder or spec.model,
            "--",
            *(spec.engine.extra_args or ()),
        ]

    def by_hand(self, model: str, flags: Sequence[str]) -> list[str]:
        return ["serve", model, *flags, *_OWN_FLAGS]

    def environment(self, spec: Spec, folders: PodFolders | None) -> Environment:
        defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "620"}
        if folders:
            # Its image has no entry for our user, so nothing can look up a name or a home.
            defaults |= {"HOME": f"{folders.scratch}/", "TMPDIR": folders.scratch, "USER": "setpoint"}
            defaults["FLASHINFER_WORKSPACE_BASE"] = folders.scratch
            if folders.cache:  # what it compiles at start is worth keeping too
                defaults["VLLM_CACHE_ROOT"] = f"{folders.cache}/vllm"
        else:
            defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        is_sized = Knob.MEMORY in spec.engine.knobs or value_in(
            spec.engine.extra_args, "--kv-cache-memory-bytes"
        )
        if not (is_sized or (folders and spec.resources.gpus)):
            defaults["VLLM_CPU_KVCACHE_SPACE"] = str(_cpu_cache_gib(spec))
        # That front end would skip the plugin, and with it the check on who may come in.
        return Environment(defaults, {"VLLM_USE_RUST_FRONTEND": "0"})

    def policy(self, spec: Spec, reported: Knobs | None) -> Policy:
        policy = replace(spec.policy().without(Knob.SPECULATION), set_at_start=frozenset({Knob.MEMORY}))
        if reported is None:  # it is another subject, so that nothing is kept from these stand-ins
            return replace(policy, defaults=None, subject=f"{policy.subject} (starting)")
        sequences, tokens = spec.engine.capacity.given
        capacity = Capacity(sequences or reported.max_num_seqs, tokens or reported.max_num_batched_tokens)
        share = spec.engine.knobs.get(Knob.MEMORY, reported.gpu_memory_utilization)
        return replace(policy, capacity=capacity, defaults=capacity.in_full(share))

    def supposed_config(self, profile: Profile) -> SchedulerConfig:
        on_a_gpu = _ON_AN_H100 if "H100" in profile.hardware else _ON_OTHER_GPUS
        return replace(
            profile.config,
            runtime=Runtime.VLLM,
            capacity=_ON_A_CPU if profile.on_cpu else on_a_gpu,
            schedules_ahead=not profile.on_cpu,
            chunks_lone_prompts=False,
        )


def knobs_as_flags(knobs: Knobs) -> str:
    chunk = knobs.chunk_size if knobs.chunk_size < knobs.max_num_batched_tokens else 0
    return (
        f"--max-num-seqs={knobs.max_num_seqs} --max-num-batched-tokens={knobs.max_num_batched_tokens}"
        f" --long-prefill-token-threshold={chunk}"
    )


def as_worker(arguments: Sequence[str]) -> list[str]:
    """Of any pod of a group but the first, which alone serves HTTP."""
    return [*(each for each in arguments if each != _ONE_API_SERVER), "--headless"]


def _across_nodes(spec: Spec) -> dict[str, int | None]:
    """The devices that tensor parallelism leaves become stages, unless extraArgs divide them."""
    if spec.nodes == 1:
        return {}
    is_divided = any(value_in(spec.engine.extra_args, flag) for flag in _WAYS_TO_DIVIDE)
    stages = spec.nodes * max(1, int(spec.resources.gpus)) // spec.engine.tensor_parallel_size
    return {"nnodes": spec.nodes, "pipeline-parallel-size": None if is_divided or stages < 2 else stages}


def _for_another_tokenizer(spec: Spec) -> list[str]:
    """Unless told, vLLM takes the model's revision for the tokenizer's too."""
    tokenizer, revision = (
        value_in(spec.engine.extra_args, flag) for flag in ("--tokenizer", "--tokenizer-revision")
    )
    return [] if revision or tokenizer in (None, spec.model) else ["--tokenizer-revision=main"]


def _cpu_cache_gib(spec: Spec) -> int:
    """By default, vLLM on a CPU wants nearly all of the machine's memory."""
    limit = spec.resources.limits.get("memory")
    return max(1, int(amount(limit) / 4 / 2**30)) if limit else _CPU_CACHE_GIB


def _draft_length(spec: Spec) -> float:
    return spec.engine.knobs.get(Knob.SPECULATION, Knob.SPECULATION.default) if spec.engine.speculative else 0


def _speculative_config(spec: Spec) -> str | None:
    """vLLM fixes the length of its drafts at start, and takes no 0."""
    drafts, tokens = spec.engine.speculative, _draft_length(spec)
    return drafts.as_config(num_speculative_tokens=tokens) if drafts and tokens else None
