"""Formats an overview as `status` prints it: a table for people, or JSON for programs."""

import json
import textwrap
import time
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest

from elastic import tracebacks
from elastic.formatting import (
    any_duration,
    brief_seconds,
    count,
    listed,
    printable,
    printable_lines,
)
from elastic.rendezvous.protocol.admin import (
    Departure,
    GenerationView,
    JobView,
    NodeView,
    Overview,
    TrainingView,
)
from elastic.rendezvous.protocol.messages import Size

LIVE_STATES = ("waiting", "running", "restarting")
_OUTCOMES = ("finished", "failed", "stopped")
# More members than this in a row, with nothing to say of them, are folded into one line.
_LONGEST_RUN = 4
# A longer cell pushes its own row out of line, and not every other row off the screen.
_WIDEST_COLUMN = 72
# Of a job that is not shown in full.
_LATEST_DEPARTURES = 8
# A shorter pause between two generations has no row of its own. The page has the same.
_SHORTEST_OUTAGE = 1.0

_JOB_HEADER = ("JOB", "STATE", "GENERATION", "NODES", "SPARES", "MESH", "RESTARTS")
_TRAINING_HEADER = ("STEP", "STEP TIME", "SNAPSHOT", "GOODPUT")

_Row = Sequence[object]


def as_json(overview: Overview) -> str:
    # `vars` gives what `dataclasses.asdict` does, without a deep copy of thousands of nodes.
    document = {"version": 1, "standby": overview.standby, "jobs": overview.jobs}
    return json.dumps(document, default=vars)


def as_table(overview: Overview, job: str | None = None) -> str:
    """Tabulates every job and the nodes of the live ones, or else all that is known of `job`."""
    if overview.standby:
        return f"This replica is a standby, and has no jobs: {printable(overview.standby)}"
    if not overview.jobs:
        return "There are no jobs. One appears when its first launcher joins."
    jobs = [view for view in overview.jobs if job in (None, view.name)]
    if not jobs:
        names = listed([view.name for view in overview.jobs])
        return printable(f"There is no job {job!r}, only {names}.")

    in_full = job is not None
    sections = [_aligned(list(_job_rows(jobs)))]
    for view in jobs:
        if view.nodes and (in_full or view.state in LIVE_STATES):
            sections.append(_section(f"Nodes of {view.name}", _node_rows(view.nodes, in_full)))
        if view.departures and (in_full or view.state in LIVE_STATES):
            rows = _departure_rows(view.departures, in_full)
            sections.append(_section(f"Nodes gone from {view.name}", rows))
        if view.generations and in_full:
            sections.append(_section(f"Generations of {view.name}", _generation_rows(view)))
            sections += [_traceback(each) for each in view.generations if each.traceback]
    return "\n\n".join(sections)


def _job_rows(jobs: Sequence[JobView]) -> Iterator[_Row]:
    shows_training = any(job.training for job in jobs)
    training_header = _TRAINING_HEADER if shows_training else ()
    yield (*_JOB_HEADER, *training_header, "REASON")
    for job in jobs:
        training_cells = _training_cells(job.training) if shows_training else ()
        yield (*_job_cells(job), *training_cells, _with_error(job.reason, job.error))


def _with_error(reason: str, error: str) -> str:
    # A hang's reason says as much as its error.
    if not error or error.startswith(f"{tracebacks.HANG} "):
        return reason
    return f"{reason} ({error})"


def _job_cells(job: JobView) -> _Row:
    current = job.generations[-1] if job.generations else None
    members = sum(node.first_rank is not None for node in job.nodes)
    return (
        job.name,
        job.state,
        current.number if current else "-",
        f"{members}/{Size(job.min_nodes, job.max_nodes, job.node_counts)}",
        sum(node.state == "spare" for node in job.nodes),
        _short_mesh(current.mesh) if current else job.mesh_spec,
        f"{job.restart_count} ({job.restarts_spent}/{job.max_restarts} spent)",
    )


