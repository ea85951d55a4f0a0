"""Runs the gateway until a signal, and lets open requests finish."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from setpoint_gateway.app import Gateway
from setpoint_gateway.config import LONGEST_SILENCE_SECONDS
from setpoint_gateway.engines.discovery import follow_file, follow_pods, read_config
from setpoint_gateway.engines.fleet import ProbeTiming
from setpoint_gateway.pool import Pools
from setpoint_gateway.telemetry.access_log import AccessLog

logger = logging.getLogger(__name__)

# Shorter than an engine keeps an idle connection, so that we never reuse one that it is closing.
_KEEP_ALIVE_SECONDS = 4
_STANDARD_OUTPUT = 1
_CONNECT_SECONDS = 3
_SURVEY_SECONDS, _STORE_SECONDS = 30, 60
_READ_AHEAD_BYTES = 32 << 10  # of an answer whose client is behind, or of a body that must wait
# For a request's headers to arrive whole, from when its connection opened or its last answer ended. Load
# balancers keep idle connections for up to 600 s, and we must not close one as a request sets out on it.
HEADER_SECONDS = 620


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs the bytes of a request that it can't parse, which may be a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


class _StoppedError(Exception):
    """Ends a task group's background tasks."""


@asynccontextmanager
async def running_gateway(
    config_path: Path,
    listener: socket.socket,
    admin_token: str,
    timing: ProbeTiming,
    log_to: int | None = None,
) -> AsyncIterator[Gateway]:
    """`log_to` is the access log's file descriptor."""
    config = read_config(config_path)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=LONGEST_SILENCE_SECONDS)
    async with aiohttp.ClientSession(
        connector=connector,
        timeout=timeout,
        read_bufsize=_READ_AHEAD_BYTES,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    ) as session:
        log = AccessLog(log_to)
        try:
            async with asyncio.TaskGroup() as tasks:
                pools = Pools(session, tasks, timing, admin_token)
                gateway = Gateway(pools, tasks, log, admin_token)
                gateway.configure(config)
                tasks.create_task(follow_file(config_path, config, gateway.configure))
                tasks.create_task(gateway.bookkeeper.run())
                if config.pods:
                    tasks.create_task(follow_pods(config.pods, pools.follow))
                # Listening sooner would pass the probes, and draw requests only to refuse them.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SURVEY_SECONDS):
                        await gateway.bookkeeper.is_settled.wait()  # or budgets would start from nothing
                        for pool in list(pools):
                            await pool.fleet.is_surveyed.wait()
                # Cancelling a handler closes its connection to the engine, which is how a hang-up gets there.
                runner = web.AppRunner(
                    gateway.app(),
                    handler_cancellation=True,
                    access_log=None,
                    keepalive_timeout=HEADER_SECONDS,
                    shutdown_timeout=5,
                    read_bufsize=_READ_AHEAD_BYTES,
                )
                server_logger.addFilter(_quotes_no_request)
                await runner.setup()
                try:
                    listener.listen()  # uvloop would hide that another process has won the port
                    gateway.site = web.SockSite(runner, listener, backlog=2048)
                    await gateway.site.start()
                    yield gateway
                finally:
                    await runner.cleanup()
                raise _StoppedError
        except* _StoppedError:
            pass
        finally:
            log.close()


@asynccontextmanager
async def serving_metrics(gateway: Gateway, listener: socket.socket | None) -> AsyncIterator[None]:
    runner = web.AppRunner(gateway.metrics_app(), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        if listener:
            listener.listen()
            await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


async def serve(
    config_path: Path, listener: socket.socket, admin_token: str, for_metrics: socket.socket | None = None
) -> None:
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with (
        running_gateway(config_path, listener, admin_token, ProbeTiming(), _STANDARD_OUTPUT) as gateway,
        serving_metrics(gateway, for_metrics),
    ):
        logger.info("Serving on http://%s:%d", *listener.getsockname()[:2])
        gc.freeze()  # a full collection would otherwise walk every module in the middle of a stream
        await stop.wait()
        await gateway.drain()
        stop.clear()
        while not (gateway.is_quiet or stop.is_set()):  # a second signal doesn't wait
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 0.1)
        await _wait_for_the_store(gateway, stop)


async def _wait_for_the_store(gateway: Gateway, stop: asyncio.Event) -> None:
    """It may be restarting too."""
    for _ in range(_STORE_SECONDS * 10):
        if not gateway.bookkeeper.unwritten or (stop.is_set() and gateway.bookkeeper.problem):
            break
        await asyncio.sleep(0.1)
    for account, used in gateway.bookkeeper.unwritten.items():
        logger.error("The store never took all of this gateway's usage for %s, which was %s", account, used)
