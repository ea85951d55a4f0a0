"""The LLMDeployment type."""

from functools import reduce
from operator import getitem
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from setpoint_engine.core.config import Admission, Preemption, Runtime
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_operator.spec.adapters import Adapters
from setpoint_operator.spec.alternatives import Alternatives, AlternativeSpec, laid_over
from setpoint_operator.spec.extra_args import ExtraArgs
from setpoint_operator.spec.gateway import GatewaySpec
from setpoint_operator.spec.knobs import Bounds, StartingKnobs
from setpoint_operator.spec.pod import PodSpec
from setpoint_operator.spec.pod.resources import GPU, Resources
from setpoint_operator.spec.rollout import RolloutSpec
from setpoint_operator.spec.section import Count, Section
from setpoint_operator.spec.source import Model, SourceSpec, Word
from setpoint_operator.spec.speculative import SpeculativeSpec
from setpoint_operator.spec.tenancy import AutoscalingSpec, Tenants
from setpoint_operator.spec.units import Duration, seconds
from setpoint_tuner.policy import Mode, Policy, Probes
from setpoint_tuner.slo import Slo, Target

TOO_FEW_GPUS = (
    f"engine.tensorParallelSize must be at most nodes times resources.limits['{GPU}']:"
    " a rank needs its own GPU"
)
ONLY_FOR_VLLM = "engine.extraArgs is for runtime: vllm"
NODES_FOR_VLLM = "nodes is for runtime: vllm"
MODEL_LIKE_A_FLAG = "model must not start with a dash on runtime: vllm"
# The fields that mean nothing to vLLM, each with the values that ask for nothing, and what to do instead.
NOT_FOR_VLLM: dict[str, tuple[tuple[str, ...], str]] = {
    "engine.quantization": ((), "serve a quantized checkpoint, or put --quantization in engine.extraArgs"),
    "engine.kernels": (("auto",), "vLLM chooses its own"),
    "engine.admission": (("max-utilization",), "vLLM admits what fits"),
    "engine.preemptionMode": (("auto", "recompute"), "vLLM always recomputes"),
    "tuning.bounds.gpuMemoryUtilization.min": ((), "the memory share is set at start, and isn't tuned"),
    "tuning.bounds.gpuMemoryUtilization.max": ((), "the memory share is set at start, and isn't tuned"),
    "tuning.bounds.numSpeculativeTokens": ((), "the length of drafts is set at start, and isn't tuned"),
}
SPECULATION_TWICE = "set engine.speculative, or give --speculative-config in engine.extraArgs, but not both"
SPECULATION_FLAGS = ("--speculative", "--spec-", "-sc")
DRAFT_ON_A_GPU = "on a GPU, engine.speculative's method draft needs runtime: vllm; ngram runs on both"
OF_THE_SHARED_GATEWAY = ("maxReplicas", "store", "pod", "service", "ingress", "httpRoute")
NOT_WHEN_JOINED = (
    "with gateway.ref, set tenants and the gateway's replicas, store, pod, service, ingress and"
    " httpRoute on that LLMGateway"
)
ADAPTER_NAMED_AS_MODEL = "an adapter must not have the model's own name"
INT8_ON_A_GPU = "engine.quantization is for CPUs; remove it, or ask for no GPU"
NOT_ON_THE_HUB = "source.revision and source.tokenSecretRef are for the hub; remove them, or give a hub id"
NO_IMAGE_FOR_IT = (
    "the default images are for CPUs and NVIDIA's GPUs; set pod.image to one for this accelerator"
)
NOT_IN_S3 = "source.s3 is for an s3:// model; remove it, or give such a model"


def not_for_vllm(field: str) -> str:
    return f"{field} has no meaning on runtime: vllm; {NOT_FOR_VLLM[field][1]}"


def needs_setting(knob: Knob) -> str:
    return f"engine.{knob} and its bounds need engine.{knob.needs}"


def _without_default(schema: dict[str, Any]) -> None:
    del schema["default"]  # or the API server would store it, and it would look as if it had been given


