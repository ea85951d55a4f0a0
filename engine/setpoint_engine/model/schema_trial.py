"""Compiles the JSON schema on stdin, as a process of its own, and prints what is wrong with it.

A few kilobytes of schema can cost llguidance gigabytes, or overflow its stack. Here that kills only us.
"""

import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS, MEMORY_BYTES = 3, 192 << 20
# Smaller than the engine's stacks, so that what passes here can't overflow there.
_STACK_BYTES = 1 << 20


def compile_schema(schema: str, vocabulary: LLTokenizer) -> LLMatcher:
    """Raises ValueError with llguidance's reason."""
    # Free whitespace would let a weak model pad its answer until it runs out of tokens.
    grammar = LLMatcher.grammar_from_json_schema(
        schema, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    )
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    matcher.compute_bitmask()  # where a schema past llguidance's own work limits shows itself
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _report() -> None:
    try:
        compile_schema(sys.stdin.read(), LLTokenizer("byte"))
    except ValueError as error:
        print(error)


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
