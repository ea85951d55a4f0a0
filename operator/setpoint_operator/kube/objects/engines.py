"""The engines' Deployments, and the ConfigMaps that they start from.

A Deployment records a digest of the spec that its template came from. While that is unchanged the running
template is kept, so that a newer operator, with other images or another template, restarts no engine.
"""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, replace

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_gateway.config import CANARY_ANNOTATION
from setpoint_operator.control.workloads import CanaryEngines, ExtraEngine, live_variables
from setpoint_operator.digests import digest_of
from setpoint_operator.kube.objects.common import (
    CANARY,
    CHECK,
    ENGINE,
    KNOBS,
    PROBE,
    TOKEN_ISSUE_ANNOTATION,
    Object,
    Owner,
    deployment,
    template_digest,
    template_of,
)
from setpoint_operator.kube.objects.engine_pod import (
    FETCH,
    PIN_PREFIX,
    SETTINGS_KEYS,
    check_pod,
    engine_pod,
    model_folder,
    pin_key,
    unpinned,
)
from setpoint_operator.kube.objects.groups import in_groups
from setpoint_operator.migration import was_started_with
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.runtimes.interface import Platform, PodNeeds
from setpoint_operator.runtimes.plugin import ARCHIVE, plugin_archive
from setpoint_operator.spec import Spec
from setpoint_operator.spec.names import GROUP

_TRACK_LABEL = f"{GROUP}/track"
_DEFAULT_IMAGE, _SPEC_DIGEST = f"{GROUP}/default-image", f"{GROUP}/spec"
_SHAPES_THE_POD = {"model", "runtime", "nodes", "served_model_name", "source", "engine", "resources", "pod"}


@dataclass(frozen=True)
class Running:
    """The engines' Deployment, while it has a working pod."""

    deployment: Object
    is_edited: bool = False  # its template, by hand


def engine_objects(
    owner: Owner,
    spec: Spec,
    knobs: Knobs | None,
    platform: Platform,
    running: Running | None = None,
    commit: str | None = None,
    outgoing: Mapping[str, str] | None = None,
) -> list[Object]:
    """`outgoing` is the ConfigMap's data while engines of an earlier template remain, which may restart."""
    settings = _settings(owner, KNOBS, spec, knobs, commit)
    pins = {key: each for key, each in (outgoing or {}).items() if key.startswith(PIN_PREFIX)}
    settings["data"] = pins | settings["data"]
    needs = _needs(spec, platform)
    if running and _is_of_this_spec(running.deployment, owner, spec):
        return [settings, _as_it_runs(owner, spec, needs, running)]
    return [settings, in_groups(_deployment(owner, spec, needs, KNOBS), spec.nodes)]


def canary_objects(owner: Owner, canary: CanaryEngines, platform: Platform) -> list[Object]:
    """Its pods have the engines' labels, so the gateway, the NetworkPolicy and Prometheus all find them."""
    track, spec = {_TRACK_LABEL: CANARY}, canary.spec
    pod = {
        "labels": (spec.pod.labels or {}) | track,
        "annotations": (spec.pod.annotations or {}) | {CANARY_ANNOTATION: str(canary.percent)},
    }
    spec = spec.model_copy(update={"pod": spec.pod.model_copy(update=pod)})
    built = _deployment(owner, spec, _needs(spec, platform), CANARY)
    built["metadata"]["name"] = owner.child_name(CANARY)
    built["spec"]["selector"]["matchLabels"] |= track
    return [_settings(owner, CANARY, spec, canary.knobs, canary.commit), in_groups(built, spec.nodes)]


def extra_objects(owner: Owner, extra: ExtraEngine, platform: Platform) -> list[Object]:
    """Its pod has labels of its own, so that no gateway, autoscaler or alert takes it for a replica."""
    spec, labels = extra.spec.with_replicas(1), owner.labels(PROBE)
    built = _deployment(owner, spec, _needs(spec, platform), PROBE)
    built["metadata"]["name"] = owner.child_name(PROBE)
    built["spec"]["selector"]["matchLabels"] = labels
    for each in (built, built["spec"]["template"]):
        each["metadata"]["labels"] |= labels
    return [_settings(owner, PROBE, spec, extra.knobs, extra.commit), in_groups(built, spec.nodes)]


