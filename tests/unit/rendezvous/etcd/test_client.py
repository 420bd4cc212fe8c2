"""Our client and a host's lease, against a real etcd."""

import asyncio
import contextlib
import json
import time

import pytest

from elastic.rendezvous.coordinator import membership
from elastic.rendezvous.etcd import client as etcd_client
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError, Put
from elastic.rendezvous.etcd.connection import Connection
from elastic.rendezvous.etcd.election import Keys, LeaderLease
from elastic.rendezvous.protocol.messages import JobSpec, JobState, Member
from elastic.rendezvous.protocol.stored import LeaderAddress, StoredJob
from elastic.rendezvous.server.storage import LeadershipLostError
from tests.support.cluster import DEADLINE

KEY = "/elastic/key"
KEYS = Keys.of_job("/elastic", "job")
JOB = StoredJob("job", JobSpec(1, 2, "dp=auto", 0, 0.0), JobState("run"), updated=1.0)


def with_client(settings):
    """Runs the coroutine function that it decorates, at once."""

    async def run(body):
        client = Etcd(settings)
        try:
            await asyncio.wait_for(body(client), DEADLINE)
        finally:
            await client.close()

    return lambda body: asyncio.run(run(body))


async def watching(client):
    """A wait for KEY to change. It asks etcd nothing until the caller lets the loop run."""
    entry, revision = await client.get(KEY)
    return asyncio.create_task(
        client.wait_for_change(KEY, revision, entry.revision if entry else 0)
    )


def compact(etcd):
    revision = json.loads(etcd.etcdctl("put", "/other", "x", "-w", "json"))["header"]["revision"]
    etcd.etcdctl("compact", str(revision))


async def elect(client, name, replacing=0):
    lease = LeaderLease(client, KEYS, 60, time.monotonic)
    won = await lease.campaign(LeaderAddress(name, name, "127.0.0.1", 1, "machine"), replacing)
    return lease if won else None


@pytest.mark.parametrize("compacted", [False, True], ids=["with history", "compacted"])
def test_a_watch_sees_a_change_that_was_made_while_it_was_broken(start_etcd, compacted):
    etcd = start_etcd()
    etcd.etcdctl("put", KEY, "before")

    @with_client(etcd.settings())
    async def _(client):
        changed = await watching(client)
        etcd.members[0].kill()
        with pytest.raises(EtcdUnavailableError):
            await client.get(KEY)
        assert not changed.done()

        # The loop stands still meanwhile, so the watch cannot see this happen.
        etcd.members[0].start()
        etcd.etcdctl("put", KEY, "after")
        if compacted:
            compact(etcd)
        await changed


def test_a_watch_sees_a_key_that_came_and_went_before_it_began(start_etcd):
    etcd = start_etcd()

    @with_client(etcd.settings())
    async def _(client):
        changed = await watching(client)
        etcd.etcdctl("put", KEY, "brief")
        etcd.etcdctl("del", KEY)
        await changed
        assert (await client.get(KEY))[0] is None


def test_compaction_alone_is_no_change_and_hides_no_later_one(start_etcd):
    etcd = start_etcd()

    @with_client(etcd.settings())
    async def _(client):
        watches = asyncio.Queue()
        watch = client._watch
        client._watch = lambda *what: (watches.put_nowait(what), watch(*what))[1]
        changed = await watching(client)
        compact(etcd)
        compact(etcd)

        (_, refused), (_, resumed) = await watches.get(), await watches.get()
        assert resumed > refused
        assert not changed.done()
        await client.commit({}, [Put(KEY, b"new")])
        await changed


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_calls_and_watches_move_on_from_a_member_that_fails(start_etcd, fault):
    etcd = start_etcd(3)

    @with_client(etcd.settings())
    async def _(client):
        changed = await watching(client)
        await client.get(KEY)
        getattr(etcd.members[0], fault)()
        etcd.leader().etcdctl("put", KEY, "new")

        await changed
        assert (await client.get(KEY))[0].value == b"new"


