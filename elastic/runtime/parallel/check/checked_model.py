"""What the plan check knows of a sharded model: its layers, its parameters and what changed."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.axis import Axis, SequenceAxis
from elastic.runtime.parallel.check.changes import ModuleChanges
from elastic.runtime.parallel.framework import Framework, Hook, package_of
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.pipeline import Pipeline
from elastic.runtime.parallel.plan import Module, Role, Roles

_LIBRARIES = ("elastic", "torch", "transformers", "paddle", "paddlenlp")
_BASE_FORWARDS = ("_forward_unimplemented", "Layer.forward")


@dataclass(frozen=True)
class Linear:
    """A module with the role column or row."""

    name: str
    role: str
    # On the side that tp shards.
    features: int
    # How many weights the plan says are fused in it.
    fused: int


class Context(Protocol):
    """What the check needs of a framework's `ParallelContext`, which documents each field."""

    vocabulary: int | None
    gathers_outputs: bool

    def end_region(self) -> None: ...

    @property
    def tp(self) -> Axis | None: ...

    @property
    def sp(self) -> SequenceAxis | None: ...

    @property
    def pipeline(self) -> Pipeline | None: ...


class Dispatcher(Protocol):
    """Replaces the `forward` of a module of experts."""

    module: Module
    capacity: float | None


class CheckedModel:
    """Made while the model is whole. `finish` completes it once the model is sharded.

    The check runs it in *units*: each layer by its name, and under the empty name all that is
    around the layers.
    """

    # Set by `finish`.
    context: Context

    def __init__(
        self,
        framework: Framework,
        model: Module,
        mesh: JobMesh,
        *,
        roles: Roles,
        layers: list[Role],
        is_built_in: bool,
    ) -> None:
        """`layers` are the modules to check one at a time, as far as they can run by themselves."""
        self.framework = framework
        self.model = model
        self.mesh = mesh
        # The changes by which tp, sp and ep make the modules compute on shards.
        self.changes = ModuleChanges(framework)
        self.fsdp_changes = ModuleChanges(framework)
        self.linears = _linears(framework, roles) if mesh.tp > 1 else []
        # Which experts run differs between ranks.
        experts = [role.name for role in roles["experts"]]
        layers = [
            layer
            for layer in layers
            if not any(layer.name.startswith(f"{name}.") for name in experts)
        ]
        self.layers = _separable_layers(layers, self.linears)
        self.has_headwise_outside_layers = any(
            not any(is_inside(role.name, layer) for layer in self.layers)
            for role in roles["headwise"]
        )
        modules = [module for _, module in model.named_modules()]
        self.is_built_in = is_built_in and not any(map(_has_user_forward, modules))
        self.shardings: dict[Tensor, ParamSharding] = {}
        self.parameters: dict[ParamSharding, Tensor] = {}
        # They have a capacity, which the unsharded model lacks.
        self.dispatchers: list[Dispatcher] = []
        self._names: dict[Module, str] = {}
        self._slots: dict[tuple[Module, str], ParamSharding] = {}

    def finish(
        self, context: Context, shardings: dict[Tensor, ParamSharding], listed_experts: list[Module]
    ) -> None:
        """Notes the sharded model's modules and parameters.

        Lists of experts stay sharded in every trial, since those of other ranks are gone.
        """
        self.context = context
        self.shardings = shardings
        self.parameters = {sharding: parameter for parameter, sharding in shardings.items()}
        self._names = {module: name for name, module in self.model.named_modules()}
        self.layers = {name: layer for name, layer in self.layers.items() if layer in self._names}
        self.changes.keep_only(self._names.keys() - set(listed_experts))
        self.dispatchers = [
            dispatcher for dispatcher in self.dispatchers if dispatcher.module in self._names
        ]
        for module in self._names:
            for key, parameter in self.framework.parameters_of(module).items():
                if parameter is not None and parameter in shardings:
                    self._slots[module, key] = shardings[parameter]

    def is_tested(self, keywords: dict[str, Any]) -> bool:
        """Whether it has a built-in plan, and is as its library made it."""
        if not (self.is_built_in and self.framework.is_tested(self.model, keywords)):
            return False
        if any(map(_has_user_forward, self._names)):
            return False
        return not self.user_hooks()

    def user_hooks(self) -> set[tuple[str, object]]:
        """Returns the script's hooks inside the model, each as its module's name and its code."""
        return {
            (name, code_of(hook))
            for name, module in self.model.named_modules()
            for hook in user_hooks_of(self.framework, module)
            if name
        }

    def modules_of(self, unit: str) -> dict[str, Module]:
        """Returns a unit's modules by name. A wrapper added since `finish` adds no name."""
        top = self.layers[unit] if unit else self.model
        inside_layers: set[Module] = set()
        if not unit:
            for layer in self.layers.values():
                inside_layers.update(module for _, module in layer.named_modules())
        return {
            self._names.get(module, f"{unit}.{name}".strip(".")): module
            for name, module in top.named_modules()
            if module not in inside_layers
        }

    def tensors_of(
        self, unit: str
    ) -> Iterator[tuple[MutableMapping[str, Any], str, ParamSharding | None]]:
        """Yields the table, the key and the sharding of each parameter. A buffer has None."""
        framework = self.framework
        for module in self.modules_of(unit).values():
            parameters = framework.parameters_of(module)
            statistics = set(framework.statistics_of(module))
            for key, parameter in list(parameters.items()):
                if parameter is None:
                    continue
                # While FSDP2's root runs, its tables hold other tensors than the script knows.
                sharding = self.shardings.get(parameter) or self._slots.get((module, key))
                yield parameters, key, None if parameter in statistics else sharding
            buffers = framework.buffers_of(module)
            for key, buffer in list(buffers.items()):
                if buffer is not None:
                    yield buffers, key, None


