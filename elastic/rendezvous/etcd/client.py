"""Calls the little of etcd's v3 API that we need, over any number of endpoints.

It takes only the generated stubs from etcd-sdk-python, whose own client is threaded and does
not renew tokens. Of the asyncio clients, aetcd has no TLS or failover, and etcd3aio is too young
to rely on.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from pyetcd import etcdrpc

from elastic.concurrency.backoff import Backoff
from elastic.rendezvous.etcd.connection import (
    CONNECTION_LOST,
    DEADLINE,
    Connection,
    EtcdRefusedError,
    EtcdUnavailableError,
    GoneError,
    Result,
    WrongServerError,
)
from elastic.rendezvous.etcd.login import Login, Metadata
from elastic.rendezvous.options import EtcdSettings

__all__ = ["Entry", "Etcd", "EtcdRefusedError", "EtcdUnavailableError", "Put"]

_log = logging.getLogger(__name__)

# etcd pages by count, and a page of the largest values must still arrive within the deadline.
_KEYS_PER_PAGE = 8


@dataclass(frozen=True)
class Entry:
    """A key as it was read."""

    key: str
    value: bytes
    # Of the last write to this key: etcd's mod_revision.
    revision: int
    lease: int


@dataclass(frozen=True)
class Put:
    """A write. With a lease, the key expires with it."""

    key: str
    value: bytes
    lease: int = 0


class Etcd:
    """A client. Each call tries the endpoints in turn, from the last that worked.

    Calls raise `EtcdUnavailableError` or `EtcdRefusedError`, and any may be cancelled.
    """

    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings
        self._connections: dict[int, Connection] = {}
        self._login = Login(DEADLINE)
        self._current = 0
        self._closed = False

    # Keys

    async def get(self, key: str) -> tuple[Entry | None, int]:
        """Reads a key linearizably. Also returns the revision of the whole store at that read."""
        reply = await self._range(key=key.encode())
        entry = _entry(reply.kvs[0]) if reply.kvs else None
        return entry, reply.header.revision

    async def get_prefix(self, prefix: str) -> list[Entry]:
        """Reads the keys with this prefix, in order, and all as of one revision."""
        while True:
            # If that revision is compacted between two pages, start again from a newer one.
            with contextlib.suppress(GoneError):
                return await self._read_pages(prefix.encode())

    async def count(self, prefix: str) -> int:
        start = prefix.encode()
        reply = await self._range(key=start, range_end=_range_end(start), count_only=True)
        return int(reply.count)

    async def _read_pages(self, prefix: bytes) -> list[Entry]:
        start = prefix or b"\0"
        end = _range_end(prefix)
        revision = 0
        entries: list[Entry] = []
        while True:
            page = await self._range(
                key=start, range_end=end, limit=_KEYS_PER_PAGE, revision=revision
            )
            entries += map(_entry, page.kvs)
            if not page.more:
                return entries
            start = page.kvs[-1].key + b"\0"
            revision = revision or page.header.revision

    async def _range(self, **fields: bytes | int) -> Any:
        request = etcdrpc.RangeRequest(**fields)
        return await self._call_unary(lambda member: member.kv.Range, request)

    async def commit(
        self, guards: Mapping[str, int], puts: Sequence[Put] = (), deletes: Sequence[str] = ()
    ) -> int | None:
        """Applies one transaction, only if each guard's key has that revision (0: is absent).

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
            reply = await self._call_unary(lambda member: member.kv.Txn, request)
        except GoneError:
            return None
        return int(reply.header.revision) if reply.succeeded else None

    # Leases

    async def grant(self, ttl: float) -> int:
        """Creates a lease. etcd counts whole seconds, and by default gives at least 2."""
        request = etcdrpc.LeaseGrantRequest(TTL=math.ceil(ttl))
        reply = await self._call_unary(lambda member: member.lease.LeaseGrant, request)
        return int(reply.ID)

    async def renew(self, lease: int) -> float:
        """Renews a lease. Returns the seconds that it now has, or 0 if it is gone."""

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
        """Ends a lease, and deletes its keys. One that is already gone is no error."""
        request = etcdrpc.LeaseRevokeRequest(ID=lease)
        with contextlib.suppress(GoneError):
            await self._call_unary(lambda member: member.lease.LeaseRevoke, request)

    # Watching

    async def wait_for_change(self, key: str, after_revision: int, seen_revision: int) -> None:
        """Returns once the key has been put or deleted after the store's `after_revision`.

        `seen_revision` is the key's own revision at that time, or 0 if it was absent. Waits out
        any outage. Only a key that came and went again within compacted history goes unnoticed.
        """
        compacted = False
        # With jitter, so that the nodes of a large job do not all come back at once.
        backoff = Backoff(first=0.05, longest=0.5, growth=2, jitter=True)
        while True:
            try:
                # This also finds a member that works, and renews the token: a watch with an
                # expired one is only told that it has no permission.
                entry, store_revision = await self.get(key)
                key_revision = entry.revision if entry else 0
                if key_revision != seen_revision:
                    return
                # For an absent key, only the history tells whether it was there meanwhile.
                # The store's revision goes back when etcd is restored from a snapshot.
                if entry or compacted or store_revision < after_revision:
                    after_revision = store_revision
                    compacted = False
                if await self._watch(key, after_revision):
                    return
            except GoneError:
                compacted = True
            except EtcdUnavailableError as error:
                _log.debug("cannot watch %s: %s", key, error)
            await asyncio.sleep(backoff.next_delay())

    async def _watch(self, key: str, after_revision: int) -> bool:
        """Watches on one stream. Returns whether the key changed before the stream ended."""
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
                if reading.done() and not reading.cancelled():
                    reading.exception()  # Or asyncio would log it as never retrieved.
                reading.cancel()
                stream.cancel()

        return await self._connection(self._current).call(follow)

    # Endpoints

    async def own_address(self) -> str:
        """Returns the local IP by which this machine reaches the endpoint in use."""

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
        """Closes the client. Calls under way end by their deadline. Later ones are refused."""
        self._closed = True
        await self._login.close()
        while self._connections:
            _, connection = self._connections.popitem()
            await connection.retire()

    async def _call_unary(self, method_of: Callable[[Connection], Any], request: object) -> Any:
        """Calls a method of etcd's stubs, which have no types."""

        def call(connection: Connection, metadata: Metadata) -> Any:
            return method_of(connection)(request, metadata=metadata, timeout=DEADLINE)

        return await self._call(call)

    async def _call(self, request: Callable[[Connection, Metadata], Awaitable[Result]]) -> Result:
        async def attempt(index: int) -> Result:
            connection = self._connection(index)
            was_open = connection.has_answered
            try:
                return await connection.call(request)
            except EtcdUnavailableError as error:
                # An old connection may have died unnoticed, in an outage that is now over.
                if not was_open or str(error) != CONNECTION_LOST:
                    raise
            return await self._connection(index).call(request)

        return await self._on_any_endpoint(attempt)

    async def _on_any_endpoint(self, attempt: Callable[[int], Awaitable[Result]]) -> Result:
        first = self._current
        count = len(self._settings.endpoints)
        reasons: list[str] = []
        wrong: list[WrongServerError] = []
        for step in range(count):
            index = (first + step) % count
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


def _range_end(prefix: bytes) -> bytes:
    """Returns the first key that is beyond all with this prefix."""
    # UTF-8 has no byte 0xff, so nothing carries. To etcd, a zero byte is "no bound".
    return prefix[:-1] + bytes([prefix[-1] + 1]) if prefix else b"\0"


def _entry(pair: Any) -> Entry:
    key = pair.key.decode(errors="replace")
    return Entry(key, pair.value, revision=pair.mod_revision, lease=pair.lease)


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
