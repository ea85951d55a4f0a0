"""What is worth telling of a change from one status to the next. Pure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from setpoint_operator.control.incidents import new_among
from setpoint_operator.control.plan import Plan
from setpoint_operator.control.rollout.revisions import needs_check
from setpoint_operator.spec import Spec
from setpoint_operator.status import AdapterState, ResourceStatus, Status, TunerStatus
from setpoint_operator.status.rollout import RolloutState, Stage
from setpoint_tuner.controller import describe
from setpoint_tuner.forecast import Figures
from setpoint_tuner.policy import Mode
from setpoint_tuner.probing.consequences import shown_loss
from setpoint_tuner.probing.state import ProbeState
from setpoint_tuner.slo import format_seconds
from setpoint_tuner.state import FinishedTrial, Result, TunerState

UNREADABLE = "StatusUnreadable"


class Event(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False
    line: str | None = None  # for a terminal; None where its narrator has said as much


def events(before: Status, after: Status, plan: Plan | None) -> Iterator[Event]:
    """`plan` is the one that led to `after`. A pass that was halted has none."""
    yield from stalls(before, after)
    for incident in new_among(after.incidents or (), before.incidents):
        yield _warning(incident.reason, f"{incident.member}: {incident.cause}")
    earlier, wanted = before.count_wanted(), after.count_wanted()
    if after.autoscaling and None not in (earlier, wanted) and wanted != earlier:
        reason = "ReplicasWanted" if isinstance(after, TunerStatus) else "Scaled"
        yield Event(reason, f"To {wanted}. {after.autoscaling.reason}")
    if before.tuning and after.tuning:
        yield from _of_tuning(before.tuning, after.tuning, plan)
    if before.rollout and after.rollout and plan:
        yield from _of_rollout(before.rollout, after.rollout, plan.asked)
    failed_before = {each.name for each in before.adapters or () if each.state is AdapterState.FAILED}
    for adapter in after.adapters or ():
        if adapter.state is AdapterState.FAILED and adapter.name not in failed_before:
            yield _warning("AdapterFailed", f"Adapter {adapter.name}: {adapter.message}")


def stalls(before: ResourceStatus, after: ResourceStatus) -> Iterator[Event]:
    stalled, last = after.condition("Stalled"), before.condition("Stalled")
    if stalled and stalled.status == "True" and not (last and last.reason == stalled.reason):
        yield Event(stalled.reason, stalled.message, is_warning=True)


def loss(fields: Sequence[str]) -> Event:
    return _warning(
        UNREADABLE, f"The rest of its status is kept, but this couldn't be read: {', '.join(fields[:8])}."
    )


def _of_tuning(before: TunerState, after: TunerState, plan: Plan | None) -> Iterator[Event]:
    told = {trial.number for trial in before.trials}
    for trial in after.trials:
        if trial.number not in told:
            is_bad = trial.result in (Result.CRASHED, Result.ROLLED_BACK)
            yield Event(f"Trial{trial.result}", account_of(trial), is_bad, describe(trial))
    if (
        plan
        and plan.policy.mode is not Mode.APPLY
        and before.has_unsaved_knobs
        and before.knobs != after.knobs
    ):
        message = f"Leaving Apply dropped promoted knobs that the spec doesn't have: {before.knobs}"
        yield _warning("KnobsDropped", message)
    if after.fallback and after.fallback != before.fallback:
        yield _warning("KnobsFellBack", str(after.fallback))
    if before.knobs != after.knobs and (loss := shown_loss(after.updated(knobs=before.knobs))):
        yield _warning("PromotionUndone", loss)
    if after.probes:
        yield from _of_probes(before.probes or ProbeState(), after.probes)


def _of_probes(before: ProbeState, after: ProbeState) -> Iterator[Event]:
    if (last := after.last) and last.number >= before.next_number:
        yield Event(f"Probe{last.result}", last.message, line=last.message)
    if after.running and not before.running:
        yield Event("ProbeStarted", after.message, line=after.message)


def _of_rollout(before: RolloutState, after: RolloutState, asked: Spec) -> Iterator[Event]:
    """One pass may go through several stages. A rollback is told as a stall."""
    old, new, stable = before.candidate, after.candidate, after.stable
    if stable.has_split and not before.stable.has_split:
        yield _news(
            "CommitPinned", f"Engines had loaded different commits. Restarting them at {stable.commit}."
        )
    if old and not new and stable.id == before.stable.id:
        if old.stage is Stage.REPLACING:
            yield _news("RolloutComplete", f"Every engine runs revision {stable.id}.")
        else:
            yield _news("RolloutCancelled", f"The spec is back at revision {stable.id}.")
    if not new or new.stage is Stage.ROLLED_BACK:
        return

    stage = old.stage if old and old.id == new.id else None
    if stage in (None, Stage.ROLLED_BACK):
        yield _news("RolloutStarted", f"Checking revision {new.id}, while {before.stable.id} serves.")
        stage = Stage.CHECKING
    if stage is new.stage:
        return
    if stage is Stage.CANARY:
        yield _news("CanaryPromoted", f"Revision {new.id}: {after.history[-1].reason}")
    elif new.is_unchecked:
        yield _warning(
            "CheckSkipped", f"No node takes a pod with no GPU, so revision {new.id} goes on unchecked."
        )
    elif needs_check(asked, Spec.model_validate(before.stable.spec)):
        at = f", at commit {new.commit}" if new.commit else ""
        yield _news("CheckPassed", f"Revision {new.id} can serve {asked.model}{at}.")
    yield _news("CanaryStarted" if new.stage is Stage.CANARY else "ReplacingEngines", new.message)


def _news(reason: str, message: str) -> Event:
    return Event(reason, message, line=f"{reason}: {message}")


def _warning(reason: str, message: str) -> Event:
    return Event(reason, message, is_warning=True, line=f"Warning: {message}")


def account_of(trial: FinishedTrial) -> str:
    """The verdict, the knobs, and the twin's prediction beside what was observed."""
    sentences = [describe(trial), f"Its knobs: {trial.knobs}."]
    if prediction := trial.prediction:
        sentences.append(f"Predicted: {prediction}, {_figures(prediction.at_this_load)}.")
    if trial.measured:
        sentences.append(f"Observed: {_figures(trial.measured)}.")
    if trial.measured and trial.before:
        sentences.append(f"Observed before it: {_figures(trial.before)}.")
    return " ".join(sentences)


def _figures(figures: Figures) -> str:
    times = (f"{target} {format_seconds(seconds)}" for target, seconds in figures.seconds.items())
    return ", ".join([f"{figures.tokens_per_second:g} tokens/s", *times])
