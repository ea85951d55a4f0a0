"""Leader election on a Lease, so that of several operator pods only one runs trials."""

import asyncio
import logging
from contextlib import suppress

from kubernetes.aio.client import V1Lease, V1ObjectMeta
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.leaderelectionrecord import LeaderElectionRecord
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

logger = logging.getLogger(__name__)

# A holder gives up after the deadline, two pauses and one try at most, which is less than the Lease lasts.
_LEASE_SECONDS, _RENEW_DEADLINE, _PAUSE_SECONDS, _TRY_SECONDS = 30, 20, 2, 4


class LeaseLostError(Exception):
    pass


class Lock(LeaseLock):
    async def create(self, name: str, namespace: str, election_record: LeaderElectionRecord) -> bool:
        """Its own passes an argument that the client refuses, as of kubernetes 37.0.3."""
        lease = V1Lease(metadata=V1ObjectMeta(name=name), spec=self.update_lease(election_record))
        await self.api_instance.create_namespaced_lease(namespace, lease)
        return True


class Lease(LeaderElection):
    def __init__(self, lock: LeaseLock) -> None:
        self._lock = lock
        super().__init__(
            Config(lock, _LEASE_SECONDS, _RENEW_DEADLINE, _PAUSE_SECONDS, self.keep, self.release)
        )

    async def try_acquire_or_renew(self) -> bool:
        """Left to itself, it would go on leading while a call hangs, and raise on a refused connection."""
        try:
            return await asyncio.wait_for(super().try_acquire_or_renew(), _TRY_SECONDS)
        except Exception as error:
            logger.warning("The Lease %s can't be reached: %r", self._lock.name, error)
            return False

    async def keep(self) -> None:
        await self.renew_loop()
        raise LeaseLostError(f"the Lease {self._lock.name} couldn't be renewed, so this operator stops")

    async def release(self) -> None:
        """Spares the next pod the wait. If this fails, the Lease runs out."""
        lock, leases = self._lock, self._lock.api_instance
        with suppress(Exception):
            async with asyncio.timeout(_TRY_SECONDS):
                lease = await leases.read_namespaced_lease(lock.name, lock.namespace)
                if lease.spec and lease.spec.holder_identity == lock.identity:
                    lease.spec.holder_identity = None
                    await leases.replace_namespaced_lease(lock.name, lock.namespace, lease)
