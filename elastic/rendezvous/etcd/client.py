"""The little of etcd's v3 API that we need, over any number of endpoints.

It takes only the generated stubs from etcd-sdk-python, whose own client is threaded and does
not renew tokens.
"""

import asyncio
import contextlib
import math
import os
import random
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from pyetcd import etcdrpc

from elastic.rendezvous.etcd.connection import (
    DEADLINE,
    Connection,
    EtcdRefusedError,
    EtcdUnavailableError,
    GoneError,
    Login,
    Metadata,
    Result,
    WrongServerError,
)
from elastic.rendezvous.options import EtcdSettings

__all__ = ["Entry", "Etcd", "EtcdRefusedError", "EtcdUnavailableError", "Put"]

# etcd pages by count, and a page of the largest values must still arrive within the deadline.
_PAGE = 8
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 0.5


@dataclass(frozen=True)
class Entry:
    key: str
    value: bytes
    # Of the last write to this key: etcd's mod_revision.
    revision: int
    lease: int


@dataclass(frozen=True)
class Put:
    key: str
    value: bytes
    lease: int = 0


class Etcd:
    """A call tries each endpoint in turn, from the last that worked. Any may be cancelled."""

    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings
        self._connections: dict[int, Connection] = {}
        self._login = Login(DEADLINE)
        self._current = 0
        self._closed = False

    # Keys

    async def get(self, key: str) -> tuple[Entry | None, int]:
        """A linearizable read, and the revision of the whole store at that read."""
        reply = await self._range(key=key.encode())
        return _entry(reply.kvs[0]) if reply.kvs else None, reply.header.revision

    async def get_prefix(self, prefix: str) -> list[Entry]:
        """In the order of their keys, and all as of one revision."""
        while True:
            # If that revision is compacted between two pages, start again from a newer one.
            with contextlib.suppress(GoneError):
                return await self._read_pages(prefix.encode())

    async def count(self, prefix: str) -> int:
        start = prefix.encode()
        return int((await self._range(key=start, range_end=_end(start), count_only=True)).count)

    async def _read_pages(self, prefix: bytes) -> list[Entry]:
        start = prefix or b"\0"
        end = _end(prefix)
        revision = 0
        entries: list[Entry] = []
        while True:
            page = await self._range(key=start, range_end=end, limit=_PAGE, revision=revision)
            entries += map(_entry, page.kvs)
            if not page.more:
                return entries
            start = page.kvs[-1].key + b"\0"
            revision = revision or page.header.revision

    async def _range(self, **fields: bytes | int) -> Any:
        request = etcdrpc.RangeRequest(**fields)
        return await self._call(lambda c, m: c.kv.Range(request, metadata=m, timeout=DEADLINE))

    async def commit(
        self, guards: Mapping[str, int], puts: Sequence[Put] = (), deletes: Sequence[str] = ()
    ) -> int | None:
        """One transaction, applied only if each guard's key has that revision (0: is absent).

        Returns the new revision, or None if a guard failed or a put's lease no longer exists.
        A try whose reply is lost is repeated, so None or an error can also mean that an earlier
        try was applied. Read to find out.
        """
        request = etcdrpc.TxnRequest()
        for key, revision in guards.items():
            request.compare.add(
                key=key.encode(), target="MOD", result="EQUAL", mod_revision=revision
            )
        for put in puts:
            write = etcdrpc.PutRequest(key=put.key.encode(), value=put.value, lease=put.lease)
            request.success.add(request_put=write)
        for key in deletes:
            request.success.add(request_delete_range=etcdrpc.DeleteRangeRequest(key=key.encode()))
        try:
            reply = await self._call(lambda c, m: c.kv.Txn(request, metadata=m, timeout=DEADLINE))
        except GoneError:
            return None
        return int(reply.header.revision) if reply.succeeded else None

    # Leases

    async def grant(self, ttl: float) -> int:
        """A new lease. etcd counts whole seconds, and by default gives at least 2."""
        request = etcdrpc.LeaseGrantRequest(TTL=math.ceil(ttl))
        reply = await self._call(
            lambda c, m: c.lease.LeaseGrant(request, metadata=m, timeout=DEADLINE)
        )
        return int(reply.ID)

    async def renew(self, lease: int) -> float:
        """The seconds that the lease now has, or 0 if it is gone."""

        async def keep_alive(connection: Connection, metadata: Metadata) -> float:
            request = etcdrpc.LeaseKeepAliveRequest(ID=lease)
            stream = connection.keep_alive(request, metadata=metadata, timeout=DEADLINE)
            replies = [reply async for reply in stream]
            if not replies:
                raise EtcdUnavailableError("no reply")
            return max(float(replies[0].TTL), 0.0)

        try:
            return await self._call(keep_alive)
        except GoneError:
            return 0.0

    async def revoke(self, lease: int) -> None:
        """Deletes its keys too. A lease that is already gone is no error."""
        request = etcdrpc.LeaseRevokeRequest(ID=lease)
        with contextlib.suppress(GoneError):
            await self._call(
                lambda c, m: c.lease.LeaseRevoke(request, metadata=m, timeout=DEADLINE)
            )

    # Watching

    async def wait_for_change(self, key: str, after_revision: int, seen_revision: int) -> None:
        """Returns once the key has been put or deleted after the store's `after_revision`.

        `seen_revision` is the key's own revision at that time, or 0 if it was absent. Waits out
        any outage. Only a key that came and went again within compacted history goes unnoticed.
        """
        compacted = False
        pause = _FIRST_PAUSE
        while True:
            with contextlib.suppress(EtcdUnavailableError):
                # This also finds a member that works, and renews the token: a watch with an
                # expired one is only told that it has no permission.
                entry, now = await self.get(key)
                if (entry.revision if entry else 0) != seen_revision:
                    return
                # For an absent key, only the history tells whether it was there meanwhile.
                # The store's revision goes back when etcd is restored from a snapshot.
                if entry or compacted or now < after_revision:
                    after_revision = now
                    compacted = False
                try:
                    if await self._watch(key, after_revision):
                        return
                except GoneError:
                    compacted = True
            # At random, so that the nodes of a large job do not all come back at once.
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _watch(self, key: str, after_revision: int) -> bool:
        """Whether the key changed before the stream ended."""
        create = etcdrpc.WatchCreateRequest(key=key.encode(), start_revision=after_revision + 1)

        async def follow(connection: Connection, metadata: Metadata) -> bool:
            request = etcdrpc.WatchRequest(create_request=create)
            stream = connection.watch(request, metadata=metadata)
            reading = asyncio.create_task(_first_event(stream))
            # Another call may find the member dead well before a keepalive ping does.
            retired = asyncio.create_task(connection.retired.wait())
            try:
                await asyncio.wait([reading, retired], return_when=asyncio.FIRST_COMPLETED)
                return reading.done() and reading.result()
            finally:
                retired.cancel()
                if not reading.cancel() and not reading.cancelled():
                    reading.exception()  # Or asyncio would log it as never retrieved.
                stream.cancel()

        return await self._connection(self._current).call(follow)

    # Endpoints

    async def own_address(self) -> str:
        """The local IP by which this machine reaches the endpoint in use."""

        async def dial(index: int) -> str:
            # A real connection, since a name may have addresses on which etcd does not listen.
            host, port = self._settings.endpoints[index]
            try:
                async with asyncio.timeout(DEADLINE):
                    return await _local_address(host, port)
            except TimeoutError:
                raise EtcdUnavailableError("timed out") from None
            except socket.gaierror:
                raise EtcdUnavailableError("host name not found") from None
            except OSError as error:
                reason = os.strerror(error.errno).lower() if error.errno else "cannot connect"
                raise EtcdUnavailableError(reason) from None

        return await self._on_any_endpoint(dial)

    async def close(self) -> None:
        """Calls under way end by their deadline. Later ones, and watches, are refused."""
        self._closed = True
        await self._login.close()
        while self._connections:
            await self._connections.popitem()[1].retire()

    async def _call(self, request: Callable[[Connection, Metadata], Awaitable[Result]]) -> Result:
        async def attempt(index: int) -> Result:
            connection = self._connection(index)
            was_open = connection.has_answered
            try:
                return await connection.call(request)
            except EtcdUnavailableError as error:
                # An old connection may have died unnoticed, in an outage that is now over.
                if not was_open or str(error) != "connection lost":
                    raise
            return await self._connection(index).call(request)

        return await self._on_any_endpoint(attempt)

    async def _on_any_endpoint(self, attempt: Callable[[int], Awaitable[Result]]) -> Result:
        first = self._current
        count = len(self._settings.endpoints)
        reasons: list[str] = []
        wrong: list[WrongServerError] = []
        for index in ((first + step) % count for step in range(count)):
            try:
                result = await attempt(index)
            except EtcdUnavailableError as error:
                reasons.append(str(error))
            except WrongServerError as error:
                reasons.append(error.reason)
                wrong.append(error)
            else:
                self._current = index
                return result
        # One wrong endpoint must not turn a short outage of the others into a lasting failure.
        if wrong and len(wrong) == count:
            raise wrong[0]
        raise EtcdUnavailableError(", ".join(dict.fromkeys(reasons)))

    def _connection(self, index: int) -> Connection:
        if self._closed:
            raise EtcdRefusedError(f"the client of {self._settings} has been closed.")
        if index not in self._connections or self._connections[index].retired.is_set():
            endpoint = self._settings.endpoints[index]
            self._connections[index] = Connection(self._settings, endpoint, self._login)
        return self._connections[index]


def _end(prefix: bytes) -> bytes:
    # UTF-8 has no byte 0xff, so nothing carries. To etcd, a zero byte is "no bound".
    return prefix[:-1] + bytes([prefix[-1] + 1]) if prefix else b"\0"


def _entry(pair: Any) -> Entry:
    return Entry(pair.key.decode(errors="replace"), pair.value, pair.mod_revision, pair.lease)


async def _first_event(stream: "grpc.aio.UnaryStreamCall[Any, Any]") -> bool:
    async for reply in stream:
        if reply.compact_revision:
            raise GoneError
        if reply.events or reply.canceled:
            return bool(reply.events)
    return False


async def _local_address(host: str, port: int) -> str:
    transport, _ = await asyncio.get_running_loop().create_connection(
        asyncio.Protocol, host, port, happy_eyeballs_delay=0.25
    )
    with contextlib.closing(transport):
        return str(transport.get_extra_info("sockname")[0])
