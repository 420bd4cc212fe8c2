"""Saves the objects and large values that training changes, such as a library's container.

They are read only for a snapshot, and only on rank 0. One has changed if its pickle has, though no
pickle is stored. A change that cannot be saved is refused.
"""

import contextlib
import functools
import inspect
import json
import logging
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sized
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64

from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import UnsupportedError
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.hugging_face.script_state import codec, meters, tables, tracing
from elastic.frameworks.hugging_face.script_state.tracing import VARIABLES, Path
from elastic.frameworks.hugging_face.script_state.variables import is_scripts_object
from elastic.frameworks.hugging_face.validation import refuse
from elastic.runtime.loop.analysis.iterator_positions import is_iterator, position_of
from elastic.runtime.loop.analysis.variable_flow import is_random_generator
from elastic.runtime.script_code import is_script_module

log = logging.getLogger(__name__)

# Each begins the names of its tensors, and is the name of the one that has the JSON.
_LATEST = "<objects>"
_EPOCH_START = "<objects at the epoch's start>"
# How many objects deep the attributes count one by one, so that unchanged ones stay the script's.
_MAX_DEPTH = 4

# A value's path, and the attributes that lead on from it.
_Place = tuple[Path, tuple[str, ...]]


class _Sighting(NamedTuple):
    """How a value was found."""

    identity: int
    kind: type
    digest: int
    length: int


