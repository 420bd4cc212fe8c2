"""Works out where a job's time went: in each interruption, and in all."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass, field

from elastic.report.history import Generation, History, clamp


class Phase(enum.Enum):
    """The parts of a recovery, in order."""

    NOTICING = "noticing"
    STOPPING = "stopping the workers"
    FORMING = "waiting for nodes"
    # Without the coordinator's figures.
    REFORMING = "stopping and re-forming"
    STARTING = "starting the script"
    RESTORING = "restoring the state"
    # Without `progress`.
    RESUMING = "starting and restoring"
    FIRST_STEP = "first step"


class Use(enum.Enum):
    """What the job's time is used for. Each second has one use."""

    KEPT = "Steps that were kept"
    RUNNING = "Workers running"
    LOST = "Steps that were lost"
    RECOVERING = "Recoveries, before their first step"
    BETWEEN = "Snapshots, and the rest between steps"
    STARTING = "Start-up"
    ENDING = "After the last step"
    UNRECORDED = "Not recorded"
    AWAY = "Between launches"

    @property
    def counts_for_goodput(self) -> bool:
        return self not in (Use.UNRECORDED, Use.AWAY)


@dataclass
class Interruption:
    """A failure or a planned change, and what it cost."""

    # The one that it ended, and the one that followed.
    generation: Generation
    successor: Generation | None
    # When the generation finished its last step.
    began: float
    phases: dict[Phase, float] = field(default_factory=dict)
    # The seconds until the job was launched again, if it was.
    away: float | None = None
    steps_lost: int | None = None
    seconds_lost: float = 0.0
    # False if the successor is known to have finished no step.
    has_trained_since: bool = True

    @property
    def is_recovery(self) -> bool:
        """Whether the job went on within the same launch."""
        return self.successor is not None and self.away is None

    @property
    def cause(self) -> str:
        generation = self.generation
        if generation.failure:
            return str(generation.failure["reason"])
        if self.successor and self.is_recovery:
            return str(self.successor.event["reason"])
        if generation.outcome in ("finished", "stopped") or not generation.leaves:
            return f"the job {generation.outcome or 'ended, with no word of why'}"
        return str(generation.leaves[0]["reason"])

    @property
    def is_failure(self) -> bool:
        """Whether it was not planned."""
        generation = self.generation
        reasons = [self.cause, *(leave["reason"] for leave in generation.leaves)]
        vanished = self.away is not None and not (generation.leaves or generation.end)
        return bool(generation.failure) or vanished or any(map(is_loss, reasons))

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


@dataclass
class Outage:
    """The time from one step to the next: an interruption, and any restarts that ended too soon."""

    interruptions: list[Interruption]

    @property
    def is_failure(self) -> bool:
        return any(interruption.is_failure for interruption in self.interruptions)

    @property
    def has_recovered(self) -> bool:
        """Whether the job trained again within the same launch."""
        last = self.interruptions[-1]
        return last.is_recovery and last.has_trained_since

    @property
    def phases(self) -> dict[Phase, float]:
        spent: dict[Phase, float] = defaultdict(float)
        for interruption in self.interruptions:
            for phase, seconds in interruption.phases.items():
                spent[phase] += seconds
        return {phase: spent[phase] for phase in Phase if phase in spent}

    @property
    def seconds(self) -> float:
        return sum(interruption.seconds for interruption in self.interruptions)

    @property
    def steps_lost(self) -> int | None:
        known = [each.steps_lost for each in self.interruptions if each.steps_lost is not None]
        return sum(known) if known else None

    @property
    def seconds_lost(self) -> float:
        return sum(interruption.seconds_lost for interruption in self.interruptions)


def is_loss(reason: str) -> bool:
    """Tells from the coordinator's words whether a node went without notice."""
    return " was lost (" in reason or " stopped its workers while " in reason


@dataclass
class _StepRange:
    """A generation's finished steps, less those that have been lost since."""

    first: int
    stop: int
    seconds: float
    # Of a step other than the first.
    step_time: float


@dataclass
class _LoopTimes:
    """When a generation entered its loop, began and finished its first step, and ended its last."""

    entered: float
    began: float
    first_finished: float
    finished: float
    steps: _StepRange | None = None


