"""What `setpoint up` prints: each thing once, and again when it changes."""

from collections.abc import Callable
from pathlib import Path

from setpoint_operator.status import GatewayStatus, Status
from setpoint_tuner.state import Phase


class Narrator:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.has_served = False
        self._said: dict[str, str | None] = {}

    def say_once(self, topic: str, line: str | None) -> None:
        if line and self._said.get(topic) != line:
            self.say(line)
        self._said[topic] = line

    def tell_of_deployment(self, status: Status, path: Path) -> None:
        if ready := status.condition("Ready"):
            self.say_once("suspend", ready.message if ready.reason == "Suspended" else None)
        if ready and status.tuning:
            self._tell_of_scaling(status)
            self._tell_of_health(status)
            self._tell_of_tuning(status, f"merge this into {path}")

    def tell_of_tuner(self, status: Status) -> None:
        ready = status.condition("Ready")
        self.say_once("ready", ready.message if ready else None)
        self.has_served = True
        self._tell_of_scaling(status)
        self._tell_of_tuning(status, "give vLLM these flags")

    def _tell_of_scaling(self, status: Status) -> None:
        if status.autoscaling and (wanted := status.count_wanted()) is not None:
            self.say_once("scaling", f"Engines wanted: {wanted}. {status.autoscaling.reason}")

    def _tell_of_tuning(self, status: Status, how_to_apply: str) -> None:
        if not ((slo := status.condition("SLOMet")) and status.tuning):
            return
        self.say_once("knobs", f"Knobs: {status.tuning.knobs}" if self.has_served else None)
        is_news = slo.status != "Unknown" or slo.reason == "MayQueueUpstream"
        if is_news and self._said.get("slo") != slo.status:
            self._said["slo"] = slo.status
            self.say(f"SLO {'unknown' if slo.status == 'Unknown' else slo.reason.lower()}. {slo.message}")
        is_progress = status.tuning.message.startswith("Collecting requests:")
        if is_progress or status.tuning.phase not in (Phase.WAITING, Phase.OBSERVING):
            self.say_once("tuning", status.tuning.message)
        patch = status.tuning.patch if status.tuning.recommendation else None
        self.say_once("patch", patch and f"To apply that, {how_to_apply}:\n{patch.rstrip()}")

    def tell_of_gateway(self, status: GatewayStatus) -> None:
        self._tell_of_health(status)
        names = status.condition("NamesUnique")
        self.say_once("names", names.message if names and names.status == "False" else None)

    def _tell_of_health(self, status: Status | GatewayStatus) -> None:
        tenants, ready, stalled = map(status.condition, ("TenantsReady", "Ready", "Stalled"))
        self.say_once("tenants", f"Tenants: {tenants.message}" if tenants else None)
        store = status.condition("StoreReady")
        self.say_once("store", f"Store: {store.message}" if store else None)
        is_stalled = stalled and stalled.status == "True"
        is_rolling = isinstance(status, Status) and status.rollout and status.rollout.candidate
        if not ready or (is_rolling and status.ready_replicas and not is_stalled):  # it has its own lines
            self._said["ready"] = None
        elif ready.status == "True":
            self.has_served = True
            self.say_once("ready", f"Ready at {status.url}/v1")
        elif self.has_served or is_stalled:
            self.say_once("ready", f"Not ready: {ready.message}")
