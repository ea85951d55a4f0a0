"""What a runtime says of itself. The back ends turn it into a pod or a process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_operator.spec import Spec
from setpoint_tuner.offline.profiles import Profile
from setpoint_tuner.policy import Policy


class MissingRuntimeError(Exception):
    """It isn't installed on this machine. The message says how to get it."""


@dataclass(frozen=True)
class Images:
    """The bundled engine's, which the operator is installed with."""

    cpu: str
    cuda: str


@dataclass(frozen=True)
class Environment:
    defaults: Mapping[str, str] = field(default_factory=dict)  # the user's own variables overrule these
    fixed: Mapping[str, str] = field(default_factory=dict)  # and these overrule the user's


class EngineRuntime(Protocol):
    program: str  # in its image
    check_program: str
    is_ours: bool  # otherwise it needs the plugin, and its image has no `setpoint`
    refusal_codes: tuple[int, ...]  # exits, before it has served, that starting again won't mend

    def image(self, spec: Spec, ours: Images) -> str: ...

    def local_program(self) -> list[str]:
        """Raises MissingRuntimeError."""

    def arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        """Only what needs a new process. `folder` is where a model from a claim or from S3 is."""

    def local_check_program(self) -> list[str]: ...

    def check_arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        """For a process that needs no GPU, and exits with the cause if the model can't be served."""

    def by_hand(self, model: str, flags: Sequence[str]) -> list[str]:
        """The arguments for an engine that has the user's own flags in place of a spec."""

    def environment(self, spec: Spec, *, is_local: bool) -> Environment: ...

    def policy(self, spec: Spec, reported: Knobs | None) -> Policy:
        """`reported` has the capacity and the memory share that its engines were last seen to start with."""

    def supposed_config(self, profile: Profile) -> SchedulerConfig:
        """For planning with a profile that was measured on the other runtime."""


def as_flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value]
