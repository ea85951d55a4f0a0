"""Our own engine."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from setpoint_engine.core.config import Runtime, SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_operator.runtimes.interface import Environment, Platform, PodFolders, PodNeeds, as_flags
from setpoint_operator.spec import Spec
from setpoint_operator.spec.units import amount
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import Profile

SETPOINT = [sys.executable, "-P", "-m", "setpoint_cli"]  # -P keeps the working folder off its import path
_MOST_THREADS = 1024


class Bundled:
    program = check_program = "setpoint"
    needs_plugin = False
    refusal_codes: tuple[int, ...] = (2,)

    def pod_needs(self, spec: Spec, platform: Platform) -> PodNeeds:
        """In a pod, it takes 0.0.0.0 for both address families."""
        return PodNeeds(
            platform.cuda_image if spec.resources.gpus else platform.cpu_image,
            # An image without CUDA should fail, and not serve from the CPU while it holds GPUs.
            flags=["--device=cuda"] if spec.resources.gpus else [],
            shared_memory=spec.engine.tensor_parallel_size > 1,
            memory=PodNeeds.memory if spec.resources.gpus else "4Gi",
        )

    def can_pin(self, spec: Spec) -> bool:
        return spec.is_on_hub

    def always_drafts(self, spec: Spec) -> bool:
        return False

    def allowed_origins(self, spec: Spec) -> list[str]:
        """With no key to ask for, any page that a user opens could use the model."""
        return ["*"] if spec.is_shared else []

    def fixed_at_start(self, spec: Spec) -> object:
        return None

    def local_program(self) -> list[str]:
        return SETPOINT

    def arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        engine, limits = spec.engine, spec.resources.limits
        flags = {
            "dtype": engine.dtype,
            "max-model-len": engine.max_model_len,
            "admission": engine.admission,
            "preemption-mode": engine.preemption_mode,
            "capacity-num-seqs": engine.capacity.max_num_seqs,
            "capacity-num-batched-tokens": engine.capacity.max_num_batched_tokens,
            "memory-limit": int(amount(limits["memory"])) if "memory" in limits else None,
            "threads": min(max(1, int(amount(limits["cpu"]))), _MOST_THREADS) if "cpu" in limits else None,
            "revision": spec.source.revision,
            "served-model-name": spec.served_name if folder else spec.served_model_name,
            "quantization": engine.quantization,
            "kernels": engine.kernels if engine.kernels != "auto" else None,
            "tensor-parallel-size": engine.tensor_parallel_size if engine.tensor_parallel_size > 1 else None,
            "speculative-config": engine.speculative and engine.speculative.as_config(),
        }
        return self.by_hand(folder or spec.model, [*listening, *as_flags(flags)])

    def local_check_program(self) -> list[str]:
        return SETPOINT

    def check_arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        flags = {
            "revision": spec.source.revision,
            "max-model-len": spec.engine.max_model_len,
            "tensor-parallel-size": spec.engine.tensor_parallel_size,
            "speculative-config": spec.engine.speculative and spec.engine.speculative.as_config(),
        }
        return ["check", *listening, *as_flags(flags), "--", folder or spec.model]

    def by_hand(self, model: str, flags: Sequence[str]) -> list[str]:
        return ["serve", *flags, "--", model]  # after `--`, a model's name can't be taken for a flag

    def environment(self, spec: Spec, folders: PodFolders | None) -> Environment:
        return Environment()

    def policy(self, spec: Spec, reported: Knobs | None) -> Policy:
        return spec.policy()

    def supposed_config(self, profile: Profile) -> SchedulerConfig:
        return replace(profile.config, runtime=Runtime.SETPOINT)
