"""Runs vLLM's real scheduler under the plugin, on a virtual clock and with no model.

It runs in vLLM's own environment: drive_scheduler.py MODEL CASES RESULTS, the last two being JSON files.
"""

import gc
import json
import os
import random
import sys
import time
from collections import deque
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

# The makers' wheel finds no device of its own here, and the scheduler needs nothing of one.
vllm.platforms.current_platform = CpuPlatform()
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)

from vllm import SamplingParams  # noqa: E402
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig  # noqa: E402
from vllm.lora.request import LoRARequest  # noqa: E402
from vllm.utils.hashing import sha256  # noqa: E402
from vllm.v1 import kv_cache_interface as kv  # noqa: E402
from vllm.v1.core import single_type_kv_cache_manager as managers  # noqa: E402
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request, RequestStatus  # noqa: E402
from vllm.v1.structured_output import StructuredOutputManager  # noqa: E402

from setpoint_tuner.twin.cost import CostModel  # noqa: E402
from setpoint_vllm import SCHEDULER, compatibility, recorder  # noqa: E402
from setpoint_vllm.channel import Call  # noqa: E402
from setpoint_vllm.tagging import Caller  # noqa: E402

BLOCK, LONGEST = 16, 16384


def base_config(model):
    settings = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "policy": "priority"}
    return VllmConfig(
        model_config=ModelConfig(model, skip_tokenizer_init=True, max_model_len=LONGEST, enforce_eager=True),
        scheduler_config=SchedulerConfig(
            max_model_len=LONGEST, is_encoder_decoder=False, scheduler_cls=SCHEDULER, **settings
        ),
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
    )


def full_attention():
    sizes = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(kv, "FullAttentionSpec"):
        group = getattr(kv, "KVCacheGroup", None) or kv.KVCacheGroupSpec
        return group(["layer"], kv.FullAttentionSpec(**sizes))
    layer = managers.FullAttentionManager.layer_config(kv.AttentionSpec(**sizes))
    return kv.KVCacheGroup.from_layers({"layer": layer})


def groups_of(case, block):
    sizes = {"block_size": block, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if window := case.get("window"):  # as Gemma 3
        specs = [kv.FullAttentionSpec(**sizes), *[kv.SlidingWindowSpec(**sizes, sliding_window=window)] * 5]
    elif case.get("mamba"):  # as Qwen3-Next
        state = kv.MambaSpec(block, shapes=((1,),), dtypes=(torch.float32,), mamba_cache_mode="align")
        specs = [kv.FullAttentionSpec(**sizes), *[state] * 3]
    else:
        return [full_attention()]
    return [kv.KVCacheGroupSpec([f"layer{index}"], each) for index, each in enumerate(specs)]


def build(base, case, clock):
    """As vLLM's engine core does."""
    config, block = copy(base), case.get("mamba", BLOCK)
    config.scheduler_config, config.cache_config = copy(base.scheduler_config), copy(base.cache_config)
    config.scheduler_config.async_scheduling = case["ahead"]
    config.cache_config.num_gpu_blocks, config.cache_config.block_size = case["blocks"] + 1, block
    config.parallel_config = copy(base.parallel_config)
    config.parallel_config.pipeline_parallel_size = case.get("stages", 1)
    if case.get("mamba"):
        config.cache_config.mamba_cache_mode, config.cache_config.mamba_block_size = "align", block
    os.environ["SETPOINT_KNOBS"] = json.dumps(case["knobs"])
    scheduler = config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=kv.KVCacheConfig(case["blocks"] + 1, [], groups_of(case, block)),
        structured_output_manager=StructuredOutputManager(config),
        block_size=block,
        hash_block_size=block,
        clock=clock,
    )
    if case.get("stages") and case["ahead"]:  # only that runner pipelines steps which are planned ahead
        scheduler.use_v2_model_runner = True
    if case.get("connector"):  # all that a consumer of KV changes in preemption
        scheduler.defer_block_free = case["ahead"]
    if most := case.get("most_adapters"):
        scheduler.lora_config = SimpleNamespace(max_loras=most)
    return scheduler


