"""A manifest as a plan sees it, and the manifest that a plan leads to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

from setpoint_engine.core.config import Runtime
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity, Knob
from setpoint_operator.manifest import Manifest, ManifestError, parse_spec
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec import Spec
from setpoint_operator.spec.alternatives import laid_over
from setpoint_operator.spec.deployment import NOT_FOR_VLLM
from setpoint_operator.spec.extra_args import value_in
from setpoint_operator.spec.names import API_VERSION, KIND
from setpoint_operator.spec.pod.resources import ANY_GPU, GPU
from setpoint_operator.spec.units import amount
from setpoint_tuner.estimating import EstimateError, Precision
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.gpus import Gpu
from setpoint_tuner.estimating.options import (
    SETTINGS,
    WORLDS,
    Candidate,
    Choice,
    LeftOut,
    Option,
    Ranking,
    plan_all,
)
from setpoint_tuner.estimating.profile import default_capacity, error_of, estimate, precision_of
from setpoint_tuner.estimating.shard import TENSOR_PARALLEL_SIZES, Shard
from setpoint_tuner.forecast import rounded
from setpoint_tuner.planning import NO_TARGET, Demand, Planner, StoredRange, borrowing
from setpoint_tuner.profiles import Profile
from setpoint_tuner.traces import Trace

_PRODUCT_LABEL, _QUANTIZATION_FLAGS = "nvidia.com/gpu.product", ("--quantization", "-q")
_RUNNERS_UP, _UNKNOWN_PRODUCT = 3, "FILL-IN"
_NOT_MODELLED = {
    *("--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp", "--enable-expert-parallel"),
    *("--enforce-eager", "--cpu-offload-gb", "--kv-cache-memory-bytes", "--num-gpu-blocks-override"),
}
_STRETCHING_FLAGS = ("--hf-overrides", "--rope-scaling")
NO_SPECULATION = "Speculation is left out, since a trace doesn't show which drafts would hold."


def planner_for(spec: Spec, profile: Profile, price: float | None = None) -> Planner:
    """The profile's engine, with what the manifest would change in it."""
    runtime = runtime_of(spec)
    if profile.config.runtime is not spec.runtime:
        profile = profile.model_copy(update={"config": runtime.supposed_config(profile), "measured": False})
    policy = runtime.policy(spec, profile.config.capacity.in_full(profile.memory_share))
    policy = replace(
        policy.without(Knob.SPECULATION), hourly_price=policy.hourly_price if price is None else price
    )
    config, limit = profile.config, spec.resources.limits.get("memory")
    memory = (
        replace(config.memory, total_bytes=int(amount(limit))) if limit and profile.on_cpu else config.memory
    )
    if Knob.MEMORY in policy.set_at_start:
        memory = memory.set_aside_for(policy.capacity.in_full(profile.memory_share))
    config = replace(
        config,
        memory=memory,
        max_model_len=spec.engine.max_model_len or config.max_model_len,
        capacity=policy.capacity,
        admission=spec.engine.admission,
        swap=replace(config.swap, mode=spec.engine.preemption_mode),
        prefix_caching=config.prefix_caching
        and "--no-enable-prefix-caching" not in (spec.engine.extra_args or ()),
    )
    return Planner(profile, config, policy)


