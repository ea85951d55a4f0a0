"""From a request's structure and tools to its grammars, without holding up a request that has none."""

import asyncio
import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from pydantic_core import to_json

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.rationing import Presence
from setpoint_engine.model.grammar.matching import (
    Attempt,
    CompiledGrammar,
    Grammar,
    GrammarCompiler,
    GrammarError,
)
from setpoint_engine.model.grammar.trial import Kind
from setpoint_engine.model.memory.host import return_freed_memory
from setpoint_engine.server.bodies.chat import ChatBody
from setpoint_engine.server.bodies.generation import GenerationBody
from setpoint_engine.server.bodies.limits import MAX_SCHEMA_BYTES
from setpoint_engine.server.bodies.structure import ANY_OBJECT
from setpoint_engine.server.chat.dialect import Dialect
from setpoint_engine.server.chat.steering import Grammars
from setpoint_engine.server.metrics import Metrics
from setpoint_engine.server.sharing.visits import Visit
from setpoint_engine.server.sharing.workers import Workers, in_thread

_KEPT, _KEPT_BYTES = 64, 16 << 20
_SHARED_BYTES, _COPY_SHARE = 16 << 20, 1 / 32  # a choice's copy of a grammar shares all but that much of it
_OUTRANKED_NICENESS = 10
_FREE_SCHEMA = to_json(ANY_OBJECT).decode()


@dataclass(frozen=True)
class _Key:
    tenant: str  # or the time of an answer would show what schemas another has sent
    kind: Kind
    text: str
    param: str = field(compare=False)
    strict: bool = False
    parallel: bool = False


class GrammarCache:
    """Compiles one at a time, and keeps the most recent: a judge or an agent sends the same every time."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        dialect: Dialect,
        workers: Workers,
        presence: Presence,
        metrics: Metrics,
    ) -> None:
        self._metrics = metrics
        self._compiler = compiler
        self._dialect = dialect
        self._workers = workers
        self._turns = Workers(1, presence)  # apart, since a compile is long and can't be set aside
        self._grammars: dict[_Key, CompiledGrammar] = {}
        self._wanted: WeakValueDictionary[_Key, asyncio.Lock] = WeakValueDictionary()
        self._users: Counter[tuple[str, Grammar]] = Counter()  # visits, by tenant and shared grammar

    async def grammars_for(self, body: GenerationBody, visit: Visit) -> Grammars:
        if isinstance(body, ChatBody) and body.tools:
            self._dialect.call_format()
        elif not body.structures():
            return Grammars()
        keys = await self._workers.call(visit.caller, partial(_keys_of, body, visit.caller.tenant))
        answer, calls = [await self._grammar_for(key, visit) if key else None for key in keys]
        return Grammars(answer, calls)

    def bytes_to_claim(self, grammars: Grammars, visit: Visit, choices: int) -> int:
        """If each request claimed a whole grammar, only a few with the same tools could run at once."""
        used = [each for each in (grammars.answer, grammars.calls) if each]
        unshared = [each for each in used if not self._share(each, visit)]
        return sum(each.size for each in unshared) + int(
            sum(each.size for each in used) * _COPY_SHARE * choices
        )

    def _share(self, grammar: Grammar, visit: Visit) -> bool:
        """Those in use have room of their own, of which a tenant gets half."""
        key = (tenant := visit.caller.tenant, grammar)
        if key not in self._users:
            total = grammar.size + sum(each.size for _, each in self._users)
            own = grammar.size + sum(each.size for whose, each in self._users if whose == tenant)
            if total > _SHARED_BYTES or (tenant and own > _SHARED_BYTES / 2):
                return False
        self._users[key] += 1
        visit.on_close.callback(self._leave, key)
        return True

    def _leave(self, key: tuple[str, Grammar]) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]

    async def _grammar_for(self, key: _Key, visit: Visit) -> CompiledGrammar:
        if key not in self._grammars:
            # Those who want the same one wait here, and not for a turn, which comes only after a rest.
            async with self._wanted.setdefault(key, asyncio.Lock()):
                if key not in self._grammars:
                    attempt = Attempt()
                    async with self._turns.turn(visit.caller, lambda: attempt.processor_seconds):
                        self._keep(key, await self._compile(key, visit, attempt))
        grammar = self._grammars[key] = self._grammars.pop(key)
        return grammar

    async def _compile(self, key: _Key, visit: Visit, attempt: Attempt) -> CompiledGrammar:
        visit.schema_bytes += 0 if key.text == _FREE_SCHEMA else len(key.text)
        self._metrics.observe_compile()
        is_outranked = self._turns.is_outranked(visit.caller)

        def compile_it() -> CompiledGrammar:
            if is_outranked and sys.platform == "linux":  # where it bears on one thread, and what that starts
                os.nice(_OUTRANKED_NICENESS)
            try:
                grammar = self._run_compiler(key, attempt)
                if grammar.size > _KEPT_BYTES / 4:
                    return_freed_memory()
                return grammar
            finally:
                attempt.processor_seconds += time.thread_time()

        thread = ThreadPoolExecutor(1, "schema")  # a new one, since niceness can't be taken back
        try:
            return await in_thread(thread, compile_it, attempt.abandoned.set)
        except GrammarError as error:
            raise RequestError(f"{key.param} can't be used: {error}", key.param) from None
        finally:
            thread.shutdown(wait=False)

    def _run_compiler(self, key: _Key, attempt: Attempt) -> CompiledGrammar:
        if key.kind != "tools":
            return self._compiler.compile(key.text, kind=key.kind, strict=key.strict, attempt=attempt)
        dialect = self._dialect
        lay_out = partial(dialect.call_format().grammar, term=dialect.lark_term, parallel=key.parallel)
        return self._compiler.compile_calls(key.text, lay_out, attempt)

    def _keep(self, key: _Key, grammar: CompiledGrammar) -> None:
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


def _keys_of(body: GenerationBody, tenant: str) -> tuple[_Key | None, _Key | None]:
    answer = _answer_key(body, tenant)
    calls = _calls_key(body, tenant) if isinstance(body, ChatBody) else None
    if (key := answer or calls) and (body.ignore_eos or body.min_tokens):
        problem = f"with {key.param}, a grammar decides where the answer ends: drop ignore_eos and min_tokens"
        raise RequestError(problem, key.param)
    return answer, calls


def _answer_key(body: GenerationBody, tenant: str) -> _Key | None:
    if not (structures := body.structures()):
        return None
    (param, kind, definition, strict), *others = structures
    if others:
        asked = " and ".join(f"{each.param} ({each.kind})" for each in structures)
        raise RequestError(f"an answer can follow only one structure, not {asked}", param)
    if kind == "choice" and not definition:
        raise RequestError(f"{param} must have at least one choice", param)
    text = definition if isinstance(definition, str) else to_json(definition).decode()
    if len(text.encode()) > MAX_SCHEMA_BYTES:
        what = "schema" if kind == "json" else kind
        raise RequestError(f"{param}'s {what} must be at most {MAX_SCHEMA_BYTES >> 10} KiB", param)
    return _Key(tenant, kind, text, param, strict)


def _calls_key(body: ChatBody, tenant: str) -> _Key | None:
    if not (functions := body.callable_functions()):
        return None
    schemas = to_json({each.name: (each.parameters, bool(each.strict)) for each in functions}).decode()
    parallel = body.parallel_tool_calls and not body.tool_choice.is_one_call
    return _Key(tenant, "tools", schemas, "tools", parallel=parallel)
