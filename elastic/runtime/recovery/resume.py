"""A process's loops of `job.steps` and `job.epochs`: each begins where the job had got to."""

import functools
import math
import weakref
from functools import partial
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.errors import StateLostError, TrainingError
from elastic.formatting import count, listed
from elastic.runtime.backend import backend_plugins
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.recovery import direct_save
from elastic.runtime.recovery.boundaries import Boundaries, boundary_of
from elastic.runtime.recovery.context import RecoveryContext, is_kept
from elastic.runtime.recovery.controller import SnapshotController
from elastic.runtime.recovery.restore import Restored, Restorer
from elastic.runtime.recovery.run_id import find_run_id
from elastic.runtime.recovery.schedule import SaveRequests
from elastic.runtime.recovery.sigterm import DeferredSigterm
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.runtime.recovery.state.loading import load_into
from elastic.runtime.recovery.state.rng import RngState
from elastic.runtime.recovery.tracker import ProgressTracker, SnapshotTracker, StepSettings
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import Boundary, Finish, SnapshotId, TrainingProgress
from elastic.snapshot.persist.checkpoint_dir import StoredCheckpoint
from elastic.snapshot.persist.run_files import read_mark
from elastic.snapshot.skips import merge, resume, to_text

_SHOWN = {
    "length": "the dataset's length",
    "total": "the number of steps",
    "epochs": "the number of epochs",
}


class _Call(NamedTuple):
    """A call of `job.steps` or `job.epochs`, or of the first inside the second."""

    loop: int
    settings: StepSettings
    epochs: int | None

    @property
    def is_inside_epoch(self) -> bool:
        return self.epochs is not None and self.settings.total is not None


