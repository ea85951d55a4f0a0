"""The routes that clients call."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic_core import to_json
from starlette.types import Send

from setpoint_engine.core.errors import RequestError
from setpoint_engine.server.answer import Answer
from setpoint_engine.server.auth import is_from_gateway
from setpoint_engine.server.choices import ChatWriter, ChoiceWriter, CompletionWriter
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.exchange import Exchange
from setpoint_engine.server.job_building import JobBuilder
from setpoint_engine.server.prompts import checked_ids, encode_conversation, encode_text
from setpoint_engine.server.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from setpoint_engine.server.visits import Visit

# It is used to see how far past the context a text is, so it goes beyond a short one.
_TOKENIZED_AT_LEAST = 1 << 17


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

    async def completions(self) -> Response:
        return Exchange(self._engine, CompletionBody, self._generate, needs_steps=True)

    async def chat(self) -> Response:
        return Exchange(self._engine, ChatBody, self._generate, needs_steps=True)

    async def tokenize(self) -> Response:
        return Exchange(self._engine, TokenizeBody, self._tokenize, needs_steps=False)

    async def detokenize(self) -> Response:
        return Exchange(self._engine, DetokenizeBody, self._detokenize, needs_steps=False)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self._engine.settings.names]}

    async def model(self, name: str) -> dict[str, Any]:
        self._engine.check_served(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "setpoint"}
        return card | {"root": self._engine.settings.model, "max_model_len": self._model.max_model_len}

    async def _generate(self, visit: Visit, body: CompletionBody | ChatBody, send: Send) -> None:
        engine, tokenizer = self._engine, self._model.tokenizer
        builder = JobBuilder(self._model, visit.trace_id, visit.arrival, visit.caller)
        grammar = await engine.schemas.grammar_for(body, visit)
        work = (
            builder.chat(body, grammar) if isinstance(body, ChatBody) else builder.completion(body, grammar)
        )
        job = await engine.workers.run(visit.caller, work)
        held_by_body = body.forget_input()
        await visit.claim(
            engine.visits.jobs, job.footprint() + held_by_body + (grammar.size if grammar else 0)
        )
        visit.release(engine.visits.bodies)
        engine.submit(job)
        visit.job = job
        writer: ChoiceWriter = (
            ChatWriter(body, tokenizer)
            if isinstance(body, ChatBody)
            else CompletionWriter(body, job, tokenizer)
        )
        await Answer(engine, visit, job, body, writer, send).send()

    async def _tokenize(self, visit: Visit, body: TokenizeBody, send: Send) -> None:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("give either prompt or messages", "prompt")
        most = max(self._model.max_model_len, _TOKENIZED_AT_LEAST)
        if body.prompt is None:
            work = encode_conversation(self._model, body, most)
        else:
            special = body.add_special_tokens is not False
            work = encode_text(self._model, body.prompt, "prompt", most, add_special_tokens=special)
        tokens = await self._engine.workers.run(visit.caller, work)
        await _reply(send, count=len(tokens), max_model_len=self._model.max_model_len, tokens=tokens)

    async def _detokenize(self, visit: Visit, body: DetokenizeBody, send: Send) -> None:
        if len(body.tokens) > self._model.max_model_len:
            raise RequestError(f"tokens must have at most {self._model.max_model_len} ids", "tokens")
        tokens = checked_ids(self._model, body.tokens, "tokens")
        decode = partial(self._model.tokenizer.decode, tokens, skip_special_tokens=False)
        await _reply(send, prompt=await self._engine.workers.call(visit.caller, decode))

    async def _check_access(self, request: Request) -> None:
        engine = self._engine
        if engine.gateway_only and not is_from_gateway(request.headers, engine.settings.admin_token):
            raise ApiError(401, "this engine takes requests only from its gateway", code="invalid_api_key")


async def _reply(send: Send, **fields: object) -> None:
    response = Response(to_json(fields), media_type="application/json")
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})
