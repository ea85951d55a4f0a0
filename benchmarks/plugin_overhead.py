"""What the plugin costs vLLM, in output tokens/s on the `chat` mix with every request sent at once.

Two servers take turns, in the order ABBA, and the one that waits is frozen. The one with the plugin is
asked for its load 20 times a second and for its records every 2 s, as under a gateway that has a queue.
"""

import argparse
import asyncio
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import hardware
from setpoint_engine.core.wire import GATEWAY_HEADER
from setpoint_operator.runtimes.plugin import write_plugin
from setpoint_operator.runtimes.vllm import Vllm
from setpoint_tuner.bench.client import Client
from setpoint_tuner.bench.run import open_session, send_all, summarise
from setpoint_tuner.mixes import MIXES
from tests.support.processes import ADMIN_TOKEN, REAL_MODEL, running, status_of, wait_for
from tests.support.vllm import VLLM, serving_variables

MOST_COST = 0.02
FLAGS = ["--enforce-eager", "--host=127.0.0.1"]


def tell(server, what):
    for process in [leader := psutil.Process(server.process.pid), *leader.children(recursive=True)]:
        process.send_signal(what)


async def watch(session, url):
    cursors = {}
    while True:
        for _ in range(40):
            async with session.get(f"{url}/ready", headers={GATEWAY_HEADER: ADMIN_TOKEN}) as reply:
                assert "requests" in await reply.json()
            await asyncio.sleep(0.05)
        async with session.get(f"{url}/admin/records", params=cursors) as reply:
            report = await reply.json()
        cursors = {"steps": report["step_cursor"], "requests": report["request_cursor"]}


async def tokens_per_second(url, workload, *, is_watched):
    async with open_session(ADMIN_TOKEN, patience=600) as session, asyncio.TaskGroup() as tasks:
        watchers = [tasks.create_task(watch(session, url))] if is_watched else []
        summary = summarise(await send_all(Client(session, url, REAL_MODEL), workload))
        for watcher in watchers:
            watcher.cancel()
    assert not summary.failed, summary.first_failure
    return summary.tokens_per_second


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with ExitStack() as stack:
        plugin = write_plugin(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        commands = {"stock": ["serve", REAL_MODEL, *FLAGS], "plugin": Vllm().by_hand(REAL_MODEL, FLAGS)}
        servers, env = {}, serving_variables() | {"PYTHONPATH": str(plugin)}
        for name, arguments in commands.items():
            servers[name] = server = stack.enter_context(
                running(*arguments, command=[VLLM], env=env, ready=False)
            )
            wait_for(lambda url=server.url: status_of(f"{url}/health") == 200, name, seconds=900, every=1)
            tell(server, signal.SIGSTOP)

        rates = {name: [] for name in servers}
        for index in range(args.rounds + 1):  # the first warms up
            workload = replace(
                MIXES["chat"].draw(args.requests, seed=args.seed + index), clients=args.requests
            )
            for name in sorted(servers, reverse=bool(index % 2)):
                tell(servers[name], signal.SIGCONT)
                rate = asyncio.run(
                    tokens_per_second(servers[name].url, workload, is_watched=name == "plugin")
                )
                tell(servers[name], signal.SIGSTOP)
                rates[name] += [rate] * bool(index)
                print(f"{index} {name:7}{rate:8.1f}", flush=True)

    costs = [1 - ours / stock for stock, ours in zip(rates["stock"], rates["plugin"], strict=True)]
    print(
        f"\n{hardware.describe()}; {REAL_MODEL}; a community CPU build of vLLM, eager, on its V1 model runner"
    )
    print(", ".join(f"{name} {statistics.median(each):.0f} tokens/s" for name, each in rates.items()))
    print(f"The plugin costs {statistics.median(costs):.1%}, from {min(costs):.1%} to {max(costs):.1%}.")
    sys.exit(statistics.median(costs) >= MOST_COST)


if __name__ == "__main__":
    main()