class ResumableLoops:
    def __init__(self, mesh: JobMesh, generation: int, timeout: float) -> None:
        self._mesh = mesh
        self._generation = generation
        self._timeout = timeout
        self._begun = 0
        # Of the latest loop, whose state the script may want to free.
        self._tracker: weakref.ref[SnapshotTracker] | None = None
        # The job's newest state, while the script has yet to reach its place.
        self._ahead: tuple[Restored, SnapshotCatalog] | None = None
        # Known once it has.
        self._era: int | None = None
        # The last `--resume-from` that the state follows from, even if the flag has been dropped.
        self._resumed_from: str | None = None

    @functools.cached_property
    def run_id(self) -> str:
        has_trained = self._tracker is not None and self._team.has_trained
        return find_run_id(has_trained=has_trained)

    @functools.cached_property
    def _team(self) -> RecoveryContext:
        return RecoveryContext(self._mesh, self._generation, self._timeout)

    @functools.cached_property
    def _boundaries(self) -> Boundaries:
        return Boundaries(self._team)

    @property
    def is_first_start(self) -> bool:
        """Whether no earlier generation of this launch has trained."""
        return not (self._team.had_snapshot or self._team.had_stepped)

    def stop_watching(self) -> None:
        """The code between two loops is over: what touches the state now prepares the next."""
        if self._tracker:
            self._boundaries.stop_watching()

    def start(self, settings: StepSettings, *, epochs: int | None = None) -> ProgressTracker:
        """Returns a tracker that stands where this loop is to go on. Every rank calls it."""
        state = settings.state
        if state is None:
            return ProgressTracker("a state in job.steps")
        if not is_kept():
            return ProgressTracker()
        _check_is_live(state)
        call = _Call(self._begun, settings, epochs)
        self._begun += 1
        if earlier := self._tracker and self._tracker():
            earlier.is_superseded = True
        try:
            self._check_alike(call)
            self._boundaries.begin_loop(state)
            this_extra_state().begin_loop(state, self._team.run)
            return self._start(call)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None

    def _start(self, call: _Call) -> SnapshotTracker:
        team = self._team
        state = call.settings.state
        restored = self._restore(call)
        tracker = SnapshotTracker(
            state,
            call.loop,
            mesh=self._mesh,
            team=team,
            boundaries=self._boundaries,
            prepare=partial(self._prepare, call, restored),
        )
        self._tracker = weakref.ref(tracker)
        if self._ahead:
            self._replay(call, tracker, *self._ahead)
            self._boundaries.begin_replay()
            return tracker
        if restored:
            _place(tracker, restored.progress)
            tracker.finish = _finish_of(restored, team)
        is_over = _is_over(restored, tracker.finish, call)
        boundary = None
        if restored and (is_over or restored.progress.epoch):
            boundary = boundary_of(state, restored.progress, self._copy(state, restored))
        if not is_over:
            tracker.epoch_boundary = boundary
            return tracker
        team.leave_loop()
        if boundary:
            self._boundaries.end_loop(call.loop, state, boundary)
        return tracker

    def _replay(
        self, call: _Call, tracker: SnapshotTracker, ahead: Restored, memory: SnapshotCatalog
    ) -> None:
        """Gives the code that follows the state which it ran on the first time."""
        team = self._team
        state = call.settings.state
        progress = ahead.progress
        if team.agent:
            team.agent.skip_to_loop(progress.loop)

        def replay() -> Boundary | None:
            copy = partial(self._copy, state)
            return self._boundaries.replay(state, call.loop, ahead=ahead, memory=memory, copy=copy)

        if progress.loop > call.loop:
            team.say_once(
                f"the job had got to loop {progress.loop + 1} of job.steps, so those before it "
                "are skipped"
            )
            tracker.finish = Finish.FOR_GOOD
            # An empty loop has left the state as it is.
            if not _is_over(None, Finish.NOT_YET, call):
                self._boundaries.of_loops += filter(None, [replay()])
        else:
            _place(tracker, progress)
            # The first epoch began with the state that the script has now.
            tracker.epoch_boundary = replay() if progress.epoch else None

    def _copy(self, state: object, loaded: Restored) -> SnapshotId | None:
        """Keeps a boundary that has just been loaded, since the nodes that had it may go."""
        team = self._team
        progress = loaded.progress
        team.replica_check.begin(state, is_loaded=True)
        if loaded.checkpoint:
            if team.folder and str(storage_path(loaded.checkpoint).parent) == str(team.folder.root):
                return None
            progress = progress._replace(run=team.run)
        progress = progress._replace(is_boundary_copy=True)
        weights = _take_over(team, state, loaded)
        wishes = SaveRequests(self._mesh.backend.store, "", team.size, team.timeout, None)
        keeping = SnapshotController(team, state, progress, weights, wishes, DeferredSigterm())
        keeping.copy_boundary()
        return keeping.committed

    def _prepare(
        self, call: _Call, restored: Restored | None, settings: StepSettings
    ) -> tuple[TrainingProgress, FrozenWeights]:
        """Returns where a loop begins, having loaded its state if an epoch was under way."""
        team = self._team
        call = call._replace(settings=settings)
        try:
            if self._ahead:
                restored = self._restore_inside_epoch(call, self._ahead[0].progress)
            weights = _take_over(team, settings.state, restored)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None
        assert self._era is not None
        fresh = TrainingProgress(
            team.run, self._generation, self._era, call.loop, 0, settings.order
        )
        if call.epochs is not None:
            fresh = fresh._replace(epoch=0)
        found = restored.progress if restored else fresh
        if restored:
            _check_order(restored, fresh.order, team)
        skips, late = resume(merge(found.skipped), found.step, team.policy.skips)
        if late and found.epoch is None:
            team.say(
                f"the batches {to_text(late)} are in the state of step {found.step} already. To go "
                "back before them, give --resume-from too"
            )
        start = fresh._replace(
            step=found.step,
            epoch=found.epoch,
            epoch_start=found.epoch_start,
            unsaved=found.unsaved,
            pending=found.pending,
            skipped=skips,
            resumed_from=self._resumed_from,
            script=team.script,
            exempt=team.guard.exempt,
            peft=_peft_models(settings.state),
        )
        return start, weights

    def _restore_inside_epoch(self, call: _Call, expected: TrainingProgress) -> Restored:
        if not call.is_inside_epoch:
            raise TrainingError(
                f"the saved state is from the middle of epoch {expected.epoch}, and the script "
                "has not called job.steps in that epoch. Run the script that saved it, or give "
                "this one another --checkpoint-dir."
            )
        self._check_alike(call)
        self._boundaries.end_replay()
        restored = self._restore(call)
        if restored is None or restored.progress.epoch != expected.epoch:
            raise TrainingError(_describe_unreadable(f"epoch {expected.epoch}"))
        return restored

    def _check_alike(self, call: _Call) -> None:
        mine = {"total": call.settings.total, "epochs": call.epochs, **(call.settings.order or {})}
        first, *others = self._team.agreement("begin the loop").gather(lambda: mine)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise TrainingError(
                        f"{_SHOWN.get(name, name)} is {first.get(name)} on rank 0 and "
                        f"{theirs.get(name)} on rank {rank}. Give job.steps the same on every "
                        "rank: it deals out the data."
                    )

    def _restore(self, call: _Call) -> Restored | None:
        """Loads the job's newest state if this is its place, and else notes it in `_ahead`."""
        team = self._team
        generation = self._generation
        if self._era is not None:
            return None
        if self._ahead and _is_ahead(self._ahead[0].progress, call, team):
            return None
        agreement = team.agreement("restore the state")
        memory = team.memory()
        wanted = team.policy.resume_from

        def load(source: Snapshot | StoredCheckpoint, name: str) -> None:
            _check_place(source.progress, name, call)
            if not _is_ahead(source.progress, call, team):
                load_into(
                    call.settings.state,
                    source,
                    name=name,
                    agreement=agreement,
                    generators=RngState(team.device),
                    own_digests=team.own_digests,
                )

        run = team.run if team.has_trained else None
        restoring = Restorer(
            *(agreement, memory, team.folder, generation, team.say_once, wanted),
            run=run,
            find_rescue=lambda: direct_save.find_rescue(team),
        )
        restored = restoring.restore(load)
        self._ahead = None
        if restored and _is_ahead(restored.progress, call, team):
            self._ahead = restored, memory
            return None
        if restored and not _finish_of(restored, team):
            _check_total(restored, call.settings.total, team)

        loss = restoring.describe_loss(team.had_snapshot)
        if restored is None and loss:
            where = f" in {team.folder.root}" if team.folder else ""
            raise StateLostError(
                f"{loss}, and there is no checkpoint{where} to fall back on. To ride out such a "
                "loss, raise --snapshot-replicas, or give a --checkpoint-dir that all nodes share."
            )
        if restoring.strays and team.folder:
            team.say(
                f"training starts at step 0, since job.steps resumes only from checkpoints that "
                f"it has written and named, and not from {listed(restoring.strays)} in "
                f"{team.folder.root}"
            )
        elif restored is None and team.had_stepped:
            team.say("no snapshot had been taken yet, so training starts again at step 0")
        elif restored:
            is_over = _is_over(restored, _finish_of(restored, team), call)
            name, step = restoring.committed
            is_older = (
                restored.snapshot < name if restored.snapshot else restored.progress.step < step
            )
            team.say(_announcement(restored, loss if is_older else None, is_over))
            if restored.checkpoint and restored.progress.script not in (None, team.script):
                team.say(
                    f"that checkpoint is of another script, {restored.progress.script!r}, "
                    "whose checkpoints this job never prunes"
                )
            if wanted and not restored.is_chosen and restored.progress.run != team.run:
                team.say(
                    f"--resume-from {wanted} has been obeyed already. To go back once more, put "
                    "@ and a new number at its end"
                )
        if (folder := team.folder) and not (restored and restored.snapshot):
            stored = team.from_rank_0("restore the state", lambda: read_mark(folder.root))
            team.reached = max(team.reached, restoring.newest_stored, (stored[0], stored[1]))
        self._era = restoring.era_for(team.run, restored)
        self._resumed_from = wanted or (restored.progress.resumed_from if restored else None)
        committed = restoring.committed
        if restored and restored.checkpoint:
            # What is left in memory is of no more use, and is let go of.
            committed = SnapshotId(generation, 0), restored.progress.step
        if team.agent:
            snapshot = restored.snapshot if restored else None
            team.agent.report_restored(
                peers=team.peers,
                config=team.policy,
                committed=committed,
                snapshot=snapshot,
                checkpoint=restored.checkpoint if restored else None,
                step=restored.progress.step if restored else None,
                owed=team.owed(snapshot) if snapshot else None,
            )
        return restored


