"""A deposed host that cannot reach etcd still finds its successor."""

import asyncio
import contextlib

import pytest

from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.etcd.failover import LeaderAnnouncer
from elastic.rendezvous.etcd.resolver import EtcdResolver
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import JobSpec
from elastic.rendezvous.protocol.stored import LeaderAddress
from elastic.rendezvous.server.service import RendezvousServer
from tests.support.cluster import DEADLINE, free_port

SUCCESSOR = LeaderAddress("new", "new", "127.0.0.1", 1, "machine")
ROUTE = Route("the successor", "", "")


def test_the_successor_is_followed_however_fast_etcd_fails_until_it_disappoints():
    async def story():
        nowhere = EtcdSettings((("127.0.0.1", free_port()),))
        resolver = EtcdResolver(
            nowhere,
            job="job",
            spec=JobSpec(1, 2),
            node_id="a",
            node_name="a",
            local_addr=None,
            participant=Participant(),
            security=Security(),
            warn=print,
        )
        etcd_has_failed = asyncio.Event()
        ask_etcd = resolver._ask_etcd

        async def ask():
            try:
                await ask_etcd()
            finally:
                etcd_has_failed.set()

        async def reach(_):
            if not etcd_has_failed.is_set():
                await asyncio.Event().wait()
            return ROUTE

        resolver._ask_etcd = ask
        resolver._announcer._reach = reach
        resolver._announcer.successor = SUCCESSOR
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(resolver.close)
            # By its own coordinator, which has stepped down.
            resolver.on_failure(silent=False)
            assert await resolver.find() == ROUTE

            resolver.on_failure(silent=False)
            resolver._retry_delay = 0
            with pytest.raises(UnreachableError, match="connection refused"):
                await resolver.find()

    asyncio.run(asyncio.wait_for(story(), DEADLINE))


def test_an_announcement_is_repeated_and_only_a_later_read_of_etcd_outdates_it():
    async def story():
        last = LeaderAnnouncer(Security(), None)
        new = LeaderAnnouncer(Security(), None)
        server = RendezvousServer(Security())
        tries = []
        hear = last._on_announcement

        async def hear_the_second_time(data, context):
            tries.append(data)
            return await hear(data if len(tries) > 1 else b"\xff", context)

        last._on_announcement = hear_the_second_time
        last.serve_on(server.grpc)
        port = server.grpc.add_insecure_port("127.0.0.1:0")
        await server.grpc.start()
        try:
            await new.announce(
                SUCCESSOR, LeaderAddress("old", "old", "127.0.0.1", port, ""), DEADLINE
            )
        finally:
            await server.stop()

        last.on_etcd_read(None, outdated=None)
        assert last.successor == SUCCESSOR
        last.on_etcd_read(None, outdated=last.successor)
        assert last.successor is None

    asyncio.run(story())
