import gzip
import json
from datetime import datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings

from setpoint_tuner.profiles import ProfileError, bundled_names, load_profile, parse_profile, save_profile
from setpoint_tuner.traces import TraceError, read_trace, table
from tests.support.damage import misfilled, spliced
from tests.support.processes import ROOT

ROWS = [(0.0, 374, 44), (4.25, 1396, 109), (9.5, 12879, 55), (70.75, 91, 1016)]
START = datetime(2024, 3, 14, 23, 59, 30)
HEADER = "timestamp,prompt_tokens,output_tokens"


def csv(header=HEADER, time=str, count=str, separator=",", rows=ROWS):
    lines = [separator.join([time(t), count(p), count(o)]) for t, p, o in rows]
    return "\n".join([header.replace(",", separator), *lines, ""])


def dated(spelling):
    return csv(time=lambda t: f'"{(START + timedelta(seconds=t)).strftime(spelling)}"')


def records(**names):
    return [dict(zip(names or HEADER.split(","), row, strict=True)) for row in ROWS]


def lines(objects):
    return "\n".join(map(json.dumps, objects))


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, *arguments):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace", *arguments)

    return write_and_read


SAVED_FORMS = {
    "clean": csv(),
    "azure": csv(
        "TIMESTAMP,ContextTokens,GeneratedTokens", lambda t: f"{START + timedelta(seconds=t):%F %T.%f}0"
    ),
    "burstgpt": csv("Timestamp,Request tokens,Response tokens"),
    "unit-in-name": csv("Arrival Time (ms),input_len,output_len", lambda t: str(1000 * t)),
    "epoch-ms": csv(time=lambda t: str(int(1.7e12 + 1000 * t))),
    "spreadsheet-days": csv(time=lambda t: repr(45365.5 + t / 86400)),
    "european": csv(
        time=lambda t: str(t).replace(".", ","), count=lambda n: f"{n:_}".replace("_", "."), separator=";"
    ),
    "tabs": csv(separator="\t"),
    "grouped": csv(count=lambda n: f'"{n:,}"'),
    "floats": csv(count=lambda n: f"{n}.000"),
    "bom-crlf": b"\xef\xbb\xbf" + csv().replace("\n", "\r\n").encode(),
    "cr": csv().replace("\n", "\r"),
    "utf-16": csv().encode("utf-16"),
    "gzip": gzip.compress(csv().encode()),
    "title-and-blanks": "sep=,\nRequests, caf\xe9\n\n" + csv().replace("\n", "\n,,\n\n"),
    "fenced": f"```csv\n{csv()}# the end\nTotal,9,9\n```",
    "units-row": csv(HEADER + "\n(ms),tokens,tokens", lambda t: str(1000 * t)),
    "trailing-commas": lines(records()).replace("}", ",}"),
    "joined": csv(rows=ROWS[2:]) + "\ufeff" + csv(rows=ROWS[:2]),
    "day-first": dated("%d/%m/%Y %H:%M:%S.%f"),
    "month-first": dated("%m/%d/%y %I:%M:%S.%f %p"),
    "month-name": dated("%b %d, %Y %H:%M:%S.%f"),
    "no-date": dated("%H:%M:%S.%f"),
    "compact": dated("%Y%m%d%H%M%S.%f"),
    "mooncakes-names-in-seconds": csv("timestamp,input_length,output_length"),
    "other-names": csv("request_start_time,in_tokens,output_tokens_count"),
    "zoned": dated("%Y-%m-%dT%H:%M:%S.%f+02:00"),
    "date-apart": csv(
        "Date,Time,prompt_tokens,output_tokens", lambda t: f"{START + timedelta(seconds=t):%F,%T.%f}"
    ),
    "json-lines": lines(records()),
    "json-array": json.dumps(records(), indent=2),
    "json-spread": "\n".join(json.dumps(each, indent=1) for each in records()),
    "json-usage": lines(
        {"created": t, "usage": {"prompt_tokens": p, "completion_tokens": o}} for t, p, o in ROWS
    ),
    "mooncake": lines({"timestamp": 1000 * t, "input_length": p, "output_length": o} for t, p, o in ROWS),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_how_it_was_saved_changes_nothing(read, form):
    trace = read(SAVED_FORMS[form])
    assert [(each.arrival, each.prompt_tokens, each.output_tokens) for each in trace.requests] == ROWS
    assert not trace.skipped


def test_rows_that_cannot_be_served_are_counted_by_cause(read):
    trace = read(csv() + "5,0,3\n6,,3\n7,1.5,3\n8,12,-1\n#REF!,99,99\n9,3").within(10_000)
    assert len(trace.requests) == 3
    assert trace.describe_skipped() == (
        "1 longer than 10,000 tokens, 2 with a length outside 1 to 16,777,216, "
        "1 without a readable time, 3 without two whole lengths"
    )
    assert read(lines(records()) + '\n{"timestamp": 3, "prom').skipped.total() == 1


def test_a_coarse_clock_is_spread_whatever_the_order_of_its_rows(read):
    rows = [(3 * (index // 3), 10 + index, 5) for index in range(9)]
    trace = read(csv(rows=rows))
    assert [each.arrival for each in trace.requests] == list(range(9)) and "ticks of 3 s" in trace.notes[-1]
    assert read(csv(rows=rows[::-1])) == trace


def test_an_assumed_unit_is_said_and_can_be_set(read):
    assert "read as seconds" in read(csv()).notes[0]
    assert (read(csv(), "ms").requests[1].arrival, read(csv(), "ms").notes) == (0.00425, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (HEADER, "only a header"),
        (csv("timestamp,size,output_tokens"), "no prompt column, such as prompt_tokens"),
        (csv("timestamp,prompt_tokens,input_tokens"), "could each be the prompt column"),
        (f"{HEADER}\n01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1", "the day could be first or the month"),
        (f"{HEADER}\n15:46.7,1,1", "lost their date and hour"),
        (csv(separator=";", rows=[("1,500", 1, 1)]), "could be a fraction or thousands"),
        (f"{HEADER}\n1,1,396,5", "line 2 has more cells than the header"),
        (b"PK\x03\x04....", "it is a workbook"),
    ],
)
def test_what_cannot_be_read_names_its_cause(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


def test_the_size_limit_holds_after_unpacking(read, monkeypatch):
    monkeypatch.setattr(table, "MOST_BYTES", 1 << 20)
    with pytest.raises(TraceError, match="at most 1 MiB"):
        read(gzip.compress(b"0" * (2 << 20)))


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=spliced([each if isinstance(each, bytes) else each.encode() for each in SAVED_FORMS.values()]))
def test_a_damaged_trace_is_read_or_refused_in_words(read, content):
    try:
        arrivals = [each.arrival for each in read(content).requests]
    except TraceError as error:
        assert str(error).startswith("trace ")
    else:
        assert arrivals == sorted(arrivals) and 0 == arrivals[0] <= arrivals[-1] < float("inf")


PROFILE = ROOT / "tests/fixtures/profile-v1.json"


def test_a_released_profile_opens_whole(tmp_path):
    save_profile(load_profile(PROFILE), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(PROFILE.read_text())


def test_a_damaged_profile_is_set_aside_and_a_sound_one_replaced(tmp_path):
    path, profile, damage = tmp_path / "mine.json", load_profile(PROFILE), PROFILE.read_bytes()[:-40]
    path.write_bytes(damage)
    aside = save_profile(profile, path)
    assert (aside.read_bytes(), load_profile(path)) == (damage, profile)
    assert save_profile(profile, path) is None and set(tmp_path.iterdir()) == {path, aside}


def test_bundled_profiles_are_unmeasured_and_credited():
    assert bundled_names() == ["llama2-70b-8xa100", "llama2-70b-8xh100"]
    assert all(
        not each.measured and "Splitwise" in each.source for each in map(load_profile, bundled_names())
    )
    with pytest.raises(ProfileError, match="or llama2-70b-8xa100 or"):
        load_profile("llama2")
    with pytest.raises(ProfileError, match="newer Setpoint"):
        parse_profile(b'{"format_version": 2}')


@settings(max_examples=300)
@given(spliced([PROFILE.read_bytes()]) | misfilled([PROFILE.read_bytes()]))
def test_a_damaged_profile_is_read_or_refused_in_words(content):
    try:
        assert parse_profile(content).cost.seconds(1, 1, 1, 1, 1) > 0
    except ProfileError as error:
        assert "\n" not in str(error)
