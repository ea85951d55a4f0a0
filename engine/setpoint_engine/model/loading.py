"""From a model's name to a decoder and all that is needed to talk to it."""

import logging
from dataclasses import dataclass
from functools import partial

import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.device import CudaDevice, Device
from setpoint_engine.kernels.interface import Decoder, DecoderShape, DecoderWeights
from setpoint_engine.kernels.library import KernelsUnavailableError, load_library
from setpoint_engine.kernels.ranks import Ranks
from setpoint_engine.kernels.reference import ReferenceDecoder
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.chat_template import ChatTemplate
from setpoint_engine.model.checkpoint import Checkpoint
from setpoint_engine.model.description import describe
from setpoint_engine.model.device_sizing import fitting_on_the_device
from setpoint_engine.model.families import find_family, read_architecture
from setpoint_engine.model.generation_config import GenerationConfig, read_generation_config
from setpoint_engine.model.grammar import GrammarCompiler
from setpoint_engine.model.placement import Machine, Placement, place
from setpoint_engine.model.shard import Shard
from setpoint_engine.model.shards import Shards, start_shards
from setpoint_engine.model.tensor_check import check_tensors, stored_dtype
from setpoint_engine.model.tokenizer import Tokenizer
from setpoint_engine.model.weights import read_weights, shard_shape

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder  # rank 0's
    shards: Shards
    shape: DecoderShape
    dtype: torch.dtype
    max_model_len: int
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    grammars: GrammarCompiler
    eos_token_ids: frozenset[int]
    generation: GenerationConfig


def load_model(
    checkpoint: Checkpoint,
    *,
    dtype: str,
    kernels: str,
    max_model_len: int | None,
    threads: int,
    device: str = "auto",
    ranks: int = 1,
    quantization: str | None = None,
) -> LoadedModel:
    placement = place(
        Machine.detect(kernels), device=device, kernels=kernels, ranks=ranks, quantization=quantization
    )
    find_family(checkpoint.json("config.json"))  # first, or Transformers would advise on what it supports
    description = describe(checkpoint)
    architecture = read_architecture(description.config)
    architecture.check_length(max_model_len := max_model_len or architecture.context_length)
    tokenizer = Tokenizer.load(description)
    chat_template = ChatTemplate(description.chat_template, description.special_tokens)
    generation = read_generation_config(checkpoint)
    # A fine-tune often changes only the tokenizer's EOS. vLLM stops at that one too.
    named_eos = (*generation.eos_token_ids, description.eos_token_id)
    eos = frozenset(
        token for token in named_eos if token is not None and 0 <= token < architecture.vocab_size
    )

    shard_shape(architecture.shape, Ranks(0, placement.ranks))  # refuses a size that doesn't divide the heads
    check_tensors(checkpoint, architecture)  # this fetches them, once, before the ranks read them
    saved_as = _DTYPES.get(architecture.dtype or "") or stored_dtype(checkpoint)
    precision = placement.dtype_for(saved_as) if dtype == "auto" else _DTYPES[dtype]
    load = partial(_load_shard, checkpoint, architecture, precision, max_model_len, placement, threads)
    shards = start_shards(load, placement.ranks)
    return LoadedModel(
        decoder=shards.local.decoder,
        shards=shards,
        shape=architecture.shape,
        dtype=precision,
        max_model_len=max_model_len,
        tokenizer=tokenizer,
        chat_template=chat_template,
        grammars=GrammarCompiler(tokenizer, architecture.vocab_size, eos),
        eos_token_ids=eos,
        generation=generation,
    )


def _load_shard(
    checkpoint: Checkpoint,
    architecture: Architecture,
    dtype: torch.dtype,
    max_model_len: int,
    placement: Placement,
    threads: int,
    ranks: Ranks,
) -> Shard:
    shape = shard_shape(architecture.shape, ranks)
    weights = read_weights(checkpoint, architecture, dtype, max_model_len, ranks)
    device = CudaDevice(ranks.rank) if placement.on_gpu else Device()
    decoder: Decoder
    if placement.kernels == "triton":
        from setpoint_engine.kernels.gpu.decoder import TritonDecoder  # Triton may not be installed

        with fitting_on_the_device():
            decoder = TritonDecoder(shape, weights, device, ranks)
        torch.set_num_threads(1)  # the host has only small copies left to make
    else:
        decoder = _build_cpu_decoder(shape, weights, placement, max(1, threads // ranks.size), ranks)
    return Shard(decoder, shape, dtype, device, ranks)


def _build_cpu_decoder(
    shape: DecoderShape, weights: DecoderWeights, placement: Placement, threads: int, ranks: Ranks
) -> Decoder:
    if placement.kernels != "reference":
        try:
            library = load_library()
        except KernelsUnavailableError as error:
            if placement.kernels == "cpu":
                flag = (
                    f"--quantization {placement.quantization}" if placement.quantization else "--kernels cpu"
                )
                raise SettingError(f"{flag}: {error}") from None
            logger.warning("%s. Running the reference kernels, which are several times slower.", error)
        else:
            # Torch is left with sampling only. Its own pool would spin against the kernels' pool.
            torch.set_num_threads(1)
            return CpuDecoder(shape, weights, library, threads, ranks, int8=placement.quantization == "int8")
    torch.set_num_threads(threads)
    return ReferenceDecoder(shape, weights, ranks)
