"""`elastic.parallelize` and `elastic.ShardedOptimizer`, which go to their model's framework."""

import functools
import importlib
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from elastic.errors import TrainingError
from elastic.runtime.backend import check_framework
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import ShardedOptimizerBase

Model = TypeVar("Model")

# To a type checker it has whatever the framework's own subclass has.
if TYPE_CHECKING:
    _Either = Any
else:
    _Either = object

_MODELS = {"torch": "Module", "paddle": "Layer"}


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
    """Changes the model in place, and returns it. Every rank calls it, with the same model."""
    framework = _framework_of(model, "elastic.parallelize", "job.mesh")
    if isinstance(mesh, JobMesh):
        check_framework(framework, mesh.backend)
    _module(framework, "parallel.parallelize").parallelize(
        model,
        mesh,
        plan=plan,
        shard_parameters=shard_parameters,
        weights=weights,
        expert_capacity=expert_capacity,
        check_plan=check_plan,
    )
    return model


class ShardedOptimizer(ShardedOptimizerBase, _Either):  # type: ignore[misc]
    """`ShardedOptimizer(model, optimizers, *, stage=2, max_grad_norm=None, elementwise=None)`

    Runs the user's optimizers on this rank's share of the parameters. It changes them: their groups
    hold the shares from then on. What is made is of the framework's own subclass.
    """

    framework: str | None = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.framework is None:
            model = arguments[0] if arguments else keywords.get("model")
            framework = _framework_of(model, "ShardedOptimizer", "an optimizer or a list of them")
            asked: Any = cls
            return object.__new__(_subclass(asked, framework))
        return object.__new__(cls)


@functools.cache
def _subclass(asked: type, framework: str) -> type:
    own: type = _module(framework, "optim.sharded").ShardedOptimizer
    if asked is ShardedOptimizer:
        return own
    # A user's subclass could not name the framework's as its base.
    return type(asked.__name__, (asked, own), {"__module__": asked.__module__})


def _framework_of(model: object, caller: str, then: str) -> str:
    for name, kind in _MODELS.items():
        if name in sys.modules and isinstance(model, getattr(sys.modules[name].nn, kind)):
            return name
    raise TrainingError(
        f"{caller} takes a torch.nn.Module or a paddle.nn.Layer, and then {then}. The model given "
        f"is a {type(model).__name__}."
    )


def _module(framework: str, name: str) -> ModuleType:
    return importlib.import_module(f"elastic.frameworks.{framework}.{name}")
