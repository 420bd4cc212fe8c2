"""Finds the norms of a loop's models whose state one micro-batch leaves for the next."""

import gc
import weakref
from collections.abc import Iterator
from typing import ClassVar

from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.plan import Module
from elastic.runtime.recovery.state.contents import StateContents, is_model
from elastic.runtime.review.batch_norms import BatchNorm, RunningStatistics
from elastic.runtime.review.leaves import LeafRegistry, instances_among
from elastic.runtime.review.review import Review
from elastic.runtime.review.spectral_norms import SpectralNorm


class LoopNorms:
    """The batch norms and spectral norms of the models on the mesh and in one loop's state."""

    # Of the loop whose step is under way.
    current: ClassVar["LoopNorms | None"] = None

    def __init__(self, mesh: JobMesh, state: object, leaves: LeafRegistry) -> None:
        self.operations = leaves.operations
        self.statistics = RunningStatistics(mesh, leaves.operations, self._current_batch_norms)
        self._mesh = mesh
        self._state = state
        self._leaves = leaves
        self._has_own_passes = False
        # How many models had been put on a mesh when the norms were found.
        self._models_seen: int | None = None
        self._models: list[weakref.ref[Module]] = []
        self._batch_norms: dict[str, BatchNorm] = {}
        self._spectral_norms: list[SpectralNorm] = []

    @classmethod
    def of_step(cls, mesh: JobMesh) -> "LoopNorms":
        """Returns the running loop's, or new ones for a step that is used after its turn."""
        return cls.current or mesh.backend.loop_norms(mesh, None)

    def expect_own_passes(self) -> None:
        """Notes that the script runs its models itself, so that it need not have shown us any."""
        if not self._has_own_passes:
            self._has_own_passes = True
            self._models_seen = None

    def spectral_norms(self) -> list[SpectralNorm]:
        """Returns them in the same order on every rank."""
        self._update()
        return [norm for norm in self._spectral_norms if norm.vectors()]

    def models(self) -> list[Module]:
        """Returns those in which it has looked for norms."""
        self._update()
        return [model for reference in self._models if (model := reference()) is not None]

    def _current_batch_norms(self) -> dict[str, BatchNorm]:
        self._update()
        return self._batch_norms

    def _update(self) -> None:
        if self._models_seen == self._leaves.models_added:
            return
        self._models_seen = self._leaves.models_added
        # One pipeline runs micro-batches in another order than one process, if it recomputes.
        if self._mesh.data_size * self._mesh.pp == 1:
            return
        models = self._find_models()
        self._models = list({id(model): weakref.ref(model) for model in models.values()}.values())
        objects = self._leaves.objects

        by_module: dict[int, tuple[str, BatchNorm]] = {}
        for name, model in models.items():
            for path, norm in objects.batch_norms_in(model, self._mesh.backend.device):
                by_module.setdefault(id(norm.module), (f"{name}/{path}", norm))
        self._batch_norms = dict(by_module.values())

        if self._has_own_passes:
            norms = [norm for model in models.values() for norm in objects.spectral_norms_in(model)]
            self._spectral_norms = list({id(norm.settings()): norm for norm in norms}.values())

    def _find_models(self) -> dict[str, Module]:
        """Returns the models by names that are the same on every rank."""
        in_state = dict(StateContents(self._state).objects)
        models = {name: model for name, model in in_state.items() if is_model(model)}
        # A model that trains beside those of the state is refused, since a restart would reset it.
        must_search = self._has_own_passes and not models
        if self._has_own_passes and any(review.model.spectral_norms for review in self._reviews()):
            # One that only awaits collection may be gone on another rank.
            gc.collect()
        models |= self._on_mesh()
        if must_search and self._wrapped_beside(models):
            gc.collect()
            models |= _by_shapes(self._wrapped_beside(models))
        return models

    def _reviews(self) -> list[Review]:
        return [model.review for model in self._leaves.models_on(self._mesh)]

    def _on_mesh(self) -> dict[str, Module]:
        models = {f"model {review.number}": review.model.module() for review in self._reviews()}
        return {name: model for name, model in models.items() if model is not None}

    def _wrapped_beside(self, known: dict[str, Module]) -> list[Module]:
        """Returns the other models under DDP or FSDP2 that have norms, and none of their parts."""
        wrappers = instances_among(gc.get_objects(), self._leaves.objects.wrapper_types)
        covered = {id(part) for model in wrappers for part in _descendants(model)}
        known_parts = {id(part) for model in known.values() for part in _descendants(model)}
        return [
            wrapper
            for wrapper in wrappers
            if id(wrapper) not in covered and self._has_norms(wrapper)
            if known_parts.isdisjoint(map(id, _descendants(wrapper)))
        ]

    def _has_norms(self, model: Module) -> bool:
        objects = self._leaves.objects
        batch_norms = objects.batch_norms_in(model, self._mesh.backend.device)
        return any(batch_norms) or any(objects.spectral_norms_in(model))


def _descendants(model: Module) -> Iterator[Module]:
    for child in model.children():
        yield child
        yield from _descendants(child)


def _by_shapes(models: list[Module]) -> dict[str, Module]:
    """Names models by their parameters' shapes, and sorts them by those names."""
    named = {str([list(weight.shape) for weight in model.parameters()]): model for model in models}
    if len(named) < len(models):
        raise TrainingError(
            "two models under DDP or FSDP2 have norms and the same shapes, so the ranks cannot "
            "tell them apart to merge their statistics. Put both in the state of job.steps."
        )
    return {f"wrapped model {number}": named[name] for number, name in enumerate(sorted(named))}
