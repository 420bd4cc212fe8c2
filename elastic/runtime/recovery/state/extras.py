"""What a script's objects have beyond their state dicts, which is kept beside the state.

That is: which parameters are frozen, which have been added to an optimizer, their gradients, which
modules are in eval mode, which entries have another shape, each rank's metrics, and what the script
had set when it began, by which a later launch tells an edit of the script.
"""

import contextlib
import functools
import json
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Names, PerRank
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, RankSync, SingleRank
from elastic.collectives.group import Group
from elastic.errors import TrainingError
from elastic.formatting import count
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.recovery.state.contents import StateContents
from elastic.runtime.recovery.state.gradients import GradientState
from elastic.runtime.recovery.state.metrics import MetricState
from elastic.runtime.recovery.state.outline import Outline
from elastic.runtime.recovery.state.settings import Option, Origin, SettingsRecord

_ALONE = RankSync(SingleRank(), "take a snapshot", DEFAULT_TIMEOUT)
_PER_RANK_FLAGS = ("frozen", "to_train", "to_eval", "added")


class _InitialSetup(NamedTuple):
    """One of the state's objects, as the script has set it up outside its loops."""

    # Gives the object while it lives, and None for a tensor, which a script may replace.
    target: Callable[[], object]
    # The names of its frozen parameters.
    frozen: set[str]
    # How many parameters each of an optimizer's groups began with.
    group_sizes: list[int]
    # Whether each of its modules began in training mode.
    modes: dict[str, bool]
    # The settings of its parameters, or those of a `ShardedOptimizer`, that have never changed.
    options: dict[str, Any]


