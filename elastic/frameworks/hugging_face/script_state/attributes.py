"""Saves and restores what training changes in a subclass, in callbacks and in their variables.

A restarted script builds these objects afresh. So what has not changed since the first step is left
as the script sets it, and the rest is saved as rank 0 has it: plain values as JSON text, and
weights, such as an average of the model's, as tensors. What is too large to read in each step, or
is no plain value, is left to `SavedObjects`.
"""

import ast
import ctypes
import functools
import itertools
import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.checkpoint.state import values
from elastic.checkpoint.state.tensors import Frameworks
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.hugging_face.script_state import codec, tables, tracing
from elastic.frameworks.hugging_face.script_state.meters import is_meter, is_tool
from elastic.frameworks.hugging_face.script_state.objects import SavedObjects
from elastic.frameworks.hugging_face.script_state.positions import Positions, shared_memory_of
from elastic.frameworks.hugging_face.script_state.tracing import VARIABLES, Path
from elastic.frameworks.hugging_face.script_state.variables import (
    ScriptVariables,
    entries_of,
    is_data,
    is_library_state,
    is_scripts_object,
    is_stateful,
)
from elastic.frameworks.hugging_face.validation import refuse
from elastic.runtime.loop.analysis.unsaved_objects import samples_of
from elastic.runtime.loop.analysis.variable_flow import is_random_generator
from elastic.runtime.recovery.context import can_keep_state

# From this depth on only a value that is not data is followed.
_DATA_DEPTH = 5
# A larger dict or a longer list is read only for a snapshot, so that a step's cost does not grow.
_MAX_KEYS = 1 << 14
_MAX_ITEMS = 64
_TRAINER = "trainer"
# In the text of a value that holds copies of weights.
_TENSOR_KEY = '"__tensor__"'
# In the text of a value in shared memory, whose changes loader workers see at once.
_SHARED_KEY = '"__shared__"'
# In the text of an object that saves itself.
_STATE_KEY = '"__state_dict__"'
# The text of a key that has been removed.
_REMOVED = "-"
# Begins a saved line that has a value as it was when the epoch began.
_EPOCH_START = "^"


class Edit(NamedTuple):
    """A change to what is saved, which rank 0 sends to the others."""

    # The value's path, and the value, both as JSON.
    key: str
    text: str
    # The text before the change, if it is known.
    earlier: str | None = None


