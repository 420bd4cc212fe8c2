"""Tracks the positions of the iterators that a script draws from, for snapshots and restarts.

It decides which saved position a new iterator stands for. `iterators` brings that one there.
"""

import contextlib
import dataclasses
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from elastic.errors import TrainingError
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.loaders import rng
from elastic.runtime.data.loaders import state as saved_state
from elastic.runtime.data.loaders.adapter import LoaderAdapter, length_of
from elastic.runtime.data.loaders.resumability import ReadAheadDetector, describe_resize
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)


class RngStates(NamedTuple):
    """The states, at one moment, of the generators that a shuffle may draw from."""

    host: list[str]
    # Of those that the loader and its samplers hold.
    own: list[str]


@dataclass
class Position:
    """Where the iterator stands that the steps have last drawn from, of one loader.

    Snapshots and checkpoints hold it, by the names of its fields.
    """

    # Fingerprints of the loader's settings, at its first pass and at this one.
    settings: list[str]
    # The same, of only the numbers in its samplers.
    numbers: list[str]
    # The loader's name, its dataset's class, and how many samples all ranks draw at a time.
    name: str
    dataset: str
    batch: int | None
    # The fingerprint of its own generators before the first pass.
    initial: str
    epoch: int | None
    # A shuffle draws its seed at one of these two moments.
    at_iter: RngStates
    at_first_draw: RngStates
    is_made_in_step: bool
    # How many batches this pass has given.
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

    def inherit(self, earlier: "Position") -> None:
        """Takes over what an earlier pass has shown of how the script uses the loader."""
        self.initial = earlier.initial
        self.most_draws = earlier.most_draws
        self.is_continued = earlier.is_continued
        self.shortened_to = earlier.shortened_to
        self.is_irregular = earlier.is_irregular
        self.obstacle = earlier.obstacle


