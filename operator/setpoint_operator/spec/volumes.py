"""Volumes, as in a Pod. There is no hostPath: a resource must not reach further than a restricted Pod."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from setpoint_operator.spec.rules import LABEL, ObjectName, cel, matching, shaped
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.units import Quantity

_OURS = ("scratch", "model", "cache", "shm", "plugin")
_OURS_RULE = f"name must not be one of {', '.join(_OURS)}, which the operator uses"
_SOURCES = ("persistentVolumeClaim", "configMap", "secret", "emptyDir", "csi")
_ONE_SOURCE_RULE = f"must have one of {', '.join(_SOURCES)}"

Flag = Annotated[bool, Field(strict=True)]
VolumeName = Annotated[
    str, shaped(LABEL, longest=63), matching(LABEL, "must be lower-case letters, digits and dashes")
]


class ClaimVolume(Section):
    claim_name: ObjectName
    """A PersistentVolumeClaim in this namespace."""
    read_only: Flag | None = None
    """Whether every mount of it is read-only."""


class ConfigMapVolume(Section):
    name: ObjectName
    """A ConfigMap in this namespace."""
    optional: Flag | None = None
    """Whether the pod starts without it."""


class SecretVolume(Section):
    secret_name: ObjectName
    """A Secret in this namespace."""
    optional: Flag | None = None
    """Whether the pod starts without it."""


class EmptyVolume(Section):
    medium: Literal["Memory", ""] | None = None
    """Memory makes it a tmpfs."""
    size_limit: Quantity | None = None
    """The most that it may hold."""


class CsiVolume(Section):
    driver: ObjectName
    """The CSI driver's name."""
    read_only: Flag | None = None
    """Whether it is read-only."""
    volume_attributes: dict[str, str] | None = Field(None, max_length=32)
    """The driver's own settings."""


class Volume(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(
            (f"[{', '.join(f'has(self.{each})' for each in _SOURCES)}].exists_one(x, x)", _ONE_SOURCE_RULE),
            (f"!(self.name in {list(_OURS)})", _OURS_RULE),
        )
    )

    name: VolumeName
    """What volumeMounts calls it."""
    persistent_volume_claim: ClaimVolume | None = None
    """A claim."""
    config_map: ConfigMapVolume | None = None
    """A ConfigMap's entries, as files."""
    secret: SecretVolume | None = None
    """A Secret's entries, as files."""
    empty_dir: EmptyVolume | None = None
    """A folder that lasts as long as the pod."""
    csi: CsiVolume | None = None
    """A volume from a CSI driver, such as a bucket."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name in _OURS:
            raise ValueError(_OURS_RULE)
        if len(self.model_dump(exclude_none=True)) != 2:
            raise ValueError(_ONE_SOURCE_RULE)
        return self


class VolumeMount(Section):
    name: VolumeName
    """One of volumes."""
    mount_path: Annotated[
        str, shaped(r"/[^\x00]+", longest=1024), matching(r"/[^\x00]+", "must be an absolute path")
    ]
    """Where the engine sees it."""
    sub_path: str | None = Field(None, max_length=1024)
    """A path within the volume, in place of its root."""
    read_only: Flag | None = None
    """Whether the engine may only read it."""
