"""torch's implementation of `Backend`, which documents each method."""

import contextlib
import logging
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from elastic import descriptors, membership
from elastic.collectives.grpc.group import DEFAULT_TIMEOUT
from elastic.collectives.world import BACKENDS, choose_backend
from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat, devices, transfers
from elastic.frameworks.torch.compile import sharing
from elastic.frameworks.torch.distributed import gloo_threads, vendor
from elastic.frameworks.torch.distributed.groups import check_backend
from elastic.frameworks.torch.optim import step_hooks
from elastic.frameworks.torch.parallel import meta_changes
from elastic.frameworks.torch.parallel.framework import TorchFramework
from elastic.frameworks.torch.review.live_objects import LEAVES
from elastic.frameworks.torch.state.export import TorchStateDicts
from elastic.frameworks.torch.training import batches, loaders, passes, step_batches
from elastic.mesh import MeshSpec
from elastic.runtime import meeting
from elastic.runtime.backend import Collate, LossFunction, WeightFunction
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.updates import note_training
from elastic.runtime.meeting import Meet, Setup
from elastic.runtime.monitor.flight_recorder import Recorder
from elastic.runtime.review.bare_models import BareModels
from elastic.runtime.review.loop_norms import LoopNorms
from elastic.sharding.grid import Grid

log = logging.getLogger(__name__)

# torch's stubs lack the stores.
_dist: Any = dist
# Whether this rank has compared its set-up with the others', which all do once.
_has_met = False


def start(library: str, device: Any, timeout: float, meet: Meet) -> "TorchBackend":
    """Chooses the device and the library of collectives, and joins the job."""
    global _has_met
    if problem := _compat.problem("elastic.init()"):
        raise TrainingError(problem)
    if dist.is_initialized() and library == "auto" and dist.get_backend() in BACKENDS:
        library = dist.get_backend()
    device = devices.choose(device, library)
    try:
        library = choose_backend(library, str(device), "torch")
        check_backend(library, str(device))
    except ValueError as error:
        raise TrainingError(str(error)) from None
    store = _open_store(timedelta(seconds=timeout))
    if not _has_met:
        meet(store, _describe(library, device))
    _has_met = True
    sharing.report_compilations()
    loaders.watch_loaders()
    return TorchBackend(library, device, timeout, store)


def meet_before_gloo(store: Any) -> None:
    """Meets the ranks that wait in `elastic.init`, as one whose script is making a gloo group."""
    global _has_met
    if not _has_met:
        member = membership.current()
        mesh = MeshSpec.parse(member.mesh).resolve(member.world_size)
        setup = _describe("gloo", torch.device("cpu"))
        described = mesh.describe() if mesh else member.mesh
        meeting.meet(store, setup, member=member, mesh=described, timeout=DEFAULT_TIMEOUT)
    _has_met = True