def _place(tracker: ProgressTracker, progress: TrainingProgress) -> None:
    tracker.step = progress.step
    tracker.epoch = progress.epoch or 0
    tracker.epoch_start = progress.epoch_start


def _is_ahead(progress: TrainingProgress, call: _Call, team: RecoveryContext) -> bool:
    """Returns whether the script has more code to run before that state's place."""
    if progress.loop != call.loop:
        return progress.loop > call.loop
    if progress.epoch is None or call.epochs is None or call.is_inside_epoch:
        return False
    is_finished = progress.finish and progress.run == team.run
    is_left_to_do = progress.epoch < call.epochs and not is_finished
    return is_left_to_do and progress.step > progress.epoch_start


def _finish_of(restored: Restored, team: RecoveryContext) -> Finish:
    progress = restored.progress
    if restored.is_chosen or (progress.finish == Finish.FOR_LAUNCH and progress.run != team.run):
        return Finish.NOT_YET
    return Finish(progress.finish)


def _is_over(restored: Restored | None, finish: Finish, call: _Call) -> bool:
    if finish:
        return True
    if call.epochs is not None:
        return (restored.progress.epoch or 0 if restored else 0) >= call.epochs
    return (restored.progress.step if restored else 0) >= (call.settings.total or 0)


def _check_place(progress: TrainingProgress, name: str, call: _Call) -> None:
    if progress.loop < call.loop:
        unreadable = _describe_unreadable("a later loop")
        raise TrainingError(f"{name} is of loop {progress.loop + 1} of job.steps, but {unreadable}")
    if progress.loop == call.loop and (progress.epoch is None) != (call.epochs is None):
        saved, now = ("steps", "epochs") if progress.epoch is None else ("epochs", "steps")
        raise TrainingError(
            f"{name} is of a loop of job.{saved}, and the script has job.{now} there. Give it "
            "another --checkpoint-dir, and to keep the training, elastic.checkpoint.load that "
            "checkpoint before the loop."
        )


