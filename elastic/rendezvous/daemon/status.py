"""Formats an overview as `status` prints it: a table for people, or JSON for programs."""

import json
import time
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from elastic.formatting import brief_seconds, count, listed, printable
from elastic.rendezvous.protocol.admin import JobView, NodeView, Overview, TrainingView
from elastic.rendezvous.protocol.messages import Size

LIVE_STATES = ("waiting", "running", "restarting")
# More members than this in a row, with nothing to say of them, are folded into one line.
_LONGEST_RUN = 4
# A longer cell pushes its own row out of line, and not every other row off the screen.
_WIDEST_COLUMN = 48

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
        if view.generations and in_full:
            sections.append(_section(f"Generations of {view.name}", _generation_rows(view)))
    return "\n\n".join(sections)


def _job_rows(jobs: Sequence[JobView]) -> Iterator[_Row]:
    shows_training = any(job.training for job in jobs)
    training_header = _TRAINING_HEADER if shows_training else ()
    yield (*_JOB_HEADER, *training_header, "REASON")
    for job in jobs:
        training_cells = _training_cells(job.training) if shows_training else ()
        yield (*_job_cells(job), *training_cells, job.reason)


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


def _generation_rows(job: JobView) -> Iterator[_Row]:
    yield ("GENERATION", "STARTED", "NODES", "WORKERS", "MESH", "CAUSE")
    for generation in job.generations:
        started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(generation.started))
        mesh = _short_mesh(generation.mesh)
        yield (
            generation.number,
            started,
            generation.nodes,
            generation.world_size,
            mesh,
            generation.reason,
        )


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
