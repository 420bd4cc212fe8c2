"""Builds the data that `templates/timeline.js` draws. Times are seconds from the first event."""

from datetime import datetime
from typing import Any

from elastic.formatting import count, listed
from elastic.report.events import Event
from elastic.report.goodput import Interruption, Phase, TimeBreakdown, is_loss
from elastic.report.history import Generation, History, Node, Span

# With more, nodes that were members at the same times and did not fail share a row.
_MOST_SINGLE_ROWS = 40
_MOST_POINTS = 20_000


def local_time(time: float) -> datetime:
    return datetime.fromtimestamp(time).astimezone()


def timeline(history: History, breakdown: TimeBreakdown) -> dict[str, Any]:
    """Returns the chart's data, for JSON. The script reads the inner lists by position."""

    def at(time: float) -> float:
        return round(time - history.first, 3)

    def spans(pairs: list[Span]) -> list[list[float]]:
        return [[at(start), at(end)] for start, end in pairs]

    def row(nodes: list[Node]) -> dict[str, object]:
        first = nodes[0]
        return {
            "name": first.name if len(nodes) == 1 else count(len(nodes), "node"),
            "names": listed([node.name for node in nodes]),
            "present": spans(first.present),
            "member": spans(first.member),
            "marks": [[at(mark.time), _kind_of(mark), mark["reason"]] for mark in first.marks],
        }

    def band(generation: Generation) -> list[object]:
        times = [at(generation.start), at(generation.halt)]
        return [*times, generation.number, generation.size, generation.event["reason"]]

    def pause(interruption: Interruption) -> list[object]:
        end = _end_of(interruption, history)
        index = indices[interruption.generation]
        return [at(interruption.began), at(end), index, _colour_of(interruption)]

    generations = history.generations
    indices = {generation: index for index, generation in enumerate(generations)}
    stride = 1 + sum(len(generation.progress) for generation in generations) // _MOST_POINTS
    utc_offset = local_time(history.first).utcoffset()
    return {
        "origin": history.first + (utc_offset.total_seconds() if utc_offset else 0),
        "length": at(history.last),
        "generations": [band(generation) for generation in generations],
        "pauses": [pause(interruption) for interruption in breakdown.interruptions],
        "steps": [
            [[at(time), step] for time, step in _step_curve(generation, stride)]
            for generation in generations
            if generation.progress
        ],
        "checkpoints": [
            [at(event.time), event["step"], event["path"]]
            for event in history.of_kind("checkpoint")
        ],
        "rows": [row(nodes) for nodes in _group_into_rows(history.nodes())],
    }


def _end_of(interruption: Interruption, history: History) -> float:
    """Returns where the curve of steps goes on."""
    if interruption.successor is None:
        return history.last
    first_step = interruption.phases.get(Phase.FIRST_STEP, 0)
    return interruption.began + (interruption.away or 0) + interruption.seconds - first_step


def _colour_of(interruption: Interruption) -> str:
    if interruption.away is not None:
        return "away"
    return "bad" if interruption.is_failure else "planned"


def _step_curve(generation: Generation, stride: int) -> list[tuple[float, int]]:
    last = generation.progress[-1]
    if last["first_step"] is None or last["first_began"] is None:
        return []
    points = [
        (event["last_finished"], event["step"])
        for event in [*generation.progress[:-1:stride], last]
        if event["last_finished"] is not None and event["step"] is not None
    ]
    return [(last["first_began"], last["first_step"]), *points]


def _kind_of(mark: Event) -> str:
    return "lost" if mark.kind == "leave" and is_loss(mark["reason"]) else mark.kind


def _group_into_rows(nodes: list[Node]) -> list[list[Node]]:
    rows: dict[object, list[Node]] = {}
    for node in nodes:
        kinds = [_kind_of(mark) for mark in node.marks]
        has_own_row = len(nodes) <= _MOST_SINGLE_ROWS or any(kind != "leave" for kind in kinds)
        key = node.name if has_own_row else (*node.member, *kinds)
        rows.setdefault(key, []).append(node)
    # The shared rows first, or they would be lost among the rest.
    return sorted(rows.values(), key=lambda row: len(row) == 1)
