"""An LLMDeployment in the making. It is valid after each step, and what doesn't fit is listed."""

import re
from copy import deepcopy
from typing import Any

from setpoint_operator.manifest import ManifestError, parse_spec
from setpoint_operator.spec import API_VERSION, KIND

_LONGEST_NAME = 45


class Draft:
    def __init__(self, model: str, name: str | None = None) -> None:
        self.spec: dict[str, Any] = {"model": model, "runtime": "vllm", "tuning": {"mode": "Recommend"}}
        self.metadata = {"name": _as_name(name or model.rstrip("/").rpartition("/")[2])}
        self.left_out: list[str] = []
        self.to_check: list[str] = []
        parse_spec(self.spec)

    def get(self, path: str) -> Any:
        value: Any = self.spec
        for name in path.split("."):
            value = (value or {}).get(name)
        return value

    def set(self, path: str, value: object, origin: str) -> None:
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
        else:
            self.spec = changed

    def extend(self, path: str, values: list[Any], origin: str) -> None:
        self.set(path, [*(self.get(path) or ()), *values], origin)

    def leave_out(self, what: str, why: str) -> None:
        self.left_out.append(" ".join(f"{what}: {why}".split()))

    def as_resource(self) -> dict[str, Any]:
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": self.metadata, "spec": self.spec}


def _as_name(text: str) -> str:
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"llm-{name}")[:_LONGEST_NAME].rstrip("-")
