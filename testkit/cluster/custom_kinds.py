"""InferencePool and LeaderWorkerSet on the test control plane.

Their real CRDs are used if SETPOINT_TEST_CRDS names a folder of them. Otherwise these stand in, with the
fields of the published v1 types that we touch, and the API server's own schema for a pod. The controller is
always a stand-in: it starts each group's pods, and again when one restarts or the template changes.
"""

import os
from contextlib import suppress
from copy import deepcopy

from setpoint_operator.digests import digest_of
from testkit.cluster.chart import NAMESPACE

_GROUPS = f"/apis/leaderworkerset.x-k8s.io/v1/namespaces/{NAMESPACE}/leaderworkersets"
_PODS, _LWS = f"/api/v1/namespaces/{NAMESPACE}/pods", "leaderworkerset.sigs.k8s.io"
_TEXT, _NUMBER, _PACE = {"type": "string"}, {"type": "integer"}, {"x-kubernetes-int-or-string": True}
_LABELS = {"type": "object", "additionalProperties": _TEXT}
_KEPT = ("type", "required", "enum", "x-kubernetes-list-type", "x-kubernetes-list-map-keys")


def install_custom_kinds(cluster):
    if folder := os.environ.get("SETPOINT_TEST_CRDS"):
        cluster.kubectl("apply", "--server-side", "-f", folder)
    else:
        for crd in (
            _pools(),
            _groups(cluster.plane.get("/openapi/v3/api/v1")["components"]["schemas"]),
        ):
            cluster.kubectl("apply", "--server-side", "-f", "-", stdin=crd)
    cluster.await_crds()


def _object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def _one_of(*choices):
    return _TEXT | {"enum": choices}


def definition(group, kind, spec):
    plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": _object(["spec"], spec=spec)}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def _pools():
    port = _object(["number"], number=_NUMBER)
    spec = _object(
        ["selector", "targetPorts", "endpointPickerRef"],
        selector=_object(["matchLabels"], matchLabels=_LABELS),
        targetPorts={"type": "array", "items": port},
        endpointPickerRef=_object(["name"], name=_TEXT, port=port),
    )
    return definition("inference.networking.k8s.io", "InferencePool", spec)


def _groups(schemas):
    def structural(schema):
        if reference := schema.get("allOf", [schema])[0].get("$ref"):
            return structural(schemas[reference.rpartition("/")[2]])
        if "oneOf" in schema:
            return _PACE
        kept = {key: schema[key] for key in _KEPT if key in schema}
        kept |= {key: structural(schema[key]) for key in ("items", "additionalProperties") if key in schema}
        if fields := schema.get("properties"):
            kept["properties"] = {name: structural(each) for name, each in fields.items()}
        for key in kept.get("x-kubernetes-list-map-keys", ()):
            if key not in kept["items"].get("required", ()):
                kept["items"]["properties"][key]["default"] = "TCP" if key == "protocol" else ""
        return kept

    pod = _object(
        metadata=_object(labels=_LABELS, annotations=_LABELS),
        spec=structural(schemas["io.k8s.api.core.v1.PodSpec"]),
    )
    paces = _object(maxSurge=_PACE, maxUnavailable=_PACE)
    spec = _object(
        ["leaderWorkerTemplate"],
        replicas=_NUMBER,
        startupPolicy=_one_of("LeaderCreated", "LeaderReady"),
        rolloutStrategy=_object(["type"], type=_one_of("RollingUpdate"), rollingUpdateConfiguration=paces),
        leaderWorkerTemplate=_object(
            ["workerTemplate"],
            size=_NUMBER,
            restartPolicy=_one_of("RecreateGroupOnPodRestart", "None"),
            leaderTemplate=pod,
            workerTemplate=pod,
        ),
    )
    return definition("leaderworkerset.x-k8s.io", "LeaderWorkerSet", spec)


def run_groups(plane, stop):
    while not stop.wait(1):
        with suppress(OSError):  # something has just gone
            for groups in plane.get(_GROUPS)["items"]:
                _sync(plane, groups)


def _sync(plane, groups):
    name, templates = groups["metadata"]["name"], groups["spec"]["leaderWorkerTemplate"]
    present = plane.get(f"{_PODS}?labelSelector={_LWS}/name={name}")["items"]
    for index in range(max(groups["spec"]["replicas"], len(present))):
        pods = [each for each in present if each["metadata"]["labels"][f"{_LWS}/group-index"] == str(index)]
        if not pods and index < groups["spec"]["replicas"]:
            for rank in range(templates["size"]):
                plane.call("POST", _PODS, _pod(plane, groups, index, rank))
        elif index >= groups["spec"]["replicas"] or any(_is_spent(each, templates) for each in pods):
            for each in pods:
                plane.call("DELETE", f"{_PODS}/{each['metadata']['name']}")


def _is_spent(pod, templates):
    has_restarted = any(each["restartCount"] for each in pod["status"].get("containerStatuses", ()))
    return has_restarted or pod["metadata"]["labels"][f"{_LWS}/template-revision-hash"] != digest_of(
        templates
    )


def _pod(plane, groups, index, rank):
    name, templates = groups["metadata"]["name"], groups["spec"]["leaderWorkerTemplate"]
    pod, leader = deepcopy(templates["workerTemplate" if rank else "leaderTemplate"]), f"{name}-{index}"
    labels = {
        "name": name,
        "group-index": index,
        "worker-index": rank,
        "template-revision-hash": digest_of(templates),
    }
    pod["metadata"]["labels"] |= {f"{_LWS}/{key}": str(value) for key, value in labels.items()}
    pod["metadata"]["name"] = f"{leader}-{rank}" if rank else leader
    pod["metadata"]["ownerReferences"] = [_stateful_set(plane, groups, leader if rank else name)]
    variables = {
        "LWS_LEADER_ADDRESS": "127.0.0.1",
        "LWS_GROUP_SIZE": templates["size"],
        "LWS_WORKER_INDEX": rank,
    }
    pod["spec"]["containers"][0]["env"][:0] = [
        {"name": key, "value": str(each)} for key, each in variables.items()
    ]
    return pod


def _stateful_set(plane, groups, name):
    """It only owns pods, since no controller of them runs here."""
    path, labels = f"/apis/apps/v1/namespaces/{NAMESPACE}/statefulsets", {"stands-for": name}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "none", "image": "none"}]}}
    metadata = {"name": name, "ownerReferences": [_reference(groups)]}
    with suppress(OSError):  # it exists
        plane.call(
            "POST",
            path,
            {"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": template}},
        )
    return _reference(plane.get(f"{path}/{name}"))


def _reference(owner):
    return {key: (owner | owner["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}
