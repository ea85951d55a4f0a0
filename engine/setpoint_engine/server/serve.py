"""Runs the engine's HTTP server until a signal, and lets open requests finish."""

import gc
import logging
import signal
import socket
from types import FrameType

import uvicorn

from setpoint_engine.server.app import build_engine, create_app
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.settings import EngineSettings

logger = logging.getLogger(__name__)

# Longer than load balancers keep idle connections, so that we never close one as a request sets out on it.
KEEP_ALIVE_SECONDS = 620
# How long a client that has stopped reading can hold up the exit, once its answer is complete.
_FLUSH_SECONDS = 10


class Server(uvicorn.Server):
    """Keeps listening while it drains, so that probes and late requests get a 503, not a reset."""

    def __init__(self, engine: Engine) -> None:
        config = uvicorn.Config(
            create_app(engine),
            loop="asyncio",  # not whichever happens to be installed
            access_log=False,
            log_config=None,
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        super().__init__(config)
        self._engine = engine
        self._impatient = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._impatient = self._engine.draining and sig == signal.SIGINT
        self._engine.draining = True

    async def on_tick(self, counter: int) -> bool:
        if self._impatient:
            self._engine.cancel_all("the engine was stopped")
        return await super().on_tick(counter) or (self._engine.draining and self._engine.is_idle)


def serve(settings: EngineSettings, listener: socket.socket) -> str | None:
    """Returns what was wrong with the engine when it was stopped, if anything."""
    server = Server(engine := build_engine(settings))
    gc.freeze()  # a full collection would otherwise walk all of torch in the middle of a step
    logger.info("Serving on http://%s:%d", *listener.getsockname()[:2])
    server.run([listener])
    return engine.problem
