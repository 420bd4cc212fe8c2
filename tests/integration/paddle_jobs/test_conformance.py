"""The conformance suite, with Paddle's tensors. `xccl` is Paddle's own group, over a plug-in."""

import pytest

from elastic.frameworks.paddle import devices
from tests.integration.collectives.suite import PRELUDE, Ranks, Suite
from tests.integration.paddle_jobs import forked_ranks, plugin
from tests.support.cluster import PUPPET
from tests.support.puppet_job import PuppetJob

SCRIPT = f"""
    import runpy
    import paddle
    import elastic.frameworks.paddle.distributed.groups

    runpy.run_path({PUPPET!r})
"""
SETUPS = {
    "grpc": ("grpc", "cpu"),
    "grpc-on-a-device": ("grpc", plugin.KIND),
    "xccl": ("xccl", plugin.KIND),
    "xccl-as-bkcl": ("xccl-as-bkcl", plugin.KIND),
    "gpu-nccl": ("nccl", "gpu"),
    "gpu-grpc-cuda": ("grpc", "gpu"),
    "gpu-bkcl": ("bkcl", "xpu"),
    "gpu-grpc-xpu": ("grpc", "xpu"),
    # Last, since each of its groups leaves two threads behind that poll.
    "gloo": ("gloo", "cpu"),
}


TENSORS = {"TEST_TENSORS": "tests.integration.paddle_jobs.on_paddle"}


def start(cluster, size, **env):
    return PuppetJob(cluster, SCRIPT, PRELUDE, f"--nproc-per-node={size}", env=TENSORS | env)


def start_on_the_plugin(cluster):
    return forked_ranks.start(cluster, PRELUDE, **TENSORS)


@pytest.fixture(params=SETUPS)
def ranks(request, kept_jobs):
    backend, device = SETUPS[request.param]
    if not request.param.startswith("gpu-"):
        job = kept_jobs.get(start_on_the_plugin)
    elif devices.count(device):
        job = kept_jobs.get(start, min(devices.count(device), 4))
    else:
        pytest.skip(f"Paddle finds no {device} device")
    return Ranks(job, backend, device)


@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        ("grpc", "calls_under_way_together"),
        ("grpc-on-a-device", "calls_under_way_together"),
        ("xccl-as-bkcl", "receive_from_anyone"),
        ("xccl", "calls_under_way_together"),
        ("xccl", "a_nan_wins_and_infinities_compare"),
        ("xccl", "in_place"),
        ("xccl", "unusual_tensors"),
        ("xccl", "a_call_does_not_wait_for_a_late_rank"),
        ("xccl", "abort_ends_calls_now_and_later"),
        ("xccl", "a_message_that_does_not_fit_is_an_error"),
        ("xccl", "a_timeout_names_who_never_came"),
        ("xccl", "a_bad_call_leaves_the_group_usable"),
        ("gloo", "groups_along_axes"),
        ("gloo", "a_message_needs_only_its_two_ranks"),
    ],
    indirect=["ranks"],
)
def test_a_sample_of_the_suite(ranks, case):
    ranks.run(case)


@pytest.mark.long
class TestPaddle(Suite):
    pass
