import math
from xml.etree import ElementTree

from benchmarks.tuning_picture import Moment, Period, draw
from setpoint_engine.core.knobs import Knobs


def test_the_picture_shows_each_request_against_the_slo_and_each_trial():
    poor, good = Knobs(1, 32, 32), Knobs(16, 96, 48)
    before = Period("Off", 30, [(0, 1), (10, 9), (20, math.inf)], [Moment(0, poor, None)])
    after = Period("On", 60, [(5, 2)], [Moment(0, poor, None), Moment(10, good, 1), Moment(20, good, None)])
    svg = ElementTree.fromstring(
        draw([before, after], target=5, results={1: "promoted"}, title="a < b", caption="")
    )
    dots, (slo,) = svg.findall("{*}circle"), svg.findall("{*}line[@class='slo']")
    assert [dot.get("class") for dot in dots] == ["met", "missed", "missed", "met"]
    assert [float(dot.get("cy")) < float(slo.get("y1")) for dot in dots] == [False, True, True, False]
    assert sorted(dots, key=lambda dot: float(dot.get("cx"))) == dots
    assert {"a < b", "trial 1: promoted", "16", "96", "48"} <= {text.text for text in svg.findall("{*}text")}
