"""The rows that set speculative decoding against the same engine without it."""

import asyncio
import json
import sys
import time
import uuid
from contextlib import contextmanager
from functools import partial

from benchmarks.speed import texts, workloads
from benchmarks.speed.contestants import ours
from benchmarks.speed.table import Row, Server, Side
from setpoint_engine.core.knobs import Knob
from setpoint_tuner.deciding.promotion import Question, find
from setpoint_tuner.live.monitor import Monitor
from setpoint_tuner.load.run import open_session
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.state import TunerState
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.workload import Arrival, Workload
from testkit.engines.serving import Http
from testkit.processes import ADMIN_TOKEN

_QUOTING_TOKENS, _CHAT_TOKENS = 128, 64  # the most in an answer
_NGRAM_DRAFTS = 11
_SATURATED_TOKENS = 64  # in every answer, or one long one would leave the batch nearly empty


def rows(setup):
    def server(*flags):
        return ours(setup, setup.model, "chat", *flags).server

    plain = server()
    ngram = server(
        "--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": _NGRAM_DRAFTS})
    )
    draft = server("--speculative-config", json.dumps({"model": setup.small_model}))
    for name, work, drafting, prompts, tokens, target in [
        ("ngram", "One stream that quotes its prompt, n-gram", ngram, texts.QUOTING, _QUOTING_TOKENS, 2),
        ("draft", "One stream of chat, 135M as the draft", draft, texts.CHAT, _CHAT_TOKENS, 1.4),
    ]:
        read = partial(_one_stream, prompts, tokens, {})
        without = Side(f"without {name}", read, plain)
        yield Row(name, name, work, "ours without", Side(f"with {name}", read, drafting), (without,), target)

    requests = [(prompt, _SATURATED_TOKENS) for prompt, _ in workloads.lengths("chat", setup.scale)]
    read = partial(workloads.send_lengths, model=setup.model, requests=requests, clients=len(requests))
    tuned = Side("tuned drafts", read, Server("tuned drafts", partial(_tuned, draft, read, requests)))
    work = "Saturated `chat`, 135M as the draft, tuned"
    yield Row(
        "tuned-draft", "tuned-draft", work, "ours without", tuned, (Side("no drafts", read, plain),), 0.97
    )


def _one_stream(prompts, max_tokens, answers, url):
    """Greedy, and with the prompts' time counted. Every server must give the `answers` that the first did."""

    def ask(prompt, tokens):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
        connection = Http(url).send("POST", "/v1/chat/completions", body | {"cache_salt": uuid.uuid4().hex})
        connection.sock.settimeout(None)
        with connection.getresponse() as reply:
            if reply.status != 200:
                sys.exit(f"{url} answered {reply.status}: {reply.read().decode()}")
            return json.load(reply)

    ask("Hello", 2)
    tokens, began = 0, time.perf_counter()
    for prompt in prompts:
        reply = ask(prompt, max_tokens)
        tokens, text = tokens + reply["usage"]["completion_tokens"], reply["choices"][0]["message"]["content"]
        if answers.setdefault(prompt, text) != text:
            sys.exit(f"drafts changed an answer, from {answers[prompt]!r} to {text!r}")
    return {"tokens/s": tokens / (time.perf_counter() - began)}


@contextmanager
def _tuned(server, read, requests):
    """After one run at the default length of draft, the tuner's search and rule set that knob alone.

    They see the engine's own step records. A live trial would take too long on a model of this size.
    """
    with server.start() as engine:
        before = read(engine.url)["tokens/s"]
        (replica,) = replicas = asyncio.run(_observe(engine.url)).replicas
        (calibration := Calibration()).observe(replicas)
        pinned = {knob: replica.knobs[knob] for knob in replica.knobs if knob is not Knob.SPECULATION}
        policy = Policy(mode=Mode.APPLY, lowest=pinned, highest=pinned, defaults=replica.knobs)
        traffic = Workload([Arrival(at, *each) for at, each in enumerate(requests)], clients=len(requests))
        measured = calibration.measurements(replicas)
        state = TunerState(knobs=replica.knobs)
        found = find(Question(replica.config, policy, state, Traffic.of(traffic), measured, time.time()))
        drafts = (found.candidate or replica.knobs)[Knob.SPECULATION]
        assert Http(engine.url).set_knobs(**{Knob.SPECULATION: drafts}).status == 200
        print(f"  drafts of {replica.knobs[Knob.SPECULATION]} gave {before:.4g} tokens/s; tuned to {drafts}")
        yield engine


async def _observe(url):
    async with open_session(None, patience=60) as session:
        return await Monitor(session).observe({"engine": url}, (), ADMIN_TOKEN)