@dataclass(frozen=True)
class Market:
    """A deployment, and the GPUs that it could run on. Those are by name, each with its price for an hour."""

    spec: Spec
    model: Architecture
    gpus: Mapping[str, tuple[Gpu, float]]

    @property
    def size(self) -> int:
        return len(self.gpus) * len(TENSOR_PARALLEL_SIZES) * len(self._precisions)

    def rank(
        self, trace: Trace, scale: float, settings: int | None, on_option: Callable[[], None]
    ) -> Ranking:
        self._check_is_modelled()
        demand = Demand.of(trace, self.spec.engine.max_model_len or self.model.max_position_embeddings, scale)
        options, left_out = plan_all(list(self._candidates()), demand, settings or SETTINGS, on_option)
        return Ranking(
            model=self.spec.model,
            requests=demand.requests,
            skipped=sum(demand.skipped.values()),
            skipped_because=demand.skipped,
            peak_tokens_per_second=rounded(demand.peak),
            error=StoredRange.of(error_of(self.model)),
            options=options,
            left_out=left_out,
            notes=[*demand.notes, *self._notes(options)],
        )

    def _check_is_modelled(self) -> None:
        engine, longest = self.spec.engine, self.model.longest_context
        flags = {each.partition("=")[0].replace("_", "-") for each in engine.extra_args or ()}
        if self.spec.nodes > 1:
            raise ManifestError("estimates are for one node, and spec.nodes is more")
        if engine.dtype == "float32":
            raise ManifestError("estimates are for 16 bits or fewer; remove engine.dtype")
        if unmodelled := sorted(flags & _NOT_MODELLED):
            raise ManifestError(f"{unmodelled[0]} isn't modelled; remove it from engine.extraArgs to plan")
        for flag in _QUANTIZATION_FLAGS if self.model.checkpoint_precision is Precision.BFLOAT16 else ():
            if (method := value_in(engine.extra_args, flag)) not in (None, Precision.FP8):
                raise ManifestError(
                    f"{flag} {method} isn't modelled; remove it from engine.extraArgs to plan"
                )
        is_stretched = any(each.startswith(_STRETCHING_FLAGS) for each in flags)
        if (engine.max_model_len or 0) > longest and not is_stretched:
            raise ManifestError(
                f"engine.maxModelLen must be at most the model's {longest:,}, or vLLM won't start"
            )

    def _notes(self, options: Sequence[Option]) -> Iterator[str]:
        if self.spec.runtime is not Runtime.VLLM:
            yield "The estimates are for runtime: vllm, and the manifest has the bundled engine."
        if not self.spec.slo.as_slo().targets:
            yield NO_TARGET
        if self.spec.engine.speculative:
            yield NO_SPECULATION
        if any(each.precision is not self.model.checkpoint_precision for each in options):
            yield "fp8 changes the answers a little, and their quality isn't judged."
        for name in (name for name, (gpu, _) in self.gpus.items() if not gpu.rated.product):
            yield f"{name} has no `product`, so a manifest has {_UNKNOWN_PRODUCT} for its nodes' label."
        pod = self.spec.pod
        if pod.affinity or set(pod.node_selector or ()) - {_PRODUCT_LABEL}:
            yield "A manifest keeps your nodeSelector and affinity, so check that they allow its GPU's nodes."
        yield from (borrowing(name, gpu.like) for name, (gpu, _) in self.gpus.items() if gpu.like)

    @property
    def _precisions(self) -> list[Precision]:
        stored = self.model.checkpoint_precision
        return [stored, Precision.FP8] if stored is Precision.BFLOAT16 else [stored]

    def _candidates(self) -> Iterator[Candidate | LeftOut]:
        cache = self.model.cache_precision(
            value_in(self.spec.engine.extra_args, "--kv-cache-dtype") or "auto"
        )
        for name, size, precision in product(self.gpus, TENSOR_PARALLEL_SIZES, self._precisions):
            choice, (gpu, _) = (
                Choice(gpu=name, tensor_parallel_size=size, precision=precision),
                self.gpus[name],
            )
            try:
                shard = Shard(self.model, gpu, size, precision_of(self.model, gpu, precision), cache)
                spec = parse_spec(laid_over(self._on_vllm, self._overlay(choice)))
                planner = replace(planner_for(spec, estimate(spec.model, shard)), worlds=WORLDS)
                _check_starts(planner)
            except EstimateError as error:
                yield LeftOut(**dict(choice), reason=str(error))
            else:
                yield Candidate(choice, planner)

    def manifest(self, original: Manifest[Spec], options: Sequence[Option]) -> dict[str, Any]:
        """Of the first option, with the next as alternatives for a probe."""
        winner, *others = options
        count: dict[str, Any] = {"replicas": winner.replicas}
        if scaling := self.spec.autoscaling:
            least, most = (
                min(scaling.min_replicas, winner.replicas),
                max(scaling.max_replicas, winner.replicas),
            )
            count["autoscaling"] = {"minReplicas": least, "maxReplicas": most}
        alternatives = [{"name": each.name} | self._tuned(each) for each in others[:_RUNNERS_UP]]
        spec = laid_over(laid_over(self._on_vllm, self._tuned(winner)), count)
        spec = laid_over(spec, {"tuning": {"alternatives": alternatives or None}})
        parse_spec(spec)
        metadata = {"name": original.name} | ({"namespace": original.namespace} if original.namespace else {})
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}

    @property
    def _on_vllm(self) -> dict[str, Any]:
        """Its fields, less those that vLLM or another GPU has no use for."""
        fields = self.spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        for path in (*NOT_FOR_VLLM, "tuning.alternatives", "engine.extraArgs"):
            *sections, last = path.split(".")
            holder = fields
            for section in sections:
                holder = holder.get(section, {})
            holder.pop(last, None)
        if self.spec.runtime is not Runtime.VLLM:
            fields.get("pod", {}).pop("image", None)
        for name, amounts in fields.get("resources", {}).items():
            fields["resources"][name] = {k: each for k, each in amounts.items() if not k.startswith(ANY_GPU)}
        return fields | {"runtime": Runtime.VLLM.value}

    def _overlay(self, choice: Choice) -> dict[str, Any]:
        (gpu, price), size, engine = self.gpus[choice.gpu], choice.tensor_parallel_size, self.spec.engine
        flags = _without_quantization(engine.extra_args or ())
        if choice.precision is not self.model.checkpoint_precision:
            flags.append(f"--quantization={choice.precision}")
        default, (sequences, tokens) = default_capacity(gpu), engine.capacity.given
        floors = {**self.spec.policy().lowest, **engine.knobs}
        sequences = sequences or max(default.max_num_seqs, int(floors.get(Knob.SEQUENCES, 1)))
        within_budget = (floors.get(knob, 1) for knob in (Knob.BUDGET, Knob.CHUNK))
        tokens = tokens or int(max(default.max_num_batched_tokens, sequences, *within_budget))
        capacity = Capacity(min(sequences, tokens), tokens)
        return {
            "engine": {
                "tensorParallelSize": size,
                "capacity": {Knob.SEQUENCES.value: capacity.max_num_seqs, Knob.BUDGET.value: tokens},
                "extraArgs": flags,
            },
            "resources": {"limits": {GPU: size}},
            "pod": {"nodeSelector": {_PRODUCT_LABEL: gpu.rated.product or _UNKNOWN_PRODUCT}},
            "pricePerHour": rounded(size * price),
        }

    def _tuned(self, option: Option) -> dict[str, Any]:
        knobs = {knob.value: option.knobs[knob] for knob in option.knobs}
        return laid_over(self._overlay(option), {"engine": knobs})


def _without_quantization(flags: Sequence[str]) -> list[str]:
    return [
        flag
        for before, flag in pairwise(["", *flags])
        if before not in _QUANTIZATION_FLAGS and flag.partition("=")[0] not in _QUANTIZATION_FLAGS
    ]


def _check_starts(planner: Planner) -> None:
    """vLLM stops if its longest request wouldn't fit."""
    config = planner.config
    try:
        config.memory.check(planner.policy.start)
    except SettingError:
        raise EstimateError("its weights and a step leave no room for a KV cache") from None
    held, needed = config.memory.blocks(planner.policy.start) * config.memory.block_size, config.max_model_len
    if config.window:
        needed -= int(
            config.windowed_share * max(0, needed - config.window - config.capacity.max_num_batched_tokens)
        )
    if held < needed:
        raise EstimateError(
            f"its KV cache holds {held:,} tokens, and a request may need {needed:,}; lower engine.maxModelLen"
        )
