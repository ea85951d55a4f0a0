"""Has Transformers read a config and a tokenizer, and gives them back as plain data.

It is also a script, so it imports nothing of ours.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

_waiting: list[subprocess.Popen[str]] = []


def warm_up() -> None:
    """Starts the child for the next read, so that it imports Transformers while we import torch."""
    _waiting.append(_start_child())


def read_in_a_child(folder: str, model: str) -> dict[str, Any]:
    result, child = Path(folder, "description"), _waiting.pop() if _waiting else _start_child()
    _, errors = child.communicate(json.dumps([folder, model, str(result)]))
    if child.returncode:
        cause = errors.strip().rpartition("\n")[2]
        return {"problem": f"Transformers exited with code {child.returncode} while reading it: {cause}"}
    fields: dict[str, Any] = json.loads(result.read_text())
    return fields


def _start_child() -> subprocess.Popen[str]:
    pipes: dict[str, Any] = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.PIPE,
    }
    return subprocess.Popen([sys.executable, "-P", __file__], errors="replace", **pipes)


def read(folder: str, model: str) -> dict[str, Any]:
    """Returns the fields of a `Description`, or else a `problem`."""
    from transformers import AutoConfig, AutoTokenizer

    safely: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    part = "config.json"
    try:
        config = AutoConfig.from_pretrained(folder, **safely)
        config.standardize_rope_params()  # building a model does this again, and it can change the result
        config.name_or_path = model  # some hub ids are known to name the wrong tokenizer class
        part = "its tokenizer (tokenizer.json, tokenizer_config.json and special_tokens_map.json)"
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **safely)
        if getattr(tokenizer, "sanitize_control_tokens", False):
            return {"problem": "tokenizer_config.json: sanitize_control_tokens is not supported"}
        if not hasattr(tokenizer, "backend_tokenizer"):
            return {"problem": f"tokenizer_class {type(tokenizer).__name__} is not supported"}
        templates = tokenizer.chat_template
        return {
            "config": json.loads(config.to_json_string(use_diff=False)),
            "tokenizer": tokenizer.backend_tokenizer.to_str(),
            "splits_special_tokens": bool(tokenizer.split_special_tokens),
            "special_tokens": tokenizer.special_tokens_map,
            "eos_token_id": tokenizer.eos_token_id,
            "chat_template": templates.get("default") if isinstance(templates, dict) else templates,
            "tool_chat_template": templates.get("tool_use") if isinstance(templates, dict) else None,
        }
    except Exception as error:  # a wrong field can raise anything
        cause = " ".join(str(error).replace(folder, model).split())[:400]
        return {"problem": f"Transformers can't read {part}: {type(error).__name__}: {cause}"}


if __name__ == "__main__":
    # Transformers would import torch if it could, which doubles the time that this takes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    if request := sys.stdin.read():  # there is none if the parent has given up
        folder, model, result = json.loads(request)
        Path(result).write_text(json.dumps(read(folder, model)))
