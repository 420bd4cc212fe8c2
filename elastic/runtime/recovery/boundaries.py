"""The states on which the code between loops ran, so that a restart can run it on them again.

A restart runs the script from its top. A loop that had finished yields no step then, and leaves
the state that it ended with. An epoch that was under way begins with the state that it began with.
Each such state is a snapshot that later ones refer to, and is written beside their checkpoints.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.errors import TrainingError
from elastic.runtime.recovery.append_journal import AppendJournal, Place
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.file_rollback import FileRollback, this_file_rollback
from elastic.runtime.recovery.log_copies import LogCopies
from elastic.runtime.recovery.repeated_appends import RepeatedAppends
from elastic.runtime.recovery.restore import (
    Restored,
    Source,
    load_checkpoint,
    load_snapshot,
    on_all_ranks,
)
from elastic.runtime.recovery.state.loading import load_into
from elastic.runtime.recovery.state_watch import StateWatch
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.metadata import Boundary, SnapshotId, TrainingProgress

# Each boundary costs a snapshot's memory and a checkpoint's space, so only so many last.
_MAX_LASTING = 3
_MAX_LASTING_IF_SMALL = 100
_SMALL_ELEMENTS = 500_000


class _LoopEnd(NamedTuple):
    """How the last loop has ended. It becomes a boundary only if another loop follows."""

    loop: int
    # None if the loop was left in the middle of a step.
    boundary: Boundary | None
    # It is among the first few, which are kept whatever their size.
    is_lasting: bool
    is_small: bool


class Boundaries:
    """Keeps the boundaries of a process's loops, and loads them again in a restart."""

    def __init__(self, context: RecoveryContext) -> None:
        self._context = context
        # The ends of the earlier loops, in order.
        self.of_loops: list[Boundary] = []
        self._last_end: _LoopEnd | None = None
        # Notices whether the code after a loop uses its state.
        self._watch: StateWatch | None = None
        # Of the models that a skipped loop has left untrained, and that no later state has had.
        self._untrained: StateWatch | None = None
        self._file_rollback: FileRollback | None = None
        self._journal = AppendJournal(context)
        self._log_copies = LogCopies(context, self._journal)
        # Of the latest loop: whether there was a state to resume from, and if of a later place.
        self._is_resumed = False
        self._is_ahead = False
        self.appends = RepeatedAppends(self._journal, self._log_copies)

    # As the script passes them for the first time

    def end_loop(
        self, loop: int, state: object, boundary: Boundary | None, *, may_go_on: bool = False
    ) -> None:
        """Notes a loop's end, and watches its state if a restart might not get that back."""
        self.reopen_loop()
        is_lasting = boundary is not None and self._count_lasting() < _MAX_LASTING
        is_small = boundary is not None and not is_lasting and self._is_small(state)
        self._last_end = _LoopEnd(loop, boundary, is_lasting, is_small)
        if may_go_on or not is_lasting:
            self._watch = StateWatch(state)
        if boundary:
            self.appends.begin(_place_after(loop, boundary))

    def check_may_reopen(self) -> None:
        """Refuses to go on with a loop whose state the script has used since it left."""
        if self._last_end and self._watch and self._watch.was_used:
            raise TrainingError(
                "the script leaves a loop of job.steps, uses the state, and then goes on with the "
                "same steps. A restart would run that code on a later state. Move it into the "
                "loop, or use job.epochs with a call of job.steps in each epoch."
            )

    def reopen_loop(self) -> None:
        """Forgets the last loop's end, since the script goes on with that loop."""
        self.stop_watching()
        self.appends.end()
        self._last_end = None
        self._watch = None

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.stop()

    def begin_loop(self, state: object) -> None:
        """Keeps the last loop's end, or refuses a script that would need it. All ranks call it."""
        self.end_replay()
        end = self._last_end
        watch = self._watch
        self.reopen_loop()
        if end is None:
            self._guard_untrained(watch, state)
            return
        self._guard_untrained(None, state)
        is_lasting = watch is None or end.is_lasting or self._may_last(end, watch, state)
        released = map(_released, self.of_loops)
        self.of_loops = [each for each in released if each.checkpoint or each.numbers]
        if end.boundary:
            self.of_loops.append(end.boundary._replace(is_lasting=is_lasting))

    def _may_last(self, end: _LoopEnd, watch: StateWatch, state: object) -> bool:
        """Returns whether one more boundary is small enough to keep. Raises if it is needed."""
        was_used = watch.was_used or watch.has_bare_tensors
        own = (end.is_small, was_used, bool(watch.models_outside(state)))
        each = self._context.rank_sync("begin the loop").gather(lambda: own)
        small_on, used_on, drops_model_on = zip(*each, strict=True)
        if all(small_on) and self._count_lasting() < _MAX_LASTING_IF_SMALL:
            return True
        loop = f"loop {end.loop + 1} of job.steps"
        if end.boundary is None:
            cause = f"{loop} was left in the middle of a step, so its last state is not kept"
            fix = "Leave the loop with break or step.stop()"
        else:
            kept = self._count_lasting()
            cause = f"the last state of {loop} cannot be kept beside those of {kept} earlier loops"
            fix = (
                "Put the loops in one `for epoch in job.epochs(N, state)`, which skips a finished "
                "one together with its code, or run them as separate jobs"
            )
        if any(used_on):
            raise TrainingError(
                f"{cause}, but the code after it uses the state, and a restart would run that "
                f"code again. {fix}."
            )
        if any(drops_model_on):
            self._context.say(
                f"{cause}, and the next loop's state lacks its model. After a restart, a use of "
                "that model will be refused. If the script needs it, keep it in the state"
            )
        return False

    def _guard_untrained(self, skipped: StateWatch | None, state: object) -> None:
        """Refuses any later use of the models that a skipped loop has left untrained.

        `skipped` has watched the state of a loop whose end could not be loaded.
        """
        watches = [watch for watch in (skipped, self._untrained) if watch]
        models = [model for watch in watches for model in watch.models_outside(state)]
        if self._untrained:
            self._untrained.stop()
        refusal = (
            "the script uses a model that a skipped loop had trained, and that no later state has. "
            "Leave that code out, or train the model again with another --checkpoint-dir."
        )
        self._untrained = StateWatch(models, refusal=refusal) if models else None

    def _count_lasting(self) -> int:
        return sum(boundary.is_lasting for boundary in self.of_loops)

    def _is_small(self, state: object) -> bool:
        flat = FlatState(state, self._context.rank, self._context.size)
        tensors: list[Any] = [*flat.tensors.values(), *flat.frozen.values()]
        return sum(math.prod(tensor.shape) for tensor in tensors) <= _SMALL_ELEMENTS

    # In a restart

    def replay(
        self,
        state: object,
        loop: int,
        *,
        ahead: Restored,
        catalog: SnapshotCatalog,
        copy: Callable[[Restored], SnapshotId | None],
    ) -> Boundary | None:
        """Loads the boundary that the state `ahead` has for that loop. All ranks call it.

        `copy` keeps what was loaded on this generation's nodes.
        """
        boundaries = map(Boundary.read, ahead.progress.boundaries)
        boundary = next((found for found in boundaries if found.loop == loop), None)
        if boundary:
            loaded = self._load(state, boundary, ahead=ahead, catalog=catalog)
            if loaded:
                return boundary._replace(snapshot=copy(loaded))
            if isinstance(state, dict):
                state.update({key: values.decode(data) for key, data in boundary.numbers.items()})

        # That is no fault until the script uses the state.
        problem = _describe_missing(loop, boundary, ahead.progress)
        is_lost = bool(boundary and boundary.checkpoint)
        watch = StateWatch(state, refusal=problem, allows_copies=not is_lost)
        self._watch = watch
        if is_lost and watch.has_bare_tensors and not (watch.has_models or ahead.is_chosen):
            # Nothing would show a use of its bare tensors.
            step = ahead.progress.step
            raise TrainingError(f"{problem} If it does not use it, give --resume-from {step}.")
        return boundary._replace(snapshot=None) if boundary else None

    def resume_logs(self, newest: Restored | None, *, is_ahead: bool) -> None:
        """Gives the script's logs the lines that they had, if it resumes. All ranks call it."""
        if newest:
            self._journal.follow(newest.progress.run, repeats_steps=not newest.is_chosen)
        self._is_resumed = newest is not None
        self._is_ahead = is_ahead
        self.end_set_up()

    def end_set_up(self) -> None:
        """Does so again, for logs that have been made since the loop began. All ranks call it."""
        with self.appends.paused():
            if self._is_resumed:
                self.appends.put_back_logs()
            if not self._is_ahead:
                self._log_copies.start(is_new_run=not self._is_resumed)

    def begin_replay(self, loop: int) -> None:
        """Protects the script's files while it repeats the code after a boundary."""
        self._file_rollback = this_file_rollback()
        self._file_rollback.begin()
        self.appends.begin(_place_after(loop, None), had_finished=True)

    def begin_rerun(self, loop: int, boundary: Boundary) -> None:
        """Does so for the code after the loop that the newest state is the end of.

        What that code writes anew stays, since any next loop starts at its first step.
        """
        self.appends.begin(
            _place_after(loop, boundary),
            is_rerun=self._context.had_stepped,
            had_finished=self._context.reached[0] > loop,
        )

    def end_replay(self) -> None:
        """Puts those files back, once all ranks have reached their next loop."""
        self.appends.end()
        if self._file_rollback:
            self._file_rollback.restore()

    def _load(
        self, state: object, boundary: Boundary, *, ahead: Restored, catalog: SnapshotCatalog
    ) -> Restored | None:
        """Loads a boundary from memory, or else from storage. Returns None if neither has it."""
        context = self._context
        ranks = context.rank_sync("restore the state")

        def load(source: Source, name: str) -> None:
            load_into(context, state, source, name=name, ranks=ranks, is_newest=False)

        snapshot_id = boundary.snapshot if ahead.progress.run == context.run else None
        if snapshot_id:
            try:
                with contextlib.closing(catalog):
                    snapshot = on_all_ranks(ranks, lambda: catalog.whole(snapshot_id))
                    if snapshot:
                        return load_snapshot(ranks, snapshot, load)
            except CheckpointError as error:
                context.say(f"passing over the snapshot of {boundary.checkpoint}: {error}")
        path = self._path_of(boundary, ahead)
        if path:
            try:
                return load_checkpoint(ranks, path, load)
            except CheckpointError as error:
                context.say(f"passing over the checkpoint {path}: {error}")
        return None

    def _path_of(self, boundary: Boundary, ahead: Restored) -> StoragePath | None:
        """Returns where its checkpoint is: beside the one that refers to it."""
        if boundary.checkpoint is None:
            return None
        if ahead.checkpoint:
            return storage_path(ahead.checkpoint).parent / boundary.checkpoint
        return self._context.folder.root / boundary.checkpoint if self._context.folder else None