def _describe_unreadable(where: str) -> str:
    return (
        f"the script had skipped ahead to {where}, whose state then could not be read. Move any "
        "damaged checkpoint elsewhere, and run the job again."
    )


def _check_total(restored: Restored, total: int | None, team: RecoveryContext) -> None:
    """Refuses a number of steps that follows the job's size, as a sharded loader's length does."""
    saved = restored.progress.total
    size = restored.world_size
    if saved is None or total is None or restored.is_chosen:
        return
    if total == saved or team.size == size:
        return
    is_same_launch = restored.progress.run == team.run
    # Between launches the user may have edited it. A loader's length is rounded in each epoch.
    rounding = min(math.gcd(saved, total) * max(size, team.size), saved * size / 4)
    is_inverse = abs(total * team.size - saved * size) < rounding
    if not (is_same_launch or is_inverse):
        return
    choice = f" If you have changed it on purpose, add --resume-from {restored.progress.step}."
    raise TrainingError(
        f"job.steps had {count(saved, 'step')} on {count(size, 'rank')} and has {total} on "
        f"{team.size}, so step {restored.progress.step} is no longer the same place in the data. "
        "Give it the loader, as in job.steps(loader, global_batch=N) inside job.epochs, or a "
        f"total that does not depend on the job's size.{'' if is_same_launch else choice}"
    )


def _take_over(team: RecoveryContext, state: object, restored: Restored | None) -> FrozenWeights:
    """Carries on what is known of a restored state's tensors."""
    weights = FrozenWeights()
    if restored is None or restored.progress.exempt is None:
        team.guard.begin(state, team.agreement("begin the loop"))
    else:
        team.guard.exempt = list(restored.progress.exempt)
    if restored and restored.progress.frozen:
        glance = FlatState(state, team.rank, team.size)
        weights.inherit(restored.progress.frozen, restored.frozen_keys, glance)
    return weights


def _peft_models(state: object) -> Any:
    return [model for plugin in backend_plugins() for model in plugin.peft_models(state)]


def _check_is_live(state: object) -> None:
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, dict) and value.keys() == {"state", "param_groups"}:
            raise TrainingError(
                f"{key} is an optimizer's state_dict(), a copy that would not follow the "
                "training. Put the optimizer itself in the state."
            )


def _announcement(restored: Restored, loss: str | None, is_over: bool) -> str:
    step = restored.progress.step
    source = restored.checkpoint or "memory"
    if is_over and restored.progress.finish == Finish.FOR_GOOD and not restored.is_chosen:
        return (
            f"nothing is left to train: {source} was stopped after {count(step, 'step')}. To go "
            f"on even so, give --resume-from {step}"
        )
    if is_over:
        return f"nothing is left to train: {source} has {count(step, 'step')} done"
    if restored.is_chosen:
        return f"going back to step {step}, from {source}, as --resume-from says"
    if loss:
        return f"{loss}, so all ranks fall back to step {step}, from {source}"
    return f"resuming at step {step}, from {source}"


def _check_order(restored: Restored, now: dict[str, Any] | None, team: RecoveryContext) -> None:
    """Says what an edit of the data's order does, and refuses a change that nobody has made."""
    progress = restored.progress
    saved = restored.progress.order
    if not (saved and now):
        return
    names = [name for name in now if saved.get(name) != now[name]]
    is_stream = "shards" in saved and "shards" in now
    if not names or (is_stream and "shards" in names):
        return  # The stream refuses other shards.
    changes = listed([f"{_SHOWN.get(it, it)} was {saved.get(it)} and is {now[it]}" for it in names])
    effect = "some samples of this epoch will be repeated, and others skipped"
    if is_stream:
        effect = "the stream goes on from where it was, in other batches"
    elif names == ["micro_batch"]:
        team.say(f"{changes}, so the steps have the same samples, but dropout differs")
        return
    is_same_launch = progress.run == team.run
    follows_size = "global_batch" in names and (
        saved.get("global_batch", 0) * team.size == now["global_batch"] * restored.world_size
    )
    if (is_same_launch or follows_size) and not restored.is_chosen:
        raise TrainingError(
            f"{changes}, so the job would not go on with the batches that it would have had. Give "
            "job.steps the same at every start, whatever the job's size. If you have changed it on "
            f"purpose, run the job again with --resume-from {progress.step}."
        )
    team.say(f"{changes}, so {effect}")
