"""Narrows and compiles the JSON schema on stdin, as a process of its own, and prints how that went.

A few kilobytes of schema can cost llguidance gigabytes, or overflow its stack. Here that kills only us.
"""

import json
import re
import resource
import sys
import threading
from contextlib import suppress

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from setpoint_engine.model.schema_narrowing import Schema, narrow, walk

CPU_SECONDS, MEMORY_BYTES = 3, 64 << 20
STRICT_FLAG = "--strict"
# Smaller than the engine's stacks, so that what passes here can't overflow there.
_STACK_BYTES = 1 << 20
# By a word of llguidance's reason: what a client can do about it.
_WAYS_ROUND = {
    "oneOf": "its oneOf has members that may overlap; use anyOf, or give each member a tag with const",
    "uniqueItems": "uniqueItems can't be enforced; use a plain list, and drop repeats afterwards",
    "propertyNames": "its keys can't be enforced; describe them by an enum, a pattern or a length alone",
    "look-?around": "its pattern looks ahead or behind; write it without, or check it afterwards",
}


def compile_schema(schema: str, vocabulary: LLTokenizer) -> LLMatcher:
    """Raises ValueError with llguidance's reason."""
    # Free whitespace would let a weak model pad its answer until it runs out of tokens.
    grammar = LLMatcher.grammar_from_json_schema(
        schema, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    )
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # where a schema past llguidance's own work limits shows itself
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _report() -> None:
    """Each line is a better answer than the last, in case a limit ends us before the best."""
    schema, vocabulary = json.load(sys.stdin.buffer), LLTokenizer("byte")
    # What is malformed is left as it is, for llguidance to name.
    with suppress(TypeError, AttributeError, re.error, RecursionError):
        narrow(schema, strict=STRICT_FLAG in sys.argv)
    compile_schema("{}", vocabulary)  # so that the library's own pages aren't taken for the grammar's
    text, before = json.dumps(schema), psutil.Process().memory_info().rss
    try:
        _held = compile_schema(text, vocabulary)
    except ValueError as error:
        _say(problem=_explained(str(error)))
        if place := _place_of(str(error), schema, vocabulary):
            _say(problem=f"at {place}, {_explained(str(error))}")
    else:
        _say(schema=text, bytes=max(0, psutil.Process().memory_info().rss - before))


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
    threading.Thread(target=_report).start()
