"""The conformance suite, with torch's tensors on the CPU. `tests/gpu` has it on devices."""

import pytest

from tests.integration.collectives.suite import PRELUDE, Ranks, Suite
from tests.support.cluster import PUPPET
from tests.support.puppet_job import PuppetJob

SCRIPT = f"""
    import runpy
    import torch
    import elastic.frameworks.torch.distributed.groups

    runpy.run_path({PUPPET!r})
"""
# The back end, and the transport of grpc.
SETUPS = {
    "grpc-shared-memory": ("grpc", "shared"),
    "gloo": ("gloo", "shared"),
    "gloo-as-nccl": ("gloo-as-nccl", "shared"),
    "grpc-streams": ("grpc", "streams"),
    "gloo-as-xccl": ("gloo-as-xccl", "streams"),
    "grpc-mixed": ("grpc", "mixed"),
}
# `test_algorithms` and `test_torch` cover these transports too, and XCCL shares NCCL's code.
LONG = ("grpc-streams", "grpc-mixed", "gloo-as-xccl")


def start(cluster, size, transport="shared"):
    nodes = 2 if transport == "mixed" else 1
    flags = [f"--nproc-per-node={size // nodes}", *[f"--local-nodes={nodes}"] * (nodes > 1)]
    env = {"ELASTIC_TRANSPORT": "grpc" if transport == "streams" else None}
    env["TEST_TENSORS"] = "tests.integration.collectives.on_torch"
    return PuppetJob(cluster, SCRIPT, f"import torch; {PRELUDE}", *flags, env=env)


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in SETUPS]
)
def ranks(request, kept_jobs):
    backend, transport = SETUPS[request.param]
    # Three is no power of two, and four makes a mesh.
    size = 3 if transport == "streams" else 4
    job = kept_jobs.get(start, size, transport)
    return Ranks(job, backend, "cpu")


class TestTorch(Suite):
    pass
