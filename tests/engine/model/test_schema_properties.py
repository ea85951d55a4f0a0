"""Seeded schemas. A valid value is allowed however it is spelled, and whatever is allowed is valid."""

import json
import random
from decimal import Decimal

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from llguidance import LLTokenizer

from setpoint_engine.model.grammar.trial import compile_grammar, schema_grammar

BYTES = LLTokenizer("byte")
WORDS = [
    "to",
    "cc",
    "",
    "Zürich",
    "a/b",
    'say "hi"',
    "back\\slash",
    "🙂",
    "line\nbreak",
    "\x7f",
    "東京",
    "a b",
]
PATTERNS = {
    r"^[A-ZÄÖÜ][a-zäöü]+$": ["Zürich", "Öl"],
    r"^https?://\S+$": ["https://a.b/c", "http://é/🙂"],
    r"\d{2}": ["12", 'a "34"/'],
    r"^(?!admin)[a-zÅ一-龥]{1,8}$": ["adm", "Åse", "東京"],
    r"^(a|b\.)*$|^/": ["", "ab.a", "/ü"],
    r"(?i)^(?=.*é)[^\n]{1,4}$": ["É", "a\té"],
}
NUMBERS = [0, 1, -1, 7, 100, 0.5, -2.25, 1e-05, 2.5e-07, 1234.5678, 1e16, -3e20, 99.99, 1.797e308]


def scalar(rng):
    """A schema, and a function that draws a value for it, as are the next three."""
    match rng.choice(["text", "pattern", "enum", "number", "integer", "boolean"]):
        case "text":
            word = rng.choice(WORDS)
            sizes = {"minLength": rng.randint(0, len(word)), "maxLength": len(word) + rng.randint(0, 2)}
            return {"type": "string"} | (sizes if rng.random() < 0.5 else {}), lambda: word
        case "pattern":
            pattern = rng.choice(list(PATTERNS))
            return {"type": "string", "pattern": pattern}, lambda: rng.choice(PATTERNS[pattern])
        case "enum":
            values = rng.sample([*WORDS, None, True, 3, 0.5, {"b": 1, "a": "é"}, [1, "/"]], 3)
            return {"enum": values}, lambda: rng.choice(values)
        case "boolean":
            return {"type": ["boolean", "null"]}, lambda: rng.choice([True, False, None])
        case kind:
            pool = [each for each in NUMBERS if kind == "number" or isinstance(each, int)]
            low, value, high = sorted(rng.sample(pool, 3))
            lower = rng.choice([{}, {"minimum": value}, {"minimum": low}, {"exclusiveMinimum": low}])
            upper = rng.choice([{}, {"maximum": value}, {"maximum": high}, {"exclusiveMaximum": high}])
            return {"type": kind} | lower | upper, lambda: value


def an_object(rng, depth, definitions):
    listed = {name: any_schema(rng, depth, definitions) for name in rng.sample(WORDS, rng.randint(0, 4))}
    required = [name for name in listed if rng.random() < 0.5]
    other, draw_other = scalar(rng)
    additional = rng.choice([False, True, other])

    def draw():
        names = [name for name in listed if name in required or rng.random() < 0.6]
        return {name: listed[name][1]() for name in names} | ({"tö": draw_other()} if additional else {})

    schema = {"type": "object", "properties": {name: each for name, (each, _) in listed.items()}}
    if rng.random() < 0.3:
        schema |= {"minProperties": len(required) + bool(additional), "maxProperties": len(listed) + 1}
    joint = {"required": required} if rng.random() < 0.7 else {"allOf": [{"required": required}]}
    return schema | joint | {"additionalProperties": additional}, draw


