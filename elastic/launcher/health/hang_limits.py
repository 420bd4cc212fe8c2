"""Decides how long a rank may make no progress: `--hang-timeout`, or a limit learned from steps."""

import math

# A first step, and the runtime's work on state, get this many times a step's limit. The learned
# limit is this many times the longest step so far.
_MARGIN = 10
# The least that is learned. Killing a healthy job costs far more than finding a hang late, and
# nothing in a thousand steps foretells the evaluation that follows them.
_LEAST_WHILE_STOPPED = 30.0
_LEAST_FOR_STEP = 300.0
_LEAST_FOR_SLOW_WORK = 1800.0
_LEAST_WHILE_BUSY = 3600.0
_POLLS_PER_LIMIT = 8
_LONGEST_POLL_INTERVAL = 0.5


class HangLimits:
    """The limits, in seconds, for all of this node's ranks."""

    def __init__(self, given: float | None) -> None:
        """`given` is `--hang-timeout`: None learns the limits, and infinity turns them off."""
        self.given = given
        # Of this node's ranks in any generation, without first steps, phases and long waits.
        self.longest_step = 0.0

    @property
    def poll_interval(self) -> float:
        return min((self.given or math.inf) / _POLLS_PER_LIMIT, _LONGEST_POLL_INTERVAL)

    def for_step(self) -> float:
        """Returns the limit of an ordinary step."""
        return self.given or max(_LEAST_FOR_STEP, _MARGIN * self.longest_step)

    def for_slow_work(self) -> float:
        """Returns the limit of a first step, of `job.evaluate`, and of work between steps."""
        if self.given:
            return _MARGIN * self.given
        return max(_LEAST_FOR_SLOW_WORK, self.for_step())

    def for_phase(self, timeout: float) -> float:
        """Returns the limit of a `job.phase` with that timeout."""
        return math.inf if self.given == math.inf else timeout

    def while_busy(self, limit: float) -> float:
        """Extends a limit for a rank that is still computing, or still calling collectives."""
        return limit if self.given else max(_LEAST_WHILE_BUSY, limit)

    def while_stopped(self, step_time: float) -> float:
        """Returns the limit of a rank that a signal has stopped."""
        return self.given or max(_LEAST_WHILE_STOPPED, _MARGIN * step_time)
