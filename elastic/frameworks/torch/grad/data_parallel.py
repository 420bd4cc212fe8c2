"""Sets a model up for data parallelism alone: a plain one, or one under DDP or FSDP2."""

import logging

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.errors import TrainingError
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.parallel import fsdp
from elastic.frameworks.torch.state import modules, tensors
from elastic.runtime.backend import check_framework
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sync import check_is_data_parallel, check_no_new_parameters
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout

log = logging.getLogger(__name__)


def grad_sync_of(model: nn.Module, mesh: JobMesh) -> TorchGradSync:
    """Returns the model's `GradSync`. A model that has none is set up for data parallelism."""
    check_is_module(model, mesh)
    names = {parameter: name for name, parameter in modules.named_parameters(model)}
    grad_sync = TorchGradSync.find(model)
    if grad_sync is None or not grad_sync.covers(names):
        grad_sync = wrap_data_parallel(model, names, mesh)
    check_no_new_parameters(names, grad_sync.specs)
    if grad_sync.wrapper is None:
        grad_sync.wrapper = _find_ddp(model)
    if grad_sync.wrapper and grad_sync.parallel_context:
        raise TrainingError("elastic.parallelize does DDP's work too. Leave DDP out.")
    return grad_sync


def wrap_data_parallel(model: nn.Module, names: dict[Tensor, str], mesh: JobMesh) -> TorchGradSync:
    """Gives every rank rank 0's weights and buffers, and attaches a `GradSync`, as DDP would."""
    check_is_data_parallel(mesh)
    log.debug("setting up %s for data parallelism on %s", type(model).__name__, mesh)
    replicated = Layout(Grid.of_mesh(mesh.sizes))
    device = mesh.backend.device
    specs = {}
    for number, (parameter, name) in enumerate(names.items()):
        if parameter.device.type != device.type:
            raise TrainingError(
                f"{name} is on {parameter.device}, and the job runs on {device}. Use "
                "elastic.parallelize(model, job.mesh), or model.to(job.device)."
            )
        shape = tuple(parameter.shape)
        layout = tensors.local_tensor(parameter, is_buffer=False).layout
        if layout is None:
            broadcast_from_rank_0(parameter, mesh)
            specs[parameter] = ParamSpec(number, shape, replicated, scale=1 / mesh.data_size)
        elif len(layout.grid.ranks) >= mesh.data_size:
            specs[parameter] = ParamSpec(number, shape, layout, scale=None, is_fully_sharded=True)
        else:
            raise TrainingError(
                f"{name} is a DTensor on only some of the ranks, so its gradient cannot be "
                "reduced here. Use FSDP2 over all of them, or elastic.parallelize."
            )
    for buffer in model.buffers():
        if tensors.local_of(buffer) is buffer and buffer.device.type == device.type:
            broadcast_from_rank_0(buffer, mesh)
    fsdp.share_hooks(model)
    while inner := modules.wrapped(model):
        model = model.get_submodule(inner)
    return TorchGradSync(model, mesh, specs, num_params=len(specs))


def check_is_module(model: object, mesh: JobMesh) -> None:
    """Raises unless both the model and the job are torch's."""
    if not isinstance(model, nn.Module):
        raise TrainingError(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    check_framework("torch", mesh.backend)


def broadcast_from_rank_0(tensor: Tensor, mesh: JobMesh) -> None:
    """Gives the tensor rank 0's values on every rank."""
    if mesh.sizes.world_size > 1:
        with torch.no_grad():
            mesh.group().broadcast(tensor.data, 0)


def _find_ddp(model: nn.Module) -> DistributedDataParallel | None:
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return module
    return None
