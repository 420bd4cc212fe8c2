"""Who reduces which of a model's gradients, and when."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from elastic.collectives.group import Tensor
from elastic.runtime.buckets import Member
from elastic.runtime.gradients import Autograd, Gradients, ReturnedGradients
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.spread import Spread


class Tally(NamedTuple):
    """What the whole mesh knows of some gradients."""

    norm: float
    # Indices of the parameters that have a gradient on any rank.
    used: set[int]


class Reduction:
    def __init__(
        self, autograd: Autograd, mesh: JobMesh, spreads: dict[Tensor, Spread], parameters: int
    ) -> None:
        """`parameters` is how many the whole model has."""
        self.autograd, self.mesh, self.spreads, self.count = autograd, mesh, spreads, parameters
        # Set by `parallelize`, if it has cut the model.
        self.cuts: Any = None
        self.is_driven = False
        self._claimed: list[Gradients] = []
        self._claims = itertools.count(1)
        self._returned: ReturnedGradients | None = None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the model, such as an average of its weights, is on no mesh."""
        return type(None), ()

    def claim(self, members: dict[Tensor, Member], stage: int) -> Gradients:
        """From now on these are reduced for an optimizer, and no longer for an earlier one."""
        purpose = f"gradients {next(self._claims)}"
        claimed = Gradients(self.autograd, members, self.mesh, purpose, stage)
        for earlier in self._claimed:
            if not set(earlier.parameters).isdisjoint(claimed.parameters):
                earlier.close()
        self._claimed = [it for it in (*self._claimed, claimed) if not it.is_closed]
        return claimed

    @property
    def wrapper_reduces(self) -> bool:
        """Whether the framework's own data-parallel wrapper sees to the gradients."""
        return False

    @contextlib.contextmanager
    def driven(self) -> Iterator[None]:
        """While `forward_backward` says where each round begins and ends."""
        self.is_driven = True
        try:
            self._update_returned()
            yield
            self._hand_back()
        finally:
            self.is_driven = False

    @contextlib.contextmanager
    def round(self, is_last: bool) -> Iterator[None]:
        for gradients in self._all:
            gradients.begin_round(is_last)
        yield
        self._end_round()

    def tally(self, gradients: Gradients) -> Tally:
        """Reduces what is left. Every rank calls it."""
        reducer, device = gradients.reducer, self.mesh.trainer.device
        numbers = [self.spreads[parameter].number for parameter in gradients.parameters]
        while True:
            flags = [0.0] * self.count + [*map(float, reducer.left_over()), 0.0]
            for index in reducer.used:
                flags[numbers[index]] = 1.0
            found = self.autograd.doubles(flags, device)
            for bucket in reducer.buckets:
                if bucket.is_first_replica and bucket.total is not None:
                    found[-1] += self.autograd.squared_norm(bucket.total)
            if self.mesh.sizes.world_size > 1:
                self.mesh.group().all_reduce(found)
            *used, is_left, is_missed, squares = found.tolist()
            if not is_left:
                return Tally(squares**0.5, {i for i, n in enumerate(numbers) if used[n]})
            reducer.settle(bool(is_missed))

    def begin_backward(self) -> bool:
        """For a script that calls `backward` itself. If true, `end_backward` must follow."""
        if self.is_driven:
            return False
        self.is_driven = True
        self._update_returned()
        for gradients in self._all:
            gradients.begin_round(is_last=gradients is self._returned)
        return True

    def end_backward(self) -> None:
        self.is_driven = False
        self._end_round()
        self._hand_back()

    def _end_round(self) -> None:
        for gradients in self._all:
            gradients.sweep()
        for gradients in self._all:
            gradients.end_round()

    @property
    def _all(self) -> Sequence[Gradients]:
        return [*self._claimed, *filter(None, [self._returned])]

    def _update_returned(self) -> None:
        if self.mesh.sizes.world_size == 1:
            return
        claimed = {parameter for it in self._claimed for parameter in it.parameters}
        spreads = {
            parameter: spread
            for parameter, spread in self.spreads.items()
            if self.autograd.trains(parameter)
            and parameter not in claimed
            and spread.scale is not None
        }
        if self.wrapper_reduces:
            spreads = {}
        if self._returned and set(self._returned.parameters) == set(spreads):
            return
        if self._returned:
            self._returned.close()
        # Another stage may have some, and would wait for this one's tally.
        if spreads or self.mesh.pp > 1:
            self._returned = ReturnedGradients(self.autograd, spreads, self.mesh)
        else:
            self._returned = None

    def _hand_back(self) -> None:
        for gradients in self._all:
            gradients.reducer.finish()
        if self._returned:
            self._returned.hand_back(self.tally(self._returned).used)
