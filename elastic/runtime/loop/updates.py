"""Whether a step or an epoch that a `break` has left had trained by then."""

import contextlib
from collections.abc import Hashable

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import UnsupportedError
from elastic.runtime.job_mesh import JobMesh

_SAMPLED_TENSORS = 32

# The frameworks set it in each optimizer's step, and `forward_backward` does.
has_trained = False


def note_training(*_: object) -> None:
    global has_trained
    has_trained = True


class UpdateMeter:
    def __init__(self, mesh: JobMesh, state: object) -> None:
        self._mesh = mesh
        self._state = state
        self._trains_by_hand = state is not None
        self._sample: Hashable = None
        mesh.backend.watch_optimizers()

    def reset(self) -> None:
        global has_trained
        if has_trained and self._sample is not None:
            self._trains_by_hand = False
        has_trained = False
        if self._trains_by_hand:
            self._sample = self._take_sample()

    def has_changed(self) -> bool:
        """Returns whether the script has trained since `reset`."""
        if has_trained:
            return True
        return self._trains_by_hand and self._take_sample() != self._sample

    def _take_sample(self) -> Hashable:
        """For a script with no optimizer, which shows only in its values."""
        # A lazy module has none yet, and a snapshot names whatever else is wrong.
        with contextlib.suppress(CheckpointError, UnsupportedError):
            glance = FlatState(self._state, self._mesh.rank, self._mesh.sizes.world_size)
            memories = list(glance.tensors.values())[-_SAMPLED_TENSORS:]
            return tuple(memory.sample() for memory in memories) or repr(glance.values)
        return ()
