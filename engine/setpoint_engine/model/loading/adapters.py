"""Reads a PEFT LoRA adapter, and holds it against the model that it is to run on."""

import re
from collections import defaultdict
from itertools import count
from typing import Literal

from pydantic import BaseModel, FiniteFloat, PositiveInt
from torch import Tensor

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.weights import LowRank
from setpoint_engine.model.loading.checkpoint import ADAPTER_CONFIG, AdapterFiles
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.loading.tensors import FLOATS
from setpoint_engine.model.loading.weights import EMBEDDING, HEAD
from setpoint_engine.model.refusal import read_fields, unsupported
from setpoint_engine.model.runner import Adapter

__all__ = ["Adapter", "read_adapter"]

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_ids = count(1)


class _Config(BaseModel):
    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    # PEFT obeys these too. The other ways to start an adapter change the base model's weights as it loads.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    use_dora: Literal[False] | None = None
    use_qalora: Literal[False] | None = None
    layer_replication: None = None
    alora_invocation_tokens: None = None
    arrow_config: None = None
    use_bdlora: None = None

    def targets(self, module: str) -> bool:
        """PEFT passes over the weights of any other module."""

        def is_among(names: list[str] | str) -> bool:
            if isinstance(names, str):
                return bool(re.fullmatch(names, module))
            return any(f".{module}".endswith(f".{each}") for each in names)

        wanted, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and is_among(self.exclude_modules):
            return False
        if wanted is None or wanted == "all-linear" or (isinstance(wanted, list) and module in wanted):
            return True
        numbers = [layers] if isinstance(layers, int) else layers or []
        return is_among(wanted) and (not numbers or any(f".{each}." in module for each in numbers))

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def first_match(patterns: dict[str, PositiveInt] | dict[str, float] | None, default: float) -> float:
            found = (
                value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
            )
            return next(found, default)

        rank = int(first_match(self.rank_pattern, self.r))
        alpha = first_match(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def read_adapter(model: LoadedModel, source: str) -> Adapter:
    """`source` is a hub id or a folder. This may download, and touches nothing that a step uses."""
    try:
        files = AdapterFiles(source)
        config = read_fields(_Config, files.json(ADAPTER_CONFIG), f"{files.label}: {ADAPTER_CONFIG}")
        weights = {
            model.spellings.standard(module): _read_pair(files, model, config, module, sides)
            for module, sides in _pairs(files, model, config).items()
        }
    except (OSError, re.error) as error:
        raise SettingError(f"adapter {source!r} can't be read: {error}") from None
    return Adapter(next(_ids), source, max(len(pair.shrink) for pair in weights.values()), weights)


def _pairs(files: AdapterFiles, model: LoadedModel, config: _Config) -> dict[str, dict[str, str]]:
    """By module, the names of its A and its B."""
    pairs: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(files.tensors()):
        parts = _TENSOR_NAME.fullmatch(name)
        if parts and model.spellings.is_unread(parts["module"]):
            continue
        if not parts and _is_the_models_own(files, model, name):
            continue
        if not parts or model.spellings.standard(parts["module"]) not in model.adaptable:
            raise unsupported(
                f"{files.label} has {name}, but only the attention and MLP projections of this model's "
                f"{model.shape.num_layers} layers can be adapted"
            )
        if config.targets(parts["module"]):
            pairs[parts["module"]][parts["side"]] = name
    if not pairs:
        raise SettingError(f"{files.label} has no LoRA weights for its target_modules")
    return pairs


def _is_the_models_own(files: AdapterFiles, model: LoadedModel, name: str) -> bool:
    """PEFT saves the embeddings and the head whenever it suspects that they were resized."""
    module = model.spellings.standard(name.removeprefix("base_model.model.")).removesuffix(".weight")
    if (module := module.removesuffix(".base_layer")) not in (EMBEDDING, HEAD):
        return False
    tensors, saved = model.tensors(), files.tensor(name)
    if not (
        stored := [f"{each}.weight" for each in (module, EMBEDDING, HEAD) if f"{each}.weight" in tensors]
    ):
        return False
    own = tensors.read(stored[0])  # either of a tied pair stands for both
    coarser = min(own.dtype, saved.dtype, key=lambda each: each.itemsize)
    return own.shape == saved.shape and own.to(saved.dtype).to(coarser).equal(saved.to(coarser))


def _read_pair(
    files: AdapterFiles, model: LoadedModel, config: _Config, module: str, sides: dict[str, str]
) -> LowRank:
    outputs, inputs = model.adaptable[model.spellings.standard(module)]
    rank, scale = config.rank_and_scale(module)

    def read(side: str, shape: list[int], factor: float) -> Tensor:
        if side not in sides:
            raise SettingError(f"{files.label} has no lora_{side} for {module}")
        stored = files.tensors()[name := sides[side]]
        if stored.shape != shape or stored.dtype not in FLOATS:
            raise SettingError(
                f"{files.label}: {name} is {stored.dtype} {stored.shape}, but this model and rank {rank} "
                f"need floats of {shape}. Was it trained on another model?"
            )
        matrix = (files.tensor(name).float() * factor).to(model.dtype)
        if not matrix.isfinite().all():
            raise SettingError(f"{files.label}: {name} has values that are NaN or infinite")
        return matrix

    return LowRank(read("A", [rank, inputs], 1), read("B", [outputs, rank], scale))
