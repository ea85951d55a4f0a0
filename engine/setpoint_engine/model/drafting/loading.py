"""Loads a draft model, or says why it doesn't suit the model that it is to serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.speculation import Speculation
from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.interface import CapturingDecoder
from setpoint_engine.model.families import find_family
from setpoint_engine.model.loading.checkpoint import Checkpoint
from setpoint_engine.model.loading.model import LoadedModel, check_model, load_model


def open_draft(speculation: Speculation | None, served: Checkpoint) -> Checkpoint | None:
    """Downloads no weights."""
    if not (speculation and speculation.model):
        return None
    with _naming_it(speculation.model):
        draft = Checkpoint(speculation.model, speculation.revision)
        find_family(draft.json("config.json"))
        ours, theirs = _vocabulary(draft), _vocabulary(served)
    if differing := [token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token)]:
        raise SettingError(
            f"draft model {draft.model!r} has another vocabulary than {served.model!r}: {len(differing)} "
            "tokens differ. Use a smaller model with the same tokenizer, or method ngram"
        )
    return draft


def check_draft(speculation: Speculation | None, served: Checkpoint) -> None:
    if draft := open_draft(speculation, served):
        with _naming_it(draft.model):
            check_model(draft, max_model_len=None, ranks=1)


def load_draft(draft: Checkpoint, served: LoadedModel, threads: int) -> LoadedModel:
    """In 8 bits where the kernels can: a draft's time is that of reading its weights."""
    if isinstance(served.decoder, CapturingDecoder):
        raise SettingError(
            f"draft model {draft.model!r} can't run beside the triton kernels: use method ngram, "
            "or set `runtime: vllm` in a manifest"
        )
    is_native = isinstance(served.decoder, CpuDecoder)
    with _naming_it(draft.model):
        return load_model(
            draft,
            dtype="auto",
            kernels="cpu" if is_native else "reference",
            max_model_len=_longest(draft, served.max_model_len),
            threads=threads,
            device="cpu",
            quantization="int8" if is_native else None,
        )


def _longest(draft: Checkpoint, wanted: int) -> int:
    """A request that is longer goes on without drafts."""
    config = draft.json("config.json")
    own = config.get("text_config", config).get("max_position_embeddings")
    return min(wanted, own) if isinstance(own, int) else wanted


def _vocabulary(checkpoint: Checkpoint) -> dict[str, int]:
    """Without added tokens, which differ within a family, and at worst are drafted wrongly."""
    vocabulary: Any = checkpoint.json("tokenizer.json").get("model", {}).get("vocab", {})
    if isinstance(vocabulary, dict):
        return vocabulary
    return {piece: token for token, (piece, _) in enumerate(vocabulary)}  # Unigram's, with scores


@contextmanager
def _naming_it(model: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(f"draft model {model!r}: {error}") from None
