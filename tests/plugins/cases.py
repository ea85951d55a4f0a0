"""The cases that vLLM's real scheduler is put through, and a way to run them in its environment."""

import json
import os
import random
import subprocess
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from setpoint_engine.core.records import EngineReport
from setpoint_operator.runtimes.plugin import write_plugin
from setpoint_operator.runtimes.vllm import VERSION
from setpoint_tuner.mixes import SyntheticMix, between, one_of
from setpoint_tuner.twin.cost import CostModel
from testkit.engines.vllm import LOOPBACK_ONLY, WHEEL_ENVIRONMENT
from testkit.processes import ROOT

# About an 8B model on one GPU.
COST = CostModel(step=0.012, token=4e-5, decode=3e-5, prefill_position=2e-9, decode_position=4e-8)
ROOMY, TIGHT = 40_000, 1100  # blocks of 16 tokens
SEEDS = range(3)
IS_PINNED = WHEEL_ENVIRONMENT.name.endswith(VERSION)

_SHORT = SyntheticMix(between(32, 256), between(20, 200))
_MIXED = SyntheticMix(one_of((0.8, between(32, 256)), (0.2, between(3000, 6000))), between(20, 200))
_LONG = SyntheticMix(between(4000, 8000), between(20, 60))
_HUNGRY = SyntheticMix(between(200, 3000), between(100, 500))


def knobs(sequences, budget, chunk):
    return {"maxNumSeqs": sequences, "maxNumBatchedTokens": budget, "chunkSize": chunk}


# The traffic, its rate, the knobs and the blocks.
TWIN_CASES = {
    "short prompts": (_SHORT, 30, knobs(64, 2048, 512), ROOMY),
    "mixed": (_MIXED, 9, knobs(64, 2048, 512), ROOMY),
    "mixed, chunk equal to budget": (_MIXED, 9, knobs(64, 2048, 2048), ROOMY),
    "light load, long prompts": (_LONG, 0.4, knobs(64, 8192, 512), ROOMY),
    "tight KV": (_HUNGRY, 2.0, knobs(64, 2048, 512), TIGHT),
    "few sequences": (_SHORT, 9, knobs(16, 2048, 512), ROOMY),
}
# Models whose layers differ. Only the pinned vLLM is put through these, since its classes for them change.
HYBRIDS = {"windows": {"window": 512}, "Mamba": {"mamba": 784}} if IS_PINNED else {}
TWIN_CASES |= {
    name: settings
    for name, settings in {
        "windows": (_LONG, 2.2, knobs(64, 2048, 512), 5 * TIGHT),
        "Mamba": (_MIXED, 7, knobs(64, 256, 256), 2000),
    }.items()
    if name in HYBRIDS
}


# Each stage takes COST, so these are of larger models, at a lower rate.
PIPELINED = {
    f"{name}, {stages} stages": {"stages": stages}
    for name in ("short prompts", "mixed", "light load, long prompts")
    for stages in (2, 4)
    if IS_PINNED
}
for name, settings in PIPELINED.items():
    mix, rate, *rest = TWIN_CASES[name.rpartition(",")[0]]
    TWIN_CASES[name] = (mix, rate / settings["stages"], *rest)


def twin_workload(name, seed):
    mix, rate, *_ = TWIN_CASES[name]
    return mix.draw(200 if name in PIPELINED else 400, rate=rate, seed=seed)


def arrive(moment, name, prompt, output, **details):
    return [moment, "arrive", {"name": name, "prompt": prompt, "output": output} | details]


def call(moment, method, path, **details):
    return [moment, "call", {"method": method, "path": path} | details]


def case(events, start, *, blocks=ROOMY, ahead=False, **others):
    """Its last answer is the records."""
    last = [] if "version" in others else [call(1e6, "GET", "/admin/records")]
    events = [*sorted(events, key=lambda event: event[0]), *last]
    return {"events": events, "knobs": start, "blocks": blocks, "ahead": ahead, "cost": asdict(COST)} | others


def twin_case(name, seed, ahead):
    *_, start, blocks = TWIN_CASES[name]
    requests = enumerate(twin_workload(name, seed).requests)
    events = [arrive(each.arrival, str(i), each.prompt_tokens, each.output_tokens) for i, each in requests]
    return case(events, start, blocks=blocks, ahead=ahead, **(HYBRIDS | PIPELINED).get(name, {}))


def random_case(seed, ahead):
    """Arrivals of several priorities, hang-ups and knob changes, down to the least that each knob can be."""
    rng, events = random.Random(seed), []
    for index in range(80):
        moment, headers = rng.uniform(0, 10), {"x-setpoint-priority": str(rng.choice([1, 1, 1, 0]))}
        prompt = rng.choice([1, rng.randint(2, 100), rng.randint(100, 1500)])
        events += [arrive(moment, str(index), prompt, rng.randint(1, 120), headers=headers)]
        if index % 10 == 0:
            events += [[moment + rng.uniform(0, 2), "abort", {"name": str(index)}]]
    for _ in range(60):
        budget = rng.choice([1, 2, rng.randint(3, 64), rng.randint(64, 8192)])
        body = knobs(
            rng.randint(1, min(budget, 256)), budget, rng.choice([1, budget, rng.randint(1, budget)])
        )
        events += [call(rng.uniform(0, 14), "PATCH", "/admin/knobs", body=body)]
    events += [call(15, "PATCH", "/admin/knobs", body=knobs(32, 512, 256))]
    return case(events, knobs(64, 2048, 512), blocks=TIGHT, ahead=ahead)


def drive(cases, model, folder):
    """The plugin comes from its archive, as in a pod."""
    (folder / "cases.json").write_text(json.dumps(cases))
    script, path = Path(__file__).with_name("drive_scheduler.py"), [write_plugin(folder), ROOT / "tuner"]
    command = [
        WHEEL_ENVIRONMENT / "bin/python",
        script,
        model,
        folder / "cases.json",
        folder / "results.json",
    ]
    env = os.environ | LOOPBACK_ONLY | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    ran = subprocess.run(command, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr)[-6000:]
    return json.loads((folder / "results.json").read_text())


def report_of(result):
    return TypeAdapter(EngineReport).validate_python(result["answers"][-1][1])
