"""OpenTelemetry spans, for the gateway and both runtimes. Its SDK is imported only if OTEL_* asks."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable, MutableMapping
from functools import cache
from typing import TYPE_CHECKING, Any

from setpoint_engine.core.wire import REQUEST_ID_HEADER

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Tracer

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_FLUSH_SECONDS = 2  # all that a dead collector may add to a shutdown
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}


def operation_of(path: str) -> str:
    """The GenAI conventions' name for a route, or else its own last word."""
    return _OPERATIONS.get(path) or path.rpartition("/")[2]


@cache
def tracer_for(service: str) -> "Tracer | None":
    """None unless an OTLP endpoint or exporter is set. Spans leave from a thread, through a bounded queue."""
    has_endpoint = _otlp_setting("ENDPOINT")
    exporters = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if "otlp" not in exporters or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter()))
    _call_at_exit(provider.shutdown)
    return provider.get_tracer("setpoint")


def traced(app: App, model: str | None = None) -> App:
    """An engine's ASGI app, with a span for each request under the caller's `traceparent`."""
    if (tracer := tracer_for("setpoint-engine")) is None:
        return app
    from opentelemetry.propagate import extract
    from opentelemetry.trace import SpanKind, StatusCode

    async def call(scope: Message, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in _OPERATIONS:
            return await app(scope, receive, send)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        operation, has_output = operation_of(scope["path"]), False
        attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "setpoint"}
        attributes |= {"gen_ai.response.model": model} if model else {}
        attributes |= {"setpoint.request.id": headers.get(REQUEST_ID_HEADER, "")[:64]}
        span = tracer.start_span(
            f"{operation} {model or ''}".strip(), extract(headers), SpanKind.SERVER, attributes
        )

        def fail(kind: str) -> None:
            span.set_attribute("error.type", kind)
            span.set_status(StatusCode.ERROR)

        async def watching(message: Message) -> None:
            nonlocal has_output
            if status := message.get("status"):
                span.set_attribute("http.response.status_code", status)
                if status >= 500:
                    fail(str(status))
            elif not has_output and message.get("body"):
                has_output = True
                span.add_event("first output")
            await send(message)

        try:
            return await app(scope, receive, watching)
        except Exception as error:
            fail(type(error).__name__)  # not its message, which may quote the request
            raise
        finally:
            span.end()

    return call


def _call_at_exit(flush: Callable[[], None]) -> None:
    """Within a time limit, so in a thread. It starts now, since Python starts none while it exits."""

    def wait_and_flush() -> None:
        is_exiting.wait()
        flush()

    is_exiting, thread = threading.Event(), threading.Thread(target=wait_and_flush, daemon=True)
    thread.start()
    atexit.register(thread.join, _FLUSH_SECONDS)
    atexit.register(is_exiting.set)


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter() -> "SpanExporter":
    if _otlp_setting("PROTOCOL") == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

    return OverHttp()