def user_hooks_of(framework: Framework, module: Module) -> list[Hook]:
    """Returns the script's hooks on that module."""
    hooks = (hook for table in framework.hook_tables(module) for hook in table.values())
    return [hook for hook in hooks if package_of(hook) not in _LIBRARIES]


def is_inside(name: str, outer: str) -> bool:
    """Whether `name` is the module `outer`, or one within it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def code_of(hook: Any) -> object:
    """Returns what stays the same if the script makes the hook anew for each step."""
    inner = hook.func if isinstance(hook, partial) else getattr(hook, "__wrapped__", None)
    return code_of(inner) if inner else getattr(hook, "__code__", type(hook))


def _has_user_forward(module: Module) -> bool:
    return "forward" in vars(module) and package_of(module.forward) not in _LIBRARIES


def _linears(framework: Framework, roles: Roles) -> list[Linear]:
    return [
        Linear(name, role, framework.features_of(module)[side], fused)
        for role, side in (("column", 1), ("row", 0))
        for name, module, fused in roles[role]
    ]


def roles_inside(linears: list[Linear], outer: str) -> set[str]:
    """Returns which of the roles column and row occur within a module."""
    return {linear.role for linear in linears if is_inside(linear.name, outer)}


def _separable_layers(given: list[Role], linears: list[Linear]) -> dict[str, Module]:
    """Returns the layers that can run alone, since tp leaves their inputs and results whole."""
    names = [role.name for role in given]
    layers = {}
    for role in {role.module: role for role in given}.values():
        is_nested = any(is_inside(role.name, name) for name in names if name != role.name)
        # A list of modules has only the base class's `forward`, and is never called.
        is_container = type(role.module).forward.__qualname__ in _BASE_FORWARDS
        if not (is_nested or is_container):
            layers[role.name] = role.module
    role_counts = {name: len(roles_inside(linears, name)) for name in layers}
    all_in_layers = all(any(is_inside(linear.name, name) for name in names) for linear in linears)
    if all_in_layers and 1 not in role_counts.values():
        return layers
    # Some column's row is outside its layer, so only a layer with both roles is safe.
    return {name: layer for name, layer in layers.items() if role_counts[name] == 2}
