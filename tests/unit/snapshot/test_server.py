"""A real snapshot server, and workers that are threads of the test."""

import asyncio
import contextlib
import mmap
import os
import queue
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from elastic.errors import TrainingError
from elastic.net.address import AgentAddress
from elastic.net.rpc import RpcRefusedError
from elastic.net.security import Security
from elastic.snapshot.client.agent import AgentClient, subscribe
from elastic.snapshot.config import read_recovery_config
from elastic.snapshot.metadata import (
    NO_SNAPSHOT,
    Inventory,
    Location,
    PartMetadata,
    SnapshotId,
    SnapshotStep,
    TrainingProgress,
)
from elastic.snapshot.protocol import messages
from elastic.snapshot.protocol.channel import Channel
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.peers import Peers
from elastic.snapshot.server.server import SnapshotServer

TIMEOUT = 60
PART = PartMetadata(
    snapshot=SnapshotId(1, 1),
    rank=0,
    progress=TrainingProgress("run", 1, 1, 0, 7, None),
    plan_size=0,
    under_replicated_at=4,
    values_at=8,
    generators_at=8,
    size=8,
    to_save=False,
)


class Node:
    """An agent's event loop with a server in generation 1, and the connection of its worker."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.server = self.on_loop(self._start()).result(TIMEOUT)
        self.worker = AgentClient.connect(self.server.socket_name)
        self.address = self.worker.join().inventory.agent

    async def _start(self):
        config = ServerConfig(
            recovery=read_recovery_config({}, {}),
            security=Security(),
            environment={},
            stop_signals=frozenset(),
            shutdown_timeout=TIMEOUT,
            workers=1,
            rescue_roots=(),
            script="train.py",
            job_name="job",
            is_job_named=True,
            has_other_machines=False,
            location=Location(),
        )
        server = SnapshotServer(config, say=print, event=print, on_commit=print)
        generation = SimpleNamespace(number=1, relaunched_at=0, restart_count=0)
        assignment = SimpleNamespace(first_rank=0, address="127.0.0.1")
        job = SimpleNamespace(run="run", tally=None, has_snapshot=False)
        server.start_generation(generation, assignment, job, 0)
        return server

    def on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def status(self):
        return self.worker.status(wait_for_replication=True, step_time=0, pause=0)

    def from_another_node(self):
        return contextlib.closing(Channel.to_peer(self.address, Security()))

    def close(self):
        self.worker.close()
        self.on_loop(self.server.close(None)).result(TIMEOUT)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join(TIMEOUT)
        self.loop.close()


@pytest.fixture
def node():
    with contextlib.closing(Node()) as started:
        yield started


def test_the_under_replicated_end_of_a_sealed_part_is_copied_to_another_node(node):
    with contextlib.closing(Node()) as other, other.from_another_node() as channel:
        grant = node.worker.acquire_buffer(rank=0, size=PART.size, mapped=[], base=None)
        with mmap.mmap(grant.fd, 0) as memory:
            memory[:8] = b"keptsent"
        os.close(grant.fd)

        node.worker.seal(PART, [other.address])

        assert not node.status().replication_failed
        (copy,) = channel.call(messages.GetInventory(), Inventory).parts
        assert copy == PART._replace(is_copy=True)
        assert channel.call(messages.OpenPart(PART.snapshot, 0), messages.PartOpened).is_here
        channel.call(messages.ReadPart(PART.snapshot, 0, start=0, size=4), messages.Done)
        data = bytearray(4)
        channel.connection.read_into(memoryview(data))
        assert data == b"sent"


def test_a_planned_stop_is_pushed_to_a_worker_that_does_not_ask(node):
    pushes = queue.SimpleQueue()
    subscribe(node.server.socket_name, pushes.put)
    node.worker.begin_loop()
    assert not node.status().stop

    hand_over = node.on_loop(node.server.hand_over())

    assert pushes.get(timeout=TIMEOUT) == messages.StopRequested(leaving=False)
    assert node.status().stop
    hand_over.add_done_callback(lambda _: node.server.release_workers())
    assert node.worker.wait_for_release(is_signalled=False, all_leave=False)
    assert hand_over.result(TIMEOUT)


def test_a_worker_of_another_release_is_told_so(node, monkeypatch):
    join_of_an_older_release = messages.Join(messages.PROTOCOL_VERSION - 1)
    monkeypatch.setattr(node.worker._channel, "send", mock.Mock())
    Channel.send(node.worker._channel, join_of_an_older_release)

    with pytest.raises(TrainingError, match="different releases"):
        node.worker.join()


@pytest.mark.parametrize(
    "message",
    [
        messages.GetRunIdentity(known_id="only a worker may ask"),
        messages.ReadPart(PART.snapshot, rank=0, start=0, size=1),
        messages.CopyPart(PART._replace(is_copy=True, size=0), SnapshotStep(NO_SNAPSHOT, 0)),
        messages.Done(),
    ],
)
def test_a_request_that_another_node_may_not_make_ends_only_its_connection(node, message):
    with node.from_another_node() as channel, pytest.raises(ConnectionResetError):
        channel.call(message, messages.Done)

    assert node.worker.run_identity().run_id == "job"


def test_a_node_with_no_folder_refuses_to_save_so_that_another_is_asked(node):
    with node.from_another_node() as channel, pytest.raises(RpcRefusedError, match="has no --"):
        channel.call(messages.SaveLast(PART.snapshot), messages.SaveOutcome)


def test_agents_that_have_vanished_do_not_hold_up_the_others_notices(monkeypatch):
    agents = [AgentAddress(str(node), "", 0) for node in range(200)]
    notified = []
    # Each of the first is given up on only once all of them are being waited for.
    vanished = threading.Barrier(20, timeout=TIMEOUT)

    def connect(agent, *_):
        if agent in agents[:20]:
            vanished.wait()
            raise TimeoutError
        return mock.Mock(send=lambda _: notified.append(agent))

    monkeypatch.setattr(Channel, "to_peer", connect)

    Peers(Security()).notify_all(agents, messages.Done())

    assert sorted(notified) == sorted(agents[20:])
