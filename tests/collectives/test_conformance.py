"""One suite for every back end, on real ranks. The cases are in `conformance.py`."""

import pytest
import torch

from elastic.frameworks.torch.groups import check_backend
from tests.cluster import PUPPET
from tests.puppet_job import PuppetJob

SCRIPT = f"""
    import runpy
    import torch
    import elastic.frameworks.torch.groups

    runpy.run_path({PUPPET!r})
"""
PRELUDE = "from tests.collectives.conformance import *"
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
    return PuppetJob(cluster, SCRIPT, PRELUDE, *flags, env=env)


class Setup:
    def __init__(self, name, jobs):
        self.backend, self.device, self._transport = SETUPS[name]
        self._jobs = jobs
        # Three is no power of two, and four makes a mesh.
        self.size = 3 if self._transport == "streams" else 4
        if self.device != "cpu":
            self.size = min(4, getattr(torch, self.device).device_count())

    def run(self, case):
        try:
            check_backend(self.backend.partition("-")[0], self.device)
        except ValueError as error:
            if self.device == "cpu":
                raise
            pytest.skip(str(error))
        job = self._jobs.get(start, self.size, self._transport)
        answers = job.ask(f"run({case!r}, {self.backend!r}, {self.device!r})")
        failures = [
            f"rank {rank}: {answer['failure']}"
            for rank, answer in enumerate(answers)
            if "failure" in answer
        ]
        assert not failures, "\n".join(failures)
        return [answer["result"] for answer in answers]


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in SETUPS]
)
def ranks(request, kept_jobs):
    return Setup(request.param, kept_jobs)


@pytest.mark.parametrize(
    "case",
    [
        "every_reduction_of_every_dtype",
        "every_dtype_moves_bit_for_bit",
        "empty_and_single_elements",
        "megabytes",
        "a_nan_wins_and_infinities_compare",
        "in_place_and_unusual_tensors",
        "calls_under_way_together",
        "a_call_does_not_wait_for_a_late_rank",
        "messages_find_their_tags",
        "a_message_needs_only_its_two_ranks",
        "overlapping_groups_on_threads",
        "abort_ends_calls_now_and_later",
        "a_message_that_does_not_fit_is_an_error",
        "a_timeout_names_who_never_came",
        "close_lets_calls_finish",
        "a_bad_call_leaves_the_group_usable",
    ],
)
def test_case(ranks, case):
    ranks.run(case)


def test_a_receive_from_anyone_works_or_is_refused(ranks):
    refusal = ranks.run("receive_from_anyone")[0]

    if ranks.backend.endswith(("nccl", "xccl")) and ranks.size > 2:
        assert "cannot receive from anyone. Name the sender" in refusal
    else:
        assert refusal is None


def test_a_reduction_has_the_same_bits_on_every_rank_and_run(ranks):
    assert len({*ranks.run("hash_of_rounded_sums"), *ranks.run("hash_of_rounded_sums")}) == 1


def test_groups_follow_the_axes_of_the_mesh(ranks):
    everyone = list(range(ranks.size))

    for rank, (tp, dp, pp, both) in enumerate(ranks.run("groups_along_axes")):
        if ranks.size == 4:
            assert (tp, dp) == ([[0, 1], [2, 3]][rank // 2], [[0, 2], [1, 3]][rank % 2])
        else:
            assert (tp, dp) == ([rank], everyone)
        assert (pp, both) == ([rank], everyone)
