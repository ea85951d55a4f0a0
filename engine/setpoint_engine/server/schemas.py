"""From a request's `response_format` to its grammar, without ever holding up a request that has none."""

import asyncio
import json
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model.grammar import Grammar, GrammarCompiler
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.protocol import MAX_SCHEMA_BYTES, GenerationBody

_KEPT, _MOST_WAITING = 64, 256
_PARAM = "response_format"


class Schemas:
    """Compiles one at a time, and keeps the most recent: a judging job sends the same one every time."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._worker = ThreadPoolExecutor(1, "schemas")
        self._grammars: OrderedDict[str, Future[Grammar]] = OrderedDict()

    async def grammar_for(self, body: GenerationBody) -> Grammar | None:
        if (schema := _schema_of(body)) is None:
            return None
        if schema not in self._grammars:
            compiled = [each for each, grammar in self._grammars.items() if grammar.done()]
            if len(self._grammars) - len(compiled) >= _MOST_WAITING:
                raise ApiError(503, f"{_MOST_WAITING} new schemas are already waiting to be compiled")
            for oldest in compiled[:-_KEPT]:
                del self._grammars[oldest]
            self._grammars[schema] = self._worker.submit(self._compiler.compile, schema)
        self._grammars.move_to_end(schema)
        try:
            return await asyncio.shield(asyncio.wrap_future(self._grammars[schema]))
        except Exception:
            self._grammars.pop(schema, None)
            raise

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)


def _schema_of(body: GenerationBody) -> str | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    if body.ignore_eos or body.min_tokens:
        raise RequestError(f"{_PARAM} decides where the answer ends: drop ignore_eos and min_tokens", _PARAM)
    if wanted.type == "json_object":
        return '{"type": "object"}'
    if wanted.json_schema is None:
        raise RequestError(f"{_PARAM}.json_schema is required with that type", _PARAM)
    if len(schema := json.dumps(wanted.json_schema.definition, separators=(",", ":"))) > MAX_SCHEMA_BYTES:
        raise RequestError(f"{_PARAM}'s schema must be at most {MAX_SCHEMA_BYTES >> 10} KiB", _PARAM)
    return schema
