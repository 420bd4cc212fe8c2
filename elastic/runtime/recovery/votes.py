"""What each rank brings to a meeting between two steps. All learn the greatest of each."""

from typing import NamedTuple

import numpy as np

from elastic.collectives.group import Group


class Votes(NamedTuple):
    # The workers are to stop, and a node is to leave the job.
    stop: float = 0
    leaving: float = 0
    # Of the last snapshot: a copy is on its way, one has failed, or memory was short.
    pending: float = 0
    failed: float = 0
    short: float = 0
    # The state has another structure than the plan.
    changed: float = 0
    # It has gradients that no optimizer has stepped with yet.
    gradients: float = 0
    # It has frozen weights, they are not what they were, and the last snapshot is not finite.
    frozen: float = 0
    thawed: float = 0
    not_finite: float = 0
    # The last snapshot refers to frozen weights that have turned out to be changed.
    stale: float = 0
    # A `Wish`, and that a rank has had one that others had not.
    wish: float = 0
    lone_wish: float = 0
    # A checkpoint is being written, and the time for the next has come.
    saving: float = 0
    overdue: float = 0
    # Rank 0's: the pending checkpoints that are in the folder, and that another job has taken it.
    arrived: float = 0
    displaced: float = 0
    # In seconds. A meeting's is negative, since the rank that came last has not waited.
    step_time: float = 0
    snapshot_cost: float = 0
    meeting_cost: float = 0
    # In a second, of those that have lately cost the job steps.
    failure_rate: float = 0

    def greatest(self, group: Group) -> "Votes":
        if group.size == 1:
            return self
        group.all_reduce(votes := np.array(self, np.float64), "max")
        return Votes(*votes.tolist())
