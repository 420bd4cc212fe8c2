"""Handing a framework's gradients to a reducer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.buckets import Arithmetic, Member, Reducer
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.spread import Spread


class Autograd(Protocol):
    """A framework's parameters, and their `grad`."""

    def arithmetic(self, device: Any, is_lent_out: bool) -> Arithmetic:
        """Buffers are lent out if parameters get views of them as their `grad`."""

    def member_of(self, parameter: Tensor, spread: Spread, is_whole: bool) -> Member: ...

    def trains(self, parameter: Tensor) -> bool: ...

    def watch(self, parameter: Tensor, call: Callable[[], None]) -> Callable[[], None]:
        """Calls whenever backward has added to its `grad`, until what this returns is called."""

    def pop(self, parameter: Tensor) -> Tensor | None:
        """Its `grad`, which is None afterwards."""

    def dense(self, gradient: Tensor) -> Tensor:
        """This rank's part, as a plain tensor."""

    def give(self, parameter: Tensor, earlier: Tensor | None, flat: Tensor | None) -> None:
        """Its `grad` becomes the sum of what `pop` gave and of part of a bucket."""

    def doubles(self, values: Sequence[float], device: Any) -> Tensor: ...

    def squared_norm(self, flat: Tensor) -> Tensor: ...


class Gradients:
    """Takes each parameter's `grad` as soon as backward has made it."""

    def __init__(
        self,
        autograd: Autograd,
        members: dict[Tensor, Member],
        mesh: JobMesh,
        purpose: str,
        stage: int,
    ) -> None:
        self.parameters, self.is_closed, self._autograd = list(members), False, autograd
        arithmetic = autograd.arithmetic(mesh.trainer.device, stage == 0)
        self.reducer = Reducer(list(members.values()), mesh, arithmetic, purpose, stage)
        self._unhooks = [
            autograd.watch(parameter, partial(self._on_gradient, index))
            for index, (parameter, member) in enumerate(members.items())
            if not member.spread.is_fully_sharded
        ]

    def begin_round(self, is_last: bool) -> None:
        trains = self._autograd.trains
        self.reducer.begin_round(is_last, (i for i, it in enumerate(self.parameters) if trains(it)))

    def end_round(self) -> None:
        self.reducer.end_round()

    def sweep(self) -> None:
        """For the gradients that came by no hook."""
        for index in range(len(self.parameters)):
            self._take(index)

    def close(self) -> None:
        self.is_closed = True
        while self._unhooks:
            self._unhooks.pop()()

    def _on_gradient(self, index: int) -> None:
        self._take(index)

    def _take(self, index: int) -> None:
        if (gradient := self._autograd.pop(self.parameters[index])) is not None:
            self.reducer.add(index, self._autograd.dense(gradient))


class ReturnedGradients(Gradients):
    """For a plain optimizer, which finds them in `grad` again after the last round."""

    def __init__(self, autograd: Autograd, spreads: dict[Tensor, Spread], mesh: JobMesh) -> None:
        members = {it: autograd.member_of(it, spread, False) for it, spread in spreads.items()}
        super().__init__(autograd, members, mesh, "the model's gradients", stage=0)
        self._earlier: dict[int, Tensor] = {}
        self._in_round = False

    def begin_round(self, is_last: bool) -> None:
        # Those are reduced already.
        for index, parameter in enumerate(self.parameters):
            if (gradient := self._autograd.pop(parameter)) is not None:
                self._earlier[index] = gradient
        self._in_round = True
        super().begin_round(is_last)

    def end_round(self) -> None:
        self._in_round = False
        super().end_round()

    def hand_back(self, used: set[int]) -> None:
        for index, parameter in enumerate(self.parameters):
            flat = self.reducer.bucket_of[index].gradient_of(index) if index in used else None
            self._autograd.give(parameter, self._earlier.pop(index, None), flat)
        self.reducer.forget()

    def _on_gradient(self, index: int) -> None:
        if self._in_round:
            self._take(index)
