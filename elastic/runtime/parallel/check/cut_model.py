"""What the check knows of a model that has been cut."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

from elastic.collectives.group import Tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.check.changes import Changes
from elastic.runtime.parallel.framework import Framework, package_of
from elastic.runtime.parallel.parts import Part
from elastic.runtime.parallel.plan import Module, Role, Roles

_LIBRARIES = ("elastic", "torch", "transformers", "paddle", "paddlenlp")


@dataclass(frozen=True)
class Linear:
    """A module with the role column or row."""

    name: str
    role: str
    # On the side that tp cuts.
    features: int
    # How many weights the plan says are fused in it.
    fused: int


class CutModel:
    """Made while the model is whole. `finish` completes it once the model is cut."""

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
        # Those by which tp, sp and ep make the modules compute on parts.
        self.changes = Changes(framework)
        self.fsdp_changes = Changes(framework)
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
        self.is_built_in = is_built_in and not any(map(_has_scripts_forward, modules))
        self.cuts: Any = None
        self.parts: dict[Tensor, Part] = {}
        self.parameters: dict[Part, Tensor] = {}
        # The wrappers of the experts, whose capacity the uncut model does not have.
        self.routed: list[Any] = []
        self._names: dict[Module, str] = {}
        self._slots: dict[tuple[Module, str], Part] = {}

    def finish(self, cuts: Any, parts: dict[Tensor, Part], listed_experts: list[Module]) -> None:
        """Lists of experts stay cut in every trial, since those of other ranks are gone."""
        self.cuts = cuts
        self.parts = parts
        self.parameters = {part: parameter for parameter, part in parts.items()}
        self._names = {module: name for name, module in self.model.named_modules()}
        self.layers = {name: layer for name, layer in self.layers.items() if layer in self._names}
        self.changes.keep_only(self._names.keys() - set(listed_experts))
        self.routed = [routed for routed in self.routed if routed.module in self._names]
        for module in self._names:
            for key, parameter in self.framework.parameters_of(module).items():
                if parameter is not None and parameter in parts:
                    self._slots[module, key] = parts[parameter]

    def is_tested(self, keywords: dict[str, Any]) -> bool:
        """Whether it has a built-in plan, and is as its library made it."""
        if not (self.is_built_in and self.framework.is_tested(self.model, keywords)):
            return False
        if any(map(_has_scripts_forward, self._names)):
            return False
        return all(
            package_of(hook) in _LIBRARIES
            for name, module in self.model.named_modules()
            for table in self.framework.hook_tables(module)
            for hook in table.values()
            if name
        )

    def modules_of(self, unit: str) -> dict[str, Module]:
        """Of a layer, or for the empty name those that are in no layer. Wrappers have no name."""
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

    def tensors_of(self, unit: str) -> Iterator[tuple[MutableMapping[str, Any], str, Part | None]]:
        """The table and the key of each parameter and buffer. Only a parameter has a `Part`."""
        framework = self.framework
        for module in self.modules_of(unit).values():
            parameters = framework.parameters_of(module)
            statistics = set(framework.statistics_of(module))
            for key, parameter in list(parameters.items()):
                if parameter is None:
                    continue
                # While FSDP2's root runs, its tables hold other tensors than the script knows.
                part = self.parts.get(parameter) or self._slots.get((module, key))
                yield parameters, key, None if parameter in statistics else part
            buffers = framework.buffers_of(module)
            for key, buffer in list(buffers.items()):
                if buffer is not None:
                    yield buffers, key, None


def is_inside(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def _has_scripts_forward(module: Module) -> bool:
    return "forward" in vars(module) and package_of(module.forward) not in _LIBRARIES


def _linears(framework: Framework, roles: Roles) -> list[Linear]:
    return [
        Linear(name, role, framework.features_of(module)[side], fused)
        for role, side in (("column", 1), ("row", 0))
        for name, module, fused in roles[role]
    ]


def _separable_layers(given: list[Role], linears: list[Linear]) -> dict[str, Module]:
    """The layers that can run by themselves, since tp leaves their inputs and results whole."""
    names = [role.name for role in given]
    layers = {
        role.name: role.module
        for role in {role.module: role for role in given}.values()
        if not any(is_inside(role.name, name) for name in names if name != role.name)
        # A list of modules has only the base class's `forward`, and is never called.
        and type(role.module).forward.__qualname__
        not in ("_forward_unimplemented", "Layer.forward")
    }
    inside = {
        name: {linear.role for linear in linears if is_inside(linear.name, name)} for name in layers
    }
    are_all_closed = all(len(found) != 1 for found in inside.values()) and all(
        any(is_inside(linear.name, name) for name in names) for linear in linears
    )
    return {
        name: layer for name, layer in layers.items() if are_all_closed or len(inside[name]) == 2
    }
