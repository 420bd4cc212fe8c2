"""Putting a model on the mesh whole, for data parallelism: a plain one, or under `DataParallel`."""

from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, devices, views
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.state import layers
from elastic.runtime.backend import check_framework
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sync import check_has_no_strangers, check_needs_no_cuts
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout


def check_is_layer(model: object, mesh: JobMesh) -> None:
    if not isinstance(model, nn.Layer):
        raise TrainingError(
            f"the model must be a paddle.nn.Layer, not a {type(model).__name__}. For another "
            "framework's, give elastic.init its framework=."
        )
    check_framework("paddle", mesh.backend)


def grad_sync_of(model: nn.Layer, mesh: JobMesh) -> PaddleGradSync:
    check_is_layer(model, mesh)
    named = {parameter: name for name, parameter in model.named_parameters()}
    found = PaddleGradSync.find(model)
    if found is None or (not found.parallel_context and not found.specs.keys() >= named.keys()):
        found = wrap_data_parallel(model, named, mesh)
    check_has_no_strangers(named, found.specs)
    for wrapper in filter(_compat.wrapped_attribute, model.sublayers(include_self=True)):
        found.take_over(wrapper)
    return found


def broadcast_from_rank_0(tensor: Tensor, mesh: JobMesh) -> None:
    if mesh.sizes.world_size > 1:
        mesh.group().broadcast(tensor.detach(), 0)


def wrap_data_parallel(model: nn.Layer, named: dict[Tensor, str], mesh: JobMesh) -> PaddleGradSync:
    check_needs_no_cuts(mesh)
    whole = Layout(Grid.of_mesh(mesh.sizes))
    device = mesh.backend.device
    for parameter, name in named.items():
        _check_is_plain(parameter, name, device)
    specs = {}
    for number, parameter in enumerate(named):
        views.pack(parameter)
        broadcast_from_rank_0(parameter, mesh)
        specs[parameter] = ParamSpec(number, tuple(parameter.shape), whole, 1 / mesh.data_size)
    for buffer in model.buffers():
        if _compat.has_memory(buffer) and devices.device_of(buffer) == device:
            broadcast_from_rank_0(buffer, mesh)
    return PaddleGradSync(layers.unwrapped(model), mesh, specs, len(specs))


def _check_is_plain(parameter: Tensor, name: str, device: str) -> None:
    if parameter.is_dist() or getattr(parameter, "is_distributed", False):
        raise TrainingError(
            f"Paddle has cut {name} itself, so its gradient cannot be reduced here. Call backward "
            "and step yourself, or give elastic.parallelize a model for one device."
        )
    if not _compat.has_memory(parameter):
        raise TrainingError(
            f"{name} has no values yet. Pass the model through elastic.parallelize(model, "
            "job.mesh), or make it outside LazyGuard."
        )
    if (found := devices.device_of(parameter)) != device:
        raise TrainingError(
            f"{name} is on {found}, and the job runs on {device}. Make the model after "
            "elastic.init(), or use model.to(job.device)."
        )
