"""Distributed training on machines that come and go."""

import importlib

from elastic import framework

# Not `typing`'s, which the launcher's helpers would then wait for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from elastic import checkpoint
    from elastic.checkpoint.state.values import PerRank
    from elastic.errors import TrainingError
    from elastic.frameworks.dispatch import ShardedOptimizer, parallelize
    from elastic.frameworks.hugging_face.attach import attach
    from elastic.frameworks.plugin import Plugin
    from elastic.runtime.job import init

__all__ = [
    "PerRank",
    "ShardedOptimizer",
    "TrainingError",
    "attach",
    "checkpoint",
    "init",
    "parallelize",
]

_HOMES = {
    "PerRank": "elastic.checkpoint.state.values",
    "ShardedOptimizer": "elastic.frameworks.dispatch",
    "TrainingError": "elastic.errors",
    "attach": "elastic.frameworks.hugging_face.attach",
    "init": "elastic.runtime.job",
    "parallelize": "elastic.frameworks.dispatch",
}


def _load_torch_plugin() -> "Plugin":
    from elastic.frameworks.torch import plugin

    return plugin


def _load_paddle_plugin() -> "Plugin":
    from elastic.frameworks.paddle import plugin

    return plugin


framework.register("torch", _load_torch_plugin)
framework.register("paddle", _load_paddle_plugin)


def __getattr__(name: str) -> object:
    """Imports a public name on first use, since the launcher needs none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'elastic' has no attribute {name!r}")
    # A script must be able to catch what this raises.
    if name != "TrainingError":
        _check_dependencies()
    if name == "checkpoint":
        return importlib.import_module("elastic.checkpoint")
    return getattr(importlib.import_module(_HOMES[name]), name)


def _check_dependencies() -> None:
    from elastic.versions import dependency_problem

    if problem := dependency_problem():
        from elastic.errors import TrainingError
        from elastic.runtime.excepthook import show_without_traceback

        show_without_traceback()
        raise TrainingError(problem)
