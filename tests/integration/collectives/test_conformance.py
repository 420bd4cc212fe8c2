"""The conformance suite, with torch's tensors."""

import pytest
import torch

from elastic.frameworks.torch.distributed.groups import check_backend
from tests.integration.collectives.suite import PRELUDE, Ranks, Suite
from tests.support.cluster import PUPPET
from tests.support.puppet_job import PuppetJob

SCRIPT = f"""
    import runpy
    import torch
    import elastic.frameworks.torch.distributed.groups

    runpy.run_path({PUPPET!r})
"""
# The back end, the device, and the transport of grpc.
SETUPS = {
    "grpc-shared-memory": ("grpc", "cpu", "shared"),
    "gloo": ("gloo", "cpu", "shared"),
    "gloo-as-nccl": ("gloo-as-nccl", "cpu", "shared"),
    "grpc-streams": ("grpc", "cpu", "streams"),
    "gloo-as-xccl": ("gloo-as-xccl", "cpu", "streams"),
    "grpc-mixed": ("grpc", "cpu", "mixed"),
    "gpu-nccl": ("nccl", "cuda", "shared"),
    "gpu-grpc-cuda": ("grpc", "cuda", "shared"),
    "gpu-xccl": ("xccl", "xpu", "shared"),
    "gpu-grpc-xpu": ("grpc", "xpu", "shared"),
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
    backend, device, transport = SETUPS[request.param]
    try:
        check_backend(backend.partition("-")[0], device)
    except ValueError as error:
        if device == "cpu":
            raise
        pytest.skip(str(error))
    # Three is no power of two, and four makes a mesh.
    size = 3 if transport == "streams" else 4
    if device != "cpu":
        size = min(4, getattr(torch, device).device_count())
    job = kept_jobs.get(start, size, transport)
    return Ranks(job, backend, device)


class TestTorch(Suite):
    pass
