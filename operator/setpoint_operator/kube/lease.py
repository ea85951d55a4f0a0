"""A Kubernetes Lease, so that of several operator pods only one runs trials."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from setpoint_operator.kube.api import Api, ApiError, path_of

logger = logging.getLogger(__name__)


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str, seconds: int = 30) -> None:
        self._api = api
        self._name = name
        self._collection = path_of("coordination.k8s.io/v1", "Lease", namespace)
        self._identity = identity
        self._seconds = seconds
        self._retry_seconds = seconds / 15
        self._seen: tuple[str, float] | None = None  # a version, and when we first saw it
        self._renewed = 0.0

    async def acquire(self) -> None:
        logger.info("Waiting for the Lease %s", self._name)
        while not await self._try():  # noqa: ASYNC110 - only the API server knows
            await asyncio.sleep(self._retry_seconds)
        logger.info("Leading, as %s", self._identity)

    async def keep(self) -> None:
        """Raises well before another pod may take over, so that two never act at once."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                while True:
                    left = self._renewed + self._seconds * 2 / 3 - time.monotonic()
                    deadline.reschedule(asyncio.get_running_loop().time() + left)
                    await asyncio.sleep(self._retry_seconds)
                    await self._try()
        raise LeaseLostError(f"the Lease {self._name} couldn't be renewed, so this operator stops")

    async def release(self) -> None:
        """Spares the next pod the wait. If this fails, the Lease runs out."""
        with suppress(Exception):
            lease = await self._api.get(f"{self._collection}/{self._name}")
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._write(lease["metadata"]["resourceVersion"], {"holderIdentity": None})

    async def _try(self) -> bool:
        began = time.monotonic()
        try:
            is_ours = await self._take()
        except Exception as error:  # the API server is away, or another pod wrote first
            if not (isinstance(error, ApiError) and error.status == 409):
                logger.warning("The Lease %s can't be reached: %r", self._name, error)
            return False
        if is_ours:
            self._renewed = began
        return is_ours

    async def _take(self) -> bool:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        lease = await self._api.get(f"{self._collection}/{self._name}")
        if lease is None:
            await self._api.create(self._collection, {"metadata": {"name": self._name}, "spec": spec})
            return True
        version, held = lease["metadata"]["resourceVersion"], lease["spec"]
        if not self._seen or self._seen[0] != version:
            self._seen = version, time.monotonic()
        # By our own clock: the holder's may differ.
        has_run_out = time.monotonic() - self._seen[1] > held.get("leaseDurationSeconds", 0)
        if held.get("holderIdentity") not in (None, "", self._identity) and not has_run_out:
            return False
        await self._write(version, spec)
        return True

    async def _write(self, version: str, spec: object) -> None:
        changes = {"metadata": {"resourceVersion": version}, "spec": spec}
        await self._api.merge(f"{self._collection}/{self._name}", changes)
