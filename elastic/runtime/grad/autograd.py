"""Lists what the reduction of gradients asks of a framework.

The modules `elastic.frameworks.*.grad.autograd` implement it.
"""

from collections.abc import Callable
from typing import Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.grad.buckets import BucketEntry, BufferOps
from elastic.runtime.grad.model_norms import Device, GradientReader
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import Change, GradientView


class Autograd(GradientReader, Protocol):
    """Reads and writes the `grad` of a framework's parameters."""

    def buffer_ops(self, device: Device, may_reuse: bool) -> BufferOps:
        """Returns the operations on buckets. No buffer is reused that a `grad` may be a view of."""

    def bucket_entry(self, parameter: Tensor, spec: ParamSpec, is_whole: bool) -> BucketEntry:
        """Describes the parameter for planning buckets."""

    def requires_grad(self, parameter: Tensor) -> bool:
        """Returns False for a frozen parameter."""

    def after_accumulation(self, parameter: Tensor, hook: Callable[[], None]) -> Callable[[], None]:
        """Calls the hook whenever backward has added to `grad`. Returns a function to remove it."""

    def pop_gradient(self, parameter: Tensor) -> Tensor | None:
        """Returns `grad`, and leaves None there."""

    def dense(self, gradient: Tensor) -> Tensor:
        """Returns this rank's part of a popped gradient, as a plain dense tensor."""

    def sparse_rows(self, gradient: Tensor) -> list[int] | None:
        """Returns the rows of a popped gradient, or None if it is dense."""

    def set_gradient(self, parameter: Tensor, earlier: Tensor | None, flat: Tensor | None) -> None:
        """Sets `grad` to the sum of a popped gradient and a slice of a bucket."""

    def set_sparse_gradient(
        self, parameter: Tensor, earlier: Tensor | None, flat: Tensor, rows: list[int]
    ) -> None:
        """Does as `set_gradient`, but adds only those rows of `flat`, as a sparse gradient."""

    def set_placeholder(self, parameter: Tensor, view: GradientView) -> None:
        """Sets `grad` to a placeholder for the view."""

    def placeholder_view(self, parameter: Tensor) -> GradientView | None:
        """Returns what `grad` stands for, if it is a placeholder."""

    def remove_placeholder(self, parameter: Tensor) -> None:
        """Sets `grad` to None, if it is a placeholder."""

    def apply_change(self, flat: Tensor, change: Change) -> None:
        """Changes each element in place."""
