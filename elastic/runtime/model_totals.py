"""Totals that all pipeline stages' gradients are in, such as the result of `clip_grad_norm_`.

A stage with no gradient takes no part in one, so it is told the result. And a script that was
written for stage-local norms must not sum one over the stages again.
"""

import itertools
import json
import math
from collections.abc import Callable, Collection, Sequence

from elastic.collectives.group import Group, Tensor
from elastic.runtime.barrier import poll
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh

NEEDS_ALL_RANKS = (
    "on {} a norm over the model's gradients needs every rank, and the others have not joined in. "
    "Take it on all ranks, and keep only the printing under `if rank == 0`."
)
# A total is known by its value, which any copy has too. A script that sums one does so from its
# first step on, and in a long run some other number would match by chance.
_CHECKED_SUMS = 32
_TOLERANCE = 1e-6
_TOLERANCE_IN_16_BITS = 2**-7
_serial_numbers = itertools.count()


class ModelTotals:
    """Those taken between one model's passes and the next."""

    # Of the model whose passes have ended last, if a rank has only some of its parameters.
    latest: "ModelTotals | None" = None

    def __init__(self, mesh: JobMesh, ranks_with_gradients: Sequence[int]) -> None:
        """Every rank makes it."""
        self.mesh = mesh
        self.ranks_with_gradients = ranks_with_gradients
        self.has_idle_ranks = 0 < len(ranks_with_gradients) < mesh.sizes.world_size
        # Whether the total that is being taken will reach those ranks.
        self.is_sharing = False
        self._serial_number = next(_serial_numbers)
        self._calls = itertools.count()
        self._values: list[float] = []
        self._checks: int = ModelTotals.latest._checks if ModelTotals.latest else 0
        ModelTotals.latest = self
        Group.check_sum = check_sum

    def note(self, total: float) -> None:
        self._values.append(total)

    def share(
        self, take_norm: Callable[[], Tensor], adopt: Callable[[float], Tensor], *, has_own: bool
    ) -> Tensor:
        """Returns `take_norm()`, or on a rank with no gradient what `adopt` makes of the others'.

        Every rank calls it in place of the framework's function for a norm of several tensors.
        `has_own` is whether those include gradients of any model on the mesh.
        """
        if not self.has_idle_ranks:
            return take_norm()
        key = f"model totals/{next(self._calls)}"
        if self.mesh.rank not in self.ranks_with_gradients:
            total = None if has_own else self._receive(key)
            return take_norm() if total is None else adopt(total)
        known = len(self._values)
        self.is_sharing = True
        try:
            norm = take_norm()
        finally:
            self.is_sharing = False
        if self.mesh.rank == self.ranks_with_gradients[0]:
            # It may also be a norm of other tensors.
            total = self._values[-1] if len(self._values) > known else None
            self.mesh.trainer.store.set(key, json.dumps([self._serial_number, total]))
        return norm

    def check_sum(self, ranks: Collection[int], tensor: Tensor) -> None:
        if not self._values or self._checks >= _CHECKED_SUMS or math.prod(tensor.shape) != 1:
            return
        along = self.mesh.world.ranks_along
        if self.mesh.pp == 1 or not {*along("pp")} <= {*ranks} <= {*along("pp", "sp", "tp")}:
            return
        self._checks += 1
        value = tensor.item()
        if not (isinstance(value, float) and 0 < value < math.inf):
            return
        tolerance = _TOLERANCE_IN_16_BITS if "16" in str(tensor.dtype) else _TOLERANCE
        forms = [
            form for total in self._values for form in (total * total, total, abs(total) ** 0.5)
        ]
        if any(math.isclose(value, form, rel_tol=tolerance) for form in forms):
            raise TrainingError(
                "this norm is the whole model's already, so summing it over the pipeline stages "
                "would count each gradient several times. Leave that all-reduce out."
            )

    def _receive(self, key: str) -> float | None:
        store = self.mesh.trainer.store

        # The keys are used again after the next passes, which need this rank.
        def is_current() -> bool:
            return bool(store.check([key]) and json.loads(store.get(key))[0] == self._serial_number)

        if not poll(is_current, pollers=self.mesh.sizes.world_size):
            raise TrainingError(NEEDS_ALL_RANKS.format(self.mesh))
        total: float | None = json.loads(store.get(key))[1]
        if total is not None:
            self.note(total)
        return total


def check_sum(ranks: Collection[int], tensor: Tensor) -> None:
    """Ahead of an all-reduce that sums the tensor over those ranks. Refuses a total."""
    if ModelTotals.latest:
        ModelTotals.latest.check_sum(ranks, tensor)
