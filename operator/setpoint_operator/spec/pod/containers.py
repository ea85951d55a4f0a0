"""Security contexts, and containers beside the engine's. None can be privileged, or reach the node."""

from typing import Annotated, Literal

from pydantic import Field

from setpoint_operator.spec.pod.resources import Resources
from setpoint_operator.spec.pod.variables import Variable, Variables
from setpoint_operator.spec.pod.volumes import VolumeMount
from setpoint_operator.spec.rules import LABEL, matching, shaped
from setpoint_operator.spec.section import Flag, Section

OUR_CONTAINERS = ("engine", "check", "fetch")

Image = Annotated[str, shaped("[!-~]+", longest=512), matching("[!-~]+", "must name an image")]
Id = Annotated[int, Field(ge=0, le=2**31 - 1, strict=True)]
Words = Annotated[list[Annotated[str, Field(max_length=32768)]], Field(max_length=64)]


class Capabilities(Section):
    add: list[Literal["IPC_LOCK", "SYS_NICE", "NET_BIND_SERVICE"]] | None = Field(None, max_length=3)
    """Those to keep. RDMA needs IPC_LOCK, and vLLM on a CPU binds its memory with SYS_NICE."""
    drop: list[Literal["ALL"]] | None = Field(None, max_length=1)
    """All others are dropped in any case."""


class ContainerSecurity(Section):
    run_as_user: Id | None = None
    """By default 65532, and on OpenShift the one that it assigns. 0 is root."""
    run_as_group: Id | None = None
    """By default, the image's."""
    run_as_non_root: Flag | None = None
    """By default true, unless runAsUser is 0."""
    read_only_root_filesystem: Flag | None = None
    """By default true for engines and gateways."""
    allow_privilege_escalation: Literal[False] | None = None
    """It is never allowed."""
    capabilities: Capabilities | None = None
    """By default, none."""


class SeccompProfile(Section):
    type: Literal["RuntimeDefault"]
    """The only one."""


class PodSecurity(ContainerSecurity):
    fs_group: Id | None = None
    """The group that owns its volumes."""
    fs_group_change_policy: Literal["Always", "OnRootMismatch"] | None = None
    """When a volume's files are given to that group."""
    supplemental_groups: list[Id] | None = Field(None, max_length=32)
    """More groups."""
    seccomp_profile: SeccompProfile | None = None
    """Always the container runtime's own."""


class Port(Section):
    container_port: int = Field(ge=1, le=65535, strict=True)
    """Where it listens. The engine has 8000."""
    name: Annotated[str, shaped(LABEL, longest=15)] | None = None
    """For a Service or a PodMonitor."""
    protocol: Literal["TCP", "UDP"] = "TCP"
    """As in a Pod."""


class Container(Section):
    name: Annotated[
        str, shaped(LABEL, longest=63), matching(LABEL, "must be lower-case letters, digits and dashes")
    ]
    """No other container of the pod may have it."""
    image: Image
    """Its image."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """As in a Pod."""
    command: Words | None = None
    """By default, the image's."""
    args: Words | None = None
    """By default, the image's."""
    working_dir: str | None = Field(None, max_length=1024)
    """By default, the image's."""
    env: list[Variable] | None = Field(None, max_length=64)
    """Its environment variables."""
    env_from: list[Variables] | None = Field(None, max_length=16)
    """Secrets and ConfigMaps whose entries are variables."""
    ports: list[Port] | None = Field(None, max_length=8)
    """Where it listens."""
    resources: Resources | None = None
    """As in a Pod."""
    volume_mounts: list[VolumeMount] | None = Field(None, max_length=16)
    """Where it sees the pod's volumes."""
    security_context: ContainerSecurity | None = None
    """By default, that of the pod."""
