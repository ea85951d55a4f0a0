"""An LLMDeployment in the making. It is valid after each step, and what doesn't fit is listed."""

import re
from copy import deepcopy
from hashlib import sha256
from typing import Any

from setpoint_operator.manifest import ManifestError, parse_spec
from setpoint_operator.spec.names import API_VERSION, KIND

Object = dict[str, Any]

_LONGEST_NAME = 45


class Draft:
    def __init__(self, model: str, name: str | None = None) -> None:
        self.spec: dict[str, Any] = {"model": model, "runtime": "vllm", "tuning": {"mode": "Recommend"}}
        self.metadata = {"name": as_name(name or model.rstrip("/").rpartition("/")[2])}
        self.left_out: list[str] = []
        self.to_check: list[str] = []
        self.wont_start: list[str] = []
        parse_spec(self.spec)

    @property
    def is_on_hub(self) -> bool:
        return parse_spec(self.spec).is_on_hub

    def get(self, path: str) -> Any:
        value: Any = self.spec
        for name in path.split("."):
            value = (value or {}).get(name)
        return value

    def set(self, path: str, value: object, origin: str) -> bool:
        """`origin` is what the user had written, for when the value can't be taken."""
        section = changed = deepcopy(self.spec)
        *parents, name = path.split(".")
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
        try:
            parse_spec(changed)
        except ManifestError as error:
            self.leave_out(origin, str(error))
            return False
        self.spec = changed
        return True

    def extend(self, path: str, values: list[Any], origin: str) -> bool:
        return self.set(path, [*(self.get(path) or ()), *values], origin)

    def leave_out(self, what: str, why: str) -> None:
        self.left_out.append(" ".join(f"{what}: {why}".split()))

    def as_resource(self) -> dict[str, Any]:
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": self.metadata, "spec": self.spec}


def as_name(text: str) -> str:
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    name = (name if name[:1].isalpha() else f"llm-{name}").rstrip("-")
    return name if len(name) <= _LONGEST_NAME else told_apart(name, text)


def told_apart(name: str, origin: str) -> str:
    return f"{name[: _LONGEST_NAME - 7].rstrip('-')}-{sha256(origin.encode()).hexdigest()[:6]}"
