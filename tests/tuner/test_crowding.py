import random
from dataclasses import replace

import pytest

from setpoint_tuner.observation import Outcome
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.upstream.crowding import why_crowded
from testkit.simulation.plant import URL, Plant

SLO, LIMITED_FROM = Slo(95, {Target.FIRST_TOKEN: 1}), 100


def admitted(rate, seconds_each, limit, until):
    chance, now, outcomes = random.Random(0), 0, []
    while (now := now + chance.expovariate(rate)) < until:
        if now < LIMITED_FROM or sum(each.end > now for each in outcomes[-200:]) < limit:
            outcomes.append(
                Outcome(now, now + seconds_each * chance.uniform(0.5, 1.5), "ok", URL, dispatch=now)
            )
    return outcomes


def crowding_at(now, outcomes):
    so_far = (each for each in outcomes if each.arrival < now)
    seen = [each if each.end <= now else replace(each, end=None, ending=None) for each in so_far]
    return why_crowded(replace(Plant(Policy(), rate=1).observe(), outcomes=seen), SLO, now)


@pytest.mark.parametrize(
    ("rate", "seconds_each", "limit"), [(4.6, 0.85, 4), (13, 0.25, 4), (20, 0.4, 8), (30, 0.5, 14)]
)
def test_a_new_limit_is_not_hidden_by_the_higher_peaks_of_the_minute_before(rate, seconds_each, limit):
    outcomes = admitted(rate, seconds_each, limit, until=150)
    assert not any(crowding_at(now, outcomes) for now in range(60, LIMITED_FROM, 10))
    assert all(crowding_at(now, outcomes) for now in range(LIMITED_FROM + 20, 150, 10))
