"""Where a job's time went: in each interruption, and in all."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass, field

from elastic.report.events import Generation, History


class Phase(enum.Enum):
    """Of a recovery, in order."""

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
    """Of the job's time. Each second has one."""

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
    generation: Generation
    successor: Generation | None
    # From its last finished step on.
    began: float
    phases: dict[Phase, float] = field(default_factory=dict)
    # Until the job was launched again, if it was.
    away: float | None = None
    steps_lost: int | None = None
    seconds_lost: float = 0.0

    @property
    def cause(self) -> str:
        generation = self.generation
        if generation.failure:
            return str(generation.failure["reason"])
        if self.successor and self.away is None:
            return str(self.successor.event["reason"])
        if generation.outcome in ("finished", "stopped") or not generation.leaves:
            return f"the job {generation.outcome or 'ended, with no word of why'}"
        return str(generation.leaves[0]["reason"])

    @property
    def is_failure(self) -> bool:
        """Or else it was planned."""
        generation = self.generation
        reasons = [self.cause, *(leave["reason"] for leave in generation.leaves)]
        vanished = self.away is not None and not (generation.leaves or generation.end)
        return bool(generation.failure) or vanished or any(map(is_loss, reasons))

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


def is_loss(reason: str) -> bool:
    return " was lost (" in reason or " stopped its workers while " in reason


@dataclass
class _Stretch:
    """A generation's finished steps, less those that have been lost since."""

    first: int
    stop: int
    seconds: float
    # Of a step other than the first.
    step_time: float


@dataclass
class _Course:
    """A generation's moments in order: in its loop, at its first step, and past its last."""

    entered: float
    began: float
    first_finished: float
    finished: float
    stretch: _Stretch | None = None


