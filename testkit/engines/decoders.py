"""Random weights, and ragged batches to run them on. The GPU check uses these, so they need only torch."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from setpoint_engine.kernels.interface import DecoderShape, FlatBatch, Span
from setpoint_engine.kernels.operations import (
    Activation,
    Add,
    Attention,
    Expert,
    Experts,
    Gated,
    Linear,
    Norm,
    Program,
)
from setpoint_engine.kernels.weights import Codes, LowRank, Quantized, Weight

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
    unusual: bool = False  # norms after branches, GELU, RoPE on half of a head, and multipliers
    codes: Codes | None = None
    transform: Callable = lambda name, matrix: matrix

    def weights(self, widened_to=None, device="cpu"):
        """Its program, with the same values each time that it is asked on one device."""
        shape, draws = self.shape, Draws(self, widened_to or self.dtype, device)
        dims = shape.head_dim // 4 * 2 or 2 if self.unusual else shape.head_dim
        angles = torch.outer(torch.arange(self.positions), 1e4 ** -(torch.arange(0, dims, 2) / dims))
        rotations = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return Program(
            dtype=draws.dtype,
            embedding=draws.matrix("embedding", shape.vocab_size, shape.hidden_size),
            operations=[
                each for index in range(shape.num_layers) for each in self._layer(index, draws, rotations)
            ],
            final_norm=draws.vector("final_norm", shape.hidden_size),
            head=None if self.tied else draws.matrix("head", shape.vocab_size, shape.hidden_size),
            embedding_scale=3.0 if self.unusual else 1.0,
        )

    def adapter(self, seed, widened_to=None):
        """It leaves about a third of the projections alone, and has several ranks."""
        draws, low_ranks = Draws(replace(self, seed=seed, codes=None), widened_to or self.dtype, "cpu"), {}
        for weight in (weight for each in self.weights().projections for weight in each.weights):
            if rank := [0, 3, 40][zlib.crc32(f"{weight.name}{seed}".encode()) % 3]:
                shrink = draws.floats(f"{weight.name}.a", rank, weight.inputs)
                low_ranks[weight.name] = LowRank(
                    shrink, draws.floats(f"{weight.name}.b", weight.outputs, rank) / 2
                )
        return low_ranks

    def _layer(self, index, draws, rotations):
        shape, hidden, unusual = self.shape, self.shape.hidden_size, self.unusual
        widths = [
            heads * shape.head_dim for heads in (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        ]
        activation = Activation.GELU_TANH if unusual else Activation.SILU

        def vector(name, *size, present=True):
            return draws.vector(f"{index}.{name}", *size) if present else None

        def mlp(name, inner):
            sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
            return [draws.matrix(f"{index}.{name}.{part}", *size) for part, size in sizes.items()]

        yield Norm(vector("norm", hidden))
        qkv = tuple(
            draws.matrix(f"{index}.{name}", size, hidden) for name, size in zip("qkv", widths, strict=True)
        )
        yield Linear(qkv, vector("qkv_bias", sum(widths), present=self.biased))
        norms = vector("head_norms", 2, shape.head_dim, present=self.normed)
        yield Attention(index, rotations, self.window, 0.07 if unusual else None, norms)
        out = draws.matrix(f"{index}.out", hidden, widths[0])
        yield Linear((out,), vector("out_bias", hidden, present=self.biased), is_partial=True)
        if unusual:
            yield Norm(vector("after", hidden))
        yield Add(0.4 if unusual else 1.0)

        yield Norm(vector("mlp_norm", hidden))
        if shape.experts and index % 2 == 0:
            router = draws.matrix(f"{index}.router", shape.experts, hidden)
            experts = [Expert(*mlp(each, shape.expert_size)) for each in range(shape.experts)]
            yield Experts(router, experts, shape.experts_per_token, not unusual, activation)
        else:
            gate, up, down = mlp("mlp", shape.intermediate_size)
            yield Gated(gate, up, activation)
            yield Linear((down,), is_partial=True)
        yield Add(0.6 if unusual else 1.0)


@dataclass(frozen=True)
class Draws:
    """Values that depend only on their name. A matrix is made when it is read, so none is held twice."""

    model: RandomModel
    dtype: torch.dtype
    device: object

    def vector(self, name, *size):
        return self._rounded(
            torch.empty(size, device=self.device).uniform_(0.5, 1.5, generator=self._seeded(name))
        )

    def floats(self, name, outputs, inputs):
        values = torch.empty(outputs, inputs, device=self.device)
        return self._rounded(values.normal_(0, inputs**-0.5, generator=self._seeded(name)))

    def matrix(self, name, *size):
        draw = self._quantized if self.model.codes else self.floats
        return Weight(name, size, lambda: self.model.transform(name, draw(name, *size)))

    def _quantized(self, name, outputs, inputs):
        """In three groups: runs for an even seed, and scattered for an odd one."""
        kind, generator, runs = self.model.codes, self._seeded(name), torch.arange(inputs) * 3 // inputs
        group_of = runs[torch.randperm(inputs, generator=self._seeded(""))] if self.model.seed % 2 else runs
        span = 16 if kind is Codes.INT4 else 256
        codes = torch.randint(span, (outputs, inputs), generator=generator, dtype=torch.uint8)
        zeros = torch.randint(span, (outputs, 3), generator=generator, dtype=torch.uint8)
        if kind is Codes.FLOAT8:
            codes, zeros = codes.masked_fill(codes & 0x7F == 0x7F, 0), zeros * 0
        scales = (1 + torch.rand(outputs, 3, generator=generator)) / (span * inputs**0.5)
        return Quantized(kind, codes, scales, zeros, group_of)

    def _seeded(self, name):
        return torch.Generator(self.device).manual_seed(zlib.crc32(f"{self.model.seed} {name}".encode()))

    def _rounded(self, values):
        return values.to(self.model.dtype).to(self.dtype)


def feed_raggedly(decoder, cache, block_size, sequences, rng, chunk_sizes, adapters=None):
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
                sequences[index][start : start + rng.choice(chunk_sizes)],
                start,
                tables[index],
                adapters[index] if adapters else 0,
            )
        rows = decoder.logits(decoder.forward(FlatBatch.of(list(spans.values())), cache)).cpu()
        for index, part in zip(spans, rows.split([len(span.tokens) for span in spans.values()]), strict=True):
            logits[index] += part
    return torch.stack([row for rows in logits for row in rows])
