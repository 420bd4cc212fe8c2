"""Makes a script's gradient norms the whole model's, where a rank has only a part of the model.

A script takes such a norm in two steps: one number for each gradient, and then one of them all.
The first needs the ranks over which tp, ep or FSDP2 shard the parameter (`LocalGradient`). The
second needs the other pipeline stages, and with ep the ranks of the other experts (`ModelNorms`).

In between, the frameworks follow the numbers as tensors, and `GradientNumber` as Python floats. A
number that cannot be followed is a *reading*. After one, scaling the gradients or stepping raises,
since the script may be going by a total of only this rank's gradients.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.barrier import wait_for_ranks
from elastic.runtime.grad.model_totals import NEEDS_ALL_RANKS, ModelTotals
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh, reduce_numbers

# The framework's own.
Device = Any
# Takes this rank's shards of gradients by their parameters' numbers, and starts to add up their
# squares over all ranks on the device. The function that it returns waits for the sums.
LateSquares = Callable[[Mapping[int, Tensor]], Callable[[], list[float]]]

# The operations that ask a question of each element, by their names in all frameworks.
ELEMENT_TESTS = frozenset({"isnan", "isinf", "isfinite"})
# The operations that keep a vector's size, but not which gradient each element is from.
REORDERINGS = frozenset({"sort", "flip", "roll"})
# The operations that give a script plain values, which cannot be followed.
READINGS = frozenset({"numpy", "array", "tolist", "item"})


class GradientReader(Protocol):
    """The part of a framework's `Autograd` that norms need."""

    def has_gradient(self, parameter: Tensor) -> bool:
        """Returns whether `grad` is set. A placeholder counts."""

    def local_gradient(self, parameter: Tensor) -> Tensor:
        """Returns this rank's part of `grad`, as a plain dense tensor."""

    def track(self, parameter: Tensor, gradient: "LocalGradient") -> None:
        """Makes the script's norms of `grad` the whole model's, until the next pass."""

    def watch_totals(self, totals: ModelTotals) -> None:
        """Makes the framework's all-reduce and clipping go by `ModelTotals.latest`."""

    def power_sums(self, tensors: Sequence[Tensor], order: float) -> list[float]:
        """Returns each one's sum of absolute values to that power, or for infinity the largest."""


def norm_from(squares: Sequence[float], spec: ParamSpec) -> float:
    """Returns a gradient's 2-norm from all ranks' sums. Each stage has counted a tied weight."""
    return math.sqrt(squares[spec.number] / spec.stages)


class LocalGradient:
    """Describes what this rank has in one `grad`, for a plain optimizer."""

    def __init__(self, model_norms: "ModelNorms", spec: ParamSpec) -> None:
        self.model_norms = model_norms
        self.spec = spec
        # Gives the whole model's sums of squares, until `norm` has been taken from them.
        self.late_squares: Callable[[], list[float]] | None = None
        self._norm: float | None = None
        # Give the numbers by which the gradient has been multiplied since `_norm` held.
        self._factors: list[Callable[[], float]] = []

    @property
    def norm(self) -> float | None:
        """Of the whole gradient, if it is sharded and has at most been scaled since backward."""
        if self.late_squares:
            self._norm = norm_from(self.late_squares(), self.spec)
            self.late_squares = None
        while self._norm is not None and self._factors:
            self._norm *= abs(self._factors.pop(0)())
        return self._norm

    @norm.setter
    def norm(self, norm: float | None) -> None:
        self.late_squares = None
        self._factors.clear()
        self._norm = norm

    def scale_norm(self, factor: Callable[[], float]) -> None:
        """Notes that the gradient has been scaled. The factor is read only if the norm is."""
        self._factors.append(factor)

    def max_over_shards(self, local: Tensor) -> Tensor:
        """Replaces this rank's scalar by the largest among the ranks that have a shard."""
        self.wait_for_other_shards()
        mesh = self.model_norms.mesh
        group = mesh.host_group_in(self.spec.layout.grid, self.spec.sharded_axes, "norms")
        if group:
            group.all_reduce(local, "max")
        return local

    def wait_for_other_shards(self) -> None:
        """Raises unless all ranks that have a shard are about to join the same collective."""
        mesh = self.model_norms.mesh
        wait_for_ranks(
            mesh,
            self.spec.layout.grid.through(mesh.rank, self.spec.sharded_axes).ranks,
            purpose="reducing a sharded gradient",
            problem=(
                "reducing a sharded gradient to one number needs every rank that has a shard, "
                "unless it is the 2-norm of the gradient as backward left it, and the others have "
                "not joined in. Do it on all ranks, and keep only the printing under "
                "`if rank == 0`."
            ),
        )


