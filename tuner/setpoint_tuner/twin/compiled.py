"""Calls the twin in `native/`, which the install has compiled. The fields follow `native/interface.hpp`."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from setpoint_engine.core.config import Admission, Preemption, Runtime, SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.twin.cost import Clock, CostModel
from setpoint_tuner.twin.drafting import Drafting

BINS, SHORTEST_SECONDS, BIN_WIDTH = 5200, 1e-4, 0.004
_OtherClock = ctypes.CFUNCTYPE(c_double, *[c_double] * 5)
_TERMS = (
    "step token prefill_step decode sample prefill_position decode_position "
    "experts expert_share noise request"
)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Settings(Structure):
    _fields_ = _fields(
        (c_int64, "sequences budget chunk most_drafts blocks block_size window prefix_caching"),
        (c_int64, "admission preemption swap_blocks"),
        (c_double, "swap_block_cost"),
        (
            c_int64,
            "chunked_prefill is_vllm schedules_ahead chunks_lone_prompts state_blocks cuts_at widest_step",
        ),
        (c_double, "windowed_share"),
        (c_int64, "stages ranks in_lockstep"),
    )

    def __init__(self, config: SchedulerConfig, knobs: Knobs) -> None:
        super().__init__(
            sequences=knobs.max_num_seqs,
            budget=knobs.max_num_batched_tokens,
            chunk=max(knobs.chunk_size, config.cuts_prompts_at),
            most_drafts=knobs.num_speculative_tokens or 0,
            blocks=min(config.memory.blocks(knobs), (1 << 60) // config.memory.block_size),
            block_size=config.memory.block_size,
            window=config.window or 0,
            prefix_caching=config.prefix_caching,
            admission=list(Admission).index(config.admission),
            preemption=list(Preemption).index(config.swap.mode),
            swap_blocks=config.swap.blocks,
            swap_block_cost=config.swap.block_cost_in_tokens,
            chunked_prefill=config.chunked_prefill,
            is_vllm=config.runtime is Runtime.VLLM,
            schedules_ahead=config.schedules_ahead,
            chunks_lone_prompts=config.chunks_lone_prompts,
            state_blocks=config.state_blocks,
            cuts_at=config.cuts_prompts_at,
            widest_step=config.capacity.max_num_batched_tokens
            * (config.pipeline_stages + config.schedules_ahead),
            windowed_share=config.windowed_share,
            stages=config.pipeline_stages,
            ranks=config.data_parallel_ranks,
            in_lockstep=config.ranks_in_lockstep,
        )


class Costs(Structure):
    _fields_ = _fields(
        (_OtherClock, "other_clock"),
        (c_double, _TERMS),
        (c_int64, "tile bend_count"),
        (POINTER(c_double), "bends drafted accepted"),
        (c_double, "draft_cost_share"),
    )

    def __init__(self, clock: Clock, drafting: Drafting) -> None:
        super().__init__(noise=clock.noise, request=clock.request, draft_cost_share=drafting.cost_share)
        self.drafted, self.accepted = _doubles(drafting.drafted), _doubles(drafting.accepted)
        self.errors = errors = list[BaseException]()

        def seconds(prefill_tokens: float, *rest: float) -> float:
            try:
                return clock.seconds(int(prefill_tokens), *rest)
            except BaseException as error:  # it can't pass through C++, so it is raised afterwards
                errors.append(error)
                return 1.0

        if type(clock) is not CostModel:
            self.other_clock = _OtherClock(seconds)
            return
        for term in _TERMS.split():
            setattr(self, term, getattr(clock, term))
        self.tile, self.bend_count, self.bends = clock.tile, len(clock.bends), _doubles(clock.bends)


class Run(Structure):
    _fields_ = _fields(
        (c_void_p, "rows spans"),
        (c_int64, "row_count engines most_open"),
        (c_double, "stretch"),
        (c_int64, "is_once filling_steps gives_up"),
        (c_double, "allowance"),
        (c_double * 3, "limits"),
    )


class Result(Structure):
    _fields_ = _fields(
        (c_void_p, "histograms"),
        (c_double * 3, "samples misses total_seconds"),
        (c_double, "seconds"),
        (c_int64, "sent backlog was_cut_short preemptions work prompt_tokens cached_tokens"),
    )


def replay(settings: Settings, costs: Costs, run: Run, result: Result) -> None:
    _library().replay(*map(ctypes.byref, (settings, costs, run, result)))
    if costs.errors:
        raise costs.errors[0]


def _doubles(values: Any) -> Any:
    flat = np.ravel(values).tolist()
    return (c_double * len(flat))(*flat)


@cache
def _library() -> ctypes.CDLL:
    if not (spec := find_spec("setpoint_tuner.twin._native")):
        raise ImportError("the twin isn't compiled: install Setpoint with pip, which needs a C++ compiler")
    return ctypes.CDLL(spec.origin)
