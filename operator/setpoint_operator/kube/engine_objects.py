"""The engines' objects. Nothing that changes live enters the pod template."""

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.kube.objects import PORT, Object, Owner, deployment, probe
from setpoint_operator.spec import Spec
from setpoint_operator.workloads import KNOBS_VARIABLE, engine_arguments, knobs_variable

ENGINE = "engine"
_KNOBS, _KNOBS_KEY = "knobs", "knobs.json"
_LOAD_SECONDS = 3600


def engine_objects(owner: Owner, spec: Spec, knobs: Knobs, image: str) -> list[Object]:
    promoted = {"configMapKeyRef": {"name": owner.child_name(_KNOBS), "key": _KNOBS_KEY}}
    container = {
        "image": image,
        "args": ["serve", "--host=0.0.0.0", f"--port={PORT}", *engine_arguments(spec)],
        "env": [{"name": KNOBS_VARIABLE, "valueFrom": promoted}],
        "resources": spec.resources.model_dump(exclude_defaults=True),
        "startupProbe": probe("/health", period=2, failures=_LOAD_SECONDS // 2),
        "readinessProbe": probe("/ready", period=2, failures=2),
    }
    return [
        owner.child("v1", "ConfigMap", _KNOBS, data={_KNOBS_KEY: knobs_variable(knobs)}),
        deployment(owner, ENGINE, spec.replicas, container, {"automountServiceAccountToken": False}),
    ]
