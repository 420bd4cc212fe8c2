"""Describes a Paddle model on the mesh to its `Review`."""

import weakref
from collections.abc import Iterator

from paddle import Tensor, nn

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.review.embeddings import PaddleTable, renormalises
from elastic.frameworks.paddle.review.live_objects import LEAVES
from elastic.frameworks.paddle.state import layers
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.review.embeddings import find_tables

_CHANGES_A_PART = (
    "a forward pass changes {}, but a rank has only a part of it on this mesh, so a norm or a mean "
    "would be that part's. Compute the constrained weight in forward and leave the parameter as "
    "it is, or give its layer no role in the plan."
)


class PaddleModel:
    """Implements `ReviewedModel`, which documents each method."""

    def __init__(self, model: nn.Layer, grad_sync: GradSync) -> None:
        self.is_thorough = True
        self._specs = grad_sync.specs
        statistics = {buffer for _, _, buffer in layers.buffers(model)}
        self.names = {
            parameter: name
            for name, parameter in model.named_parameters()
            if parameter in grad_sync.specs and parameter not in statistics
        }
        holders = [
            (layer, parameter)
            for layer in model.sublayers(include_self=True)
            for parameter in layer.parameters(include_sublayers=False)
        ]
        tables, self.problem = find_tables(
            grad_sync, self.names, holders=holders, renormalises=renormalises
        )
        self.tables = [PaddleTable(weight, embeddings) for weight, embeddings in tables.items()]
        self.spectral_norms = list(LEAVES.objects.spectral_norms_in(model))
        # The model holds this object, and should go without a garbage collection.
        self._model = weakref.ref(model)

    def module(self) -> nn.Layer | None:
        return self._model()

    def buffers(self) -> dict[str, Tensor]:
        # A review that awaits collection may outlive its model.
        model = self._model()
        if model is None:
            return {}
        paths = {id(layer): path for path, layer in model.named_sublayers(include_self=True)}
        found = {}
        for owner, name, buffer in layers.buffers(model):
            # A subclass with a forward of its own, such as batch renormalisation, may read them.
            is_paddles = type(owner).forward.__module__.startswith("paddle.nn.")
            if not (is_paddles and name in _compat.BATCH_STATISTICS):
                found[f"{paths[id(owner)]}.{name}".removeprefix(".")] = buffer
        return found

    def named_modules(self) -> Iterator[tuple[str, nn.Layer]]:
        if (model := self._model()) is not None:
            yield from model.named_sublayers(include_self=True)

    def problem_with_changing(self, parameter: Tensor) -> str | None:
        is_sharded = self._specs[parameter].is_sharded
        return _CHANGES_A_PART.format(self.names[parameter]) if is_sharded else None
