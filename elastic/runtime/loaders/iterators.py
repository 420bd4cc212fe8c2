"""Iterators that a script has made of its own loaders, and draws from in its steps.

A restart makes such an iterator anew. Its first draw then brings it to where the saved one was,
with the same shuffle. A script may also see to that itself, and must not be helped twice:

- One that tells its sampler or dataset where to begin has a loader with other settings, which
  matches no saved one.
- One that draws batches and discards them draws more in that step than any step did. The iterator
  then goes back to its start. What it has given until then was among the discarded.
"""

import contextlib
import dataclasses
import functools
import gc
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Self

from elastic.phrases import count
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loaders import positions, random_states
from elastic.runtime.loaders.loader import Loader, attributes_of, length_of
from elastic.runtime.pulse import this_pulse
from elastic.runtime.streams.fingerprint import fingerprint

# The launcher sets it if the number of nodes may change.
RESIZABLE_VARIABLE = "ELASTIC_RESIZABLE"
# Attributes of samplers that follow the epoch or the job's size, and so are no position.
_NOT_SETTINGS = {"epoch", "num_samples", "total_size", "num_replicas", "rank"}
_NOT_SETTINGS |= {"nranks", "local_rank", "num_processes", "process_index"}
_FIX = "Give the loader to job.steps, as in job.steps(loader, state, global_batch=...)"


class Shuffle(NamedTuple):
    """The states of the generators at one moment."""

    host: list[str]
    own: list[str]


@dataclass
class Position:
    """Of the iterator that the steps have last drawn from, of one loader. A snapshot holds it."""

    # Fingerprints of the loader's settings, at its first pass and at this one.
    settings: list[str]
    # The fingerprint of its own generators before the first pass.
    initial: str
    epoch: int | None
    at_iter: Shuffle
    at_first_draw: Shuffle
    drawn: int = 0
    # The most that one step has drawn from this loader.
    most_draws: int = 1
    # Whether the iterator has served, or is made to serve, more than one step.
    spans_steps: bool = False
    # Whether the script has dropped an unfinished one for a new one.
    was_abandoned: bool = False
    # The rest is filled in for a snapshot.
    is_held: bool = True
    is_at_end: bool = False
    epoch_now: int | None = None
    own_now: list[str] = field(default_factory=list)
    rank: int = 0
    data_size: int = 1


@dataclass
class _History:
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


@dataclass(frozen=True)
class CurrentStep:
    mesh: JobMesh
    # Counts this process's steps, over all loops.
    serial: int
    index: int
    total: int
    is_kept: bool