@dataclass(frozen=True, kw_only=True)
class CurrentStep:
    """The step that the script is in."""

    mesh: JobMesh
    # Counts this process's steps, over all loops.
    serial: int
    index: int
    # Whether its loop has a state that snapshots keep.
    is_kept: bool
    thread: int


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where in the script an iterator has been made."""

    is_in_step: bool
    is_before_loops: bool
    # Whether the script has wrapped it in `itertools.islice`, and so may position it itself.
    is_sliced: bool
    # The serial number of the next step at that time.
    next_serial: int


class _Iterator(Protocol):
    def end_step(self, step: CurrentStep, state: object) -> None: ...


@dataclass
class LoaderHistory:
    """What this process has seen of one loader. It must not keep the loader alive."""

    adapt: Callable[[Any], LoaderAdapter]
    # The fingerprint of its own generators before the first pass.
    initial: str
    position: Position | None = None
    iterator: weakref.ref[_Iterator] | None = None
    # The serial number of the step that last drew from it, and how often that did.
    step: int = -1
    draws: int = 0
    # After a restart, a script that counts its passes in a local variable counts from the start.
    # These are its last count, and the epoch that this stood for.
    counted_epoch: tuple[int, int] | None = None
    # False once a restart has left the positioning to the script.
    began_at_start: bool = True
    read_ahead: ReadAheadDetector = field(default_factory=ReadAheadDetector)
    is_examined: bool = False
    # After how many batches a restart has gone on with a pass, while nothing said whether the
    # script meant to begin a new one.
    guessed_at: int | None = None

    def update_most_draws(self) -> None:
        if self.position:
            self.position.most_draws = max(self.position.most_draws, self.draws)


class IteratorWatch:
    """Knows the step that is under way, each loader's history, and the restored positions."""

    def __init__(self) -> None:
        # By the script's loader.
        self.histories: weakref.WeakKeyDictionary[Any, LoaderHistory] = weakref.WeakKeyDictionary()
        self.step: CurrentStep | None = None
        # Whether the script has called `job.steps`, and whether a state has been restored.
        self.has_begun = False
        self.has_restored = False
        # While one iterator of ours runs, any that it makes are its own business.
        self.is_suspended = False
        # Of a draw in another thread, whose end would leave the loop waiting for it.
        self.refusal: TrainingError | None = None
        # The restored positions that no iterator has taken yet.
        self._saved: list[Position] = []
        self._serials = itertools.count()
        self._last_step: CurrentStep | None = None
        # The first step after a restore.
        self._resumed_step: CurrentStep | None = None
        # Whether that step has drawn from a loader that matches no saved one.
        self._is_positioned_by_script = False

    @contextlib.contextmanager
    def in_step(self, mesh: JobMesh, *, index: int, state: object, is_kept: bool) -> Iterator[None]:
        """Surrounds a step. At its end, it refuses an iterator that could not be resumed."""
        step = CurrentStep(
            mesh=mesh,
            serial=next(self._serials),
            index=index,
            is_kept=is_kept,
            thread=threading.get_ident(),
        )
        self.step = step
        self._last_step = step
        if self.has_restored and self._resumed_step is None:
            self._resumed_step = step
        try:
            yield
            self._end_step(step, state)
        finally:
            # A loop that was left long ago may be collected in the middle of another.
            if self.step is step:
                self.step = None
            # Or the loader that the script makes for its next pass would match.
            if step is self._resumed_step and self._is_positioned_by_script:
                self._saved.clear()

    def _end_step(self, step: CurrentStep, state: object) -> None:
        if self.refusal:
            raise self.refusal
        if not step.is_kept:
            return
        for history in list(self.histories.values()):
            iterator = history.iterator() if history.iterator else None
            if iterator is not None:
                iterator.end_step(step, state)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Leaves the iterators that are made inside it unwatched."""
        before = self.is_suspended
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = before

    def origin_now(self, *, is_sliced: bool) -> Origin:
        """Returns the origin of an iterator that the script is making."""
        return Origin(
            is_in_step=self.step is not None,
            is_before_loops=not (self.has_begun or self.has_restored),
            is_sliced=is_sliced,
            next_serial=self._last_step.serial + 1 if self._last_step else 0,
        )

    def dump(self) -> list[dict[str, Any]]:
        """Returns the positions for a snapshot."""
        positions = list(self._saved)
        for original, history in list(self.histories.items()):
            if history.position and self._last_step:
                loader = history.adapt(original)
                positions.append(_position_now(history, loader, self._last_step.mesh))
        return [vars(position) for position in positions]

    def load(self, saved: list[dict[str, Any]]) -> None:
        """Takes a snapshot's positions, for the iterators that the script has or will make."""
        self.has_restored = True
        self._resumed_step = None
        self._saved = []
        for fields in saved:
            position = Position(**fields)
            # JSON has made lists of these.
            position.at_iter = RngStates(*position.at_iter)
            position.at_first_draw = RngStates(*position.at_first_draw)
            self._saved.append(position)
        for original, history in list(self.histories.items()):
            self.restore_generators(history.adapt(original), history)

    def restore_generators(self, loader: LoaderAdapter, history: LoaderHistory) -> None:
        """Between two passes, gives the next one the order that it would have had."""
        position = self.find_saved(loader.settings_fingerprint())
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
        """Returns the restored position of the loader with that fingerprint, if any."""
        return next((position for position in self._saved if settings in position.settings), None)

    def take_saved(self, settings: str, *, epoch: int | None, origin: Origin) -> Position | None:
        """Returns the position of the saved iterator that a new one stands for, if any."""
        position = self.find_saved(settings)
        resumed = self._resumed_step
        if position is None or resumed is None:
            self._is_positioned_by_script |= self.step is resumed
            return None
        self._saved.remove(position)
        if (epoch or 0) > (position.epoch or 0):
            return None
        if position.obstacle and not origin.is_sliced:
            raise TrainingError(position.obstacle)
        is_match = _stands_for(origin, position, resumed)
        log.debug("%s had drawn %d; resuming it: %s", position.name, position.drawn, is_match)
        return position if is_match else None

    def check_size(self, loader: LoaderAdapter, mesh: JobMesh) -> None:
        """Refuses a loader whose batches are not those that it had on the saved size."""
        dataset = type(loader.dataset).__name__
        of_dataset = [position for position in self._saved if position.dataset == dataset]
        of_loader = [position for position in of_dataset if position.name == loader.name]
        # If the dataset is split by rank, its length has changed too, and so has the name.
        resized = [
            position
            for position in of_loader or of_dataset
            if position.is_continued and position.data_size != mesh.data_size
        ]
        if not resized:
            return
        numbers = fingerprint(repr(loader.sampler_numbers))
        has_new_numbers = all(numbers not in position.numbers for position in resized)
        if loader.has_custom_sampler and has_new_numbers:
            # The script has set its position, and so answers for it.
            return
        saved_batches = [position.batch for position in of_loader]
        if loader.batch_of_all_ranks is None or loader.batch_of_all_ranks not in saved_batches:
            raise TrainingError(
                describe_resize(loader, saved_batch=resized[0].batch, data_size=mesh.data_size)
            )


WATCH = IteratorWatch()
saved_state.SECTIONS["iterators"] = WATCH


def _stands_for(origin: Origin, saved: Position, resumed: CurrentStep) -> bool:
    """Returns whether a new iterator goes on from the saved position, or begins a new pass."""
    if not origin.is_in_step:
        is_mid_loop = resumed.index > 0 or origin.is_before_loops
        return saved.is_held and is_mid_loop and origin.next_serial <= resumed.serial
    if saved.is_at_end or (saved.is_held and origin.is_sliced):
        return True
    # If the saved one was made before the loop, the script has that again, and now drops it.
    goes_on = saved.is_held and saved.is_made_in_step and not saved.is_irregular
    # Otherwise a script that discards batches might be given too few to discard.
    return goes_on and saved.drawn >= saved.most_draws


def _position_now(history: LoaderHistory, loader: LoaderAdapter, mesh: JobMesh) -> Position:
    history.update_most_draws()
    assert history.position is not None and history.iterator is not None
    position = history.position
    short_end = None if position.is_irregular else position.shortened_to
    return dataclasses.replace(
        position,
        is_held=history.iterator() is not None,
        is_at_end=position.drawn in (length_of(loader.original), short_end),
        epoch_now=loader.epoch,
        own_now=rng.capture(loader.own_generators()),
        rank=mesh.rank,
        data_size=mesh.data_size,
    )
