import math

from benchmarks.tuning.picture import Moment, Period, draw
from setpoint_engine.core.knobs import Knobs


def test_the_picture_shows_each_request_against_the_slo_and_each_trial(tmp_path):
    poor, good = Knobs(1, 32, 32), Knobs(16, 96, 48)
    before = Period("Off", 30, [(0, 1), (10, 9), (20, math.inf)], [Moment(0, poor, None)])
    after = Period("On", 60, [(5, 2)], [Moment(0, poor, None), Moment(10, good, 1), Moment(20, good, None)])
    figure = draw([before, after], target=5, results={1: "promoted"}, title="a $< b$", caption="")
    off, on, _, knobs = figure.axes
    met, missed = (dots.get_offsets().tolist() for dots in off.collections)
    assert met == [[0, 1]] and [sent for sent, wait in missed if 5 < wait < math.inf] == [10, 20]
    assert [text.get_text() for text in on.texts] == ["trial 1: promoted"]
    assert [stairs.get_data().values.tolist() for stairs in knobs.patches] == [
        [1, 16, 16],
        [32, 96, 96],
        [32, 48, 48],
    ]
    figure.savefig(tmp_path / "run.svg")
    assert "a $&lt; b$" in (tmp_path / "run.svg").read_text()
