"""Real processes under elastic-run, killed or frozen in the middle of each operation."""

import signal

import pytest

from tests.support.certificates import Certificates
from tests.support.cluster import PUPPET

RANK = """
    import threading, time
    import numpy as np
    from elastic.collectives.errors import CollectiveError
    from elastic.collectives.grpc.group import GrpcGroup

    class Store:
        def set(self, key, value):
            with open("draft" + str(os.getpid()), "w") as file:
                file.write(value)
            os.rename(file.name, key.replace("/", "-"))
        def check(self, keys):
            return os.path.exists(keys[0].replace("/", "-"))
        def get(self, key):
            return open(key.replace("/", "-"), "rb").read()

    rank, big = int(os.environ["RANK"]), lambda: np.ones(2 << 20, np.float32)
    many = lambda: [big() for _ in range(4)]
    CALLS = {
        "all_reduce": lambda g: g.all_reduce(big()),
        "reduce": lambda g: g.reduce(big(), 0),
        "broadcast": lambda g: g.broadcast(big(), 2),
        "all_gather": lambda g: g.all_gather(many(), big()),
        "gather": lambda g: g.gather(many(), big(), 0),
        "scatter": lambda g: g.scatter(big(), many(), 2),
        "reduce_scatter": lambda g: g.reduce_scatter(big(), many()),
        "all_to_all": lambda g: g.all_to_all(many(), many()),
        "send": lambda g: g.send(big(), 0) if rank == 2 else g.receive(big(), 2),
        "barrier": lambda g: g.barrier(),
    }
    groups = {name: GrpcGroup(name, range(4), rank, Store()) for name in CALLS}
    for group in groups.values():
        group.barrier()

    def run_all(timeout):
        outcomes = {}
        def run(name):
            groups[name].timeout = timeout
            try:
                CALLS[name](groups[name])
                # A rank whose own part is done may get through.
                groups[name].barrier()
            except CollectiveError as error:
                outcomes[name] = [type(error).__name__, error.ranks, str(error)]
        threads = [threading.Thread(target=run, args=[name]) for name in CALLS]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return outcomes

    def fail_amid_each_call(how):
        from elastic.collectives.grpc.transport import shm, stream
        arrived = threading.Barrier(len(CALLS), lambda: os.kill(os.getpid(), how))
        def stopping(send):
            def after_a_frame(self, header, data, check):
                send(self, header, data, check)
                if len(data) > 1000:
                    arrived.wait()
                    threading.Event().wait()
            return after_a_frame
        shm._SendChannel.commit = stopping(shm._SendChannel.commit)
        remote = stream._SendChannel
        remote.send = remote.commit = stopping(remote.send)
        CALLS["barrier"] = lambda g: (arrived.wait(), threading.Event().wait())
        run_all(600)
"""
TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "grpc"])


def start(cluster, transport, *flags, **environment):
    environment["ELASTIC_TRANSPORT"] = transport
    node = cluster.launch("--nproc-per-node=4", *flags, PUPPET, env=environment)
    workers = cluster.wait_for_generation(1).workers
    for worker in workers:
        worker.do(RANK)
    assert [worker.ask("rank") for worker in workers] == [0, 1, 2, 3]
    return node, workers


@TRANSPORTS
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.long_except("killed-auto", "killed-grpc")
def test_a_rank_that_fails_amid_any_operation_is_named_on_all(cluster, transport, how):
    node, workers = start(cluster, transport)
    # A launcher that is frozen leaves the survivors to find out for themselves.
    node.signal(signal.SIGSTOP)
    victim = workers.pop(2)
    maps = [m.path for m in victim.process.memory_maps() if "elastic-collectives" in m.path]
    # Memory with no name cannot be left behind.
    assert all(path.startswith("/memfd:") for path in maps) and bool(maps) == (transport == "auto")
    # As a data loader's process would, it has all of the victim's descriptors.
    victim.run("os.fork() or time.sleep(600)")

    victim.do(f"fail_amid_each_call({int(how)})")
    for worker in workers:
        worker.do(f"report(run_all({600 if how == signal.SIGKILL else 10}))")

    kind = "PeerLostError"
    words = "rank 2 at 127.0.0.1 has died"
    if how == signal.SIGSTOP:
        kind = "CollectiveTimeoutError"
        words = "rank 2: does not answer, so it is frozen"
    for outcomes in (worker.next_report() for worker in workers):
        assert len(outcomes) == 10
        for name, (error, blamed, text) in outcomes.items():
            assert (error, blamed) == (kind, [2]) and words in text, (name, text)


def test_a_fault_spreads_through_ranks_that_are_busy_elsewhere(cluster):
    node, workers = start(cluster, "grpc")
    node.signal(signal.SIGSTOP)
    workers[0].run("work = groups['send'].receive(big(), 1, blocking=False)")

    workers[2].process.kill()

    assert "rank 2 at 127.0.0.1 has died" in workers[0].ask("str(work.exception())")


def test_a_rank_that_has_closed_its_group_may_vanish(cluster):
    node, workers = start(cluster, "auto")
    node.signal(signal.SIGSTOP)

    workers[1].do("groups['send'].send(np.ones(1), 0); groups['send'].close(); os._exit(0)")

    # By the time that another group has given it up, this one would have too.
    assert "has died" in workers[0].ask(
        "str(groups['gather'].receive(big(), 3, blocking=False).exception())"
    )
    assert workers[0].ask("groups['send'].receive(np.zeros(1), 1).result()") == 1


def test_the_launchers_report_blames_the_dead_rank_and_not_those_that_noticed(cluster):
    node, workers = start(cluster, "auto")
    for worker in workers[:3]:
        worker.do("groups['barrier'].barrier()")

    workers[3].do("raise ValueError('the loss is NaN')")

    assert node.wait() == 1
    assert "first failure: rank 3" in node.stderr


def test_workers_use_the_jobs_token_and_tls_without_having_them_in_their_environment(cluster):
    files = Certificates(cluster.folder)
    tls = [f"--tls-ca={files.ca}", f"--tls-cert={files.cert}", f"--tls-key={files.key}"]

    _, workers = start(cluster, "grpc", *tls, "--tls-mutual", ELASTIC_TOKEN="open sesame")

    security = "groups['send']._process.settings.security"
    assert workers[0].ask(f"[{security}.token, {security}.tls.mutual]") == ["open sesame", True]
    assert "sesame" not in str(workers[0].environment)
