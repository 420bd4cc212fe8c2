"""How long a rank may make no progress: `--hang-timeout`, or what the job's steps have taught."""

import math

# Of a step's limit, for a first step and for the runtime's work on state. And of the longest step
# so far, for the learned limit.
ROOM = 10
# The least that is learned. Killing a healthy job costs far more than finding a hang late, and
# nothing in a thousand steps foretells the evaluation that follows them.
STOPPED = 30.0
IDLE = 300.0
IDLE_AT_FIRST = 1800.0
BUSY = 3600.0


class HangLimits:
    def __init__(self, given: float | None) -> None:
        """None learns them, and infinity turns them off."""
        self.given = given
        # Of this node's ranks in any generation, without first steps, phases and long waits.
        self.longest_step = 0.0

    @property
    def look_interval(self) -> float:
        return min((self.given or math.inf) / 8, 0.5)

    def for_step(self) -> float:
        return self.given or max(IDLE, ROOM * self.longest_step)

    def with_room(self) -> float:
        return ROOM * self.given if self.given else max(IDLE_AT_FIRST, self.for_step())

    def for_phase(self, timeout: float) -> float:
        return math.inf if self.given == math.inf else timeout

    def while_busy(self, limit: float) -> float:
        """For a rank that is still computing, or still calling collectives."""
        return limit if self.given else max(BUSY, limit)

    def while_stopped(self, step_time: float) -> float:
        return self.given or max(STOPPED, ROOM * step_time)