class SavedObjects:
    """Holds for a snapshot the changes since `begin`, and applies those of an earlier process."""

    def __init__(self, trainer: Any, rank: int) -> None:
        self._trainer = trainer
        self._rank = rank
        self._has_begun = False
        self._values: dict[Path, Any] = {}
        self._datasets: set[int] = set()
        self._first: dict[_Place, _Sighting] = {}
        # The objects from before the first step whose attributes count one by one.
        self._owners: dict[_Place, object] = {}
        # Of the script's and of libraries' objects from before the first step, by full name.
        self._classes: dict[str, type] = {}
        # From before the first step: the lists and sets, and the code of functions and layers.
        self._containers: dict[Path, object] = {}
        self._definitions: dict[Path, object] = {}
        self._changed: set[_Place] = set()
        # What the training has made that cannot be saved.
        self._late: dict[_Place, _Sighting] = {}
        self._latest: dict[str, torch.Tensor] | None = {}
        self._epoch_start: dict[str, torch.Tensor] = {}
        self._to_restore: dict[str, torch.Tensor] = {}
        # Those owners, the callbacks and the model's parts by name, and where its weights are.
        self._known: dict[str, object] = {}
        self._known_ids: set[int] = set()
        self._addresses: set[int] = set()

    def begin(self, found: dict[Path, Any], *, plain: dict[Path, Any], datasets: set[int]) -> None:
        """Notes the values as the script has made them. `datasets` are the ids of its data.

        The `plain` ones are saved elsewhere for as long as they stay so.
        """
        self._has_begun = True
        for path, value in (plain | found).items():
            if isinstance(value, list | set | deque):
                self._containers[path] = value
            elif definition := _definition_of(value):
                self._definitions[path] = definition
        self._values = found
        self._datasets = datasets | {id(self._trainer.eval_dataset)}
        self._find_known()
        parts = list(self._parts(is_first=True))
        self._find_known()
        for place, value in parts:
            self._first[place] = self._sight(value, self._classes)

    def follow(self, found: dict[Path, Any]) -> None:
        """Takes the values that there are after a step."""
        self._values = found
        if self._has_begun and not self.has_rest:
            self._latest = None

    def begin_epoch(self) -> None:
        """Copies the values with which the epoch's loader starts."""
        self._to_restore = {}
        if self._has_begun and self._rank == 0:
            self._latest = None
            taken = self._take(_EPOCH_START).items()
            self._epoch_start = {name: tensor.to("cpu", copy=True) for name, tensor in taken}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns what is saved."""
        if self._latest is None:
            self._latest = self._take(_LATEST)
        return self._latest | self._epoch_start

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        """Takes its own among the saved tensors. The script's objects get them in `restore`."""
        self._latest = {name: each for name, each in tensors.items() if name.startswith(_LATEST)}
        self._epoch_start = {
            name: each for name, each in tensors.items() if name.startswith(_EPOCH_START)
        }
        self._to_restore = self._latest | self._epoch_start

    @property
    def has_rest(self) -> bool:
        """Whether the latest values are yet to be restored."""
        return bool(self._to_restore)

    def restore(
        self,
        read: Callable[[Path], Any],
        assign: Callable[[Path, Any], None],
        *,
        is_epoch_start: bool,
    ) -> None:
        """Assigns the values with which the epoch began, or else the latest."""
        tensors = self._to_restore
        text = tensors.get(_EPOCH_START if is_epoch_start else _LATEST)
        if not is_epoch_start:
            self._to_restore = {}
        if text is None:
            return
        decoder = codec.Decoder(
            self._known,
            find_class=self._find_class,
            tensors=tensors,
            device=self._trainer.args.device,
        )
        for encoded_place, is_in_place, saved in json.loads(text.numpy().tobytes()):
            place: _Place = values.decode(encoded_place)
            path, names = place
            owner = self._owners.get((path, names[:-1]))
            # The script may make it on rank 0 alone, or may have been edited.
            if names and owner is None:
                continue
            current = codec.attributes_of(owner).get(names[-1]) if names else read(path)
            try:
                value = _decode(decoder, saved, current if is_in_place else None)
            except UnsupportedError as error:
                if self._rank == 0:
                    raise _refuse_change(place, error) from None
                log.debug("this rank goes without %s: %s", _name_of(place), error)
                continue
            self._changed.add(place)
            if names:
                codec.set_attribute(owner, names[-1], value)
            else:
                assign(path, value)

    # Finding

    def _parts(self, *, is_first: bool = False) -> Iterator[tuple[_Place, Any]]:
        """Yields the values, and in place of an object from before the training its attributes."""
        seen = set(self._known_ids)

        def visit(place: _Place, value: Any) -> Iterator[tuple[_Place, Any]]:
            path, names = place
            is_new = is_first and len(names) < _MAX_DEPTH and id(value) not in seen
            if is_new and self._is_owner(value):
                seen.add(id(value))
                self._owners[place] = value
                self._classes[values.type_name(value)] = type(value)
            if place not in self._owners or self._owners[place] is not value:
                yield place, value
                return
            # What else a client or a session has is about its connection, and may be a secret.
            has_connection = hasattr(type(value), "close")
            for name, inner in codec.attributes_of(value).items():
                if not has_connection or _has_only_numbers(inner):
                    yield from visit((path, (*names, name)), inner)

        for path, value in self._values.items():
            yield from visit((path, ()), value)

    def _is_owner(self, value: object) -> bool:
        if self._is_tool(value) or _saves_itself(value) or tables.is_table(value):
            return False
        kind: type = type(value)
        return codec.base_of(kind) is object and kind not in codec.PYTHONS_TYPES.values()

    def _is_tool(self, value: object) -> bool:
        if issubclass(type(value), torch.Tensor):
            tensor: Any = value
            return tensor.layout != torch.strided or tensor.data_ptr() in self._addresses
        return id(value) in self._datasets or meters.is_tool(value)

    def _find_known(self) -> None:
        model = self._trainer.model
        parts = [*model.named_modules(), *model.named_parameters(), *model.named_buffers()]
        self._known = {f"model.{name}": part for name, part in parts}
        self._known |= {repr(place): owner for place, owner in self._owners.items()}
        self._addresses = {part.data_ptr() for _, part in parts if isinstance(part, torch.Tensor)}
        for number, callback in enumerate(self._trainer.callback_handler.callbacks):
            self._known[f"callback {number} {type(callback).__name__}"] = callback
        self._known_ids = set(map(id, self._known.values()))

    def _sight(self, value: Any, classes: dict[str, type]) -> _Sighting:
        hasher = _Hasher(self._known_ids, self._is_tool, classes)
        length = 0
        try:
            is_saved_whole = _saves_itself(value) and not self._is_tool(value)
            hasher.dump(value.state_dict() if is_saved_whole else value)
            if isinstance(value, Sized) and not self._is_tool(value):
                length = len(value)
        except Exception as error:
            # A library's `__len__` or `__getstate__` may raise anything.
            log.debug("a %s cannot be read in full: %s", type(value).__name__, error)
        return _Sighting(id(value), type(value), hasher.digest.intdigest(), length)

    def _has_changed(self, place: _Place, value: object) -> bool:
        first = self._first.get(place)
        if first is None or place in self._changed:
            return True
        now = self._sight(value, {})
        return (now.digest, now.length) != (first.digest, first.length)

    def _is_other_code(self, place: _Place, value: Any) -> bool:
        """Returns whether a function or a layer has been replaced, and not only wrapped."""
        path, names = place
        first = self._definitions.get(path)
        if names or first is None or _definition_of(value) is None:
            return False
        if isinstance(value, torch.nn.Module):
            return all(type(module) is not first for module in value.modules())
        return first != _definition_of(value) or place in self._changed

    def _would_lose(self, place: _Place, value: object, tool: object) -> bool:
        """Returns whether a changed value that holds the tool is more than the process's own."""
        first = self._first.get(place)
        if is_iterator(tool) and first and first.identity == id(value):
            return True
        return self._containers.get(place[0]) is value and not meters.is_resource(tool)

    # Saving

    def _take(self, prefix: str) -> dict[str, torch.Tensor]:
        """Returns the changed values, as tensors whose names begin with `prefix`."""
        tensors: dict[str, torch.Tensor] = {}

        def hold(tensor: torch.Tensor) -> str:
            name = f"{prefix}/{len(tensors)}"
            tensors[name] = tensor
            return name

        self._find_known()
        encoder = codec.Encoder(
            self._known, is_tool=self._is_tool, find_class=self._find_class, hold=hold
        )
        entries: dict[_Place, list[Any]] = {}
        flags: set[_Place] = set()
        with_new_tools: set[Path] = set()
        for place, value in self._parts():
            # A result of a forward pass.
            if isinstance(value, torch.Tensor) and value.grad_fn is not None:
                continue
            if self._is_other_code(place, value):
                self._changed.add(place)
                entries[place] = [values.encode(place), False, _encode_function(place, value)]
                continue
            if not self._has_changed(place, value):
                continue
            self._changed.add(place)
            first = self._first.get(place)
            is_in_place = first is not None and first.identity == id(value)
            try:
                saved = self._encode(encoder, value, is_in_place=is_in_place)
            except codec.ToolError as error:
                with_new_tools.add(place[0])
                if is_scripts_object(value) or self._would_lose(place, value, error.tool):
                    self._check_is_scratch(place, value, error)
            except UnsupportedError as error:
                self._check_is_scratch(place, value, error)
            else:
                entries[place] = [values.encode(place), is_in_place, saved]
                if isinstance(value, bool):
                    flags.add(place)
        for place in flags:
            # It may say that a file is open, which a new process has yet to do.
            if place[0] in with_new_tools:
                del entries[place]
        if not entries:
            return {}
        text = bytearray(json.dumps(list(entries.values())).encode())
        return tensors | {prefix: torch.frombuffer(text, dtype=torch.uint8)}

    def _encode(self, encoder: codec.Encoder, value: Any, *, is_in_place: bool) -> list[Any]:
        if is_in_place and _saves_itself(value) and not self._is_tool(value):
            return ["state_dict", encoder.encode(value.state_dict())]
        return encoder.encode(value)

    def _check_is_scratch(self, place: _Place, value: object, error: UnsupportedError) -> None:
        """Refuses a value that cannot be saved, unless the training makes it anew for each use."""
        if place[1][-1:] == (_compat.PANDAS_CACHE,):
            return
        first = self._first.get(place)
        is_first = place in self._owners or self._containers.get(place[0]) is value
        if is_first or (first and first.kind is type(value)):
            raise _refuse_change(place, error)
        now = self._sight(value, {})
        before = self._late.setdefault(place, now)
        is_changed_in_place = now.identity == before.identity and now.digest != before.digest
        if is_changed_in_place or now.length > before.length:
            raise _refuse_change(place, error)
        self._late[place] = now

    def _find_class(self, name: str) -> type:
        """Returns a class of which a checkpoint may make objects, or raises `UnsupportedError`.

        It is the script's own, or from a library whose objects the script had made itself.
        """
        if name in codec.PYTHONS_TYPES:
            return codec.PYTHONS_TYPES[name]
        kind = self._classes.get(name) or codec.find_imported(name)
        if not isinstance(kind, type) or hasattr(kind, "__del__"):
            raise UnsupportedError(name)
        package = name.partition(".")[0]
        is_in_use = any(known.startswith(f"{package}.") for known in self._classes)
        is_library = is_in_use and package not in (*sys.stdlib_module_names, "torch", "numpy")
        if not (is_library or is_script_module(kind.__module__)):
            raise UnsupportedError(name)
        return kind


