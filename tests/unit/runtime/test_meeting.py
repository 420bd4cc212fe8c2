"""Which differences between ranks are refused, and on which rank, over torch's own store."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch.distributed as dist

from elastic.errors import DeviceError, MismatchError, TrainingError
from elastic.membership import Membership
from elastic.runtime.meeting import Setup, meet
from tests.support.cluster import DEADLINE

GPU = Setup("torch", "2.9.1+cu128", "cuda", "H100", "nccl", "2.27.5", "nccl", lambda: "")
CPU = Setup("torch", "2.9.1+cu128", "cpu", "", "grpc", "", "grpc", lambda: "no driver")
NEWER = replace(GPU, version="2.10.0+cu128")


def errors_of(setups, *, folders=(), generation=1, meshes=("dp",)):
    store = dist.HashStore()

    def join(rank):
        scratch = str(folders[rank]) if rank < len(folders) else ""
        member = Membership(rank, len(setups), generation=generation, scratch=scratch)
        mesh = meshes[rank % len(meshes)]
        meet(store, setups[rank], member=member, mesh=mesh, timeout=DEADLINE)

    with ThreadPoolExecutor(len(setups)) as pool:
        return [future.exception() for future in [pool.submit(join, r) for r in range(len(setups))]]


def kinds(errors):
    return [type(error) for error in errors]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"device": "xpu", "library": "xccl"}, "device xpu"),
        ({"library": "grpc"}, "back end grpc"),
        ({"default_group": "gloo"}, "default process group gloo"),
        ({"version": "2.10.0"}, "framework torch 2.10"),
        ({"library_version": "2.28.3"}, "back end version 2.28.3"),
    ],
)
def test_the_odd_one_out_is_named_even_if_it_is_rank_0(change, named):
    errors = errors_of([replace(GPU, **change), GPU, GPU])

    assert kinds(errors) == [MismatchError, TrainingError, TrainingError]
    for error in errors:
        assert str(error).startswith("rank 0 on ") and f"has the {named}," in str(error)


def test_another_mesh_is_named():
    _, error = errors_of([GPU, GPU], meshes=("dp=2", "tp=2"))

    assert "has the mesh tp=2," in str(error)


@pytest.mark.parametrize("change", [{"device_model": "A100"}, {"version": "2.9.0+cu126"}])
def test_another_model_or_patch_release_trains_with_one_warning(caplog, change):
    with caplog.at_level(logging.WARNING):
        assert errors_of([GPU, replace(GPU, **change)]) == [None, None]

    (message,) = caplog.messages
    assert next(iter(change.values())) in message


def test_ranks_without_a_device_are_at_fault_though_they_are_the_most():
    errors = errors_of([CPU, CPU, GPU])

    assert kinds(errors) == [DeviceError, DeviceError, TrainingError]
    assert "no driver" in str(errors[0])


@pytest.mark.parametrize(("member", "new"), [(GPU, NEWER), (CPU, GPU)])
def test_newcomers_do_not_outvote_a_node_that_has_trained(tmp_path, member, new):
    errors_of([member], folders=[tmp_path], meshes=["dp=1"])

    errors = errors_of([new, new, member], folders=["", "", tmp_path], generation=2)

    assert kinds(errors) == [MismatchError, MismatchError, TrainingError]


def test_all_nodes_may_be_upgraded_together_but_not_lose_their_devices(tmp_path):
    errors_of([GPU], folders=[tmp_path])

    assert errors_of([NEWER, NEWER], folders=[tmp_path], generation=2) == [None, None]
    assert kinds(errors_of([CPU], folders=[tmp_path], generation=3)) == [DeviceError]
