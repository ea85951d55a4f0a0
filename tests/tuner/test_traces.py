import gzip
import json
from datetime import datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings

from setpoint_tuner.profiles import (
    ProfileError,
    bundled_names,
    load_profile,
    parse_profile,
    save_profile,
)
from setpoint_tuner.traces import TraceError, read_trace, table
from testkit.processes import ROOT
from tests.support.damage import misfilled, spliced
from tests.support.stored import is_within

ROWS = [(0.0, 374, 44), (4.25, 1396, 109), (9.5, 12879, 55), (70.75, 91, 1016)]
START = datetime(2024, 3, 14, 23, 59, 30)
HEADER = "timestamp,prompt_tokens,output_tokens"
SWAPPED = "timestamp,output_tokens,prompt_tokens"


def csv(header=HEADER, time=str, count=str, separator=",", rows=ROWS):
    lines = [separator.join([time(t), count(p), count(o)]) for t, p, o in rows]
    return "\n".join([header.replace(",", separator), *lines, ""])


def dated(spelling):
    return csv(time=lambda t: f'"{(START + timedelta(seconds=t)).strftime(spelling)}"')


def records(**names):
    return [dict(zip(names or HEADER.split(","), row, strict=True)) for row in ROWS]


def swapped(rows):
    return [(t, o, p) for t, p, o in rows]


def steady(start, pause, name="timestamp", time=str):
    rows = [(start + pause * index, 100, 10) for index in range(50)]
    return csv(f"{name},prompt_tokens,output_tokens", time, rows=rows)


def with_ids(*shapes, **fields):
    """Rows of so many tokens and ids, whose first four ids are shared."""
    return lines(
        {"timestamp": row, "input_length": tokens, "output_length": 30, **fields}
        | {"hash_ids": [index if index < 4 else f"{row}-{index}" for index in range(ids)]}
        for row, (tokens, ids) in enumerate(shapes)
    )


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
    "remarks": f"# requests\n{csv()}# the end\nTotal,9,9\n",
    "units-row": csv(HEADER + "\n(ms),tokens,tokens", lambda t: str(1000 * t)),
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
    "cp1252": csv(count=lambda n: f"{n:_}".replace("_", "\xa0"), separator=";").encode("cp1252"),
    "title-like-a-header": "Prompt and output tokens by time\n" + csv(),
    "plural": csv("timestamps,prompt_tokens,output_tokens", lambda t: str(int(1.7e12 + 1000 * t))),
    "rate-beside-count": csv(HEADER + ",output tokens/s").replace("\n0.0,374,44", "\n0.0,374,44,9"),
    "joined-reordered": csv(rows=ROWS[:2]) + csv(SWAPPED, rows=swapped(ROWS[2:])),
    "joined-unalike": csv(rows=ROWS[:2])
    + "# Second export\n"
    + csv("time_ms,OSL,ISL", lambda t: str(int(1000 * t)), separator=";", rows=swapped(ROWS[2:])),
    "joined-json": lines(records()[:2])
    + "\n"
    + lines({"osl": o, "isl": p, "timeMs": 1000 * t} for t, p, o in ROWS[2:]),
    "batches": lines(
        {"timestamp": t, "requests": [{"prompt_length": p, "output_length": o}]} for t, p, o in ROWS
    ),
    "batch-with-its-own-time-and-totals": json.dumps(
        {"timestamp": 9, "time_unit": "ms", "prompt_tokens": 14740}
        | {"requests": [{"offset": 1000 * t, "input_len": p, "output_len": o} for t, p, o in ROWS]}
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
    ("content", "option", "pause"),
    [
        (steady(900_000_000, 15_000, "time_us"), None, 0.015),
        (steady(1_700_000_000, 15_000, "Time (\N{MICRO SIGN}s)"), None, 0.015),
        (steady(1_700_000_000, 15, "timestampMsec"), None, 0.015),
        (steady(1_700_000_000_000, 15_000_000, "arrival_time_in_ns"), None, 0.015),
        (steady(43_200, 0.015, "time_s"), None, 0.015),
        (steady(43_200, 0.015), "s", 0.015),
        (steady(43_200, 0.25), None, 0.25),
        (steady(45_365, 0.015), "d", 1296),
        (steady(0, 0.5, "time (minutes)"), None, 30),
        (steady(0, 15, "time_s"), "ms", 0.015),
        # As `export` writes them, from a quiet day and from a burst.
        (steady(1_760_000_000.5, 7200), None, 7200),
        (steady(1_760_000_000, 0.0001), None, 0.0001),
    ],
)
def test_a_stated_unit_beats_any_guess(read, content, option, pause):
    assert read(content, option).requests[-1].arrival == pytest.approx(49 * pause)


