"""An alternative as a whole spec, a price and a patch. Pure."""

import yaml

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.manifest import ManifestError, parse_spec
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec import Spec
from setpoint_operator.spec.alternatives import AlternativeSpec
from setpoint_operator.spec.deployment import NO_IMAGE_FOR_IT
from setpoint_tuner.policy import Policy

NO_DRAFTS = "made-up text can't show what speculation gains"
_PLACEMENT = ("node_selector", "affinity", "tolerations")


def spec_of(alternative: AlternativeSpec, spec: Spec) -> Spec:
    """Raises ManifestError where the two don't go together."""
    found = parse_spec(spec.fields_under(alternative))
    if found.resources.has_other_accelerator and not found.pod.image:
        raise ManifestError(NO_IMAGE_FOR_IT)
    if found.engine.speculative != spec.engine.speculative or runtime_of(found).always_drafts(found):
        raise ManifestError(NO_DRAFTS)
    return found


def relative_price(alternative: AlternativeSpec, its_spec: Spec, spec: Spec) -> float | None:
    """Of its replica, over the spec's. Without both prices, it is known only on the same kind of hardware."""
    if alternative.price_per_hour is not None:
        return alternative.price_per_hour / spec.price_per_hour if spec.price_per_hour else None
    if any(getattr(its_spec.pod, each) != getattr(spec.pod, each) for each in _PLACEMENT):
        return None
    if spec.resources.gpus and its_spec.resources.gpus:
        return its_spec.resources.gpus / spec.resources.gpus
    return 1 if its_spec.resources == spec.resources else None


def patch_of(
    alternative: AlternativeSpec, spec: Spec, price: float | None, policy: Policy, knobs: Knobs
) -> str:
    """With the knobs that it was measured at, but for drafts, which a probe turns off."""
    live = {
        knob.value: knobs[knob] for knob in policy.knobs if knob not in policy.set_at_start and not knob.needs
    }
    patch = alternative.overlay
    if alternative.model and not spec.served_model_name:  # clients ask for it by the name that it has now
        patch["servedModelName"] = spec.model
    if spec.price_per_hour and price not in (None, 1):
        patch.setdefault("pricePerHour", spec.price_per_hour * (price or 0))
    return yaml.safe_dump({"spec": patch | {"engine": patch.get("engine", {}) | live}}, sort_keys=False)
