"""What the code that watches a sharded model needs from torch or Paddle."""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.plan import Module

Hook = Callable[..., Any]


class Axis(Protocol):
    """Differentiable collectives along one axis of the mesh."""

    size: int
    rank: int

    def local_range(self, length: int) -> tuple[int, int]: ...

    def fan_out(self, replicated: Tensor) -> Tensor: ...

    def sum(self, term: Tensor) -> Tensor: ...

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor: ...

    def local_shard(self, whole: Tensor, dim: int) -> Tensor: ...


class Framework(Protocol):
    name: str
    tensor_type: type
    module_type: type

    # Modules

    def parameters_of(self, module: Module) -> MutableMapping[str, Any]:
        """The module's own table."""

    def buffers_of(self, module: Module) -> MutableMapping[str, Any]:
        """The module's own table."""

    def statistics_of(self, module: Module) -> list[Tensor]:
        """The running statistics that it keeps, as a batch norm does. Paddle's are parameters."""

    def hook_tables(self, module: Module) -> list[MutableMapping[int, Hook]]:
        """Its forward and backward hooks, by the ids of their handles."""

    def needs_its_mode(self, module: Module) -> bool:
        """Whether eval mode would hide its batch statistics, or forbid its backward pass."""

    def prepare_for_trial(self, module: Module) -> None:
        """Makes its gradients dense, since a sparse one cannot go back through a gather."""

    def is_tested(self, model: Module, keywords: dict[str, Any]) -> bool:
        """Whether its classes, and such a call, are those that a built-in plan was tested on."""

    def plain_keywords(self, model: Module, keywords: dict[str, Any]) -> dict[str, Any]:
        """For a call in which the layers are left out."""

    def features_of(self, linear: Module) -> tuple[int, int]:
        """How many go in and come out, while it is whole."""

    # Tensors

    def map_tensors(self, change: Callable[[Tensor], Any], value: Any) -> Any: ...

    def local(self, parameter: Tensor) -> Tensor:
        """This rank's part, with no gradient."""

    def like_parameter(self, part: Tensor, number: int) -> Tensor:
        """This rank's part of the parameter of that number, in the form that modules have it in."""

    def copy(self, tensor: Tensor, *, upcast: bool, requires_grad: bool = False) -> Tensor:
        """A new leaf. Only floating-point values are widened to float32, or get a gradient."""

    def requires_grad(self, tensor: Tensor) -> bool: ...

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool) -> None: ...

    def gradient_of(self, leaf: Tensor) -> Tensor:
        """Zeros if backward has not reached it."""

    def noise(self, like: Tensor, seed: int) -> Tensor:
        """Standard normal. It leaves the generators alone."""

    def finite(self, tensor: Tensor) -> Tensor:
        """In float64 and with no gradient, and with zeros for what is not finite."""

    def doubles(self, values: list[float]) -> Tensor: ...

    def restorer(self, value: object) -> Callable[[], None] | None:
        """For a generator or a small tensor, what gives it its present state again."""

    def watched(self, tensor: Tensor, on_gradient: Callable[[], None]) -> Tensor:
        """A copy, which calls that when backward reaches it. The caller keeps that alive."""

    # Modes

    def is_grad_enabled(self) -> bool: ...

    def isolated(self, *, autocasts: bool) -> AbstractContextManager[None]:
        """Runs eagerly, and outside any activation checkpoint that is around the model."""

    def seeded(self, seed: int) -> AbstractContextManager[None]: ...

    def fixed_random_operators(self) -> AbstractContextManager[None]:
        """Dropout drops nothing, and uniform and normal numbers are constant, but for `noise`."""

    def draw(self) -> float:
        """The generators' next numbers, summed."""

    def never_compiled(self, function: Hook) -> Hook: ...


def tensors_in(framework: Framework, value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    framework.map_tensors(note, value)
    return found


def package_of(hook: Hook) -> str:
    """The top-level package that defines it."""
    while inner := hook.func if isinstance(hook, partial) else getattr(hook, "__wrapped__", None):
        hook = inner
    return str(getattr(hook, "__module__", "")).partition(".")[0]
