"""Keeps right the totals that all stages' gradients are in, such as `clip_grad_norm_`'s result.

A pipeline stage with no gradient takes no part in one, so it is sent the result. And a script that
was written for stage-local norms must not sum one over the stages again.
"""

import itertools
import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from elastic.collectives.group import Group, Tensor
from elastic.errors import TrainingError
from elastic.runtime.barrier import poll
from elastic.runtime.job_mesh import JobMesh

NEEDS_ALL_RANKS = (
    "on {} a norm over the model's gradients needs every rank, and the others have not joined in. "
    "Take it on all ranks, and keep only the printing under `if rank == 0`."
)
# A total is known by its value, which any copy has too. A script that sums one does so from its
# first step on, and in a long run some other number would match by chance.
_MAX_CHECKED_SUMS = 32
_TOLERANCE = 1e-6
_TOLERANCE_IN_16_BITS = 2**-7

_serial_numbers = itertools.count()


class ModelTotals:
    """Records the totals that a script takes between one model's passes and the next."""

    # Of the model whose passes have ended last, if a rank has only some of its parameters.
    latest: ClassVar["ModelTotals | None"] = None

    def __init__(self, mesh: JobMesh, ranks_with_gradients: Sequence[int]) -> None:
        """Becomes the `latest`. Every rank makes one."""
        self.mesh = mesh
        self.ranks_with_gradients = ranks_with_gradients
        self.has_idle_ranks = 0 < len(ranks_with_gradients) < mesh.sizes.world_size
        # Whether the total that is being taken will be sent to the idle ranks.
        self.is_broadcasting = False
        self._serial_number = next(_serial_numbers)
        self._call_numbers = itertools.count()
        self._values: list[float] = []
        self._checked_sums: int = ModelTotals.latest._checked_sums if ModelTotals.latest else 0
        ModelTotals.latest = self
        Group.check_sum = check_sum

    def record(self, total: float) -> None:
        """Notes a total that the script has been given."""
        self._values.append(total)

    def broadcast_norm(
        self,
        take_norm: Callable[[], Tensor],
        from_received: Callable[[float], Tensor],
        *,
        has_gradients: bool,
    ) -> Tensor:
        """Returns `take_norm()`, or on an idle rank `from_received` of the other ranks' result.

        Every rank calls it in place of the framework's function for a norm of several tensors.
        `has_gradients` is whether those include gradients of any model on the mesh.
        """
        if not self.has_idle_ranks:
            return take_norm()
        key = f"model totals/{next(self._call_numbers)}"
        if self.mesh.rank not in self.ranks_with_gradients:
            total = None if has_gradients else self._receive(key)
            return take_norm() if total is None else from_received(total)

        recorded = len(self._values)
        self.is_broadcasting = True
        try:
            norm = take_norm()
        finally:
            self.is_broadcasting = False
        if self.mesh.rank == self.ranks_with_gradients[0]:
            # None says that it was a norm of other tensors.
            total = self._values[-1] if len(self._values) > recorded else None
            self.mesh.backend.store.set(key, json.dumps([self._serial_number, total]))
        return norm

    def check_sum(self, ranks: Collection[int], tensor: Tensor) -> None:
        """Raises if the tensor is a total, its square or its root, and the ranks span stages."""
        is_scalar = math.prod(tensor.shape) == 1
        if not (self._values and self._checked_sums < _MAX_CHECKED_SUMS and is_scalar):
            return
        if not self._spans_stages(ranks):
            return
        self._checked_sums += 1
        value = tensor.item()
        if not (isinstance(value, float) and 0 < value < math.inf):
            return
        tolerance = _TOLERANCE_IN_16_BITS if "16" in str(tensor.dtype) else _TOLERANCE
        for total in self._values:
            forms = (total * total, total, abs(total) ** 0.5)
            if any(math.isclose(value, form, rel_tol=tolerance) for form in forms):
                raise TrainingError(
                    "this norm is the whole model's already, so summing it over the pipeline "
                    "stages would count each gradient several times. Leave that all-reduce out."
                )

    def _spans_stages(self, ranks: Collection[int]) -> bool:
        """Returns whether the ranks are all stages of one replica of the model."""
        if self.mesh.pp == 1:
            return False
        stages = set(self.mesh.world.ranks_along("pp"))
        replica = set(self.mesh.world.ranks_along("pp", "sp", "tp"))
        return stages <= set(ranks) <= replica

    def _receive(self, key: str) -> float | None:
        store = self.mesh.backend.store

        # The keys are used again after the next passes, which need this rank.
        def is_current() -> bool:
            if not store.check([key]):
                return False
            serial_number, _ = json.loads(store.get(key))
            return bool(serial_number == self._serial_number)

        if not poll(is_current, pollers=self.mesh.sizes.world_size):
            raise TrainingError(NEEDS_ALL_RANKS.format(self.mesh))
        _, total = json.loads(store.get(key))
        if total is None:
            return None
        self.record(total)
        return float(total)


def check_sum(ranks: Collection[int], tensor: Tensor) -> None:
    """Raises if an all-reduce is about to sum one of the latest totals over those ranks."""
    if ModelTotals.latest:
        ModelTotals.latest.check_sum(ranks, tensor)
