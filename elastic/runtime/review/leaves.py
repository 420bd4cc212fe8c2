"""Tracks the tensors of this process that could train and belong to no model on the mesh.

Most are none of our business: another model's parameters, or inputs that require a gradient. So
they only get a hook, which tells whether a backward pass through a model on the mesh reaches them.
"""

import contextlib
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from xxhash import xxh3_64_intdigest

from elastic.collectives.group import Tensor
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.parallel.plan import Module
from elastic.runtime.review.batch_norms import BatchNorm
from elastic.runtime.review.operations import TensorOperations
from elastic.runtime.review.spectral_norms import SpectralNorm


class FrameworkObjects(Protocol):
    """A framework's optimizers, wrappers and leaf tensors."""

    optimizer_type: type
    # `weakref.ref`, or what the framework's tensors need in its place.
    reference_type: Any

    @property
    def wrapper_types(self) -> tuple[type, ...]:
        """Data-parallel wrappers, which reduce the gradients of their `parameters()` themselves."""

    def watch_optimizers(self, note: Callable[[Any], None]) -> None:
        """Calls `note` with each optimizer that is made from now on. It is called once."""

    def batch_norms_in(self, model: Module, device: Any) -> Iterable[tuple[str, BatchNorm]]:
        """Returns the model's norms that keep statistics on that device, each after its path."""

    def spectral_norms_in(self, model: Module) -> Iterable[SpectralNorm]:
        """Returns the model's spectral norms."""

    def groups_of(self, optimizer: Any) -> list[Sequence[Tensor]]:
        """Returns the tensors of each of its parameter groups."""

    def averaged_by(self, wrapper: Any) -> Iterable[Tensor]:
        """Returns the parameters whose gradients that wrapper reduces."""

    def leaves_among(self, objects: list[Any]) -> Iterable[Tensor]:
        """Returns the leaves that require a gradient, given all that the collector tracks."""

    def is_plain(self, tensor: Tensor) -> bool:
        """Returns whether it is a whole floating-point leaf with values, which ranks can share."""

    def is_parameter(self, tensor: Tensor) -> bool:
        """Returns whether it is of the framework's `Parameter` class."""

    def watch_gradient(self, tensor: Tensor, call: Callable[[], None]) -> Callable[[], object]:
        """Calls `call` whenever backward has added to its `grad`. Returns what stops that."""

    def after_outermost_backward(self, call: Callable[[], None]) -> None:
        """Calls at the end of the running backward pass, or of the one that has started it."""


@dataclass(frozen=True)
class OptimizerSlot:
    """Where a tensor is in an optimizer, in terms that are the same on every rank."""

    # A hash of the optimizer's class, the shapes of its tensors that are outside the mesh's
    # models, and this one's index among those.
    key: int
    # Counts the optimizers as they are made. None for one that is older than the first model.
    age: int | None
    # Whether the optimizer also has parameters of a model on the mesh.
    is_beside_model: bool
    # Whether the optimizer has any of the framework's `Parameter`s, and not only plain tensors.
    is_beside_parameters: bool


@dataclass(eq=False)
class Leaf:
    """One such tensor, which it does not keep alive."""

    reference: "weakref.ref[Tensor]"
    unwatch: Callable[[], object]
    # None if no optimizer has it.
    slot: OptimizerSlot | None = None
    # Whether it has been given rank 0's values for good.
    is_synchronized: bool = False
    # Whether a review reduces its gradient.
    is_reduced: bool = False


SynchronizeHook = Callable[[dict[Leaf, Tensor]], None]