class TorchBackend:
    """Trains with torch, on the script's default process group or on one of its own."""

    framework = "torch"
    describe_loader = staticmethod(loaders.describe_loader)
    own_pass = staticmethod(step_batches.own_pass)
    framework_type = TorchFramework
    loop_norms = staticmethod(partial(LoopNorms, leaves=LEAVES))
    bare_models = staticmethod(partial(BareModels, leaves=LEAVES))
    prepare_loader = staticmethod(batches.prepare_loader)
    evaluator = passes.TorchEvaluator
    state_dicts = TorchStateDicts()

    def __init__(self, library: str, device: torch.device, timeout: float, store: Any) -> None:
        self.library = library
        self.device = device
        self.timeout = timeout
        self._groups: dict[tuple[int, ...], Any] = {}
        self._is_aborted = False
        meta_changes.start_counting()
        self._owns_default_group = not dist.is_initialized()
        if self._owns_default_group:
            _init_default_group(library, store, timedelta(seconds=timeout))
        else:
            log.debug("using the script's own default process group")
        self.store = _dist.PrefixStore("elastic", _compat.default_store())

    def load(
        self, dataset: Any, collate: Collate | None, steps: Iterable[list[MicroBatch]], loaders: int
    ) -> Generator[list[LoadedMicroBatch], None, None]:
        pin_memory = loaders > 0 and transfers.is_asynchronous(self.device)
        return batches.load(dataset, collate, steps, loaders, pin_memory=pin_memory)

    def forward_backward(
        self,
        mesh: JobMesh,
        model: Any,
        loaded: list[LoadedMicroBatch],
        *,
        loss_fn: LossFunction | None,
        weight: WeightFunction | None,
        scaler: Any,
    ) -> torch.Tensor:
        with contextlib.ExitStack() as stack:
            if mesh.sizes.world_size > 1 and "accelerate.scheduler" in sys.modules:
                # Late, since Accelerate need not be installed.
                from elastic.frameworks.hugging_face import accelerate_loop

                stack.enter_context(accelerate_loop.running_passes(model))
            return passes.forward_backward(
                mesh, model, loaded, loss_fn=loss_fn, weight=weight, scaler=scaler
            )

    @staticmethod
    def reduces_gradients(value: object) -> bool:
        if not isinstance(value, nn.Module):
            return False
        return any(
            isinstance(module, nn.parallel.DistributedDataParallel)
            or _compat.is_fully_sharded(module)
            for module in value.modules()
        )

    @staticmethod
    def watch_optimizers() -> None:
        step_hooks.after_step(note_training)

    def share_communicator(self, ranks: Sequence[int], name: str) -> None:
        # The script's own default group, whose library the others get, may have another.
        libraries = dist.get_backend_config().split(",")
        if f"{self.device.type}:{self.library}" in libraries:
            vendor.shared_groups[self.library, tuple(ranks)] = self.process_group(ranks, name)

    def process_group(self, ranks: Sequence[int], name: str) -> Any:
        members = tuple(ranks)
        if len(members) == dist.get_world_size():
            return dist.group.WORLD
        if members not in self._groups:
            timeout = timedelta(seconds=self.timeout)
            # torch names such a group by how many there are, so all ranks must make equally many.
            with _default_group_unbound():
                self._groups[members] = dist.new_group(
                    list(ranks), timeout, use_local_synchronization=True, group_desc=name
                )
        return self._groups[members]

    def device_mesh(self, grid: Grid, axes: Sequence[str]) -> DeviceMesh:
        rank = dist.get_rank()
        groups = []
        for axis in axes:
            name = f"{axis} of experts" if "ep" in grid.names and axis == "sharding" else axis
            groups.append(self.process_group(grid.through(rank, [axis]).ranks, name))
        ranks = torch.tensor(grid.through(rank, axes).ranks, device="cpu")
        ranks = ranks.view([grid.size_of(axis) for axis in axes])
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(axes))

    def call_recorder(self) -> Recorder:
        # Late, since only a worker that has an agent needs it.
        from elastic.frameworks.torch.distributed import flight_recorder

        return flight_recorder

    def abort(self) -> None:
        self._is_aborted = True
        vendor.abort_process_groups()

    def close(self) -> None:
        # After an abort, destroying a communicator would wait for the other ranks.
        if self._owns_default_group and dist.is_initialized() and not self._is_aborted:
            dist.destroy_process_group()
        gloo_threads.wait_until_idle()


@contextlib.contextmanager
def _default_group_unbound() -> Iterator[None]:
    """Hides the `device_id` that a script has given to `init_process_group`.

    With one, torch splits each new group off the default group's communicator. That takes all
    ranks of the job at once, and device memory even for a group of one.
    """
    default = _dist.group.WORLD
    device = default.bound_device_id
    default.bound_device_id = None
    try:
        yield
    finally:
        default.bound_device_id = device


def _describe(library: str, device: torch.device) -> Setup:
    nccl: Any = torch.cuda.nccl
    return Setup(
        framework="torch",
        version=str(torch.__version__),
        device=device.type,
        device_model=devices.model_of(device),
        library=library,
        library_version=".".join(map(str, nccl.version())) if library == "nccl" else "",
        default_group=str(dist.get_backend()) if dist.is_initialized() else library,
        why_no_device=devices.why_no_device,
    )


def _open_store(timeout: timedelta) -> Any:
    """Returns the job's store with no prefix, whether or not the script has made a group on it."""
    if dist.is_initialized():
        store = _compat.default_store()
        while isinstance(store, _dist.PrefixStore):
            store = store.underlying_store
        return store
    member = membership.current()
    if member.world_size == 1:
        return _dist.HashStore()
    if member.rank == 0:
        # It serves the store, if its launcher does not.
        descriptors.make_room_for(member.world_size)
    store, _, _ = next(_dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return store


def _init_default_group(library: str, store: Any, timeout: timedelta) -> None:
    member = membership.current()
    dist.init_process_group(
        library,
        timeout=timeout,
        # With torch's own prefix, for ranks on which the script has made the group.
        store=_dist.PrefixStore("default_pg", store),
        rank=member.rank if member.world_size > 1 else 0,
        world_size=member.world_size,
    )