def boundary_of(state: object, progress: TrainingProgress, snapshot: SnapshotId | None) -> Boundary:
    """Describes a state that has just been kept, with that progress."""
    items = state.items() if isinstance(state, dict) else ()
    numbers: dict[str, Any] = {
        key: values.encode(value)
        for key, value in items
        if isinstance(key, str) and isinstance(value, int | float)
    }
    return Boundary(progress.loop, CheckpointId.of(progress).name, snapshot, numbers)


def _place_after(loop: int, boundary: Boundary | None) -> Place:
    checkpoint = CheckpointId.parse(boundary.checkpoint or "") if boundary else None
    return Place(f"after loop {loop}", checkpoint.step if checkpoint else 0)


def _released(boundary: Boundary) -> Boundary:
    """Lets go of a boundary that does not last, all but its numbers."""
    return boundary if boundary.is_lasting else boundary._replace(checkpoint=None, snapshot=None)


def _describe_missing(loop: int, boundary: Boundary | None, ahead: TrainingProgress) -> str:
    if ahead.loop == loop:
        code = f"the code at the top of epoch {ahead.epoch} uses the state that it began with"
    else:
        code = f"the code after loop {loop + 1} of job.steps uses the state that it ended with"
    if boundary and boundary.checkpoint:
        return (
            f"{code}, and no node or folder has that any more. Put {boundary.checkpoint} beside "
            "the checkpoint that the job resumes from, or leave that code out: it has run before."
        )
    return f"{code}, which was not kept. Leave that code out: it has run before."