class ExtraState:
    """Saves and restores it, and remembers how the script had set its objects up."""

    def __init__(self, *, is_per_rank: bool = False) -> None:
        self._initial: dict[str, _InitialSetup] = {}
        # The parameters that were frozen at the last snapshot or load, by their owner.
        self._latest_frozen: dict[str, set[str]] = {}
        self._settings: dict[str, SettingsRecord] = {}
        # Those of `_settings` that the present loop's state has.
        self._current_settings: list[str] = []
        # Of the last `add_to`.
        self._gradients: GradientState | None = None
        self._outline = Outline(None)
        self._metrics = MetricState()
        # The same for the objects inside `PerRank`, of which each rank keeps its own.
        self._per_rank = None if is_per_rank else ExtraState(is_per_rank=True)

    def begin_loop(self, state: object) -> None:
        """Notes what the script has set, before anything is loaded. Also for a skipped loop."""
        contents = StateContents(state)
        self._outline = Outline(state)
        if self._per_rank:
            self._per_rank.begin_loop(_per_rank_state(contents))
        for framework in {parameter.framework for parameter in contents.parameters.values()}:
            framework.watch_steps()
        self._note_setup(contents)
        self._note_settings(contents)

    def _note_setup(self, contents: StateContents) -> None:
        earlier_frozen = dict(self._latest_frozen)
        self._note_frozen(contents)
        options = _options_by_owner(contents)
        for name, value in contents.objects.items():
            target = _reference_to(value)
            frozen = self._latest_frozen[name]
            initial = self._initial.get(name)
            if initial is None or initial.target() is not target():
                self._initial[name] = _InitialSetup(
                    target,
                    frozen=set(frozen),
                    group_sizes=_group_sizes(contents, name),
                    modes={path: module.training for path, module in contents.modules_of(name)},
                    options={option: table[key] for option, table, key in options[name]},
                )
            else:
                # Only what the code between two loops has frozen or thawed.
                initial.frozen.difference_update(earlier_frozen[name] - frozen)
                initial.frozen.update(frozen - earlier_frozen[name])

    def _note_settings(self, contents: StateContents) -> None:
        self._current_settings = []
        for framework in contents.frameworks:
            for name, tunable in framework.tunables_in(contents.objects):
                known = self._settings.get(name)
                if known is None or known.tunable.target is not tunable.target:
                    self._settings[name] = SettingsRecord(name, tunable)
                self._settings[name].begin_loop()
                self._current_settings.append(name)

    def begin_steps(self, state: object) -> None:
        """Notes what the code at the top of an epoch has made."""
        contents = StateContents(state)
        self._outline.begin_steps(contents)
        if self._per_rank:
            self._per_rank.begin_steps(_per_rank_state(contents))
            self._metrics.begin_steps(state)

    def end_step(self, ranks: Group) -> None:
        """Notes what a step has done to the metrics. All ranks call it."""
        self._metrics.end_step(ranks)

    def end_loop(self) -> None:
        """Lets go of the script's tensors."""
        self._gradients = None
        self._metrics.end_loop()
        if self._per_rank:
            self._per_rank.end_loop()

    def _note_frozen(self, contents: StateContents) -> Names:
        """Remembers which parameters are frozen now, and returns their names."""
        frozen = Names()
        self._latest_frozen |= {name: set() for name in contents.objects}
        for parameter in contents.parameters.values():
            if not parameter.framework.autograd.requires_grad(parameter.tensor):
                frozen.append(parameter.names[0])
                self._latest_frozen[parameter.owner].add(parameter.names[0])
        return frozen

    # Saving

    def add_to(self, flat: FlatState) -> bool:
        """Adds all but the pending gradients. Returns whether this rank has any of those."""
        began = time.monotonic()
        contents = StateContents(flat.state, flat.listings)
        extra, has_pending = self._describe(contents)
        if self._per_rank and contents.per_rank:
            own, _ = self._per_rank._describe(
                StateContents(_per_rank_state(contents), flat.listings)
            )
            assert self._per_rank._gradients is not None
            if own:
                own |= self._per_rank._gradients.collect_pending(_ALONE)
                extra["per_rank"] = PerRank(own)
        if metrics := self._metrics.dump(flat.state):
            extra["metrics"] = PerRank(metrics)
        if extra:
            flat.add_extra(extra)
        flat.seconds += time.monotonic() - began
        return has_pending

    def _describe(self, contents: StateContents) -> tuple[dict[str, Any], bool]:
        self._gradients = GradientState(contents)
        self._outline.check(contents)
        reshaped = {"reshaped": Names(self._outline.reshaped)} if self._outline.reshaped else {}
        if not (contents.parameters or self._current_settings):
            return reshaped, False
        gradients, has_pending = self._gradients.describe()
        initials = [self._initial[name] for name in contents.objects if name in self._initial]
        extra = {
            "frozen": self._note_frozen(contents),
            "first_frozen": Names(name for initial in initials for name in sorted(initial.frozen)),
            **self._changed_modes(contents),
            "added": self._added_parameters(contents),
            "settings": {name: self._settings[name].to_save() for name in self._current_settings},
        }
        if options := self._changed_options(contents):
            extra["options"] = options
        return extra | gradients | reshaped, has_pending

    def add_pending_gradients(self, flat: FlatState, ranks: RankSync) -> None:
        """Adds the rest after `add_to`. Every rank calls it, if that has returned True on any."""
        assert self._gradients is not None
        flat.add_extra(self._gradients.collect_pending(ranks))

    def _modules_with_first_modes(self, contents: StateContents) -> Iterator[tuple[str, Any, bool]]:
        for name in contents.objects.keys() & self._initial.keys():
            modes = self._initial[name].modes
            for path, module in contents.modules_of(name):
                yield path, module, modes.get(path, True)

    def _changed_modes(self, contents: StateContents) -> dict[str, Names]:
        changed = {"to_train": Names(), "to_eval": Names()}
        for path, module, first in self._modules_with_first_modes(contents):
            if module.training != first:
                changed["to_train" if module.training else "to_eval"].append(path)
        return {key: Names(sorted(paths)) for key, paths in changed.items()}

    def _changed_options(self, contents: StateContents) -> dict[str, Any]:
        changed = {}
        for owner, options in _options_by_owner(contents).items():
            first = self._initial[owner].options if owner in self._initial else {}
            for name, table, key in options:
                if name not in first or table[key] != first[name]:
                    # It stays in, since a restart may first load an epoch's start that has it.
                    first.pop(name, None)
                    changed[name] = table[key]
        return changed

    def _added_parameters(self, contents: StateContents) -> dict[str, dict[int, Any]]:
        """Returns the parameters that the loop has added, by optimizer and group."""
        added: dict[str, dict[int, Any]] = {}
        for name, framework in contents.optimizers.items():
            if name not in self._initial:
                continue
            sizes = self._initial[name].group_sizes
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
    def with_added_parameters(
        self, state: object, extra: dict[str, Any], rank: int
    ) -> Iterator[None]:
        """Gives the optimizers what the loop had added to them, and undoes it if the load fails."""
        contents = StateContents(state)
        per_rank_context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        saved = extra.get("per_rank")
        if self._per_rank and saved:
            own = saved.get(rank, saved.get(0, {}))
            for name, holder in contents.per_rank.items():
                if values.name_of((name, "value")) in own.get("reshaped", ()):
                    holder.value = None
            per_rank_context = self._per_rank.with_added_parameters(
                _per_rank_state(contents), own, rank
            )
        sizes = {name: _group_sizes(contents, name) for name in contents.optimizers}
        for name, groups in extra.get("added", {}).items():
            if name in contents.optimizers:
                _add_parameters(contents, name, groups)
        _fit_functions(contents)
        try:
            with per_rank_context:
                yield
        except CheckpointError:
            # An older state, which is tried next, may not have them.
            for name, framework in contents.optimizers.items():
                own = framework.groups_of(contents.objects[name])
                del own[len(sizes[name]) :]
                for group, size in zip(own, sizes[name], strict=True):
                    del group["params"][size:]
            _fit_functions(contents)
            raise

    def restore(self, state: object, extra: dict[str, Any], *, origin: Origin, rank: int) -> None:
        """Restores what was kept beside a state that has just been loaded, if anything was."""
        for name in self._current_settings:
            self._settings[name].resume(
                extra.get("settings", {}).get(name), origin, warns=rank == 0
            )
        contents = StateContents(state)
        self._outline.reshaped |= dict.fromkeys(extra.get("reshaped", ()))
        saved_options = extra.get("options", {})
        for options in _options_by_owner(contents).values():
            for name, table, key in options:
                table[key] = saved_options.get(name, table[key])
        self._changed_options(contents)
        if "metrics" in extra:
            self._metrics.load(state, extra["metrics"], origin, rank)
        if "frozen" in extra:
            self._restore_parameters(contents, extra, rank)
        if self._per_rank and contents.per_rank:
            own = _extra_of_rank(extra.get("per_rank", {}), origin, rank)
            self._per_rank.restore(_per_rank_state(contents), own, origin=origin, rank=rank)

    def _restore_parameters(
        self, contents: StateContents, extra: dict[str, Any], rank: int
    ) -> None:
        frozen = set(extra["frozen"])
        first_frozen = set(extra["first_frozen"])
        newly_frozen = set()
        for parameter in contents.parameters.values():
            initial = self._initial.get(parameter.owner)
            if initial is None:
                continue  # The load has just put it in the state.
            begins_frozen = parameter.names[0] in initial.frozen
            # If the script has been edited to freeze or thaw it, that counts over what was saved.
            is_edited = begins_frozen != bool(parameter.name_in(first_frozen))
            is_frozen = begins_frozen if is_edited else bool(parameter.name_in(frozen))
            if parameter.framework.autograd.requires_grad(parameter.tensor) == is_frozen:
                parameter.framework.set_trains(parameter.tensor, not is_frozen)
            if is_edited and is_frozen:
                newly_frozen.add(id(parameter.tensor))
        self._note_frozen(contents)
        to_train = set(extra["to_train"])
        to_eval = set(extra["to_eval"])
        for path, module, began_training in self._modules_with_first_modes(contents):
            module.training = path in to_train or (began_training and path not in to_eval)
        GradientState(contents).restore(extra, rank, newly_frozen)


