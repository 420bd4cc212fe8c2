"""torch, as a job sees it."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import register_optimizer_step_post_hook

from elastic import descriptors, membership
from elastic.collectives.world import BACKENDS, choose_backend
from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.compile import sharing
from elastic.frameworks.torch.distributed.groups import check_backend
from elastic.frameworks.torch.parallel import meta_changes
from elastic.frameworks.torch.state.export import TorchStateDicts
from elastic.frameworks.torch.training import batches, loaders, step, step_batches
from elastic.frameworks.torch.training.evaluator import TorchEvaluator
from elastic.runtime.backend import LoadedMicroBatch, LossFunction, WeightFunction
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.updates import note_training
from elastic.runtime.monitor.flight_recorder import Recorder
from elastic.sharding.grid import Grid

_dist: Any = dist


class TorchBackend:
    framework = "torch"
    load = staticmethod(batches.load)
    describe_loader = staticmethod(loaders.describe_loader)
    own_pass = staticmethod(step_batches.own_pass)
    prepare_loader = staticmethod(batches.prepare_loader)
    evaluator = TorchEvaluator
    state_dicts = TorchStateDicts()

    def __init__(self, backend: str, device: torch.device, timeout: float) -> None:
        self.library = backend
        self.device = device
        self._timeout = timedelta(seconds=timeout)
        self.timeout = timeout
        self._groups: dict[str, Any] = {}
        meta_changes.start_counting()
        member = membership.current()
        self._owns_default_group = not dist.is_initialized()
        if self._owns_default_group and member.world_size == 1:
            alone = {"store": _dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(backend, timeout=self._timeout, **alone)
        elif self._owns_default_group:
            if member.rank == 0:
                # It serves the store, if its launcher does not.
                descriptors.make_room_for(member.world_size)
            dist.init_process_group(backend, timeout=self._timeout)
        self.store = _dist.PrefixStore("elastic", _compat.default_store())

    def forward_backward(
        self,
        mesh: JobMesh,
        model: Any,
        batches: list[LoadedMicroBatch],
        loss_fn: LossFunction | None,
        weight: WeightFunction | None,
        scaler: Any,
    ) -> torch.Tensor:
        with contextlib.ExitStack() as stack:
            if mesh.sizes.world_size > 1 and "accelerate.scheduler" in sys.modules:
                # Late, since Accelerate need not be installed.
                from elastic.frameworks.hugging_face import accelerate_loop

                stack.enter_context(accelerate_loop.running_passes(model))
            return step.forward_backward(mesh, model, batches, loss_fn, weight, scaler)

    @staticmethod
    @functools.cache
    def watch_optimizers() -> None:
        register_optimizer_step_post_hook(note_training)

    def process_group(self, ranks: Sequence[int], name: str) -> Any:
        if name not in self._groups:
            # torch names such a group by how many there are, so all ranks must make equally many.
            self._groups[name] = dist.new_group(
                list(ranks), self._timeout, use_local_synchronization=True, group_desc=name
            )
        return self._groups[name]

    def device_mesh(self, grid: Grid, axes: Sequence[str]) -> DeviceMesh:
        rank = dist.get_rank()
        groups = []
        for axis in axes:
            # What experts leave of an axis is another group than the axis.
            name = f"{axis} of experts" if "ep" in grid.names and axis == "sharding" else axis
            groups.append(self.process_group(grid.through(rank, [axis]).ranks, name))
        ranks = torch.tensor(grid.through(rank, axes).ranks, device="cpu")
        ranks = ranks.view([grid.size_of(axis) for axis in axes])
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(axes))

    def call_recorder(self) -> Recorder:
        # Late, since only a worker that has an agent needs it.
        from elastic.frameworks.torch.distributed import flight_recorder

        return flight_recorder

    def close(self) -> None:
        if self._owns_default_group and dist.is_initialized():
            dist.destroy_process_group()


def start(backend: str, device: Any, timeout: float) -> TorchBackend:
    if problem := _compat.problem("elastic.init()"):
        raise TrainingError(problem)
    if dist.is_initialized() and backend == "auto" and dist.get_backend() in BACKENDS:
        backend = dist.get_backend()
    try:
        chosen = _choose_device(device, backend)
        backend = choose_backend(backend, str(chosen))
        check_backend(backend, str(chosen))
    except ValueError as error:
        raise TrainingError(str(error)) from None
    if chosen.type != "cpu":
        torch.accelerator.set_device_index(chosen.index)
    sharing.watch()
    loaders.watch_loaders()
    return TorchBackend(backend, chosen, timeout)


def _choose_device(given: Any, backend: str) -> torch.device:
    if given is None:
        found = torch.accelerator.is_available() and backend != "gloo"
        given = torch.accelerator.current_accelerator() if found else "cpu"
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise ValueError(f"torch knows no device {given!r}. Use cpu, cuda or xpu.") from None
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, membership.current().local_rank or 0)