class Run:
    """Events are (time, kind, details), in order."""

    def __init__(self, base, case):
        self.now, self.cost, self.rng = 0.0, CostModel(**case["cost"]), random.Random(0)
        self.scheduler = build(base, case, lambda: self.now)
        self.block = case.get("mamba", BLOCK)
        self.events, self.stages = deque(case["events"]), case.get("stages", 1)
        self.depth = self.stages + case["ahead"]
        self.arrivals, self.token_times, self.steps, self.answers = {}, {}, [], []

    def run(self):
        in_flight, free_at, ends = deque(), [0.0] * self.stages, deque([0.0] * self.stages, self.stages)
        while self.events or self.scheduler.has_requests() or in_flight:
            if not (self.scheduler.has_requests() or in_flight):
                self.now = max(self.now, self.events[0][0])
            while self.events and self.events[0][0] <= self.now:
                moment, kind, details = self.events.popleft()
                getattr(self, kind)(moment, **details)
            if self.scheduler.has_requests():
                plan = self.scheduler.schedule()
                sampled, seconds = self.execute(plan)
                end = max(self.now, ends[0])  # its decodes read what that step sampled
                for stage in range(self.stages if seconds else 0):
                    end = free_at[stage] = max(end, free_at[stage]) + seconds
                ends.append(max(end, free_at[-1]))
                in_flight.append((plan, sampled, ends[-1]))
                if len(in_flight) < self.depth and (seconds or self.stages > 1):
                    continue
            if in_flight:
                self.complete(*in_flight.popleft())
            assert len(self.steps) < 60_000 * self.stages, f"it makes no progress: {self.steps[-1]}"
        return {name: getattr(self, name) for name in ("arrivals", "token_times", "steps", "answers")}

    def arrive(self, moment, name, prompt, output, headers=None, text=None, adapter=None):
        rng = random.Random(text) if text else self.rng
        asked = SimpleNamespace(request_id=f"cmpl-{name}", cache_salt=None, priority=0, trace_headers=None)
        Caller({"x-request-id": name} | (headers or {})).tag(asked)
        request = Request(
            prompt_token_ids=rng.choices(range(10, 250), k=prompt),
            sampling_params=SamplingParams(max_tokens=output, ignore_eos=True),
            pooling_params=None,
            arrival_time=1e9 + moment,
            block_hasher=get_request_block_hasher(self.block, sha256),
            lora_request=adapter and LoRARequest(f"{adapter}", adapter, "/nowhere"),
            **vars(asked),
        )
        self.arrivals[name], self.token_times[name] = moment, []
        with mock.patch.object(time, "time", lambda: 1e9 + self.now):
            self.scheduler.add_request(request)

    def abort(self, _, name):
        self.scheduler.finish_requests([f"cmpl-{name}"], RequestStatus.FINISHED_ABORTED)

    def call(self, _, method, path, query=None, body=None):
        status, answer = self.scheduler.control.answer(
            Call(method, path, query or {}, json.dumps(body).encode())
        )
        self.answers.append([status, json.loads(answer)])

    def break_recorder(self, _):
        self.scheduler.control.recorder.scheduled = recorder.Recorder.scheduled  # unbound, so it raises

    def execute(self, plan):
        sampled, grants = [], {}
        prefill = decodes = prefill_context = decode_context = 0
        for key, tokens in plan.num_scheduled_tokens.items():
            request = self.scheduler.requests[key]
            end, grants[key.removeprefix("cmpl-")] = request.num_computed_tokens, tokens
            sampled.append([7] if end >= request.num_tokens else [])
            if tokens == 1 and sampled[-1] and end > request.num_prompt_tokens:
                decodes, decode_context = decodes + 1, decode_context + end
            else:
                prefill, prefill_context = (
                    prefill + tokens,
                    prefill_context + tokens * (2 * end - tokens + 1) // 2,
                )
        shape = (prefill, decodes, sum(map(len, sampled)), prefill_context, decode_context)
        seconds = self.cost.seconds(*shape) if grants else 0
        running = {
            each.request_id.removeprefix("cmpl-"): each.num_computed_tokens
            >= each.num_tokens - 1
            >= each.num_prompt_tokens
            for each in self.scheduler.running
        }  # whether each is decoding
        self.steps.append(
            {"at": self.now, "seconds": seconds, "grants": grants, "running": running}
            | {"preemptions": len(plan.preempted_req_ids or ())}
        )
        return sampled, seconds

    def complete(self, plan, sampled, end):
        self.now, keys = max(self.now, end), list(plan.num_scheduled_tokens)
        has_index = "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__
        output = ModelRunnerOutput(keys, *[{key: at for at, key in enumerate(keys)}] * has_index, sampled)
        for outputs in self.scheduler.update_from_output(plan, output).values():
            for each in outputs.outputs:
                self.token_times[each.request_id.removeprefix("cmpl-")] += [self.now] * len(
                    each.new_token_ids
                )


def main(model, cases, results):
    base, found = base_config(model), {}
    gc.freeze()  # vLLM's imports, as its engine does
    gc.set_threshold(100_000)
    init_none_hash(sha256)
    if register := getattr(managers, "register_all_kvcache_specs", None):
        register(base)
    for name, case in json.loads(Path(cases).read_text()).items():
        claimed = case.get("version", compatibility.vllm_version())
        with mock.patch.object(compatibility, "version", lambda _, claimed=claimed: claimed):
            found[name] = Run(base, case).run() | {"why_not_tunable": compatibility.why_not_tunable(base)}
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
