"""Tells a setting that the user has edited, such as a learning rate, from one that has run on.

A saved state records what the script had set before its loop began. A later launch compares
that with what the script sets now.
"""

import dis
import inspect
import json
import logging
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, Protocol

from elastic.checkpoint.state import values
from elastic.errors import TrainingError
from elastic.formatting import count, listed

log = logging.getLogger(__name__)

Settings = dict[str, Any]
# A setting's name, and the dict and the key that hold it.
Option = tuple[str, MutableMapping[str, Any], str]
_MOST_SHOWN = 4
# The setting that stands for a scheduler's functions, and the steps at which they are tried.
_FACTORS = "factors"
_TRIED_STEPS = (1, 3, 10, 100, 1000, 10_000, 100_000)


class Edit(NamedTuple):
    """A setting that the user has changed between two launches."""

    # What the training has gone by so far.
    old: Any
    new: Any

    def scaled(self, rate: float) -> float:
        """Returns a rate derived from the old setting as it would be from the new one."""
        if not self.old or rate in (self.old, self.new):
            return float(self.new)
        return float(rate * self.new / self.old)


class Tunable(Protocol):
    """An optimizer or a scheduler. It is made before anything is loaded into that."""

    @property
    def target(self) -> object | None:
        """The script's object, which it does not keep alive."""

    def read(self) -> Settings:
        """Returns its settings as plain values, without how far a schedule has got."""

    def unsaved(self) -> Settings:
        """Returns those of them that its own state lacks, and that `resume` must put back."""

    def resume(self, in_force: Settings, edits: Mapping[str, Edit]) -> Settings:
        """Applies settings after a load, and returns those that now count.

        `in_force` includes the edits.
        """


class Origin(NamedTuple):
    """Where a saved state comes from, seen from the job that loads it."""

    name: str
    size: int
    size_now: int
    is_this_launch: bool
    # Otherwise a later state is loaded after it.
    is_newest: bool


class SettingsRecord:
    """Follows the settings of one optimizer or scheduler, and applies edits after a load."""

    def __init__(self, name: str, tunable: Tunable) -> None:
        self.name = name
        self.tunable = tunable
        # What this process's script has set outside its loops.
        self._script = tunable.read()
        # What the training goes by. It differs if a script goes by the size, and that has changed.
        self._in_force = dict(self._script)
        # As they were after the last snapshot or load.
        self._latest = dict(self._script)
        # What a snapshot says that the script has set.
        self._recorded = dict(self._script)

    def begin_loop(self) -> None:
        """Takes up what the script has set since the loop before."""
        now = self.tunable.read()
        names = [*_differences(now, self._latest), *(now.keys() - self._latest.keys())]
        self._latest = now
        changes = {name: now[name] for name in sorted(names)}
        if changes:
            self._script |= changes
            self._in_force |= changes
            self._recorded = dict(self._script)

    def to_save(self) -> str:
        """Returns the record that a snapshot holds."""
        self._latest = self.tunable.read()
        in_force = self._in_force | self.tunable.unsaved()
        return json.dumps(values.encode([self._recorded, in_force]))

    def resume(self, saved: str | None, origin: Origin, *, warns: bool) -> None:
        """Applies edits to the object that has just been loaded. `saved` may be missing."""
        if saved is not None:
            saved_script, in_force = values.decode(json.loads(saved))
            self._apply_edits(saved_script, in_force, origin, warns=warns)
        self._latest = self.tunable.read()

    def _apply_edits(
        self, saved_script: Settings, in_force: Settings, origin: Origin, *, warns: bool
    ) -> None:
        """`saved_script` and `in_force` are those of the job that has saved the state."""
        current = self._script
        is_resized = origin.size != origin.size_now
        edited = [] if origin.is_this_launch else _differences(current, saved_script)
        if is_resized:
            # A script that is back at the size on which it began has not been edited.
            edited = [name for name in edited if name in _differences(current, in_force)]
            if edited and origin.is_newest:
                raise self._ambiguity_error(edited, saved_script, origin)
            if origin.is_this_launch and _FACTORS in _differences(current, in_force):
                raise self._function_error(origin)
        edits = {
            name: Edit(in_force.get(name, saved_script[name]), current[name]) for name in edited
        }
        in_force = current | in_force | {name: current[name] for name in edited}
        self._in_force = self.tunable.resume(in_force, edits)
        if edited and warns and origin.is_newest:
            log.warning("%s, which counts from here on", self._describe_edits(edited, saved_script))
        # An edit that is made while the job runs is left for the next launch to find.
        is_unseen = origin.is_this_launch and not is_resized
        self._recorded = dict(saved_script if is_unseen else current)

    def _describe_edits(self, edited: list[str], saved_script: Settings) -> str:
        current = self._script
        changes = [
            f"the function of {self.name} has changed"
            if name == _FACTORS
            else f"{self.name}/{name} was {saved_script[name]} and is now {current[name]}"
            for name in edited[:_MOST_SHOWN]
        ]
        more = len(edited[_MOST_SHOWN:])
        if more:
            changes.append(f"{count(more, 'other setting')} changed")
        return listed(changes)

    def _ambiguity_error(
        self, edited: list[str], saved_script: Settings, origin: Origin
    ) -> TrainingError:
        ranks = count(origin.size, "rank")
        edits = self._describe_edits(edited, saved_script)
        return TrainingError(
            f"{edits}. {origin.name} is of {ranks} and the job now has "
            f"{origin.size_now}, so that may be an edit, or may follow from the size. To go on as "
            "before, have the script set the earlier value on any size. To train with the new one, "
            f"change one thing at a time: resume on {ranks}, or here with the earlier value, until "
            "a checkpoint has been written."
        )

    def _function_error(self, origin: Origin) -> TrainingError:
        return TrainingError(
            f"the function of {self.name} gives other rates on {count(origin.size_now, 'rank')} "
            f"than on {origin.size}, and a function cannot be saved. Count the schedule's steps "
            "from the dataset's length and the global batch, and not from the job's size or len() "
            "of a loader with a distributed sampler."
        )


def sample_functions(functions: Iterable[Any]) -> Settings:
    """Returns what a scheduler's functions give at a few steps, as one setting."""
    pure = [function for function in functions if _seems_pure(function)]
    factors = [_factor(function, step) for function in pure for step in _TRIED_STEPS]
    return {_FACTORS: factors} if factors else {}


def _seems_pure(function: Any) -> bool:
    """Returns whether calling it changes nothing.

    An object that can be called may count its calls, and its state is saved anyway.
    """
    function = getattr(function, "func", function)
    if not inspect.isfunction(function):
        return False
    operations = {instruction.opname for instruction in dis.get_instructions(function)}
    return operations.isdisjoint({"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR"})


def _factor(function: Any, step: int) -> str | None:
    try:
        # Rounded, since two machines' cosines may differ in the last bit.
        return f"{float(function(step)):.9g}"
    except Exception as error:
        # It is the script's function, which may raise anything past the end of its schedule.
        log.debug("a scheduler's function has no value at step %d: %s", step, error)
        return None


def _differences(now: Settings, saved: Settings) -> list[str]:
    """Returns the settings that differ. One that only a side has is of another release."""
    shared = [name for name in now if name in saved]
    return [name for name in shared if values.encode(now[name]) != values.encode(saved[name])]
