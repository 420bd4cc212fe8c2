"""How a worker leaves: after a failure it waits for no rank, and after success nothing crashes."""

import sys

import pytest

from tests.support import strict_device
from tests.support.cluster import PUPPET

# A thread of gloo's is still freeing a tensor as the script ends, as on a machine under load.
SLOW_GLOO = """
    import hashlib, resource, threading, time
    import torch.distributed as dist
    import torch, elastic

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    is_freeing = threading.Event()

    class SlowToFree:
        def __del__(self):
            if threading.get_ident() != threading.main_thread().ident:
                is_freeing.set()
                end = time.monotonic() + 1
                while time.monotonic() < end:
                    hashlib.pbkdf2_hmac("sha256", b"", b"", 20_000)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    elastic.init()
    while not is_freeing.wait(0.1):
        tensor = torch.ones(1)
        tensor.attachment = SlowToFree()
        dist.all_reduce(tensor, async_op=True)
        del tensor
"""


@pytest.mark.long
def test_a_late_thread_of_the_scripts_gloo_group_does_not_abort_the_exit(cluster):
    cluster.run(cluster.write("train.py", SLOW_GLOO), program=[sys.executable])


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "failure"), [("grpc", "raise ValueError"), ("gloo", "sys.exit(1)")]
)
def test_a_failed_worker_does_not_wait_for_a_call_that_a_busy_peer_has_not_joined(
    cluster, backend, failure
):
    # With no note from a warm worker, the launcher hears nothing before the exit.
    node = cluster.launch("--nproc-per-node=2", "--start-method=spawn", PUPPET)
    busy, failing = cluster.wait_for_generation(1).workers
    for worker in (busy, failing):
        worker.do(f"""
            import torch, elastic
            group = elastic.init(backend={backend!r}).mesh.group()
            group.barrier()
        """)

    failing.do(f"group.all_reduce(torch.ones(1), blocking=False); {failure}")

    assert node.wait() == 1
    assert "first failure: rank 1 " in node.stderr


@pytest.mark.long
def test_a_failed_worker_aborts_its_communicators_and_its_peer_hears_of_a_lost_rank(cluster):
    flags = ("--nproc-per-node=2", "--start-method=spawn")
    node = cluster.launch(*flags, PUPPET, env=strict_device.environment())
    peer, failing = cluster.wait_for_generation(1).workers
    failing.run("""
        import atexit
        # It runs after Elastic's, and keeps the launcher from stopping the peer.
        atexit.register(lambda: (report([event.kind for event in sccl.events]), test.recv(1)))
    """)
    for worker in (peer, failing):
        worker.do("""
            import torch, elastic
            from tests.support.strict_device import sccl
            job = elastic.init()
            job.mesh.group().barrier()
            job.mesh.host_group().barrier()
        """)
    assert peer.ask("job.backend") == "sccl"

    failing.do("raise ValueError")

    assert "abort" in failing.next_report()
    peer.do("job.mesh.host_group().barrier()")
    assert node.wait() == 1
    assert "PeerLostError: in group world, rank 1 has aborted the group" in node.stderr
    assert "first failure: rank 1 " in node.stderr
