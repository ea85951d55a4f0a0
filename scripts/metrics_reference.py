"""The reference of metrics, from the names, types and help that each process gives Prometheus."""

from prometheus_client.parser import text_string_to_metric_families

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.server.metrics import Metrics as EngineMetrics
from setpoint_gateway.telemetry.metrics import Metrics as GatewayMetrics
from setpoint_operator.kube.metrics import Metrics as OperatorMetrics

_ENGINE = """Each has the label `model_name`, and exists from the start. Those named `vllm:` have vLLM's
meaning, and those of `spec_decode` exist only with speculation.
A stock vLLM has its own, and `setpoint_knob`."""
_GATEWAY = """`tenant` is empty where there are no tenants.
An LLMGateway adds [the label `pool`](gateway.md#what-is-shared)."""
_OPERATOR = """The leader exports each resource's status with the labels `namespace` and `deployment`, and for
an LLMTuner `kind`. What is unknown or out of date is absent.
A range has the label `bound`: `mean`, `low` or `high`."""


def sections():
    config = SchedulerConfig(MemoryPlan(1, 0, 0, 0, 1, 1), max_model_len=2)
    engine = EngineMetrics("model", config, speculates=True).registry.collect()
    gateway = GatewayMetrics(tenants=None, pools=None, bookkeeper=None).registry.collect()
    operator = text_string_to_metric_families(OperatorMetrics().renderer()().decode())
    for heading, note, families in (
        ("The bundled engine", _ENGINE, engine),
        ("The gateway", _GATEWAY, gateway),
        ("The operator", _OPERATOR, operator),
    ):
        yield from ("", f"## {heading}", "", note, "", "| Metric | Type | Meaning |", "|---|---|---|")
        yield from (_row(each) for each in families if not each.name.startswith("process_"))


def _row(family):
    suffix = "_total" if family.type == "counter" else ""
    return f"| `{family.name}{suffix}` | {family.type} | {family.documentation} |"
