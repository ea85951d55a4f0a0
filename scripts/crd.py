"""Generates the CustomResourceDefinitions from the typed models. `make crd` writes them out."""

import json
from typing import Any

import yaml

from setpoint_engine.core.knobs import Capacity, Knob
from setpoint_operator.spec import SharedGatewaySpec, Spec, TunerSpec
from setpoint_operator.spec.deployment import (
    ADAPTER_NAMED_AS_MODEL,
    DRAFT_ON_A_GPU,
    INT8_ON_A_GPU,
    MODEL_LIKE_A_FLAG,
    NO_IMAGE_FOR_IT,
    NODES_FOR_VLLM,
    NOT_FOR_VLLM,
    NOT_IN_S3,
    NOT_ON_THE_HUB,
    NOT_WHEN_JOINED,
    OF_THE_SHARED_GATEWAY,
    ONLY_FOR_VLLM,
    SPECULATION_FLAGS,
    SPECULATION_TWICE,
    TOO_FEW_GPUS,
    needs_setting,
    not_for_vllm,
)
from setpoint_operator.spec.names import (
    GATEWAY_KIND,
    GATEWAY_PLURAL,
    GROUP,
    KIND,
    NAME_PATTERN,
    NAME_RULE,
    PLURAL,
    TUNER_KIND,
    TUNER_PLURAL,
    VERSION,
)
from setpoint_operator.spec.pod.resources import ANY_GPU, OTHER_ACCELERATORS
from setpoint_operator.spec.rules import cel
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.tenancy import BUDGET_NEEDS_A_STORE
from setpoint_operator.spec.tuner import ONLY_UNDER_UP
from setpoint_operator.status import GatewayStatus, ResourceStatus, Status, TunerStatus

Schema = dict[str, Any]

_NO_BUDGETS = (
    "!has(self.tenants) || !self.tenants.exists(each, has(each.tokensPerDay) || has(each.tokensPerMonth))"
)
_KEEP = {
    "helm.sh/resource-policy": "keep",
    "argocd.argoproj.io/sync-options": "Delete=false,Prune=false",
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
}
_COLUMNS = [
    ("Model", "string", ".spec.model"),
    ("Ready", "integer", ".status.readyReplicas"),
    ("P95", "string", ".status.slo.measured"),
    ("Target", "string", ".status.slo.target"),
    ("Tokens/s", "number", ".status.tokensPerSecond"),
    ("Tuning", "string", ".status.tuning.phase"),
    ("Age", "date", ".metadata.creationTimestamp"),
]
_TUNER_COLUMNS = [
    ("Target", "string", ".spec.targetRef.name"),
    ("Attached", "integer", ".status.readyReplicas"),
    ("Wanted", "integer", ".status.wantedReplicas"),
    ("SLO", "string", ".status.slo.verdict"),
    ("P95", "string", ".status.slo.measured"),
    *_COLUMNS[-3:],
]
_ONLY_OF_A_DEPLOYMENT = (
    *("readyGateways", "gatewayScaling", "engineRestarts", "incidents", "selector", "url", "engineDefaults"),
    *("lockedOutTenants", "awaitsEditOf", "modelCommit", "rollout", "adapters"),
)
_GATEWAY_COLUMNS = [
    ("Ready", "integer", ".status.readyReplicas"),
    ("URL", "string", ".status.url"),
    ("Age", "date", ".metadata.creationTimestamp"),
]


