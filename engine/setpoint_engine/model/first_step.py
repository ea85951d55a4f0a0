"""Runs one real step before an engine serves, so that broken weights never replace a healthy engine."""

import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.interface import FlatBatch, Span
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.parallel.shard import Shard


def check_first_step(model: LoadedModel, block_size: int) -> None:
    shards, vocab_size = model.shards, model.shape.vocab_size
    encoded = model.tokenizer.encode("1 + 1", add_special_tokens=True)[: model.max_model_len]
    prompt = [token for token in encoded if token < vocab_size] or [0]
    blocks = list(range(-(-len(prompt) // block_size)))
    shards.run(Shard.open_pools, block_size, len(blocks), 0)
    if not all(shards.ask(Shard.prepare, FlatBatch.of([Span(prompt, 0, blocks)]), 0)):
        raise torch.OutOfMemoryError("the device has no room for a first step")
    shards.run(Shard.forward)
    is_finite = bool(shards.run(Shard.logits, range(len(prompt))).isfinite().all())
    shards.run(Shard.move_blocks, [], blocks, [])
    if not is_finite:
        narrow = ", or overflow float16: try --dtype bfloat16" if model.dtype == torch.float16 else ""
        raise SettingError(
            f"the model's first step gave logits that are NaN or infinite; its weights are damaged{narrow}"
        )
