"""The routes that clients call."""

import asyncio
import time
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response

from setpoint_engine.core.errors import RequestError
from setpoint_engine.server.answer import Answer
from setpoint_engine.server.auth import is_from_gateway
from setpoint_engine.server.caller import Caller
from setpoint_engine.server.choices import ChatWriter, CompletionWriter
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.job_building import JobBuilder
from setpoint_engine.server.parsing import parse, read_json
from setpoint_engine.server.prompts import checked_ids, encode_conversation, encode_text
from setpoint_engine.server.protocol import ChatBody, CompletionBody, DetokenizeBody, ModelBody, TokenizeBody

B = TypeVar("B", bound=ModelBody)
# A larger body is validated on a worker thread.
_INLINE_BODY_BYTES = 16 << 10


class OpenAiRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._model = engine.model
        self._created = int(time.time())
        self.router = APIRouter(dependencies=[Depends(self._check_access)])
        self.router.post("/v1/completions")(self.completions)
        self.router.post("/v1/chat/completions")(self.chat)
        self.router.get("/v1/models")(self.models)
        self.router.get("/v1/models/{name:path}")(self.model)
        self.router.post("/tokenize")(self.tokenize)
        self.router.post("/detokenize")(self.detokenize)

    async def completions(self, request: Request) -> Response:
        builder, body = self._builder(request), await self._read(request, CompletionBody)
        job = await asyncio.to_thread(builder.completion, body, await self._engine.schemas.grammar_for(body))
        return Answer(
            self._engine, job, body, CompletionWriter(body, job, self._model.tokenizer), builder.caller
        )

    async def chat(self, request: Request) -> Response:
        builder, body = self._builder(request), await self._read(request, ChatBody)
        job = await asyncio.to_thread(builder.chat, body, await self._engine.schemas.grammar_for(body))
        return Answer(self._engine, job, body, ChatWriter(body, self._model.tokenizer), builder.caller)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self._engine.settings.names]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_served(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "setpoint"}
        return card | {"root": self._engine.settings.model, "max_model_len": self._model.max_model_len}

    async def tokenize(self, request: Request) -> dict[str, Any]:
        body = await self._read(request, TokenizeBody)
        if (body.prompt is None) == (not body.messages):
            raise RequestError("give either prompt or messages", "prompt")
        if body.prompt is None:
            tokens = await asyncio.to_thread(encode_conversation, self._model, body)
        else:
            special = body.add_special_tokens is not False
            tokens = await asyncio.to_thread(
                encode_text, self._model, body.prompt, "prompt", add_special_tokens=special
            )
        return {"count": len(tokens), "max_model_len": self._model.max_model_len, "tokens": tokens}

    async def detokenize(self, request: Request) -> dict[str, Any]:
        body = await self._read(request, DetokenizeBody)
        if len(body.tokens) > self._model.max_model_len:
            raise RequestError(f"tokens must have at most {self._model.max_model_len} ids", "tokens")
        tokens = checked_ids(self._model, body.tokens, "tokens")
        return {"prompt": self._model.tokenizer.decode(tokens, skip_special_tokens=False)}

    async def _check_access(self, request: Request) -> None:
        engine = self._engine
        if engine.gateway_only and not is_from_gateway(request.headers, engine.settings.admin_token):
            raise ApiError(401, "this engine takes requests only from its gateway", code="invalid_api_key")

    def _builder(self, request: Request) -> JobBuilder:
        self._engine.check_room(1)  # before any work is spent on a request that would be refused
        trace_id = request.headers.get("x-request-id", "")[:64]
        return JobBuilder(self._model, trace_id, time.monotonic(), Caller.of(request.headers))

    async def _read(self, request: Request, kind: type[B]) -> B:
        fields = await read_json(request)
        if 0 < int(request.headers.get("content-length", 0)) <= _INLINE_BODY_BYTES:
            body = parse(kind, fields)
        else:
            body = await asyncio.to_thread(parse, kind, fields)
        if body.model:
            self._check_served(body.model)
        return body

    def _check_served(self, name: str) -> None:
        if name not in (names := self._engine.settings.names):
            message = f"model {name[:200]!r} is not served here; use {' or '.join(names)}"
            raise ApiError(404, message, param="model", code="model_not_found")
