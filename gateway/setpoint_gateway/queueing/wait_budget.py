"""How long a request can wait and still meet the SLO.

It goes by what recent requests took once they had started, never by the request's own length, or long
requests would be the ones to be shed.
"""

from collections import deque

from setpoint_gateway.config import Targets

LONGEST_WAIT_SECONDS = 1800.0
_SAMPLES = 128
_LEAST_SHARE = 0.2  # of a target, however slow the engines are
_OVERLOAD_MARGIN = 0.6


class WaitBudget:
    def __init__(self) -> None:
        self.limit = LONGEST_WAIT_SECONDS  # past this wait, a typical request would miss
        self.under_overload = LONGEST_WAIT_SECONDS  # within this one, nearly every request would not
        self.is_slo_in_reach = False
        self._targets = Targets()
        self._first_tokens: deque[float] = deque(maxlen=_SAMPLES)
        self._latencies: deque[float] = deque(maxlen=_SAMPLES)

    def configure(self, targets: Targets) -> None:
        self._targets = targets
        self._update()

    def observe(self, first_token: float, latency: float) -> None:
        """Seconds from when an engine started on a request."""
        self._first_tokens.append(first_token)
        self._latencies.append(latency)
        self._update()

    def _update(self) -> None:
        self.limit = self.under_overload = LONGEST_WAIT_SECONDS
        self.is_slo_in_reach = bool(self._latencies)
        for target, samples in (
            (self._targets.time_to_first_token, self._first_tokens),
            (self._targets.latency, self._latencies),
        ):
            if not target:
                continue
            took = sorted(samples) or [0.0]
            typical, slow, least = took[len(took) // 2], took[len(took) * 9 // 10], _LEAST_SHARE * target
            if took[0] >= target:  # no wait is short enough, so only one that misses by itself is too long
                self.is_slo_in_reach = False
                typical = slow = 0
            self.limit = min(self.limit, max(target - typical, least))
            self.under_overload = min(self.under_overload, _OVERLOAD_MARGIN * max(target - slow, least))
