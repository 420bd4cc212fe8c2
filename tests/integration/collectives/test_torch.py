"""The `torch.distributed` back end, beside gloo."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.cluster import DEADLINE, PUPPET, Cluster, free_port

SCRIPT = f"""
    import runpy, sys
    import torch
    import torch.distributed.fsdp
    import torch.distributed.optim
    import torch.distributed.pipelining
    import torch.distributed.tensor.parallel

    torch.distributed.init_process_group(sys.argv[1])
    sys.path.insert(0, {str(Path(__file__).parents[3])!r})
    runpy.run_path({PUPPET!r})
"""
TOTAL = """
    import torch, torch.distributed as dist
    dist.init_process_group("grpc")
    dist.all_reduce(total := torch.ones(1))
    print("total", int(total), flush=True)
"""
EXACT = ["collectives", "messages_and_objects", "groups_and_dtensors"]
CLOSE = [
    "training",
    "ddp_beside_forking_loaders",
    "ddp_with_a_hook_that_waits_in_a_callback",
    "pipeline",
]


def start(cluster, backend, *flags, size=4):
    script = cluster.write("train.py", SCRIPT)
    node = cluster.launch(
        *flags or [f"--nproc-per-node={size}"], f"--rdzv-id={cluster.folder}", script, backend
    )
    return node, cluster.wait_for_generation(1).workers


def results(cluster, backend, *flags, cases=(*EXACT, *CLOSE)):
    node, workers = start(cluster, backend, *flags)
    for worker in workers:
        worker.do("from tests.integration.collectives.torch_cases import *")
        for case in cases:
            worker.do(f"report({case}())")
    found = {case: [worker.next_report() for worker in workers] for case in cases}
    # Of gloo only the results count, so nothing waits for its threads to end.
    if backend == "grpc":
        for worker in workers:
            worker.do("dist.destroy_process_group(); sys.exit()")
        assert node.wait() == 0
    return found


@pytest.mark.parametrize(
    "flags",
    [["--nproc-per-node=4"], ["--local-nodes=2", "--nproc-per-node=2"]],
    ids=["one node", "two"],
)
@pytest.mark.long
def test_torchs_own_tools_give_what_they_do_on_gloo(cluster, on_gloo, flags):
    found = results(cluster, "grpc", *flags)

    for case in EXACT:
        assert found[case] == on_gloo[case], case
    for case in CLOSE:
        torch.testing.assert_close(found[case], on_gloo[case], atol=1e-4, rtol=1e-4)


@pytest.mark.full_stack
def test_what_every_releases_gloo_can_do_is_the_same_on_grpc(tmp_path_factory):
    """On torch 2.7's gloo, FSDP2 with replicas fails and torch's own pipeline hangs."""
    found = {}
    for backend in ("gloo", "grpc"):
        with contextlib.closing(Cluster(tmp_path_factory.mktemp(backend))) as cluster:
            found[backend] = results(cluster, backend, cases=EXACT)

    assert found["grpc"] == found["gloo"]


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("gloo"))
    try:
        return results(cluster, "gloo")
    finally:
        cluster.close()


@pytest.mark.long
def test_ddp_names_a_dead_peer_and_a_mismatch_names_the_calls(cluster):
    node, (a, b) = start(cluster, "grpc", size=2)
    for worker in (a, b):
        worker.do("""
            import torch, torch.distributed as dist
            def refusal(call):
                try:
                    call()
                except RuntimeError as error:
                    return str(error)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            group = dist.new_group(group_desc="metrics")
            report(refusal(lambda: dist.all_reduce(torch.ones(2 + dist.get_rank()), group=group)))
        """)
    for text in (a.next_report(), b.next_report()):
        assert "in group metrics, the ranks disagree on call 1:" in text
        assert "rank 0: all_reduce(float32[2], op=sum)\n  rank 1: all_reduce(float32[3]" in text

    node.signal(signal.SIGSTOP)
    b.process.kill()

    text = a.ask("refusal(lambda: model(torch.ones(2)).sum().backward())")
    assert "in group world, rank 1 at 127.0.0.1 has died" in text


@pytest.mark.long
def test_it_needs_no_import_under_elastic_run_even_in_a_new_interpreter(cluster):
    node = cluster.run("--nproc-per-node=2", "--start-method=spawn", cluster.write("a.py", TOTAL))

    assert node.stdout.count("total 2") == 2


@pytest.mark.long
def test_it_needs_one_import_under_torchrun(cluster):
    script = cluster.write("b.py", "\n    import elastic.frameworks.torch" + TOTAL)
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    node = cluster.run(*flags, script, program=[sys.executable, "-m", "torch.distributed.run"])

    assert node.stdout.count("2") == 2


@pytest.mark.long
def test_importing_torch_loads_almost_nothing_of_ours():
    ours = "sorted(m for m in sys.modules if m.split('.')[0] in ('elastic', 'grpc'))"
    script = f"import sys, torch; print(*{ours})"

    for variables, last in [({}, ""), ({"ELASTIC_LAUNCHER": "1"}, " elastic.frameworks.torch")]:
        loaded = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | variables, text=True, timeout=DEADLINE
        )
        always = "elastic elastic.framework elastic.frameworks elastic.frameworks.autoload"
        assert loaded == f"{always}{last}\n"
