"""What one pass makes of an observation. Status, the tuner and the autoscaler all go by the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from setpoint_tuner.demand import Demand
from setpoint_tuner.evidence import Samples
from setpoint_tuner.observation import Observation
from setpoint_tuner.outcomes import Requests
from setpoint_tuner.slo import LATEST_SECONDS, OLDEST_SECONDS, Judgement, Slo, Target, Verdict, judge
from setpoint_tuner.state import TunerState
from setpoint_tuner.upstream.crowding import why_crowded


@dataclass(frozen=True)
class Assessment:
    observation: Observation
    slo: Slo
    now: float
    last_verdicts: Mapping[Target, Verdict] | None = None
    promoted_at: float = -math.inf

    @classmethod
    def of(
        cls,
        state: TunerState | None,
        observation: Observation,
        slo: Slo,
        now: float,
        last_verdicts: Mapping[Target, Verdict] | None = None,
    ) -> Self:
        return cls(observation, slo, now, last_verdicts, state.promoted_at if state else -math.inf)

    @cached_property
    def judgement(self) -> Judgement:
        judgement = judge(self.observation.requests, self.slo, self.now, self.last_verdicts, self.promoted_at)
        return judgement.never_met() if self.is_partly_blind else judgement

    @cached_property
    def crowding(self) -> str | None:
        """Why requests may be suffering before they reach an engine, unseen."""
        return why_crowded(self.observation, self.slo, self.now) if self.observation.is_attached else None

    @property
    def is_partly_blind(self) -> bool:
        return self.observation.is_attached and bool(self.observation.unread or self.crowding)

    @property
    def is_missed(self) -> bool:
        return self.judgement.verdict is Verdict.MISSED

    @cached_property
    def demand(self) -> Demand:
        """Batch work, and what tenants sent beyond their share, make way for it and so are left out."""
        requests = self.observation.requests
        arrivals = np.concatenate([self.observation.earlier_arrivals, requests.arrival[requests.is_judged]])
        return Demand.of(arrivals[arrivals >= self.now - OLDEST_SECONDS], self.now)

    def offered(self, tokens_per_request: float) -> float:
        """Output tokens a second, for each replica: the demand, and what batch work is getting."""
        requests = self.observation.requests
        batch = requests[
            ~requests.is_judged & requests.has_lengths & (requests.end >= self.now - LATEST_SECONDS)
        ]
        asked = self.demand.rate * tokens_per_request + int(batch.output @ batch.choices) / LATEST_SECONDS
        return asked / max(1, len(self.observation.replicas))

    @cached_property
    def is_served(self) -> bool:
        """Today's demand has lasted a while, within every target and with no queue."""
        latest, readings = self._at_this_demand, self.judgement.readings
        is_within = all((each.seconds or 0) <= self.slo.targets[name] for name, each in readings.items())
        is_left = latest.is_lost | latest.is_queued
        has_lasted = self.demand.lasted >= LATEST_SECONDS / 2 and latest.is_ok.any()
        is_in_doubt = self.is_missed or self.is_partly_blind
        return bool(has_lasted and is_within and is_left.mean() <= self.slo.allowance and not is_in_doubt)

    @property
    def is_shedding(self) -> bool:
        """More than the SLO allows, under the knobs that are in force."""
        latest = self._at_this_demand
        latest = latest[latest.arrival >= max(each.knobs_since for each in self.observation.replicas)]
        shed = Samples.of(latest.arrival, latest.is_shed)
        return shed.tally().is_above(self.slo.allowance)

    @cached_property
    def _at_this_demand(self) -> Requests:
        requests, since = self.observation.requests, self.now - min(self.demand.lasted, LATEST_SECONDS)
        return requests[requests.is_judged & (requests.arrival >= since)]
