import asyncio
from itertools import count

from setpoint_engine.model.sampling.row import Token
from setpoint_engine.server import relay
from setpoint_engine.server.chat.reader import CallPiece
from setpoint_engine.server.generation import Delta
from setpoint_engine.server.jobs.transcript import Transcript


def rounds_of_writes(monkeypatch, seconds_each):
    """Three results, each published once all that is ready has run. Returns what had come after each."""
    clock = count(0, seconds_each)
    monkeypatch.setattr(relay.time, "thread_time", lambda: next(clock))

    async def run():
        loop, delivered, seen, timers = asyncio.get_running_loop(), [], [], []
        monkeypatch.setattr(loop, "call_later", lambda _, callback: timers.append(callback))
        publish = relay.Relay(loop, delivered.append).publish
        for results in "abc":
            publish(results)
            for _ in range(3):
                await asyncio.sleep(0)
            seen.append("".join(delivered))
        for resume in timers[:]:
            resume()
        return [*seen, "".join(delivered)]

    return asyncio.run(run())


def test_cheap_writes_go_out_at_once(monkeypatch):
    assert rounds_of_writes(monkeypatch, 0.0001) == ["a", "ab", "abc", "abc"]


def test_after_costly_writes_the_next_results_go_out_together(monkeypatch):
    assert rounds_of_writes(monkeypatch, 0.01) == ["a", "a", "a", "abc"]


def test_a_transcript_gives_back_what_it_has_packed_and_what_it_has_not():
    deltas = [Delta(7, "é" * (place % 3), Token(place)) for place in range(20)]
    deltas[2].reasoning, deltas[3].calls, deltas[-1].ending = "hm", [CallPiece(0, "f", "{}")], "stop"
    transcript = Transcript(alternatives=0)
    for delta in deltas:
        transcript.append(delta)
    assert len(transcript) == 20
    assert [(each.text, each.token.id, each.ending) for each in transcript] == [
        (each.text, each.token.id, each.ending) for each in deltas
    ]
    whole = transcript.joined()
    assert (whole.text, whole.reasoning, whole.calls) == ("é" * 19, "hm", deltas[3].calls)