class _Hasher(pickle.Pickler):
    """Hashes a value's pickle, with a name in place of each part that is not the value's own."""

    def __init__(
        self, known_ids: set[int], is_tool: Callable[[object], bool], classes: dict[str, type]
    ) -> None:
        """It adds the classes that it meets to `classes`."""
        self.digest = xxh3_64()
        self._known_ids = known_ids
        self._is_tool = is_tool
        self._classes = classes
        super().__init__(SimpleNamespace(write=self.digest.update), pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        name = values.type_name(value)
        if id(value) in self._known_ids:
            return str, (name,)
        if is_iterator(value) and (self._is_tool(value) or codec.is_simple(type(value))):
            position = position_of(value)
            return str, (name, position.offsets, position.numbers)
        if self._is_tool(value):
            return str, (name,)
        if not codec.is_simple(type(value)):
            self._classes[name] = type(value)
        if isinstance(value, torch.Tensor):
            flat = value.detach().to("cpu", memory_format=torch.contiguous_format).reshape(-1)
            return str, (tuple(value.shape), flat.view(torch.uint8).numpy())
        try:
            reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            log.debug("a %s has no pickle: %s", name, error)
            reduced = name
        return (str, (name, codec.attributes_of(value))) if isinstance(reduced, str) else reduced


def _decode(decoder: codec.Decoder, saved: list[Any], current: Any) -> Any:
    if saved[0] == "function":
        return _find_function(saved[1])
    if saved[0] != "state_dict":
        return decoder.decode(saved, current)
    if not _saves_itself(current):
        raise UnsupportedError("state for an object that is gone")
    current.load_state_dict(decoder.decode(saved[1], None))
    return current


def _definition_of(value: Any) -> object:
    """Returns a layer's class or a function's code, and None for anything else."""
    if isinstance(value, torch.nn.Module):
        return type(value)
    function = value.func if isinstance(value, functools.partial) else value
    if not inspect.isroutine(function):
        return None
    function = inspect.unwrap(function)
    return getattr(function, "__code__", getattr(function, "__qualname__", None))


def _encode_function(place: _Place, value: Any) -> list[Any]:
    """Names a function that has replaced another, or refuses one that has no lasting name."""
    name = f"{value.__module__}.{getattr(value, '__qualname__', '')}"
    with contextlib.suppress(UnsupportedError):
        if _find_function(name) is value:
            return ["function", name]
    raise refuse(
        f"replacing {_name_of(place)} during the training, since a restart could not bring back "
        f"the new {type(value).__name__}",
        "Use functions from the top level of a file, or choose by a number or a string",
    )


def _find_function(name: str) -> object:
    """Returns one that a checkpoint may name: the script's own, or a loss of torch's."""
    function = codec.find_imported(name)
    module = getattr(function, "__module__", None) or ""
    is_allowed = module == "torch.nn.functional" or is_script_module(module)
    if not (inspect.isfunction(function) and is_allowed):
        raise UnsupportedError(f"function {name}")
    return function


def _saves_itself(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _has_only_numbers(value: object) -> bool:
    kinds = (int, float, np.number, np.ndarray, torch.Tensor)
    leaves = tracing.leaves_of(value)
    is_numeric = all(isinstance(leaf, kinds) or is_random_generator(leaf) for leaf in leaves)
    return is_numeric and not isinstance(value, bool)


def _name_of(place: _Place) -> str:
    path, names = place
    return ".".join(map(str, (*path, *names))).removeprefix(f"{VARIABLES}.")


def _refuse_change(place: _Place, error: UnsupportedError) -> TrainingError:
    return refuse(
        f"changing {_name_of(place)} during the training, since a restart could not bring back "
        f"its {error}",
        "Make it in __init__, and keep its contents in lists, dicts, arrays or tensors, or give "
        "its class state_dict() and load_state_dict(). Keep a temporary object in a local variable",
    )