class TimeBreakdown:
    """Gives each second of a job's history a `Use`, and lists its interruptions."""

    def __init__(self, history: History) -> None:
        generations = history.generations
        self.has_steps = any(generation.progress for generation in generations)
        self.uses: dict[Use, float] = defaultdict(float)
        self.interruptions: list[Interruption] = []
        self.steps_lost = 0
        # The steps finished in the end.
        self.step: int | None = None
        # The steps that count as kept so far, and may yet be lost.
        self._kept: list[_StepRange] = []

        resume_steps = _next_first_steps(generations)
        loop = None
        for index, generation in enumerate(generations):
            interruption = None
            if index > 0:
                interruption = self._add_interruption(generations[index - 1], loop, generation)
            is_last = index + 1 == len(generations)
            limit = math.inf if is_last else generations[index + 1].start
            loop = self._loop_times(generation, resume_steps[index + 1], limit)
            self._add_start(generation, loop, interruption)
            if interruption:
                has_trained = _has_trained(generation, loop, resume_steps[index + 1])
                interruption.has_trained_since = has_trained
            self._add_training(generation, loop)
            if is_last:
                self._add_end(generation, loop)

    @property
    def total(self) -> float:
        """The seconds that count for goodput."""
        return sum(seconds for use, seconds in self.uses.items() if use.counts_for_goodput)

    @property
    def failures(self) -> int:
        return sum(interruption.is_failure for interruption in self.interruptions)

    @property
    def outages(self) -> list[Outage]:
        """The interruptions, with those that no step came between as one."""
        outages: list[Outage] = []
        is_ongoing = False
        for interruption in self.interruptions:
            if not is_ongoing:
                outages.append(Outage([]))
            outages[-1].interruptions.append(interruption)
            is_ongoing = interruption.is_recovery and not interruption.has_trained_since
        return outages

    @property
    def goodput(self) -> float | None:
        return self.share(Use.KEPT) if self.has_steps else None

    def share(self, use: Use) -> float | None:
        return self.uses.get(use, 0.0) / self.total if self.total else None

    def _loop_times(
        self, generation: Generation, resumed_at: int | None, limit: float
    ) -> _LoopTimes | None:
        """Returns what a generation's workers did, or None if that is not known.

        `resumed_at` is the step at which the job next began, and `limit` the next one's start.
        """
        if generation.progress:
            return _read_progress(generation, resumed_at, limit)
        # They never came to the loop, unless only nodes with other files saw them there.
        stood_still = resumed_at is None or resumed_at <= (self.step or 0)
        ran_well = generation.resume or generation.outcome == "finished"
        if not self.has_steps or not stood_still or ran_well:
            return None
        halt = generation.halt
        return _LoopTimes(entered=halt, began=halt, first_finished=halt, finished=halt)

    def _add_interruption(
        self, generation: Generation, loop: _LoopTimes | None, successor: Generation
    ) -> Interruption:
        """Accounts for the time from a generation's last step to its successor's start."""
        began = loop.finished if loop else generation.halt
        interruption = Interruption(generation, successor, began)
        self.interruptions.append(interruption)
        if successor.is_launch:
            interruption.began = self._close_launch(generation, loop)
            interruption.away = successor.start - interruption.began
            self.uses[Use.AWAY] += interruption.away
            return interruption

        phase_ends = {Phase.NOTICING: generation.halt}
        forming = successor.event["forming"]
        if forming is None:
            phase_ends[Phase.REFORMING] = successor.start
        else:
            phase_ends[Phase.STOPPING] = successor.start - forming
            phase_ends[Phase.FORMING] = successor.start
        for phase, end in phase_ends.items():
            # After a planned halt the steps go on for a while.
            ended = max(min(end, successor.start), began)
            interruption.phases[phase] = ended - began
            began = ended
        self.uses[Use.RECOVERING] += interruption.seconds
        return interruption

    def _add_start(
        self, generation: Generation, loop: _LoopTimes | None, interruption: Interruption | None
    ) -> None:
        """Accounts for the time until a generation's first step, and for the steps it repeats."""
        phases = {}
        if loop:
            phases[Phase.STARTING] = loop.entered - generation.start
            phases[Phase.RESTORING] = loop.began - loop.entered
        elif generation.resume:
            phases[Phase.RESUMING] = _running_from(generation) - generation.start
        use = Use.RECOVERING if interruption and interruption.is_recovery else Use.STARTING
        self.uses[use] += sum(phases.values())
        if interruption is None:
            return

        interruption.phases |= phases
        if loop and loop.steps:
            interruption.phases[Phase.FIRST_STEP] = loop.first_finished - loop.began
        first_step = generation.first_step
        if interruption.generation.outcome == "finished" and not first_step:
            # Another training, under the same name.
            self._kept = []
            self.step = None
        elif first_step is not None and self.step is not None:
            self._roll_back(first_step, interruption)

    def _roll_back(self, step: int, interruption: Interruption) -> None:
        """Counts the steps from `step` on as lost."""
        steps_lost = 0
        seconds_lost = 0.0
        while self._kept and self._kept[-1].stop > step:
            newest = self._kept[-1]
            steps = newest.stop - max(newest.first, step)
            seconds = newest.seconds
            if newest.first < step:
                seconds = min(steps * newest.step_time, seconds)
            steps_lost += steps
            seconds_lost += seconds
            newest.stop -= steps
            newest.seconds -= seconds
            if newest.stop <= newest.first:
                self._kept.pop()
        interruption.steps_lost = steps_lost
        interruption.seconds_lost = seconds_lost
        self.steps_lost += steps_lost
        self.step = step
        self.uses[Use.KEPT] -= seconds_lost
        self.uses[Use.LOST] += seconds_lost

    def _add_training(self, generation: Generation, loop: _LoopTimes | None) -> None:
        """Accounts for the time from a generation's first step to its last."""
        if loop is None:
            use = Use.UNRECORDED if self.has_steps else Use.RUNNING
            self.uses[use] += generation.halt - _running_from(generation)
            self.step = None
            return
        in_loop = loop.finished - loop.began
        steps = loop.steps
        if steps is None:
            if self.step is None:
                self.step = generation.first_step
            self.uses[Use.BETWEEN] += in_loop
            return
        if steps.first < (generation.first_step or 0):
            # It has gone on to another loop, which counts from 0 again.
            self._kept = []
            steps.first = 0
        self._kept.append(steps)
        self.step = steps.stop
        self.uses[Use.KEPT] += steps.seconds
        self.uses[Use.BETWEEN] += in_loop - steps.seconds

    def _add_end(self, generation: Generation, loop: _LoopTimes | None) -> None:
        over = self._close_launch(generation, loop)
        if generation.outcome != "finished" and (generation.failure or generation.leaves):
            self.interruptions.append(Interruption(generation, None, min(generation.halt, over)))

    def _close_launch(self, generation: Generation, loop: _LoopTimes | None) -> float:
        """Accounts for the time after a launch's last step. Returns when the launch was over."""
        finished = loop.finished if loop else generation.halt
        over = max(generation.over, finished)
        self.uses[Use.ENDING] += over - finished
        return over


