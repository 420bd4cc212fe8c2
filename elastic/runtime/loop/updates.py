"""Finds out whether a step or an epoch had trained by the time a `break` left it."""

import logging
from collections.abc import Hashable

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.devices import samples_of
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import UnsupportedError
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)

_SAMPLED_TENSORS = 32

# The frameworks set it in each optimizer's step, and `forward_backward` does.
_has_trained = False


def note_training(*_: object) -> None:
    """Records an update. It is an optimizer's hook."""
    global _has_trained
    _has_trained = True


class UpdateDetector:
    """Detects an update from the optimizers' hooks, or else from a sample of the state."""

    def __init__(self, mesh: JobMesh, state: object) -> None:
        self._mesh = mesh
        self._state = state
        self._may_update_by_hand = state is not None
        self._sample: Hashable = None
        mesh.backend.watch_optimizers()

    def reset(self) -> None:
        """Begins a step or an epoch."""
        global _has_trained
        if _has_trained and self._sample is not None:
            # The hooks see this script's updates, so sampling can stop.
            self._may_update_by_hand = False
        _has_trained = False
        if self._may_update_by_hand:
            self._sample = self._take_sample()

    def has_changed(self) -> bool:
        """Returns whether the script has trained since `reset`."""
        if _has_trained:
            return True
        return self._may_update_by_hand and self._take_sample() != self._sample

    def _take_sample(self) -> Hashable:
        """Samples the state, for a script whose updates show in no optimizer's hook."""
        try:
            flat = FlatState(self._state, self._mesh.rank, self._mesh.sizes.world_size)
            tensors = dict(list(flat.tensors.items())[-_SAMPLED_TENSORS:])
            return tuple(samples_of(tensors).values()) or repr(flat.values)
        except (CheckpointError, UnsupportedError) as error:
            # A lazy module has no values yet, and a snapshot names whatever else is wrong.
            log.debug("the state cannot be sampled: %s", error)
            return ()
