"""The stated limits, and clients that break the rules while a real job runs."""

import asyncio
import random
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace

import grpc
import pytest

from elastic.launcher.workers.failure import LONGEST_TRACEBACK
from elastic.net import calls
from elastic.net.handshake import ClientHandshake
from elastic.net.security import Security
from elastic.rendezvous.coordinator.attribution import MOST_SET_ASIDE
from elastic.rendezvous.coordinator.membership import (
    MAX_JOBS,
    MAX_MESSAGE_BYTES,
    MAX_NAME_LENGTH,
    MAX_NODE_NAME_BYTES,
    MAX_NODES,
    MAX_WORKERS_PER_NODE,
)
from elastic.rendezvous.coordinator.size_trial import LONGEST_ERROR, MOST_GIVEN_UP, MOST_SUSPECTS
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.messages import (
    PROTOCOL_VERSION,
    Directive,
    FailedSize,
    Failure,
    Generation,
    Heartbeat,
    JobState,
    NodeAssignment,
    Quarantine,
    QuarantineEntry,
    Rejection,
    Size,
    SizeHistory,
    Status,
    StoreAddress,
    WorkerGroupStatus,
)
from elastic.rendezvous.server import service
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.session import MOST_QUEUED, JobSession, NodeStream
from elastic.v1.rendezvous_pb2 import FromNode
from tests.support.cluster import DEADLINE, PUPPET, default_token
from tests.support.daemon import Daemon, connect, hear, hello, is_undisturbed, jobs_in, operate, say

GENERATION = Generation(1, "ticket", 2, 2, "dp=2", StoreAddress("127.0.0.1", 1, False), 0, "")


@pytest.fixture(params=["daemon", "c10d"])
def bystander(request, cluster):
    """A job that must notice nothing of the test, and whose coordinator must still work after."""
    if request.param == "daemon":
        Daemon(cluster)
    node = cluster.add_node("1:2", f"--rdzv-backend={request.param}")
    first = cluster.wait_for_generation(1)
    yield node
    assert is_undisturbed(cluster, first)
    first.workers[0].do("sys.exit(1)")
    cluster.wait_for_generation(2).finish()
    assert node.wait() == 0
    assert "coordinator" not in node.stderr
    assert [each.name for each in cluster.nodes if "Traceback" in each.output] == []


def answers(endpoint, *messages):
    """The first answer to each, on a stream of its own, or the code that ends the stream."""

    async def ask(channel, message):
        try:
            return await hear(await say(channel, message))
        except grpc.aio.AioRpcError as error:
            return error.code()

    async def ask_all():
        async with connect(endpoint) as channel:
            return [await ask(channel, message) for message in messages]

    return asyncio.run(ask_all())


def with_node(message, **changes):
    return replace(message, node=replace(message.node, **changes))


# Limits


@pytest.mark.long_except("c10d")
def test_each_limit_admits_its_value_and_names_itself_one_above(cluster, bystander):
    cases = {
        MAX_NAME_LENGTH: lambda n: hello("模" * n),
        MAX_NODE_NAME_BYTES: lambda n: hello("name", "n" * n),
        MAX_NODES: lambda n: hello("nodes", nnodes=n),
        MAX_WORKERS_PER_NODE: lambda n: with_node(hello("workers"), workers=n),
    }
    for limit, make in cases.items():
        above, at = answers(cluster.endpoint, make(limit + 1), make(limit))

        assert isinstance(above, Rejection) and str(limit) in above.reason
        assert isinstance(at, Directive)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ([f"--rdzv-id={'j' * (MAX_NAME_LENGTH + 1)}"], MAX_NAME_LENGTH),
        ([f"--nnodes=1:{MAX_NODES + 1}"], MAX_NODES),
        ([f"--nproc-per-node={MAX_WORKERS_PER_NODE + 1}"], MAX_WORKERS_PER_NODE),
    ],
)
def test_a_launcher_names_the_limit_before_it_connects(cluster, flags, limit):
    (line,) = cluster.run(*flags, PUPPET, code=2).stderr.splitlines()

    assert flags[0].partition("=")[0] in line and str(limit) in line


@pytest.mark.long_except("daemon")
def test_the_largest_message_of_a_real_node_fits_and_a_larger_is_refused(cluster, bystander):
    name = "n" * MAX_NODE_NAME_BYTES
    last = MAX_NODES * MAX_WORKERS_PER_NODE
    crash = Failure(name, last, MAX_WORKERS_PER_NODE, 2**22, -9, True, "", 1.0, True)
    first = replace(crash, traceback="🔥" * LONGEST_TRACEBACK)
    failures = (first, *[crash] * (MAX_WORKERS_PER_NODE - 1))
    work = WorkerGroupStatus(
        "ticket", NodeAssignment(0, last, last, last, "127.0.0.1"), failures=failures
    )
    group_ranks = tuple(range(MAX_NODES))
    suspects = Quarantine(
        set_aside=(QuarantineEntry("i" * 16, "r" * 200, "t" * 32),) * MOST_SET_ASIDE
    )
    failed = FailedSize(last, last, ("i" * 16,) * MOST_SUSPECTS, "🔥" * LONGEST_ERROR)
    sizes = SizeHistory(given_up=(failed,) * MOST_GIVEN_UP)
    record = JobState(
        "run", gone_seats=group_ranks, finished_seats=group_ranks, suspects=suspects, sizes=sizes
    )
    largest = hello("🔥" * MAX_NAME_LENGTH, name, status=Status(worker_group=work), record=record)
    larger = hello("larger", status=Status(leaving="x" * MAX_MESSAGE_BYTES))

    fits, refused = answers(cluster.endpoint, largest, larger)

    assert isinstance(fits, Directive)
    assert refused == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.long