class SloSpec(Section):
    percentile: float = Field(95, ge=50, le=99.9, strict=True)
    """The share of requests, or of gaps, that must meet each target."""
    latency: Duration | None = None
    """From arrival to the last token."""
    time_to_first_token: Duration | None = None
    """From arrival to the first token."""
    inter_token_latency: Duration | None = None
    """Between two tokens, over single gaps."""

    def as_slo(self) -> Slo:
        given = self.model_dump()
        return Slo(
            float(self.percentile), {target: seconds(given[target]) for target in Target if given[target]}
        )


class CapacitySpec(Section):
    max_num_seqs: Count = Field(Capacity.max_num_seqs, json_schema_extra=_without_default)
    """The most that maxNumSeqs can be set to without a restart. By default 1024, or vLLM's own default."""
    max_num_batched_tokens: Count = Field(Capacity.max_num_batched_tokens, json_schema_extra=_without_default)
    """The same for maxNumBatchedTokens. By default 32768, or vLLM's own default."""

    @property
    def given(self) -> tuple[int | None, int | None]:
        return (
            self.max_num_seqs if "max_num_seqs" in self.model_fields_set else None,
            self.max_num_batched_tokens if "max_num_batched_tokens" in self.model_fields_set else None,
        )


class EngineSpec(StartingKnobs):
    max_model_len: Annotated[int, Field(ge=2, le=1 << 24, strict=True)] | None = None
    """Most tokens in a prompt and its answer together. By default, the model's own limit."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of weights and KV cache. auto is the checkpoint's, and 16 bits on a GPU."""
    quantization: Literal["int8", "int4"] | None = None
    """On a CPU, stores weights in 8 or 4 bits, for a half or a quarter of the memory. By default, off."""
    kernels: Literal["auto", "reference", "cpu", "triton"] = "auto"
    """Which kernels to run. auto is the fastest that the device has."""
    tensor_parallel_size: int = Field(1, ge=1, le=64, strict=True)
    """How many GPUs, or processes on a CPU, share one copy of the model."""
    admission: Admission = Admission.MAX_UTILIZATION
    """When a waiting request may start."""
    preemption_mode: Preemption = Preemption.AUTO
    """What happens to a preempted request's KV cache."""
    speculative: SpeculativeSpec | None = None
    """Speculative decoding, which adds the knob numSpeculativeTokens. By default, off."""
    capacity: CapacitySpec = CapacitySpec()
    """What the knobs can move within. Changing it restarts the engines."""
    extra_args: ExtraArgs | None = None
    """For runtime vllm: more arguments for `vllm serve`. A flag that a field sets is refused."""

    @property
    def knobs(self) -> dict[Knob, float]:
        """The starting values that are given."""
        return {knob: value for knob in Knob if (value := getattr(self, knob.attribute)) is not None}


class TuningSpec(Section):
    mode: Mode | None = None
    """Apply tunes live, Recommend only suggests knobs. By default Apply with an SLO, else Recommend."""
    bounds: Bounds = Bounds()
    """Limits on what the tuner may choose."""
    probes: Probes = Probes.NEVER
    """Whether load tests run unasked. Spare uses a replica that users can spare; Extra may add a pod."""
    alternatives: Alternatives | None = None
    """Settings that need a restart. A probe measures each on an extra pod, and ranks them by cost."""


