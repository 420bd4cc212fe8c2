"""A Paddle model on the mesh, as the review's `ReviewedModel`."""

import weakref
from collections import defaultdict
from collections.abc import Iterator

from paddle import Tensor, nn
from paddle.nn.utils import spectral_norm_hook

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.review import operations
from elastic.frameworks.paddle.review.embeddings import PaddleTable, renormalises
from elastic.frameworks.paddle.review.live_objects import LEAVES
from elastic.frameworks.paddle.state import layers
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.review.embeddings import OTHER_USE
from elastic.runtime.review.review import Review
from elastic.runtime.review.spectral_norms import SpectralNorm

_CHANGES_A_PART = (
    "a forward pass changes {}, but a rank has only a part of it on this mesh, so a norm or a mean "
    "would be that part's. Compute the constrained weight in forward and leave the parameter as "
    "it is, or give its layer no role in the plan."
)


def review_of(model: nn.Layer, reduction: GradSync) -> Review | None:
    """Returns None for a job of one rank, which needs none."""
    if reduction.mesh.sizes.world_size == 1:
        return None
    return Review(reduction, PaddleModel(model, reduction), operations=operations, leaves=LEAVES)


class PaddleModel:
    def __init__(self, model: nn.Layer, reduction: GradSync) -> None:
        self.problem: str | None = None
        self.is_thorough = True
        self._spreads = reduction.specs
        statistics = {buffer for _, _, buffer in layers.buffers(model)}
        self.names = {
            parameter: name
            for name, parameter in model.named_parameters()
            if parameter in reduction.specs and parameter not in statistics
        }
        self.tables = self._find_tables(model, reduction)
        self.spectral_norms = list(_spectral_norms(model))
        # The model holds this object, and should go without a garbage collection.
        self._model = weakref.ref(model)

    def module(self) -> nn.Layer | None:
        return self._model()

    def buffers(self) -> dict[str, Tensor]:
        # A review that awaits collection may outlive its model.
        if (model := self._model()) is None:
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
        is_cut = self._spreads[parameter].is_sharded
        return _CHANGES_A_PART.format(self.names[parameter]) if is_cut else None

    def _find_tables(self, model: nn.Layer, reduction: GradSync) -> list[PaddleTable]:
        owners: dict[Tensor, list[nn.Layer]] = defaultdict(list)
        for layer in model.sublayers(include_self=True):
            for parameter in layer.parameters(include_sublayers=False):
                owners[parameter].append(layer)
        tables = []
        for weight in sorted(self.names, key=lambda weight: reduction.specs[weight].number):
            embeddings = list(filter(renormalises, owners[weight]))
            if not embeddings:
                continue
            if len(embeddings) == len(owners[weight]):
                tables.append(PaddleTable(weight, embeddings))
            elif reduction.mesh.data_size * reduction.mesh.pp > 1:
                self.problem = OTHER_USE.format(self.names[weight])
        return tables


def _spectral_norms(model: nn.Layer) -> Iterator[SpectralNorm]:
    for name, layer in model.named_sublayers(include_self=True):
        for hook in _compat.hook_tables(layer)[0].values():
            if isinstance(hook, spectral_norm_hook.SpectralNorm):
                yield SpectralNorm(
                    name=name or "the model",
                    module=weakref.ref(layer),
                    settings=weakref.ref(hook),
                    vector_names=[f"{hook.name}_{vector}" for vector in "uv"],
                    never_compiled=lambda function: function,
                )
