"""Refuses a call of `job.steps` that could not go on where a saved state has left off."""

from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.formatting import count, listed
from elastic.runtime.recovery import epoch_length
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.restore import Restored
from elastic.runtime.recovery.tracker import StepSettings
from elastic.snapshot.metadata import TrainingProgress

_SETTING_NAMES = {
    "length": "the dataset's length",
    "total": "the number of steps",
    "epochs": "the number of epochs",
}


class LoopCall(NamedTuple):
    """A call of `job.steps` or `job.epochs`, or of the first inside the second."""

    # Which of the script's loops, from 0.
    loop: int
    settings: StepSettings
    # None outside `job.epochs`.
    epochs: int | None

    @property
    def is_inside_epoch(self) -> bool:
        return self.epochs is not None and self.settings.total is not None


def check_state_is_live(state: object) -> None:
    """Refuses an optimizer's `state_dict()` in place of the optimizer."""
    if not isinstance(state, dict):
        return
    for key, value in state.items():
        if isinstance(value, dict) and value.keys() == {"state", "param_groups"}:
            raise TrainingError(
                f"{key} is an optimizer's state_dict(), a copy that would not follow the "
                "training. Put the optimizer itself in the state."
            )


def check_same_on_all_ranks(context: RecoveryContext, call: LoopCall) -> None:
    """Refuses ranks whose loops have different lengths or data. Every rank calls it."""
    own = {"total": call.settings.total, "epochs": call.epochs, **(call.settings.order or {})}
    first, *others = context.rank_sync("begin the loop").gather(lambda: own)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise TrainingError(
                    f"{_SETTING_NAMES.get(name, name)} is {first.get(name)} on rank 0 and "
                    f"{other.get(name)} on rank {rank}. Give job.steps the same on every "
                    "rank: it deals out the data."
                )


def check_loop(progress: TrainingProgress, name: str, call: LoopCall) -> None:
    """Refuses a state, which messages call `name`, of an earlier loop or another kind of loop."""
    if progress.loop < call.loop:
        unreadable = describe_unreadable("a later loop")
        raise TrainingError(f"{name} is of loop {progress.loop + 1} of job.steps, but {unreadable}")
    saved_kind = "steps" if progress.epoch is None else "epochs"
    kind = "steps" if call.epochs is None else "epochs"
    if progress.loop == call.loop and saved_kind != kind:
        raise TrainingError(
            f"{name} is of a loop of job.{saved_kind}, and the script has job.{kind} there. Give "
            "it another --checkpoint-dir, and to keep the training, elastic.checkpoint.load that "
            "checkpoint before the loop."
        )


def describe_unreadable(where: str) -> str:
    """Explains that a state which was found at first could not be loaded at its place."""
    return (
        f"the script had skipped ahead to {where}, whose state then could not be read. Move any "
        "damaged checkpoint elsewhere, and run the job again."
    )


def check_total(context: RecoveryContext, restored: Restored, total: int | None) -> None:
    """Refuses a number of steps that follows the job's size, as a sharded loader's length does."""
    saved_total = restored.progress.total
    saved_size = restored.world_size
    if saved_total is None or total is None or restored.is_chosen:
        return
    if total == saved_total or context.size == saved_size:
        return
    is_same_launch = restored.progress.run == context.run
    # Between launches the user may have edited it.
    is_inverse = epoch_length.follows_size(
        saved_total, total, saved_size=saved_size, size=context.size
    )
    if not (is_same_launch or is_inverse):
        return
    step = restored.progress.step
    override = f" If you have changed it on purpose, add --resume-from {step}."
    raise TrainingError(
        f"job.steps had {count(saved_total, 'step')} on {count(saved_size, 'rank')} and has "
        f"{total} on {context.size}, so step {step} is no longer the same place in the data. "
        "Give it the loader, as in job.steps(loader, global_batch=N) inside job.epochs, or a "
        f"total that does not depend on the job's size.{'' if is_same_launch else override}"
    )


def check_order(context: RecoveryContext, restored: Restored, order: dict[str, Any] | None) -> None:
    """Says what an edit of the data's order does, and refuses a change that nobody has made."""
    saved = restored.progress.order
    if not (saved and order):
        return
    changed = [name for name in order if saved.get(name) != order[name]]
    is_stream = "shards" in saved and "shards" in order
    # A stream refuses other shards itself.
    if not changed or (is_stream and "shards" in changed):
        return
    changes = listed(
        [
            f"{_SETTING_NAMES.get(name, name)} was {saved.get(name)} and is {order[name]}"
            for name in changed
        ]
    )
    if changed == ["micro_batch"] and not is_stream:
        context.say(f"{changes}, so the steps have the same samples, but dropout differs")
        return

    is_same_launch = restored.progress.run == context.run
    follows_size = "global_batch" in changed and (
        saved.get("global_batch", 0) * context.size == order["global_batch"] * restored.world_size
    )
    if (is_same_launch or follows_size) and not restored.is_chosen:
        raise TrainingError(
            f"{changes}, so the job would not go on with the batches that it would have had. Give "
            "job.steps the same at every start, whatever the job's size. If you have changed it on "
            f"purpose, run the job again with --resume-from {restored.progress.step}."
        )
    if is_stream:
        context.say(f"{changes}, so the stream goes on from where it was, in other batches")
    else:
        context.say(
            f"{changes}, so some samples of this epoch will be repeated, and others skipped"
        )