def _read_progress(generation: Generation, resumed_at: int | None, limit: float) -> _LoopTimes:
    last = generation.progress[-1]
    # Clocks may be off, and the order must hold all the same.
    entered = clamp(last["entered"] or generation.halt, generation.start, limit)
    began = clamp(last["first_began"] or generation.halt, entered, limit)
    first_finished = clamp(last["first_finished"] or 0, began, limit)
    finished = clamp(last["last_finished"] or 0, first_finished, limit)
    loop = _LoopTimes(entered, began, first_finished=first_finished, finished=finished)
    count = last["steps"]
    stop = last["step"]
    if not count or stop is None:
        return loop

    seconds = clamp(last["step_seconds"], 0, finished - began)
    first_took = min(first_finished - began, seconds)
    step_time = (seconds - first_took) / (count - 1) if count > 1 else seconds
    # With several loops, `first` may be below 0.
    loop.steps = _StepRange(first=stop - count, stop=stop, seconds=seconds, step_time=step_time)
    unreported = (resumed_at or 0) - stop
    if unreported > 0 and not last["final"]:
        # Its writers were killed, and the job is known to have got further than they said.
        extra = min(unreported * step_time, limit - finished)
        loop.finished += extra
        loop.steps.stop += unreported
        loop.steps.seconds += extra
    return loop


def _has_trained(generation: Generation, loop: _LoopTimes | None, resumed_at: int | None) -> bool:
    """Tells whether a generation finished a step, or may have. The job next began at that step."""
    if loop is None or loop.steps or generation.outcome == "finished":
        return True
    # Its writers may have been killed before they reported a step.
    first_step = generation.first_step
    return first_step is not None and resumed_at is not None and resumed_at > first_step


def _running_from(generation: Generation) -> float:
    resumed = generation.resume.time if generation.resume else generation.start
    return clamp(resumed, generation.start, generation.halt)


def _next_first_steps(generations: list[Generation]) -> list[int | None]:
    """Lists, for each index, the first step of the first generation from there on that has one."""
    steps: list[int | None] = [None]
    for generation in reversed(generations):
        own = generation.first_step
        steps.append(steps[-1] if own is None else own)
    return steps[::-1]
