"""Repeating a forward pass, to see whether it depends on the passes before it.

One process runs a step's micro-batches one after another, and ranks run them side by side. The
results agree only if what a forward pass changes in the model makes no difference to the next.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.reduction import Reduction
from elastic.runtime.review.operations import TensorOperations, gather
from elastic.runtime.review.replicas import rounding_error

# A constraint with an epsilon, such as w / (norm + 1e-4), moves a weight a little more each time.
# It counts as settled if each move is at most this share of the one before.
_SETTLING = 0.01
# The factor by which weights are moved off their constraints, and the share of an output by which
# that must change it, to be more than the effect of such an epsilon.
_DISTURBANCE = 1.25
_LEAST_EFFECT = 1e-3

_KEEPS_CHANGING = (
    "{} changes again in every forward pass, so it would depend on how the mesh shares out "
    "the passes. Make that change outside forward, once in each step, on every rank."
)
_CHANGES_LATE = (
    "a forward pass changes {} after it has used it, so the first micro-batch of each rank would "
    "see other weights than in one process. Change it before its use, or between steps."
)
_FEEDS_BACK = (
    "a forward pass changes the buffer {} and later outputs depend on it, so each micro-batch "
    "would need those of other ranks to have run first. Keep its module in eval mode during "
    "training, and update the buffer between steps, in the same way on every rank."
)


class Repeatable(Protocol):
    """This rank's first micro-batch. All ranks must repeat theirs equally often."""

    def repeat_forward(self) -> list[Tensor]:
        """Runs the model on it with the same random numbers, and returns the output's tensors."""

    def buffers_kept(self) -> AbstractContextManager[None]:
        """Afterwards the model's buffers are as they were."""


class Rehearsable(Repeatable, Protocol):
    def rehearse(self) -> None:
        """As `repeat_forward`, and then the loss function. Not for a pipeline."""


class BufferSource(Protocol):
    def buffers(self) -> Mapping[str, Tensor]:
        """Returns them by name, less the statistics of the framework's own normalisations."""


class Repeats:
    """Each check returns this rank's problem, or None, and leaves the model as it found it."""

    def __init__(
        self,
        mesh: JobMesh,
        operations: TensorOperations,
        *,
        passes: Repeatable,
        changed: Mapping[Tensor, str],
    ) -> None:
        """`changed` names the parameters that the step's passes have changed on this rank."""
        self._operations = operations
        self._passes = passes
        self._changed = changed
        self._mesh = mesh
        self._device = mesh.trainer.device
        self._saved = self._copies()

    def check_parameters(self) -> str | None:
        """Finds a parameter whose change is not idempotent, or comes only after its use."""
        operations = self._operations
        # The passes have met the constraints already. This breaks them, as a step would.
        for parameter in filter(operations.epsilon, self._changed):
            operations.scale(parameter, _DISTURBANCE)
        values = []
        outputs = []
        with self._passes.buffers_kept():
            for _ in range(3):
                values.append(self._copies())
                outputs.append(self._passes.repeat_forward())
        self._restore()

        before, after_one, after_two = values
        moved = []
        for parameter, name in self._changed.items():
            first_move = operations.distance(after_one[parameter], before[parameter])
            second_move = operations.distance(after_two[parameter], after_one[parameter])
            if second_move > max(rounding_error(operations, parameter), _SETTLING * first_move):
                return _KEEPS_CHANGING.format(name)
            if first_move:
                moved.append(name)
        if moved and self._mesh.data_size > 1 and self._is_first_apart(*outputs):
            return _CHANGES_LATE.format(moved[0])
        return None

    def _is_first_apart(self, *outputs: list[Tensor]) -> bool:
        """Whether the first of three outputs is far from the other two, which agree."""
        operations = self._operations
        for first, second, third in zip(*outputs, strict=False):
            if operations.epsilon(first) and first.shape == second.shape == third.shape:
                noise = operations.distance(second, third) / _SETTLING
                least = _LEAST_EFFECT * operations.magnitude(second)
                rounding = rounding_error(operations, second)
                if operations.distance(first, second) > max(noise, least, rounding):
                    return True
        return False

    def check_buffers(self, model: BufferSource) -> str | None:
        """Finds a buffer whose change alters the next output, as a counter's does not."""
        before = buffer_checksums(self._operations, model)
        with self._passes.buffers_kept():
            first = self._output()
            after = buffer_checksums(self._operations, model)
            second = self._output()
        with self._passes.buffers_kept():
            control = self._output()
        # A running maximum does not move for the same samples, but each rank has its own.
        with self._passes.buffers_kept():
            replaced = self._take_first_ranks_buffers(model)
            borrowed = self._output()
        # An output that differs from the same buffers too says nothing about them.
        if control != first:
            return None
        moved = [name for name in after if after[name] != before.get(name)]
        if moved and second != first:
            return _FEEDS_BACK.format(moved[0])
        if replaced and borrowed != first:
            return _FEEDS_BACK.format(replaced[0])
        return None

    def _take_first_ranks_buffers(self, model: BufferSource) -> list[str]:
        """Overwrites those that differ on ranks with other tokens, and names this rank's."""
        buffers = model.buffers()
        checksums = buffer_checksums(self._operations, model)
        forms = {name: f"{buffer.dtype} {list(buffer.shape)}" for name, buffer in buffers.items()}
        group = self._mesh.group("dp", "sharding", "sp")
        everyone = gather(self._mesh, self._operations, [forms, checksums])
        all_forms = [everyone[rank][0] for rank in group.ranks]
        all_checksums = [everyone[rank][1] for rank in group.ranks]
        replaced = []
        for name in sorted(buffers):
            # A cache has grown with each rank's longest sample.
            if any(theirs.get(name) != forms[name] for theirs in all_forms):
                continue
            if any(theirs[name] != checksums[name] for theirs in all_checksums):
                values = self._operations.copy(buffers[name], self._device)
                group.broadcast(values, 0)
                self._operations.write(buffers[name], values)
            if all_checksums[0][name] != checksums[name]:
                replaced.append(name)
        return replaced

    def _output(self) -> list[int]:
        checksums = self._operations.checksums(self._passes.repeat_forward())
        self._restore()
        return checksums

    def _copies(self) -> dict[Tensor, Tensor]:
        copy = self._operations.copy
        return {parameter: copy(parameter, self._device) for parameter in self._changed}

    def _restore(self) -> None:
        for parameter, values in self._saved.items():
            self._operations.write(parameter, values)


@contextlib.contextmanager
def unreduced(reduction: Reduction) -> Iterator[None]:
    """Around a repeated forward pass, so that a gradient taken inside it starts no reduction."""
    reduction.is_driven = True
    try:
        yield
    finally:
        reduction.is_driven = False


def buffer_checksums(operations: TensorOperations, model: BufferSource) -> dict[str, int]:
    buffers = model.buffers()
    return dict(zip(buffers, operations.checksums(list(buffers.values())), strict=True))
