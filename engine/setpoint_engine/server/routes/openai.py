"""The routes that clients call."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic_core import to_json
from starlette.types import Send

from setpoint_engine.core.errors import RequestError
from setpoint_engine.server.answers.answer import Answer, Writer
from setpoint_engine.server.answers.choices import ChatWriter, CompletionWriter
from setpoint_engine.server.answers.responses import ResponseWriter
from setpoint_engine.server.bodies.base import DetokenizeBody
from setpoint_engine.server.bodies.chat import ChatBody, TokenizeBody
from setpoint_engine.server.bodies.generation import CompletionBody
from setpoint_engine.server.bodies.responses import NO_STORED_STATE, ResponsesBody, in_its_words
from setpoint_engine.server.chat.history import render
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.jobs.building import JobBuilder
from setpoint_engine.server.jobs.job import Job
from setpoint_engine.server.jobs.prompts import checked_ids, encode_conversation, encode_text
from setpoint_engine.server.routes.auth import is_from_gateway
from setpoint_engine.server.routes.exchange import Exchange
from setpoint_engine.server.sharing.visits import Visit

# It is used to see how far past the context a text is, so it goes beyond a short one.
_TOKENIZED_AT_LEAST = 1 << 17
_ECHO_COPIES = 3  # of what a response repeats of its request: its own, and two in unsent events


class OpenAiRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._model = engine.model
        self._created = int(time.time())
        self.router = APIRouter(dependencies=[Depends(self._check_access)])
        self.router.post("/v1/completions")(self.completions)
        self.router.post("/v1/chat/completions")(self.chat)
        self.router.post("/v1/responses")(self.responses)
        self.router.api_route("/v1/responses/{_:path}", methods=["GET", "POST", "DELETE"])(
            self.stored_response
        )
        self.router.get("/tokenizer_info")(self.tokenizer_info)
        self.router.get("/v1/models")(self.models)
        self.router.get("/v1/models/{name:path}")(self.model)
        self.router.post("/tokenize")(self.tokenize)
        self.router.post("/detokenize")(self.detokenize)

    async def completions(self) -> Response:
        return Exchange(self._engine, CompletionBody, self._complete, needs_steps=True)

    async def chat(self) -> Response:
        return Exchange(self._engine, ChatBody, self._chat, needs_steps=True)

    async def responses(self) -> Response:
        return Exchange(self._engine, ResponsesBody, self._respond, needs_steps=True)

    async def stored_response(self) -> None:
        raise ApiError(404, f"a response can't be read, changed or counted apart: {NO_STORED_STATE}")

    async def tokenizer_info(self) -> dict[str, Any]:
        template = self._model.chat_template
        tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | template.special_tokens
        return tokens | {
            "chat_template": template.default_source,
            "model_max_length": self._model.max_model_len,
        }

    async def tokenize(self) -> Response:
        return Exchange(self._engine, TokenizeBody, self._tokenize, needs_steps=False)

    async def detokenize(self) -> Response:
        return Exchange(self._engine, DetokenizeBody, self._detokenize, needs_steps=False)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._card(*each) for each in self._engine.served.items()]}

    async def model(self, name: str) -> dict[str, Any]:
        self._engine.adapter_named(name)
        return self._card(name, self._engine.served[name])

    def _card(self, name: str, source: str) -> dict[str, Any]:
        names = self._engine.settings.names
        card = {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "setpoint",
            "root": source,
        }
        return card | {
            "parent": None if name in names else names[0],
            "max_model_len": self._model.max_model_len,
        }

    async def _complete(self, visit: Visit, body: CompletionBody, send: Send) -> None:
        job = await self._submit(visit, body)
        writer = CompletionWriter(body, job, self._name_for(body), self._model.tokenizer)
        await self._answer(visit, body, job, writer, send)

    async def _chat(self, visit: Visit, body: ChatBody, send: Send) -> None:
        job = await self._submit(visit, body)
        writer = ChatWriter(body, job, self._name_for(body), self._model.tokenizer, self._engine.dialect)
        await self._answer(visit, body, job, writer, send)

    async def _respond(self, visit: Visit, asked: ResponsesBody, send: Send) -> None:
        body, echo = await self._engine.workers.call(
            visit.caller, lambda: (asked.as_chat(), to_json(asked.echo()))
        )
        asked.forget_input()
        try:
            job = await self._submit(visit, body, held_bytes=_ECHO_COPIES * len(echo))
        except RequestError as error:
            raise in_its_words(error) from None
        writer = ResponseWriter(body, job, self._name_for(body), self._engine.dialect, echo)
        await self._answer(visit, body, job, writer, send)

    async def _submit(self, visit: Visit, body: CompletionBody | ChatBody, held_bytes: int = 0) -> Job:
        engine = self._engine
        grammars = await engine.grammars.grammars_for(body, visit)
        builder = JobBuilder(
            self._model,
            engine.dialect,
            grammars.for_one_request(),
            visit.trace_id,
            visit.arrival,
            visit.caller,
        )
        work = builder.chat(body) if isinstance(body, ChatBody) else builder.completion(body)
        job = await engine.workers.run(visit.caller, work)
        held_bytes += body.forget_input() + engine.grammars.bytes_to_claim(
            grammars, visit, len(job.generations)
        )
        await visit.claim(engine.visits.jobs, job.footprint() + held_bytes)
        visit.release(engine.visits.bodies)
        engine.submit(job, body.model)
        visit.job = job
        return job

    async def _answer(
        self, visit: Visit, body: CompletionBody | ChatBody, job: Job, writer: Writer, send: Send
    ) -> None:
        answer = Answer(self._engine.workers, visit, job, writer, send)
        await (answer.stream() if body.stream else answer.send_whole())

    def _name_for(self, body: CompletionBody | ChatBody) -> str:
        return body.model or self._engine.settings.names[0]

    async def _tokenize(self, visit: Visit, body: TokenizeBody, send: Send) -> None:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("give either prompt or messages", "prompt")
        most = max(self._model.max_model_len, _TOKENIZED_AT_LEAST)
        if body.prompt is None:
            rendering = render(self._model.chat_template, self._engine.dialect, body)
            text = await self._engine.workers.run(visit.caller, rendering)
            work = encode_conversation(self._model, body, text, most)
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
