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

from setpoint_engine.model.grammar import matching as grammar
from setpoint_engine.model.grammar.trial import compile_grammar, schema_grammar
from testkit.engines.serving import make_engine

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
    return compile_grammar(schema_grammar(schema, strict=strict), BYTES)


def answers(schema):
    start, rng = matcher_for(schema, strict=True), random.Random(0)
    for _ in range(20):
        matcher, text = start.deep_copy(), b""
        while not matcher.is_accepting():
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = [byte for byte in range(127) if bits[byte] and byte not in b"\\eE \t\r\n"] or [ord("e")]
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


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1e-9, 0),
        ({"type": "number", "maximum": 1, "exclusiveMaximum": False}, 1, 1.01),
        ({"type": "number", "minimum": -1.797e308, "maximum": 1.797e308}, -1e300, "1"),
        ({"type": "integer", "multipleOf": 5, "minimum": 7, "maximum": 2**63}, 10, 5),
        ({"type": "array", "items": [FLAG], "additionalItems": False}, [True], [True, True]),
        ({"type": "OBJECT", "properties": {"a": {"type": "STRING"}}}, {"a": ""}, {"a": 1}),
        ({"type": "dict", "properties": {"a": {"type": "float", "required": True}}}, {"a": 1.5}, {}),
        (having(a=FLAG) | {"required": None}, {}, {"a": 1}),
        ({"definitions": {"a b": FLAG}, "$ref": "#/definitions/a%20b"}, True, 1),
        ({"$defs": {"a": FLAG | {"$anchor": "flag"}}, "items": {"$ref": "#flag"}}, [True], [1]),
        ({"type": "string", "pattern": r"^\p{Lu}\u{e9}\d$"}, "Äé1", "äé1"),
        ({"type": "string", "format": "date-time"}, "2024-02-29T10:00:00", "2023-02-29T10:00:00Z"),
        ({"type": "string", "pattern": r"^\w+$"}, "Zürich", "a-b"),
        ({"type": "string", "pattern": r"^\pL+$"}, "bcd", "p1"),
        ({"type": "string", "format": "email"}, "root@localhost", "root"),
        ({"enum": [0, -2.5, 1e-07]}, 1e-07, 2.5),
        (having(a=FLAG) | {"unevaluatedProperties": {"type": "null"}}, {"b": None}, {"b": 1}),
        (having(a={"type": "integer", "multipleOf": 10, "minimum": 1, "maximum": 5}), {}, {"a": 10}),
        ({"$defs": {"a": {"$id": "a", "$defs": {"n": FLAG}, "$ref": "#/$defs/n"}}, "$ref": "a"}, True, 1),
        ({"$id": "https://x/y", "$defs": {"a": FLAG | {"$id": "https://x/a"}}, "$ref": "a"}, True, 1),
        ({"$defs": {"a": {"$id": "a", "$ref": "#/$defs/n"}, "n": FLAG}, "$ref": "#/$defs/a"}, True, 1),
        ({"type": "string", "format": "ipv6"}, "fe80::1", "fe80:::1"),
        (
            {"patternProperties": {"^a": FLAG}, "additionalProperties": {"type": "null"}},
            {"b": None},
            {"ab": None},
        ),
    ],
)
def test_each_common_dialect_is_read_as_its_authors_mean_it(schema, good, bad):
    assert (allows(schema, good), allows(schema, bad)) == (True, False)


def test_past_64_required_keys_the_rest_follow_in_groups_and_none_can_be_left_out():
    names = [f"k{index}" for index in range(100)]
    schema = having(**dict.fromkeys([*names, "optional"], FLAG)) | {"required": names}
    order = [*reversed(names[:64]), "optional", *reversed(names[64:])]
    assert allows(schema, dict.fromkeys(order, True), strict=True)
    assert not any(allows(schema, dict.fromkeys(each, True)) for each in (order[1:], order[:-1]))


BASE = {"$defs": {"Base": having(a=FLAG)}}