def check_objects(owner: Owner, spec: Spec, platform: Platform) -> list[Object]:
    container, pod = check_pod(owner, spec, _needs(spec, platform))
    built = deployment(
        owner,
        CHECK,
        1,
        container,
        pod,
        spec.pod,
        assigns_users=platform.assigns_users,
        surge=0,
        unavailable=1,
    )
    return [_settings(owner, CHECK, spec, None, None), built]


def _needs(spec: Spec, platform: Platform) -> PodNeeds:
    return replace(runtime_of(spec).pod_needs(spec, platform), assigns_users=platform.assigns_users)


def _settings(owner: Owner, name: str, spec: Spec, knobs: Knobs | None, commit: str | None) -> Object:
    data = {SETTINGS_KEYS[name]: value for name, value in live_variables(spec, knobs).items()}
    if spec.is_on_hub:
        data[pin_key(spec)] = commit or spec.source.revision or "main"
    settings = owner.child("ConfigMap", name, data=data)
    if runtime_of(spec).needs_plugin:
        settings["binaryData"] = {ARCHIVE: b64encode(plugin_archive()).decode()}
    return settings


def _deployment(owner: Owner, spec: Spec, needs: PodNeeds, settings: str) -> Object:
    container, pod = engine_pod(owner, spec, needs, settings)
    surge, unavailable = spec.rollout.max_surge, spec.rollout.max_unavailable
    built = deployment(
        owner,
        ENGINE,
        spec.replicas,
        container,
        pod,
        spec.pod,
        assigns_users=needs.assigns_users,
        surge=surge,
        unavailable=unavailable,
    )
    built["metadata"]["annotations"] = {_DEFAULT_IMAGE: needs.image, _SPEC_DIGEST: _spec_digest(owner, spec)}
    return built


def _spec_digest(owner: Owner, spec: Spec) -> str:
    """Of only what differs from the defaults, so that a release which adds a field gives the same one."""
    live = {"engine": {knob.attribute for knob in Knob}}
    fields = spec.model_dump(mode="json", include=_SHAPES_THE_POD, exclude=live, exclude_defaults=True)
    stated = {name: each for name, each in fields.items() if each}
    return digest_of([stated, runtime_of(spec).fixed_at_start(spec), owner.token_issue])


def _is_of_this_spec(running: Object, owner: Owner, spec: Spec) -> bool:
    if recorded := running["metadata"].get("annotations", {}).get(_SPEC_DIGEST):
        return bool(recorded == _spec_digest(owner, spec))
    if spec.nodes > 1 or "template" not in running["spec"]:
        return False
    arguments = runtime_of(spec).arguments(unpinned(spec), model_folder(spec), ())
    template = template_of(running)
    token_issue = template["metadata"]["annotations"].get(TOKEN_ISSUE_ANNOTATION)
    return token_issue == owner.token_issue and was_started_with(template, arguments)


def _as_it_runs(owner: Owner, spec: Spec, needs: PodNeeds, running: Running) -> Object:
    """Built again where that gives the same template, since only then can a hand edit be undone exactly."""
    template = template_of(running.deployment)
    image = running.deployment["metadata"].get("annotations", {}).get(_DEFAULT_IMAGE, needs.image)
    fetchers = [each for each in template["spec"].get("initContainers", ()) if each["name"] == FETCH]
    fetch_image = fetchers[0]["image"] if fetchers and needs.fetch_image else None
    built = _deployment(owner, spec, replace(needs, image=image, fetch_image=fetch_image), KNOBS)
    built, pods = in_groups(built, spec.nodes), "template" if spec.nodes == 1 else "leaderWorkerTemplate"
    if not running.is_edited and template_digest(template_of(built)) != template_digest(template):
        built["spec"][pods] = running.deployment["spec"][pods]
    return built
