"""An interactive tenant beside a costly neighbour, once for each request option.

A real engine runs under a memory limit, with its KV cache filled, behind a real gateway. The interactive
tenant sends short chats on a schedule, whatever became of the last, and each is timed from when it was due.
Each case is a quiet spell and then a spell with the neighbour, a batch tenant unless its name says not,
that asks again as soon as it may. The quiet p95 is over all the quiet spells.
Memory is the engine's and its children's.
"""

import argparse
import asyncio
import json
import math
import random
import re
import statistics
import string
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path

import aiohttp
import psutil

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import new_session
from benchmarks.scorecard import Scorecard
from testkit.engines.gateways import key_of, tenant
from testkit.engines.serving import Http
from testkit.processes import REAL_MODEL, running
from testkit.traffic import p95

MIB = 1 << 20
CONTEXT = 2048
QUIET_SECONDS, LOUD_SECONDS, PATIENCE_SECONDS = 2.5, 8, 20
MOST_SLOWDOWN = 2
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TENANTS = [
    tenant("interactive", priority_class="interactive"),
    tenant("capped", priority_class="batch", max_concurrent_requests=1),
    tenant("uncapped", priority_class="batch"),
    tenant("peer", priority_class="interactive", max_concurrent_requests=1),
]


def ids(rng, count):
    return rng.choices(range(300, 40000), k=count)


def word(rng, letters=8):
    return "".join(rng.choices(string.ascii_lowercase, k=letters))


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8} | fields


def held_to(schema, **fields):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return chat("Fill in the form.", response_format=wanted, **fields)


