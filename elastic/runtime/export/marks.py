"""Recognises one rank's shard of a model or an optimizer in what a script is about to save.

The mark is on a state dict's keys. They survive `{key: value.cpu() for ...}`, and the tensors
stay exactly what the framework has made. Where the keys are new, the tensors' sizes tell.
"""

import copy
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Self

from elastic.checkpoint.state.tensors import Frameworks
from elastic.checkpoint.state.values import SCALARS, UnsupportedError
from elastic.runtime.export import sharded_models, whole_models
from elastic.runtime.export.shard_sizes import SavedSizes, sizes_in
from elastic.runtime.export.sharded_models import GuardSupport, ShardedModel
from elastic.runtime.optim.sharded import place_of
from elastic.sharding.box import Shape
from elastic.sharding.grid import LayoutError

log = logging.getLogger(__name__)

# An attribute of a state dict that may have no key to mark, as that of another stage's module.
_EMPTY_MARK = "_elastic_is_partial"
_RENAMING_METHODS = (
    *("replace", "removeprefix", "removesuffix", "strip", "lstrip", "rstrip"),
    *("__getitem__", "__add__"),
)

# A model's weights, an optimizer's state, or a module itself, which no rank may pickle.
Kind = Literal["model", "optimizer", "module"]


class ShardInfo(NamedTuple):
    """Says what a marked value is one rank's shard of."""

    model: ShardedModel
    kind: Kind
    # Decides what pickling it means, and may raise.
    on_pickle: Callable[["ShardInfo"], None]


class MarkedKey(str):
    """A state dict's key whose value is whole only together with what other ranks have."""

    shard: ShardInfo
    # A value of another shape is no longer that shard: it has been gathered, or is a statistic.
    shapes: tuple[Shape, ...] | None

    def __new__(cls, text: str, shard: ShardInfo, shapes: tuple[Shape, ...] | None = None) -> Self:
        key = super().__new__(cls, text)
        key.shard = shard
        key.shapes = shapes
        return key

    def marks(self, value: object) -> bool:
        """Returns whether the value is still the shard that this key was made for."""
        return self.shapes is None or tuple(getattr(value, "shape", ())) in self.shapes

    def renamed(self, text: str) -> "MarkedKey":
        return MarkedKey(text, self.shard, self.shapes)

    def __radd__(self, prefix: str) -> str:
        return self.renamed(str(prefix) + str(self)) if isinstance(prefix, str) else NotImplemented

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce_ex__(self, _: object) -> tuple[type[str], tuple[str]]:
        self.shard.on_pickle(self.shard)
        return str, (str(self),)


