"""What a runtime says of itself. The back ends turn it into a pod or a process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_operator.spec import Spec
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import Profile


class MissingRuntimeError(Exception):
    """It isn't installed on this machine. The message says how to get it."""


@dataclass(frozen=True)
class Platform:
    """What the operator is installed with: the bundled engine's images, and its pods' address family."""

    cpu_image: str
    cuda_image: str
    is_ipv6: bool = False
    assigns_users: bool = False  # as OpenShift does


@dataclass(frozen=True)
class PodNeeds:
    image: str  # unless the spec names one
    fetch_image: str | None = None  # one that has `setpoint`, if the engine's hasn't
    host: str = "0.0.0.0"
    flags: Sequence[str] = ()  # for an engine, and not for its check
    commit_flag: str | None = None  # None if it reads the commit's variable by itself
    shared_memory: bool = False
    writes_tmp: bool = False  # whatever TMPDIR says
    assigns_users: bool = False  # its platform does
    memory: str = "8Gi"  # that it asks for, unless the spec says
    security: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PodFolders:
    scratch: str
    cache: str | None  # that outlives the pod


@dataclass(frozen=True)
class Environment:
    defaults: Mapping[str, str] = field(default_factory=dict)  # the user's own variables overrule these
    fixed: Mapping[str, str] = field(default_factory=dict)  # and these overrule the user's


class EngineRuntime(Protocol):
    program: str  # in its image
    check_program: str
    needs_plugin: bool  # on its PYTHONPATH
    refusal_codes: tuple[int, ...]  # exits, before it has served, that starting again won't mend

    def pod_needs(self, spec: Spec, platform: Platform) -> PodNeeds: ...

    def can_pin(self, spec: Spec) -> bool:
        """Whether its engines can be held to one commit of the model."""

    def always_drafts(self, spec: Spec) -> bool:
        """Whether it speculates, with no knob to pause that."""

    def allowed_origins(self, spec: Spec) -> list[str]:
        """The web pages that may read its answers."""

    def fixed_at_start(self, spec: Spec) -> object:
        """What needs a new process on this runtime alone, as JSON. It must not change between releases."""

    def local_program(self) -> list[str]:
        """Raises MissingRuntimeError."""

    def arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        """Only what needs a new process. `folder` is where a model from a claim or from S3 is."""

    def local_check_program(self) -> list[str]: ...

    def check_arguments(self, spec: Spec, folder: str | None, listening: Sequence[str]) -> list[str]:
        """For a process that needs no GPU, and exits with the cause if the model can't be served."""

    def by_hand(self, model: str, flags: Sequence[str]) -> list[str]:
        """The arguments for an engine that has the user's own flags in place of a spec."""

    def environment(self, spec: Spec, folders: PodFolders | None) -> Environment:
        """With no `folders`, on this machine."""

    def policy(self, spec: Spec, reported: Knobs | None) -> Policy:
        """`reported` has the capacity and the memory share that its engines were last seen to start with."""

    def supposed_config(self, profile: Profile) -> SchedulerConfig:
        """For planning with a profile that was measured on the other runtime."""


def as_flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value]
