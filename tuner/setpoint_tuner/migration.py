"""Brings the `status.tuning` of an earlier release up to date, as it is read."""

from typing import Any


def migrated(stored: Any) -> Any:
    """History is kept. A trial in flight was judged by other rules, so it is voided."""
    trial = stored.get("trial") if isinstance(stored, dict) else None
    if not (isinstance(trial, dict) and "fleetSize" in trial and isinstance(trial.get("baseline"), dict)):
        return stored
    kept = ("number", "knobs", "goal", "started", "prediction")
    voided = {name: trial[name] for name in kept if name in trial} | {
        "against": trial["baseline"].get("knobs"),
        "ended": trial.get("started"),
        "result": "Voided",
        "reason": "Setpoint was upgraded",
    }
    history = stored.get("trials", [])
    trials = [*history, voided] if isinstance(history, list) else history
    return stored | {
        "trial": None,
        "trials": trials,
        "phase": "Observing",
        "message": "Setpoint was upgraded.",
    }
