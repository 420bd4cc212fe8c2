"""What is said of a rank that has hung."""

import re

from elastic.formatting import seconds
from elastic.launcher.health.rank_monitor import RankMonitor
from elastic.runtime.monitor import progress_page as at
from elastic.runtime.monitor.progress_page import WorkerPhase

_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)", re.M)
_BELOW_THE_SCRIPT = re.compile(r'/elastic/launcher/forkserver/(entry|server)\.py"')
_IDLE = re.compile(r'/(threading|queue|selectors|socket)\.py"|/grpc/|/elastic/')
_MOST_FRAMES = 40
_OTHER_THREADS = 3
_FRAMES_OF_OTHERS = 8


def how_it_hung(watch: RankMonitor) -> str:
    """To follow the rank's name."""
    if watch.stopped_for:
        return f"hung {_place(watch)}: stopped by a signal for {seconds(watch.stopped_for)}"
    why = ", holding the GIL" * watch.holds_gil + ", waiting in a collective" * watch.is_waiting
    return f"hung {_place(watch)}: no progress for {seconds(watch.still_for)}{why}"


def what_it_does(watch: RankMonitor) -> str:
    if not watch.is_waiting:
        return f"rank {watch.rank} is {_place(watch)}"
    is_ours = watch.cells[at.BLOCKED] or watch.cells[at.AWAITED]
    calls = watch.page.own_calls() if is_ours else watch.page.library_calls()
    return f"rank {watch.rank} waits {_place(watch)}" + "".join(f", at {c}" for c in calls[-1:])


def collectives(watch: RankMonitor) -> list[str]:
    own = _section("Its last collectives:", watch.page.own_calls())
    if watch.has_answered:
        title = f"Its last collectives{' in its framework' * bool(own)}:"
        return own + _section(title, watch.page.library_calls()) or ["It has made no collective."]
    if own and not watch.cells[at.LIBRARY_CALLS]:
        return own
    return [*own, "It could not list the collectives that its framework made, if any."]


def stacks(dump: str, loop_thread: int) -> list[str]:
    """From what `faulthandler` wrote: the loop's thread, and any other that is not idle."""
    threads = {
        int(ident, 16): [
            line[2:] for line in text.splitlines() if not _BELOW_THE_SCRIPT.search(line)
        ]
        for ident, text in _THREAD.findall(dump)
    }
    own = threads.pop(loop_thread, [])[:_MOST_FRAMES]
    lines = _section("Its stack (most recent call last):", own[::-1])
    busy = [frames for frames in threads.values() if frames and not _IDLE.search(frames[0])]
    for frames in busy[:_OTHER_THREADS]:
        lines += _section("Another of its threads:", frames[:_FRAMES_OF_OTHERS][::-1])
    return lines or ["Its stack could not be read."]


def advice(watch: RankMonitor, is_learned: bool) -> list[str]:
    if watch.stopped_for:
        return []
    if watch.cells[at.PHASE_TIMEOUT]:
        return ["If it was only slow, give the phase a longer timeout."]
    flag = "set --hang-timeout" if is_learned else "raise --hang-timeout"
    if watch.cells[at.STAGE] != WorkerPhase.STEPPING:
        return [f"If it was only slow, {flag}."]
    return [f"If it was only slow, put the long work in `with job.phase(name)`, or {flag}."]


def _place(watch: RankMonitor) -> str:
    cells = watch.cells
    done = f"after step {int(cells[at.INDEX])}"
    place = {
        WorkerPhase.OUTSIDE: "outside the loop",
        WorkerPhase.BETWEEN_STEPS: "before its first step" if cells[at.IS_FIRST] else done,
        WorkerPhase.LOADING: "loading its first data"
        if cells[at.IS_FIRST]
        else f"loading data {done}",
        WorkerPhase.STEPPING: f"in step {int(cells[at.INDEX])}",
        WorkerPhase.EVALUATING: "in job.evaluate",
    }.get(cells[at.STAGE], "")  # type: ignore[call-overload]
    if cells[at.PHASE_TIMEOUT]:
        return f"in phase {watch.page.line(at.PHASE_NAME)!r} {place.replace('in step', 'of step')}"
    return str(place)


def _section(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []
