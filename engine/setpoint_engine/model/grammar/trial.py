"""Writes and compiles the grammar for what is on stdin, as a process of its own, and prints how that went.

A few kilobytes of schema can cost gigabytes, or overflow llguidance's stack. Here that kills only us.
"""

import json
import re
import resource
import sys
import threading
from contextlib import suppress
from typing import Any, Literal

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from setpoint_engine.model.grammar.json_schema.dialects import Document
from setpoint_engine.model.grammar.json_schema.lark import Lark
from setpoint_engine.model.grammar.json_schema.patterns import MOST_REPEATS
from setpoint_engine.model.grammar.json_schema.values import Values

Kind = Literal["json", "regex", "choice", "grammar", "tools"]

CPU_SECONDS, MEMORY_BYTES = 3, 64 << 20
STRICT_FLAG = "--strict"
_CLIENTS_OWN, _BYTES_WALKED = ("regex", "grammar"), 32
_QUANTIFIER = re.compile(r"\\.|\(\?|([?*])")
# Smaller than the engine's stacks, so that what passes here can't overflow there.
_STACK_BYTES, _MOST_PYTHON_FRAMES = 1 << 20, 2500
_LIMITS = LLParserLimits(verbose_errors=False)
# Those would refuse wide objects that are cheap to follow. They stay for a grammar that a client wrote.
_LIMITS_FOR_OURS = LLParserLimits(max_items_in_row=8192, initial_lexer_fuel=1 << 24, verbose_errors=False)


def compile_grammar(grammar: str, vocabulary: LLTokenizer, kind: Kind = "json") -> LLMatcher:
    """Raises ValueError with llguidance's reason."""
    limits = _LIMITS if kind in _CLIENTS_OWN else _LIMITS_FOR_OURS
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # where a grammar past llguidance's own work limits shows itself
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def schema_grammar(schema: object, *, strict: bool) -> str:
    lark, document = Lark(), Document(schema, is_lenient=False, knows_all_formats=strict)
    if not (value := Values(lark, document, closes_objects=strict).of([document.root])):
        raise ValueError("no value fits its schema")
    return f"start: SPACE? {value}{lark}"


def arguments_rules(tools: dict[str, Any]) -> tuple[dict[str, str], str]:
    """Each function's rule, and the definitions that they need. A function comes with its `strict`."""
    lark, rules = Lark(), {}
    for name, (parameters, strict) in tools.items():
        takes_none = not parameters or parameters.get("properties") in ({}, [])
        if takes_none and not parameters.keys() - {"type", "properties", "required"}:
            parameters["additionalProperties"] = bool(parameters.get("required"))
        try:
            document = Document(parameters, is_lenient=not strict, knows_all_formats=strict)
            values, an_object = (
                Values(lark, document, closes_objects=True),
                document.node({"type": "object"}, ()),
            )
            if not (rule := values.of([document.root, an_object])):
                document.root.cannot_enforce("no arguments fit its schema")
            rules[name] = rule or values.of([an_object]) or ""
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None
    return rules, str(lark)


def _report(kind: Kind) -> None:
    text, vocabulary = sys.stdin.buffer.read().decode(), LLTokenizer("byte")
    compile_grammar(
        'start: "a"', vocabulary
    )  # so that the library's own pages aren't taken for the grammar's
    try:
        written, grammar = _written(kind, text)
        before = psutil.Process().memory_info().rss
        matcher = compile_grammar(grammar, vocabulary, kind)
        if kind in _CLIENTS_OWN:
            _walk(matcher.deep_copy())
    except ValueError as error:
        print(json.dumps({"problem": str(error)}))
    else:
        size = max(psutil.Process().memory_info().rss - before, len(grammar))
        print(json.dumps({"grammar": written or grammar, "bytes": size}))


def _written(kind: Kind, text: str) -> tuple[object, str]:
    """What to report, if not the second: a grammar to try."""
    match kind:
        case "tools":
            rules, definitions = arguments_rules(json.loads(text))
            calls = " | ".join(f"{json.dumps(name)} {rule}" for name, rule in rules.items())
            return (rules, definitions), f"start: {calls}{definitions}"
        case "json":
            return None, schema_grammar(json.loads(text), strict=STRICT_FLAG in sys.argv)
        case "choice":  # as one terminal, which costs the parser nothing
            choices = (json.dumps(each, ensure_ascii=False) for each in json.loads(text))
            return None, f"start: CHOICE\nCHOICE: {' | '.join(choices)}"
    for line in text.splitlines() if kind == "grammar" else [text]:
        if sum(map(bool, _QUANTIFIER.findall(line))) > MOST_REPEATS:
            raise ValueError(f"it has over {MOST_REPEATS} optional parts in a row")
    return None, grammar_from(kind, text)


def _walk(matcher: LLMatcher) -> None:
    """A lexer's states are made as they are reached, and a single one can take gigabytes."""
    for _ in range(_BYTES_WALKED):
        matcher.consume_tokens(list(matcher.compute_ff_bytes()))
        allowed = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        if not allowed or matcher.is_stopped():
            return
        matcher.consume_token((allowed & -allowed).bit_length() - 1)


if __name__ == "__main__":
    for which, limit in (
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_DATA, MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # a limit that this OS doesn't have, or one that is already lower
            resource.setrlimit(which, (limit, limit))
    sys.setrecursionlimit(_MOST_PYTHON_FRAMES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report, args=[sys.argv[1]]).start()
