"""Finds the parameters, optimizers and schedulers in a script's state."""

import enum
import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

from elastic.checkpoint.state import values
from elastic.checkpoint.state.tensors import ModelListing
from elastic.checkpoint.state.values import Key
from elastic.collectives.group import Tensor
from elastic.framework import imported_frameworks, plugin_of
from elastic.runtime.grad.autograd import Autograd
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.recovery.state.settings import Option, Tunable

# An optimizer's own dict, with its parameters under "params".
ParamGroup = dict[str, Any]
# A state that contains itself is walked no further.
MAX_DEPTH = 100


class GradientStatus(enum.Enum):
    """What a parameter's gradient means for the next step."""

    NONE = enum.auto()
    # It is zero, or has been stepped with. Once zeroed, it keeps an idle parameter stepping.
    SPENT = enum.auto()
    # Backward has added to it since its optimizer's last step.
    PENDING = enum.auto()


class Framework(Protocol):
    """Inspects one framework's objects, and returns nothing for another's."""

    @property
    def autograd(self) -> Autograd: ...

    def parameters_in(self, value: object) -> Iterable[tuple[str | None, Tensor]]:
        """Returns a model's parameters with their names, or a lone parameter with None."""

    def groups_of(self, value: object) -> list[ParamGroup]:
        """Returns an optimizer's own list of parameter groups."""

    def group_settings(self, group: ParamGroup) -> dict[str, Any]:
        """Returns the group's settings that loading the optimizer does not restore."""

    def add_group(self, optimizer: Any, parameters: list[Tensor], settings: ParamGroup) -> None: ...

    def tunables_in(self, objects: dict[str, object]) -> Iterable[tuple[str, Tunable]]:
        """Returns the optimizers and schedulers by name, each optimizer before its schedulers."""

    def functions_of(self, value: object) -> list[list[object]]:
        """Returns a scheduler's own lists of one function per group, which its state lacks."""

    def options_of(self, value: object) -> Iterable[Option]:
        """Returns the settings that a parameter or a `ShardedOptimizer` itself holds."""

    def attachments_of(self, value: object) -> list[object]:
        """Returns what an optimizer holds and its state cannot make, such as its scheduler."""

    def set_trains(self, parameter: Tensor, trains: bool) -> None: ...

    def watch_steps(self) -> None:
        """Lets `gradient_status` know from now on which gradients have been stepped with."""

    def gradient_status(self, parameter: Tensor) -> GradientStatus:
        """Returns NONE for a `ShardedOptimizer`'s placeholder too. It reads no dense gradient."""

    def have_zero_gradients(self, parameters: list[Tensor]) -> list[bool]:
        """Returns which of their pending gradients are dense and all zero, with one wait."""

    def own_gradient(self, parameter: Tensor) -> Tensor:
        """Returns this rank's shard of the gradient, as a plain dense tensor."""

    def sparse_rows(self, parameter: Tensor) -> list[int] | None:
        """Returns the rows that the gradient has, or None if it is dense."""

    def zeros(self, parameter: Tensor) -> Tensor:
        """Returns flat zeros, as many as this rank holds of the parameter."""

    def shaped(self, flat: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns a view in that shape."""


class ContentsPlugin(Protocol):
    """What `StateContents` asks of a framework's plugin."""

    def state_contents(self) -> Framework: ...


class Parameter(NamedTuple):
    """A parameter of the state, and where it was found."""

    tensor: Tensor
    # A tied one has several. They do not depend on the mesh.
    names: list[str]
    # The name of its model, or of whatever else the state holds it by.
    owner: str
    framework: Framework

    def name_in(self, saved: Container[str]) -> str | None:
        """Returns the first of its names that is among those, if any."""
        return next((name for name in self.names if name in saved), None)


class StateContents:
    """The objects in a state by name, with their parameters and optimizers."""

    def __init__(self, state: object, listings: dict[int, ModelListing] | None = None) -> None:
        """`listings` are those of a `FlatState` that has just been made of it."""
        self.state = state
        self._listings = listings or {}
        self.frameworks = [_framework(name) for name in imported_frameworks()]
        found = dict(_objects_in((), state))
        # What is inside these is one rank's alone, and not among `objects`.
        self.per_rank = {
            name: value for name, value in found.items() if isinstance(value, values.PerRank)
        }
        # What the state's containers hold, and then also the parts of the script's own objects.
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

    def modules_of(self, name: str) -> list[tuple[str, Any]]:
        """Returns that object's modules with their paths, if it is a model."""
        value: Any = self.objects[name]
        listing = self._listings.get(id(value))
        if listing:
            return [(name + path, module) for path, module in listing.modules]
        found = [(name, value)] if hasattr(type(value), "named_children") else []
        for path, parent in found:
            for child_name, child in parent.named_children():
                found.append((f"{path}.{child_name}", child))
        return found

    def _parameters_in(
        self, value: object, framework: Framework
    ) -> Iterable[tuple[str | None, Tensor]]:
        listing = self._listings.get(id(value))
        if listing and _framework(listing.framework) is framework:
            return listing.parameters
        return framework.parameters_in(value)

    def _add_models(self, framework: Framework) -> None:
        for owner, value in self.objects.items():
            for name, tensor in self._parameters_in(value, framework):
                full_name = owner if name is None else f"{owner}/{name}"
                known = self.parameters.get(id(tensor))
                if known:
                    known.names.append(full_name)
                else:
                    self.parameters[id(tensor)] = Parameter(tensor, [full_name], owner, framework)

    def _add_optimizers(self, framework: Framework) -> None:
        """Also adds their parameters, whose model may be hidden in an object of the script's."""
        for owner, value in self.objects.items():
            if isinstance(value, ShardedOptimizerBase):
                is_ours = value.grad_sync.autograd is framework.autograd
                groups = value.original_params if is_ours else []
            else:
                groups = [group["params"] for group in framework.groups_of(value)]
                if groups:
                    self.optimizers[owner] = framework
            for group_index, group in enumerate(groups):
                for index, tensor in enumerate(group):
                    if id(tensor) not in self.parameters:
                        names = [f"{owner}/{group_index}/{index}"]
                        self.parameters[id(tensor)] = Parameter(tensor, names, owner, framework)


@functools.cache
def _framework(name: str) -> Framework:
    return cast(ContentsPlugin, plugin_of(name)).state_contents()


def is_model(value: object) -> bool:
    """Returns whether that is a torch module or a Paddle layer."""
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
    """Yields whatever is neither a container nor a scalar, with its name."""
    if not isinstance(value, dict | list | tuple):
        yield values.name_of(key), value
        return
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for child_key, child in children:
        if not isinstance(child, values.SCALARS) and len(key) < MAX_DEPTH:
            yield from _objects_in((*key, child_key), child)
