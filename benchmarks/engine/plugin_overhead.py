"""What the plugin costs vLLM, in output tokens/s on the `chat` mix with every request sent at once.

Two servers run the same requests in alternating half seconds, with the other frozen, so that the machine's
drift falls on both. The one with the plugin is asked what a gateway and an operator would ask: its load
20 times a second while requests wait and 4 times after, and its records every 2 s.
"""

import argparse
import asyncio
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from setpoint_engine.core.wire import GATEWAY_HEADER, Progress
from setpoint_gateway.engines.fleet import ProbeTiming
from setpoint_operator.control.loop import PASS_SECONDS
from setpoint_operator.runtimes.plugin import write_plugin
from setpoint_operator.runtimes.vllm import Vllm
from setpoint_tuner.load.client import Client
from setpoint_tuner.load.run import open_session, send_all, summarise
from setpoint_tuner.mixes import MIXES
from testkit import hardware
from testkit.engines.vllm import VLLM, serving_variables
from testkit.processes import ADMIN_TOKEN, REAL_MODEL, running

MOST_COST, SLICE_SECONDS = 0.02, 0.5
FLAGS = ["--enforce-eager", "--host=127.0.0.1"]


def tell(server, what):
    for process in server.family:
        process.send_signal(what)


async def watch(session, url):
    cursors, read_at = {}, 0.0
    while True:
        async with session.get(f"{url}/ready", headers={GATEWAY_HEADER: ADMIN_TOKEN}) as reply:
            requests = [Progress(*each) for each in (await reply.json())["requests"]]
        if time.monotonic() - read_at > 2 * PASS_SECONDS:  # it is frozen for half of the time
            async with session.get(f"{url}/admin/records", params=cursors) as reply:
                report, read_at = await reply.json(), time.monotonic()
            cursors = {"steps": report["step_cursor"], "requests": report["request_cursor"]}
        is_queue = not all(each.has_started for each in requests)
        await asyncio.sleep(ProbeTiming.urgent_interval if is_queue else ProbeTiming.busy_interval)


async def tokens_per_second(servers, workload):
    """For each server, over the time that it was let run."""
    async with open_session(ADMIN_TOKEN, patience=600) as session, asyncio.TaskGroup() as tasks:
        watcher = tasks.create_task(watch(session, servers["plugin"].url))
        clients = {name: Client(session, server.url, REAL_MODEL) for name, server in servers.items()}
        runs = {name: tasks.create_task(send_all(client, workload)) for name, client in clients.items()}
        seconds = dict.fromkeys(servers, 0.0)
        while unfinished := [name for name, run in runs.items() if not run.done()]:
            for name in unfinished:
                start = time.monotonic()
                tell(servers[name], signal.SIGCONT)
                await asyncio.wait([runs[name]], timeout=SLICE_SECONDS)
                tell(servers[name], signal.SIGSTOP)
                seconds[name] += time.monotonic() - start
        watcher.cancel()
    summaries = {name: summarise(run.result()) for name, run in runs.items()}
    assert not any(each.failed for each in summaries.values()), summaries
    return {name: each.output_tokens / seconds[name] for name, each in summaries.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with ExitStack() as stack:
        plugin = write_plugin(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        commands = {"stock": ["serve", REAL_MODEL, *FLAGS], "plugin": Vllm().by_hand(REAL_MODEL, FLAGS)}
        servers, env = {}, serving_variables() | {"PYTHONPATH": str(plugin)}
        for name, arguments in commands.items():
            servers[name] = stack.enter_context(running(*arguments, command=[VLLM], env=env, ready=False))
        for server in servers.values():
            server.wait_until_ready(path="/health")
            server.family = [leader := psutil.Process(server.process.pid), *leader.children(recursive=True)]
            tell(server, signal.SIGSTOP)

        rates = {name: [] for name in servers}
        for index in range(args.rounds + 1):  # a short one warms up
            count = args.requests if index else 8
            workload = replace(MIXES["chat"].draw(count, seed=args.seed + index), clients=count)
            in_turn = dict(sorted(servers.items(), reverse=bool(index % 2)))
            for name, rate in asyncio.run(tokens_per_second(in_turn, workload)).items():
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