def test_a_full_daemon_refuses_a_new_job_and_still_serves_those_it_has(cluster):
    daemon = Daemon(cluster)
    daemon.start_job("job", "1:2", 1)

    async def fill():
        async with connect(daemon.endpoint) as channel:
            calls = [await say(channel, hello(f"job-{i}")) for i in range(MAX_JOBS - 1)]
            assert {type(await hear(call)) for call in calls} == {Directive}

            refused = daemon.add_node("one too many", "1:2")
            assert await asyncio.to_thread(refused.wait) == 2
            assert f"has {MAX_JOBS} jobs, which is the limit" in refused.stderr
            daemon.add_node("job", "1:2")
            await asyncio.to_thread(cluster.wait_for_generation, 2, "job")

    asyncio.run(fill())
    daemon.wait_for_job(f"job-{MAX_JOBS - 2}", lambda job: job["state"] == "abandoned")
    daemon.start_job("now there is room", "1:2", 1)


def test_a_full_job_refuses_a_new_node_and_lets_its_own_reconnect():
    registry = JobRegistry("")

    def admit(job, name):
        return registry.admit(hello(job, name), NodeStream(1))

    assert {type(admit("full", f"node-{i}")) for i in range(MAX_NODES)} == {JobSession}

    assert f"job full has {MAX_NODES} nodes, which is the limit" in admit("full", "more").reason
    assert isinstance(admit("full", "node-0"), JobSession)
    assert isinstance(admit("other", "more"), JobSession)


# Clients that break the rules


@pytest.mark.long_except("c10d")
def test_another_protocol_version_is_told_so(cluster, bystander):
    newer = hello("job", protocol_version=PROTOCOL_VERSION + 1)
    # The same, with an outcome in its record that this version has never heard of.
    unknown = FromNode(hello={"record": {"outcome": 99}})
    unreadable = codec.encode_from_node(newer) + unknown.SerializeToString()

    for refusal in answers(cluster.endpoint, newer, unreadable):
        assert f"speaks protocol {PROTOCOL_VERSION + 1} and the coordinator" in refusal.reason


@pytest.mark.long_except("c10d")
def test_garbage_harms_no_job(cluster, bystander):
    noise = random.Random(0).randbytes
    host, port = cluster.endpoint.split(":")
    http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    for data in (noise(1 << 16), b"GET / HTTP/1.1\r\n\r\n", http2 + noise(1 << 16)):
        with socket.create_connection((host, port), DEADLINE) as client, suppress(ConnectionError):
            client.sendall(data)
            while client.recv(1 << 16):
                pass

    no_hellos = [b"", noise(999), codec.encode_from_node(hello("job"))[:-9], Heartbeat(), Status()]
    assert set(answers(cluster.endpoint, *no_hellos)) == {grpc.StatusCode.INVALID_ARGUMENT}

    async def go_wrong_later():
        async with connect(cluster.endpoint) as channel:
            for data in (noise(999), noise(MAX_MESSAGE_BYTES + 1)):
                call = await say(channel, hello("other"))
                await hear(call)
                with suppress(grpc.aio.AioRpcError):
                    await call.write(data)
                    while await hear(call):
                        pass
                assert await call.call.code() != grpc.StatusCode.DEADLINE_EXCEEDED
            for method in codec.OPERATOR_METHODS.values():
                path = f"/{codec.OPERATOR_SERVICE}/{method}"
                order = calls.Stream(channel, path, ClientHandshake(default_token(), path))
                await order.write(b"\xff" * 9)
                assert await order.call.code() == grpc.StatusCode.INVALID_ARGUMENT

    asyncio.run(go_wrong_later())


NONSENSE = [
    JobState("", 1),
    JobState("", 1, GENERATION),
    JobState("run", 1, replace(GENERATION, nodes=2**32 - 1)),
    JobState("run", 1, replace(GENERATION, nodes=0)),
    JobState("run", 1, replace(GENERATION, mesh="\0", number=2**32 - 1, world_size=0)),
    JobState("run", 2**32 - 1, GENERATION, gone_seats=(7,), host_seat=9, host_id="x"),
    JobState("run", 1, GENERATION, settled=True, healthy_seconds=float("nan")),
    JobState("run", 1, GENERATION, resized=Size(0, 0)),
    JobState("run", 1, resized=Size(2**32 - 1, 1), stop_ordered=True),
]


