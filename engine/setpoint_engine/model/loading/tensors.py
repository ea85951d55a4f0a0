"""Holds a checkpoint's tensors against what its family asks for: each is used, or the checkpoint is refused.

Asking looks only at the files' headers. A matrix is read when the kernels come to it.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.loading.checkpoint import Checkpoint
from setpoint_engine.model.refusal import unsupported

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float32}
# Older releases of Transformers saved these, and every release computes them afresh.
_RECOMPUTED = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"


@dataclass(frozen=True)
class Spellings:
    """How the names in a family's files differ from those that it asks for."""

    renames: tuple[tuple[str, str], ...] = ()  # patterns, and what replaces each
    unread: tuple[str, ...] = ()  # patterns of tensors that serving text has no use for

    def is_unread(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in (_RECOMPUTED, *self.unread))

    def standard(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name


class Tensors:
    def __init__(self, checkpoint: Checkpoint, spellings: Spellings) -> None:
        self._checkpoint, self._stored = checkpoint, checkpoint.tensors()
        self._unused = {name for name in self._stored if not spellings.is_unread(name)}
        self._saved_as = {spellings.standard(name): name for name in sorted(self._unused)}

    def __contains__(self, name: str) -> bool:
        return name in self._saved_as

    def dtype(self, name: str) -> str:
        return self._stored[self._find(name)].dtype

    def shape(self, name: str) -> list[int]:
        return self._stored[self._find(name)].shape

    def claim(self, name: str, shape: Sequence[int], dtypes: Collection[str] = FLOATS) -> None:
        if (found := self.shape(name)) != list(shape):
            raise self.error(name, f"is {found}, but config.json implies {list(shape)}")
        if (dtype := self.dtype(name)) not in dtypes:
            reason = f"is {dtype}, but config.json implies {' or '.join(dtypes)}"
            raise unsupported(str(self.error(name, reason)))
        self.skip(name)

    def skip(self, name: str) -> None:
        """It may be there, and goes unread."""
        self._unused.discard(self._saved_as.get(name, name))

    def read(self, name: str) -> Tensor:
        """The file is mapped, so only the part that is then copied is read."""
        return self._checkpoint.tensor(self._find(name))

    def error(self, name: str, problem: str) -> SettingError:
        return SettingError(f"{self._checkpoint.label}: {self._saved_as.get(name, name)} {problem}")

    def check_all_used(self, layers: int) -> None:
        if unused := self._unused:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise SettingError(
                f"{self._checkpoint.label} has tensors that config.json has no use for: "
                f"{min(unused)}{others}. Check its model_type, num_hidden_layers ({layers}) and biases, "
                "or remove them"
            )

    def _find(self, name: str) -> str:
        if name not in self._saved_as:
            raise SettingError(f"{self._checkpoint.label} has no tensor {name}")
        return self._saved_as[name]
