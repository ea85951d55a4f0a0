"""A real Valkey on loopback, from the tools that `make tools` installs."""

import asyncio
import signal
import subprocess
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import redis

from testkit.cluster.control_plane import TOOLS
from testkit.processes import free_port, wait_for

PASSWORD = "not-to-be-logged"


class Valkey:
    def __init__(self, folder):
        self._folder, self.port, self._process = folder, free_port(), None
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"

    def start(self):
        flags = {
            "bind": "127.0.0.1",
            "port": self.port,
            "dir": self._folder,
            "requirepass": PASSWORD,
            "save": "3600 1",
        }
        arguments = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
        self._process = subprocess.Popen([TOOLS / "valkey-server", *arguments], stdout=subprocess.DEVNULL)
        wait_for(self._answers, "Valkey")

    def stop(self, how=signal.SIGTERM):
        """It saves on SIGTERM. After SIGKILL it starts from its last save."""
        self._process.send_signal(how)
        self._process.wait()

    def signal(self, number):
        self._process.send_signal(number)

    def call(self, *command):
        with redis.Redis.from_url(self.url, decode_responses=True, retry=None) as client:
            return client.execute_command(*command)

    def _answers(self):
        with suppress(redis.RedisError):
            return self.call("PING")
        return False


@contextmanager
def valkey(folder):
    server = Valkey(folder)
    server.start()
    try:
        yield server
    finally:
        server.stop(signal.SIGKILL)


class Address:
    """Like a Service: a new connection goes to the primary, and an open one stays where it is."""

    def __init__(self, primary):
        self.primary, self.url, self.delay, self.connections = primary, "", 0, 0

    async def forward(self, client_reader, client_writer):
        self.connections += 1
        reader, writer = await asyncio.open_connection("127.0.0.1", self.primary.port)
        await asyncio.gather(
            self._copy(client_reader, writer, lambda: 0),
            self._copy(reader, client_writer, lambda: self.delay),
        )

    @staticmethod
    async def _copy(reader, writer, delay):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await asyncio.sleep(delay())
                writer.write(data)


@asynccontextmanager
async def address_of(primary):
    address = Address(primary)
    with closing(await asyncio.start_server(address.forward, "127.0.0.1", 0)) as server:
        address.url = f"redis://:{PASSWORD}@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield address
