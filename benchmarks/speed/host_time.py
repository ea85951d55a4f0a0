"""The row that shows how much of a fast device the host would leave idle."""

import sys
from functools import partial

from benchmarks.engine import streams
from benchmarks.engine.stub_device import POSITIONS, SHAPE, STEP_SECONDS, STREAMS
from benchmarks.speed.table import Row, Server, Side, constant
from testkit.processes import running

_PROMPT_TOKENS, _TIMED_TOKENS = 1000, 1000


def rows(setup):
    stub = Server("stub", partial(running, command=[sys.executable, "-m", "benchmarks.engine.stub_device"]))
    work = f"{STREAMS} streams with penalties and top-p, through HTTP, on a stub device"
    limit = constant(STREAMS / STEP_SECONDS, "tokens/s")
    yield Row("stub", "stub", work, "its 8 ms steps", Side("stub", _read, stub), (limit,), 0.75)


def _read(url):
    prompts = streams.random_prompts(STREAMS, _PROMPT_TOKENS, SHAPE.vocab_size)
    seen = streams.stream(url, prompts, tokens_each=_TIMED_TOKENS, max_tokens=POSITIONS - _PROMPT_TOKENS)
    return {"tokens/s": seen.tokens_per_second, "tokens a write": seen.tokens_per_write}
