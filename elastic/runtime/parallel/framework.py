"""What the plan check and the gradient hooks need from torch or Paddle."""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.plan import Module

Hook = Callable[..., Any]
# The positional and the keyword arguments of a module's call.
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Framework(Protocol):
    """Operations on modules, tensors and modes. See `TorchFramework` and `PaddleFramework`."""

    tensor_type: type
    module_type: type

    # Modules

    def parameters_of(self, module: Module) -> MutableMapping[str, Any]:
        """Returns the module's own, live table of parameters."""

    def buffers_of(self, module: Module) -> MutableMapping[str, Any]:
        """Returns the module's own, live table of buffers."""

    def statistics_of(self, module: Module) -> list[Tensor]:
        """Returns its running statistics, such as a batch norm's. Paddle's are parameters."""

    def hook_tables(self, module: Module) -> list[MutableMapping[int, Hook]]:
        """Returns its forward and backward hooks, by the ids of their handles."""

    def needs_its_mode(self, module: Module) -> bool:
        """Whether eval mode would hide its batch statistics, or forbid its backward pass."""

    def prepare_for_trial(self, module: Module) -> None:
        """Makes its gradients dense, since a sparse one cannot go back through a gather."""

    def is_tested(self, model: Module, keywords: dict[str, Any]) -> bool:
        """Whether a built-in plan was tested on these classes, and on such a call."""

    def plain_keywords(self, model: Module, keywords: dict[str, Any]) -> dict[str, Any]:
        """Returns the keywords with the recording of the layers' outputs turned off."""

    def features_of(self, linear: Module) -> tuple[int, int]:
        """Returns the input and output features of an unsharded linear layer."""

    # Tensors

    def map_tensors(self, change: Callable[[Tensor], Any], value: Any) -> Any:
        """Returns a copy of a nested value, with `change` applied to each tensor."""

    def local(self, parameter: Tensor) -> Tensor:
        """Returns this rank's shard, detached."""

    def like_parameter(self, part: Tensor, number: int) -> Tensor:
        """Wraps a shard as the parameter of that number is wrapped, such as in a DTensor."""

    def copy(self, tensor: Tensor, *, upcast: bool, requires_grad: bool = False) -> Tensor:
        """Returns a new leaf. Only floating-point values are upcast, or get a gradient."""

    def requires_grad(self, tensor: Tensor) -> bool: ...

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool) -> None: ...

    def gradient_of(self, leaf: Tensor) -> Tensor:
        """Returns the leaf's gradient, or zeros if backward has not reached it."""

    def noise(self, like: Tensor, seed: int) -> Tensor:
        """Returns standard normal values, and leaves the global generators alone."""

    def finite(self, tensor: Tensor) -> Tensor:
        """Returns the tensor detached and in float64, with zeros for what is not finite."""

    def doubles(self, values: list[float]) -> Tensor:
        """Returns the values as a float64 tensor on the job's device."""

    def restorer(self, value: object) -> Callable[[], None] | None:
        """Returns a function that resets a generator or a small tensor to its present state."""

    def watched(self, tensor: Tensor, on_gradient: Callable[[], None]) -> Tensor:
        """Returns a copy whose gradient triggers `on_gradient`, which the caller keeps alive."""

    # Modes

    def is_grad_enabled(self) -> bool: ...

    def isolated(self, *, autocasts: bool) -> AbstractContextManager[None]:
        """Runs eagerly, and outside any activation checkpoint that is around the model."""

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seeds the global generators, and restores them afterwards."""

    def fixed_random_operators(self) -> AbstractContextManager[None]:
        """Turns dropout off, and makes uniform and normal numbers constant, except `noise`."""

    def draw(self) -> float:
        """Returns the sum of the generators' next numbers, which shows whether any has moved."""

    def never_compiled(self, function: Hook) -> Hook:
        """Wraps a function so that a compiler does not trace it."""


def tensors_in(framework: Framework, value: Any) -> list[Tensor]:
    """Returns the tensors in a nested value, in order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    framework.map_tensors(note, value)
    return found


def package_of(hook: Hook) -> str:
    """Returns the top-level package that defines a function, looking through its wrappers."""
    inner = hook.func if isinstance(hook, partial) else getattr(hook, "__wrapped__", None)
    if inner:
        return package_of(inner)
    return str(getattr(hook, "__module__", "")).partition(".")[0]
