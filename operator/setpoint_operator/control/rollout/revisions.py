"""A revision is the part of a spec that needs new processes. The rest applies live, to any revision."""

from typing import Any

from setpoint_operator.digests import digest_of
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec import Spec

_SECTIONS = {
    "model",
    "runtime",
    "nodes",
    "served_model_name",
    "source",
    "engine",
    "tuning",
    "resources",
    "pod",
    "adapters",
}
_SEEN_BY_A_CHECK = {
    *("image", "env", "env_from", "volumes", "volume_mounts"),
    *("service_account_name", "security_context", "init_containers", "sidecars"),
}


def revision_of(spec: Spec) -> str:
    """Only ever compared with another from the same release: a later one may spell arguments otherwise."""
    sections = spec.model_dump(
        mode="json", include={"runtime", "source", "resources", "pod"}, exclude_defaults=True
    )
    return _digest([runtime_of(spec).arguments(spec, None, ()), sections])


def digest_of_spec(spec: Spec) -> str:
    """Without what an autoscaler writes, and what pausing does: neither asks for another try."""
    return _digest(spec.model_dump(mode="json", exclude={"replicas", "suspend"}, exclude_defaults=True))


def stored(spec: Spec) -> dict[str, Any]:
    live = {"tuning": {"probes", "alternatives"}}
    return spec.model_dump(
        mode="json", include=_SECTIONS, exclude=live, exclude_unset=True, exclude_none=True
    )


def at_revision(spec: Spec, revision: Spec) -> Spec:
    """The spec's live fields, on another revision's engines and with that revision's own knobs."""
    kept = {name: getattr(revision, name) for name in _SECTIONS}
    kept["tuning"] = spec.tuning.model_copy(update={"bounds": revision.tuning.bounds})
    # Adapters are trained for one model, and vLLM loads them only if it started with some.
    if spec.model == revision.model:
        live = spec.model_copy(update=kept | {"adapters": spec.adapters})
        if revision_of(live) == revision_of(revision):
            return live
    return spec.model_copy(update=kept)


def has_same_files(one: Spec, other: Spec) -> bool:
    return (one.model, one.source.revision) == (other.model, other.source.revision)


def needs_check(spec: Spec, stable: Spec) -> bool:
    """Not for what a check can't see, such as resources or placement."""

    def seen(each: Spec) -> object:
        pod = each.pod.model_dump(include=_SEEN_BY_A_CHECK)
        return runtime_of(each).check_arguments(each, None, ()), each.source, pod

    return spec.rollout.check and seen(spec) != seen(stable)


def _digest(value: object) -> str:
    return digest_of(value)[:8]
