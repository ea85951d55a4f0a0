"""A request's spans, by OpenTelemetry's GenAI conventions. With no exporter, a trace just passes."""

import re
import time
from typing import Any

from aiohttp import web

from setpoint_engine.core.wire import Usage
from setpoint_engine.tracing import operation_of, tracer_for
from setpoint_gateway.ticket import Ticket

_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]*)?")
_TRACESTATE = re.compile("[ -~]{1,512}")


class Spans:
    def __init__(self) -> None:
        self._tracer = tracer_for("setpoint-gateway")
        self._open: dict[Ticket, Any] = {}

    def begin(self, request: web.Request, ticket: Ticket) -> None:
        carrier = {}
        if _TRACEPARENT.fullmatch(parent := request.headers.get("traceparent", "")):
            carrier["traceparent"] = parent
            if _TRACESTATE.fullmatch(state := request.headers.get("tracestate", "")):
                carrier["tracestate"] = state
        if self._tracer:
            from opentelemetry.trace import SpanKind, set_span_in_context
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator = TraceContextTextMapPropagator()
            span = self._open[ticket] = self._tracer.start_span(
                operation_of(ticket.path), propagator.extract(carrier), SpanKind.SERVER
            )
            propagator.inject(carrier, set_span_in_context(span))
        ticket.trace_headers = carrier

    def end(self, ticket: Ticket, usage: Usage) -> None:
        if not (self._tracer and (span := self._open.pop(ticket)).is_recording()):
            return
        from opentelemetry.trace import StatusCode, set_span_in_context

        outcome, operation = ticket.outcome, operation_of(ticket.path)

        def nanoseconds(moment: float | None) -> int:
            return int(span.start_time + ((moment or time.monotonic()) - outcome.arrival) * 1e9)

        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "setpoint",
            "gen_ai.request.model": outcome.model,
            "gen_ai.request.max_tokens": ticket.demand.max_tokens,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "http.request.method": "POST",
            "http.route": ticket.path,
            "http.response.status_code": ticket.status,
            "error.type": None if outcome.ending == "ok" else ticket.ending,
            "setpoint.request.id": outcome.id,
            "setpoint.request.client_id": outcome.client_id,
            "setpoint.tenant": outcome.tenant,
            "setpoint.engine": outcome.engine,
            "setpoint.canary": ticket.is_on_canary,
        }
        span.update_name(f"{operation} {outcome.model or ''}".strip())
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if outcome.ending in ("failed", "shed"):
            span.set_status(StatusCode.ERROR)
        if outcome.first_token:
            span.add_event("first token", timestamp=nanoseconds(outcome.first_token))
        queue = self._tracer.start_span("queue", set_span_in_context(span), start_time=span.start_time)
        queue.end(nanoseconds(outcome.dispatch or outcome.end))
        span.end(nanoseconds(outcome.end))
