"""A measurement outranks a prediction. Pure."""

from setpoint_tuner.forecast import Forecast, rounded
from setpoint_tuner.load.search import WIDEST
from setpoint_tuner.probing.state import PROMOTED, SPEC, Setting
from setpoint_tuner.state import TunerState


def corrected(forecast: Forecast, measured: Setting | None) -> Forecast:
    """By how wrong the twin was at the time, so that it still follows a slower machine or a larger fleet."""
    correction = _correction(measured)
    if not forecast.capacity_range or correction == forecast.correction:
        return forecast
    capacity = forecast.capacity_range.times((correction or 1) / (forecast.correction or 1))
    return forecast.model_copy(update={"capacity_range": capacity, "correction": correction})


def _correction(measured: Setting | None) -> float | None:
    if not (measured and measured.predicted and (found := measured.range)):
        return None
    is_narrow = found.high <= (1 + WIDEST) * found.low
    agreed = found.mean if is_narrow else min(max(measured.predicted, found.low), found.high)
    return rounded(agreed / measured.predicted)


def shown_loss(state: TunerState) -> str | None:
    """Why the knobs in force are known to be worse than the spec's."""
    promoted, measurement = state.measured, state.probes and state.probes.measurement
    if not (measurement and promoted and promoted.name == PROMOTED and (spec := measurement.named(SPEC))):
        return None
    is_below = promoted.missed_at and spec.held_at and promoted.missed_at < spec.held_at
    if not (is_below or (promoted.gain and promoted.gain.high < 1)):
        return None
    return f"Back at the spec's knobs, since probe {measurement.number} measured that {promoted}, and {spec}."
