"""Distributed training on machines that come and go."""

import importlib

# Not `typing`'s, which the launcher's helpers would then wait for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from elastic import checkpoint
    from elastic.checkpoint.values import PerRank

__all__ = ["PerRank", "checkpoint"]


def __getattr__(name: str) -> object:
    """Late, since the launcher needs none of it."""
    if name == "checkpoint":
        return importlib.import_module("elastic.checkpoint")
    if name == "PerRank":
        return importlib.import_module("elastic.checkpoint.values").PerRank
    raise AttributeError(f"module 'elastic' has no attribute {name!r}")
