"""Marks the rows that Paddle's embeddings with `max_norm` look up."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.review import operations

_MARKS = "_elastic_looked_up"


def renormalises(layer: nn.Layer) -> bool:
    """Returns whether it has a `max_norm`, and its input says which rows that applies to."""
    return type(layer).forward is nn.Embedding.forward and _compat.has_max_norm(layer)


class PaddleTable:
    """Implements `RenormalisedTable`, which documents each method."""

    def __init__(self, weight: Tensor, embeddings: list[nn.Layer]) -> None:
        self.weight = weight
        self.marks = paddle.zeros([weight.shape[0]], "int32")
        for embedding in embeddings:
            # A copy of a model has both the attribute and the hook.
            if _MARKS not in vars(embedding):
                embedding.register_forward_pre_hook(_mark_rows, with_kwargs=True)  # type: ignore[arg-type]
            vars(embedding)[_MARKS] = self.marks

    def read(self, rows: Tensor, is_wanted: Tensor) -> Tensor:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            values = paddle.index_select(self.weight, rows)
            return paddle.where(is_wanted.unsqueeze(1), values, paddle.zeros_like(values))

    def write(self, rows: Tensor, values: Tensor) -> None:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            view = _compat.alias(self.weight)
            paddle.scatter_(view, rows, values)
        # Where a device lacks the kernel, Paddle leaves the result in new memory.
        if view.data_ptr() != self.weight.data_ptr():
            operations.write(self.weight, view)
        _compat.mark_as_changed(self.weight)

    def watch_other_uses(self, report: Callable[[], None]) -> Callable[[], object]:
        def check(gradient: Tensor) -> None:
            # Only lookups give a sparse one.
            if gradient.is_dense():
                has_gradient = (gradient.astype("float32").abs() > 0).any(1)
                if (has_gradient & (self.marks == 0)).any():
                    report()

        return self.weight.register_hook(check).remove


def _mark_rows(embedding: nn.Layer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    indices = arguments[0] if arguments else next(iter(keywords.values()))
    marks = vars(embedding)[_MARKS]
    rows = indices.flatten()
    paddle.scatter_(marks, rows, paddle.ones(rows.shape, "int32"))