@functools.cache
def this_extra_state() -> ExtraState:
    """Returns the process's one, which sees the script's objects before anything is loaded."""
    return ExtraState()


def _per_rank_state(contents: StateContents) -> dict[str, Any]:
    # Their own dicts, so that what is put there is the `PerRank`'s value.
    return {name: vars(holder) for name, holder in contents.per_rank.items()}


def _extra_of_rank(saved: dict[int, dict[str, Any]], origin: Origin, rank: int) -> dict[str, Any]:
    """Returns what was kept beside this rank's `PerRank` values.

    On another size the script merges the values, so what is beside them must need no merging.
    """
    if origin.size == origin.size_now or not saved:
        return saved.get(rank, {})
    first = saved[min(saved)]
    for own in saved.values():
        differs = any(own.get(key) != first.get(key) for key in _PER_RANK_FLAGS)
        if differs or own.get("pending"):
            what = "frozen layers or modes that differ" if differs else "unused gradients"
            raise TrainingError(
                f"{origin.name} has {what} inside an elastic.PerRank, which its merge function "
                f"does not see. Resume on {count(origin.size, 'rank')}. To change the size, have "
                "those models alike on all ranks, and their gradients cleared, after each step."
            )
    return first


def _fit_functions(contents: StateContents) -> None:
    """Gives each group that the loop has added the function of the last that it began with."""
    for value in contents.objects.values():
        for framework in contents.frameworks:
            for functions in framework.functions_of(value):
                # Paddle's schedulers know no optimizer, and have one function for all groups.
                optimizer = vars(value).get("optimizer")
                if optimizer:
                    groups = len(framework.groups_of(optimizer))
                    functions[:] = (functions + functions[-1:] * groups)[:groups]


def _options_by_owner(contents: StateContents) -> dict[str, list[Option]]:
    """Returns the settings that are neither in a state dict nor in a `SettingsRecord`."""
    options: dict[str, list[Option]] = {name: [] for name in contents.objects}
    for parameter in contents.parameters.values():
        for name, table, key in parameter.framework.options_of(parameter.tensor):
            options[parameter.owner].append((f"{parameter.names[0]} {name}", table, key))
    for name, value in contents.objects.items():
        if isinstance(value, ShardedOptimizerBase):
            options[name].append((f"{name} max_grad_norm", vars(value), "max_grad_norm"))
            for framework in contents.frameworks:
                own = framework.options_of(value)
                options[name] += ((f"{name} {option}", table, key) for option, table, key in own)
    return options


def _reference_to(value: object) -> Callable[[], object]:
    if hasattr(value, "state_dict") and hasattr(value, "__weakref__"):
        return weakref.ref(value)
    return lambda: None


def _group_sizes(contents: StateContents, name: str) -> list[int]:
    if name not in contents.optimizers:
        return []
    groups = contents.optimizers[name].groups_of(contents.objects[name])
    return [len(group["params"]) for group in groups]


def _add_parameters(contents: StateContents, name: str, added: dict[int, Any]) -> None:
    """Adds the saved parameters and groups that an optimizer lacks."""
    optimizer = contents.objects[name]
    framework = contents.optimizers[name]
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
