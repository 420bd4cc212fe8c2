"""The job's store, against Paddle's own server and client."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from paddle.base import core

from elastic.checkpoint import load
from elastic.errors import TrainingError
from elastic.frameworks.paddle.distributed import store
from elastic.frameworks.paddle.distributed.store_client import StoreClient, StoreError
from tests.support.cluster import DEADLINE, free_port


def serve(port):
    return core.TCPStore("127.0.0.1", port, True, 0)


@pytest.fixture
def as_rank_one(monkeypatch):
    """Of three. It gives the port at which they meet."""
    monkeypatch.setattr(store, "_stores", {})
    monkeypatch.setattr(store, "_joined", set())
    monkeypatch.setenv("PADDLE_MASTER", f"127.0.0.1:{(port := free_port())}")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    return port


def test_our_client_and_paddles_see_the_same_keys():
    port = free_port()
    theirs = serve(port)
    ours = StoreClient(("127.0.0.1", port), DEADLINE)
    large = bytes(range(256)) * 20_000

    theirs.set("from them", "é")
    ours.set("from us", large)
    ours.set("empty", b"")
    with ThreadPoolExecutor(4) as threads:
        counts = list(threads.map(lambda _: ours.add("count", 2), range(100)))

    assert sorted(counts) == list(range(2, 201, 2)) and theirs.add("count", -1) == 199
    assert (ours.get("from them").decode(), ours.get("empty")) == ("é", b"")
    assert theirs.get("from us") == ours.get("from us") == large
    assert ours.check(["empty", "count"]) and not ours.check(["count", "absent"])


def test_a_store_that_freezes_is_an_error_and_stays_one():
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        client = StoreClient(frozen.getsockname(), 0.05)
        with pytest.raises(StoreError, match="timed out"):
            client.check(["key"])

        with frozen.accept()[0] as late:
            late.sendall(b"\2\0\0\0")
            with pytest.raises(StoreError):
                client.check(["another"])


def test_a_wait_for_rank_zero_ends_and_says_where(as_rank_one):
    with pytest.raises(TimeoutError, match=f"store of rank 0, at 127.0.0.1:{as_rank_one}, within"):
        store.connect(0.05)


def test_a_wait_for_other_ranks_ends_and_names_them(as_rank_one):
    _server = serve(as_rank_one)
    store._open(DEADLINE)

    with pytest.raises(TimeoutError, match="ranks 0 and 2 did not come"):
        store.connect(0.05)


def test_workers_with_no_address_are_told_how_to_start(as_rank_one, monkeypatch):
    monkeypatch.delenv("PADDLE_MASTER")

    with pytest.raises(TrainingError, match="one of 3 workers, but PADDLE_MASTER does not say"):
        store.connect(DEADLINE)


SCRIPT = """
    import sys
    import paddle
    import paddle.distributed as dist
    import elastic

    if "before" in sys.argv:
        dist.init_parallel_env()
    job = elastic.init()
    if "after" in sys.argv:
        dist.init_parallel_env()
    ours, theirs = paddle.to_tensor(job.rank + 1.0), paddle.to_tensor([job.rank + 1.0])
    job.mesh.group().all_reduce(ours)
    if dist.is_initialized():
        dist.all_reduce(theirs)
    elastic.checkpoint.save({"ours": ours, "theirs": elastic.PerRank(theirs.item())}, "saved")
"""


@pytest.mark.long
@pytest.mark.parametrize("when", ["before", "after", "never"])
@pytest.mark.parametrize("launcher", ["elastic-run", "paddle.distributed.launch"])
def test_it_is_shared_with_init_parallel_env_under_either_launcher(cluster, launcher, when):
    script = cluster.write("train.py", SCRIPT)
    flags = ["--nproc_per_node=2"]
    how = {}
    if launcher.startswith("paddle"):
        flags += ["--host=127.0.0.1", f"--master=127.0.0.1:{free_port()}"]
        how = {"program": (sys.executable, "-m", launcher)}

    cluster.run(*flags, script, when, env={"PADDLE_DISTRI_BACKEND": "gloo"}, **how)

    saved = load(cluster.folder / "saved")
    assert saved["ours"] == 3
    assert saved["theirs"] == ({0: 1, 1: 2} if when == "never" else {0: 3, 1: 3})
