from setpoint_operator.local import loading
from setpoint_operator.local.narration import Narrator
from setpoint_operator.status import Status


def test_a_start_is_told_against_how_long_the_last_one_took(tmp_path, monkeypatch):
    def start(seconds):
        lines, clock = [], iter([0, *range(seconds + 1)])
        with monkeypatch.context() as patched:
            patched.setattr(loading.time, "monotonic", lambda: next(clock))
            progress = loading.Loading(tmp_path, Narrator(lines.append))
            for second in range(seconds + 1):
                progress.tell(Status(replicas=1, ready_replicas=int(second == seconds)))
        return lines

    assert len(first := start(40)) == 3 and "downloaded first" in first[0]
    assert start(20) == [
        "Loading the model. The last start took 40 s.",
        "Loading the model: 15 s so far. The last start took 40 s.",
    ]