class SavedAttributes:
    """Finds after each step which values have changed, and holds them for a snapshot."""

    def __init__(self, trainer: Any, rank: int) -> None:
        self._trainer = trainer
        self._rank = rank
        # The same on all ranks. In older checkpoints a list has a text for each addition.
        self._texts: dict[str, list[str]] = {}
        # Of those that have changed in this epoch, the texts with which it began. With none, the
        # value was as the script sets it.
        self._epoch_start: dict[str, list[str]] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._positions = Positions({})
        # A value has changed if its fingerprint has. For most, that is their text.
        self._fingerprints: dict[Path, object] = {}
        self._first_fingerprints: dict[Path, object] = {}
        self._is_restored = False
        # Each has changed as a file was opened or a hook added, which a new process has yet to do.
        self._resource_flags: set[Path] = set()
        # The classes of the script's objects and of libraries' plain ones before the first step.
        self._first_kinds: dict[Path, type] = {}
        # Each of a library's that it has made since, with the text of its attributes.
        self._late_objects: dict[Path, tuple[object, list[str | None]]] = {}
        # Of each model that is not a copy of the trainer's: a few of its first weights.
        self._first_samples: dict[Path, list[object]] = {}
        self._objects = SavedObjects(trainer, rank)

    def state_dict(self) -> dict[str, Any]:
        """Returns what is saved. It is empty until something changes, as in older checkpoints."""
        earlier = {_EPOCH_START + key: texts or [""] for key, texts in self._epoch_start.items()}
        by_key = self._texts | earlier
        lines = (f"{key}\t{text}\n" for key, texts in by_key.items() for text in texts)
        # The other ranks may have none, or stale ones, as under `if state.is_world_process_zero`.
        tensors = dict(self._tensors) if self._rank == 0 else {}
        if self._rank == 0:
            tensors |= self._objects.tensors()
        kept = {"attributes": "".join(lines), "attribute_tensors": tensors}
        return {key: value for key, value in kept.items() if value}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Takes what was saved. The script's objects get it in `restore`."""
        self._tensors = dict(saved.get("attribute_tensors", {}))
        self._objects.load(self._tensors)
        self._texts = {}
        self._epoch_start = {}
        for line in saved.get("attributes", "").splitlines():
            key, text = line.split("\t")
            by_key = self._epoch_start if key.startswith(_EPOCH_START) else self._texts
            texts = by_key.setdefault(key.removeprefix(_EPOCH_START), [])
            if text:
                texts.append(text)

    def restore_epoch_start(self) -> None:
        """Assigns the values with which the epoch began, once callbacks have set themselves up."""
        if self._is_restored:
            return
        self._is_restored = True
        # Taking fingerprints replaces them with the live ones.
        saved_tensors = self._tensors
        found = dict(self._walk(is_first=True))
        self._first_fingerprints = self._take_fingerprints(found)
        self._tensors = saved_tensors
        if can_keep_state():
            others = _opaque_among(found, self._first_fingerprints)
            self._objects.begin(others, plain=found, datasets=self._variables.data_sources)
        self._restore(self._texts | self._rewound(), is_epoch_start=True)

    def restore_rest(self) -> None:
        """Assigns the values that had changed since, once the epoch's loader has started."""
        rewound = self._rewound()
        if rewound or self._objects.has_rest:
            rest = {key: texts for key, texts in self._texts.items() if key in rewound}
            self._restore(rest, is_epoch_start=False)

    def begin_epoch(self) -> None:
        """Takes what is saved now for the values with which an epoch begins."""
        self._epoch_start = {}
        self._objects.begin_epoch()

    def find_edits(self) -> list[Edit]:
        """Returns a step's changes. Every rank calls it, and applies those of rank 0."""
        self._check_iterators()
        found = dict(self._walk())
        self._check_late_objects(found)
        self._positions = Positions(found)
        fingerprints = self._take_fingerprints(found)
        with_new_resources = {
            _owner_of(path)
            for path, fingerprint in fingerprints.items()
            if isinstance(fingerprint, _Opaque)
            and fingerprint != self._fingerprints.get(path)
            and _may_hold_resource(found[path])
        }
        edits = [
            Edit(_key_of(path), _REMOVED, earlier=_as_text(before))
            for path, before in self._fingerprints.items()
            if path not in fingerprints
        ]
        for path, fingerprint in fingerprints.items():
            value = found[path]
            before = self._fingerprints.get(path)
            has_own_state = isinstance(value, torch.nn.Module) or is_stateful(value)
            if has_own_state and isinstance(fingerprint, str):
                self._check_is_rebuilt(path, value)
            is_new_flag = isinstance(value, bool) and fingerprint != before
            if is_new_flag and _owner_of(path) in with_new_resources:
                self._resource_flags.add(path)
            if path in self._resource_flags or not isinstance(fingerprint, str):
                continue
            key = _key_of(path)
            has_changed = _TENSOR_KEY in fingerprint or fingerprint != before
            is_saved = isinstance(before, str) and self._texts.get(key) == [fingerprint]
            if has_changed and not is_saved:
                edits.append(Edit(key, fingerprint, earlier=_as_text(before)))
        self._objects.follow(_opaque_among(found, fingerprints))
        self._fingerprints = fingerprints
        return edits

    def apply_edits(self, edits: list[Edit]) -> None:
        """Updates what is saved."""
        for key, text, earlier in edits:
            if key not in self._epoch_start:
                self._epoch_start[key] = [earlier] if earlier else list(self._texts.get(key, []))
            # Last, since it outranks what was noted of the dict that it is in.
            self._texts.pop(key, None)
            self._texts[key] = [text]

    # Finding

    def _roots(self) -> dict[str, Any]:
        roots = {_TRAINER: self._trainer}
        for name, callback in named_callbacks(self._trainer).items():
            # The rest hold trackers and progress bars, or export their state themselves.
            if not type(callback).__module__.startswith("transformers."):
                roots[name] = callback
        self._variables.find_meters()
        return roots | {VARIABLES: self._variables}

    @functools.cached_property
    def _variables(self) -> ScriptVariables:
        return ScriptVariables(self._trainer, self._trainer.callback_handler.callbacks)

    def _walk(self, *, is_first: bool = False) -> Iterator[tuple[Path, Any]]:
        """Yields each value with its path, looking inside dicts and the script's objects."""
        roots = self._roots()
        seen = {id(callback) for callback in self._trainer.callback_handler.callbacks}
        seen.add(id(self._trainer))

        def visit(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
            is_dict = isinstance(value, dict) and len(value) <= _MAX_KEYS
            is_dict = is_dict and all(map(values.is_plain, value))
            if is_first and (is_library_state(value) or is_scripts_object(value)):
                self._first_kinds[path] = type(value)
            is_followed = is_dict or self._first_kinds.get(path) is type(value) or is_meter(value)
            if id(value) in seen:
                return
            if not is_followed or (len(path) == _DATA_DEPTH and is_data(value, seen)):
                yield path, value
            else:
                seen.add(id(value))
                for key, inner in value.items() if is_dict else vars(value).items():
                    yield from visit((*path, key), inner)

        for name, root in roots.items():
            skipped = _compat.trainers_own_attributes() if name == _TRAINER else ()
            for attribute, value in _attributes_of(root).items():
                if attribute not in skipped and not attribute.startswith(("_elastic", "__")):
                    yield from visit((name, attribute), value)

    def _take_fingerprints(self, found: dict[Path, Any]) -> dict[Path, object]:
        """Returns each value's fingerprint, and collects the copies of weights."""
        self._tensors = {}
        weights = _Weights(self._trainer.model)
        fingerprints: dict[Path, object] = {}
        for path, value in found.items():
            text = None if _is_long(value, weights) else self._text_of(path, value, weights)
            fingerprints[path] = text or _Opaque(value)
        return fingerprints

    def _check_iterators(self) -> None:
        for path, moved in self._positions.moved():
            is_saved = isinstance(moved, itertools.count) or shared_memory_of(moved) is not None
            if not is_saved and can_keep_state():
                name = ".".join(map(str, path)).removeprefix(f"{VARIABLES}.")
                raise refuse(
                    f"drawing from the iterator {name} during the training, since a restart "
                    "would take it back to its beginning",
                    "Put extra data in the train_dataset's samples, or keep it in a list and "
                    "choose from that by state.global_step",
                )

    def _check_late_objects(self, found: dict[Path, Any]) -> None:
        """Refuses an object that is made during the training, if a restart could not make it."""
        earlier = self._late_objects
        self._late_objects = {}
        weights = _Weights(self._trainer.model)
        for path, value in found.items():
            if is_scripts_object(value) and path not in self._first_kinds:
                for part in vars(value).values():
                    is_model = isinstance(part, torch.nn.Module) and weights.is_copy(part)
                    if is_model or (
                        is_stateful(part) and not _is_trainers_own(part, self._trainer)
                    ):
                        raise _refuse_late(path, type(value).__name__)
            if not is_library_state(value):
                continue
            texts = [self._text_of(path, item, None) for item in vars(value).values()]
            self._late_objects[path] = value, texts
            before, texts_before = earlier.get(path, (None, None))
            if before is value and texts != texts_before and can_keep_state():
                raise _refuse_late(path, type(value).__name__)

    def _check_is_rebuilt(self, path: Path, value: object) -> None:
        first = self._first_fingerprints.get(path)
        has_saved_state = any(key in str(first) for key in (_TENSOR_KEY, _STATE_KEY))
        if not has_saved_state and first != _Opaque(value):
            kind = type(value).__name__
            what = "copy of the model" if isinstance(value, torch.nn.Module) else kind
            raise _refuse_late(path, what)

    # As text

    def _text_of(self, path: Path, value: Any, weights: "_Weights | None") -> str | None:
        """Returns JSON, or None for what cannot be saved. It sets copies of weights aside."""
        held: dict[str, torch.Tensor] = {}
        models: list[torch.nn.Module] = []

        def hold(tensor: torch.Tensor) -> dict[str, Any]:
            name = f"{values.name_of(path)}/{len(held)}"
            held[name] = tensor.detach()
            return {"__tensor__": name, "is_on_host": tensor.device.type == "cpu"}

        def as_held(leaf: Any) -> Any:
            return hold(leaf) if isinstance(leaf, torch.Tensor) else as_plain(leaf)

        def as_plain(leaf: Any) -> Any:
            if weights and isinstance(leaf, torch.Tensor) and weights.is_copy(leaf):
                return hold(leaf)
            if weights and isinstance(leaf, torch.nn.Module):
                models.append(leaf)
                place = (*path, len(models))
                if weights.is_copy(leaf) or self._has_changed(place, weights.others_in(leaf)):
                    return tracing.map_leaves(dict(leaf.state_dict()), as_held)
            if weights and is_stateful(leaf) and not _is_trainers_own(leaf, self._trainer):
                # A scheduler's functions are as the script makes them.
                state = {key: item for key, item in leaf.state_dict().items() if not callable(item)}
                return {"__state_dict__": tracing.map_leaves(state, as_held)}
            if is_random_generator(leaf):
                state = tracing.map_leaves(Frameworks().handle_of(leaf).state, _array_or_plain)
                return {"__generator__": state, "kind": codec.kind_of_generator(leaf)}
            if isinstance(leaf, itertools.count):
                # Only its text, such as `count(3, 2)`, shows where it is without advancing it.
                return {"__count__": repr(leaf).removeprefix("count(").removesuffix(")")}
            if (memory := shared_memory_of(leaf)) is not None:
                return {"__shared__": bytes(memory)}
            if isinstance(leaf, deque):
                return tracing.map_leaves(list(leaf), as_plain)
            if isinstance(leaf, tuple) and codec.is_simple(type(leaf)):
                # The text would have no names for its fields.
                raise values.UnsupportedError(values.type_name(leaf))
            # A subclass has more than its elements, such as a mask.
            is_subclass = isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray
            return _array_as_plain(leaf) if tracing.is_array(leaf) and not is_subclass else leaf

        # TRL's reference model is as large as the model, and changes only through a callback.
        if path == (_TRAINER, "ref_model"):
            return None
        try:
            text = json.dumps(values.encode(tracing.map_leaves(value, as_plain)))
        except (values.UnsupportedError, RecursionError):
            return None
        self._tensors |= held
        return text

    def _has_changed(self, place: Path, parameters: list[torch.Tensor]) -> bool:
        """Tells a model that the training changes from a teacher, which would only cost memory."""
        samples = samples_of(parameters)
        return samples != self._first_samples.setdefault(place, samples)

    # Restoring

    def _rewound(self) -> dict[str, list[str]]:
        """Returns the texts with which the epoch began, of what a loader's workers copy."""
        rewound = {}
        for key, texts in self._epoch_start.items():
            both = "".join([*texts, *self._texts[key]])
            if _TENSOR_KEY not in both and _SHARED_KEY not in both:
                rewound[key] = texts
        return rewound

    def _restore(self, by_key: dict[str, list[str]], *, is_epoch_start: bool) -> None:
        roots = self._roots()
        for key, texts in by_key.items():
            name, *path = values.decode(json.loads(key))
            if texts and name in roots:
                self._restore_path(roots[name], path, texts)
        # Afterwards, since a list has the text that it last had while it was short.
        self._objects.restore(
            lambda path: functools.reduce(_item_of, path[1:], roots.get(str(path[0]))),
            lambda path, value: _assign(roots.get(str(path[0]), {}), path[1:], value),
            is_epoch_start=is_epoch_start,
        )
        found = dict(self._walk())
        self._fingerprints = self._take_fingerprints(found)
        self._objects.follow(_opaque_among(found, self._fingerprints))
        self._positions = Positions(found)

    def _restore_path(self, root: Any, path: list[Any], texts: list[str]) -> None:
        """Assigns one saved value, or removes one that the training had removed."""
        owner = functools.reduce(_item_of, path[:-1], root)
        current = _item_of(owner, path[-1])
        if texts == [_REMOVED]:
            # What stands there may be a dict by now, with paths of its own.
            if isinstance(owner, dict) and not isinstance(current, dict):
                owner.pop(path[-1], None)
            return
        saved, *additions = (values.decode(json.loads(text)) for text in texts)
        for items in additions:
            saved += items
        _assign(root, path, self._filled(current, saved))

    def _filled(self, current: Any, saved: Any) -> Any:
        """Returns the saved value, if possible in the current object, which others may share."""
        if isinstance(saved, dict) and ("__tensor__" in saved or "__array__" in saved):
            return self._filled_array(current, saved)
        if isinstance(saved, dict) and "__generator__" in saved:
            kind = saved["kind"]
            generator = current if is_random_generator(current) else codec.new_generator(*kind)
            Frameworks().handle_of(generator).restore(self._filled(None, saved["__generator__"]))
            return generator
        if isinstance(saved, dict) and "__state_dict__" in saved:
            if is_stateful(current):
                state = self._filled(None, saved["__state_dict__"])
                current.load_state_dict(current.state_dict() | state)
            return current
        if isinstance(saved, dict) and "__table__" in saved:
            return tables.filled(current, self._filled(None, saved["__table__"]))
        if isinstance(saved, dict) and "__count__" in saved:
            return itertools.count(*ast.literal_eval(f"[{saved['__count__']}]"))
        if isinstance(saved, dict) and "__shared__" in saved:
            memory = shared_memory_of(current)
            if memory is not None and ctypes.sizeof(memory) == len(saved["__shared__"]):
                ctypes.memmove(ctypes.addressof(memory), saved["__shared__"], ctypes.sizeof(memory))
            return current
        if isinstance(saved, dict):
            old = current if isinstance(current, dict) else {}
            filled = {key: self._filled(old.get(key), item) for key, item in saved.items()}
            if isinstance(current, torch.nn.Module):
                current.load_state_dict(filled)
                return current
            return filled
        if not isinstance(saved, list | tuple):
            return saved
        is_alike = isinstance(current, list | tuple) and len(current) == len(saved)
        old_items = current if is_alike else [None] * len(saved)
        items = [self._filled(old, item) for old, item in zip(old_items, saved, strict=True)]
        if isinstance(current, list | deque):
            current.clear()
            current.extend(items)
            return current
        return type(saved)(items)

    def _filled_array(self, current: Any, saved: dict[str, Any]) -> Any:
        array = self._tensors[saved["__tensor__"]] if "__tensor__" in saved else _array_of(saved)
        if not isinstance(array, torch.Tensor):
            return array
        is_alike = isinstance(current, torch.Tensor) and current.shape == array.shape
        if is_alike and current.dtype == array.dtype:
            current.detach().copy_(array)
            return current
        return array if saved["is_on_host"] else array.to(self._trainer.args.device)


class _Opaque:
    """The fingerprint of a value that cannot be kept, such as a file or a model."""

    def __init__(self, value: object) -> None:
        # Not the identity, since a bound method is a new object each time.
        self._kind = type(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and self._kind is other._kind


class _Weights:
    """Tells a copy of the model, or of one of its tensors, from the model's own and from others."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def is_copy(self, value: object) -> bool:
        """Returns whether it is shaped like the model or one of its tensors, in other memory."""
        if isinstance(value, torch.nn.Module):
            parameters = list(value.parameters())
            shapes = [parameter.shape for parameter in self._model.parameters()]
            is_alike = [parameter.shape for parameter in parameters] == shapes
            return is_alike and any(map(self.is_copy, parameters))
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or not value.ndim:
            return False
        return value.shape in self._shapes and value.data_ptr() not in self._addresses

    def others_in(self, module: torch.nn.Module) -> list[torch.Tensor]:
        """Returns those of its parameters that are not the model's."""
        own = set(map(id, self._tensors))
        return [parameter for parameter in module.parameters() if id(parameter) not in own]

    @functools.cached_property
    def _shapes(self) -> set[torch.Size]:
        return {tensor.shape for tensor in self._tensors}

    @functools.cached_property
    def _addresses(self) -> set[int]:
        return {tensor.data_ptr() for tensor in self._tensors}

    @functools.cached_property
    def _tensors(self) -> list[torch.Tensor]:
        return [*self._model.parameters(), *self._model.buffers()]


def named_callbacks(trainer: Any) -> dict[str, Any]:
    """Returns the callbacks by the names of their classes. Checkpoints hold these names."""
    found: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        while name in found:
            name += "+"
        found[name] = callback
    return found


def _refuse_late(path: Path, what: str) -> TrainingError:
    return refuse(
        f"{'.'.join(map(str, path))}, a {what} that is made during the training, since a restart "
        "could not bring it back",
        "Make it in __init__ or in on_train_begin, and fill it later",
    )


def _attributes_of(root: object) -> dict[str, Any]:
    """Returns its attributes, with its classes' lists and dicts, which change in place."""
    if isinstance(root, ScriptVariables):
        return dict(root)
    of_classes = {
        name: value
        for kind in reversed(type(root).__mro__)
        for name, value in vars(kind).items()
        if isinstance(value, list | dict | deque)
    }
    return of_classes | vars(root)


def _is_long(value: object, weights: _Weights) -> bool:
    if isinstance(value, list) and value and weights.is_copy(value[0]):
        return False
    return isinstance(value, list | tuple | set | deque | dict) and len(value) > _MAX_ITEMS


def _may_hold_resource(value: object) -> bool:
    """Judges a list by its last item, so that a step's cost does not grow with it."""
    if isinstance(value, list | tuple | deque):
        return bool(value) and _may_hold_resource(value[-1])
    if isinstance(value, dict):
        return bool(value) and _may_hold_resource(next(reversed(value.values())))
    is_value = isinstance(value, (*values.SCALARS, torch.Tensor, np.ndarray))
    is_pythons = type(value) in codec.PYTHONS_TYPES.values() or codec.is_simple(type(value))
    return not (is_value or is_pythons or tables.is_table(value) or _is_record(value))


def _is_record(value: object) -> bool:
    return is_scripts_object(value) and not any(map(is_tool, vars(value).values()))


def _opaque_among(found: dict[Path, Any], fingerprints: dict[Path, object]) -> dict[Path, Any]:
    return {path: value for path, value in found.items() if isinstance(fingerprints[path], _Opaque)}


def _assign(root: Any, path: Sequence[Any], value: object) -> None:
    """Makes any dict on the way that the training had made."""
    owner = root
    for key in path[:-1]:
        inner = _item_of(owner, key)
        if inner is None:
            inner = {}
            entries_of(owner)[key] = inner
        owner = inner
    entries_of(owner)[path[-1]] = value


def _item_of(owner: Any, key: Any) -> Any:
    if not isinstance(owner, dict | ScriptVariables):
        return getattr(owner, str(key), None)
    try:
        # A defaultdict makes what belongs there.
        return owner[key]
    except KeyError:
        return None


def _owner_of(path: Path) -> Path:
    """Returns its root, or the object of which a variable is an attribute."""
    return (VARIABLES, str(path[1]).rpartition(".")[0]) if path[0] == VARIABLES else path[:1]


def _as_text(fingerprint: object) -> str | None:
    return fingerprint if isinstance(fingerprint, str) else None


def _key_of(path: Path) -> str:
    return json.dumps(values.encode(path))


def _is_trainers_own(value: object, trainer: Any) -> bool:
    """Returns whether the job's state has it, or what it wraps."""
    own = [trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler]
    own += [getattr(trainer.optimizer, "optimizer", None)]
    return any(value is part for part in own)


def _array_or_plain(value: Any) -> Any:
    return _array_as_plain(value) if isinstance(value, np.ndarray | torch.Tensor) else value


def _array_as_plain(array: Any) -> dict[str, Any]:
    described: dict[str, Any] = {"dtype": str(array.dtype), "shape": list(array.shape)}
    if isinstance(array, np.ndarray):
        return {"__array__": array.tobytes(), **described}
    if array.device.type == "cpu" and array.is_shared():
        described["__shared__"] = True
    # `contiguous` would leave a single element its stride, which `view` refuses.
    flat = array.cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
    data = flat.view(torch.uint8).numpy().tobytes()
    return {"__array__": data, "is_on_host": array.device.type == "cpu", **described}


def _array_of(plain: dict[str, Any]) -> Any:
    library, _, dtype = plain["dtype"].rpartition(".")
    data = np.frombuffer(plain["__array__"], np.uint8).copy()
    if not library:
        return data.view(dtype).reshape(plain["shape"])
    return torch.from_numpy(data).view(getattr(torch, dtype)).reshape(plain["shape"])
