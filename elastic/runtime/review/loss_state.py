"""Finding a loss function that depends on its own earlier calls, as by a running centre.

Each rank calls it only for its own micro-batches. Most that change something only keep metrics, so
one that does is called again, to see whether the change makes a difference to the loss.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from elastic.collectives.group import Tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.review.operations import TensorOperations
from elastic.runtime.review.repeats import Rehearsable

# A larger tensor is a dataset.
_MOST_ELEMENTS = 1 << 26
_FEEDS_BACK = (
    "loss_fn changes {}, and later losses depend on its earlier calls, so each micro-batch would "
    "need those of other ranks to have run first. Only read such state in loss_fn, and update it "
    "between steps, in the same way on every rank."
)


class LossState:
    """What one call of the loss function has changed."""

    def __init__(self, mesh: JobMesh, operations: TensorOperations, passes: Rehearsable) -> None:
        self.changed: list[str] = []
        self._device = mesh.backend.device
        self._operations = operations
        self._passes = passes
        self._written: list[Tensor] = []

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Around that call."""
        objects = self._passes.loss_objects()
        before = self._look(objects)
        yield
        for key, (value, checksum) in self._look(objects).items():
            if key in before and before[key][1] != checksum:
                self.changed.append(key[1])
                if value is before[key][0]:
                    self._written.append(value)

    def check(self, constrained: Sequence[Tensor]) -> str | None:
        """Returns this rank's problem. `constrained` are the parameters that the passes change.

        Every rank calls it.
        """
        written = set(self._written)
        # A constraint with an epsilon moves its weight a little in each pass.
        by_model = [parameter for parameter in constrained if parameter not in written]
        with self._values_kept(self._written), self._passes.buffers_kept():
            with self._values_kept(by_model), self._passes.generators_kept():
                first = self._result()
            with self._values_kept(by_model):
                second = self._result()
        with self._values_kept([*self._written, *by_model]), self._passes.buffers_kept():
            control = self._result()
        # A result that differs from the same state too says nothing about it.
        if self.changed and control == first != second:
            return _FEEDS_BACK.format(" and ".join(self.changed[:3]))
        return None

    def _result(self) -> list[int]:
        return self._operations.checksums(self._passes.rehearse())

    def _look(self, objects: ObjectState) -> dict[tuple[int, str], tuple[Tensor, object]]:
        """Returns each variable's value, and something that changes with it."""
        found: dict[tuple[int, str], tuple[Tensor, object]] = {}
        tensors = {}
        for key, value in objects.numbers_and_tensors():
            if value is None or isinstance(value, int | float):
                found[key] = value, repr(value)
            elif math.prod(value.shape) <= _MOST_ELEMENTS:
                tensors[key] = value
        checksums = self._operations.checksums(list(tensors.values()))
        return found | dict(
            zip(tensors, zip(tensors.values(), checksums, strict=True), strict=True)
        )

    @contextlib.contextmanager
    def _values_kept(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        copies = [self._operations.copy(tensor, self._device) for tensor in tensors]
        yield
        for tensor, values in zip(tensors, copies, strict=True):
            self._operations.write(tensor, values)
