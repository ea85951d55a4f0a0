"""Rules that hold both here and on the API server. Each is stated in Python and in CEL, with one message."""

import re
from collections import Counter
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
SUBDOMAIN = rf"{LABEL}(\.{LABEL})*"
LABEL_VALUE = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_KEY = f"({SUBDOMAIN}/)?{LABEL_VALUE}"


def cel(*rules: tuple[str, str]) -> dict[str, Any]:
    """Rules, each with its message, as a field's or a section's `json_schema_extra`."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def one_of(*fields: str) -> tuple[str, str]:
    has = ", ".join(f"has(self.{each})" for each in fields)
    return f"[{has}].exists_one(x, x)", f"must have one of {', '.join(fields)}"


def check_one_of(section: BaseModel, *fields: str) -> None:
    if len(section.model_dump(exclude_none=True).keys() & fields) != 1:
        raise ValueError(one_of(*fields)[1])


def matching(pattern: str, message: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)
        return text

    return AfterValidator(check)


def described(pattern: str, message: str, *, longest: int) -> Any:
    """For a field on its own. Inside lists, CEL's cost limit leaves only `shaped`."""
    return Field(max_length=longest, json_schema_extra=cel((f"self.matches(r'^({pattern})$')", message)))


def shaped(pattern: str, *, longest: int) -> Any:
    return Field(max_length=longest, json_schema_extra={"pattern": f"^({pattern})$"})


def named_items(*, most: int) -> tuple[Any, AfterValidator]:
    """For a list whose items have different names."""

    def check(items: list[Any]) -> list[Any]:
        for name, uses in Counter(item.name for item in items).items():
            if uses > 1:
                raise ValueError(f"must have different names, but {name} is there {uses} times")
        return items

    as_map: dict[str, Any] = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    return Field(max_length=most, json_schema_extra=as_map), AfterValidator(check)


ObjectName = Annotated[
    str,
    shaped(SUBDOMAIN, longest=253),
    matching(SUBDOMAIN, "must be an object's name in this namespace: lower-case letters, digits, - and ."),
]
LabelValue = Annotated[
    str,
    shaped(f"({LABEL_VALUE})?", longest=63),
    matching(f"({LABEL_VALUE})?", "must be a label's value: at most 63 letters, digits, -, _ and ."),
]
LabelKey = Annotated[
    str,
    shaped(LABEL_KEY, longest=317),
    matching(LABEL_KEY, "must be a label's key, such as example.com/team"),
]