class Accounts:
    def __init__(self, history: History) -> None:
        generations = history.generations
        self.has_steps = any(generation.progress for generation in generations)
        self.uses: dict[Use, float] = defaultdict(float)
        self.interruptions: list[Interruption] = []
        self.steps_lost = 0
        # The steps finished in the end.
        self.step: int | None = None
        # Those that may yet be lost.
        self._stretches: list[_Stretch] = []
        self._resumed_at = _next_first_steps(generations)
        last: tuple[Generation, _Course | None] | None = None
        for place, generation in enumerate(generations):
            limit = generations[place + 1].start if place + 1 < len(generations) else math.inf
            course = self._course_of(generation, self._resumed_at[place + 1], limit)
            interruption = self._interrupt(*last, generation) if last else None
            self._begin(generation, course, interruption)
            self._run(generation, course)
            last = generation, course
        if last:
            self._end(*last)

    @property
    def total(self) -> float:
        return sum(it for use, it in self.uses.items() if use.counts_for_goodput)

    @property
    def failures(self) -> int:
        return sum(it.is_failure for it in self.interruptions)

    @property
    def goodput(self) -> float | None:
        return self.share(Use.KEPT) if self.has_steps else None

    def share(self, use: Use) -> float | None:
        return self.uses.get(use, 0.0) / self.total if self.total else None

    def _course_of(
        self, generation: Generation, resumed_at: int | None, limit: float
    ) -> _Course | None:
        """None if what its workers did is not known."""
        start = generation.start
        halt = generation.halt
        if not generation.progress:
            # They never came to the loop, unless only nodes with other files saw them there.
            stood_still = resumed_at is None or resumed_at <= (self.step or 0)
            ended_well = generation.resume or generation.outcome == "finished"
            is_known = self.has_steps and stood_still and not ended_well
            return _Course(halt, halt, halt, halt) if is_known else None
        last = generation.progress[-1]
        # Clocks may be off, and the order must hold all the same.
        entered = max(start, min(last["entered"] or halt, limit))
        began = max(entered, min(last["first_began"] or halt, limit))
        first_finished = max(began, min(last["first_finished"] or 0, limit))
        finished = max(first_finished, min(last["last_finished"] or 0, limit))
        course = _Course(entered, began, first_finished, finished)
        if not last["steps"] or last["step"] is None:
            return course

        steps = last["steps"]
        in_loop = course.finished - course.began
        seconds = min(max(last["step_seconds"], 0), in_loop)
        first_took = min(course.first_finished - course.began, seconds)
        step_time = (seconds - first_took) / (steps - 1) if steps > 1 else seconds
        # With several loops, it may be below 0.
        course.stretch = _Stretch(last["step"] - steps, last["step"], seconds, step_time)
        if not last["final"] and (unseen := (resumed_at or 0) - last["step"]) > 0:
            # Its writers were killed, and the job is known to have got further than they said.
            more = min(unseen * step_time, limit - course.finished)
            course.finished += more
            course.stretch.stop += unseen
            course.stretch.seconds += more
        return course

    def _interrupt(
        self, generation: Generation, course: _Course | None, successor: Generation
    ) -> Interruption:
        began = course.finished if course else generation.halt
        it = Interruption(generation, successor, began)
        self.interruptions.append(it)
        if successor.is_launch:
            over = self._close_launch(generation, course)
            it.began = over
            it.away = successor.start - over
            self.uses[Use.AWAY] += it.away
            return it
        marks = {Phase.NOTICING: generation.halt}
        if (forming := successor.event["forming"]) is None:
            marks[Phase.REFORMING] = successor.start
        else:
            marks |= {Phase.STOPPING: successor.start - forming, Phase.FORMING: successor.start}
        for phase, moment in marks.items():
            # After a planned halt the steps go on for a while.
            moment = max(min(moment, successor.start), began)
            it.phases[phase] = moment - began
            began = moment
        self.uses[Use.RECOVERING] += it.seconds
        return it

    def _begin(
        self, generation: Generation, course: _Course | None, after: Interruption | None
    ) -> None:
        phases = {}
        if course:
            phases[Phase.STARTING] = course.entered - generation.start
            phases[Phase.RESTORING] = course.began - course.entered
        elif generation.resume:
            phases[Phase.RESUMING] = _running_from(generation) - generation.start
        use = Use.RECOVERING if after and after.away is None else Use.STARTING
        self.uses[use] += sum(phases.values())
        if after is None:
            return
        after.phases |= phases
        if course and course.stretch:
            after.phases[Phase.FIRST_STEP] = course.first_finished - course.began
        first_step = _first_step(generation)
        if after.generation.outcome == "finished" and not first_step:
            # Another training, under the same name.
            self._stretches = []
            self.step = None
        elif first_step is not None and self.step is not None:
            self._go_back(first_step, after)

    def _go_back(self, step: int, interruption: Interruption) -> None:
        steps = 0
        seconds = 0.0
        while self._stretches and (last := self._stretches[-1]).stop > step:
            lost = last.stop - max(last.first, step)
            spent = last.seconds if last.first >= step else min(lost * last.step_time, last.seconds)
            steps = steps + lost
            seconds = seconds + spent
            last.stop = last.stop - lost
            last.seconds = last.seconds - spent
            if last.stop <= last.first:
                self._stretches.pop()
        interruption.steps_lost = steps
        interruption.seconds_lost = seconds
        self.steps_lost = self.steps_lost + steps
        self.step = step
        self.uses[Use.KEPT] -= seconds
        self.uses[Use.LOST] += seconds

    def _run(self, generation: Generation, course: _Course | None) -> None:
        if course is None:
            use = Use.UNRECORDED if self.has_steps else Use.RUNNING
            self.uses[use] += generation.halt - _running_from(generation)
            self.step = None
        elif stretch := course.stretch:
            if stretch.first < (_first_step(generation) or 0):
                # It has gone on to another loop, which counts from 0 again.
                self._stretches = []
                stretch.first = 0
            self._stretches.append(stretch)
            self.step = stretch.stop
            self.uses[Use.KEPT] += stretch.seconds
            self.uses[Use.BETWEEN] += course.finished - course.began - stretch.seconds
        else:
            self.step = self.step if self.step is not None else _first_step(generation)
            self.uses[Use.BETWEEN] += course.finished - course.began

    def _end(self, generation: Generation, course: _Course | None) -> None:
        over = self._close_launch(generation, course)
        if generation.outcome != "finished" and (generation.failure or generation.leaves):
            self.interruptions.append(Interruption(generation, None, min(generation.halt, over)))

    def _close_launch(self, generation: Generation, course: _Course | None) -> float:
        """Returns when it was over."""
        finished = course.finished if course else generation.halt
        over = max(generation.over, finished)
        self.uses[Use.ENDING] += over - finished
        return over


def _running_from(generation: Generation) -> float:
    resumed = generation.resume.time if generation.resume else generation.start
    return min(max(resumed, generation.start), generation.halt)


def _first_step(generation: Generation) -> int | None:
    if generation.resume:
        return int(generation.resume["step"])
    return generation.progress[-1]["first_step"] if generation.progress else None


def _next_first_steps(generations: list[Generation]) -> list[int | None]:
    """For each place, the step at which the first generation from there on began, if one did."""
    steps: list[int | None] = [None]
    for generation in reversed(generations):
        own = _first_step(generation)
        steps.append(steps[-1] if own is None else own)
    return steps[::-1]