class Spec(Section):
    model: Model
    """A Hugging Face id, a folder that the engine can read, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER."""
    runtime: Runtime = Runtime.SETPOINT
    """Which engine serves it: the bundled one, or a stock vLLM."""
    served_model_name: Word | None = None
    """The model's name in requests. By default, spec.model."""
    source: SourceSpec = SourceSpec()
    """How the model is downloaded, and where it is kept."""
    adapters: Adapters | None = None
    """LoRA adapters, added and removed with no restart. vLLM must have started with the field, even as []."""
    replicas: int = Field(1, ge=0, le=1024, strict=True)
    """How many engines to run. With autoscaling, how many to start with."""
    nodes: int = Field(1, ge=1, le=64, strict=True)
    """Pods for each replica, on vLLM. More than one needs LeaderWorkerSet. resources are each pod's."""
    slo: SloSpec = SloSpec()
    """The latency targets: any of the three."""
    engine: EngineSpec = EngineSpec()
    """Engine settings. Knobs apply live, and the others restart engines. On vLLM, defaults are its own."""
    tuning: TuningSpec = TuningSpec()
    """How the knobs are tuned."""
    autoscaling: AutoscalingSpec | None = None
    """Scales the engines with the load. Without it, an HPA or KEDA can drive replicas."""
    tenants: Tenants = Field([])
    """Who may send requests, and how much. With none, no key is needed."""
    gateway: GatewaySpec = GatewaySpec()
    """The gateway in front of the engines: its own, or an LLMGateway that it joins."""
    resources: Resources = Resources()
    """For each engine. By default a pod asks for 2 cores and 8Gi, or 4Gi for our engine on a CPU."""
    price_per_hour: float | None = Field(None, ge=0, le=1_000_000, strict=True)
    """What one replica costs, in any currency. Status then gives the cost of a million tokens."""
    pod: PodSpec = PodSpec()
    """The engine pods' image, environment and placement. Locally, only env and envFrom apply."""
    rollout: RolloutSpec = RolloutSpec()
    """How a change that needs new engines is checked, tried and rolled out."""
    suspend: bool = Field(False, strict=True)
    """Pauses the operator for this resource. What runs goes on serving, and nothing is changed or tuned."""

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def first_replicas(self) -> int:
        """Under autoscaling at least one, so that a wrong model shows before the first request."""
        if not self.autoscaling:
            return self.replicas
        return min(max(1, self.replicas, self.autoscaling.min_replicas), self.autoscaling.max_replicas)

    @property
    def is_on_hub(self) -> bool:
        return "://" not in self.model and not self.model.startswith("/")

    @property
    def is_shared(self) -> bool:
        """Whether there may be keys and quotas, which no client must be able to go round."""
        return bool(self.tenants or self.gateway.ref)

    def at_commit(self, commit: str | None) -> Self:
        source = self.source.model_copy(update={"revision": commit or self.source.revision})
        return self.model_copy(update={"source": source})

    def with_replicas(self, replicas: int) -> Self:
        return self.model_copy(update={"replicas": replicas})

    def fields_under(self, alternative: AlternativeSpec) -> dict[str, Any]:
        own = self.model_dump(mode="json", exclude_unset=True, exclude={"tuning": {"alternatives"}})
        return laid_over(own, alternative.overlay)

    @model_validator(mode="after")
    def _check_runtime(self) -> Self:
        if self.runtime is not Runtime.VLLM:
            if self.engine.extra_args:
                raise ValueError(ONLY_FOR_VLLM)
            if self.nodes > 1:
                raise ValueError(NODES_FOR_VLLM)
            if self.resources.gpus and self.engine.speculative and self.engine.speculative.model:
                raise ValueError(DRAFT_ON_A_GPU)
            return self
        extra_args = self.engine.extra_args or ()
        if self.engine.speculative and any(each.startswith(SPECULATION_FLAGS) for each in extra_args):
            raise ValueError(SPECULATION_TWICE)
        if self.model.startswith("-"):
            raise ValueError(MODEL_LIKE_A_FLAG)
        fields = self.model_dump(include={"engine", "tuning"})
        for path, (harmless, _) in NOT_FOR_VLLM.items():
            value: Any = reduce(getitem, path.split("."), fields)
            if value not in (None, *harmless):
                raise ValueError(not_for_vllm(path))
        return self

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        own = self.gateway.model_dump(exclude_defaults=True).keys() & {"replicas", *OF_THE_SHARED_GATEWAY}
        if self.gateway.ref and (self.tenants or own):
            raise ValueError(NOT_WHEN_JOINED)
        if any(adapter.name == self.served_name for adapter in self.adapters or ()):
            raise ValueError(ADAPTER_NAMED_AS_MODEL)
        return self

    @model_validator(mode="after")
    def _check_model_and_hardware(self) -> Self:
        if 0 < self.resources.gpus * self.nodes < self.engine.tensor_parallel_size:
            raise ValueError(TOO_FEW_GPUS)
        if self.resources.gpus and self.engine.quantization:
            raise ValueError(INT8_ON_A_GPU)
        if (self.source.revision or self.source.token_secret_ref) and not self.is_on_hub:
            raise ValueError(NOT_ON_THE_HUB)
        if self.source.s3 and not self.model.startswith("s3://"):
            raise ValueError(NOT_IN_S3)
        return self

    @model_validator(mode="after")
    def _check_knobs_against_each_other(self) -> Self:
        policy = self.policy()
        for knob in set(Knob) - set(policy.knobs):
            if knob in policy.given or getattr(self.tuning.bounds, knob.attribute):
                raise ValueError(needs_setting(knob))
        for knob in policy.knobs:
            (low, high), ceiling = policy.bounds(knob), policy.capacity.ceiling(knob)
            for field, value in (
                (f"engine.{knob}", policy.given),
                (f"tuning.bounds.{knob}.min", policy.lowest),
            ):
                if value.get(knob, 0) > ceiling:
                    raise ValueError(f"{field} must be from 1 to {ceiling}, or raise engine.capacity")
            if low > high:
                raise ValueError(f"tuning.bounds.{knob}: min ({low}) must be at most max ({high})")
            if not low <= policy.given.get(knob, low) <= high:
                raise ValueError(f"engine.{knob} must be from {low} to {high}, as tuning.bounds.{knob} says")
        for knob in Knob:
            if limit := knob.at_most:
                most = policy.given.get(limit, policy.bounds(limit)[1])
                if policy.lowest.get(knob, 0) > most:
                    raise ValueError(f"tuning.bounds.{knob}.min must be at most {limit} and its max ({most})")
        policy.capacity.check(policy.start)
        return self

    def policy(self) -> Policy:
        """With the bundled engine's defaults. `runtime_of(spec).policy` has those of its own runtime."""
        slo, bounds = self.slo.as_slo(), self.tuning.bounds.model_dump(exclude_none=True)
        optional = {knob: knob.default for knob in Knob if knob.needs and getattr(self.engine, knob.needs)}
        return Policy(
            mode=self.tuning.mode or (Mode.APPLY if slo.targets else Mode.RECOMMEND),
            slo=slo,
            given=self.engine.knobs,
            lowest={Knob(name): ends["min"] for name, ends in bounds.items() if "min" in ends},
            highest={Knob(name): ends["max"] for name, ends in bounds.items() if "max" in ends},
            defaults=Knobs().updated(optional),
            capacity=Capacity(self.engine.capacity.max_num_seqs, self.engine.capacity.max_num_batched_tokens),
            subject=self._subject(),
            hourly_price=self.price_per_hour,
            is_autoscaled=self.autoscaling is not None,
        )

    def _subject(self) -> str:
        """A setting is named only where it is set, so that what an earlier release tuned is kept."""
        engine = self.engine
        settings = {
            "runtime": self.runtime is not Runtime.SETPOINT and self.runtime.value,
            "revision": self.source.revision,
            "quantization": engine.quantization,
            "kernels": engine.kernels != "auto" and engine.kernels,
            "ranks": engine.tensor_parallel_size > 1 and engine.tensor_parallel_size,
            "drafts": engine.speculative and (engine.speculative.model or engine.speculative.method.value),
            "gpus": self.resources.gpus,
            "pods": self.nodes > 1 and self.nodes,
            "nodes": sorted((self.pod.node_selector or {}).items()),
        }
        named = [f"{name}={value}" for name, value in settings.items() if value]
        return " ".join([self.model, engine.dtype, str(self.resources.limits.get("memory")), *named])