def definition() -> Schema:
    spec = _schema_of(Spec) | {
        "description": "The model to serve, and how.",
        "x-kubernetes-validations": _spec_rules(),
    }
    root = {
        "description": "A language model that is served at a latency target, and tuned on live traffic.",
        "required": ["spec"],
        "properties": {
            "spec": spec,
            "status": _status_schema(
                Status, "What is running, how it measures up, and what the tuner is doing."
            ),
        },
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    return _definition(KIND, PLURAL, "llm", root, _COLUMNS, {"scale": scale})


def gateway_definition() -> Schema:
    root = {
        "description": "One URL, and one set of keys and quotas, for the LLMDeployments that join it.",
        "properties": {
            "spec": _schema_of(SharedGatewaySpec)
            | {"description": "Its tenants, and the way in.", "default": {}}
            | cel((f"has(self.store) || {_NO_BUDGETS}", BUDGET_NEEDS_A_STORE)),
            "status": _status_schema(GatewayStatus, "What is running, and which models it routes to."),
        },
    }
    return _definition(GATEWAY_KIND, GATEWAY_PLURAL, "llmgw", root, _GATEWAY_COLUMNS, {})


def tuner_definition() -> Schema:
    lows = {f"tuning.bounds.{knob}.min": knob for knob in (Knob.SEQUENCES, Knob.BUDGET, Knob.CHUNK)}
    ordered = [
        (low, f"tuning.bounds.{each}.max")
        for low, knob in lows.items()
        for each in (knob, knob.at_most)
        if each
    ]
    rules = cel(
        ("has(self.targetRef) && !has(self.endpoints) && !has(self.routerMetrics)", ONLY_UNDER_UP),
        *(
            (f"!has(self.{a}) || !has(self.{b}) || self.{a} <= self.{b}", f"{a} must be at most {b}")
            for a, b in ordered
        ),
    )
    status = _status_schema(TunerStatus, "How the pods measure up, and what the tuner is doing.")
    for name in _ONLY_OF_A_DEPLOYMENT:
        del status["properties"][name]
    spec = _schema_of(TunerSpec) | {"description": "Which pods to tune, and for what."} | rules
    root = {
        "description": "Tunes vLLM pods that someone else owns and routes to.",
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
    }
    return _definition(TUNER_KIND, TUNER_PLURAL, "llmt", root, _TUNER_COLUMNS, {})


def as_yaml(crd: Schema | None = None) -> str:
    plain = json.loads(json.dumps(crd or definition()))  # so that shared values aren't written as anchors
    return "# Generated by `make crd`. Do not edit.\n" + yaml.safe_dump(plain, sort_keys=False, width=110)


def _definition(
    kind: str,
    plural: str,
    short: str,
    root: Schema,
    columns: list[tuple[str, str, str]],
    subresources: Schema,
) -> Schema:
    named = cel((f"self.metadata.name.matches('{NAME_PATTERN}')", f"metadata.name {NAME_RULE}"))
    properties = {"metadata": {"type": "object"}} | root["properties"]
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} | subresources,
        "additionalPrinterColumns": [
            {"name": name, "type": of, "jsonPath": path} for name, of, path in columns
        ],
        "schema": {"openAPIV3Schema": {"type": "object"} | root | {"properties": properties} | named},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes every resource of its kind, so removing the operator must leave it.
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": _KEEP},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), "shortNames": [short]},
            "versions": [version],
        },
    }


def _schema_of(spec: type[Section]) -> Schema:
    schema = spec.model_json_schema()
    return _structural(schema, schema["$defs"])


def resolved(schema: Schema, definitions: Schema) -> Schema:
    """The X of `X | None`, with its definition in place of a reference."""
    schema = dict(schema)
    if choices := schema.pop("anyOf", None):
        schema = choices[0] | schema
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    return schema


def _structural(schema: Schema, definitions: Schema) -> Schema:
    """Pydantic's JSON Schema, cut down to the OpenAPI dialect that Kubernetes takes."""
    schema = resolved(schema, definitions)
    if "exclusiveMinimum" in schema:
        schema |= {"minimum": schema["exclusiveMinimum"], "exclusiveMinimum": True}
    if schema.get("minimum", 0) % 1:  # for a whole number, the API server would round the limit down
        schema |= cel((f"self >= {schema['minimum']}", f"must be at least {schema['minimum']}"))
    if "properties" in schema:
        schema["properties"] = {
            name: _structural(each, definitions) for name, each in schema["properties"].items()
        }
        if schema.get("default") is not None:
            schema["default"] = {}  # its fields bring their own
    if "items" in schema:
        schema["items"] = _structural(schema["items"], definitions)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if values := schema.pop("additionalProperties", None):
        schema["additionalProperties"] = _structural(values, definitions)
    return {
        key: value for key, value in schema.items() if key not in ("title", "$defs") and value is not None
    }


