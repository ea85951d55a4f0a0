"""Tells whether a child is still what was applied, from the child alone, so that a restart writes nothing.

Values aren't compared, because the API server fills in and respells them. Instead: a digest says what
was applied, managedFields says who has changed or added a field since, and a missing field shows.
"""

from setpoint_operator.digests import digest_of
from setpoint_operator.kube.client.api import MANAGER
from setpoint_operator.kube.objects.common import Object
from setpoint_operator.spec.names import GROUP

_APPLIED = f"{GROUP}/applied"
_LEFT_TO_OTHERS = {"f:metadata", "f:status", "f:secrets", "f:imagePullSecrets"}


def stamped(child: Object) -> Object:
    annotations = child["metadata"].get("annotations", {}) | {_APPLIED: digest_of(child)}
    return child | {"metadata": child["metadata"] | {"annotations": annotations}}


def has_drifted(wanted: Object, actual: Object) -> bool:
    ours, theirs = wanted["metadata"], actual["metadata"]
    return (
        _is_relabelled(wanted, actual)
        or _is_relabelled(*(each.get("spec", {}).get("template", {}) for each in (wanted, actual)))
        or any(reference not in theirs.get("ownerReferences", []) for reference in ours["ownerReferences"])
        or was_edited(actual)
        or any(_lacks(actual.get(name), wanted[name]) for name in wanted.keys() - {"apiVersion", "kind"})
    )


def was_applied_by_us(child: Object) -> bool:
    metadata = child["metadata"]
    return _APPLIED in metadata.get("annotations", {}) and bool(metadata.get("ownerReferences"))


def was_edited(child: Object) -> bool:
    return any(map(_is_an_edit, child["metadata"].get("managedFields", [])))


def has_edited_template(deployment: Object) -> bool:
    return any(
        path.startswith(("spec.template", "spec.leaderWorkerTemplate")) for path in edits_of(deployment)
    )


def edits_of(child: Object) -> dict[str, str]:
    """The path of each field that another has set, with that one's name."""
    entries = filter(_is_an_edit, child["metadata"].get("managedFields", []))
    return {
        path: entry.get("manager", "someone")
        for entry in entries
        for name, fields in entry["fieldsV1"].items()
        if name not in _LEFT_TO_OTHERS
        for path in _paths(name, fields)
    }


def _paths(name: str, fields: Object) -> list[str]:
    """managedFields spells a field as f:NAME, and a list's item in other ways, which are left out."""
    own = name.removeprefix("f:") if name.startswith("f:") else ""
    below = [path for each, inner in fields.items() if each != "." for path in _paths(each, inner)]
    return [".".join(filter(None, [own, path])) for path in below or [""]]


def with_edits_only(child: Object) -> Object:
    """For keeping in memory: the rest of managedFields is half of a child's size."""
    edits = list(filter(_is_an_edit, child["metadata"].get("managedFields", [])))
    return child | {"metadata": child["metadata"] | {"managedFields": edits}}


def claiming_edits(child: Object) -> Object:
    """A patch that makes others' edits ours. Applying removes only fields that we own."""
    entries = child["metadata"]["managedFields"]
    claimed = [entry for entry in entries if _is_an_edit(entry) or _is_ours(entry)]
    fields: Object = {}
    for entry in claimed:
        fields = _union(fields, entry["fieldsV1"])
    ours = {"manager": MANAGER, "operation": "Apply", "fieldsType": "FieldsV1", "fieldsV1": fields}
    kept = [entry for entry in entries if entry not in claimed]
    return {
        "metadata": {
            "resourceVersion": child["metadata"]["resourceVersion"],
            "managedFields": [ours | {"apiVersion": claimed[0]["apiVersion"]}, *kept],
        }
    }


def _is_relabelled(wanted: Object, actual: Object) -> bool:
    """Others may add labels and annotations, but not change ours."""
    ours, theirs = wanted.get("metadata", {}), actual.get("metadata", {})
    return any(
        not ours.get(each, {}).items() <= theirs.get(each, {}).items() for each in ("labels", "annotations")
    )


def _is_ours(entry: Object) -> bool:
    return bool(entry.get("manager") == MANAGER and entry["operation"] == "Apply")


def _is_an_edit(entry: Object) -> bool:
    fields = entry.get("fieldsV1", {})
    touched = fields.keys() - _LEFT_TO_OTHERS
    # `kubectl rollout restart`, and tools like it, annotate the pod template. Undoing that would roll again.
    spec = fields.get("f:spec", {})
    restarts = spec.keys() == {"f:template"} and spec["f:template"].keys() == {"f:metadata"}
    return bool(touched) and not restarts and not _is_ours(entry)


def _lacks(actual: object, wanted: object) -> bool:
    if isinstance(wanted, dict):
        fields = actual if isinstance(actual, dict) else {}
        return any(_lacks(fields.get(name), value) for name, value in wanted.items())
    if isinstance(wanted, list):
        items = actual if isinstance(actual, list) else []
        return len(items) < len(wanted) or any(map(_lacks, items, wanted))
    return actual is None and bool(wanted)  # the API server leaves out zeros and empty text


def _union(first: Object, second: Object) -> Object:
    return {name: _union(first.get(name, {}), second.get(name, {})) for name in first | second}
