"""Everything that the core asks of a framework. To add one, implement `Plugin`.

The parts are declared in the layers that call them. A plugin imports this module only for the type
checker, and imports each of its own parts on first use, so that a process loads what it needs.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from elastic.checkpoint.state.tensors import CheckpointPlugin
from elastic.collectives.world import GroupPlugin
from elastic.framework import ProcessPlugin
from elastic.runtime.backend import BackendPlugin
from elastic.runtime.recovery.state.contents import ContentsPlugin
from elastic.runtime.recovery.state.rng import RngPlugin


class ModelPlugin(Protocol):
    """What `elastic.parallelize` and `elastic.ShardedOptimizer` ask of a framework."""

    def is_model(self, value: object) -> bool:
        """Returns whether the value is one of this framework's models."""

    def parallelizer(self) -> Callable[..., object]:
        """Returns the framework's own `elastic.parallelize`."""

    def sharded_optimizer_class(self) -> type:
        """Returns the framework's subclass of `elastic.ShardedOptimizer`."""


# Only there is `ProcessPlugin` a protocol.
if TYPE_CHECKING:

    class Plugin(
        ProcessPlugin,  # The fork server: seeds, and the store.
        GroupPlugin,  # Collectives: groups that carry the framework's tensors.
        CheckpointPlugin,  # Checkpoints and snapshots: reading and writing tensors.
        ContentsPlugin,  # Recovery: the parameters, optimizers and gradients in a state.
        RngPlugin,  # Recovery: the global random generators.
        BackendPlugin,  # `elastic.init`: the `Backend` that trains.
        ModelPlugin,
        Protocol,
    ):
        """A framework's module `plugin`."""
