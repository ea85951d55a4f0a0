"""From a request's `response_format` to its grammar, without ever holding up a request that has none."""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

from pydantic_core import to_json

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model.grammar import Grammar, GrammarCompiler
from setpoint_engine.model.host import return_freed_memory
from setpoint_engine.server.presence import Presence
from setpoint_engine.server.protocol import MAX_SCHEMA_BYTES, GenerationBody
from setpoint_engine.server.visits import Visit
from setpoint_engine.server.workers import Workers, in_thread

_KEPT, _KEPT_BYTES = 64, 16 << 20
_OUTRANKED_NICENESS = 10
_PARAM, _ANY_OBJECT = "response_format", '{"type":"object"}'


class _Key(NamedTuple):
    tenant: str  # or the time of an answer would show what schemas another has sent
    schema: str
    strict: bool


class Schemas:
    """Compiles one at a time, and keeps the most recent: a judging job sends the same one every time."""

    def __init__(self, compiler: GrammarCompiler, workers: Workers, presence: Presence) -> None:
        self._compiler = compiler
        self._workers = workers
        self._turns = Workers(1, presence)  # apart, since a compile is long and can't be set aside
        self._grammars: dict[_Key, Grammar] = {}

    async def grammar_for(self, body: GenerationBody, visit: Visit) -> Grammar | None:
        if body.response_format is None or body.response_format.type == "text":
            return None
        key = await self._workers.call(visit.caller, lambda: _key_of(body, visit.caller.tenant))
        if key not in self._grammars:
            async with self._turns.turn(visit.caller):
                if key not in self._grammars:  # still, after the wait
                    self._keep(key, await self._compile(key, visit))
        grammar = self._grammars[key] = self._grammars.pop(key)
        return grammar

    async def _compile(self, key: _Key, visit: Visit) -> Grammar:
        visit.schema_bytes = 0 if key.schema == _ANY_OBJECT else len(key.schema)
        abandoned, is_outranked = Event(), self._turns.is_outranked(visit.caller)

        def compile_it() -> Grammar:
            if is_outranked and sys.platform == "linux":  # where it bears on one thread, and what that starts
                os.nice(_OUTRANKED_NICENESS)
            grammar = self._compiler.compile(key.schema, strict=key.strict, abandoned=abandoned)
            if grammar.size > _KEPT_BYTES / 4:
                return_freed_memory()
            return grammar

        thread = ThreadPoolExecutor(1, "schema")  # a new one, since niceness can't be taken back
        try:
            return await in_thread(thread, compile_it, abandoned.set)
        finally:
            thread.shutdown(wait=False)

    def _keep(self, key: _Key, grammar: Grammar) -> None:
        """Room is made from the tenant that has the most."""
        while self._grammars:
            shares: Counter[str] = Counter()
            for each, kept in self._grammars.items():
                shares[each.tenant] += max(kept.size, _KEPT_BYTES // _KEPT)
            if shares.total() + grammar.size < _KEPT_BYTES:
                break
            ((largest, _),) = shares.most_common(1)
            del self._grammars[next(each for each in self._grammars if each.tenant == largest)]
        self._grammars[key] = grammar


def _key_of(body: GenerationBody, tenant: str) -> _Key:
    wanted = body.response_format
    assert wanted
    if body.ignore_eos or body.min_tokens:
        raise RequestError(f"{_PARAM} decides where the answer ends: drop ignore_eos and min_tokens", _PARAM)
    if wanted.type == "json_object":
        return _Key(tenant, _ANY_OBJECT, False)
    if wanted.json_schema is None:
        raise RequestError(f"{_PARAM}.json_schema is required with that type", _PARAM)
    if len(schema := to_json(wanted.json_schema.definition)) > MAX_SCHEMA_BYTES:
        raise RequestError(f"{_PARAM}'s schema must be at most {MAX_SCHEMA_BYTES >> 10} KiB", _PARAM)
    return _Key(tenant, schema.decode(), wanted.json_schema.strict)
