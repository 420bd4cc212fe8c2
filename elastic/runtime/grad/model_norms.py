"""Norms over the gradients of a model of which a rank has only some parameters, or parts of them.

A script takes such a norm in two steps: one number for each gradient, and then one of them all.
The first needs the ranks that tp, ep or FSDP2 have cut the parameter over. The second needs the
other pipeline stages, and with ep the ranks of the other experts.
"""

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from elastic.collectives.group import Group, Tensor
from elastic.errors import TrainingError
from elastic.runtime.barrier import poll, wait_for_ranks
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh

# MERGED
# Totals that all pipeline stages' gradients are in, such as the result of `clip_grad_norm_`.
#
# A stage with no gradient takes no part in one, so it is told the result. And a script that was
# written for stage-local norms must not sum one over the stages again.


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
            self.mesh.backend.store.set(key, json.dumps([self._serial_number, total]))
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
        store = self.mesh.backend.store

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


if TYPE_CHECKING:
    from elastic.runtime.grad.collector import Autograd

STAGE_AXES = ("dp", "sharding", "sp", "tp")
_FIX = "Call clip_grad_norm_ on all of model.parameters(), or give ShardedOptimizer max_grad_norm."


@dataclass(eq=False)
class LocalGradient:
    """What this rank has in `grad` for a plain optimizer."""

    model_norms: "ModelNorms"
    spec: ParamSpec
    # Of the whole gradient, if the mesh cuts it and the script has at most scaled it since.
    norm: float | None = None

    def largest(self, own: Tensor) -> Tensor:
        """Replaces this rank's scalar by the largest among the ranks that have a part."""
        self.wait_for_other_parts()
        mesh = self.model_norms.mesh
        if group := mesh.group_in(self.spec.layout.grid, self.spec.sharded_axes, "norms"):
            group.all_reduce(own, "max")
        return own

    def wait_for_other_parts(self) -> None:
        """Ahead of a collective among the ranks that the parameter is cut over."""
        mesh = self.model_norms.mesh
        wait_for_ranks(
            mesh,
            self.spec.layout.grid.through(mesh.rank, self.spec.sharded_axes).ranks,
            purpose="reducing a cut gradient",
            problem=(
                "reducing a cut gradient to one number needs every rank that has a part, unless it "
                "is the 2-norm of the gradient as backward left it, and the others have not joined "
                "in. Do it on all ranks, and keep only the printing under `if rank == 0`."
            ),
        )


