"""From a model's name to a decoder and all that is needed to talk to it."""

import logging
from dataclasses import dataclass

import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.interface import Decoder, DecoderShape, DecoderWeights
from setpoint_engine.kernels.library import KernelsUnavailableError, load_library
from setpoint_engine.kernels.reference import ReferenceDecoder
from setpoint_engine.model.chat_template import ChatTemplate
from setpoint_engine.model.checkpoint import Checkpoint
from setpoint_engine.model.families import read_architecture
from setpoint_engine.model.generation_config import GenerationConfig, read_generation_config
from setpoint_engine.model.grammar import GrammarCompiler
from setpoint_engine.model.tokenizer import Tokenizer
from setpoint_engine.model.weights import read_weights

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder
    shape: DecoderShape
    dtype: torch.dtype
    max_model_len: int
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    grammars: GrammarCompiler
    eos_token_ids: frozenset[int]
    generation: GenerationConfig


def load_model(
    checkpoint: Checkpoint, *, dtype: str, kernels: str, max_model_len: int | None, threads: int
) -> LoadedModel:
    config = checkpoint.json("config.json")
    architecture = read_architecture(config)
    if (max_model_len := max_model_len or architecture.context_length) > architecture.context_length:
        raise SettingError(
            f"maxModelLen (--max-model-len) must be from 2 to {architecture.context_length} "
            f"for this model, not {max_model_len}"
        )
    tokenizer, chat_template = Tokenizer.load(checkpoint), ChatTemplate(checkpoint)
    generation = read_generation_config(checkpoint.json("generation_config.json", optional=True), config)
    eos = frozenset(token for token in generation.eos_token_ids if 0 <= token < architecture.vocab_size)

    saved_as = str(config.get("dtype") or config.get("torch_dtype"))
    precision = _DTYPES.get(saved_as if dtype == "auto" else dtype, torch.float32)
    weights = read_weights(checkpoint, architecture, precision, max_model_len)
    return LoadedModel(
        decoder=_build_decoder(architecture.shape, weights, kernels, threads),
        shape=architecture.shape,
        dtype=precision,
        max_model_len=max_model_len,
        tokenizer=tokenizer,
        chat_template=chat_template,
        grammars=GrammarCompiler(tokenizer, architecture.vocab_size, eos),
        eos_token_ids=eos,
        generation=generation,
    )


def _build_decoder(shape: DecoderShape, weights: DecoderWeights, kernels: str, threads: int) -> Decoder:
    if kernels != "reference":
        try:
            library = load_library()
        except KernelsUnavailableError as error:
            if kernels == "cpu":
                raise SettingError(f"--kernels cpu: {error}") from None
            logger.warning("%s. Running the reference kernels, which are several times slower.", error)
        else:
            # Torch is left with sampling only. Its own pool would spin against the kernels' pool.
            torch.set_num_threads(1)
            return CpuDecoder(shape, weights, library, threads)
    torch.set_num_threads(threads)
    return ReferenceDecoder(shape, weights)
