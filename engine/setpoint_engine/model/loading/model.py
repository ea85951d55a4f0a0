"""From a model's name to a decoder and all that is needed to talk to it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.device import CudaDevice, Device
from setpoint_engine.kernels.interface import Decoder, DecoderShape
from setpoint_engine.kernels.library import KernelsUnavailableError, load_library
from setpoint_engine.kernels.operations import Program
from setpoint_engine.kernels.ranks import Ranks
from setpoint_engine.kernels.reference import ReferenceDecoder
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.families import find_family, read_architecture
from setpoint_engine.model.grammar.matching import GrammarCompiler
from setpoint_engine.model.loading.checkpoint import Checkpoint
from setpoint_engine.model.loading.description import describe
from setpoint_engine.model.loading.generation_config import GenerationConfig, read_generation_config
from setpoint_engine.model.loading.quantized import find_format
from setpoint_engine.model.loading.quantized.format import QuantizedFormat
from setpoint_engine.model.loading.tensors import FLOATS, Spellings, Tensors
from setpoint_engine.model.loading.weights import EMBEDDING, HEAD, shard_shape
from setpoint_engine.model.memory.device_sizing import fitting_on_the_device
from setpoint_engine.model.parallel.group import ShardGroup, start_shards
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.model.placement import Machine, Placement, place
from setpoint_engine.model.text.chat_template import ChatTemplate
from setpoint_engine.model.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder  # rank 0's
    shards: ShardGroup
    shape: DecoderShape
    dtype: torch.dtype
    max_model_len: int
    window: int | None  # the widest, if every layer has one
    long_rope_after: int | None
    adaptable: dict[str, tuple[int, int]]  # the shape of each matrix that an adapter may change
    spellings: Spellings
    tensors: Callable[[], Tensors]  # the checkpoint's
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    grammars: GrammarCompiler
    eos_token_ids: frozenset[int]
    generation: GenerationConfig


@dataclass(frozen=True)
class _Opened:
    architecture: Architecture
    max_model_len: int
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    eos_token_ids: frozenset[int]
    generation: GenerationConfig


def check_model(checkpoint: Checkpoint, *, max_model_len: int | None, ranks: int) -> None:
    """Makes each of `load_model`'s refusals that needs no device, and no download of weights."""
    architecture = _open(checkpoint, max_model_len, ranks).architecture
    checkpoint.check_weights_exist()
    if checkpoint.commit is None:
        architecture.read(checkpoint, torch.float32, positions=1)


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
    opened = _open(checkpoint, max_model_len, placement.ranks)
    architecture, max_model_len = opened.architecture, opened.max_model_len
    # This fetches and checks the tensors, once, before the ranks read them.
    outline = architecture.read(checkpoint, torch.float32, positions=1)
    saved_as = _DTYPES.get(architecture.dtype or "") or _stored_dtype(
        Tensors(checkpoint, architecture.spellings)
    )
    precision = placement.dtype_for(saved_as) if dtype == "auto" else _DTYPES[dtype]
    load = partial(_load_shard, checkpoint, architecture, precision, max_model_len, placement, threads)
    shards = start_shards(load, placement.ranks)
    if stored_format := find_format(architecture.quantization_config):
        _log_how_it_runs(stored_format, shards.local.decoder, precision)
    return LoadedModel(
        decoder=shards.local.decoder,
        shards=shards,
        shape=architecture.shape,
        dtype=precision,
        max_model_len=max_model_len,
        window=outline.window,
        long_rope_after=architecture.rope_parameters.long_after,
        adaptable={
            weight.name: weight.stored_shape for each in outline.projections for weight in each.weights
        },
        spellings=architecture.spellings,
        tensors=partial(Tensors, checkpoint, architecture.spellings),
        tokenizer=opened.tokenizer,
        chat_template=opened.chat_template,
        grammars=GrammarCompiler(opened.tokenizer, architecture.vocab_size, opened.eos_token_ids),
        eos_token_ids=opened.eos_token_ids,
        generation=opened.generation,
    )


def _open(checkpoint: Checkpoint, max_model_len: int | None, ranks: int) -> _Opened:
    """Reads all but the weights."""
    find_family(checkpoint.json("config.json"))  # first, or Transformers would advise on what it supports
    description = describe(checkpoint)
    architecture = read_architecture(description.config)
    architecture.check_length(max_model_len := max_model_len or architecture.context_length)
    find_format(architecture.quantization_config)
    shard_shape(architecture.shape, Ranks(0, ranks))  # refuses a size that doesn't divide the heads
    tokenizer = Tokenizer.load(description)
    chat_template = ChatTemplate(
        description.chat_template, description.special_tokens, description.tool_chat_template
    )
    generation = read_generation_config(checkpoint)
    # A fine-tune often changes only the tokenizer's EOS. vLLM stops at that one too.
    named_eos = (*generation.eos_token_ids, description.eos_token_id)
    eos = frozenset(
        token for token in named_eos if token is not None and 0 <= token < architecture.vocab_size
    )
    return _Opened(architecture, max_model_len, tokenizer, chat_template, eos, generation)


def _stored_dtype(tensors: Tensors) -> torch.dtype:
    names = [f"{name}.weight" for name in (HEAD, EMBEDDING, "model.norm")]
    return next(
        FLOATS[tensors.dtype(name)] for name in names if name in tensors and tensors.dtype(name) in FLOATS
    )


def _log_how_it_runs(stored_format: QuantizedFormat, decoder: Decoder, dtype: torch.dtype) -> None:
    name = stored_format.quant_method
    if isinstance(decoder, CpuDecoder):
        logger.info("The %s weights stay quantized in memory.", name)
    else:
        logger.warning(
            "The %s kernels multiply only floats, so the %s weights are widened to %s in memory.",
            *(decoder.description, name, str(dtype).removeprefix("torch.")),
        )
    if stored_format.quantizes_activations:
        logger.info("The checkpoint has scales for activations or KV too, which go unused.")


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
    program = architecture.read(checkpoint, dtype, max_model_len, ranks)
    device = CudaDevice(ranks.rank) if placement.on_gpu else Device()
    decoder: Decoder
    if placement.kernels == "triton":
        from setpoint_engine.kernels.gpu.decoder import TritonDecoder  # Triton may not be installed

        with fitting_on_the_device():
            decoder = TritonDecoder(shape, program, device, ranks)
        torch.set_num_threads(1)  # the host has only small copies left to make
    else:
        decoder = _build_cpu_decoder(shape, program, placement, max(1, threads // ranks.size), ranks)
    return Shard(decoder, shape, dtype, device, ranks)


def _build_cpu_decoder(
    shape: DecoderShape, program: Program, placement: Placement, threads: int, ranks: Ranks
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
            return CpuDecoder(shape, program, library, threads, ranks, quantization=placement.quantization)
    torch.set_num_threads(threads)
    return ReferenceDecoder(shape, program, ranks)
