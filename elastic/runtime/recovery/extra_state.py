"""What a script's objects have beyond their state dicts, which is kept beside the state.

That is: which parameters are frozen, which have been added to an optimizer, their gradients, which
modules are in eval mode, and what the script had set when it began, by which a later launch tells
an edit of the script.
"""

import contextlib
import functools
import json
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from elastic.checkpoint import values
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.ranks import Agreement
from elastic.checkpoint.values import Names
from elastic.runtime.recovery.contents import Contents
from elastic.runtime.recovery.glance import Glance
from elastic.runtime.recovery.pending_gradients import GradientState
from elastic.runtime.recovery.settings import Origin, SettingsRecord


class _Owner(NamedTuple):
    """One of the state's objects, as the script has set it up outside its loops."""

    # Gives the object while it lives, and None for a tensor, which a script may replace.
    target: Callable[[], object]
    # The names of its frozen parameters.
    frozen: set[str]
    # How many parameters each of an optimizer's groups began with.
    group_sizes: list[int]
    # Whether each of its modules began in training mode.
    modes: dict[str, bool]


class ExtraState:
    def __init__(self) -> None:
        # Names the launch.
        self.run: str | None = None
        self._owners: dict[str, _Owner] = {}
        # The parameters that were frozen at the last snapshot or load, by their owner.
        self._latest_frozen: dict[str, set[str]] = {}
        self._settings: dict[str, SettingsRecord] = {}
        # Those of `_settings` that the present loop's state has.
        self._current: list[str] = []
        # Of the last glance.
        self._gradients: GradientState | None = None

    def begin_loop(self, state: object, run: str) -> None:
        """Notes what the script has set, before anything is loaded. Also for a skipped loop."""
        self.run = run
        contents = Contents(state)
        for framework in {parameter.framework for parameter in contents.parameters.values()}:
            framework.watch_steps()
        earlier = dict(self._latest_frozen)
        self._note_frozen(contents)
        for name, value in contents.objects.items():
            target, frozen = _reference_to(value), self._latest_frozen[name]
            owner = self._owners.get(name)
            if owner is None or owner.target() is not target():
                modes = {path: module.training for path, module in _modules_in(name, value)}
                self._owners[name] = _Owner(
                    target, set(frozen), _group_sizes(contents, name), modes
                )
            else:
                owner.frozen.difference_update(earlier[name] - frozen)
                owner.frozen.update(frozen - earlier[name])
        self._current = []
        for framework in contents.frameworks:
            for name, tunable in framework.tunables_in(contents.objects):
                known = self._settings.get(name)
                if known is None or known.tunable.target is not tunable.target:
                    self._settings[name] = SettingsRecord(name, tunable)
                self._settings[name].begin_loop()
                self._current.append(name)

    def end_loop(self) -> None:
        """Lets go of the script's tensors."""
        self._gradients = None

    def _note_frozen(self, contents: Contents) -> Names:
        frozen = Names()
        self._latest_frozen |= {name: set() for name in contents.objects}
        for parameter in contents.parameters.values():
            if not parameter.framework.autograd.trains(parameter.tensor):
                frozen.append(parameter.names[0])
                self._latest_frozen[parameter.owner].add(parameter.names[0])
        return frozen

    # Saving

    def add_to(self, glance: Glance) -> bool:
        """All but the pending gradients. Returns whether this rank has any of those."""
        began = time.monotonic()
        contents = Contents(glance.state)
        self._gradients = GradientState(contents)
        if not (contents.parameters or self._current):
            return False
        gradients, has_pending = self._gradients.describe()
        firsts = [self._owners[name] for name in contents.objects if name in self._owners]
        extra = {
            "frozen": self._note_frozen(contents),
            "first_frozen": Names(name for first in firsts for name in sorted(first.frozen)),
            **self._changed_modes(contents),
            "added": self._added_parameters(contents),
            "settings": {name: self._settings[name].to_save() for name in self._current},
        }
        glance.add_extra(extra | gradients)
        glance.seconds += time.monotonic() - began
        return has_pending

    def add_pending_gradients(self, glance: Glance, agreement: Agreement) -> None:
        """After `add_to`. Every rank calls it, if that was true on any."""
        assert self._gradients is not None
        glance.add_extra(self._gradients.collect_pending(agreement))

    def _modules_with_first_modes(self, contents: Contents) -> Iterator[tuple[str, Any, bool]]:
        for name in contents.objects.keys() & self._owners.keys():
            modes = self._owners[name].modes
            for path, module in _modules_in(name, contents.objects[name]):
                yield path, module, modes.get(path, True)

    def _changed_modes(self, contents: Contents) -> dict[str, Names]:
        changed = {"to_train": Names(), "to_eval": Names()}
        for path, module, first in self._modules_with_first_modes(contents):
            if module.training != first:
                changed["to_train" if module.training else "to_eval"].append(path)
        return {key: Names(sorted(paths)) for key, paths in changed.items()}

    def _added_parameters(self, contents: Contents) -> dict[str, dict[int, Any]]:
        """By optimizer and group."""
        added: dict[str, dict[int, Any]] = {}
        for name, framework in contents.optimizers.items():
            if name not in self._owners:
                continue
            sizes = self._owners[name].group_sizes
            for number, group in enumerate(framework.groups_of(contents.objects[name])):
                is_new = number >= len(sizes)
                tensors = group["params"] if is_new else group["params"][sizes[number] :]
                if tensors or is_new:
                    names = Names(contents.parameters[id(tensor)].names[0] for tensor in tensors)
                    settings = json.dumps(values.encode(framework.group_settings(group)))
                    added.setdefault(name, {})[number] = {"params": names, "settings": settings}
        return added

    # Restoring

    @contextlib.contextmanager
    def with_added_parameters(self, state: object, extra: dict[str, Any]) -> Iterator[None]:
        """Around a load: gives the optimizers what the loop had added to them."""
        contents = Contents(state)
        sizes = {name: _group_sizes(contents, name) for name in contents.optimizers}
        for name, groups in extra.get("added", {}).items():
            if name in contents.optimizers:
                _add_parameters(contents, name, groups)
        try:
            yield
        except CheckpointError:
            # An older state, which is tried next, may not have them.
            for name, framework in contents.optimizers.items():
                own = framework.groups_of(contents.objects[name])
                del own[len(sizes[name]) :]
                for group, size in zip(own, sizes[name], strict=True):
                    del group["params"][size:]
            raise

    def restore(self, state: object, extra: dict[str, Any], origin: Origin, rank: int) -> None:
        """After the state has been loaded. Earlier releases have kept nothing beside it."""
        for name in self._current:
            self._settings[name].resume(extra.get("settings", {}).get(name), origin, says=rank == 0)
        if not extra:
            return
        contents = Contents(state)
        frozen, first_frozen = set(extra["frozen"]), set(extra["first_frozen"])
        frozen_anew = set()
        for parameter in contents.parameters.values():
            first = self._owners.get(parameter.owner)
            if first is None:
                continue  # The load has just put it in the state.
            begins_frozen = parameter.names[0] in first.frozen
            is_edited = begins_frozen != bool(parameter.name_in(first_frozen))
            is_frozen = begins_frozen if is_edited else bool(parameter.name_in(frozen))
            if parameter.framework.autograd.trains(parameter.tensor) == is_frozen:
                parameter.framework.set_trains(parameter.tensor, not is_frozen)
            if is_edited and is_frozen:
                frozen_anew.add(id(parameter.tensor))
        self._note_frozen(contents)
        to_train, to_eval = set(extra["to_train"]), set(extra["to_eval"])
        for path, module, began_training in self._modules_with_first_modes(contents):
            module.training = path in to_train or (began_training and path not in to_eval)
        GradientState(contents).restore(extra, rank, frozen_anew)


