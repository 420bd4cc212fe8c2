"""Words the report of a rank that has hung: where it is, its stacks and its last collectives."""

import re

from elastic.formatting import seconds
from elastic.launcher.health.rank_monitor import RankMonitor
from elastic.launcher.workers.failure import FORK_SERVER_FRAME
from elastic.runtime.monitor import progress_page as layout
from elastic.runtime.monitor.progress_page import WorkerPhase

_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)", re.M)
# A thread whose innermost frame is in one of these is not the script's work.
_IDLE_FRAME = re.compile(r'/(threading|queue|selectors|socket)\.py"|/grpc/|/elastic/')
_MOST_FRAMES = 40
_MOST_OTHER_THREADS = 3
_MOST_FRAMES_OF_OTHERS = 8


def summary(monitor: RankMonitor) -> str:
    """Says how the rank hung, in words that follow its name."""
    where = _location(monitor)
    if monitor.stopped_for:
        return f"hung {where}: stopped by a signal for {seconds(monitor.stopped_for)}"
    text = f"hung {where}: no progress for {seconds(monitor.stalled_for)}"
    if monitor.holds_gil:
        text += ", holding the GIL"
    if monitor.is_waiting:
        text += ", waiting in a collective"
    return text


def activity(monitor: RankMonitor) -> str:
    """Says what the rank is doing, for the report of another that it may be waiting for."""
    where = _location(monitor)
    if not monitor.is_waiting:
        return f"rank {monitor.rank} is {where}"
    in_our_collective = monitor.cells[layout.BLOCKED] or monitor.cells[layout.AWAITED]
    calls = monitor.page.own_calls() if in_our_collective else monitor.page.library_calls()
    text = f"rank {monitor.rank} waits {where}"
    return f"{text}, at {calls[-1]}" if calls else text


def collectives(monitor: RankMonitor) -> list[str]:
    """Lists the rank's last collectives: ours, and its framework's."""
    ours = _section("Its last collectives:", monitor.page.own_calls())
    if monitor.has_answered:
        title = "Its last collectives in its framework:" if ours else "Its last collectives:"
        lines = ours + _section(title, monitor.page.library_calls())
        return lines or ["It has made no collective."]
    if ours and not monitor.cells[layout.LIBRARY_CALLS]:
        return ours
    return [*ours, "It could not list the collectives that its framework made, if any."]


def stacks(dump: str, loop_thread: int) -> list[str]:
    """Lists, from what `faulthandler` wrote, the loop's thread and any other that is not idle."""
    # The frames of each, innermost first.
    threads = {}
    for ident, text in _THREAD.findall(dump):
        frames = FORK_SERVER_FRAME.sub("", text).splitlines()
        threads[int(ident, 16)] = [frame.removeprefix("  ") for frame in frames]
    loop_frames = threads.pop(loop_thread, [])[:_MOST_FRAMES]
    lines = _section("Its stack (most recent call last):", loop_frames[::-1])
    busy = [frames for frames in threads.values() if frames and not _IDLE_FRAME.search(frames[0])]
    for frames in busy[:_MOST_OTHER_THREADS]:
        lines += _section("Another of its threads:", frames[:_MOST_FRAMES_OF_OTHERS][::-1])
    return lines or ["Its stack could not be read."]


def advice(monitor: RankMonitor, *, limit_is_learned: bool) -> list[str]:
    """Says what to change if the rank was only slow."""
    if monitor.stopped_for:
        return []
    if monitor.in_phase:
        return ["If it was only slow, give the phase a longer timeout."]
    change = "set --hang-timeout" if limit_is_learned else "raise --hang-timeout"
    if monitor.stage != WorkerPhase.STEPPING:
        return [f"If it was only slow, {change}."]
    return [f"If it was only slow, put the long work in `with job.phase(name)`, or {change}."]


def _location(monitor: RankMonitor) -> str:
    step = int(monitor.cells[layout.INDEX])
    is_first = monitor.cells[layout.IS_FIRST]
    match monitor.stage:
        case WorkerPhase.OUTSIDE:
            where = "outside the loop"
        case WorkerPhase.BETWEEN_STEPS:
            where = "before its first step" if is_first else f"after step {step}"
        case WorkerPhase.LOADING:
            where = "loading its first data" if is_first else f"loading data after step {step}"
        case WorkerPhase.STEPPING:
            where = f"of step {step}" if monitor.in_phase else f"in step {step}"
        case WorkerPhase.EVALUATING:
            where = "in job.evaluate"
        case _:
            where = ""
    if monitor.in_phase:
        return f"in phase {monitor.page.line(layout.PHASE_NAME)!r} {where}"
    return where


def _section(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []
