"""What holding calls to 20 tools' schemas costs, at 32 streams.

Each round streams chats that must call a tool, and then completions with no grammar, of the same prompts'
tokens and the same lengths. The order alternates. Prompts are cached beforehand, so only decoding is timed.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.speed.contestants import folder_of
from testkit import hardware
from testkit.engines.agents import FAMILIES
from testkit.engines.serving import Http
from testkit.processes import REAL_MODEL, running

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STREAMS, MOST_TOKENS, TARGET = 32, 48, 0.9
THINGS = ["order", "invoice", "ticket", "flight", "file"]
ACTIONS = ["find", "create", "update", "cancel"]
PROPERTIES = {
    "query": {"type": "string"},
    "id": {"type": "integer", "minimum": 1},
    "priority": {"enum": ["low", "normal", "high"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "date": {"type": "string", "format": "date"},
    "urgent": {"type": "boolean"},
    "owner": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}


def make_tools(rng):
    def tool(action, thing):
        properties = dict(rng.sample(sorted(PROPERTIES.items()), 3))
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {
            "name": f"{action}_{thing}",
            "description": f"{action} one {thing}",
            "parameters": parameters,
        }
        return {"type": "function", "function": function}

    return [tool(action, thing) for action in ACTIONS for thing in THINGS]


def small_model_with_tools(folder):
    """The harder case: its steps are short, and its template prints only the tools' names."""
    for file in folder_of(REAL_MODEL).iterdir():
        (folder / file.name).symlink_to(file)
    names = "tools | map(attribute='function.name') | join(' ')"
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(FAMILIES["hermes"].template.replace("tools | tojson", names))
    return folder


async def stream_all(url, bodies):
    """Returns each one's tokens, and the tokens a second of all."""

    async def stream(session, body):
        fields = body | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        async with session.post(url, json=fields, raise_for_status=True) as response:
            *_, usage, done = (await response.read()).strip().split(b"\n\n")
        assert done == b"data: [DONE]", done
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        start = time.monotonic()
        tokens = await asyncio.gather(*(stream(session, body) for body in bodies))
        return tokens, sum(tokens) / (time.monotonic() - start)


def measure(name, model, rng, rounds):
    tools = make_tools(rng)
    asked = (
        f"Please {rng.choice(ACTIONS)} {rng.choice(THINGS)} {rng.randrange(9999)} for me."
        for _ in range(STREAMS)
    )
    chats = [{"messages": [{"role": "user", "content": each}], "tools": tools} for each in asked]
    with running("serve", model, "--max-model-len", 8192, "--reasoning-parser", "none") as engine:
        http = Http(engine.url)

        def constrained(bodies=chats):
            bound = [each | {"tool_choice": "required", "max_tokens": MOST_TOKENS} for each in bodies]
            return asyncio.run(stream_all(f"{engine.url}/v1/chat/completions", bound))

        def free():
            return asyncio.run(stream_all(f"{engine.url}/v1/completions", completions))

        constrained(chats[:1])  # so that the rest find the tools' tokens cached
        prompts = [http.call("POST", "/tokenize", each).json["tokens"] for each in chats]
        completions = [
            {"prompt": prompt, "max_tokens": length, "ignore_eos": True}
            for prompt, length in zip(prompts, constrained()[0], strict=True)
        ]
        ratios = []
        for index in range(rounds):
            speeds = {run: run()[1] for run in (constrained, free)[:: -1 if index % 2 else 1]}
            ratios.append(speeds[constrained] / speeds[free])
            print(f"  {speeds[constrained]:.0f} tokens/s in calls, {speeds[free]:.0f} free", flush=True)
        compiles = http.metric("setpoint_grammar_compiles_total")
    ratio, requests = statistics.median(ratios), 1 + STREAMS * (1 + rounds)
    print(
        f"{name}, prompts of {len(prompts[0])} tokens: {ratio:.1%} of free throughput (target {TARGET:.0%}; "
        f"{min(ratios):.1%} to {max(ratios):.1%}). Compiles in {requests} requests: {compiles:.0f}.",
        flush=True,
    )
    return ratio >= TARGET and compiles == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["granite", "smol"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(hardware.describe())
    with tempfile.TemporaryDirectory() as folder:
        is_small = options.case == "smol"
        name, model = (REAL_MODEL, small_model_with_tools(Path(folder))) if is_small else (GRANITE, GRANITE)
        return not measure(name, model, random.Random(options.seed), options.rounds)


if __name__ == "__main__":
    sys.exit(main())
