"""Random weights, and ragged batches to run them on. The GPU check uses these, so they need only torch."""

import math
from dataclasses import dataclass

import torch

from setpoint_engine.kernels.interface import DecoderShape, DecoderWeights, FlatBatch, LayerWeights, Span

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@dataclass(frozen=True)
class RandomModel:
    shape: DecoderShape
    dtype: torch.dtype
    positions: int
    biased: bool = False
    normed: bool = False
    tied: bool = False
    window: int | None = None
    seed: int = 0

    def weights(self, widened_to=None, device="cpu"):
        """The same values each time that it is asked on one device."""
        shape, generator = self.shape, torch.Generator(device).manual_seed(self.seed)
        hidden, inner, head_dim = shape.hidden_size, shape.intermediate_size, shape.head_dim
        width, qkv = shape.num_heads * head_dim, (shape.num_heads + 2 * shape.num_kv_heads) * head_dim

        def draw(*size, present=True):
            if not present:
                return None
            values = torch.empty(size, device=device)
            if len(size) == 2:
                values.normal_(0, size[-1] ** -0.5, generator=generator)
            else:
                values.uniform_(0.5, 1.5, generator=generator)
            return values.to(self.dtype).to(widened_to or self.dtype)

        def layer(_):
            return LayerWeights(
                *(draw(hidden), draw(qkv, hidden), draw(hidden, width)),
                *(draw(hidden), draw(inner, hidden), draw(inner, hidden), draw(hidden, inner)),
                *(draw(qkv, present=self.biased), draw(hidden, present=self.biased)),
                *(draw(head_dim, present=self.normed), draw(head_dim, present=self.normed), self.window),
            )

        angles = torch.outer(torch.arange(self.positions), 1e4 ** -(torch.arange(0, head_dim, 2) / head_dim))
        return DecoderWeights(
            embedding=draw(shape.vocab_size, hidden),
            layers=Layers(layer, shape.num_layers, generator),
            final_norm=draw(hidden),
            head=draw(shape.vocab_size, hidden, present=not self.tied),
            rotations=torch.cat([angles.cos(), angles.sin()], dim=-1),
        )


class Layers:
    """Made one at a time, so that a large model is never held twice, and alike on each pass."""

    def __init__(self, make, count, generator):
        self._make, self._count, self._generator = make, count, generator

    def __iter__(self):
        # The CPU's generator reads only 32 bits of a seed. Layers that repeated the embedding's values would
        # make attention so sharp that rounding to 16 bits alone exceeded the tolerances.
        self._generator.manual_seed(self._generator.initial_seed() | 1 << 31)
        return map(self._make, range(self._count))


def feed_raggedly(decoder, cache, block_size, sequences, rng, chunk_sizes):
    """Feeds the sequences in random mixed batches, over scattered blocks of NaN. Returns every logit."""
    cache.fill_(math.nan)
    unused = iter(rng.sample(range(len(cache)), len(cache)))
    tables = [[next(unused) for _ in range(math.ceil(len(tokens) / block_size))] for tokens in sequences]
    logits = [[] for _ in sequences]
    while unfinished := [index for index, tokens in enumerate(sequences) if len(logits[index]) < len(tokens)]:
        spans = {}
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start = len(logits[index])
            spans[index] = Span(
                sequences[index][start : start + rng.choice(chunk_sizes)], start, tables[index]
            )
        rows = decoder.logits(decoder.forward(FlatBatch.of(list(spans.values())), cache)).cpu()
        for index, part in zip(spans, rows.split([len(span.tokens) for span in spans.values()]), strict=True):
            logits[index] += part
    return torch.stack([row for rows in logits for row in rows])
