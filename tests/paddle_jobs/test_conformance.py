"""The conformance suite, with Paddle's tensors. `xccl` is Paddle's own group, over a plug-in."""

import pytest

from tests.cluster import PUPPET
from tests.collectives.suite import PRELUDE, Ranks, Suite
from tests.paddle_jobs import plugin
from tests.puppet_job import PuppetJob

SCRIPT = f"""
    import runpy
    import paddle
    import elastic.frameworks.paddle.groups

    runpy.run_path({PUPPET!r})
"""
SETUPS = {
    "xccl": ("xccl", plugin.KIND),
    "gloo": ("gloo", "cpu"),
    "grpc": ("grpc", "cpu"),
    "grpc-on-a-device": ("grpc", plugin.KIND),
    "xccl-as-bkcl": ("xccl-as-bkcl", plugin.KIND),
}
LONG = ()


def start(cluster, size):
    env = {"TEST_TENSORS": "tests.paddle_jobs.on_paddle", **plugin.build(cluster.folder)}
    return PuppetJob(cluster, SCRIPT, PRELUDE, f"--nproc-per-node={size}", env=env)


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in SETUPS]
)
def ranks(request, kept_jobs):
    backend, device = SETUPS[request.param]
    return Ranks(kept_jobs.get(start, 4), backend, device, backend.endswith(("grpc", "bkcl")))


class TestPaddle(Suite):
    pass
