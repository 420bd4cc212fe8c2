"""Resumes the iterators that a script makes of its own loaders, and draws from in its steps.

A restart makes such an iterator anew. Its first draw then brings it to where the saved one was,
with the same shuffle. A script may also see to that itself, and must not be helped twice:

- One that tells its sampler or dataset where to begin has a loader with other settings, which
  matches no saved one.
- One that draws batches and discards them draws more in that step than any step did. The iterator
  then goes back to its start. What it has given until then was among the discarded.

What cannot be brought back is refused at the end of the first step that shows it. If the script may
be positioning it itself, the refusal is saved, and raised by a restart that finds that it has not.
"""

import functools
import gc
import itertools
import linecache
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

from elastic import membership
from elastic.errors import TrainingError
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.loaders import rng
from elastic.runtime.data.loaders.adapter import LoaderAdapter, length_of
from elastic.runtime.data.loaders.iterator_watch import (
    WATCH,
    CurrentStep,
    LoaderHistory,
    Position,
    RngStates,
)
from elastic.runtime.data.loaders.resumability import (
    FIX,
    READS_AHEAD,
    describe_stateful,
    try_sampler,
)
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.iterator import is_generator
from elastic.runtime.monitor.heartbeat import progress_reporter
from elastic.runtime.recovery.state_watch import objects_and_submodules

log = logging.getLogger(__name__)


def watch_iterators(kind: Any, adapt: Callable[[Any], LoaderAdapter]) -> None:
    """Makes `iter()` of a loader of that class give a `WatchedIterator` from now on."""
    own_iter = kind.__iter__
    if hasattr(own_iter, "_elastic_is_watched"):
        return

    @functools.wraps(own_iter)
    def watched(original: Any) -> Iterator[Any]:
        caller = sys._getframe(1)
        # A subclass that wraps the iterator may read ahead, and may need the real one.
        if WATCH.is_suspended or type(original).__iter__ is not watched:
            return own_iter(original)  # type: ignore[no-any-return]
        start = functools.partial(own_iter, original)
        return WatchedIterator(original, adapt=adapt, start=start, caller=caller)

    vars(watched)["_elastic_is_watched"] = True
    kind.__iter__ = watched


def guard_earlier_iterators(kind: type) -> None:
    """Refuses a step's draw from an iterator of that kind of loader that exists already."""
    members = vars(sys.modules[kind.__module__]).values()
    kinds = [member for member in members if isinstance(member, type) and "__next__" in dir(member)]
    for found in gc.get_referrers(*kinds):
        if type(found) in kinds:
            base = type(found)
            found.__class__ = type(base.__name__, (base,), {"__next__": _guarded_next})


def _guarded_next(iterator: Any) -> Any:
    # A loader with persistent workers hands out the same one again, which is then watched.
    if WATCH.step and WATCH.step.is_kept and not WATCH.is_suspended:
        raise TrainingError(
            "the script draws from a loader's iterator that it made before elastic.init(), which "
            "a restart could not bring back to its place. Call iter(loader) after elastic.init()."
        )
    return type(iterator).__mro__[1].__next__(iterator)  # type: ignore[attr-defined]


