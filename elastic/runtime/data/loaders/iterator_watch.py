"""Where the iterators that a script draws from stand: as a snapshot saves it, and after a restart.

It decides which saved position a new iterator stands for. `iterators` brings that one there.
"""

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from elastic.errors import TrainingError
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.loaders import rng
from elastic.runtime.data.loaders import state as positions
from elastic.runtime.data.loaders.adapter import Loader, length_of
from elastic.runtime.data.loaders.resumability import ReadAhead, describe_resize
from elastic.runtime.job_mesh import JobMesh

if TYPE_CHECKING:
    from elastic.runtime.data.loaders.iterators import WatchedIterator


class Shuffle(NamedTuple):
    """The states of the generators at one moment."""

    host: list[str]
    own: list[str]


@dataclass
class Position:
    """Of the iterator that the steps have last drawn from, of one loader. A snapshot holds it."""

    # Fingerprints of the loader's settings, at its first pass and at this one.
    settings: list[str]
    # The same, of only the numbers in its samplers.
    numbers: list[str]
    name: str
    dataset: str
    batch: int | None
    # The fingerprint of its own generators before the first pass.
    initial: str
    epoch: int | None
    at_iter: Shuffle
    at_first_draw: Shuffle
    is_made_in_step: bool
    drawn: int = 0
    # The most that one step has drawn from this loader.
    most_draws: int = 1
    # Whether the iterator has served, or is made to serve, more than one step.
    spans_steps: bool = False
    # Whether a step has ended while the script held an unfinished iterator of this loader.
    is_continued: bool = False
    # After how many batches the script drops one for a new one, if before its end.
    shortened_to: int | None = None
    # Whether that number has varied, so that only the script knows where a pass ends.
    is_irregular: bool = False
    # Why a restart cannot go on, unless the script positions the iterator itself.
    obstacle: str | None = None
    # The rest is filled in for a snapshot.
    is_held: bool = True
    is_at_end: bool = False
    epoch_now: int | None = None
    own_now: list[str] = field(default_factory=list)
    rank: int = 0
    data_size: int = 1


@dataclass
class History:
    """Of one loader in this process. It must not keep the loader alive."""

    describe: Callable[[Any], Loader]
    initial: str
    position: Position | None = None
    iterator: "weakref.ref[WatchedIterator] | None" = None
    # The step that last drew from it, and how often.
    step: int = -1
    draws: int = 0
    # After a restart, a script that counts its passes in a local variable counts from the start.
    # These are its last count, and the epoch that this stood for.
    counted_epoch: tuple[int, int] | None = None
    # False once a restart has left the positioning to the script.
    began_at_start: bool = True
    read_ahead: ReadAhead = field(default_factory=ReadAhead)
    is_examined: bool = False
    # After how many batches a restart has gone on with a pass, while nothing said whether the
    # script meant to begin a new one.
    guessed_at: int | None = None

    def count_draws(self) -> None:
        if self.position:
            self.position.most_draws = max(self.position.most_draws, self.draws)


@dataclass(frozen=True)
class CurrentStep:
    mesh: JobMesh
    # Counts this process's steps, over all loops.
    serial: int
    index: int
    is_kept: bool
    thread: int


