"""Finds the place in the script at which a generation resumes, and loads the state there."""

import logging
from typing import NamedTuple

from elastic.errors import StateLostError
from elastic.formatting import count, listed
from elastic.runtime.recovery import resume_checks
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.restore import Restored, Restorer, Source
from elastic.runtime.recovery.resume_checks import LoopCall
from elastic.runtime.recovery.state.loading import load_into
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.metadata import Finish, SnapshotId, TrainingProgress
from elastic.snapshot.persist.run_files import read_mark

log = logging.getLogger(__name__)


class StateAhead(NamedTuple):
    """The job's newest state, which belongs to a place that the script has yet to reach."""

    restored: Restored
    catalog: SnapshotCatalog


class ResumePoint:
    """Restores one generation.

    All that a restore decides is kept here and in the context. So a process that lives on into
    another generation restores again by making both anew.
    """

    def __init__(self, context: RecoveryContext) -> None:
        self._context = context
        self.ahead: StateAhead | None = None
        # Known once the script has reached the place.
        self.era: int | None = None
        # The last `--resume-from` that the state follows from, even if the flag has been dropped.
        self.resumed_from: str | None = None

    def load_if_reached(self, call: LoopCall) -> Restored | None:
        """Loads the job's newest state if it belongs to this call. Every rank calls it.

        Returns None if there is none, if it is loaded already, or if it is still `ahead`.
        """
        context = self._context
        if self.era is not None:
            return None
        if self.ahead and self._is_ahead(self.ahead.restored.progress, call):
            return None
        restorer = Restorer(context)

        def load(source: Source, name: str) -> None:
            resume_checks.check_loop(source.progress, name, call)
            if not self._is_ahead(source.progress, call):
                load_into(context, call.settings.state, source, name=name, ranks=restorer.ranks)

        restored = restorer.restore(load)
        if restored and self._is_ahead(restored.progress, call):
            log.debug("the newest state belongs to a later place than loop %d", call.loop + 1)
            self.ahead = StateAhead(restored, restorer.catalog)
            return None
        self.ahead = None
        if restored is None:
            self._announce_fresh_start(restorer)
        else:
            if not self.finish_of(restored):
                resume_checks.check_total(context, restored, call.settings.total)
            self._announce(restorer, restored, call)
        self._begin_generation(restorer, restored)
        return restored

    def finish_of(self, restored: Restored | None) -> Finish:
        """Returns whether that state's loop has ended, as far as this launch is concerned."""
        if restored is None or restored.is_chosen:
            return Finish.NOT_YET
        progress = restored.progress
        if progress.finish == Finish.FOR_LAUNCH and progress.run != self._context.run:
            return Finish.NOT_YET
        return Finish(progress.finish)

    def is_over(self, restored: Restored | None, call: LoopCall) -> bool:
        """Returns whether the loop has nothing left to train, from that state or from the start."""
        if self.finish_of(restored):
            return True
        if call.epochs is not None:
            epochs_done = restored.progress.epoch if restored else 0
            return (epochs_done or 0) >= call.epochs
        steps_done = restored.progress.step if restored else 0
        return steps_done >= (call.settings.total or 0)

    def _is_ahead(self, progress: TrainingProgress, call: LoopCall) -> bool:
        """Returns whether the script has more code to run before that state's place."""
        if progress.loop != call.loop:
            return progress.loop > call.loop
        if progress.epoch is None or call.epochs is None or call.is_inside_epoch:
            return False
        # A state from the middle of an epoch waits for that epoch's `job.steps`.
        is_finished = progress.finish and progress.run == self._context.run
        has_epochs_left = progress.epoch < call.epochs and not is_finished
        return has_epochs_left and progress.step > progress.epoch_start

    def _begin_generation(self, restorer: Restorer, restored: Restored | None) -> None:
        """Notes what the generation starts from, and tells the agent."""
        context = self._context
        snapshot = restored.snapshot if restored else None
        folder = context.folder
        if folder and not snapshot:
            loop, step = context.from_rank_0("restore the state", lambda: read_mark(folder.root))
            context.reached = max(context.reached, restorer.newest_stored, (loop, step))
        self.era = restorer.era_after(restored)
        self.resumed_from = context.config.resume_from
        if restored and not self.resumed_from:
            self.resumed_from = restored.progress.resumed_from
        log.debug("generation %d has era %d", context.generation, self.era)

        if context.agent is None:
            return
        committed = restorer.committed
        if restored and restored.checkpoint:
            # What is left in memory is of no more use, and is let go of.
            committed = SnapshotId(context.generation, 0), restored.progress.step
        context.agent.report_restored(
            peers=context.peers,
            config=context.config,
            committed=committed,
            snapshot=snapshot,
            checkpoint=restored.checkpoint if restored else None,
            step=restored.progress.step if restored else None,
            owed=context.owed_checkpoint(snapshot) if snapshot else None,
        )

    # What the user hears

    def _announce_fresh_start(self, restorer: Restorer) -> None:
        """Says why training starts at step 0, or refuses to if a state has been lost."""
        context = self._context
        loss = restorer.describe_loss()
        if loss:
            where = f" in {context.folder.root}" if context.folder else ""
            raise StateLostError(
                f"{loss}, and there is no checkpoint{where} to fall back on. To ride out such a "
                "loss, raise --snapshot-replicas, or give a --checkpoint-dir that all nodes share."
            )
        if restorer.strays and context.folder:
            context.say(
                f"training starts at step 0, since job.steps resumes only from checkpoints that "
                f"it has written and named, and not from {listed(restorer.strays)} in "
                f"{context.folder.root}"
            )
        elif context.had_stepped:
            context.say("no snapshot had been taken yet, so training starts again at step 0")

    def _announce(self, restorer: Restorer, restored: Restored, call: LoopCall) -> None:
        context = self._context
        progress = restored.progress
        committed, committed_step = restorer.committed
        if restored.snapshot:
            has_fallen_back = restored.snapshot < committed
        else:
            has_fallen_back = progress.step < committed_step
        loss = restorer.describe_loss() if has_fallen_back else None
        context.say(_describe_start(restored, loss, is_over=self.is_over(restored, call)))

        if restored.checkpoint and progress.script not in (None, context.script):
            context.say(
                f"that checkpoint is of another script, {progress.script!r}, whose checkpoints "
                "this job never prunes"
            )
        resume_from = context.config.resume_from
        if resume_from and not restored.is_chosen and progress.run != context.run:
            context.say(
                f"--resume-from {resume_from} has been obeyed already. To go back once more, put "
                "@ and a new number at its end"
            )


def _describe_start(restored: Restored, loss: str | None, *, is_over: bool) -> str:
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