class IteratorWatch:
    def __init__(self) -> None:
        self.histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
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
        # Whether that step has drawn from a loader that matches no saved one.
        self._is_positioned_by_script = False
        self._has_told_of_size = False

    @contextlib.contextmanager
    def in_step(self, mesh: JobMesh, *, index: int, total: int, is_kept: bool) -> Iterator[None]:
        step = CurrentStep(mesh, next(self._serials), index, total, is_kept)
        self.step = self._last_step = step
        if self.has_restored and self._resumed_step is None:
            self._resumed_step = step
        try:
            yield
        finally:
            # A loop that was left long ago may be collected in the middle of another.
            if self.step is step:
                self.step = None
            # Or the loader that the script makes for its next pass would match.
            if step is self._resumed_step and self._is_positioned_by_script:
                self._saved.clear()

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

    def restore_generators(self, loader: Loader, history: _History) -> None:
        """Between two passes, so that the next has the order that it would have had."""
        position = self.find_saved(_settings_of(loader))
        if position and position.is_at_end and position.initial == history.initial:
            random_states.restore(loader.own_generators(), position.own_now)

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
        if not iterator.is_made_in_step:
            is_of_this_loop = resumed.index > 0 or iterator.is_made_before_loops
            is_of_this_loop &= iterator.made_at <= resumed.serial
            return position if position.is_held and is_of_this_loop else None
        if position.is_at_end:
            return position
        goes_on = position.is_held and position.spans_steps and not position.was_abandoned
        # Otherwise a script that discards batches might be given too few to discard.
        return position if goes_on and position.drawn >= position.most_draws else None

    def tell_of_size(self, loader: Loader, step: CurrentStep) -> None:
        if self._has_told_of_size or step.mesh.rank or not os.environ.get(RESIZABLE_VARIABLE):
            return
        batches = length_of(loader.index_sampler) if loader.distributed_samplers else None
        if batches and step.total % batches == 0:
            self._has_told_of_size = True
            print(
                f"[elastic] the loop's {count(step.total, 'step')} seem to come from len() of a "
                f"loader with a {type(loader.distributed_samplers[0]).__name__}. That changes "
                "with the job's size, so the loop could not go on with another number of nodes. "
                f"{_FIX}, or give --nnodes one number.",
                file=sys.stderr,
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


def watch_iterators(kind: Any, describe: Callable[[Any], Loader]) -> None:
    """From now on, `iter()` of a loader of that class gives a `WatchedIterator`."""
    original = kind.__iter__
    if hasattr(original, "_elastic_is_watched"):
        return

    @functools.wraps(original)
    def watched(given: Any) -> Iterator[Any]:
        caller = sys._getframe(1).f_code
        # A subclass that wraps the iterator may read ahead, and may need the real one.
        if WATCH.is_inside or type(given).__iter__ is not watched:
            return original(given)  # type: ignore[no-any-return]
        return WatchedIterator(describe, given, functools.partial(original, given), caller)

    vars(watched)["_elastic_is_watched"] = True
    kind.__iter__ = watched


def guard_earlier_iterators(kind: type) -> None:
    """Refuses a step's draw from an iterator of that kind of loader that exists already."""
    members = vars(sys.modules[kind.__module__]).values()
    kinds = [member for member in members if isinstance(member, type) and "__next__" in dir(member)]
    for found in gc.get_referrers(*kinds):
        if type(found) in kinds:
            found.__class__ = type(
                type(found).__name__, (type(found),), {"__next__": _guarded_next}
            )


def _guarded_next(iterator: Any) -> Any:
    # A loader with persistent workers hands out the same one again, which is then watched.
    if WATCH.step and WATCH.step.is_kept and not WATCH.is_inside:
        raise TrainingError(
            "the script draws from a loader's iterator that it made before elastic.init(), which "
            "a restart could not bring back to its place. Call iter(loader) after elastic.init()."
        )
    return type(iterator).__mro__[1].__next__(iterator)  # type: ignore[attr-defined]


class WatchedIterator:
    def __init__(
        self,
        describe: Callable[[Any], Loader],
        given: Any,
        start: Callable[[], Iterator[Any]],
        caller: CodeType,
    ) -> None:
        self._inner: Iterator[Any] | None = None
        self._loader = loader = describe(given)
        self._start = start
        self._caller = caller
        self._is_from_generator = bool(caller.co_flags & inspect.CO_GENERATOR)
        self._generators = loader.own_generators()
        self._own_at_iter = random_states.capture(self._generators)
        self.is_made_in_step = WATCH.step is not None
        self.is_made_before_loops = not (WATCH.has_begun or WATCH.has_restored)
        self.made_at = WATCH.next_serial
        self.settings = _settings_of(loader)

        if given not in WATCH.histories:
            WATCH.histories[given] = _History(describe, fingerprint(self._own_at_iter))
            WATCH.restore_generators(loader, WATCH.histories[given])
        self._history = WATCH.histories[given]
        self._correct_epoch()
        self.epoch = loader.epoch
        self._at_iter = self._at_first_draw = self._shuffle_now()
        self._drawn = 0
        # Set by the first draw in a step.
        self._position: Position | None = None
        self._first_step = -1
        # The saved position, for as long as the script may turn out to position itself.
        self._resumed: Position | None = None
        # Starting one draws from the generators, which the saved iterator has done already.
        if not (self.is_made_in_step and WATCH.find_saved(self.settings)):
            self._iterator()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader.given)

    def __getattr__(self, name: str) -> Any:
        if "_history" not in vars(self):
            raise AttributeError(name)
        return getattr(self._iterator(), name)

    def __next__(self) -> Any:
        if not self._drawn and self._loader.is_lazy:
            # The state has been restored by now, and the sampler may be part of it.
            self.settings = _settings_of(self._loader)
        step = WATCH.step
        if step and step.is_kept:
            self._before_draw_in(step)
        if not self._drawn:
            self._note_shuffle()
        with WATCH.inside():
            batch = next(self._iterator())
        self._drawn += 1
        self._history.draws += 1
        if self._position:
            self._position.drawn = self._drawn
        return batch

    def _iterator(self) -> Iterator[Any]:
        if self._inner is None:
            with WATCH.inside():
                self._inner = self._start()
        return self._inner

    def _note_shuffle(self) -> None:
        """Just before the first batch. A shuffle draws its seed then, or at the start."""
        if self._inner is None:
            self._at_iter = self._shuffle_now()
            self._iterator()
        self._at_first_draw = self._shuffle_now()
        if self._position:
            self._position.at_iter = self._at_iter
            self._position.at_first_draw = self._at_first_draw

    def _shuffle_now(self) -> Shuffle:
        host = random_states.capture(random_states.of_host())
        return Shuffle(host, random_states.capture(self._generators))

    def _before_draw_in(self, step: CurrentStep) -> None:
        history = self._history
        if history.step != step.serial:
            _count_draws(history)
            history.step = step.serial
            history.draws = 0
            self._resumed = None
        if self._position is None:
            self._begin(step)
        elif self._resumed and history.draws >= self._resumed.most_draws:
            self._go_back_to_start(draws=history.draws)
        if self._position and step.serial != self._first_step:
            self._position.spans_steps = True

    def _begin(self, step: CurrentStep) -> None:
        """At the first draw in a step."""
        history = self._history
        is_cached = "cycle" in self._caller.co_names and _is_held_by_cycle(self)
        self._check_can_resume(step, is_cached)
        WATCH.tell_of_size(self._loader, step)
        saved = None if is_cached else WATCH.take_saved(self)
        earlier = history.position
        position = Position(
            settings=[self.settings],
            initial=history.initial,
            epoch=self.epoch,
            at_iter=self._at_iter,
            at_first_draw=self._at_first_draw,
            drawn=self._drawn,
        )
        position.spans_steps = self._is_from_generator or not self.is_made_in_step
        if WATCH.has_restored and not (earlier or saved):
            history.began_at_start = False
        if previous := earlier or saved:
            position.initial = previous.initial
            position.most_draws = previous.most_draws
            position.was_abandoned = previous.was_abandoned
            if history.began_at_start:
                position.settings.insert(0, previous.settings[0])
        if earlier:
            is_finished = earlier.drawn >= (length_of(self._loader.given) or 0)
            position.was_abandoned |= not is_finished
            position.spans_steps |= is_finished and earlier.spans_steps
        self._position = history.position = position
        self._first_step = step.serial
        history.iterator = weakref.ref(self)
        if saved:
            self._resume(saved, position, step.mesh)

    def _check_can_resume(self, step: CurrentStep, is_cached: bool) -> None:
        if is_cached and not self.is_made_in_step:
            raise TrainingError(
                "itertools.cycle(loader) keeps the batches of its first pass, so after a restart "
                f"it would begin again at the first. {_FIX}. For several passes, use "
                "job.steps(total, state, dataset=loader, global_batch=...)."
            )
        if self._drawn and step.index == 0 and not WATCH.has_restored:
            raise TrainingError(
                "the script has drawn a batch from its loader before the loop's first step, as "
                "zip(loader, job.steps(...)) does, and goes on with that iterator. After a "
                f"restart, that batch would be the first one again. {_FIX}, or draw each batch "
                "inside its step, as zip(job.steps(...), loader) does."
            )

    def _resume(self, saved: Position, position: Position, mesh: JobMesh) -> None:
        self._resumed = saved
        if self.is_made_in_step and saved.is_at_end:
            self._begin_next_pass(saved, position)
            return
        drawn = saved.drawn
        if self._loader.distributed_samplers:
            # Each rank has taken every so-manyth sample of one order.
            drawn = max(drawn * saved.data_size // mesh.data_size, 1)
        # A new rank has another's position, whose shuffle would give it the same samples.
        if saved.rank == mesh.rank:
            position.at_iter = saved.at_iter
            position.at_first_draw = saved.at_first_draw
        position.spans_steps = True
        self._set_epoch(position, saved.epoch)
        self._reopen(position, drawn)

    def _begin_next_pass(self, saved: Position, position: Position) -> None:
        position.spans_steps |= saved.spans_steps
        counts_passes = self._is_from_generator and "set_epoch" in self._caller.co_names
        if saved.epoch is not None and counts_passes:
            self._set_epoch(position, saved.epoch + 1)
        else:
            self._set_epoch(position, saved.epoch_now)

    def _go_back_to_start(self, draws: int) -> None:
        position = self._position
        assert position is not None
        self._resumed = None
        # The batches that the script discards say nothing of what a step draws.
        self._history.draws = -sys.maxsize
        position.at_iter = position.at_iter._replace(own=self._own_at_iter)
        position.at_first_draw = position.at_first_draw._replace(own=[])
        self._set_epoch(position, self.epoch)
        self._history.counted_epoch = None
        self._reopen(position, draws)

    def _reopen(self, position: Position, drawn: int) -> None:
        """Loads the batches again, so that the workers' generators come out as they were too."""
        host = random_states.of_host()

        def restore(shuffle: Shuffle) -> None:
            random_states.restore(host, shuffle.host)
            random_states.restore(self._generators, shuffle.own)

        self._inner = None
        with random_states.kept(host), WATCH.inside(), this_pulse().evaluating() as tick:
            restore(position.at_iter)
            batches = self._iterator()
            if self._loader.is_lazy:
                restore(position.at_first_draw)
            for _ in itertools.islice(batches, drawn):
                tick()
        self._drawn = position.drawn = drawn

    def _set_epoch(self, position: Position, epoch: int | None) -> None:
        if epoch is not None and self.epoch is not None:
            self._loader.set_epoch(epoch)
            position.epoch = epoch
            self._history.counted_epoch = self.epoch, epoch

    def _correct_epoch(self) -> None:
        if self._history.counted_epoch is None:
            return
        counted, true = self._history.counted_epoch
        if self._loader.epoch == counted + 1:
            self._loader.set_epoch(true + 1)
            self._history.counted_epoch = counted + 1, true + 1


def _count_draws(history: _History) -> None:
    if history.position:
        history.position.most_draws = max(history.position.most_draws, history.draws)


def _for_snapshot(history: _History, loader: Loader, mesh: JobMesh) -> Position:
    _count_draws(history)
    assert history.position is not None and history.iterator is not None
    return dataclasses.replace(
        history.position,
        is_held=history.iterator() is not None,
        is_at_end=history.position.drawn == length_of(loader.given),
        epoch_now=loader.epoch,
        own_now=random_states.capture(loader.own_generators()),
        rank=mesh.rank,
        data_size=mesh.data_size,
    )


def _settings_of(loader: Loader) -> str:
    """Returns a fingerprint of all by which a script might tell a loader where to begin."""
    settings: list[object] = [loader.name]
    if not (loader.is_iterable or loader.distributed_samplers):
        settings.append(length_of(loader.samplers[-1]))
    for part in (loader.dataset, *loader.samplers):
        numbers = attributes_of(part).items()
        settings += [
            (name, value)
            for name, value in numbers
            if type(value) is int and name not in _NOT_SETTINGS
        ]
    return fingerprint(repr(settings))


def _is_held_by_cycle(iterator: WatchedIterator) -> bool:
    return any(isinstance(holder, itertools.cycle) for holder in gc.get_referrers(iterator))