class ModelNorms:
    """Gathers one value for each of a model's gradients, and refuses totals that leave some out."""

    def __init__(
        self,
        autograd: GradientReader,
        specs: dict[Tensor, ParamSpec],
        *,
        mesh: JobMesh,
        num_params: int,
    ) -> None:
        """`specs` has this rank's parameters, and `num_params` counts the whole model's."""
        self.mesh = mesh
        self.num_params = num_params
        # Whether other ranks have parameters of which this one has nothing.
        self.lacks_parameters = mesh.pp > 1 or any(spec.is_one_expert for spec in specs.values())
        # Whether FSDP2 shards every parameter, and nothing else divides the model.
        self.is_only_fully_sharded = {spec.sharded_axes for spec in specs.values()} == {
            ("sharding",)
        } and mesh.pp * mesh.tp * mesh.ep == 1
        self._autograd = autograd
        self._specs = specs
        self._totals: ModelTotals | None = None
        ModelTotals.latest = None
        # For each reading since the passes, the numbers of the parameters that it was of.
        self._readings: dict[object, Collection[int]] = {}
        self._has_tested = False
        # Gives each gradient's sum of squares over all ranks, by the parameter's number.
        self._squares: Callable[[], list[float]] = list

    def measure(self, plain: Collection[Tensor], late_squares: LateSquares | None = None) -> None:
        """Finds the 2-norms of the plain optimizers' gradients, and starts to track those.

        Every rank calls it, after the passes.
        """
        autograd = self._autograd
        mesh = self.mesh
        gradients = {
            parameter: LocalGradient(self, self._specs[parameter])
            for parameter in plain
            if autograd.has_gradient(parameter)
        }
        local_flags = [0.0] * mesh.sizes.world_size
        local_flags[mesh.rank] = float(bool(self._local_numbers()))
        shards = self._counted_shards(gradients)
        if late_squares:
            self._squares = late_squares(shards)
            flags = mesh.reduce_on_host(local_flags)
        else:
            own = dict(zip(shards, autograd.power_sums(list(shards.values()), 2.0), strict=True))
            local = [own.get(number, 0.0) for number in range(self.num_params)]
            totals = mesh.reduce_on_host(local + local_flags)
            squares = totals[: self.num_params]
            self._squares = lambda: squares
            flags = totals[self.num_params :]

        self._readings.clear()
        self._has_tested = False
        if self.lacks_parameters:
            ranks_with_gradients = [rank for rank, flag in enumerate(flags) if flag]
            self._totals = ModelTotals(mesh, ranks_with_gradients)
            autograd.watch_totals(self._totals)
        for parameter, gradient in gradients.items():
            if gradient.spec.is_sharded:
                gradient.late_squares = self._squares
            autograd.track(parameter, gradient)

    # Gathering the other ranks' values

    def covers_this_rank(self, numbers: Collection[int]) -> bool:
        """Returns whether the numbers include every parameter that has a gradient here."""
        return not any(
            spec.number not in numbers and self._autograd.has_gradient(parameter)
            # From the end, where a sum that is still growing has its gap.
            for parameter, spec in reversed(self._specs.items())
        )

    def gather(self, local: Mapping[int, float]) -> list[float]:
        """Takes a value for each of this rank's gradients, and returns one for each of the model's.

        `local` goes by the parameter's number. Every rank that has a gradient calls it.
        """
        if not self.covers_this_rank(local):
            raise self.partial_norm_error()
        if self._totals and self._totals.has_idle_ranks and not self._totals.is_broadcasting:
            raise TrainingError(
                f"on {self.mesh} a rank has only some of the parameters, and one rank has no "
                "gradient, so there this total would be of nothing. Use what clip_grad_norm_ "
                "returns, which reaches every rank. With max_norm=math.inf it clips nothing."
            )
        problem = NEEDS_ALL_RANKS.format(self.mesh)
        return self.gather_selection(local, purpose="a norm over the model", problem=problem)

    def gather_vector(self, numbers: Sequence[int | None], values: Sequence[float]) -> list[float]:
        """Does as `gather`, for a vector in which a number of None marks any other value."""
        pairs = list(zip(numbers, values, strict=True))
        local = {number: value for number, value in pairs if number is not None}
        # Such as of a parameter outside the model, which every rank has.
        others = [value for number, value in pairs if number is None]
        has_duplicates = len(local) + len(others) < len(pairs)
        if has_duplicates:
            raise self.partial_norm_error()
        return self.gather(local) + others

    def gather_selection(
        self, local: Mapping[int, float], *, purpose: str, problem: str
    ) -> list[float]:
        """Does as `gather`, where every rank knows which of its gradients are selected."""
        mesh = self.mesh
        ranks = self._totals.ranks_with_gradients if self._totals else ()
        if len(ranks) < 2 or mesh.rank not in ranks:
            return [local[number] for number in sorted(local)]
        wait_for_ranks(mesh, ranks, purpose=purpose, problem=problem)
        values = [local.get(number, 0.0) for number in range(self.num_params)]
        copies = [float(number in local) for number in range(self.num_params)]
        group = mesh.world.host_group(ranks, "norms over the model")
        totals = reduce_numbers(group, values + copies)
        pairs = zip(totals[: self.num_params], totals[self.num_params :], strict=True)
        return [total / count for total, count in pairs if count]

    def partial_norm_error(self) -> TrainingError:
        """Returns the error for a total of only some of this rank's gradients."""
        return TrainingError(
            f"on {self.mesh} this rank has only some of the parameters, and cannot tell which of "
            "the others' belong in this norm over a selection of gradients. Call clip_grad_norm_ "
            "on all of model.parameters(), or give ShardedOptimizer max_grad_norm."
        )

    # What the script has seen

    def note_reading(self, numbers: Iterable[int | None]) -> object:
        """Notes that the script has got plain values from those gradients. Returns a key for it."""
        key = object()
        if self.lacks_parameters:
            self._readings[key] = {number for number in numbers if number is not None}
        return key

    def note_test(self) -> None:
        """Notes that the script has asked a question of a gradient, as whether it has a NaN."""
        self._has_tested = True

    def note_total(self, total: float, readings: Iterable[object] = ()) -> None:
        """Notes a total of what `gather` gave, which accounts for the readings with those keys."""
        for key in readings:
            self._readings.pop(key, None)
        if self._totals:
            self._totals.record(total)

    def check_readings(self) -> None:
        """Raises if scaling or a step might now go by a total that left out other ranks."""
        # With no gradient left there is nothing that a wrong total could change.
        if not self._readings or not self._local_numbers():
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
        """Raises if an optimizer's step, or the script's own update, would be wrong now."""
        self.check_readings()
        squares = self._squares() if self._has_tested else []
        non_finite = {number for number, square in enumerate(squares) if not math.isfinite(square)}
        if non_finite and not non_finite & self._local_numbers():
            raise TrainingError(
                "the script has tested its gradients one by one, and steps, but on "
                f"{self.mesh} this rank has only some of them, and another rank's is not finite. "
                "Test the norm that clip_grad_norm_ returns, or use ShardedOptimizer, which skips "
                "such a step on all ranks."
            )

    def _local_numbers(self) -> set[int]:
        """Returns the numbers of the parameters that have a gradient on this rank."""
        has_gradient = self._autograd.has_gradient
        return {spec.number for parameter, spec in self._specs.items() if has_gradient(parameter)}

    def _counted_shards(self, gradients: Mapping[Tensor, LocalGradient]) -> dict[int, Tensor]:
        """Returns the parts of gradients that this rank measures, by the parameter's number."""
        return {
            gradient.spec.number: self._autograd.local_gradient(parameter)
            for parameter, gradient in gradients.items()
            if (gradient.spec.is_sharded or self.lacks_parameters)
            and gradient.spec.is_first_replica(self.mesh.rank)
        }


