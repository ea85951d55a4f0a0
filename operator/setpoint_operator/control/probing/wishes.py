"""What the user asks of probes, and what stands in their way. Pure."""

import re

from setpoint_operator.control.plan import Plan
from setpoint_operator.control.probing.alternatives import NO_DRAFTS
from setpoint_operator.digests import digest_of
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec.names import GROUP
from setpoint_operator.status.rollout import Stage
from setpoint_tuner.load import FEWEST_MINUTES, MOST_MINUTES, USUAL_MINUTES
from setpoint_tuner.probing.schedule import ProbeRequest, Wishes

REQUEST_ANNOTATION, MINUTES_ANNOTATION = f"{GROUP}/probe", f"{GROUP}/probe-minutes"


def request_in(annotations: dict[str, str]) -> ProbeRequest | None:
    """Each new value of the annotation asks for one probe."""
    if not (asked := annotations.get(REQUEST_ANNOTATION)):
        return None
    given = annotations.get(MINUTES_ANNOTATION, "")
    minutes = float(given) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", given) else USUAL_MINUTES
    return ProbeRequest(asked[:64], 60 * min(max(FEWEST_MINUTES, minutes), MOST_MINUTES))


def wishes_of(plan: Plan, request: ProbeRequest | None) -> Wishes:
    tuning, slo = plan.stable.tuning, plan.policy.slo
    about = digest_of([plan.revisions.stable.id, slo.percentile, slo.targets, plan.stable.price_per_hour])
    listed = [[each.name, each.overlay] for each in tuning.alternatives or ()]
    return Wishes(tuning.probes, about, digest_of(listed) if listed else "", request, _obstacle(plan))


def _obstacle(plan: Plan) -> str | None:
    if (candidate := plan.revisions.candidate) and candidate.stage is not Stage.ROLLED_BACK:
        return "a change is being rolled out"
    if runtime_of(plan.stable).always_drafts(plan.stable):
        return f"{NO_DRAFTS}, and this runtime can't pause it"
    if plan.stable.adapters:
        return "records don't show which requests use adapters, so a copy would leave their cost out"
    return None if plan.policy.defaults else "no engine has told its defaults"
