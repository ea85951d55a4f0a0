"""Volumes, as in a Pod. There is no hostPath: a resource must not reach further than a restricted Pod."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from setpoint_operator.spec.rules import LABEL, ObjectName, cel, check_one_of, matching, one_of, shaped
from setpoint_operator.spec.section import Flag, Section
from setpoint_operator.spec.units import Quantity

OUR_VOLUMES = ("scratch", "model", "cache", "shm", "plugin")
_OURS_RULE = f"name must not be one of {', '.join(OUR_VOLUMES)}, which the operator uses"
_SOURCES = ("persistentVolumeClaim", "configMap", "secret", "emptyDir", "csi")

VolumeName = Annotated[
    str, shaped(LABEL, longest=63), matching(LABEL, "must be lower-case letters, digits and dashes")
]


class ClaimVolume(Section):
    claim_name: ObjectName
    """A PersistentVolumeClaim in this namespace."""
    read_only: Flag | None = None
    """Whether every mount of it is read-only."""


class Item(Section):
    key: str = Field(max_length=253)
    """An entry."""
    path: str = Field(max_length=1024)
    """Its file, within the volume."""


class Entries(Section):
    items: list[Item] | None = Field(None, max_length=32)
    """The entries that become files. By default all, under their own names."""
    default_mode: int | None = Field(None, ge=0, le=0o777, strict=True)
    """The files' permissions."""


class ConfigMapVolume(Entries):
    name: ObjectName
    """A ConfigMap in this namespace."""
    optional: Flag | None = None
    """Whether the pod starts without it."""


class SecretVolume(Entries):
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
            one_of(*_SOURCES),
            (f"!(self.name in {list(OUR_VOLUMES)})", _OURS_RULE),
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
        if self.name in OUR_VOLUMES:
            raise ValueError(_OURS_RULE)
        check_one_of(self, *_SOURCES)
        return self


class VolumeMount(Section):
    name: VolumeName
    """One of volumes."""
    mount_path: Annotated[
        str, shaped(r"/[^\x00]+", longest=1024), matching(r"/[^\x00]+", "must be an absolute path")
    ]
    """Where the container sees it."""
    sub_path: str | None = Field(None, max_length=1024)
    """A path within the volume, in place of its root."""
    sub_path_expr: str | None = Field(None, max_length=1024)
    """The same, with $(NAME) for a variable."""
    read_only: Flag | None = None
    """Whether the container may only read it."""
