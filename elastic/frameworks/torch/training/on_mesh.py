"""A model's place on the mesh, and who reduces which of its gradients."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import modules
from elastic.frameworks.torch.training import nested
from elastic.frameworks.torch.training.gradients import Gradients, ReturnedGradients
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.spread import Spread

_ATTRIBUTE = "_elastic_on_mesh"


class Tally(NamedTuple):
    """What the whole mesh knows of some gradients."""

    norm: float
    # Indices of the parameters that have a gradient on any rank.
    used: set[int]


class OnMesh:
    def __init__(
        self, model: nn.Module, mesh: JobMesh, spreads: dict[Tensor, Spread], parameters: int
    ) -> None:
        """`parameters` is how many the whole model has."""
        self.mesh, self.spreads, self._count = mesh, spreads, parameters
        # Set by `parallelize`, if it has cut the model.
        self.cuts: Any = None
        self.wrapper: DistributedDataParallel | None = None
        self._claimed: list[Gradients] = []
        self._claims = itertools.count(1)
        self._returned: ReturnedGradients | None = None
        self._is_driven = False
        vars(model)[_ATTRIBUTE] = self
        if _watch_backward not in model._forward_hooks.values():
            model.register_forward_hook(_watch_backward)
        for parameter, spread in spreads.items():
            if mesh.sizes.world_size > 1 and not spread.is_fully_sharded:
                _watch_parameter(parameter, model)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the model, such as an average of its weights, is on no mesh."""
        return type(None), ()

    @staticmethod
    def find(model: nn.Module) -> "OnMesh | None":
        """Through whatever has been wrapped around it."""
        while (inner := modules.wrapped(model)) and not vars(model).get(_ATTRIBUTE):
            model = model.get_submodule(inner)
        found: OnMesh | None = vars(model).get(_ATTRIBUTE)
        return found

    def claim(self, make: Callable[[str], Gradients]) -> Gradients:
        """From now on these are reduced for an optimizer, and no longer for an earlier one."""
        claimed = make(f"gradients {next(self._claims)}")
        for earlier in self._claimed:
            if not set(earlier.parameters).isdisjoint(claimed.parameters):
                earlier.close()
        self._claimed = [it for it in (*self._claimed, claimed) if not it.is_closed]
        if self.wrapper:
            self.wrapper.require_backward_grad_sync = False
        return claimed

    @property
    def wrapper_reduces(self) -> bool:
        return self.wrapper is not None and not self._claimed

    @contextlib.contextmanager
    def driven(self) -> Iterator[None]:
        """While `forward_backward` says where each round begins and ends."""
        self._is_driven = True
        try:
            self._update_returned()
            yield
            self._hand_back()
        finally:
            self._is_driven = False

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
            flags = [0.0] * self._count + [*map(float, reducer.left_over()), 0.0]
            for index in reducer.used:
                flags[numbers[index]] = 1.0
            found = torch.tensor(flags, dtype=torch.float64, device=device)
            for bucket in reducer.buckets:
                if bucket.is_first_replica and bucket.total is not None:
                    found[-1] += torch.vdot(bucket.total, bucket.total).real
            if self.mesh.sizes.world_size > 1:
                self.mesh.group().all_reduce(found)
            *used, is_left, is_missed, squares = found.tolist()
            if not is_left:
                return Tally(squares**0.5, {i for i, n in enumerate(numbers) if used[n]})
            reducer.settle(bool(is_missed))

    def on_backward(self, _: Tensor) -> None:
        """For a script that calls `backward` itself."""
        if self._is_driven:
            return
        self._is_driven = True
        self._update_returned()
        for gradients in self._all:
            gradients.begin_round(is_last=gradients is self._returned)
        queue = torch.autograd.Variable._execution_engine.queue_callback
        # Behind FSDP's own, which hands over the last gradients.
        queue(lambda: queue(self._after_backward))

    def _after_backward(self) -> None:
        self._is_driven = False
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
            if parameter.requires_grad and parameter not in claimed and spread.scale is not None
        }
        if self.wrapper_reduces:
            spreads = {}
        if self._returned and set(self._returned.parameters) == set(spreads):
            return
        if self._returned:
            self._returned.close()
        # Another stage may have some, and would wait for this one's tally.
        if spreads or self.mesh.pp > 1:
            self._returned = ReturnedGradients(spreads, self.mesh)
        else:
            self._returned = None

    def _hand_back(self) -> None:
        for gradients in self._all:
            gradients.reducer.finish()
        if self._returned:
            self._returned.hand_back(self.tally(self._returned).used)


def _watch_backward(model: nn.Module, _: object, output: object) -> None:
    on_mesh: OnMesh | None = vars(model).get(_ATTRIBUTE)
    if on_mesh and not on_mesh._is_driven:
        for leaf in nested.tensors_in(output):
            if leaf.grad_fn is not None:
                leaf.register_hook(on_mesh.on_backward)  # type: ignore[no-untyped-call]


def _watch_parameter(parameter: Any, model: nn.Module) -> None:
    """A script may call another method than `forward`, or a part of the model."""
    if parameter.is_floating_point() or parameter.is_complex():
        # A frozen one takes no hook, and may be thawed later.
        trains = parameter.requires_grad
        parameter.requires_grad_().register_hook(partial(_on_gradient, weakref.ref(model)))
        parameter.requires_grad_(trains)


def _on_gradient(model: "weakref.ref[nn.Module]", gradient: Tensor) -> None:
    if (alive := model()) is not None:
        vars(alive)[_ATTRIBUTE].on_backward(gradient)
