"""Tokens for each processor second, and the time that is added to a first token, beside other proxies."""

import asyncio
import os
import subprocess
from contextlib import ExitStack, contextmanager
from statistics import median

import yaml

from benchmarks.gateway.rig import chat, cpu_seconds, gateway, session
from setpoint_gateway.config import StoreConfig
from testkit.engines.gateways import key_of, tenant
from testkit.engines.mock import MODEL, mock_engines
from testkit.engines.nginx import nginx_process
from testkit.engines.valkey import valkey
from testkit.processes import free_port, kill_tree, status_of, wait_for

STREAMS, TOKENS, STEP_SECONDS, ROUNDS = 100, 400, 0.015, 5
OURS, SHARED, RELEASE = "Setpoint", "Setpoint, with a store and a quota", "the release"
KEY = key_of("team")


@contextmanager
def litellm(folder, program, url):
    route = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{url}/v1", "api_key": "unused"}
    (config := folder / "litellm.yaml").write_text(
        yaml.safe_dump({"model_list": [{"model_name": MODEL, "litellm_params": route}]})
    )
    quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "DO_NOT_TRACK": "1"}
    quiet |= {"LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True", "LITELLM_MASTER_KEY": "sk-team"}
    flags = [
        "--config",
        config,
        "--host",
        "127.0.0.1",
        "--port",
        str(port := free_port()),
        "--telemetry",
        "False",
    ]
    with (folder / "litellm.log").open("w") as log:
        process = subprocess.Popen([program, *flags], env=os.environ | quiet, stdout=log, stderr=log)
    try:
        address = f"http://127.0.0.1:{port}"
        wait_for(
            lambda: status_of(f"{address}/health/liveliness") == 200,
            (folder / "litellm.log").read_text,
            seconds=180,
        )
        yield address, process.pid
    finally:
        kill_tree(process)


def proxies(stack, folder, url, args):
    """Each one's URL and process id, by name."""
    store = StoreConfig(url=stack.enter_context(valkey(folder)).url)
    limited = [tenant("team", tokens_per_minute=10**9)]
    ours = {
        OURS: gateway(folder, engines=[url], tenants=limited),
        SHARED: gateway(folder, engines=[url], tenants=limited, store=store),
    }
    if args.release:
        ours[RELEASE] = gateway(
            folder, {"PYTHONPATH": str(args.release.absolute())}, engines=[url], tenants=limited
        )
    found = {
        name: ((server := stack.enter_context(each)).url, server.process.pid) for name, each in ours.items()
    }
    found["nginx"] = stack.enter_context(nginx_process(folder, [url]))
    if args.litellm:
        found["LiteLLM"] = stack.enter_context(litellm(folder, args.litellm, url))
    return found


async def tokens_a_second(url, pid):
    async with session() as client:
        await asyncio.gather(*(chat(client, url, 5, KEY) for _ in range(STREAMS)))
        before = cpu_seconds(pid)
        answers = await asyncio.gather(*(chat(client, url, TOKENS, KEY) for _ in range(STREAMS)))
    assert all(each.output_tokens == TOKENS for each in answers)
    return STREAMS * TOKENS / (cpu_seconds(pid) - before)


async def first_tokens(urls):
    """One request at a time, to each in turn."""
    times = {name: [] for name in urls}
    async with session() as client:
        for _ in range(300):
            for name, url in urls.items():
                times[name].append((await chat(client, url, 1, KEY)).first_token)
                await asyncio.sleep(0.003)
    return {name: median(each) for name, each in times.items()}


def measure(card, folder, args):
    with ExitStack() as stack:
        (url,) = stack.enter_context(mock_engines(1, STEP_SECONDS))
        found = proxies(stack, folder, url, args)
        rounds = [
            {name: asyncio.run(tokens_a_second(*each)) for name, each in found.items()} for _ in range(ROUNDS)
        ]
    with ExitStack() as stack:
        (url,) = stack.enter_context(mock_engines(1, 0))
        urls = {name: address for name, (address, _) in proxies(stack, folder, url, args).items()}
        waits = asyncio.run(first_tokens(urls | {"none": url}))
    for name in found:
        rates, added = sorted(each[name] for each in rounds), 1000 * (waits[name] - waits["none"])
        spread = f"{rates[0]:,.0f} to {rates[-1]:,.0f}"
        figure = (
            f"{name}: {median(rates):,.0f} tokens for each processor second ({spread}),"
            f" and {added:.2f} ms more to a first token"
        )
        if name in (OURS, SHARED):
            card.check(figure, "under 2 ms", added < 2)
        else:
            print(figure)
    if args.release:
        ratios = sorted(each[OURS] / each[RELEASE] for each in rounds)
        figure = f"Over the release: {median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        card.check(figure, "3 times", median(ratios) >= 3)