class GradientNumber(float):
    """A Python number from one gradient, or a sum of several such.

    In `sum(p.grad.norm().item() ** 2 for p in model.parameters())` the last addition on each rank
    brings in the other ranks' terms, so that the total is the whole model's.
    """

    model_norms: ModelNorms
    # By the parameter's number.
    terms: Mapping[int, float]
    # The keys from `ModelNorms.note_reading`, of the calls of `item` that it comes from.
    readings: tuple[object, ...]

    def __new__(
        cls,
        value: float,
        model_norms: ModelNorms,
        *,
        terms: Mapping[int, float],
        readings: tuple[object, ...] = (),
    ) -> "GradientNumber":
        number = super().__new__(cls, value)
        number.model_norms = model_norms
        number.terms = terms
        number.readings = readings
        return number

    @classmethod
    def from_item(cls, value: float, model_norms: ModelNorms, number: int) -> "GradientNumber":
        """Makes the result of `item()`, which counts as a reading until it ends up in a total."""
        # Functions such as `math.hypot` use a float without calling its methods.
        reading = model_norms.note_reading([number])
        return cls(value, model_norms, terms={number: value}, readings=(reading,))

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)

    def __add__(self, other: float) -> float:
        total = super().__add__(other)
        if isinstance(other, GradientNumber) and self.terms.keys().isdisjoint(other.terms):
            terms = {**self.terms, **other.terms}
        elif isinstance(other, int | float) and other == 0:
            # `sum` starts from zero.
            terms = dict(self.terms)
        else:
            return total
        readings = self.readings + getattr(other, "readings", ())
        if not self.model_norms.covers_this_rank(terms):
            return GradientNumber(total, self.model_norms, terms=terms, readings=readings)
        whole = sum(self.model_norms.gather(terms))
        self.model_norms.note_total(whole, readings)
        return whole

    __radd__ = __add__

    def __pow__(self, exponent: Any, modulus: None = None) -> Any:
        return self._of_same_gradient(super().__pow__(exponent))

    def __mul__(self, other: float) -> float:
        return self._of_same_gradient(super().__mul__(other))

    __rmul__ = __mul__

    def __truediv__(self, other: float) -> float:
        return self._of_same_gradient(super().__truediv__(other))

    def _of_same_gradient(self, value: float) -> float:
        # It may also be complex, or `NotImplemented`.
        if not isinstance(value, float) or len(self.terms) > 1:
            return value
        terms = dict.fromkeys(self.terms, value)
        return GradientNumber(value, self.model_norms, terms=terms, readings=self.readings)
