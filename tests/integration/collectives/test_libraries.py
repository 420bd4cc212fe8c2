"""What only groups over torch's libraries do. gloo stands in for all three."""

import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from elastic.collectives.errors import CollectiveError, CollectiveTimeoutError
from elastic.collectives.world import World
from elastic.mesh import Mesh
from tests.integration.collectives.test_conformance import start
from tests.support.cluster import DEADLINE

has_no_device = pytest.mark.skipif(
    dist.is_nccl_available() or hasattr(dist, "ProcessGroupXCCL"), reason="needs a CPU build"
)


@pytest.fixture
def pair(monkeypatch):
    """Two ranks in this process, with a group that has worked."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    worlds = []

    def make(timeout=DEADLINE):
        groups = []
        for rank in range(2):
            monkeypatch.setattr("elastic.collectives.vendor.group._groups_made", Counter())
            worlds.append(World(store, rank, Mesh(dp=2), "gloo", "cpu", "torch", timeout))
            groups.append(worlds[-1].along())
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda group: group.barrier(), groups))
        return groups

    yield make
    for world in worlds:
        world.close()


@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        pytest.param("auto", "cuda", "nccl is not in torch .* a CUDA build", marks=has_no_device),
        pytest.param("auto", "xpu:0", "xccl is not in torch .* an XPU build", marks=has_no_device),
        pytest.param("nccl", "cpu", "nccl is not in torch .* a CUDA build", marks=has_no_device),
        pytest.param("grpc", "cuda:0", "no cuda device. Install .* CUDA", marks=has_no_device),
        ("gloo", "cuda:0", "gloo is for cpu devices, not cuda:0. .* back end nccl or grpc"),
        ("bkcl", "cpu", "bkcl is Paddle's. With torch, use nccl"),
        ("grpc", "gpu", "torch knows no device 'gpu'"),
    ],
)
def test_a_back_end_that_cannot_work_says_what_to_do(backend, device, message):
    with pytest.raises(ValueError, match=message):
        World(dist.HashStore(), 0, Mesh(), backend, device, "torch")


@has_no_device
def test_make_test_gpu_fails_without_an_accelerator():
    command = ["make", "test-gpu", f"GPU_PYTHON={sys.executable}"]
    root = Path(__file__).parents[3]
    made = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=DEADLINE)

    assert made.returncode != 0
    assert "finds no CUDA or XPU device. Name a Python with such a build" in made.stderr


def test_a_tensor_on_another_device_is_refused(pair):
    with pytest.raises(TypeError, match="is on cpu, and cannot carry a tensor on meta"):
        pair()[0].all_reduce(torch.ones(1, device="meta"))


def test_an_abort_reaches_a_rank_that_waits_in_the_library(pair):
    first, second = pair()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(second.all_reduce(torch.ones(1), blocking=False).result)

        first.abort("out of data")

        with pytest.raises(CollectiveError, match="rank 0 has aborted the group: out of data"):
            waiting.result(DEADLINE)


def test_a_timeout_in_the_library_is_ours_and_shows_the_call(pair):
    first, second = pair(timeout=3)

    with pytest.raises(CollectiveTimeoutError, match=r"call 2: all_reduce\(float32\[5\]") as caught:
        first.all_reduce(torch.ones(5))

    assert caught.value.ranks == (1,)
    with pytest.raises(CollectiveTimeoutError, match="gloo has failed on rank 0 with rank 1"):
        second.all_reduce(torch.ones(5))


@pytest.mark.long
def test_ranks_exit_cleanly_with_calls_under_way(cluster):
    job = start(cluster, 3)
    job.ask("(group := make_world('gloo', 'cpu').along()).barrier().result()")
    job.ask("Cases(group, 'cpu', 0).exchange(INT64, [0])()")
    job.ask("group.receive(torch.ones(1), None, blocking=False).done()")
    job.ask("group.all_reduce(torch.ones(1), blocking=False).done()", ranks=[0, 1])

    for worker in job.workers:
        worker.do("sys.exit(0)")

    assert job.node.wait() == 0
    assert "[rank" not in job.node.output


def test_a_dead_rank_is_an_error(cluster):
    job = start(cluster, 3)
    job.ask("(group := make_world('gloo', 'cpu').along()).barrier().result()")
    job.ask("(other := make_world('gloo', 'cpu').along()).barrier().result()")
    job.ask("Cases(other, 'cpu', 0).exchange(INT64, [0])()")
    # Or it would end the others before they have noticed.
    job.node.signal(signal.SIGSTOP)

    job.workers[2].process.kill()

    for kind, _, text in job.ask("error_of(group.all_reduce, torch.ones(99))", ranks=[0, 1]):
        assert kind == "PeerLostError"
        assert "call 2: all_reduce(float32[99], op=sum)" in text
    (error,) = job.ask("error_of(other.receive, torch.ones(1), 2)", ranks=[1])
    assert error[:2] == ["PeerLostError", [2]]
