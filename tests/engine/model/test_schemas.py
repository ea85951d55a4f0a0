"""Schemas as pydantic and zod write them. An answer is a random walk through what the grammar allows."""

import json
import random
import re
from decimal import Decimal
from enum import IntEnum, StrEnum
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import numpy as np
import pytest
from llguidance import LLTokenizer
from pydantic import UUID4, BaseModel, Field, StringConstraints, create_model

from setpoint_engine.model import grammar
from setpoint_engine.model.schema_narrowing import narrow
from setpoint_engine.model.schema_trial import compile_schema
from tests.support.engines import make_engine

BYTES = LLTokenizer("byte")
FLAG = {"type": "boolean"}


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Size(IntEnum):
    SMALL = 1
    LARGE = 2


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch", "bough"] = "branch"
    child: "Annotated[Leaf | Branch, Field(discriminator='kind')] | None" = None


def matcher_for(schema, strict=False):
    narrow(schema := json.loads(json.dumps(schema)), strict=strict)
    return compile_schema(json.dumps(schema), BYTES)


def answers(schema):
    start, rng = matcher_for(schema), random.Random(0)
    for _ in range(20):
        matcher, text = start.deep_copy(), b""
        while not matcher.is_accepting():
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = [byte for byte in range(127) if bits[byte] and byte not in b"\\eE"] or [ord("e")]
            allowed += [ord("e")] * int(bits[ord("e")] and not text[-1:].isdigit())
            closing = [byte for byte in allowed if byte in b'"]},']
            text += bytes([rng.choice(closing if closing and rng.random() < 0.4 else allowed)])
            assert matcher.consume_token(text[-1])
        yield text


def allows(schema, value, strict=False):
    matcher, text = matcher_for(schema, strict), list(json.dumps(value).encode())
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": FLAG}


def having(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    "kind",
    [
        dict[Colour, bool],
        dict[Size, bool],
        dict[Literal["a", "b"], bool],
        dict[UUID4, bool],
        dict[Annotated[str, StringConstraints(min_length=2, max_length=3)], bool],
        Annotated[Leaf | Branch, Field(discriminator="kind")],
        set[Colour],
        UUID4,
        Path,
    ],
    ids=str,
)
def test_pydantic_takes_every_answer_to_its_schema(kind):
    model = create_model("Answer", value=(kind, ...))
    texts = set(answers(model.model_json_schema() | {"additionalProperties": False}))
    assert len(texts) > 2
    for text in texts:
        model.model_validate_json(text)


@pytest.mark.parametrize(
    ("rest", "limits", "example"),
    [
        (r"\d*\.?\d*$", {}, "-1234.5678"),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}, "1234.56"),
        (r"(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d{0,4}\.\d{0,4}0*$)", {"max_digits": 4}, "12.3"),
        (
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            {"max_digits": 5, "decimal_places": 2},
            "123.45",
        ),
    ],
)
def test_the_pattern_that_pydantic_2_12_writes_for_a_decimal(rest, limits, example):
    pattern = r"^(?!^[-+.]*$)[+-]?0*" + rest
    model = create_model("Answer", value=(Decimal, Field(**limits)))
    assert allows({"anyOf": [{"type": "number"}, {"type": "string", "pattern": pattern}]}, example)
    for text in answers({"type": "string", "pattern": pattern}):
        assert re.fullmatch(pattern, json.loads(text))
        model(value=json.loads(text))


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
TAGGED = {"oneOf": [having(k={"const": tag, "default": tag}, x=FLAG) for tag in "ab"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record({"type": "string"}), {"any": True}, {"any": 1}),
        (record({"enum": ["a", "b"]}) | {"required": ["a", "b"]}, {"a": True, "b": True}, {"a": True}),
        (record({"type": "string", "pattern": "^a+$"}), {"aa": True}, {"ab": True}),
        (record({"type": "number"}), {"12": True}, {"x": True}),
        (TAGGED, {"k": "b", "x": True}, {"x": True}),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.org", "a..b@c.org"),
        ({"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A1"),
        (having(a={"anyOf": [{"not": {}}, FLAG]}), {"a": True}, {"a": 1}),
        (having(format=FLAG, propertyNames=FLAG), {"format": True}, {"propertyNames": 1}),
    ],
)
def test_what_zod_writes(schema, good, bad):
    assert (allows(schema, good), allows(schema, bad)) == (True, False)


BASE = {"$defs": {"Base": having(a=FLAG)}}


@pytest.mark.parametrize(
    ("schema", "listed"),
    [
        (having(a=FLAG), {"a": True}),
        (BASE | {"$ref": "#/$defs/Base"}, {"a": True}),
        ({"anyOf": [having(a=FLAG), having(b=FLAG)]}, {"b": True}),
        (BASE | {"allOf": [{"$ref": "#/$defs/Base"}, having(b=FLAG)]}, {"a": True, "b": True}),
        (BASE | {"allOf": [{"$ref": "#/$defs/Base"}]} | having(b=FLAG), {"a": True, "b": True}),
        (having(a=FLAG) | {"required": ["b"]}, {"a": True, "b": 1}),
    ],
)
def test_strict_allows_the_listed_keys_and_no_others(schema, listed):
    assert allows(schema, listed, strict=True)
    assert not allows(schema, listed | {"z": 1}, strict=True)


def test_strict_reaches_inner_objects_and_spares_open_ones():
    schema = having(items={"type": "array", "items": having(a=FLAG)}, free={"type": "object"})
    assert not allows(schema, {"items": [{"z": 1}]}, strict=True)
    assert allows(schema, {"free": {"z": 1}}, strict=True)
    assert allows(having(a=FLAG) | {"additionalProperties": True}, {"z": 1}, strict=True)


@pytest.fixture(scope="module")
def compiler(tiny_model):
    return make_engine(tiny_model).model.grammars


def test_a_matcher_that_has_grown_is_replaced_without_losing_its_place(compiler, monkeypatch):
    start = compiler.compile(json.dumps({"type": "string", "pattern": "^(.*a.{20}){5}$"}))

    def follow():
        place, rng, masks, matchers = start.copy(), random.Random(0), [], []
        for _ in range(60):
            masks.append(np.unpackbits(place.allowed_bits(), bitorder="little").nonzero()[0].tolist())
            assert place.accept(rng.choice(masks[-1])) is None
            matchers.append(place._matcher)
        return masks, len(set(map(id, matchers)))

    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: 0))
    masks, matchers = follow()
    assert matchers == 1
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=count().__next__))
    assert follow() == (masks, 30)


@pytest.mark.parametrize(
    ("part", "advice"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "use a plain list"),
        ({"oneOf": [{"type": "integer"}, {"$ref": "#/$defs/Number"}]}, "use anyOf"),
        ({"type": "string", "pattern": "^(?!admin).*$"}, "write it without"),
        ({"if": FLAG, "then": FLAG}, "simplify that part"),
    ],
)
def test_what_cannot_be_honoured_is_named_with_a_way_round(compiler, part, advice):
    schema = having(fine=FLAG, outer=having(culprit=part)) | {"$defs": {"Number": {"type": "number"}}}
    with pytest.raises(grammar.GrammarError, match=f"at properties.outer.properties.culprit, .*{advice}"):
        compiler.compile(json.dumps(schema))
