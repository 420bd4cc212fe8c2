"""The parameters, optimizers and schedulers in a script's state, and what is asked of them."""

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import Key
from elastic.collectives.group import Tensor
from elastic.framework import imported_frameworks, plugin_of
from elastic.runtime.grad.collector import Autograd
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.recovery.state.settings import Tunable

# An optimizer's own dict, with its parameters under "params".
ParamGroup = dict[str, Any]
_DEEPEST = 100


class GradientStatus(enum.Enum):
    NONE = enum.auto()
    # It is zero, or has been stepped with. Once zeroed, it keeps an idle parameter stepping.
    SPENT = enum.auto()
    # Backward has added to it since its optimizer's last step.
    PENDING = enum.auto()


class Framework(Protocol):
    """The module `contents` of a framework. It gives nothing for another's objects."""

    @property
    def autograd(self) -> Autograd: ...

    def parameters_in(self, value: object) -> Iterable[tuple[str | None, Tensor]]:
        """A model's with their names, or a lone parameter with None."""

    def groups_of(self, value: object) -> list[ParamGroup]:
        """An optimizer's own list."""

    def group_settings(self, group: ParamGroup) -> dict[str, Any]:
        """Those that loading the optimizer does not restore."""

    def add_group(self, optimizer: Any, parameters: list[Tensor], settings: ParamGroup) -> None: ...

    def tunables_in(self, objects: dict[str, object]) -> Iterable[tuple[str, Tunable]]:
        """By name, with each optimizer before its schedulers."""

    def functions_of(self, value: object) -> list[list[object]]:
        """A scheduler's own lists of a function for each group, which its state does not hold."""

    def set_trains(self, parameter: Tensor, trains: bool) -> None: ...

    def watch_steps(self) -> None:
        """From now on `gradient_status` knows which gradients an optimizer has stepped with."""

    def gradient_status(self, parameter: Tensor) -> GradientStatus:
        """NONE for a `ShardedOptimizer`'s placeholder."""

    def own_gradient(self, parameter: Tensor) -> Tensor:
        """This rank's part of its gradient, as a plain dense tensor."""

    def sparse_rows(self, parameter: Tensor) -> list[int] | None:
        """The rows that its gradient has, or None if that is dense."""

    def zeros(self, parameter: Tensor) -> Tensor:
        """Flat, and as many as this rank holds of it."""

    def shaped(self, flat: Tensor, shape: Sequence[int]) -> Tensor:
        """A view."""


class ContentsPlugin(Protocol):
    """What `StateContents` asks of a framework's plugin."""

    def state_contents(self) -> Framework: ...


class Parameter(NamedTuple):
    tensor: Tensor
    # A tied one has several. They do not depend on the mesh.
    names: list[str]
    # The name of its model, or of whatever else the state holds it by.
    owner: str
    framework: Framework

    def name_in(self, saved: Any) -> str | None:
        return next((name for name in self.names if name in saved), None)


class StateContents:
    def __init__(self, state: object) -> None:
        self.state = state
        self.frameworks = [_framework(name) for name in imported_frameworks()]
        found = dict(_objects_in((), state))
        # What is inside these is one rank's alone, and not among `objects`.
        self.per_rank = {name: it for name, it in found.items() if isinstance(it, values.PerRank)}
        self.entries = found if self.frameworks else {}
        self.objects = self.entries | _held_by(self.entries)
        # By the tensor's id.
        self.parameters: dict[int, Parameter] = {}
        self.optimizers: dict[str, Framework] = {}
        self.sharded = [
            value for value in self.objects.values() if isinstance(value, ShardedOptimizerBase)
        ]
        for framework in self.frameworks:
            self._add_models(framework)
            self._add_optimizers(framework)

    def _add_models(self, framework: Framework) -> None:
        for owner, value in self.objects.items():
            for name, tensor in framework.parameters_in(value):
                full_name = owner if name is None else f"{owner}/{name}"
                if known := self.parameters.get(id(tensor)):
                    known.names.append(full_name)
                else:
                    self.parameters[id(tensor)] = Parameter(tensor, [full_name], owner, framework)

    def _add_optimizers(self, framework: Framework) -> None:
        """Their model may be inside an object of the script's, and is then found only here."""
        for owner, value in self.objects.items():
            if isinstance(value, ShardedOptimizerBase):
                groups = (
                    value.original_params if value.grad_sync.autograd is framework.autograd else []
                )
            elif groups := [group["params"] for group in framework.groups_of(value)]:
                self.optimizers[owner] = framework
            for number, group in enumerate(groups):
                for place, tensor in enumerate(group):
                    if id(tensor) not in self.parameters:
                        names = [f"{owner}/{number}/{place}"]
                        self.parameters[id(tensor)] = Parameter(tensor, names, owner, framework)


@functools.cache
def _framework(name: str) -> Framework:
    return cast(ContentsPlugin, plugin_of(name)).state_contents()


def is_model(value: object) -> bool:
    return hasattr(type(value), "named_parameters")


def _held_by(objects: dict[str, object]) -> dict[str, object]:
    """Returns the parts of each object that saves a model in its own `state_dict`."""
    known = set(map(id, objects.values()))
    held: dict[str, object] = {}
    for name, holder in objects.items():
        if is_model(holder) or hasattr(holder, "param_groups") or not hasattr(holder, "state_dict"):
            continue
        parts = {
            f"{name}/{attribute}": part
            for attribute, part in getattr(holder, "__dict__", {}).items()
            if hasattr(type(part), "state_dict") and id(part) not in known
        }
        if any(map(is_model, parts.values())):
            held |= parts
            known.update(map(id, parts.values()))
    return held


def _objects_in(key: Key, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list | tuple):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(child, values.SCALARS) and len(key) < _DEEPEST:
                yield from _objects_in((*key, step), child)
    else:
        yield values.name_of(key), value
