"""What `/admin/adapters` does on both runtimes: makes the adapters that are served match a wanted list."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from setpoint_engine.core.errors import RequestError, SettingError

MAX_ADAPTERS, MAX_NAME_LENGTH, MAX_SOURCE_LENGTH = 256, 256, 1024
_LOADS_AT_ONCE = 2  # each holds its weights, and one slow download must not hold up the rest
_MESSAGE_LENGTH = 600

Loaded = TypeVar("Loaded")


class Loader(Protocol[Loaded]):
    async def load(self, name: str, source: str) -> Loaded:
        """Raises SettingError with the cause."""

    def drop(self, name: str, loaded: Loaded) -> None:
        """Requests that are running must go on to their end."""


@dataclass(eq=False)
class Entry(Generic[Loaded]):
    source: str
    state: Literal["Loading", "Ready", "Failed"] = "Loading"
    message: str = ""
    loaded: Loaded | None = None


class AdapterSet(Generic[Loaded]):
    """For one event loop."""

    def __init__(self, loader: Loader[Loaded], taken_names: Collection[str], logger: logging.Logger) -> None:
        self.entries: dict[str, Entry[Loaded]] = {}
        self._loader = loader
        self._taken_names = taken_names
        self._logger = logger
        self._room = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._loads: dict[str, asyncio.Task[None]] = {}  # the latest for each name

    def report(self) -> list[dict[str, str]]:
        return [
            {"name": name, "model": each.source, "state": each.state, "message": each.message}
            for name, each in self.entries.items()
        ]

    def want(self, sources: Mapping[str, str]) -> None:
        """Returns at once. One that has failed is tried again, and the others that stay are left alone."""
        before, self.entries = self.entries, {}
        for name, entry in before.items():
            if entry.source != sources.get(name) and entry.loaded is not None:
                self._loader.drop(name, entry.loaded)
                self._logger.info("Dropped adapter %r.", name)
        for name, source in sources.items():
            if (kept := before.get(name)) and kept.source == source and kept.state != "Failed":
                self.entries[name] = kept
            else:
                self.entries[name] = Entry(source)
                self._loads[name] = asyncio.create_task(
                    self._load(name, self.entries[name], self._loads.get(name))
                )

    async def _load(self, name: str, entry: Entry[Loaded], earlier: asyncio.Task[None] | None) -> None:
        if earlier:  # it can't be stopped midway, and must let go of the name first
            await earlier
        async with self._room:
            if self.entries.get(name) is entry:
                await self._try(name, entry)
        if self.entries.get(name) is not entry and entry.loaded is not None:
            self._loader.drop(name, entry.loaded)
        if self._loads[name] is asyncio.current_task():
            del self._loads[name]

    async def _try(self, name: str, entry: Entry[Loaded]) -> None:
        try:
            if name in self._taken_names:
                raise SettingError("that name is already served; give the adapter another")
            entry.loaded = await self._loader.load(name, entry.source)
        except Exception as error:  # whatever a bad one raises, the rest go on serving
            is_foreseen = isinstance(error, SettingError)
            cause = str(error) if is_foreseen else f"{type(error).__name__}: {error}"
            entry.state, entry.message = "Failed", cause[:_MESSAGE_LENGTH]
            self._logger.warning(
                "Adapter %r failed to load: %s", name, entry.message, exc_info=not is_foreseen
            )
        else:
            entry.state = "Ready"
            self._logger.info("Loaded adapter %r from %s.", name, entry.source)


def sources_in(body: object) -> dict[str, str]:
    """By name, from the JSON of a PUT."""
    shape = f'a list of at most {MAX_ADAPTERS} such as {{"name": "legal", "model": "org/adapter"}}'
    if not isinstance(body, list) or len(body) > MAX_ADAPTERS:
        raise RequestError(f"adapters must be {shape}")
    sources: dict[str, str] = {}
    for each in body:
        match each:
            case {"name": str(name), "model": str(source)} if name and source:
                if len(name) > MAX_NAME_LENGTH or len(source) > MAX_SOURCE_LENGTH:
                    limits = f"{MAX_NAME_LENGTH} characters, and its model {MAX_SOURCE_LENGTH}"
                    raise RequestError(f"an adapter's name may have at most {limits}")
                if name in sources:
                    raise RequestError(f"two adapters are named {name!r}")
                sources[name] = source
            case _:
                raise RequestError(f"adapters must be {shape}")
    return sources
