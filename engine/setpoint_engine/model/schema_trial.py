"""Narrows and compiles the schema or grammar on stdin, as a process of its own, and prints how that went.

A few kilobytes of schema can cost llguidance gigabytes, or overflow its stack. Here that kills only us.
"""

import json
import re
import resource
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from setpoint_engine.model.schema_narrowing import Schema, narrow, walk

Kind = Literal["json", "regex", "choice", "grammar", "tools"]

CPU_SECONDS, MEMORY_BYTES = 3, 64 << 20
STRICT_FLAG = "--strict"
# Smaller than the engine's stacks, so that what passes here can't overflow there.
_STACK_BYTES = 1 << 20
# Free whitespace would let a weak model pad its answer until it runs out of tokens.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# By a word of llguidance's reason: what a client can do about it.
_WAYS_ROUND = {
    "oneOf": "its oneOf has members that may overlap; use anyOf, or give each member a tag with const",
    "uniqueItems": "uniqueItems can't be enforced; use a plain list, and drop repeats afterwards",
    "propertyNames": "its keys can't be enforced; describe them by an enum, a pattern or a length alone",
    "look-?around": "its pattern looks ahead or behind; write it without, or check it afterwards",
}


def compile_grammar(grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
    """Raises ValueError with llguidance's reason."""
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # where a schema past llguidance's own work limits shows itself
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def compile_schema(schema: str, vocabulary: LLTokenizer) -> LLMatcher:
    return compile_grammar(LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT), vocabulary)


def _report(kind: str) -> None:
    """Each line is a better answer than the last, in case a limit ends us before the best."""
    text, vocabulary = sys.stdin.buffer.read().decode(), LLTokenizer("byte")
    compile_schema("{}", vocabulary)  # so that the library's own pages aren't taken for the grammar's
    schemas: Mapping[str, Schema] = {}  # by what an error is to call each
    rules: dict[str, str] = {}
    try:
        if kind == "tools":
            arguments = {name: _arguments(*tool) for name, tool in json.loads(text).items()}
            schemas = {f"in {name}, ": schema for name, schema in arguments.items()}
            rules = {name: f"%json {json.dumps(schema)}" for name, schema in arguments.items()}
            grammar = "start: " + " | ".join(f"{json.dumps(name)} {rule}" for name, rule in rules.items())
        elif kind == "json":
            schemas = {"": _narrowed(json.loads(text), strict=STRICT_FLAG in sys.argv)}
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schemas[""]), defaults=_LAYOUT)
        else:
            grammar = grammar_from(kind, text)  # type: ignore[arg-type]
        before = psutil.Process().memory_info().rss
        _held = compile_grammar(grammar, vocabulary)
    except ValueError as error:
        _say(problem=_explained(str(error)) if schemas else _first_line(str(error)))
        _name_the_fault(schemas, vocabulary)
    else:
        _say(grammar=rules or grammar, bytes=max(0, psutil.Process().memory_info().rss - before))


def _narrowed(schema: Schema, *, strict: bool) -> Schema:
    # What is malformed is left as it is, for llguidance to name.
    with suppress(TypeError, AttributeError, re.error, RecursionError):
        narrow(schema, strict=strict)
    return schema


def _arguments(parameters: Schema, is_lenient: bool) -> Schema:
    """A function takes no argument that it doesn't list, unless it says so."""
    if not parameters or (parameters.get("properties") == {} and not parameters.get("required")):
        parameters.setdefault("additionalProperties", False)
    options = _LAYOUT | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    schema = _narrowed(parameters | {"type": "object"}, strict=True)
    for _, node in walk(schema) if is_lenient else ():
        if re.search(r"\(\?<?[=!]", str(node.get("pattern"))):  # a look-around, which even so is an error
            del node["pattern"]
    return schema | {"x-guidance": options}


def _name_the_fault(schemas: Mapping[str, Schema], vocabulary: LLTokenizer) -> None:
    for whose, schema in schemas.items():
        try:
            compile_schema(json.dumps(schema), vocabulary)
        except ValueError as error:
            _say(problem=whose + _explained(str(error)))
            if place := _place_of(str(error), schema, vocabulary):
                _say(problem=f"{whose}at {place}, {_explained(str(error))}")
            return


def _place_of(reason: str, root: Schema, vocabulary: LLTokenizer) -> str | None:
    """The innermost part that fails for the same reason, since llguidance doesn't say."""
    for path, node in walk(root):
        # The whole goes along as definitions, which are compiled only where something refers to them.
        part = json.dumps(node).replace('"$ref": "#', '"$ref": "#/$defs/whole')
        whole = json.dumps(root).replace('"$ref": "#', '"$ref": "#/$defs/whole') if "$ref" in part else "{}"
        try:
            compile_schema(f'{{"allOf": [{part}], "$defs": {{"whole": {whole}}}}}', vocabulary)
        except ValueError as error:
            if _first_line(str(error)) == _first_line(reason):
                return ".".join(step[:64] for step in path)
    return None


def _explained(reason: str) -> str:
    for word, advice in _WAYS_ROUND.items():
        if re.search(word, reason):
            return advice
    return f"{_first_line(reason).rstrip(':')}; simplify that part, and check the answer afterwards"


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:300]


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    for kind, limit in (
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_DATA, MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # a limit that this OS doesn't have, or one that is already lower
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report, args=[sys.argv[1]]).start()