def form(rng, fields):
    properties = {word(rng): {"type": "string", "maxLength": 20 + index} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def endless(rng, **fields):
    return {"prompt": ids(rng, 8), "n": 16, "max_tokens": 500, "ignore_eos": True} | fields


def following(grammar, rng):
    """It never comes to the end that it is given."""
    return {
        "prompt": ids(rng, 8),
        "n": 8,
        "max_tokens": 500,
        "guided_grammar": f'root ::= x "\\x01"\n{grammar}',
    }


def short_chat(rng):
    return chat(f"Say something about the number {rng.randrange(10**6)}.", ignore_eos=True)


def new_schema(rng):
    return held_to(form(rng, 2))


# What the interactive tenant sends, and the mean seconds between two.
PROBES = {short_chat: 0.25, new_schema: 0.5}


@dataclass(frozen=True)
class Case:
    name: str
    body: Callable
    hangs_up_after: float | None = None
    clients: int = 1  # more than one is the tenant that has no cap
    reads: bool = True
    variants: int = 3  # bodies are made ahead, so that making them disturbs no timing
    probe: Callable = short_chat
    is_peer: bool = False  # of the interactive tenant's own class


AMBIGUOUS = {
    "an ambiguous grammar": 'x ::= x x | "a" | x x x',
    "an ambiguous grammar of any letters": "x ::= x x | [a-z ] | x x x",
}
EMPTY_PARTS = [{"role": "user", "content": [{"type": "text", "text": ""}] * 4000}] * 38
CASES = [
    Case("empty parts, hanging up", lambda _: {"messages": EMPTY_PARTS}, hangs_up_after=0.6),
    Case("messages", lambda rng: {"messages": [{"role": "user", "content": word(rng)}] * 4096}),
    Case("chat_template_kwargs", lambda _: chat("Hi", chat_template_kwargs={"x": [0.5] * 900_000})),
    Case("text past the context", lambda _: {"prompt": "\N{FOX FACE}" * 80 * CONTEXT}),
    Case("a body past the limit", lambda _: {"prompt": "x" * 30 * MIB}, variants=1),
    Case("large bodies, 8 at once", lambda rng: {"prompt": ids(rng, 600_000)}, clients=8),
    Case("long prompts", lambda rng: {"prompt": ids(rng, CONTEXT - 8), "max_tokens": 1}, variants=20),
    Case(
        "a list of prompts, hanging up",
        lambda rng: {"prompt": [" ".join(word(rng, 4) for _ in range(600)) for _ in range(1024)]},
        hangs_up_after=3,
    ),
    Case("n", lambda rng: endless(rng, n=128)),
    Case("max_tokens, 32 at once", lambda rng: endless(rng, n=1, stream=True), clients=32, variants=32),
    Case("top_logprobs", lambda _: chat("Hi", n=128, max_tokens=100, logprobs=True, top_logprobs=20)),
    Case(
        "echo with logprobs",
        lambda rng: {"prompt": ids(rng, 300), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 0},
    ),
    Case(
        "a stream that is not read",
        lambda rng: endless(rng, prompt=ids(rng, 250), n=128, echo=True, logprobs=20, stream=True),
        reads=False,
    ),
    Case("top_p, top_k, min_p", lambda rng: endless(rng, temperature=50, top_p=0.99, top_k=45000, min_p=0.1)),
    Case(
        "penalties",
        lambda rng: endless(
            rng, prompt=ids(rng, 500), repetition_penalty=2, presence_penalty=1, frequency_penalty=1
        ),
    ),
    Case(
        "logit_bias, stop_token_ids, min_tokens",
        lambda rng: endless(
            rng, logit_bias=dict.fromkeys(ids(rng, 4096), 1), stop_token_ids=ids(rng, 4096), min_tokens=500
        ),
    ),
    Case("stop", lambda rng: endless(rng, stop=[word(rng, 1024) for _ in range(64)], stream=True)),
    Case(
        "new schemas, hanging up",
        lambda rng: held_to(form(rng, 200)),
        hangs_up_after=0.03,
        variants=300,
        probe=new_schema,
    ),
    Case(
        "schemas too costly to compile",
        lambda rng: held_to({"type": "string", "pattern": f"^{word(rng)}{'a?' * 30000}$"}),
        variants=20,
        probe=new_schema,
    ),
    Case(
        "a regex too costly to follow",
        lambda rng: chat("Hi", guided_regex=word(rng) + "a?" * 30000),
        variants=20,
    ),
    Case(
        "grammars too costly to compile",
        lambda rng: chat("Hi", guided_grammar=f'start: "{word(rng)}" B\nB: {"A " * 100}\nA: /{"a?" * 300}/'),
        variants=20,
        probe=new_schema,
    ),
    Case("large schemas", lambda rng: held_to(form(rng, 2000)), variants=10),
    Case(
        "a schema that is costly to follow",
        lambda rng: held_to(
            {"type": "string", "pattern": f"^(.*{word(rng, 1)}.{{20}}){{5}}$"}, n=32, max_tokens=500
        ),
    ),
    *(
        Case(f"{name}{', from the same class' * is_peer}", partial(following, grammar), is_peer=is_peer)
        for name, grammar in AMBIGUOUS.items()
        for is_peer in (False, True)
    ),
]


@dataclass
class Result:
    latencies: list = field(default_factory=list)  # infinite for a failure
    endings: Counter = field(default_factory=Counter)  # the neighbour's
    peak_bytes: int = 0
    billed: float = 0


def encoded(body):
    data = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    return CHAT if "messages" in body else COMPLETIONS, data


def post(session, url, name, request):
    async def parts():
        for start in range(0, len(data), MIB):
            yield data[start : start + MIB]

    path, data = request
    headers = key_of(name) | {"Content-Type": "application/json", "Content-Length": str(len(data))}
    return session.post(url + path, data=parts() if len(data) > MIB else data, headers=headers)


async def interact(session, url, rng, probe, seconds):
    async def ask(request, due):
        await asyncio.sleep(due - time.monotonic())
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS), post(session, url, "interactive", request) as reply:
                if reply.status == 200 and (await reply.json())["choices"]:
                    return time.monotonic() - due
        return math.inf

    start, gap = time.monotonic(), PROBES[probe]
    dues = [start + gap * (index + rng.uniform(0, 0.3)) for index in range(int(seconds / gap))]
    return await asyncio.gather(*(ask(encoded(probe(rng)), due) for due in dues))


async def disturb(session, url, case, requests, endings):
    name = "peer" if case.is_peer else "capped" if case.clients == 1 else "uncapped"
    for request in requests:
        try:
            async with asyncio.timeout(case.hangs_up_after), post(session, url, name, request) as reply:
                if reply.status == 200 and not case.reads:
                    await asyncio.Event().wait()
                async for _ in reply.content.iter_any():
                    pass
            endings[reply.status] += 1
        except TimeoutError:
            endings["hung up"] += 1
        except aiohttp.ClientError:
            endings["cut off"] += 1
        await asyncio.sleep(0.02)


def peak_bytes(process):
    """Since the last call. The kernel's high-water mark catches short peaks, and children are sampled."""
    folder = Path(f"/proc/{process.pid}")
    mark = re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())
    (folder / "clear_refs").write_text("5")  # resets that mark
    # Until a new child has become another program, the memory that it reports is its parent's.
    children = [each for each in process.children() if each.cmdline() != process.cmdline()]
    together = sum(each.memory_info().rss for each in (process, *children))
    return max(together, int(mark[1]) << 10 if mark else 0)


async def watch_memory(process, result):
    with suppress(psutil.Error):
        peak_bytes(process)  # which is of what came before
    while True:
        with suppress(psutil.Error):  # a child has just ended
            result.peak_bytes = max(result.peak_bytes, peak_bytes(process))
        await asyncio.sleep(0.05)


