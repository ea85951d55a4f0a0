"""Says which hand edit of a child was reverted, and which field of the resource does what it tried to."""

import re

from setpoint_operator.kube.objects.common import COMPONENT_LABEL, GATEWAY, Object, Owner
from setpoint_operator.kube.sync import drift
from setpoint_operator.spec.names import KIND

_MOST_NAMED = 5
_POD = "env|nodeSelector|tolerations|affinity|topologySpreadConstraints|priorityClassName|imagePullSecrets"
# The first that matches a field's path. \1 is the name that it has in our spec too.
_FOR_ENGINES = {
    r"^spec\.replicas": "replicas",
    r"^spec\.strategy": "rollout",
    r"\.resources": "resources",
    r"\.image$": "pod.image",
    r"\.(?:args|command)$": "engine",
    rf"\.({_POD}|volumes|volumeMounts|runtimeClassName|serviceAccountName)\b": r"pod.\1",
    r"\.metadata\.(labels|annotations)": r"pod.\1",
    r"^data\.knobs": "engine",
}
_FOR_GATEWAYS = {
    r"^spec\.replicas": "replicas",
    rf"\.({_POD}|resources)\b": r"pod.\1",
    r"\.metadata\.(labels|annotations)": r"pod.\1",
}
_BY_KIND = {
    "Service": {r"^spec\.type": "service.type"},
    "Ingress": {"": "ingress"},
    "HTTPRoute": {"": "httpRoute"},
}


def account_of_edit(owner: Owner, child: Object) -> str:
    edits, kind = drift.edits_of(child), child["kind"]
    is_gateways = child["metadata"].get("labels", {}).get(COMPONENT_LABEL) == GATEWAY
    table = _BY_KIND.get(kind) or (_FOR_GATEWAYS if is_gateways else _FOR_ENGINES)
    prefix = "spec.gateway." if is_gateways and owner.kind == KIND else "spec."
    fields = sorted({prefix + field for path in edits if (field := _field_for(path, table))})
    advice = f"Set {', '.join(fields)} on the {owner.kind} instead." if fields else "No field sets that."
    changed, editors = ", ".join(list(edits)[:_MOST_NAMED]), ", ".join(sorted(set(edits.values())))
    return f"Reverted an edit by {editors} to {kind} {child['metadata']['name']} ({changed}). {advice}"[:1000]


def _field_for(path: str, table: dict[str, str]) -> str | None:
    matches = ((re.search(pattern, path), field) for pattern, field in table.items())
    return next((match.expand(field) for match, field in matches if match), None)