def an_array(rng, depth, definitions):
    if rng.random() < 0.25:
        values = rng.sample(WORDS, 4)
        schema = {
            "type": "array",
            "items": {"enum": values},
            "uniqueItems": True,
            "minItems": 1,
            "maxItems": 3,
        }
        return schema, lambda: rng.sample(values, rng.randint(1, 3))
    (item, draw), firsts = (
        any_schema(rng, depth, definitions),
        [scalar(rng) for _ in range(rng.randint(0, 2))],
    )
    schema = {"type": "array", "prefixItems": [each for each, _ in firsts], "items": item, "maxItems": 4}
    least = rng.randint(0, 3)
    return schema | {"minItems": least}, lambda: [
        *(first() for _, first in firsts),
        *(draw() for _ in range(4)),
    ][: rng.randint(least, 4)]


def any_schema(rng, depth, definitions):
    match rng.choice(["scalar", "object", "object", "array", "union", "reference"]) if depth else "scalar":
        case "object":
            return an_object(rng, depth - 1, definitions)
        case "array":
            return an_array(rng, depth - 1, definitions)
        case "union":
            options = [any_schema(rng, depth - 1, definitions) for _ in range(2)]
            return {"anyOf": [each for each, _ in options]}, lambda: rng.choice(options)[1]()
        case "reference":
            schema, draw = any_schema(rng, depth - 1, definitions)
            definitions[name := f"d{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, draw
    return scalar(rng)


def case(seed):
    rng, definitions = random.Random(seed), {}
    schema, draw = any_schema(rng, 3, definitions)
    schema |= {"$defs": definitions}
    return rng, schema, draw, compile_grammar(schema_grammar(schema, strict=False), BYTES)


def spelled(value, rng):
    def space():
        return rng.choice(["", "", " ", "\n", "\t", "\r\n", "\n" + " " * 24, " \n\n"])

    def letter(each):
        units = each.encode("utf-16-be").hex(" ", 2).split()
        escapes = ("".join(f"\\u{write(unit)}" for unit in units) for write in (str.lower, str.upper))
        own = json.dumps(each, ensure_ascii=False)[1:-1]
        return rng.choice([own, own, own.replace("/", "\\/"), *escapes])

    if isinstance(value, dict):
        members = (
            f"{spelled(k, rng)}:{spelled(v, rng)}" for k, v in rng.sample(list(value.items()), len(value))
        )
        text = "{" + (",".join(members) or space()) + "}"
    elif isinstance(value, list):
        text = "[" + (",".join(spelled(each, rng) for each in value) or space()) + "]"
    elif isinstance(value, str):
        text = '"' + "".join(map(letter, value)) + '"'
    elif isinstance(value, float):
        text = rng.choice([repr(value), f"{Decimal(repr(value)):f}", f"{Decimal(repr(value)):E}"])
    else:
        text = json.dumps(value)
    return space() + text + space()


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_a_valid_value_is_allowed_in_any_key_order_spacing_and_escaping(seeds):
    for seed in seeds:
        rng, schema, draw, start = case(seed)
        for _ in range(5):
            text, matcher = spelled(draw(), rng).rstrip().encode(), start.deep_copy()
            Draft202012Validator(schema).validate(json.loads(text))
            taken = matcher.try_consume_tokens(list(text))
            assert (text[:taken], matcher.is_accepting()) == (text, True), (seed, schema)


def test_whatever_a_grammar_allows_is_valid_and_leads_to_an_end():
    ended = 0
    for seed in range(100):
        rng, schema, _, start = case(seed)
        for _ in range(3):
            matcher, text = start.deep_copy(), b""
            while len(text) < 1000 and not (
                matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.3)
            ):
                bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                allowed = bits[:255].nonzero()[0].tolist()
                if not allowed:
                    assert matcher.is_accepting(), (seed, schema, text)
                    break
                closing = [byte for byte in allowed if byte in b'"]},:']
                text += bytes([rng.choice(closing if closing and rng.random() < 0.5 else allowed)])
                matcher.consume_token(text[-1])
            if matcher.is_accepting():
                exact = json.loads(json.dumps(schema), parse_float=Decimal)
                value = json.loads(text, parse_float=lambda each: Decimal(each[:400]))
                assert Draft202012Validator(exact).is_valid(value), (seed, schema, text)
                ended += 1
    assert ended > 200  # the rest are too long