def test_a_record_that_is_nonsense_keeps_no_daemon_from_starting_again(cluster):
    daemon = Daemon(cluster)
    _, first = daemon.start_job("job", "1:2", 1)

    answers(daemon.endpoint, *(hello(f"odd-{i}", record=r) for i, r in enumerate(NONSENSE)))
    daemon.node.kill()
    daemon.start()

    daemon.wait_for_members("job", 1)
    assert is_undisturbed(cluster, first)
    assert "job " in daemon.operate("status").stdout
    assert 'elastic_job="job"' in daemon.get("/metrics")


def test_a_run_cannot_be_ended_from_another_job(cluster):
    daemon = Daemon(cluster)
    (node,), first = daemon.start_job("a/b", "1:2", 1, conf="heartbeat_timeout=30")
    run = daemon.jobs()["a/b"]["run"]

    answers(daemon.endpoint, hello("a", record=JobState(run, 1, stop_ordered=True)))
    daemon.wait_for_job("a", lambda job: job["state"] == "stopped")
    daemon.node.kill()
    daemon.start()

    daemon.wait_for_members("a/b", 1)
    assert is_undisturbed(cluster, first)
    first.finish()
    assert node.wait() == 0


@pytest.mark.long_except("daemon")
def test_slow_clients_hold_up_no_job(cluster, bystander):
    host, port = cluster.endpoint.split(":")

    async def dawdle():
        # Its window stays small, so the coordinator's writes to it come to a halt.
        tight = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]
        async with connect(cluster.endpoint, *tight) as channel:
            attend = channel.stream_stream(f"/{codec.SERVICE}/{codec.METHOD}")
            mute = [attend(timeout=DEADLINE) for _ in range(100)]
            deaf = await say(channel, hello("deaf"))
            for version in range(1, 20):
                # Each newer record is sent to the node that never reads.
                news = JobState("run", version * 100, suspects=Quarantine("x" * 200_000))
                await hear(await say(channel, hello("deaf", f"node-{version}", record=news)))

            cluster.add_node("1:2", "--rdzv-id=new", "--rdzv-backend=daemon")
            await asyncio.to_thread(cluster.wait_for_generation, 1, "new")
            status = ["status", "--json", "--endpoint", cluster.endpoint]
            jobs = jobs_in(await asyncio.to_thread(operate, cluster, *status))
            assert jobs["job"]["state"] == "running"
            assert not any(call.done() for call in (*mute, deaf.call))

    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection((host, port))).sendall(b"PRI * HT")
        asyncio.run(dawdle())


def test_a_node_that_never_reads_is_not_queued_for_without_end():
    stream = NodeStream(1)

    for _ in range(2 * MOST_QUEUED):
        stream.send(Heartbeat())

    assert stream.ended
    assert stream.outgoing.qsize() == MOST_QUEUED + 1


def test_a_client_that_says_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(service, "HELLO_TIMEOUT", 0.2)

    async def stay_mute():
        host = service.RendezvousServer(Security())
        serving = asyncio.create_task(host.serve(JobRegistry("")))
        port = host.grpc.add_insecure_port("127.0.0.1:0")
        await host.grpc.start()
        try:
            async with connect(f"127.0.0.1:{port}") as channel, asyncio.timeout(DEADLINE):
                call = channel.stream_stream(f"/{codec.SERVICE}/{codec.METHOD}")()
                assert await call.details() == "the handshake took too long"
                await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        finally:
            serving.cancel()
            await host.stop()

    asyncio.run(stay_mute())


# Names


def test_names_from_the_network_are_text_and_never_a_path(cluster):
    daemon = Daemon(cluster)
    markup = '<script>alert(1)</script>"} 1'

    async def join():
        async with connect(daemon.endpoint) as channel:
            # Of what a coordinator sends, the name of the run is part of a folder's name.
            odd = hello("../job", markup, record=JobState("/../../../escaped", 1))
            odd = replace(
                odd, spec=replace(odd.spec, min_nodes=1, max_restarts=3, last_call_timeout=0)
            )
            call = await say(channel, odd)
            await hear(call)
            assert markup in (await asyncio.to_thread(daemon.operate, "status")).stdout
            node = daemon.add_node(
                "../job", "1:2", "--log-dir=a/b/logs", conf="heartbeat_timeout=3600"
            )
            await asyncio.to_thread(daemon.wait_for_job, "../job", lambda j: len(j["nodes"]) == 2)
            return node

    node = asyncio.run(join())
    (worker,) = cluster.wait_for_generation(1).workers
    worker.do("print('hello'); sys.exit(0)")

    assert node.wait() == 0
    (run,) = (cluster.folder / "a/b/logs").iterdir()
    assert "escaped" in run.name
    assert (run / "generation_1/rank_0/stdout.log").read_text() == "hello\n"
    (refusal,) = answers(daemon.endpoint, hello("job", "a\x1b[2J"))
    assert "must be printable" in refusal.reason
