"""A profile: what one model costs on one kind of hardware. From `setpoint profile`, or bundled."""

import json
import re
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from setpoint_engine.core.config import SchedulerConfig
from setpoint_tuner.files import set_aside, write_atomically
from setpoint_tuner.twin.cost import CostModel

FORMAT_VERSION = 1
_BUNDLED = Path(__file__).parent
_MOST_BYTES = 1 << 20


class ProfileError(ValueError):
    pass


@dataclass(frozen=True)
class EstimateRange:
    """How far estimates of throughput were from real runs of this kind of model, unseen by the fit."""

    median: float
    upper_quartile: float
    borrowed_from: str | None = None  # the GPU that stood in for one with only rated figures


class Profile(BaseModel, frozen=True, allow_inf_nan=False):
    format_version: Literal[1] = 1
    model: str
    hardware: str
    measured: bool  # on this project's engine. Results from any other profile are marked as simulated.
    source: str = ""
    on_cpu: bool = False  # then a manifest's memory limit is what the memory knob is a share of
    largest_step: int  # in tokens, as `most_decodes` is in requests. Beyond these, the model extrapolates.
    most_decodes: int
    memory_share: float = Field(0.9, gt=0, le=1)  # as measured
    cost: CostModel
    config: SchedulerConfig
    error: EstimateRange | None = None  # of an estimate

    def is_of(self, model: str) -> bool:
        """By the words of their names, so that a fine-tune, or a folder of that name, is the same."""
        ours, theirs = (re.findall("[a-z0-9.]+", Path(each).name.lower()) for each in (self.model, model))
        return set(ours) <= set(theirs)

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        step, token, bends, *others = astuple(self.cost)
        costs = [step, token, *(cost for _, cost in bends), *others]
        if step < 1e-7 or not all(0 <= cost <= 3600 for cost in costs):
            raise ValueError("costs must be from 0 to 3600 s, and cost.step above 0")
        if self.cost.expert_share > 1:
            raise ValueError("cost.expert_share must be from 0 to 1")
        if self.error and not 0 <= self.error.median <= self.error.upper_quartile <= 10:
            raise ValueError("error must have a median, and an upper quartile from that to 10")
        memory, capacity = self.config.memory, self.config.capacity
        sizes = (memory.total_bytes, memory.bytes_per_block, memory.block_size, self.config.max_model_len)
        counts = (*astuple(capacity), self.largest_step, self.most_decodes)
        if not all(1 <= size < 1 << 60 for size in (*sizes, *counts)):
            raise ValueError("its sizes must be from 1 to 2^60")
        if not all(0 <= size < 1 << 60 for size in (*astuple(memory)[:-1], memory.max_blocks or 0)):
            raise ValueError("config.memory must hold sizes from 0 to 2^60")
        if not all(
            1 <= each <= 1024 for each in (self.config.pipeline_stages, self.config.data_parallel_ranks)
        ):
            raise ValueError("its stages and ranks must be from 1 to 1024")
        return self


def bundled_names() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.json"))


def load_profile(name_or_path: str | Path) -> Profile:
    name = str(name_or_path)
    path = _BUNDLED / f"{name}.json" if name in bundled_names() else Path(name)
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        choices = " or ".join(bundled_names())
        raise ProfileError(
            f"profile {name}: {error.strerror}; give a file from `setpoint profile`, or {choices}"
        ) from None
    try:
        return parse_profile(content)
    except ProfileError as error:
        raise ProfileError(f"profile {name}: {error}") from None


def parse_profile(content: bytes) -> Profile:
    if len(content) > _MOST_BYTES:
        raise ProfileError(f"it must be at most {_MOST_BYTES >> 20} MiB")
    try:
        fields = json.loads(content)  # from bytes, so that a BOM or UTF-16 is detected
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"it isn't the JSON that `setpoint profile` writes: {error}") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ProfileError("it is from a newer Setpoint; upgrade, or measure it again")
    try:
        return Profile.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "it is damaged"
        raise ProfileError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None


def save_profile(profile: Profile, path: Path) -> Path | None:
    """Returns where it has moved a file that was there, and that isn't a profile which we can read."""
    aside = None
    if path.is_file() and path.stat().st_size:
        try:
            load_profile(path.absolute())
        except ProfileError:
            aside = set_aside(path)
    write_atomically(path, profile.model_dump_json(indent=2) + "\n")
    return aside