class WatchedIterator:
    """Wraps a loader's own iterator. It counts the batches, and resumes at its first draw."""

    def __init__(
        self,
        original: Any,
        *,
        adapt: Callable[[Any], LoaderAdapter],
        start: Callable[[], Iterator[Any]],
        caller: FrameType,
    ) -> None:
        self._inner: Iterator[Any] | None = None
        loader = adapt(original)
        self._loader = loader
        self._start = start
        self._caller = caller.f_code
        self._is_from_generator = is_generator(caller)
        source_line = linecache.getline(self._caller.co_filename, caller.f_lineno)
        self._origin = WATCH.origin_now(is_sliced="islice(" in source_line)
        self._generators = loader.own_generators()
        self._own_at_iter = rng.capture(self._generators)
        self._note_settings()

        if original not in WATCH.histories:
            WATCH.histories[original] = LoaderHistory(adapt, fingerprint(self._own_at_iter))
            WATCH.restore_generators(loader, WATCH.histories[original])
        self._history = WATCH.histories[original]
        self._correct_epoch()
        self._epoch = loader.epoch
        self._at_iter = self._rng_states()
        self._at_first_draw = self._at_iter
        self._drawn = 0
        # Set by the first draw in a step.
        self._position: Position | None = None
        # That step's serial number.
        self._first_step = -1
        # The saved position, for as long as the script may turn out to position itself.
        self._resumed: Position | None = None
        # The same, if this iterator has not been brought there.
        self._passed_over: Position | None = None
        # Starting one draws from the generators, which the saved iterator has done already.
        if not (self._origin.is_in_step and WATCH.find_saved(self._settings)):
            self._started()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader.original)

    def __getattr__(self, name: str) -> Any:
        # As while `copy` or `pickle` is making one.
        if "_history" not in vars(self):
            raise AttributeError(name)
        return getattr(self._started(), name)

    def __next__(self) -> Any:
        if not self._drawn and self._loader.is_lazy:
            # The state has been restored by now, and the sampler may be part of it.
            self._note_settings()
        step = WATCH.step
        if step and step.is_kept:
            try:
                self._before_draw_in(step)
            except TrainingError as refusal:
                if threading.get_ident() == step.thread:
                    raise
                WATCH.refusal = refusal
        if not self._drawn:
            self._note_rng_states()
        with WATCH.suspended():
            batch = next(self._started())
        if step and step.is_kept:
            self._history.read_ahead.note_draw(sys._getframe(1), loop_thread=step.thread)
        self._drawn += 1
        self._history.draws += 1
        if self._position:
            self._position.drawn = self._drawn
        return batch

    def end_step(self, step: CurrentStep, state: object) -> None:
        """Refuses an iterator that later steps go on with, if a restart could not."""
        history = self._history
        position = self._position
        if position is None or history.step != step.serial:
            return
        if not history.began_at_start or history.draws < 0:
            history.read_ahead.stop_counting()
        history.read_ahead.end_step()
        if self._drawn < (length_of(self._loader.original) or sys.maxsize):
            position.is_continued = True
        if not position.is_continued:
            return
        if history.read_ahead.is_found:
            self._refuse(position, READS_AHEAD, may_be_positioned=self._may_be_positioned)
        if not history.is_examined:
            history.is_examined = True
            self._examine(position, step.mesh, state)

    @property
    def _may_be_positioned(self) -> bool:
        """Whether the script may position it itself. Only in a step does it know its place."""
        return self._origin.is_in_step and (
            self._origin.is_sliced or self._loader.has_custom_sampler
        )

    def _refuse(self, position: Position, problem: str, *, may_be_positioned: bool) -> None:
        """Raises the problem now, or leaves it to a restart if the script may see to it."""
        if not may_be_positioned:
            raise TrainingError(problem)
        position.obstacle = problem

    def _examine(self, position: Position, mesh: JobMesh, state: object) -> None:
        """Refuses a sampler with a state that is not saved, and warns of what a resize refuses."""
        loader = self._loader
        kept = set(map(id, objects_and_submodules(state)))
        if not kept.isdisjoint(map(id, (loader.original, loader.dataset, *loader.samplers))):
            return
        if loader.has_custom_sampler and not loader.is_iterable:
            is_stateful, is_counted = try_sampler(loader, mesh)
            if is_stateful:
                may_be_positioned = is_counted and self._origin.is_in_step
                self._refuse(
                    position, describe_stateful(loader), may_be_positioned=may_be_positioned
                )
        if not membership.current().is_resizable or mesh.rank:
            return
        if loader.distributed_samplers or loader.batch_of_all_ranks is None:
            print(
                "[elastic] the script draws from its own loader, so the job refuses any other "
                f"size on which the steps would have other batches. {FIX}, and it runs on any.",
                file=sys.stderr,
            )

    def _note_settings(self) -> None:
        self._settings = self._loader.settings_fingerprint()
        self._numbers = fingerprint(repr(self._loader.sampler_numbers))

    def _started(self) -> Iterator[Any]:
        """Returns the loader's own iterator, which it starts if need be."""
        if self._inner is None:
            with WATCH.suspended():
                self._inner = self._start()
        return self._inner

    def _note_rng_states(self) -> None:
        """Notes the generators just before the first batch, when a shuffle may draw its seed."""
        if self._inner is None:
            self._at_iter = self._rng_states()
            self._started()
        self._at_first_draw = self._rng_states()
        if self._position:
            self._position.at_iter = self._at_iter
            self._position.at_first_draw = self._at_first_draw

    def _rng_states(self) -> RngStates:
        host = rng.capture(rng.host_generators())
        return RngStates(host, rng.capture(self._generators))

    def _before_draw_in(self, step: CurrentStep) -> None:
        """Counts the step's draws, and moves the iterator if this draw shows that it must."""
        history = self._history
        if history.step != step.serial:
            history.update_most_draws()
            history.step = step.serial
            history.draws = 0
            self._resumed = None
        if self._position is None:
            self._attach(step)
        elif self._resumed and history.draws >= self._resumed.most_draws:
            # More than any step has drawn, so the script is discarding batches to find its place.
            if self._passed_over:
                self._passed_over = None
                # No new pass has begun after all, so its shuffle has drawn nothing.
                rng.restore(rng.host_generators(), self._at_iter.host)
                self._take_shuffle(self._resumed, self._position, step.mesh)
            self._go_back_to_start(draws=history.draws)
        if self._position and step.serial != self._first_step:
            self._position.spans_steps = True
            self._check_was_new_pass()

    def _check_was_new_pass(self) -> None:
        """Refuses one that a restart has left at its start, once it serves a second step."""
        saved = self._passed_over
        self._passed_over = None
        if saved and (saved.shortened_to or not saved.spans_steps):
            raise TrainingError(
                "the script has made its loader's iterator in a step, and after the restart that "
                f"has begun again at the first batch. {FIX}, or call iter(loader) before the "
                "loop. Then go back with --resume-from, or start anew."
            )

    def _attach(self, step: CurrentStep) -> None:
        """Makes this its loader's current iterator, at its first draw in a step, and resumes it."""
        history = self._history
        is_cached = "cycle" in self._caller.co_names and _is_held_by_cycle(self)
        self._check_can_resume(step, is_cached)
        WATCH.check_size(self._loader, step.mesh)
        # What is known of the loader holds, even if this iterator begins a new pass.
        known = WATCH.find_saved(self._settings)
        saved = None
        if not is_cached:
            saved = WATCH.take_saved(self._settings, epoch=self._epoch, origin=self._origin)
        earlier = history.position
        position = Position(
            settings=[self._settings],
            numbers=[self._numbers],
            name=self._loader.name,
            dataset=type(self._loader.dataset).__name__,
            batch=self._loader.batch_of_all_ranks,
            is_made_in_step=self._origin.is_in_step,
            initial=history.initial,
            epoch=self._epoch,
            at_iter=self._at_iter,
            at_first_draw=self._at_first_draw,
            drawn=self._drawn,
            spans_steps=self._is_from_generator or not self._origin.is_in_step,
        )
        if WATCH.has_restored and not (earlier or saved):
            history.began_at_start = False
        previous = earlier or known
        if previous:
            position.inherit(previous)
            if history.began_at_start:
                position.settings.insert(0, previous.settings[0])
                position.numbers.insert(0, previous.numbers[0])
            if previous is not saved and previous.is_held:
                self._learn_from(previous, position)
        self._position = position
        history.position = position
        self._first_step = step.serial
        history.iterator = weakref.ref(self)
        if saved:
            self._resume(saved, position, step.mesh)

    def _learn_from(self, ended: Position, position: Position) -> None:
        """Learns from the pass that this one replaces."""
        position.spans_steps |= ended.spans_steps
        guessed_at = self._history.guessed_at
        self._history.guessed_at = None
        if not self._origin.is_in_step or ended.drawn >= (length_of(self._loader.original) or 0):
            return
        if guessed_at and ended.drawn == 2 * guessed_at:
            raise TrainingError(
                f"the script drops its loader's iterator before the end, and a restart after "
                f"{guessed_at} batches may have gone on with the old pass in place of a new one. "
                f"{FIX}, or make each pass an epoch of job.epochs, and go back with --resume-from."
            )
        position.is_irregular |= position.shortened_to not in (None, ended.drawn)
        position.shortened_to = ended.drawn

    def _check_can_resume(self, step: CurrentStep, is_cached: bool) -> None:
        if is_cached and not self._origin.is_in_step:
            raise TrainingError(
                "itertools.cycle(loader) keeps the batches of its first pass, so after a restart "
                f"it would begin again at the first. {FIX}. For several passes, use "
                "job.steps(total, state, dataset=loader, global_batch=...)."
            )
        if self._drawn and step.index == 0 and not WATCH.has_restored:
            raise TrainingError(
                "the script has drawn a batch from its loader before the loop's first step, as "
                "zip(loader, job.steps(...)) does, and goes on with that iterator. After a "
                f"restart, that batch would be the first one again. {FIX}, or draw each batch "
                "inside its step, as zip(job.steps(...), loader) does."
            )

    def _resume(self, saved: Position, position: Position, mesh: JobMesh) -> None:
        """Brings the iterator to the saved position, unless the script means a new pass."""
        self._resumed = saved
        if self._origin.is_in_step and saved.is_at_end:
            self._begin_next_pass(saved, position)
            return
        if self._origin.is_in_step and (self._origin.is_sliced or not saved.spans_steps):
            # If the script discards nothing, this is a new pass.
            self._passed_over = saved
            return
        if self._origin.is_in_step and not self._is_from_generator and saved.shortened_to is None:
            self._history.guessed_at = saved.drawn
        drawn = saved.drawn
        if saved.batch and position.batch:
            # The batch size may have been edited.
            drawn = max(drawn * saved.batch // position.batch, 1)
        self._take_shuffle(saved, position, mesh)
        self._set_epoch(position, saved.epoch)
        self._reopen(position, drawn)

    def _take_shuffle(self, saved: Position, position: Position, mesh: JobMesh) -> None:
        """Takes over the generators' states from which the saved pass was shuffled."""
        # A new rank has another's position, whose shuffle would give it the same samples.
        if saved.rank == mesh.rank:
            position.at_iter = saved.at_iter
            position.at_first_draw = saved.at_first_draw
        position.spans_steps = True

    def _begin_next_pass(self, saved: Position, position: Position) -> None:
        """Goes on after a saved pass that had ended."""
        position.spans_steps |= saved.spans_steps
        counts_passes = self._is_from_generator and "set_epoch" in self._caller.co_names
        if saved.epoch is not None and counts_passes:
            self._set_epoch(position, saved.epoch + 1)
        else:
            self._set_epoch(position, saved.epoch_now)

    def _go_back_to_start(self, draws: int) -> None:
        """Undoes the resumption, and skips only the batches that the script has discarded."""
        position = self._position
        assert position is not None
        self._resumed = None
        # The batches that the script discards say nothing of what a step draws.
        self._history.draws = -sys.maxsize
        self._history.guessed_at = None
        position.at_iter = position.at_iter._replace(own=self._own_at_iter)
        position.at_first_draw = position.at_first_draw._replace(own=[])
        self._set_epoch(position, self._epoch)
        self._history.counted_epoch = None
        self._reopen(position, draws)

    def _reopen(self, position: Position, drawn: int) -> None:
        """Starts the pass again, and skips that many batches.

        It loads them, so that the workers' generators come out as they were too.
        """
        host = rng.host_generators()

        def restore(states: RngStates) -> None:
            rng.restore(host, states.host)
            rng.restore(self._generators, states.own)

        log.debug("reading %d batches of %s again", drawn, position.name)
        self._inner = None
        with rng.kept(host), WATCH.suspended(), progress_reporter().evaluating() as note_progress:
            restore(position.at_iter)
            batches = self._started()
            if self._loader.is_lazy:
                restore(position.at_first_draw)
            for _ in itertools.islice(batches, drawn):
                note_progress()
        self._drawn = drawn
        position.drawn = drawn

    def _set_epoch(self, position: Position, epoch: int | None) -> None:
        if epoch is not None and self._epoch is not None:
            self._loader.set_epoch(epoch)
            position.epoch = epoch
            self._history.counted_epoch = self._epoch, epoch

    def _correct_epoch(self) -> None:
        """Moves on the epoch of a script that has counted its passes from 0 since the restart."""
        if self._history.counted_epoch is None:
            return
        counted, true = self._history.counted_epoch
        if self._loader.epoch == counted + 1:
            self._loader.set_epoch(true + 1)
            self._history.counted_epoch = counted + 1, true + 1


def _is_held_by_cycle(iterator: WatchedIterator) -> bool:
    return any(isinstance(holder, itertools.cycle) for holder in gc.get_referrers(iterator))