@functools.cache
def this_extra_state() -> ExtraState:
    """One for the process, which sees the script's objects before anything is loaded into them."""
    return ExtraState()


def _reference_to(value: object) -> Callable[[], object]:
    if hasattr(value, "state_dict") and hasattr(value, "__weakref__"):
        return weakref.ref(value)
    return lambda: None


def _modules_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(type(value), "named_children"):
        yield path, value
        for name, child in value.named_children():
            yield from _modules_in(f"{path}.{name}", child)


def _group_sizes(contents: Contents, name: str) -> list[int]:
    if name not in contents.optimizers:
        return []
    groups = contents.optimizers[name].groups_of(contents.objects[name])
    return [len(group["params"]) for group in groups]


def _add_parameters(contents: Contents, name: str, added: dict[int, Any]) -> None:
    optimizer, framework = contents.objects[name], contents.optimizers[name]
    by_name = {name: own.tensor for own in contents.parameters.values() for name in own.names}
    for number, saved in sorted(added.items()):
        groups = framework.groups_of(optimizer)
        present = {id(tensor) for group in groups for tensor in group["params"]}
        # Another pipeline stage has the others.
        wanted = {id(by_name[name]): by_name[name] for name in saved["params"] if name in by_name}
        tensors = [tensor for key, tensor in wanted.items() if key not in present]
        if number < len(groups):
            groups[number]["params"].extend(tensors)
        else:
            framework.add_group(optimizer, tensors, values.decode(json.loads(saved["settings"])))