class IteratorWatch:
    def __init__(self) -> None:
        self.histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self.step: CurrentStep | None = None
        self.has_begun = False
        self.has_restored = False
        # While one iterator of ours runs, any that it makes are its own business.
        self.is_inside = False
        self._saved: list[Position] = []
        self._serials = itertools.count()
        self._last_step: CurrentStep | None = None
        # The first step after a restore.
        self._resumed_step: CurrentStep | None = None
        # Of a draw in another thread, whose end would leave the loop waiting for it.
        self.refusal: TrainingError | None = None
        # Whether that step has drawn from a loader that matches no saved one.
        self._is_positioned_by_script = False

    @contextlib.contextmanager
    def in_step(self, mesh: JobMesh, *, index: int, state: object, is_kept: bool) -> Iterator[None]:
        step = CurrentStep(mesh, next(self._serials), index, is_kept, threading.get_ident())
        self.step = self._last_step = step
        if self.has_restored and self._resumed_step is None:
            self._resumed_step = step
        try:
            yield
            self._review(step, state)
        finally:
            # A loop that was left long ago may be collected in the middle of another.
            if self.step is step:
                self.step = None
            # Or the loader that the script makes for its next pass would match.
            if step is self._resumed_step and self._is_positioned_by_script:
                self._saved.clear()

    def _review(self, step: CurrentStep, state: object) -> None:
        """At the end of a step, before it is kept."""
        if self.refusal:
            raise self.refusal
        for history in list(self.histories.values()):
            iterator = history.iterator() if history.iterator else None
            if iterator is not None and step.is_kept:
                iterator.end_step(step, state)

    @property
    def next_serial(self) -> int:
        return self._last_step.serial + 1 if self._last_step else 0

    def dump(self) -> list[Any]:
        found = list(self._saved)
        for given, history in list(self.histories.items()):
            if history.position and self._last_step:
                found.append(_for_snapshot(history, history.describe(given), self._last_step.mesh))
        return [vars(position) for position in found]

    def load(self, saved: list[Any]) -> None:
        self.has_restored = True
        self._resumed_step = None
        self._saved = []
        for fields in saved:
            shuffles = {name: Shuffle(*fields[name]) for name in ("at_iter", "at_first_draw")}
            self._saved.append(Position(**(fields | shuffles)))
        for given, history in list(self.histories.items()):
            self.restore_generators(history.describe(given), history)

    def restore_generators(self, loader: Loader, history: History) -> None:
        """Between two passes, so that the next has the order that it would have had."""
        position = self.find_saved(settings_of(loader))
        if position is None or position.initial != history.initial:
            return
        # An iterator for each loop may be dropped before its end.
        is_between_loops = self.step is None and not position.is_made_in_step
        if position.is_at_end or is_between_loops:
            rng.restore(loader.own_generators(), position.own_now)
        # Some samplers count the epochs themselves, as Paddle's does.
        epoch = position.epoch_now or 0
        if is_between_loops and epoch > max(position.epoch or 0, loader.epoch or 0):
            loader.set_epoch(epoch)

    def find_saved(self, settings: str) -> Position | None:
        return next((position for position in self._saved if settings in position.settings), None)

    def take_saved(self, iterator: "WatchedIterator") -> Position | None:
        """Returns the position of the saved iterator that this one stands for, if any."""
        position = self.find_saved(iterator.settings)
        resumed = self._resumed_step
        if position is None or resumed is None:
            self._is_positioned_by_script |= self.step is resumed
            return None
        self._saved.remove(position)
        if (iterator.epoch or 0) > (position.epoch or 0):
            return None
        if position.obstacle and not iterator.is_sliced:
            raise TrainingError(position.obstacle)
        if not iterator.is_made_in_step:
            is_of_this_loop = resumed.index > 0 or iterator.is_made_before_loops
            is_of_this_loop &= iterator.made_at <= resumed.serial
            return position if position.is_held and is_of_this_loop else None
        if position.is_at_end or (position.is_held and iterator.is_sliced):
            return position
        # If the saved one was made before the loop, the script has that again, and now drops it.
        goes_on = position.is_held and position.is_made_in_step and not position.is_irregular
        # Otherwise a script that discards batches might be given too few to discard.
        return position if goes_on and position.drawn >= position.most_draws else None

    def check_size(self, loader: Loader, mesh: JobMesh) -> None:
        """Refuses a loader whose batches are not those that it had on the saved size."""
        dataset = type(loader.dataset).__name__
        saved = [position for position in self._saved if position.dataset == dataset]
        # If the dataset is cut up by rank, its length has changed too.
        same = [position for position in saved if position.name == loader.name] or saved
        resized = [
            position
            for position in same
            if position.is_continued and position.data_size != mesh.data_size
        ]
        if not resized:
            return
        numbers = fingerprint(repr(loader.sampler_numbers))
        is_told = all(numbers not in position.numbers for position in resized)
        if loader.has_custom_sampler and is_told:
            # The script has set its position, and so answers for it.
            return
        batches = [position.batch for position in same if position.name == loader.name]
        if loader.batch_of_all_ranks is None or loader.batch_of_all_ranks not in batches:
            raise TrainingError(
                describe_resize(loader, saved_batch=resized[0].batch, data_size=mesh.data_size)
            )

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before = self.is_inside
        self.is_inside = True
        try:
            yield
        finally:
            self.is_inside = before


WATCH = positions.SECTIONS["iterators"] = IteratorWatch()


def _for_snapshot(history: History, loader: Loader, mesh: JobMesh) -> Position:
    history.count_draws()
    assert history.position is not None and history.iterator is not None
    position = history.position
    short_end = None if position.is_irregular else position.shortened_to
    return dataclasses.replace(
        position,
        is_held=history.iterator() is not None,
        is_at_end=position.drawn in (length_of(loader.given), short_end),
        epoch_now=loader.epoch,
        own_now=rng.capture(loader.own_generators()),
        rank=mesh.rank,
        data_size=mesh.data_size,
    )


def settings_of(loader: Loader) -> str:
    """Returns a fingerprint of all by which a script might tell a loader where to begin."""
    settings: list[object] = [loader.name, loader.sampler_numbers]
    if not loader.distributed_samplers:
        settings.append(loader.batch_size)
        settings.append(None if loader.is_iterable else length_of(loader.samplers[-1]))
    return fingerprint(repr(settings))
