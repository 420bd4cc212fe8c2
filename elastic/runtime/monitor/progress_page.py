"""A page of memory in which a worker keeps its progress, and which its agent owns.

The agent reads it without the worker's help, so it serves when that holds the GIL or is stopped.
Every number is an aligned double with one writing thread, and so needs no lock.
"""

import enum
import mmap
import signal

# Two paths: of the page, and of the file for the worker's stacks.
VARIABLE = "ELASTIC_PROGRESS"
# The worker's handler writes its stacks, and then lets the signal kill it.
STACK_SIGNAL = signal.SIGRTMIN + 9
SIZE = mmap.PAGESIZE
REMEMBERED_CALLS = 6

# The indices of `ProgressPage.cells`. These are written by the loop's thread.
PID = 0
# That thread as Python numbers it, and as the kernel does.
THREAD = 1
TASK = 2
# Rises with each change of stage or phase.
MOVES = 3
# A `WorkerPhase`.
STAGE = 4
# Of the step that is under way, and whether that has a first step's longer limit.
INDEX = 5
IS_FIRST = 6
# Rises on entering a loop, and with each step, so it orders the ranks of a job.
PLACE = 7
# Of this process's first step.
FIRST_INDEX = 8
# Of the steps that have finished: the index after the last, their number, their seconds, and the
# seconds of those that went on waiting for other ranks.
NEXT_INDEX = 9
FINISHED = 10
SECONDS = 11
WAITED = 12
# 0 outside a phase.
PHASE_TIMEOUT = 13
# 1 while it waits in a collective of ours.
BLOCKED = 14
HAS_STEPPED = 15
# Written by whichever thread makes a call, or sees one end: how many collectives of ours have been
# made, and how many of them DDP is waiting for.
CALLS = 16
AWAITED = 17
# The agent raises the first, and a thread of the worker copies it, if it can get the GIL.
ASKED = 18
ANSWERED = 19
# That thread's findings on the framework's own collectives.
LIBRARY_CALLS = 20
LIBRARY_WAITS = 21
# The furthest that the job is known to have got: its loop times `STEPS_IN_A_LOOP`, and its steps.
REACHED = 22
STEPS_IN_A_LOOP = 1 << 40
# Monotonic times, from the loop's thread: of entering the first loop, of the first step's start and
# end, and of the latest step's end.
ENTERED_AT = 28
FIRST_BEGAN_AT = 29
FIRST_FINISHED_AT = 30
FINISHED_AT = 31
_CELLS_BYTES = 32 * 8

# Lines of text.
PHASE_NAME = 0
OWN_LINES = range(1, 1 + REMEMBERED_CALLS)
LIBRARY_LINES = range(OWN_LINES.stop, OWN_LINES.stop + REMEMBERED_CALLS)
_LINE_BYTES = 256


class WorkerPhase(enum.IntEnum):
    """What a worker is doing, which decides its time limit."""

    OUTSIDE = 0
    # In the loop and in no step: the runtime restores, snapshots or hands over state.
    BETWEEN_STEPS = 1
    LOADING = 2
    STEPPING = 3
    # In `job.evaluate`, inside the loop or not. Each micro-batch is a move.
    EVALUATING = 4


class ProgressPage:
    """Numbers in `cells`, followed by lines of text."""

    def __init__(self, fd: int = -1) -> None:
        """Maps that file, or with none makes a page that nobody else sees."""
        self._memory = mmap.mmap(fd, SIZE)
        self.cells = memoryview(self._memory)[:_CELLS_BYTES].cast("d")

    def read(self) -> list[float]:
        """Returns a copy of the cells."""
        return list(self.cells)

    def write_line(self, line: int, text: bytes) -> None:
        start = _CELLS_BYTES + line * _LINE_BYTES
        text = text[: _LINE_BYTES - 1] + b"\0"
        self._memory[start : start + len(text)] = text

    def line(self, line: int) -> str:
        start = _CELLS_BYTES + line * _LINE_BYTES
        text = self._memory[start : start + _LINE_BYTES].partition(b"\0")[0]
        return text.decode(errors="replace")

    def own_calls(self) -> list[str]:
        """Returns the last collectives of ours, oldest first."""
        calls = int(self.cells[CALLS])
        numbers = range(max(calls - REMEMBERED_CALLS, 0), calls)
        return [self.line(OWN_LINES[number % REMEMBERED_CALLS]) for number in numbers]

    def library_calls(self) -> list[str]:
        """Returns the last collectives that the framework has made without us."""
        return list(filter(None, map(self.line, LIBRARY_LINES)))

    def close(self) -> None:
        self.cells.release()
        self._memory.close()
