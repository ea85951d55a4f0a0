import numpy as np
import pytest

from setpoint_tuner.upstream.router import RouterLog, counts_in


def exposition(quick, slow, seconds, shed):
    """As llm-d's endpoint picker does, under both of its prefixes."""
    lines = []
    for prefix in ("inference_extension", "llm_d_epp"):
        queue = f"{prefix}_flow_control_request_queue_duration_seconds"
        lines += [f"# TYPE {queue} histogram", f'{queue}_sum{{outcome="Dispatched"}} {seconds}']
        for limit, count in (("0.01", quick), ("2.5", quick), ("5", quick + slow), ("+Inf", quick + slow)):
            lines.append(f'{queue}_bucket{{outcome="Dispatched",le="{limit}"}} {count}')
        lines.append(f'{queue}_bucket{{outcome="EvictedTTL",le="+Inf"}} {shed}')
        for code in ("ResourceExhausted", "BadRequest", "ModelServerError"):
            lines.append(f'{prefix}_request_error_total{{error_code="{code}"}} {shed}')
    return counts_in("\n".join([*lines, "go_goroutines 7", ""]))


def test_only_what_is_new_counts_and_waits_add_up():
    log = RouterLog()
    assert not log.add({"a": exposition(900, 100, 400, 50)}, 100)
    shed = log.add({"a": exposition(930, 110, 440, 53)}, 102)
    assert [(each.ending, 100 < each.arrival <= 102) for each in shed] == [("shed", True)] * 3
    waits = np.array([log.wait_at(moment) for moment in np.linspace(100.01, 102, 997)])
    assert (waits > 2.5).mean() == pytest.approx(0.25, abs=0.03) and waits.mean() == pytest.approx(1, abs=0.1)
    assert log.read_since == 100 and log.wait_at(99) == 0


def test_a_restart_counts_from_nothing_and_silence_or_no_queue_shows():
    log = RouterLog()
    log.add({"a": exposition(900, 100, 400, 50)}, 100)
    assert len(log.add({"a": exposition(5, 0, 0, 2)}, 102)) == 2
    log.add({"a": exposition(5, 0, 0, 2), "b": None}, 104)
    assert log.read_since is None
    log.add({"a": counts_in("llm_d_epp_request_error_total 2\n")}, 106)
    assert log.read_since is None
