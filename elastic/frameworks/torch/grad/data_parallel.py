"""Putting a model on the mesh whole, for data parallelism: a plain one, or under DDP or FSDP2."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.errors import TrainingError
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.parallel import fsdp
from elastic.frameworks.torch.state import modules, tensors
from elastic.runtime.backend import check_framework
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sync import check_has_no_strangers, check_needs_no_cuts
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout


def check_is_module(model: object, mesh: JobMesh) -> None:
    if not isinstance(model, nn.Module):
        raise TrainingError(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    check_framework("torch", mesh.backend)


def grad_sync_of(model: nn.Module, mesh: JobMesh) -> TorchGradSync:
    check_is_module(model, mesh)
    named = {parameter: name for name, parameter in modules.named_parameters(model)}
    found = TorchGradSync.find(model)
    if found is None or (not found.parallel_context and not found.specs.keys() >= named.keys()):
        found = wrap_data_parallel(model, named, mesh)
    check_has_no_strangers(named, found.specs)
    if found.wrapper is None:
        wrappers = (it for it in model.modules() if isinstance(it, DistributedDataParallel))
        found.wrapper = next(wrappers, None)
    if found.wrapper and found.parallel_context:
        raise TrainingError("elastic.parallelize does DDP's work too. Leave DDP out.")
    return found


def broadcast_from_rank_0(tensor: Tensor, mesh: JobMesh) -> None:
    if mesh.sizes.world_size > 1:
        with torch.no_grad():
            mesh.group().broadcast(tensor.data, 0)


def wrap_data_parallel(model: nn.Module, named: dict[Tensor, str], mesh: JobMesh) -> TorchGradSync:
    check_needs_no_cuts(mesh)
    whole = Layout(Grid.of_mesh(mesh.sizes))
    device = mesh.backend.device
    specs = {}
    for number, (parameter, name) in enumerate(named.items()):
        if parameter.device.type != device.type:
            raise TrainingError(
                f"{name} is on {parameter.device}, and the job runs on {device}. Use "
                "elastic.parallelize(model, job.mesh), or model.to(job.device)."
            )
        shape = tuple(parameter.shape)
        if layout := tensors.local_tensor(parameter, is_buffer=False).layout:
            if len(layout.grid.ranks) < mesh.data_size:
                raise TrainingError(
                    f"{name} is a DTensor on only some of the ranks, so its gradient cannot be "
                    "reduced here. Use FSDP2 over all of them, or elastic.parallelize."
                )
            specs[parameter] = ParamSpec(number, shape, layout, None, is_fully_sharded=True)
        else:
            broadcast_from_rank_0(parameter, mesh)
            specs[parameter] = ParamSpec(number, shape, whole, 1 / mesh.data_size)
    for buffer in model.buffers():
        if tensors.local_of(buffer) is buffer and buffer.device.type == device.type:
            broadcast_from_rank_0(buffer, mesh)
    fsdp.share_hooks(model)
    while inner := modules.wrapped(model):
        model = model.get_submodule(inner)
    return TorchGradSync(model, mesh, specs, len(specs))
