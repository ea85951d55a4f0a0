"""`python -m setpoint_vllm.check MODEL -- FLAGS`: whether this vLLM could serve a model, with no GPU.

It refuses only what is sure to fail, and runs none of the model's own code.
"""

import argparse
import json
import os
import re
import signal
import socket
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from setpoint_engine.passed_check import answer_probes
from setpoint_engine.supervision import stop_with_supervisor

_CONFIGS = ("config.json", "params.json")  # the second is Mistral's own format
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# With one of these, vLLM reads other files, or reads them otherwise.
_OTHER_CONFIG = ("--hf-overrides", "--hf-config-path", "--config-format", "--model-impl")
_OTHER_WEIGHTS = ("--load-format", "--model-weights")


class CheckError(Exception):
    pass


def check(model: str, revision: str | None, flags: Sequence[str]) -> str | None:
    """Gives the commit, for a model on the hub."""
    given = {flag.partition("=")[0].replace("_", "-") for flag in flags}
    is_local = Path(model).exists()
    if not is_local and model.startswith(("/", ".", "~")):
        raise CheckError(f"model {model!r} is not a folder")
    is_gguf = Path(model).is_file() or (not is_local and (":" in model or model.endswith(".gguf")))
    if is_gguf or "--hf-config-path" in given or (not is_local and os.environ.get("VLLM_USE_MODELSCOPE")):
        return None
    config = (
        _in_folder(Path(model), needs_weights=given.isdisjoint(_OTHER_WEIGHTS))
        if is_local
        else _from_hub(model, revision)
    )
    try:
        fields = json.loads(config.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckError(f"model {model!r}: {config.name} can't be read: {error}") from None
    if not isinstance(fields, dict):
        raise CheckError(f"model {model!r}: {config.name} must hold a JSON object")
    if given.isdisjoint(_OTHER_CONFIG) and not fields.get("auto_map") and find_spec("vllm"):
        _check_architecture(model, list(map(str, fields.get("architectures") or ())))
    return None if is_local else config.parent.name  # a snapshot's folder is named for its commit


def _in_folder(folder: Path, *, needs_weights: bool) -> Path:
    if not (config := next((folder / name for name in _CONFIGS if (folder / name).is_file()), None)):
        raise CheckError(f"model {str(folder)!r} has no {_CONFIGS[0]}")
    weights = [path for path in folder.iterdir() if path.suffix in _WEIGHTS]
    if needs_weights and not (weights and all(os.access(path, os.R_OK) for path in weights)):
        raise CheckError(f"model {str(folder)!r} has no weights that can be read")
    return config


def _from_hub(model: str, revision: str | None) -> Path:
    hub, causes = import_module("huggingface_hub"), []
    for name in _CONFIGS:
        try:
            return Path(hub.hf_hub_download(model, name, revision=revision))
        except Exception as error:  # the hub's client lets its transport's errors through
            causes.append(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    raise CheckError(
        f"model {model!r} can't be read from the hub; it may not exist, or need HF_TOKEN ({causes[0]})"
    )


def _check_architecture(model: str, architectures: list[str]) -> None:
    import_module("vllm.plugins").load_general_plugins()  # they may register more
    registered = import_module("vllm.model_executor.models.registry").ModelRegistry.get_supported_archs()
    stems = set(map(_stem, registered))  # vLLM turns a generating model into one that embeds or classifies
    if architectures and not any(
        _stem(name) in stems or _runs_on_transformers(name) for name in architectures
    ):
        raise CheckError(f"model {model!r} is a {architectures[0]}, which this vLLM doesn't serve")


def _stem(architecture: str) -> str:
    return re.sub("(For[A-Z].*|(LMHead|Embedding|Reward)?Model)$", "", architecture)


def _runs_on_transformers(architecture: str) -> bool:
    kind: Any = getattr(import_module("transformers"), architecture, None)
    return bool(hasattr(kind, "is_backend_compatible") and kind.is_backend_compatible())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, help="once it has passed, answer probes here until stopped")
    parser.add_argument("--revision")
    parser.add_argument("model")
    end = [*sys.argv, "--"].index("--")
    given = parser.parse_args(sys.argv[1:end])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # as process 1, it would ignore the signal
    stop_with_supervisor()
    try:
        commit = check(given.model, given.revision, sys.argv[end + 1 :])
    except CheckError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{given.model} has passed{f', at commit {commit}' if commit else ''}.", flush=True)
    if given.port:
        family = socket.AF_INET6 if ":" in given.host else socket.AF_INET
        answer_probes(socket.create_server((given.host, given.port), family=family), commit)


if __name__ == "__main__":
    main()