def _training_cells(training: TrainingView | None) -> _Row:
    if training is None:
        return ("-",) * len(_TRAINING_HEADER)
    age = training.snapshot_age
    return (
        training.step,
        brief_seconds(training.step_time) if training.step_time else "-",
        "-" if age is None else f"{age:.0f} s ago",
        f"{training.goodput:.1%}",
    )


def _node_rows(nodes: Sequence[NodeView], in_full: bool) -> Iterator[_Row]:
    yield ("NODE", "STATE", "RANKS", "ADDRESS", "REASON")
    for is_plain, group in groupby(nodes, _is_plain_member):
        run = list(group)
        if in_full or not is_plain or len(run) <= _LONGEST_RUN:
            yield from map(_node_row, run)
        else:
            yield _node_row(run[0])
            yield (f"... {count(len(run) - 2, 'more node')}", "member", _ranks(run[1], run[-2]))
            yield _node_row(run[-1])


def _is_plain_member(node: NodeView) -> bool:
    return node.state == "member" and not node.reason


def _node_row(node: NodeView) -> _Row:
    return (node.name, node.state, _ranks(node, node), node.address, node.reason)


def _ranks(first: NodeView, last: NodeView) -> str:
    if first.first_rank is None or last.first_rank is None:
        return "-"
    low = first.first_rank
    high = last.first_rank + last.workers - 1
    return f"{low}-{high}" if high > low else str(low)


def _departure_rows(departures: Sequence[Departure], in_full: bool) -> Iterator[_Row]:
    yield ("NODE", "STATE", "TIME", "REASON")
    shown = departures if in_full else departures[-_LATEST_DEPARTURES:]
    if len(shown) < len(departures):
        yield (f"... {count(len(departures) - len(shown), 'earlier node')}",)
    for departure in shown:
        yield (departure.node, departure.state, _moment(departure.time), departure.reason)


def _generation_rows(job: JobView) -> Iterator[_Row]:
    yield ("GENERATION", "STARTED", "LASTED", "NODES", "WORKERS", "MESH", "CAUSE")
    error = ""
    for generation, successor in zip_longest(job.generations, job.generations[1:]):
        ended = generation.ended
        lasted = "-" if ended is None else any_duration(ended - generation.started)
        yield (
            generation.number,
            _moment(generation.started),
            lasted,
            generation.nodes,
            generation.world_size,
            _short_mesh(generation.mesh),
            _with_error(generation.reason, error),
        )
        error = generation.error
        if outage := _outage_row(job, generation, successor):
            yield outage
            error = ""


def _outage_row(
    job: JobView, generation: GenerationView, successor: GenerationView | None
) -> _Row | None:
    """Describes the time after a generation, unless its successor's row says enough."""
    if generation.ended is None:
        return None
    label = "outage"
    lasted = "-"
    if successor:
        pause = successor.started - generation.ended
        if pause < _SHORTEST_OUTAGE and successor.reason == generation.end_reason:
            return None
        lasted = any_duration(pause)
    elif job.state in _OUTCOMES:
        label = job.state
    cause = _with_error(generation.end_reason, generation.error)
    return (label, _moment(generation.ended), lasted, "-", "-", "-", cause)


def _traceback(generation: GenerationView) -> str:
    text = textwrap.indent(printable_lines(generation.traceback), "  ")
    return f"Error in generation {generation.number}:\n{text}"


def _moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time))


def _short_mesh(mesh: str) -> str:
    """Leaves out the axes of size 1, other than `dp`."""
    axes = mesh.replace(",", " ").split()
    return ",".join(axis for axis in axes if axis == "dp=1" or not axis.endswith("=1"))


def _section(title: str, rows: Iterator[_Row]) -> str:
    return f"{printable(title)}:\n{_aligned(list(rows), indent='  ')}"


def _aligned(rows: Sequence[_Row], indent: str = "") -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [0] * len(cells[0])
    for row in cells:
        for column, width in enumerate(map(_width, row)):
            if width <= _WIDEST_COLUMN:
                widths[column] = max(widths[column], width)
    lines = []
    for row in cells:
        padded = [cell + " " * (widths[column] - _width(cell)) for column, cell in enumerate(row)]
        lines.append(indent + "  ".join(padded).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    """Measures text in a terminal's columns."""
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in spacing)
