"""What may happen while a snapshot is read from the strict device. Each case runs in a worker.

The device raises for a write to what another stream is still reading.
"""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import elastic
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.sync import RankSync, SingleRank
from elastic.frameworks.torch.state.tensors import local_of, local_tensor
from elastic.net.address import AgentAddress
from elastic.snapshot.client.agent import BufferGrant
from elastic.snapshot.client.finite import FiniteChecker
from elastic.snapshot.client.writer import SnapshotWriter
from elastic.snapshot.metadata import Location
from tests.support import strict_device
from tests.support.cluster import DEADLINE

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Snapshots:
    """Takes a model's, and stands in for the agent."""

    def __init__(self, model):
        self.model = model
        self.sealed = []
        self.checker = FiniteChecker(is_on=True)
        self._writer = SnapshotWriter(
            self,
            rank=0,
            nodes=[0],
            peers=[AgentAddress("agent", "localhost", 0)],
            locations=[Location()],
            guard=self.checker,
        )
        sync = RankSync(SingleRank(), "plan", DEADLINE)
        self._writer.make_plan(FlatState({"model": model}), sync, is_leaving=False, replicas=0)

    def acquire_buffer(self, *, size, mapped, **_):
        if mapped:
            return BufferGrant(0, None, [0])
        self._fd = os.memfd_create("snapshot")
        os.ftruncate(self._fd, size)
        return BufferGrant(0, os.dup(self._fd), [])

    def seal(self, part, _):
        self.sealed.append(os.pread(self._fd, part.size, 0))

    @contextlib.contextmanager
    def taking(self, *, is_kept=True, may_be_retaken=True):
        """The copy is under way for the whole block, since the device ends none unasked."""
        tensors = self.model.state_dict().values()
        before = [local_of(tensor).cpu().numpy().tobytes() for tensor in tensors]
        may_poll = threading.Event()
        self.checker._executor.submit(may_poll.wait)
        self.sealed.clear()
        self._writer.forget_last_part()
        try:
            with strict_device.recording() as self.record:
                self._writer.take(
                    FlatState({"model": self.model}),
                    generators=b"",
                    snapshot=None,
                    progress=None,
                    to_save=False,
                    base=None,
                    may_be_retaken=may_be_retaken,
                )
            yield
        finally:
            may_poll.set()
        assert self._writer.check.result(DEADLINE).is_stale != is_kept
        assert len(self.sealed) == is_kept
        assert all(tensor in part for part in self.sealed for tensor in before)


def linear(device="strict"):
    return nn.Linear(8, 8).to(device)


@case
def the_copy_is_pinned_and_training_does_not_wait():
    snapshots = Snapshots(linear())
    with snapshots.taking():
        assert snapshots.record.bytes("to_host", "pageable") == 0
        assert snapshots.record.waits_from("elastic") == []


@case
def an_optimizers_step_waits():
    model = linear()
    with Snapshots(model).taking():
        model(torch.ones(2, 8, device="strict")).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()


@case
def a_change_through_data_waits():
    model = linear()
    with Snapshots(model).taking():
        model.weight.data.neg_()


@case
def so_does_one_to_a_dtensor():
    model = linear()
    mesh = init_device_mesh("strict", (1,))
    model.weight = nn.Parameter(DTensor.from_local(model.weight.detach(), mesh, [Shard(0)]))
    with Snapshots(model).taking():
        model.weight.data.neg_()


@case
def training_waits_also_if_data_was_taken_on_a_side_stream():
    model = linear()
    with Snapshots(model).taking(), torch.no_grad():
        with torch.Stream("strict"):
            _ = model.bias.data
        model.weight.neg_()


@case
def running_statistics_are_copied_before_the_next_pass():
    model = nn.BatchNorm1d(8).to("strict")
    with Snapshots(model).taking():
        # As a pass does. The device does not see that write, which is not in the op's schema.
        model.running_var.add_(1)


@case
def a_snapshot_that_cannot_be_retaken_is_copied_before_any_change():
    model = linear()
    with Snapshots(model).taking(may_be_retaken=False), torch.no_grad():
        model.weight.neg_()


@case
def a_change_that_keeps_the_norm_spoils_one_snapshot_only():
    model = linear()
    snapshots = Snapshots(model)
    for is_kept in (False, True, True):
        with (
            mock.patch.dict(os.environ, STRICT_DEVICE_FAULT="races"),
            snapshots.taking(is_kept=is_kept),
            torch.no_grad(),
        ):
            model.weight.neg_()


@case
def helper_threads_leave_the_first_device_alone():
    model = linear("strict:1")
    snapshots = Snapshots(model)
    with snapshots.taking():
        pass
    memory = local_tensor(model.weight, is_buffer=False).memory
    with ThreadPoolExecutor(1) as loader:
        loader.submit(memory.write, lambda out: out.fill(1)).result()
        threads = (snapshots.checker._executor, loader)
        current = [own.submit(torch.accelerator.current_device_index).result() for own in threads]
    assert current == [1, 1]


@case
def a_load_gives_its_pinned_memory_back():
    state = {"model": linear()}
    elastic.checkpoint.save(state, "saved")
    waits_before = []
    with (
        strict_device.recording() as record,
        # As a build for CUDA has it.
        mock.patch("torch._C._host_emptyCache", create=True) as empty_cache,
    ):
        empty_cache.side_effect = lambda: waits_before.append(len(record.waits_from("elastic")))
        elastic.checkpoint.load("saved", into=state)
    # A block that the device has yet to read would be kept.
    assert waits_before == [1]