def test_a_token_that_etcd_no_longer_takes_is_renewed(start_etcd):
    etcd = start_etcd()
    etcd.enable_auth("trainer", "sesame")

    @with_client(etcd.settings())
    async def _(client):
        assert await client.commit({}, [Put(KEY, b"1")])
        # Setting a password ends the user's tokens, as their expiry does.
        etcd.etcdctl("user", "passwd", "trainer", "--interactive=false", stdin="sesame\n")

        changed = await watching(client)
        assert await client.commit({}, [Put(KEY, b"2")])
        await changed
        with pytest.raises(EtcdRefusedError, match="trainer"):
            await client.get("/not-ours")


@pytest.fixture
def logins(monkeypatch):
    begun = []
    log_in = Connection._log_in
    monkeypatch.setattr(Connection, "_log_in", lambda self: (begun.append(self), log_in(self))[1])
    return begun


def test_one_login_outlasts_impatient_calls_and_their_connections(start_etcd, monkeypatch, logins):
    etcd = start_etcd()
    etcd.enable_auth("trainer", "sesame")
    # Far less than a hash takes, as when a whole job is in the queue.
    monkeypatch.setattr(etcd_client, "DEADLINE", 0.001)

    @with_client(etcd.settings())
    async def _(client):
        monkeypatch.setattr(etcd_client, "DEADLINE", DEADLINE)
        with pytest.raises(EtcdUnavailableError, match="timed out"):
            await client.get(KEY)
        written = None
        while not written:
            with contextlib.suppress(EtcdUnavailableError):
                written = await client.commit({}, [Put(KEY, b"1")])
        await client._connection(0).retire()
        assert (await client.get(KEY))[0].value == b"1"

    assert len(logins) == 1


def test_a_wrong_password_is_not_sent_again_at_once(start_etcd, monkeypatch, logins):
    etcd = start_etcd()
    etcd.enable_auth("trainer", "sesame")
    monkeypatch.setattr("elastic.rendezvous.etcd.login._FIRST_PAUSE", 2 * DEADLINE)
    monkeypatch.setattr("elastic.rendezvous.etcd.login._LONGEST_PAUSE", 2 * DEADLINE)
    monkeypatch.setattr(etcd_client, "DEADLINE", DEADLINE)

    @with_client(etcd.settings(password="barley"))
    async def _(client):
        for _ in range(3):
            with pytest.raises(EtcdRefusedError, match="with this password"):
                await client.get(KEY)

    assert len(logins) == 1


def test_one_candidate_wins_and_a_deposed_host_cannot_write(start_etcd):
    etcd = start_etcd()

    @with_client(etcd.settings())
    async def _(client):
        (old,) = filter(None, await asyncio.gather(*(elect(client, name) for name in "abcd")))
        await old.save(JOB, with_members=True)
        new = await elect(client, "new", replacing=old.revision)

        assert old.is_leader()
        with pytest.raises(LeadershipLostError):
            await old.save(StoredJob("job", JOB.spec, JobState("stale"), 2.0), with_members=True)
        assert not old.is_leader()
        assert await new.load() == [JOB]


def test_the_largest_job_fits_a_stock_etcd(start_etcd):
    etcd = start_etcd()
    most = membership.MAX_WORKERS_PER_NODE
    # Quotes are the worst case, since JSON doubles them.
    names = (
        f"{n:4}".ljust(membership.MAX_NODE_NAME_BYTES, '"') for n in range(membership.MAX_NODES)
    )
    members = tuple(Member(name, index * most, most) for index, name in enumerate(names))
    record = JobState("run", gone_seats=tuple(range(membership.MAX_NODES)))
    job = StoredJob("job", JOB.spec, record, 1.0, members=members)

    @with_client(etcd.settings())
    async def _(client):
        lease = await elect(client, "host")
        await lease.save(job, with_members=True)
        assert await lease.load() == [job]
