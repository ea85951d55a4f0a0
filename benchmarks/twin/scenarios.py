"""The simulated scenarios, and the stand-in for reality that they run on."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import load_profile
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.traces import read_trace
from setpoint_tuner.workload import Workload

REQUESTS = 1200  # that a setting's true capacity is measured on


@dataclass(frozen=True)
class Reality:
    """A profile's costs, and others that the twin's model has no term for."""

    base: object
    noise: float = 0.06
    request: float = 0.0

    def seconds(self, prefill_tokens, decodes, sampled, prefill_context, decode_context):
        if prefill_tokens:  # matrix multiplies run in whole tiles
            prefill_tokens = 64 * math.ceil((prefill_tokens + decodes) / 64) - decodes
        else:  # a graph is captured for only some batch sizes
            decodes = 16 * math.ceil(decodes / 16) if decodes > 8 else 8
        seconds = self.base.seconds(prefill_tokens, decodes, sampled, prefill_context, decode_context)
        interference = 1.5e-5 * math.sqrt(prefill_tokens * decodes)
        return seconds + interference + 2e-5 * math.sqrt(decode_context / 16)

    @staticmethod
    def drift(seed):
        """The machine also speeds up and slows down, by 3% over a few minutes."""
        return lambda now, knobs: 1 + 0.03 * math.sin(now / 40 + seed)


@dataclass(frozen=True)
class Scenario:
    name: str
    traffic: object  # a synthetic mix, or a trace's file name
    profile: str
    targets: dict
    start: dict = field(default_factory=dict)
    clients: int | None = None
    traces: Path | None = None

    @property
    def policy(self):
        return Policy(slo=Slo(95, self.targets), given=self.start)

    @cached_property
    def config(self):
        return replace(load_profile(self.profile).config, max_model_len=32768)

    @cached_property
    def reality(self):
        return Reality(load_profile(self.profile).cost)

    @cached_property
    def trace(self):
        """Lengths are not scaled. Rows past the context length are skipped."""
        return read_trace(self.traces / self.traffic).within(self.config.max_model_len)

    def workload(self, seed):
        if isinstance(self.traffic, str):
            return Workload(self.trace.requests, self.clients).excerpt(REQUESTS)
        return Workload(self.traffic.draw(REQUESTS, seed=seed).requests, self.clients)

    def stream(self, tokens_per_second, seed):
        """Endless arrivals, each with the pause before it. A trace starts at a point that the seed picks."""
        skip = random.Random(seed).randrange(REQUESTS)
        for lap in count():
            workload = self.workload(1000 * (seed + 1) + lap)
            stretch = workload.tokens_per_second / tokens_per_second
            for last, each in list(pairwise(workload.requests))[0 if lap else skip :]:
                # Only the first span, a system prompt, is the same text on the next lap.
                prefix = tuple(name + lap * 10**9 * bool(index) for index, name in enumerate(each.prefix))
                yield replace(each, arrival=stretch * (each.arrival - last.arrival), prefix=prefix)


H100, A100 = "llama2-70b-8xh100", "llama2-70b-8xa100"
FIRST, GAP = Target.FIRST_TOKEN, Target.INTER_TOKEN
_ANSWERS = one_of((0.6, between(20, 60)), (0.3, between(100, 250)), (0.1, between(400, 600)))
SCENARIOS = [
    Scenario("azure", "AzureLLMInferenceTrace_conv.csv", H100, {FIRST: 2, GAP: 0.12}),
    Scenario("mooncake", "mooncake_conversation_first50min.jsonl", H100, {FIRST: 10, GAP: 0.2}),
    Scenario("prefill-heavy", SyntheticMix(between(2000, 6000), between(10, 60)), H100, {FIRST: 1, GAP: 0.3}),
    Scenario(
        "bursty", SyntheticMix(between(100, 800), _ANSWERS, burstiness=3), A100, {FIRST: 2.5, GAP: 0.15}
    ),
    Scenario(
        "long-context",
        SyntheticMix(between(2000, 4000), between(200, 600)),
        H100,
        {FIRST: 4, GAP: 0.3},
        start={Knob.MEMORY: 0.27},
    ),
    Scenario("judging", SyntheticMix(between(600, 1400), between(40, 160)), H100, {GAP: 0.2}, clients=192),
]
