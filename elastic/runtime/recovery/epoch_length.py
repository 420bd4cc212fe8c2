"""Refuses epochs whose steps follow the job's size, when a resize falls between two epochs.

No total is then under way to compare with, so the new epoch is compared with the one before it.
"""

import math
from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.formatting import count


class EpochLength(NamedTuple):
    """What an epoch's `job.steps` was given, and on how many ranks. It is stored as a list."""

    total: int
    order: dict[str, Any] | None
    world_size: int
    run: str


def check_epoch_length(before: EpochLength, now: EpochLength, step: int) -> None:
    """Refuses a change between two epochs that may be due to a change of the job's size."""
    if now.world_size == before.world_size:
        return
    ranks = count(before.world_size, "rank")
    override = f"If it changes on purpose, run the job again with --resume-from {step}."
    batch_before = (before.order or {}).get("global_batch", 0)
    batch = (now.order or {}).get("global_batch", 0)
    if batch and batch_before * now.world_size == batch * before.world_size:
        raise TrainingError(
            f"global_batch was {batch_before} on {ranks} and is {batch} on {now.world_size}, so "
            "the job would not go on with the batches that it would have had. Give job.steps the "
            f"same whatever the job's size. {override}"
        )
    if now.total == before.total:
        return
    # Other data explains another total, and between launches the user may have edited it.
    is_unexplained = now.order == before.order and now.run == before.run
    is_inverse = follows_size(
        before.total, now.total, saved_size=before.world_size, size=now.world_size
    )
    if is_unexplained or is_inverse:
        raise TrainingError(
            f"job.steps had {count(before.total, 'step')} on {ranks} in the last epoch and has "
            f"{now.total} on {now.world_size}, so the length of an epoch seems to follow the "
            "job's size. Give it the loader, as in job.steps(loader, global_batch=N), or a total "
            f"that does not depend on the job's size. {override}"
        )


def follows_size(saved_total: int, total: int, *, saved_size: int, size: int) -> bool:
    """Returns whether a total has changed inversely to the size, as a sharded loader's does."""
    # A loader's length is rounded in each epoch.
    most_epochs = math.gcd(saved_total, total)
    rounding = min(most_epochs * max(saved_size, size), saved_total * saved_size / 4)
    return abs(total * size - saved_total * saved_size) < rounding