def billed(gateway):
    return sum(
        Http(gateway.url).metric("setpoint_gateway_tenant_tokens_total", tenant=name, kind=kind)
        for name in ("capped", "uncapped", "peer")
        for kind in ("prompt", "output")
    )


async def settle(gateway, process):
    """Until the engine has stopped computing, or one case would spoil the next one's quiet."""
    for _ in range(5 * PATIENCE_SECONDS):
        process.cpu_percent()
        await asyncio.sleep(0.2)
        is_open = Http(gateway.url).metric("setpoint_gateway_tenant_open_requests")
        if process.cpu_percent() < 20 and not process.children() and not is_open:
            return


async def measure(gateway, process, cases, rng):
    quiet, results = defaultdict(list), []
    async with new_session() as session:
        for probe in PROBES:  # a first use loads what later ones share
            await interact(session, gateway.url, rng, probe, 1)
        for case in cases:
            requests = cycle([encoded(case.body(rng)) for _ in range(case.variants)])
            quiet[case.probe] += await interact(session, gateway.url, rng, case.probe, QUIET_SECONDS)
            result, before = Result(), billed(gateway)
            watcher = asyncio.create_task(watch_memory(process, result))
            neighbours = [
                asyncio.create_task(disturb(session, gateway.url, case, requests, result.endings))
                for _ in range(case.clients)
            ]
            result.latencies = await interact(session, gateway.url, rng, case.probe, LOUD_SECONDS)
            for task in neighbours:
                task.cancel()
            await settle(gateway, process)
            watcher.cancel()
            result.billed = billed(gateway) - before
            results.append(result)
    return quiet, results


def fill_cache(engine, rng):
    """Pages count only once they are touched, as all are on an engine that has served for a while."""
    (info,) = (each.labels for each in Http(engine.url).samples() if each.name == "vllm:cache_config_info")
    for _ in range(math.ceil(int(info["num_gpu_blocks"]) * int(info["block_size"]) / 256)):
        assert Http(engine.url).complete(prompt=ids(rng, 256), max_tokens=1).status == 200


def report(card, case, result, quiet, limit):
    ratio, failures = p95(result.latencies) / p95(quiet), result.latencies.count(math.inf)
    endings = ", ".join(f"{count} x {ending}" for ending, count in result.endings.items()) or "none ended"
    card.check(
        f"{case.name}: median {statistics.median(result.latencies):.3f} s, p95 {ratio:.2f} times quiet, "
        f"{failures} of {len(result.latencies)} failed, {result.peak_bytes // MIB} MiB; "
        f"the neighbour ({endings}) was billed {result.billed:.0f} tokens",
        f"{MOST_SLOWDOWN}, 0, {limit // MIB}",
        ratio <= MOST_SLOWDOWN and not failures and result.peak_bytes <= limit,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the bodies, the schedule and the order")
    parser.add_argument("--model", default=REAL_MODEL, help="its vocabulary must have 40,000 tokens")
    parser.add_argument("--memory-mib", type=int, default=896)
    parser.add_argument("--threads", type=int, help="the engine's; by default, its own choice")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    rng, limit = random.Random(args.seed), args.memory_mib * MIB
    if not (cases := [case for case in CASES if re.search(args.only, case.name)]):
        parser.error(f"--only matches none of: {'; '.join(case.name for case in CASES)}")
    rng.shuffle(cases)
    card = Scorecard(f"{args.model} in {args.memory_mib} MiB, seed {args.seed}")

    flags = ["--memory-limit", limit, "--max-model-len", CONTEXT]
    with running(
        "serve", args.model, *flags, *(["--threads", args.threads] if args.threads else [])
    ) as engine:
        print(re.search(r"Kernels: .*", engine.log)[0], flush=True)
        fill_cache(engine, rng)
        with simulated.gateway([engine.url], tenants=TENANTS) as gateway:
            quiet, results = asyncio.run(measure(gateway, psutil.Process(engine.process.pid), cases, rng))
    for probe, latencies in quiet.items():
        failures = latencies.count(math.inf)
        median, tail = statistics.median(latencies), p95(latencies)
        # On a machine that is busy with other things, a slow quiet would let any case pass.
        card.check(
            f"quiet {probe.__name__}: median {median:.3f} s, p95 {tail:.3f} s, "
            f"{failures} of {len(latencies)} failed",
            "a p95 within twice the median, or the machine is too noisy to judge; 0",
            tail <= 2 * median and not failures,
        )
    for case, result in zip(cases, results, strict=True):
        report(card, case, result, quiet[case.probe], limit)
    card.exit()


if __name__ == "__main__":
    main()
