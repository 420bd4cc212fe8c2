"""When the ranks next meet, and take a snapshot. Pure, so all ranks work out the same."""

import math
import statistics
from collections import deque

from elastic.runtime.recovery.policy import Policy

# Of the training's time. The rest of the 3% is for what cannot be timed, such as cold caches.
_SNAPSHOT_SHARE = 0.02
_MEETING_SHARE = 0.005
# A planned change is heard of only at a meeting.
_LONGEST_APART = 0.5
_NEVER = 2**62


class Pace:
    def __init__(self, policy: Policy, start: int) -> None:
        self._policy, self._start = policy, start
        self._pauses: deque[float] = deque(maxlen=5)
        self._meetings: deque[float] = deque(maxlen=5)
        self._last_snapshot = start
        # After one step, since a recovery may have left only one copy of some pieces.
        self.meeting = self.snapshot = start + 1
        self.checkpoint = _next_multiple(start, policy.checkpoint_steps)
        self.meets_always = False

    def snapshot_taken(self, step: int) -> None:
        self._last_snapshot = step

    def checkpoint_begun(self, step: int) -> None:
        self.checkpoint = _next_multiple(step, self._policy.checkpoint_steps)

    def plan(
        self, step: int, step_time: float, pause: float, meeting: float, failure_rate: float = 0
    ) -> None:
        """`pause` is what the last snapshot has cost and `meeting` the last meeting, or 0."""
        for costs, cost in ((self._pauses, pause), (self._meetings, meeting)):
            if cost:
                costs.append(cost)
        step_time, last = max(step_time, 1e-9), self._last_snapshot

        def steps_for(costs: deque[float], share: float) -> int:
            return math.ceil(statistics.median_low(costs) / share / step_time) if costs else 1

        if self._policy.snapshot_steps:
            self.snapshot = _next_multiple(last, self._policy.snapshot_steps)
        elif self._pauses:
            # Young's formula: the share at which snapshots cost as much as the steps that are lost.
            best = math.sqrt(statistics.median_low(self._pauses) * failure_rate / 2)
            self.snapshot = last + steps_for(self._pauses, max(_SNAPSHOT_SHARE, best))
        else:
            self.snapshot = _NEVER
        apart = min(steps_for(self._meetings, _MEETING_SHARE), int(_LONGEST_APART / step_time))
        # The first steps say little about the later ones.
        apart = 1 if self.meets_always else max(min(apart, step - self._start), 1)
        milestone = _next_multiple(step, self._policy.milestones)
        due = [step + apart, self.snapshot, self.checkpoint, milestone]
        self.meeting = min(at for at in due if at > step)


def _next_multiple(step: int, every: int) -> int:
    return (step // every + 1) * every if every else _NEVER
