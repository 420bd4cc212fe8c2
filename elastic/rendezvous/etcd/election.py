"""What launchers and daemon replicas both do to take office, and to stay in it."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

from elastic.rendezvous import probe
from elastic.rendezvous.endpoint import is_loopback
from elastic.rendezvous.etcd.client import Etcd, EtcdUnavailableError
from elastic.rendezvous.etcd.tenure import Keys, Tenure
from elastic.rendezvous.machine import this_machine
from elastic.rendezvous.stored import Contact

# etcd grants no less.
SHORTEST_LEASE = 2.0

_T = TypeVar("_T")


def can_dial(contact: Contact) -> bool:
    return not is_loopback(contact.address) or contact.machine == this_machine()


async def is_dead(contact: Contact, timeout: float = 0.5) -> bool:
    """A candidate keeps its port for life, so a refusal is proof. Silence proves nothing."""
    try:
        if can_dial(contact):
            await probe.reach(contact.address, contact.port, timeout=timeout)
    except probe.UnreachableError as error:
        return isinstance(error, probe.PortClosedError)
    return False


async def first_of(*works: Coroutine[Any, Any, _T]) -> _T:
    """The result of whichever ends first. The others are cancelled, and have ended too."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def serve_term(
    holding: Coroutine[Any, Any, None], etcd: Etcd, keys: Keys, tenure: Tenure, ttl: float
) -> None:
    """Runs `holding` until the lease has lapsed or the election key has changed."""

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(ttl / 5)
            with contextlib.suppress(EtcdUnavailableError):
                await tenure.renew()

    try:
        await first_of(
            holding,
            keep_renewing(),
            etcd.wait_for_change(keys.election, tenure.revision, tenure.revision),
        )
    finally:
        await tenure.resign()
