"""Marks the rows that torch's embeddings with `max_norm` look up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat

_MARKS = "_elastic_looked_up"


def renormalises(module: nn.Module) -> bool:
    """Returns whether it has a `max_norm`, and its input says which rows that applies to."""
    is_known = type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)
    return is_known and module.max_norm is not None


class TorchTable:
    """Implements `RenormalisedTable`, which documents each method."""

    def __init__(self, weight: Tensor, embeddings: list[nn.Module]) -> None:
        self.weight = weight
        self.marks = torch.zeros(len(weight), dtype=torch.int32, device=weight.device)
        for embedding in embeddings:
            # On the module and not in the hook, so that a copy of the model marks its own.
            vars(embedding)[_MARKS] = self.marks
            if _mark_rows not in _compat.forward_hooks(embedding).values():
                embedding.register_forward_hook(_mark_rows, with_kwargs=True)

    def read(self, rows: Tensor, is_wanted: Tensor) -> Tensor:
        return self.weight.detach()[rows].masked_fill_(~is_wanted[:, None], 0)

    def write(self, rows: Tensor, values: Tensor) -> None:
        self.weight.detach().index_copy_(0, rows, values)

    def watch_other_uses(self, report: Callable[[], None]) -> Callable[[], object]:
        def check(gradient: Tensor | None) -> None:
            # Only lookups give a sparse one.
            if gradient is None or gradient.is_sparse:
                return
            has_gradient = (gradient.abs() > 0).any(1)
            if has_gradient[self.marks == 0].any():
                report()

        handle = self.weight.register_hook(check)  # type: ignore[no-untyped-call]
        remove: Callable[[], object] = handle.remove
        return remove


def _mark_rows(
    embedding: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], _: Tensor
) -> None:
    indices = arguments[0] if arguments else keywords["input"]
    marks = getattr(embedding, _MARKS)
    marks.index_fill_(0, indices.flatten().to(marks.device, torch.int64), 1)