def _spec_rules() -> list[Schema]:
    is_gpu = " || ".join(f"name.startsWith('{start}')" for start in ANY_GPU)
    is_other = " || ".join(f"name.startsWith('{start}')" for start in OTHER_ACCELERATORS)
    count = "quantity(string(self.resources.limits[name])).asApproximateFloat()"
    gpus = f"self.resources.limits.map(name, {is_gpu}, {count}).sum()"
    rules = {
        **_runtime_rules(),
        INT8_ON_A_GPU: f"!has(self.engine.quantization) || {gpus} < 1.0",
        DRAFT_ON_A_GPU: "self.runtime == 'vllm' || !has(self.engine.speculative)"
        f" || !has(self.engine.speculative.model) || {gpus} < 1.0",
        TOO_FEW_GPUS: f"[{gpus}].all(gpus, gpus < 1.0"
        " || gpus * double(self.nodes) >= double(self.engine.tensorParallelSize))",
        NOT_ON_THE_HUB: "!has(self.source.revision) && !has(self.source.tokenSecretRef)"
        " || !self.model.contains('://') && !self.model.startsWith('/')",
        NO_IMAGE_FOR_IT: "has(self.pod.image)"
        f" || !self.resources.limits.exists(name, ({is_other}) && {count} > 0.0)",
        BUDGET_NEEDS_A_STORE: f"has(self.gateway.store) || {_NO_BUDGETS}",
        NOT_IN_S3: "!has(self.source.s3) || self.model.startsWith('s3://')",
        NOT_WHEN_JOINED: "!has(self.gateway.ref) || size(self.tenants) == 0 && self.gateway.replicas == 1"
        + "".join(f" && !has(self.gateway.{field})" for field in OF_THE_SHARED_GATEWAY),
        ADAPTER_NAMED_AS_MODEL: "!has(self.adapters) || self.adapters.all(adapter,"
        " adapter.name != (has(self.servedModelName) ? self.servedModelName : self.model))",
        "autoscaling.minReplicas must be at most autoscaling.maxReplicas": "!has(self.autoscaling)"
        " || self.autoscaling.minReplicas <= self.autoscaling.maxReplicas",
    }
    return [*({"rule": rule, "message": message} for message, rule in rules.items()), *_knob_rules()]


def _runtime_rules() -> dict[str, str]:
    starts = (f"each.startsWith('{flag}')" for flag in SPECULATION_FLAGS)
    rules = {
        ONLY_FOR_VLLM: "self.runtime == 'vllm' || !has(self.engine.extraArgs)"
        " || size(self.engine.extraArgs) == 0",
        NODES_FOR_VLLM: "self.runtime == 'vllm' || self.nodes == 1",
        MODEL_LIKE_A_FLAG: "self.runtime != 'vllm' || !self.model.startsWith('-')",
        SPECULATION_TWICE: "!has(self.engine.speculative) || !has(self.engine.extraArgs)"
        f" || !self.engine.extraArgs.exists(each, {' || '.join(starts)})",
    }
    for field, (harmless, _) in NOT_FOR_VLLM.items():
        is_harmless = f"self.{field} in {list(harmless)}" if harmless else f"!has(self.{field})"
        rules[not_for_vllm(field)] = f"self.runtime != 'vllm' || {is_harmless}"
    return rules


def _knob_rules() -> list[Schema]:
    """Each says that one field is at most another, where both are set."""
    ordered = [
        (less, more)
        for knob in Knob
        if knob.at_most
        for less in (f"engine.{knob}", f"tuning.bounds.{knob}.min")
        for more in (f"engine.{knob.at_most}", f"tuning.bounds.{knob.at_most}.max")
    ]
    rules: dict[tuple[str, str], str] = {}
    for knob in Knob:
        value, low, high = f"engine.{knob}", f"tuning.bounds.{knob}.min", f"tuning.bounds.{knob}.max"
        ordered += [(low, high), (low, value), (value, high)]
        if isinstance(knob.most, str):
            ceiling = f"engine.capacity.{knob.most}"
            most = f"(has(self.{ceiling}) ? self.{ceiling} : {Capacity().ceiling(knob)})"
            rules |= {(less, ceiling): f"!has(self.{less}) || self.{less} <= {most}" for less in (value, low)}
    for less, more in ordered:
        rules[less, more] = f"{_unset(less)} || {_unset(more)} || self.{less} <= self.{more}"
    named = {f"{less} must be at most {more}": rule for (less, more), rule in rules.items()}
    for knob in Knob:
        if knob.needs:
            is_unused = f"!has(self.engine.{knob}) && !has(self.tuning.bounds.{knob})"
            named[needs_setting(knob)] = f"has(self.engine.{knob.needs}) || {is_unused}"
    return [{"rule": rule, "message": message} for message, rule in named.items()]


def _unset(field: str) -> str:
    section = field.rpartition(".")[0]
    may_be_absent = any(section.endswith(knob) for knob in Knob if knob.needs)
    return f"!has(self.{section}) || " * may_be_absent + f"!has(self.{field})"


def _status_schema(status: type[ResourceStatus], description: str) -> Schema:
    """Only the operator writes status, so nested objects are left open rather than described twice."""
    open_object = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    properties = {}
    for name, field in status.model_json_schema()["properties"].items():
        kind = field.get("anyOf", [field])[0].get("type")
        shape = {"type": "array", "items": dict(open_object)} if kind == "array" else {"type": kind}
        properties[name] = (shape if kind not in (None, "object") else open_object) | {
            "description": field["description"]
        }
    return {
        "type": "object",
        "description": description,
        # GitOps tools count an object with no status as healthy.
        "default": {"observedGeneration": -1},
        "properties": properties,
    }
