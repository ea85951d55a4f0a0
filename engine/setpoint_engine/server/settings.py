"""All that `setpoint serve` can be told."""

from dataclasses import dataclass, field

from setpoint_engine.core.config import Admission, Preemption
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_engine.core.speculation import Speculation


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: str
    revision: str | None = None
    served_model_names: tuple[str, ...] = ()
    dtype: str = "auto"
    quantization: str | None = None
    device: str = "auto"
    kernels: str = "auto"
    tensor_parallel_size: int = 1
    threads: int | None = None
    max_model_len: int | None = None
    adapters: dict[str, str] = field(default_factory=dict)  # a hub id or a folder, by name
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    speculation: Speculation | None = None

    knobs: dict[Knob, float | None] = field(default_factory=dict)
    capacity: Capacity = field(default_factory=Capacity)
    admission: Admission = Admission.MAX_UTILIZATION
    preemption: Preemption = Preemption.AUTO
    chunked_prefill: bool = True
    prefix_caching: bool = True
    max_waiting: int = 4096

    memory_limit: int | None = None
    swap_bytes: int | None = None
    block_size: int = 16
    max_blocks: int | None = None

    api_key: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    gateway_only: bool = False
    stall_seconds: float = 60.0

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_model_names or (self.model,)

    def starting_knobs(self) -> Knobs:
        given = {knob: value for knob, value in self.knobs.items() if value is not None}
        if self.speculation:
            given.setdefault(Knob.SPECULATION, Knob.SPECULATION.default)
        elif Knob.SPECULATION in given:
            raise SettingError(
                f"{Knob.SPECULATION} needs --speculative-config, to say where drafts come from"
            )
        self.capacity.check(knobs := Knobs.starting(given))
        return knobs
