"""Refuses a model that trains over `step.batches` while nothing reduces its gradients.

The script may reduce them by hand, so only weights that come to differ between ranks are refused.
"""

import weakref
from typing import ClassVar

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.recovery.state.contents import StateContents
from elastic.runtime.review.forward_changes import is_thorough
from elastic.runtime.review.leaves import LeafRegistry
from elastic.runtime.review.operations import combined, gather

_DIFFERS = (
    "a model that trains over step.batches has other weights on rank {} than on rank 0. Nothing "
    "reduces its gradients, so each rank would train on its own micro-batches alone. Give it to "
    "elastic.parallelize, or use step.forward_backward."
)


class BareModels:
    """Compares the parameters that have got gradients of one rank's micro-batches alone."""

    # Of the loop whose step is under way.
    current: ClassVar["BareModels | None"] = None

    def __init__(self, mesh: JobMesh, state: object, leaves: LeafRegistry) -> None:
        self._mesh = mesh
        self._state = state
        self._leaves = leaves
        # Each with its checksum before its first update. None until the script's first passes.
        self._parameters: list[tuple[weakref.ref[Tensor], int]] | None = None
        self._is_needed = True
        self._steps = 0

    def after_own_passes(self) -> None:
        """Finds them, after the first loop over `step.batches` that has run backward."""
        if self._parameters is not None:
            return
        # A script that keeps something for each rank may mean its weights to differ.
        is_per_rank = bool(StateContents(self._state).per_rank)
        found = [] if is_per_rank else self._leaves.unreduced_parameters()
        references = map(self._leaves.objects.reference_type, found)
        checksums = self._leaves.operations.checksums(found)
        self._parameters = list(zip(references, checksums, strict=True))

    def end_step(self) -> None:
        """Raises if the ranks have updated them differently. Every rank calls it."""
        if self._parameters is None or not self._is_needed:
            return
        self._steps += 1
        if not is_thorough(self._steps - 1):
            return
        operations = self._leaves.operations
        changed = []
        for reference, before in self._parameters:
            parameter = reference()
            now = before if parameter is None else operations.checksums([parameter])[0]
            if now != before:
                changed.append(now)
        own = (bool(self._parameters), combined(sorted(changed)))
        has_any, checksums = zip(*gather(self._mesh, own), strict=True)
        self._is_needed = any(has_any)
        for rank, checksum in enumerate(checksums):
            if checksum != checksums[0]:
                raise TrainingError(_DIFFERS.format(rank))