class LeafRegistry:
    """Knows the process's leaves, optimizers and models on a mesh, and keeps none alive."""

    def __init__(self, objects: FrameworkObjects, operations: TensorOperations) -> None:
        self.objects = objects
        self.operations = operations
        # Whether `forward_backward` is running, for any model.
        self.is_in_passes = False
        self.has_searched = False
        self.models_added = 0
        self._models: weakref.WeakKeyDictionary[GradSync, SynchronizeHook] = (
            weakref.WeakKeyDictionary()
        )
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        self._sharded_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # Those that have had parameters of a model on the mesh.
        self._models_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._ages = itertools.count()
        # How many tensors each optimizer had at the last update.
        self._sizes: list[int] = []
        # Both go by the tensor's id, since `==` on tensors compares their values.
        self._leaves: dict[int, Leaf] = {}
        self._reached: set[int] = set()

    def add_model(self, grad_sync: GradSync, synchronize: SynchronizeHook) -> None:
        """Registers a model. `synchronize` gets the tensors that join it in an optimizer."""
        self._models[grad_sync] = synchronize
        self.models_added += 1
        if self.models_added == 1:
            self.objects.watch_optimizers(self._on_new_optimizer)
            self._register_among(gc.get_objects())
        self._update()

    def models_on(self, mesh: JobMesh) -> list[GradSync]:
        """Returns the `GradSync` of each model on that mesh, oldest first."""
        return [model for model in list(self._models) if model.mesh is mesh]

    def ids_on_mesh(self) -> set[int]:
        """Returns the ids of those models' parameters."""
        return {id(parameter) for model in self._models for parameter in model.specs}

    @contextlib.contextmanager
    def around_own_pass(self, mesh: JobMesh) -> Iterator[None]:
        """Wraps the script's code for one micro-batch of `step.batches`, with any model."""
        with contextlib.ExitStack() as stack:
            for model in self.models_on(mesh):
                if not model.wrapper_reduces:
                    stack.enter_context(model.review.around_own_pass())
            yield

    def search(self) -> None:
        """Looks through the whole process, which takes about as long as a garbage collection."""
        self.has_searched = True
        everything = gc.get_objects()
        self._register_among(everything)
        self._update(self.objects.leaves_among(everything))

    def follow_optimizers(self) -> None:
        """Notices that an optimizer has gone, or that its groups have been edited."""
        if self._sizes != self._optimizer_sizes():
            self._update()

    def forget_garbage(self) -> None:
        """Drops the optimizers that only await collection, if any could pass for a live one."""
        keys = [leaf.slot.key for leaf in list(self._leaves.values()) if leaf.slot]
        if len(set(keys)) < len(keys):
            gc.collect()
            self._update()

    def averaged_by_wrappers(self, mesh: JobMesh) -> list[Tensor]:
        """Returns the parameters whose gradients the script's own DDP or FSDP2 averages."""
        models = self.models_on(mesh)
        found = {id(tensor): tensor for model in models for tensor in model.averaged_by_wrapper}
        if self._wrappers:
            on_mesh = self.ids_on_mesh()
            for wrapper in self._wrappers:
                averaged = self.objects.averaged_by(wrapper)
                found |= {id(tensor): tensor for tensor in averaged if id(tensor) not in on_mesh}
        return list(found.values())

    def unreduced_parameters(self) -> list[Tensor]:
        """Searches the process for parameters with a gradient that nothing here reduces."""
        everything = gc.get_objects()
        wrappers = instances_among(everything, self.objects.wrapper_types)
        reduced = self.ids_on_mesh()
        reduced |= {id(tensor) for wrapper in wrappers for tensor in wrapper.parameters()}
        reduced |= {key for key, leaf in self._leaves.items() if leaf.is_reduced}
        # These step shards of a model's parameters.
        for sharded in instances_among(everything, (ShardedOptimizerBase,)):
            for optimizer in getattr(sharded, "optimizers", ()):
                reduced.update(map(id, self._tensors_of(optimizer)))
        leaves = {id(tensor): tensor for tensor in self.objects.leaves_among(everything)}
        return [
            tensor
            for key, tensor in leaves.items()
            if key not in reduced and self.objects.is_parameter(tensor)
            if self.objects.is_plain(tensor) and self.operations.has_gradient(tensor)
        ]

    def in_optimizers(self) -> dict[Leaf, Tensor]:
        """Returns the leaves that an optimizer has."""
        return {leaf: tensor for leaf, tensor in self.all().items() if leaf.slot}

    def all(self) -> dict[Leaf, Tensor]:
        """Returns the leaves that are alive, each with its tensor."""
        return _with_tensors(list(self._leaves.values()))

    def take_reached(self) -> dict[Leaf, Tensor]:
        """Returns those that have got a gradient in this backward pass, or `forward_backward`."""
        reached = [leaf for key, leaf in list(self._leaves.items()) if key in self._reached]
        self._reached.clear()
        return _with_tensors(reached)

    def _on_new_optimizer(self, optimizer: Any) -> None:
        if isinstance(optimizer, ShardedOptimizerBase):
            self._sharded_optimizers.add(optimizer)
            return
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = next(self._ages)
        if not self._models:
            return
        self._update()
        held = self._tensors_of(optimizer)
        keys = [id(tensor) for tensor in held if id(tensor) in self._leaves]
        outside = _with_tensors([self._leaves[key] for key in keys])
        for model, synchronize in list(self._models.items()):
            if outside and any(tensor in model.specs for tensor in held):
                synchronize(outside)
                return

    def _tensors_of(self, optimizer: Any) -> list[Tensor]:
        return [tensor for group in self.objects.groups_of(optimizer) for tensor in group]

    def _register_among(self, everything: list[Any]) -> None:
        """Registers the optimizers and wrappers among those objects."""
        wanted = (ShardedOptimizerBase, self.objects.optimizer_type, *self.objects.wrapper_types)
        for found in instances_among(everything, wanted):
            if isinstance(found, ShardedOptimizerBase):
                self._sharded_optimizers.add(found)
            elif isinstance(found, self.objects.optimizer_type):
                self._optimizers.setdefault(found, None)
            else:
                self._wrappers.add(found)

    def _optimizer_sizes(self) -> list[int]:
        groups = map(self.objects.groups_of, list(self._optimizers))
        return [sum(map(len, own)) for own in groups]

    def _update(self, found: Iterable[Tensor] = ()) -> None:
        """Adds the `found` tensors, drops what a model or a wrapper reduces, and assigns slots."""
        on_mesh = self.ids_on_mesh()
        wrapped = {id(tensor) for wrapper in self._wrappers for tensor in wrapper.parameters()}
        reduced = on_mesh | wrapped
        for key, leaf in list(self._leaves.items()):
            leaf.slot = None
            if key in reduced:
                leaf.unwatch()
                del self._leaves[key]
        for tensor in found:
            if id(tensor) not in reduced and self.objects.is_plain(tensor):
                self._leaf_of(tensor)
        for optimizer, age in list(self._optimizers.items()):
            if not self._steps_slices(optimizer, on_mesh):
                self._assign_slots(optimizer, age, on_mesh=on_mesh, reduced=reduced)
        self._sizes = self._optimizer_sizes()

    def _steps_slices(self, optimizer: Any, on_mesh: set[int]) -> bool:
        """Returns whether a `ShardedOptimizer` has given it shards of a model's parameters."""
        if any(id(tensor) in on_mesh for tensor in self._tensors_of(optimizer)):
            self._models_optimizers.add(optimizer)
            return False
        # After `gc.freeze`, a search misses the wrapper, and only this shows it.
        if optimizer in self._models_optimizers:
            return True
        wrappers = self._sharded_optimizers
        return any(optimizer in getattr(wrapper, "optimizers", ()) for wrapper in wrappers)

    def _assign_slots(
        self, optimizer: Any, age: int | None, *, on_mesh: set[int], reduced: set[int]
    ) -> None:
        held = self._tensors_of(optimizer)
        outside = [
            tensor for tensor in held if id(tensor) not in reduced and self.objects.is_plain(tensor)
        ]
        shapes = [(list(tensor.shape), tensor.dtype) for tensor in outside]
        contents = xxh3_64_intdigest(f"{type(optimizer).__name__} {shapes}".encode())
        slot_at = functools.partial(
            OptimizerSlot,
            age=age,
            is_beside_model=any(id(tensor) in on_mesh for tensor in held),
            is_beside_parameters=any(map(self.objects.is_parameter, held)),
        )
        for index, tensor in enumerate(outside):
            leaf = self._leaf_of(tensor)
            leaf.slot = leaf.slot or slot_at(key=contents + index)

    def _leaf_of(self, tensor: Tensor) -> Leaf:
        key = id(tensor)
        if key not in self._leaves:
            reference = self.objects.reference_type(tensor, lambda _: self._leaves.pop(key, None))
            unwatch = self.objects.watch_gradient(tensor, functools.partial(self._on_gradient, key))
            self._leaves[key] = Leaf(reference, unwatch)
        return self._leaves[key]

    def _on_gradient(self, key: int) -> None:
        self._reached.add(key)
        if not self.is_in_passes:
            self.objects.after_outermost_backward(self._on_end_of_backward)

    def _on_end_of_backward(self) -> None:
        # A pass through a model on the mesh ends with a review, which takes what was reached.
        if not any(model.in_passes for model in self._models):
            self._reached.clear()


def _with_tensors(leaves: list[Leaf]) -> dict[Leaf, Tensor]:
    """Pairs live leaves with their tensors, which stay alive while the caller works on them."""
    return {leaf: tensor for leaf in leaves if (tensor := leaf.reference()) is not None}


def instances_among(objects: list[Any], kinds: tuple[type, ...]) -> list[Any]:
    """Returns the objects of those classes.

    It goes by `type`, since `isinstance` would wake lazy modules and fail on dead proxies.
    """
    types = list(map(type, objects))
    wanted = {kind for kind in set(types) if issubclass(kind, kinds)}
    return list(itertools.compress(objects, map(wanted.__contains__, types)))
