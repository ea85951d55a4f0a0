"""What the control loop needs from wherever the engines run."""

from typing import Protocol

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.control.events import Event
from setpoint_operator.control.workloads import NO_ROLLOUT, ExtraEngine, Rollout, Workloads
from setpoint_operator.spec import Spec
from setpoint_operator.status import Status


class StalledError(Exception):
    """Retrying won't help until a person changes something."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Journal(Protocol):
    async def save(self, status: Status) -> None: ...

    async def record(self, event: Event) -> None: ...


class Backend(Journal, Protocol):
    async def ensure(self, spec: Spec, knobs: Knobs | None, rollout: Rollout = NO_ROLLOUT) -> None:
        """Makes engines and a gateway exist as the spec says.

        A new engine starts at these knobs. With None, it has its own defaults where the spec gives none.
        """

    async def ensure_keys(self, spec: Spec) -> None:
        """Only gives the gateway its tenants' keys. A revoked one must stop even while all else waits."""

    async def ensure_extra(self, extra: ExtraEngine | None) -> None:
        """Makes a probe's engine exist, or not. What stops it is its own problem, and stalls nothing."""

    async def workloads(self) -> Workloads: ...