def test_an_offset_from_gmt_is_east_of_it(read):
    times = ["Sun Mar 31 2024 01:59:59 GMT+0100", "Sun Mar 31 2024 03:00:01 GMT+0200"]
    assert read(csv(rows=[(time, 1, 1) for time in times])).requests[1].arrival == 2


@pytest.mark.parametrize(
    ("content", "span"),
    [
        (with_ids((2048, 128), (2048, 128)), 16),
        (with_ids((2050, 129), (999, 63)), 16),
        (with_ids((2050, 32), (999, 15)), 64),  # with no id for a block that is part full
        (with_ids((2000, 20), (2950, 30)), 100),
        (with_ids((2100, 5), (6758, 14)), 512),
        (with_ids((2048, 4), (9000, 4), block_size=32), 32),
    ],
)
def test_an_ids_span_is_stated_or_follows_from_the_counts(read, content, span):
    first, second = read(content).requests
    assert (first.prefix_span, second.prefix_span) == (span, span)
    assert set(first.prefix) & set(second.prefix) == set(first.prefix[:4])


def test_a_long_line_that_is_cut_short_is_refused_in_one_pass(read, monkeypatch):
    decode, passed = table._DECODER.raw_decode, []
    monkeypatch.setattr(table._DECODER, "raw_decode", lambda *at: passed.append(len(at[0])) or decode(*at))
    content = json.dumps(records() * 25_000)[:-20]
    with pytest.raises(TraceError, match=r"JSON is damaged or cut short.* line 1 column"):
        read(content)
    assert 0 < sum(passed) <= len(content)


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
        (
            csv(separator=";", rows=[("264", 1, 1), ("2.020", 1, 1)]),
            "'2.020' could be a fraction or thousands",
        ),
        (steady(43_200, 0.015, time="{:.3f}".format), "seconds or a spreadsheet's days; give --time-unit"),
        (steady(900_000_000, 15), "no clear unit; give --time-unit"),
        (steady(1_700_000_000, 15_000), "15000 apart, have no clear unit"),
        (steady(0, 200_000_000), "no clear unit"),
        (steady(1_700_000_000, 1) + steady(1_700_000_050_000, 1000), "save all in one unit"),
        (csv() + csv("timestamp,n_out,n_in"), "no prompt column.*'timestamp, n_out, n_in'"),
        (csv(rows=ROWS * 5).rstrip() + csv(SWAPPED), "line 21 runs into another header"),
        (lines(each | {"time_unit": "ticks"} for each in records()), "time unit 'ticks'"),
        (with_ids((2048, 128), (2048, 4)), "4 for 2,048 tokens and 128 for 2,048 tokens"),
        (with_ids((2048, 1), (3000, 1)), "add a block_size column"),
        (dated("%d/%b/%Y:%H:%M:%S +0000"), r"times such as '14/Mar/2024:23:59:30 \+0000' can't be read"),
        (dated("%F %T +0000 UTC m=+0.01"), "times such as '2024-03-14 23:59:30 "),
        (dated("%a %b %d %Y %T GMT+0100 (Central European Standard Time)"), "times such as 'Thu Mar 14"),
        (steady(0, 1) + steady(10, 0.5, time="2024-03-14 09:00:{}".format), "times such as '"),
        (f"{HEADER}\n2024-11-03 01:59:00 PDT,1,1\n2024-11-03 01:00:00 PST,1,1", "in PDT and PST"),
        (lines(records()).replace("}", ",}"), "its JSON is damaged"),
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


@pytest.mark.parametrize("path", sorted(PROFILE.parent.glob("profile-*.json")), ids=lambda path: path.name)
def test_a_released_profile_opens_whole(path, tmp_path):
    save_profile(load_profile(path), tmp_path / "again.json")
    assert is_within(json.loads(path.read_text()), json.loads((tmp_path / "again.json").read_text()))


def test_a_trace_that_a_release_exported_opens_whole():
    path = ROOT / "tests/fixtures/trace-519f385.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    read = read_trace(path).requests
    assert sorted((each.prompt_tokens, each.output_tokens) for each in read) == sorted(
        (row["prompt_tokens"], row["output_tokens"]) for row in rows
    )
    assert read[-1].arrival == pytest.approx(rows[-1]["timestamp"] - rows[0]["timestamp"], abs=0.01)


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


def test_a_time_of_zero_among_epoch_seconds_is_skipped_and_named(tmp_path):
    rows = [f"{1_700_000_000 + index},10,5" for index in range(20)]
    (path := tmp_path / "t.csv").write_text("\n".join(["time,prompt_tokens,output_tokens", "0,10,5", *rows]))
    trace = read_trace(path)
    assert (trace.requests[-1].arrival, trace.describe_skipped()) == (
        19,
        "1 with a time that is years from the rest",
    )
