"""vLLM begins a stream before it has checked the request, so a client's fault would look like its own."""

from setpoint_engine.tracing import App, Message, Receive, Send
from setpoint_vllm.tagging import Caller


async def unless_refused(
    app: App, scope: Message, receive: Receive, send: Send, caller: Caller
) -> str | None:
    """A stream's start is held until its request has reached the scheduler. Returns why that never did."""
    held: list[Message] = []

    async def send_once_accepted(message: Message) -> None:
        is_stream = any(value.startswith(b"text/event-stream") for _, value in message.get("headers", ()))
        held.append(message)
        if caller.requests_sent or not (is_stream or len(held) > 1):
            await release()

    async def release() -> None:
        while held:
            await send(held.pop(0))

    try:
        await app(scope, receive, send_once_accepted)
    except Exception:
        if not (held and caller.refusal):
            raise
    if held and caller.refusal:
        return caller.refusal
    await release()
    return None
