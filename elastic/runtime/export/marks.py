"""Recognising one rank's part of a model or an optimizer in what a script is about to save.

The mark is on a state dict's keys. They survive `{key: value.cpu() for ...}`, and the tensors
stay exactly what the framework has made. Where the keys are new, the tensors' sizes tell.
"""

import copy
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from elastic.checkpoint.state.tensors import Frameworks
from elastic.checkpoint.state.values import SCALARS, UnsupportedError
from elastic.runtime.backend import StateDicts
from elastic.runtime.export import cut_models, whole_models
from elastic.runtime.export.cut_models import CutModel
from elastic.runtime.export.part_shapes import Saved, saved_in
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


class Part(NamedTuple):
    """Something that is whole only together with what other ranks have."""

    model: CutModel
    # A model's weights or an optimizer's state; or a module, which no rank may pickle.
    kind: str
    # Decides what pickling it means, and may raise.
    on_pickle: Callable[["Part"], None]


class MarkedKey(str):
    """A key whose value is part of something that other ranks have more of."""

    part: Part
    # A value of another shape is no longer that part: it has been gathered, or is a statistic.
    shapes: tuple[Shape, ...] | None

    def __new__(cls, text: str, part: Part, shapes: tuple[Shape, ...] | None = None) -> Self:
        key = super().__new__(cls, text)
        key.part = part
        key.shapes = shapes
        return key

    def marks(self, value: object) -> bool:
        return self.shapes is None or tuple(getattr(value, "shape", ())) in self.shapes

    def renamed(self, text: str) -> "MarkedKey":
        return MarkedKey(text, self.part, self.shapes)

    def __radd__(self, prefix: str) -> str:
        return self.renamed(str(prefix) + str(self)) if isinstance(prefix, str) else NotImplemented

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce_ex__(self, _: object) -> tuple[type[str], tuple[str]]:
        self.part.on_pickle(self.part)
        return str, (str(self),)


def _keeping_mark(method: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(method)
    def rename(key: MarkedKey, *arguments: Any, **keywords: Any) -> str:
        return key.renamed(method(key, *arguments, **keywords))

    return rename


for _name in _RENAMING_METHODS:
    setattr(MarkedKey, _name, _keeping_mark(getattr(str, _name)))


def mark_last_keys(
    state_dict: dict[str, Any], part: Part, shapes: dict[str, tuple[Shape, ...]]
) -> None:
    """Marks the last keys of a state dict that is being built, and keeps their order.

    `shapes` has them all, each with the shapes in which its value is a part. With none it is whole.
    """
    for key, partial_shapes in shapes.items():
        value = state_dict.pop(key)
        state_dict[MarkedKey(key, part, partial_shapes) if partial_shapes else key] = value
    if not shapes and hasattr(state_dict, "__dict__"):
        vars(state_dict)[_EMPTY_MARK] = MarkedKey("", part)


def partial_shapes(local: Shape, whole: Shape, lacks_keys: bool) -> tuple[Shape, ...]:
    """In which shapes a tensor is a part, given whether its module has more keys elsewhere."""
    if lacks_keys:
        # A scalar cannot be told from a statistic, such as the tensor's norm.
        return (local, whole) if whole else ()
    return (local,) if local != whole else ()


def is_shard(frameworks: Frameworks, value: object) -> bool:
    """Whether it is a tensor whose type or marks say that it is cut."""
    try:
        held = frameworks.local_tensor(value)
    except (UnsupportedError, LayoutError, RuntimeError) as error:
        # Such as a sparse or a lazy one, which is still the script's to save.
        log.debug("a tensor that is being saved has no known layout: %s", error)
        return False
    layout = held.layout if held else None
    return layout is not None and layout.replicas < len(layout.grid.ranks)


def kind_of_dict(state_dict: dict[Any, Any]) -> tuple[CutModel, str] | None:
    """The model and the kind of part that a dict is, judged by its keys."""
    place = state_dict.get("place")
    for model in reversed(cut_models.registered()) if isinstance(place, str) else ():
        # A ShardedOptimizer's.
        if place == place_of(model.mesh, model.mesh.rank):
            return model, "optimizer"
    marks = (key for key, value in state_dict.items() if _marks(key, value))
    mark = next(marks, None) if state_dict else getattr(state_dict, _EMPTY_MARK, None)
    if mark is None:
        return None
    model, kind, _ = mark.part
    if kind == "model" and model.shapes.has_absent_weights(saved_in(state_dict.items())):
        return None
    return model, kind


def _marks(key: object, value: object) -> bool:
    return isinstance(key, MarkedKey) and key.marks(value)


def _model_with_part(saved: Saved) -> CutModel | None:
    cut = (model for model in reversed(cut_models.registered()) if model.has_cut_weights)
    return next((model for model in cut if model.shapes.is_part(saved)), None) if saved else None


class Inspection:
    """Finds the parts in nested dicts, lists and tuples, and copies those without the marks."""

    def __init__(self, value: Any, state_dicts: StateDicts) -> None:
        # For each kind of part, the model of the first.
        self.models: dict[str, CutModel] = {}
        self._state_dicts = state_dicts
        # The tensors so far, but for those that are known to be whole.
        self._saved: list[tuple[str, int]] = []
        self._frameworks = Frameworks()
        self._copies: dict[int, Any] = {}
        self.unmarked = self._visit(value, is_in_part=False)

    def _visit(self, value: Any, is_in_part: bool) -> Any:
        """Returns the value itself if it has no marks."""
        if isinstance(value, SCALARS):
            return str(value) if isinstance(value, MarkedKey) else value
        if id(value) in self._copies:
            return self._copies[id(value)]
        # In case it contains itself.
        self._copies[id(value)] = value
        earlier = len(self._saved)
        if isinstance(value, dict):
            self._copies[id(value)] = self._visit_dict(value, is_in_part)
        elif type(value) in (list, tuple):
            is_in_part = is_in_part or self._note_tensors(enumerate(value))
            items = [self._visit(item, is_in_part) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                self._copies[id(value)] = type(value)(items)
        elif model := self._state_dicts.cut_model_of(value):
            self.models.setdefault("module", model)
        elif not is_in_part and is_shard(self._frameworks, value):
            self.models.setdefault("model", cut_models.registered()[-1])
        if not self.models:
            # A conversion may have spread the weights over nested dicts.
            self._note_part(self._saved[earlier:])
        return self._copies[id(value)]

    def _note_tensors(self, items: Iterable[tuple[object, object]]) -> bool:
        """Returns whether the tensors among these are a model's part."""
        saved = saved_in(items)
        if whole_models.was_gathered(saved):
            return False
        if _model_with_part(saved) and whole_models.is_of_whole_module(saved, self._state_dicts):
            return False
        self._saved.extend(saved)
        return self._note_part(saved)

    def _note_part(self, saved: Saved) -> bool:
        if model := _model_with_part(saved):
            self.models.setdefault("model", model)
        return model is not None

    def _visit_dict(self, value: dict[Any, Any], is_in_part: bool) -> dict[Any, Any]:
        if found := kind_of_dict(value):
            model, kind = found
            self.models.setdefault(kind, model)
            is_in_part = True
        is_in_part = is_in_part or self._note_tensors(value.items())
        items = {
            self._visit(key, True): self._visit(item, is_in_part) for key, item in value.items()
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