class ModelNorms:
    def __init__(
        self, autograd: "Autograd", mesh: JobMesh, specs: dict[Tensor, ParamSpec], count: int
    ) -> None:
        """`count` is how many parameters the whole model has."""
        self.mesh = mesh
        self.count = count
        self.lacks_parameters = mesh.pp > 1 or any(spec.is_one_expert for spec in specs.values())
        cuts = {spec.sharded_axes for spec in specs.values()}
        self.is_only_fully_sharded = cuts == {("sharding",)} and mesh.pp * mesh.tp * mesh.ep == 1
        self._autograd = autograd
        self._specs = specs
        self._totals: ModelTotals | None = None
        ModelTotals.latest = None
        # Each reading of gradients as plain values, whose use cannot be followed, and of which.
        self._readings: dict[object, Collection[int]] = {}
        self._has_tested = False
        self._non_finite: set[int] = set()

    def measure(self, plain: Collection[Tensor]) -> None:
        """After the passes, on every rank. `plain` has the parameters of plain optimizers."""
        autograd = self._autograd
        mesh = self.mesh
        gradients = {
            parameter: LocalGradient(self, self._specs[parameter])
            for parameter in plain
            if autograd.has_gradient(parameter)
        }
        counted = [
            parameter
            for parameter, own in gradients.items()
            if (own.spec.is_sharded or self.lacks_parameters)
            and own.spec.is_first_replica(mesh.rank)
        ]
        parts = [autograd.local_gradient(parameter) for parameter in counted]
        squares = [0.0] * self.count
        for parameter, square in zip(counted, autograd.power_sums(parts, 2.0), strict=True):
            spec = self._specs[parameter]
            squares[spec.number] = square / spec.stages
        flags = [0.0] * mesh.sizes.world_size
        flags[mesh.rank] = float(bool(self._own_numbers()))
        sums = autograd.float64_tensor(squares + flags, mesh.backend.device)
        mesh.group().all_reduce(sums)
        totals = sums.tolist()

        self._readings.clear()
        self._has_tested = False
        self._non_finite = {n for n in range(self.count) if not math.isfinite(totals[n])}
        if self.lacks_parameters:
            ranks = [rank for rank, has in enumerate(totals[self.count :]) if has]
            self._totals = ModelTotals(mesh, ranks)
            autograd.watch_totals(self._totals)
        for parameter, gradient in gradients.items():
            if gradient.spec.is_sharded:
                gradient.norm = math.sqrt(totals[gradient.spec.number])
            autograd.track(parameter, gradient)

    def note_reading(self, numbers: Iterable[int | None]) -> object:
        """The script has got plain values from those gradients. Returns a key for that."""
        key = object()
        if self.lacks_parameters:
            self._readings[key] = {number for number in numbers if number is not None}
        return key

    def note_test(self) -> None:
        """The script has asked a question of a gradient, such as whether it has a NaN."""
        self._has_tested = True

    def note_total(self, total: float, readings: Iterable[object] = ()) -> None:
        """It is made from what `gather` gave, and accounts for those readings."""
        for key in readings:
            self._readings.pop(key, None)
        if self._totals:
            self._totals.note(total)

    def check_readings(self) -> None:
        """Ahead of scaling or a step, which might depend on a total that left out other ranks."""
        # With no gradient left there is nothing that a wrong total could change.
        if not self._readings or not self._own_numbers():
            return
        read = {number for numbers in self._readings.values() for number in numbers}
        if len(read) > 1 or (read and self.covers_this_rank(read)):
            self._readings.clear()
            raise TrainingError(
                "the script has turned gradients' norms into plain numbers, and now scales the "
                f"gradients or steps. On {self.mesh} this rank has only some of the parameters, so "
                "a total of those numbers would be wrong. For a total, use what clip_grad_norm_ "
                "returns, or sum(p.grad.norm() ** 2 for p in ...) over all gradients. To log each "
                "norm, keep it as a tensor, and call item() or float() after the weights' update."
            )

    def check_step(self) -> None:
        """Ahead of an optimizer's step, or of an update that the script has written itself."""
        self.check_readings()
        if self._has_tested and self._non_finite and not self._non_finite & self._own_numbers():
            raise TrainingError(
                "the script has tested its gradients one by one, and steps, but on "
                f"{self.mesh} this rank has only some of them, and another rank's is not finite. "
                "Test the norm that clip_grad_norm_ returns, or use ShardedOptimizer, which skips "
                "such a step on all ranks."
            )

    def covers_this_rank(self, numbers: Collection[int]) -> bool:
        return not any(
            spec.number not in numbers and self._autograd.has_gradient(parameter)
            # From the end, where a sum that is still growing has its gap.
            for parameter, spec in reversed(self._specs.items())
        )

    def gather(self, own: Mapping[int, float]) -> list[float]:
        """From a value for each of this rank's gradients, returns one for each of the model's."""
        if not self.covers_this_rank(own):
            raise self.partial_norm_error()
        if self._totals and self._totals.has_idle_ranks and not self._totals.is_sharing:
            raise TrainingError(
                f"on {self.mesh} a rank has only some of the parameters, and one rank has no "
                "gradient, so there this total would be of nothing. Use what clip_grad_norm_ "
                "returns, which reaches every rank. With max_norm=math.inf it clips nothing."
            )
        problem = NEEDS_ALL_RANKS.format(self.mesh)
        return self.gather_selection(own, purpose="a norm over the model", problem=problem)

    def gather_selection(
        self, own: Mapping[int, float], *, purpose: str, problem: str
    ) -> list[float]:
        """As `gather`, where every rank knows which of its gradients belong in the selection."""
        mesh = self.mesh
        ranks = self._totals.ranks_with_gradients if self._totals else ()
        if len(ranks) < 2 or mesh.rank not in ranks:
            return [own[number] for number in sorted(own)]
        wait_for_ranks(mesh, ranks, purpose=purpose, problem=problem)
        values = [own.get(number, 0.0) for number in range(self.count)]
        proxies = [float(number in own) for number in range(self.count)]
        sums = self._autograd.float64_tensor(values + proxies, mesh.backend.device)
        mesh.world.group(ranks, "norms over the model").all_reduce(sums)
        totals = sums.tolist()
        pairs = zip(totals[: self.count], totals[self.count :], strict=True)
        return [total / copies for total, copies in pairs if copies]

    def partial_norm_error(self) -> TrainingError:
        return TrainingError(
            f"on {self.mesh} this rank has only some of the parameters, and cannot tell which of "
            f"the others' belong in this norm over a selection of gradients. {_FIX}"
        )

    def _own_numbers(self) -> set[int]:
        has_gradient = self._autograd.has_gradient
        return {spec.number for parameter, spec in self._specs.items() if has_gradient(parameter)}