@pytest.mark.parametrize(
    ("schema", "listed"),
    [
        (having(a=FLAG), {"a": True}),
        (BASE | {"$ref": "#/$defs/Base"}, {"a": True}),
        ({"anyOf": [having(a=FLAG), having(b=FLAG)]}, {"b": True}),
        (BASE | {"allOf": [{"$ref": "#/$defs/Base"}, having(b=FLAG)]}, {"a": True, "b": True}),
        (BASE | {"allOf": [{"$ref": "#/$defs/Base"}]} | having(b=FLAG), {"a": True, "b": True}),
        (having(a=FLAG) | {"anyOf": [having(b=FLAG), having(c=FLAG)]}, dict.fromkeys("abc", True)),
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
    monkeypatch.setattr(grammar.Effort, "spend", lambda *_: None)
    later_masks, matchers = follow()
    assert later_masks == masks and matchers > 10


@pytest.mark.parametrize(
    ("part", "advice"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "use a plain list"),
        ({"oneOf": [{"type": "integer"}, {"$ref": "#/$defs/Number"}]}, "use anyOf"),
        ({"type": "string", "pattern": "(?<!admin)x"}, "write it without"),
        ({"type": "string", "pattern": "[a-z&&[^aeiou]]"}, "write it without"),
        ({"type": "string", "pattern": "a{3,1}"}, "wrong way round"),
        ({"type": "number", "minimum": False}, "isn't valid"),
        ({"if": FLAG, "then": FLAG}, "simplify that part"),
    ],
)
def test_what_cannot_be_honoured_is_named_with_a_way_round(compiler, part, advice):
    schema = having(fine=FLAG, outer=having(culprit=part)) | {"$defs": {"Number": {"type": "number"}}}
    with pytest.raises(grammar.GrammarError, match=f"at properties.outer.properties.culprit, .*{advice}"):
        compiler.compile(json.dumps(schema))


def test_an_unknown_format_is_refused_by_name_only_under_strict(compiler):
    schema = json.dumps(having(when={"type": "string", "format": "phone"}))
    compiler.compile(schema)
    with pytest.raises(grammar.GrammarError, match=r"at properties\.when, its format, phone"):
        compiler.compile(schema, strict=True)


def follows(compiler, start, text):
    place = start.copy()
    for token in compiler.spell(text):
        if not np.unpackbits(place.allowed_bits(), bitorder="little")[token] or place.accept(token):
            return False
    return True


def test_wide_schemas_within_the_limit_of_size_are_served(compiler):
    choices = compiler.compile(json.dumps([f"choice {index}" for index in range(5000)]), kind="choice")
    assert [follows(compiler, choices, f"choice {each}") for each in (4999, 5000)] == [True, False]
    fields = {f"field_{index}": {"type": "string", "maxLength": index} for index in range(1500)}
    form = compiler.compile(json.dumps(having(**fields)))
    assert follows(compiler, form, '{"field_1499": "a", "field_1": "b", "other": 1}')
    assert not follows(compiler, form, '{"field_1": "ab"}')


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"oneOf": [{"const": f"name {index}", "title": "x"} for index in range(1000)]}, '"name 999"'),
        ({"oneOf": [having(k={"const": index}) | {"required": ["k"]} for index in range(300)]}, '{"k": 299}'),
        ({"enum": list(range(10_000, 13_000))}, "12999"),
        ({"enum": [index / 100 for index in range(1, 1000)]}, "9.99"),
    ],
    ids=["titled", "tagged", "integers", "fractions"],
)
def test_long_enums_and_unions_are_served(compiler, schema, good):
    assert follows(compiler, compiler.compile(json.dumps(schema)), good)


@pytest.mark.parametrize(
    ("kind", "text", "why"),
    [
        ("regex", "[ab]{99}" + "a?" * 30_000, "optional parts"),
        ("grammar", f'start: "{"x" * 99}" B\nB: {"A " * 100}\nA: /{"a?" * 300}/', "takes more than"),
    ],
    ids=["regex", "grammar"],
)
def test_what_would_take_gigabytes_to_follow_is_refused(compiler, kind, text, why):
    with pytest.raises(grammar.GrammarError, match=why):
        compiler.compile(text, kind=kind)
