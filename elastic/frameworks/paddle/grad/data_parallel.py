"""Sets a model up for data parallelism alone: a plain one, or one under `DataParallel`."""

import logging

from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, devices, views
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.state import layers
from elastic.runtime.backend import check_framework
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sync import check_is_data_parallel, check_no_new_parameters
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout

log = logging.getLogger(__name__)


def grad_sync_of(model: nn.Layer, mesh: JobMesh) -> PaddleGradSync:
    """Returns the model's `GradSync`. A model that has none is set up for data parallelism."""
    check_is_layer(model, mesh)
    names = {parameter: name for name, parameter in model.named_parameters()}
    grad_sync = PaddleGradSync.find(model)
    if grad_sync is None or not grad_sync.covers(names):
        grad_sync = wrap_data_parallel(model, names, mesh)
    check_no_new_parameters(names, grad_sync.specs)
    for layer in model.sublayers(include_self=True):
        if _compat.wrapped_attribute(layer):
            grad_sync.take_over(layer)
    return grad_sync


def wrap_data_parallel(model: nn.Layer, names: dict[Tensor, str], mesh: JobMesh) -> PaddleGradSync:
    """Gives every rank rank 0's weights and buffers, and attaches a `GradSync`."""
    check_is_data_parallel(mesh)
    log.debug("setting up %s for data parallelism on %s", type(model).__name__, mesh)
    replicated = Layout(Grid.of_mesh(mesh.sizes))
    device = mesh.backend.device
    for parameter, name in names.items():
        _check_is_plain(parameter, name, device)
    specs = {}
    for number, parameter in enumerate(names):
        views.pack(parameter)
        broadcast_from_rank_0(parameter, mesh)
        shape = tuple(parameter.shape)
        specs[parameter] = ParamSpec(number, shape, replicated, scale=1 / mesh.data_size)
    for buffer in model.buffers():
        if _compat.has_memory(buffer) and devices.device_of(buffer) == device:
            broadcast_from_rank_0(buffer, mesh)
    return PaddleGradSync(layers.unwrapped(model), mesh, specs, num_params=len(specs))


def check_is_layer(model: object, mesh: JobMesh) -> None:
    """Raises unless both the model and the job are Paddle's."""
    if not isinstance(model, nn.Layer):
        raise TrainingError(
            f"the model must be a paddle.nn.Layer, not a {type(model).__name__}. For another "
            "framework's, give elastic.init its framework=."
        )
    check_framework("paddle", mesh.backend)


def broadcast_from_rank_0(tensor: Tensor, mesh: JobMesh) -> None:
    """Gives the tensor rank 0's values on every rank."""
    if mesh.sizes.world_size > 1:
        mesh.group().broadcast(tensor.detach(), 0)


def _check_is_plain(parameter: Tensor, name: str, device: str) -> None:
    """Raises unless the parameter is whole, has values, and is on the job's device."""
    if parameter.is_dist() or getattr(parameter, "is_distributed", False):
        raise TrainingError(
            f"Paddle has sharded {name} itself, so its gradient cannot be reduced here. Call "
            "backward and step yourself, or give elastic.parallelize a model for one device."
        )
    if not _compat.has_memory(parameter):
        raise TrainingError(
            f"{name} has no values yet. Pass the model through elastic.parallelize(model, "
            "job.mesh), or make it outside LazyGuard."
        )
    actual = devices.device_of(parameter)
    if actual != device:
        raise TrainingError(
            f"{name} is on {actual}, and the job runs on {device}. Make the model after "
            "elastic.init(), or use model.to(job.device)."
        )