def _keeping_mark(method: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(method)
    def rename(key: MarkedKey, *arguments: Any, **keywords: Any) -> str:
        return key.renamed(method(key, *arguments, **keywords))

    return rename


for _name in _RENAMING_METHODS:
    setattr(MarkedKey, _name, _keeping_mark(getattr(str, _name)))


def mark_last_keys(
    state_dict: dict[str, Any], shard: ShardInfo, shapes: dict[str, tuple[Shape, ...]]
) -> None:
    """Marks the last keys of a state dict that is being built, and keeps their order.

    `shapes` has each of those keys, with the shapes in which its value is a shard, if any.
    """
    for key, partial_shapes in shapes.items():
        value = state_dict.pop(key)
        state_dict[MarkedKey(key, shard, partial_shapes) if partial_shapes else key] = value
    if not shapes and hasattr(state_dict, "__dict__"):
        vars(state_dict)[_EMPTY_MARK] = MarkedKey("", shard)


def partial_shapes(local: Shape, whole: Shape, lacks_keys: bool) -> tuple[Shape, ...]:
    """Returns the shapes in which a tensor is a shard. `lacks_keys`: its module spans ranks."""
    if lacks_keys:
        # A scalar cannot be told from a statistic, such as the tensor's norm.
        return (local, whole) if whole else ()
    return (local,) if local != whole else ()


def is_sharded_tensor(frameworks: Frameworks, value: object) -> bool:
    """Returns whether the value is a tensor whose type or attributes say that it is sharded."""
    try:
        local = frameworks.local_tensor(value)
    except (UnsupportedError, LayoutError, RuntimeError) as error:
        # Such as a sparse or a lazy one, which is still the script's to save.
        log.debug("a tensor that is being saved has no known layout: %s", error)
        return False
    layout = local.layout if local else None
    return layout is not None and layout.replicas < len(layout.grid.ranks)


def find_shard(state_dict: dict[Any, Any]) -> tuple[ShardedModel, Kind] | None:
    """Returns the model and the kind of shard that a dict is, judged by its keys."""
    # A ShardedOptimizer's state dict says where on the mesh it is from.
    place = state_dict.get("place")
    if isinstance(place, str):
        for model in reversed(sharded_models.registered()):
            if place == place_of(model.mesh, model.mesh.rank):
                return model, "optimizer"
    marks = (key for key, value in state_dict.items() if _marks(key, value))
    mark = next(marks, None) if state_dict else getattr(state_dict, _EMPTY_MARK, None)
    if mark is None:
        return None
    model, kind, _ = mark.shard
    if kind == "model" and model.sizes.has_absent_weights(sizes_in(state_dict.items())):
        return None
    return model, kind


def _marks(key: object, value: object) -> bool:
    return isinstance(key, MarkedKey) and key.marks(value)


def _model_of_shard(saved: SavedSizes) -> ShardedModel | None:
    """Returns the newest model whose shard has these sizes."""
    if not saved:
        return None
    for model in reversed(sharded_models.registered()):
        if model.has_sharded_weights and model.sizes.is_shard(saved):
            return model
    return None


class Inspection:
    """Finds the shards in nested dicts, lists and tuples, and copies those without the marks."""

    def __init__(self, value: Any, framework: GuardSupport) -> None:
        # For each kind of shard, the model of the first.
        self.models: dict[Kind, ShardedModel] = {}
        self._framework = framework
        # The tensors so far, but for those that are known to be whole.
        self._saved: list[tuple[str, int]] = []
        self._tensor_access = Frameworks()
        self._copies: dict[int, Any] = {}
        self.unmarked = self._visit(value, in_shard=False)

    def _visit(self, value: Any, in_shard: bool) -> Any:
        """Returns a copy without marks, or the value itself if it has none."""
        if isinstance(value, SCALARS):
            return str(value) if isinstance(value, MarkedKey) else value
        if id(value) in self._copies:
            return self._copies[id(value)]
        # In case it contains itself.
        self._copies[id(value)] = value
        earlier = len(self._saved)
        if isinstance(value, dict):
            self._copies[id(value)] = self._visit_dict(value, in_shard)
        elif type(value) in (list, tuple):
            if not in_shard:
                in_shard = self._note_tensors(enumerate(value))
            items = [self._visit(item, in_shard) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                self._copies[id(value)] = type(value)(items)
        else:
            self._note_leaf(value, in_shard)
        if not self.models:
            # A conversion may have spread the weights over nested dicts.
            self._note_shard(self._saved[earlier:])
        return self._copies[id(value)]

    def _note_leaf(self, value: object, in_shard: bool) -> None:
        model = self._framework.sharded_model_of(value)
        if model:
            self.models.setdefault("module", model)
        elif not in_shard and is_sharded_tensor(self._tensor_access, value):
            self.models.setdefault("model", sharded_models.registered()[-1])

    def _note_tensors(self, items: Iterable[tuple[object, object]]) -> bool:
        """Returns whether the tensors among these are a model's shard."""
        saved = sizes_in(items)
        if whole_models.was_gathered(saved):
            return False
        if _model_of_shard(saved) and whole_models.is_of_whole_module(saved, self._framework):
            return False
        self._saved.extend(saved)
        return self._note_shard(saved)

    def _note_shard(self, saved: SavedSizes) -> bool:
        model = _model_of_shard(saved)
        if model:
            self.models.setdefault("model", model)
        return model is not None

    def _visit_dict(self, value: dict[Any, Any], in_shard: bool) -> dict[Any, Any]:
        found = find_shard(value)
        if found:
            model, kind = found
            self.models.setdefault(kind, model)
            in_shard = True
        if not in_shard:
            in_shard = self._note_tensors(value.items())
        items = {
            self._visit(key, in_shard=True): self._visit(item, in_shard)
            for key, item in value.items()
        }
        pairs = zip(items.items(), value.items(), strict=True)
        is_same = all(new[0] is old[0] and new[1] is old[1] for new, old in pairs)
        if is_same and not hasattr(value, _EMPTY_MARK):
            return value
        unmarked = copy.copy(value)
        unmarked.clear()
        unmarked.update(items)
        getattr(unmarked, "__dict__", {}).pop(_EMPTY_MARK, None)
        return unmarked
