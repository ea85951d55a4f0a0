"""All the ranks of one model. Rank 0 is this process, and the others are child processes that follow it."""

import os
import pickle
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import distributed

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.ranks import Ranks
from setpoint_engine.model.parallel.shard import Shard

P = ParamSpec("P")
T = TypeVar("T")

_COLLECTIVE_TIMEOUT = timedelta(minutes=10)
_POLL_SECONDS = 0.2


class RankError(Exception):
    pass


class Follower:
    def __init__(self, load: Callable[[Ranks], Shard], ranks: Ranks) -> None:
        self.rank = ranks.rank
        ours, theirs = socket.socketpair()
        with theirs:
            # In its own session, so that Ctrl-C lets rank 0 finish the open requests first.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "setpoint_engine.model.parallel.follower", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self.send((load, ranks))

    def send(self, message: object) -> None:
        try:
            # Not `send`, whose pickler would move tensors to shared memory.
            self._connection.send_bytes(pickle.dumps(message))
        except OSError:
            raise RankError(f"rank {self.rank} has exited") from None

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise RankError(f"rank {self.rank} has exited") from None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class ShardGroup:
    def __init__(self, local: Shard, followers: tuple[Follower, ...] = ()) -> None:
        self.local = local
        self.followers = followers
        for follower in followers:
            weakref.finalize(self, follower.stop)

    def __len__(self) -> int:
        return 1 + len(self.followers)

    @property
    def problem(self) -> str | None:
        """May be read from any thread, and never waits."""
        for follower in self.followers:
            if (code := follower.process.poll()) is not None:
                return f"rank {follower.rank} has exited with code {code}"
        return None

    def while_starting(self, work: Callable[[], T]) -> T:
        """Gives `work` up if a rank exits. NCCL wouldn't notice, and nothing checks health yet."""
        if not self.followers:
            return work()
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=attempt, name="starting", daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:
            if problem := self.problem:
                raise SettingError(f"{problem} while starting; it may have run out of memory")
        return outcome.result()

    def run(self, call: Callable[Concatenate[Shard, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """On every rank. Returns rank 0's result."""
        for follower in self.followers:
            follower.send((call, args, kwargs, False))
        return call(self.local, *args, **kwargs)

    def ask(self, call: Callable[Concatenate[Shard, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """On every rank. Returns all their results."""
        for follower in self.followers:
            follower.send((call, args, kwargs, True))
        return [call(self.local, *args, **kwargs), *(follower.receive() for follower in self.followers)]


def start_shards(load: Callable[[Ranks], Shard], size: int) -> ShardGroup:
    """`load` is pickled, and runs in every rank at once."""
    followers = tuple(Follower(load, Ranks(rank, size)) for rank in range(1, size))
    try:
        shards = ShardGroup(load(Ranks(0, size)), followers)
        # Before they meet, where one that had failed would be waited for.
        for follower in followers:
            if refusal := follower.receive():
                raise SettingError(f"rank {follower.rank}: {refusal}")
        if followers:
            meeting_place = tempfile.TemporaryDirectory(prefix="setpoint-ranks-")
            weakref.finalize(shards, meeting_place.cleanup)
            shards.while_starting(lambda: shards.ask(_join, f"{meeting_place.name}/store"))
    except BaseException as error:
        for follower in followers:
            follower.stop()
        if isinstance(error, RankError):
            raise SettingError(f"{error} while loading; it may have run out of memory") from None
        raise
    return shards


def follow(connection: Connection) -> None:
    """The whole life of a rank other than 0."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        # Apart from the work, so that this rank ends with rank 0 even while it waits in a collective.
        try:
            while True:
                messages.put(connection.recv())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    load, ranks = messages.get()
    try:
        shard = load(ranks)
    except SettingError as error:
        return connection.send(str(error))
    connection.send(None)
    while True:
        call, args, kwargs, answers = messages.get()
        result = call(shard, *args, **kwargs)
        if answers:
            connection.send(result)
        del result  # logits would otherwise be held all through the next call


def _join(shard: Shard, path: str) -> None:
    if sys.platform == "linux":  # the ranks share a machine, so nothing should listen beyond it
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    on_gpu = shard.device.target.type == "cuda"
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=f"file://{path}",
        rank=shard.ranks.rank,
        world_size=shard.ranks.size,
        timeout=_COLLECTIVE_TIMEOUT,
        device_id=shard.device.target if on_gpu else None,
    )
