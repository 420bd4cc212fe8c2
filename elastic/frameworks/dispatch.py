"""`elastic.parallelize` and `elastic.ShardedOptimizer`, which go to their model's framework."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from elastic.errors import TrainingError
from elastic.framework import imported_frameworks, plugin_of
from elastic.frameworks.plugin import ModelPlugin
from elastic.runtime.backend import check_framework
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import ShardedOptimizerBase

Model = TypeVar("Model")

# To a type checker, a `ShardedOptimizer` has whatever the framework's own subclass has.
if TYPE_CHECKING:
    _FrameworkOptimizer = Any
else:
    _FrameworkOptimizer = object


def parallelize(
    model: Model,
    mesh: JobMesh,
    *,
    plan: Mapping[str, Any] | None = None,
    shard_parameters: bool = False,
    weights: str | os.PathLike[str] | None = None,
    expert_capacity: float | None = None,
    check_plan: bool = True,
) -> Model:
    """Shards the model over the mesh in place, and returns it. All ranks call, with one model."""
    framework = _framework_of(model, "elastic.parallelize", next_argument="job.mesh")
    if isinstance(mesh, JobMesh):
        check_framework(framework, mesh.backend)
    own_parallelize = _plugin(framework).parallelizer()
    own_parallelize(
        model,
        mesh,
        plan=plan,
        shard_parameters=shard_parameters,
        weights=weights,
        expert_capacity=expert_capacity,
        check_plan=check_plan,
    )
    return model


class ShardedOptimizer(ShardedOptimizerBase, _FrameworkOptimizer):  # type: ignore[misc]
    """`ShardedOptimizer(model, optimizers, *, stage=2, max_grad_norm=None, elementwise=None)`

    Runs the user's optimizers on this rank's shard of the parameters. It changes them: their groups
    hold the shards from then on. The object that is made is of the framework's own subclass.
    """

    framework: str | None = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.framework is not None:
            return object.__new__(cls)
        model = arguments[0] if arguments else keywords.get("model")
        framework = _framework_of(
            model, "ShardedOptimizer", next_argument="an optimizer or a list of them"
        )
        return object.__new__(_subclass(cast(Any, cls), framework))


@functools.cache
def _subclass(requested: type, framework: str) -> type:
    own = _plugin(framework).sharded_optimizer_class()
    if requested is ShardedOptimizer:
        return own
    # A user's subclass could not name the framework's as its base.
    return type(requested.__name__, (requested, own), {"__module__": requested.__module__})


def _framework_of(model: object, caller: str, *, next_argument: str) -> str:
    for name in imported_frameworks():
        if _plugin(name).is_model(model):
            return name
    raise TrainingError(
        f"{caller} takes a torch.nn.Module or a paddle.nn.Layer, and then {next_argument}. The "
        f"model given is a {type(model).__name__}."
    )


def _plugin(framework: str) -> ModelPlugin:
    return cast(ModelPlugin, plugin_of(framework))
