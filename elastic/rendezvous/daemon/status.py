"""An overview as `status` prints it: a table for people, or JSON for programs."""

import json
import time
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from elastic.formatting import brief_seconds, count, listed, printable
from elastic.rendezvous.protocol.admin import JobView, NodeView, Overview, TrainingView
from elastic.rendezvous.protocol.messages import Size

LIVE_STATES = ("waiting", "running", "restarting")
_LONGEST_RUN = 4
# A longer cell pushes its own row out of line, and not every other row off the screen.
_WIDEST_COLUMN = 48

_TRAINING_HEADER = ("STEP", "STEP TIME", "SNAPSHOT", "GOODPUT")

_Row = Sequence[object]


def as_json(overview: Overview) -> str:
    # `vars` gives what `dataclasses.asdict` does, without a deep copy of thousands of nodes.
    document = {"version": 1, "standby": overview.standby, "jobs": overview.jobs}
    return json.dumps(document, default=vars)


def as_table(overview: Overview, job: str | None = None) -> str:
    """Every job and the nodes of the live ones, or else all that is known of `job`."""
    if overview.standby:
        return f"This replica is a standby, and has no jobs: {printable(overview.standby)}"
    if not overview.jobs:
        return "There are no jobs. One appears when its first launcher joins."
    jobs = [view for view in overview.jobs if job in (None, view.name)]
    if not jobs:
        names = listed([view.name for view in overview.jobs])
        return printable(f"There is no job {job!r}, only {names}.")

    header = ("JOB", "STATE", "GENERATION", "NODES", "SPARES", "MESH", "RESTARTS")
    rows: list[_Row] = [[*header, "REASON"], *([*_job_row(view), view.reason] for view in jobs)]
    if any(view.training for view in jobs):
        added = [_TRAINING_HEADER, *(_training_cells(view.training) for view in jobs)]
        rows = [[*row[:-1], *cells, row[-1]] for row, cells in zip(rows, added, strict=True)]
    sections = [_aligned(rows)]
    for view in jobs:
        in_full = job is not None
        if view.nodes and (in_full or view.state in LIVE_STATES):
            sections.append(_section(f"Nodes of {view.name}", _node_rows(view.nodes, in_full)))
        if view.generations and in_full:
            sections.append(_section(f"Generations of {view.name}", _generation_rows(view)))
    return "\n\n".join(sections)


def _job_row(job: JobView) -> _Row:
    current = job.generations[-1] if job.generations else None
    seated = sum(node.first_rank is not None for node in job.nodes)
    return (
        job.name,
        job.state,
        current.number if current else "-",
        f"{seated}/{Size(job.min_nodes, job.max_nodes, job.node_counts)}",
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
    for plain, group in groupby(nodes, lambda node: node.state == "member" and not node.reason):
        run = list(group)
        if in_full or not plain or len(run) <= _LONGEST_RUN:
            yield from map(_node_row, run)
        else:
            yield _node_row(run[0])
            yield (f"... {count(len(run) - 2, 'more node')}", "member", _ranks(run[1], run[-2]))
            yield _node_row(run[-1])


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
    for each in job.generations:
        started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(each.started))
        mesh = _short_mesh(each.mesh)
        yield (each.number, started, each.nodes, each.world_size, mesh, each.reason)


def _short_mesh(mesh: str) -> str:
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
    padded = (
        (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=False))
        for row in cells
    )
    return "\n".join(indent + "  ".join(row).rstrip() for row in padded)


def _width(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in spacing)
