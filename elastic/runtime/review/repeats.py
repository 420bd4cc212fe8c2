"""Repeating a forward pass, to see whether it depends on the passes before it.

One process runs a step's micro-batches one after another, and ranks run them side by side. The
results agree only if what a forward pass changes in the model makes no difference to the next.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.reduction import Reduction
from elastic.runtime.review.operations import TensorOperations
from elastic.runtime.review.replicas import rounding_error

# A constraint with an epsilon, such as w / (norm + 1e-4), moves a weight a little more each time.
# It counts as settled if each move is at most this share of the one before.
_SETTLING = 0.01

_KEEPS_CHANGING = (
    "{} changes again in every forward pass, so it would depend on how many micro-batches each "
    "rank runs. Make that change outside forward, once in each step, on every rank."
)
_FEEDS_BACK = (
    "the buffer {} changes in every forward pass and the output depends on it, so each "
    "micro-batch would need those of other ranks to have run first. Keep its module in eval mode "
    "during forward_backward, and update the buffer between steps, in the same way on every rank."
)


class Repeatable(Protocol):
    """This rank's first micro-batch. All ranks must repeat theirs equally often."""

    def repeat_forward(self) -> list[Tensor]:
        """Runs the model on it with the same random numbers, and returns the output's tensors."""

    def buffers_kept(self) -> AbstractContextManager[None]:
        """Afterwards the model's buffers are as they were."""


class BufferSource(Protocol):
    def buffers(self) -> Mapping[str, Tensor]:
        """Returns them by name, less the statistics of the framework's own normalisations."""


class Repeats:
    """Each check returns this rank's problem, or None, and leaves the model as it found it."""

    def __init__(
        self,
        operations: TensorOperations,
        passes: Repeatable,
        changed: Mapping[Tensor, str],
        device: Any,
    ) -> None:
        """`changed` names the parameters that the step's passes have changed on this rank."""
        self._operations = operations
        self._passes = passes
        self._changed = changed
        self._device = device
        self._saved = self._copies()

    def check_parameters(self) -> str | None:
        """Finds a parameter whose change is not idempotent."""
        with self._passes.buffers_kept():
            self._passes.repeat_forward()
            after_one = self._copies()
            self._passes.repeat_forward()
        problem = None
        for parameter, name in self._changed.items():
            first_move = self._operations.distance(after_one[parameter], self._saved[parameter])
            second_move = self._operations.distance(parameter, after_one[parameter])
            rounding = rounding_error(self._operations, parameter)
            if second_move > max(rounding, _SETTLING * first_move):
                problem = problem or _KEEPS_CHANGING.format(name)
        self._restore()
        return problem

    def check_buffers(self, model: BufferSource) -> str | None:
        """Finds a buffer whose change alters the next output, as a counter's does not."""
        before = buffer_checksums(self._operations, model)
        with self._passes.buffers_kept():
            first = self._output()
            after = buffer_checksums(self._operations, model)
            second = self._output()
        with self._passes.buffers_kept():
            control = self._output()
        moved = [name for name in after if after[name] != before.get(name)]
        # An output that differs from the same buffers too says nothing about them.
        if moved and second != first and control == first:
            return _FEEDS_BACK.format(moved[0])
        return None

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
