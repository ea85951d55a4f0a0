"""A scenario: a profile, an SLO, traffic, and how the stand-in for reality differs from the twin."""

import math
import random
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from setpoint_operator.runtimes import runtime_of
from setpoint_operator.spec import Spec
from setpoint_tuner.estimating.profile import MEMORY_SHARE
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.profiles import bundled_names, load_profile
from setpoint_tuner.traces import read_trace
from setpoint_tuner.workload import Workload
from testkit.processes import ROOT
from testkit.scenarios import models, tables

FOLDER = ROOT / "benchmarks/tuner/scenarios"
SAMPLE_REQUESTS, MAX_MODEL_LEN = 1200, 32768
_DRIFT_SECONDS = 250  # from one slow spell to the next

Lengths = Annotated[list[tuple[PositiveFloat, PositiveInt, PositiveInt]], Field(min_length=1)]


class Section(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    pass


class Traffic(Section):
    prompt: Lengths | None = None  # each is a share, the least and the most
    output: Lengths | None = None
    trace: Path | None = None
    burstiness: PositiveFloat = 1
    clients: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt or self.output) if self.trace else not (self.prompt and self.output):
            raise ValueError("give either trace, or both prompt and output")
        lengths = [self.prompt or [], self.output or []]
        if any(least > most for each in lengths for _, least, most in each):
            raise ValueError("a length is [share, least, most], and least is above most")
        if sum(max((most for *_, most in each), default=0) for each in lengths) > MAX_MODEL_LEN:
            raise ValueError(f"a prompt and its output may have at most {MAX_MODEL_LEN} tokens")
        return self


class Reality(Section):
    tile: PositiveInt = 64
    noise: float = Field(0.06, ge=0, le=1)
    drift: float = Field(0.03, ge=0, lt=1)


@dataclass(frozen=True)
class StandIn:
    """A profile's costs, and others that the twin's model has no term for."""

    base: object
    tile: int
    noise: float
    slowness: float = 1.0
    request: float = 0.0

    def seconds(self, prefill_tokens, decodes, sampled, prefill_context, decode_context):
        if prefill_tokens:  # matrix multiplies run in whole tiles
            prefill_tokens = self.tile * math.ceil((prefill_tokens + decodes) / self.tile) - decodes
        else:  # a graph is captured for only some batch sizes
            decodes = 16 * math.ceil(decodes / 16) if decodes > 8 else 8
        seconds = self.base.seconds(prefill_tokens, decodes, sampled, prefill_context, decode_context)
        interference = 1.5e-5 * math.sqrt(prefill_tokens * decodes)
        return self.slowness * (seconds + interference + 2e-5 * math.sqrt(decode_context / 16))


class Stage(Section):
    """The hardware and the traffic, which control scenarios have too."""

    profile: str
    traffic: Traffic
    reality: Reality = Reality()

    @classmethod
    def read(cls, path: Path) -> Self:
        """Files that it names are looked for beside it, and then from the working directory."""

        def located(name):
            return path.parent / name if (path.parent / name).is_file() else Path(name)

        scenario = cls.model_validate(yaml.safe_load(path.read_bytes()))
        profile, traffic = scenario.profile, scenario.traffic
        is_named = profile in (*bundled_names(), *tables.NAMES) or models.is_estimated(profile)
        profile = profile if is_named else str(located(profile))
        traffic = traffic.model_copy(update={"trace": traffic.trace and located(traffic.trace)})
        scenario = scenario.model_copy(update={"profile": profile, "traffic": traffic})
        scenario.config.check(scenario.policy.start)
        scenario.sample(0)
        return scenario

    @cached_property
    def _hardware(self):
        if self.profile in tables.NAMES:
            return (steps := tables.MeasuredSteps(self.profile)), steps.config
        profile = (models.estimated if models.is_estimated(self.profile) else load_profile)(self.profile)
        return profile.cost, profile.config

    @cached_property
    def config(self):
        return replace(self._hardware[1], max_model_len=MAX_MODEL_LEN)

    @cached_property
    def stand_in(self):
        return StandIn(self._hardware[0], self.reality.tile, self.reality.noise)

    @cached_property
    def _trace(self):
        """Lengths are not scaled. Rows past the context length are skipped."""
        return Workload(read_trace(self.traffic.trace).within(MAX_MODEL_LEN).requests).without_lulls()

    def slowness(self, phase):
        return 1 + self.reality.drift * math.sin(2 * math.pi * phase)

    def drift(self, seed):
        return lambda now, knobs: self.slowness(now / _DRIFT_SECONDS + 0.618 * seed)

    def sample(self, seed):
        """From a trace, it is an unbroken run from a point that the seed picks."""
        traffic = self.traffic
        if not traffic.trace:
            prompt, output = (
                one_of(*((share, between(least, most)) for share, least, most in lengths))
                for lengths in (traffic.prompt, traffic.output)
            )
            requests = (
                SyntheticMix(prompt, output, traffic.burstiness).draw(SAMPLE_REQUESTS, seed=seed).requests
            )
        elif (spare := len(self._trace.requests) - SAMPLE_REQUESTS) > 0:
            requests = self._trace.requests[random.Random(seed).randrange(spare) :][:SAMPLE_REQUESTS]
        else:
            requests = self._trace.reshuffled(seed, at_least=SAMPLE_REQUESTS).requests
        return Workload(requests, traffic.clients)

    def stream(self, tokens_per_second, seed):
        """Endless arrivals, each with the pause before it. None of its samples is one that scores.

        With no `tokens_per_second`, they come one a second.
        """
        for lap in count():
            workload = self.sample(1000 * (seed + 1) + lap)
            by_request = len(workload.requests) / workload.period
            stretch = workload.tokens_per_second / tokens_per_second if tokens_per_second else by_request
            for last, each in pairwise(workload.requests):
                # Only the first span, a system prompt, is the same text on the next lap.
                prefix = tuple(name + lap * 10**9 * bool(index) for index, name in enumerate(each.prefix))
                yield replace(each, arrival=stretch * (each.arrival - last.arrival), prefix=prefix)


class Scenario(Stage):
    slo: dict[str, Any]
    engine: dict[str, Any] = {}

    @cached_property
    def policy(self):
        spec = {"model": "simulated", "slo": self.slo, "engine": self.engine, "tuning": {"mode": "Apply"}}
        spec = Spec.model_validate(spec | {"runtime": self.config.runtime})
        return runtime_of(spec).policy(spec, self.config.capacity.in_full(MEMORY_SHARE))
