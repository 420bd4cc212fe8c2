"""What `timeline.js` draws, as plain data. Times are seconds from the job's first event."""

from typing import Any

from elastic.formatting import count, listed, printable
from elastic.report.events import Event, Generation, History, Node
from elastic.report.goodput import Accounts, Interruption, Phase, is_loss
from elastic.report.wording import local, size_of

# With more, nodes that had the same seats and no trouble share a row.
_MOST_SINGLE_ROWS = 40
_MOST_POINTS = 20_000


def timeline(history: History, accounts: Accounts) -> dict[str, Any]:
    def at(time: float) -> float:
        return round(time - history.first, 3)

    def spans(pairs: list[tuple[float, float]]) -> list[list[float]]:
        return [[at(start), at(end)] for start, end in pairs]

    places = {generation: place for place, generation in enumerate(history.generations)}
    stride = 1 + sum(len(it.progress) for it in history.generations) // _MOST_POINTS
    offset = local(history.first).utcoffset()
    return {
        "origin": history.first + (offset.total_seconds() if offset else 0),
        "length": at(history.last),
        "generations": [
            [at(it.start), at(it.halt), it.number, printable(size_of(it)), _cause(it)]
            for it in history.generations
        ],
        "pauses": [
            [at(it.began), at(_end_of(it, history)), places[it.generation], _colour_of(it)]
            for it in accounts.interruptions
        ],
        "steps": [
            [[at(time), step] for time, step in _curve(generation, stride)]
            for generation in history.generations
            if generation.progress
        ],
        "checkpoints": [
            [at(it.time), it["step"], printable(it["path"])] for it in history.of_kind("checkpoint")
        ],
        "rows": [
            {
                "name": printable(group[0].name) if len(group) == 1 else count(len(group), "node"),
                "names": printable(listed([node.name for node in group])),
                "present": spans(group[0].present),
                "seated": spans(group[0].seated),
                "marks": [
                    [at(it.time), _kind_of(it), printable(it["reason"])] for it in group[0].marks
                ],
            }
            for group in _rows(history.nodes())
        ],
    }


def _end_of(it: Interruption, history: History) -> float:
    """Where the curve of steps goes on."""
    if it.successor is None:
        return history.last
    return it.began + (it.away or 0) + it.seconds - it.phases.get(Phase.FIRST_STEP, 0)


def _colour_of(it: Interruption) -> str:
    return "away" if it.away is not None else "bad" if it.is_failure else "planned"


def _cause(generation: Generation) -> str:
    return printable(generation.event["reason"])


def _curve(generation: Generation, stride: int) -> list[tuple[float, int]]:
    last = generation.progress[-1]
    if last["first_step"] is None or last["first_began"] is None:
        return []
    points = [
        (it["last_finished"], it["step"])
        for it in [*generation.progress[:-1:stride], last]
        if it["last_finished"] is not None and it["step"] is not None
    ]
    return [(last["first_began"], last["first_step"]), *points]


def _kind_of(mark: Event) -> str:
    return "lost" if mark.kind == "leave" and is_loss(mark["reason"]) else mark.kind


def _rows(nodes: list[Node]) -> list[list[Node]]:
    groups: dict[object, list[Node]] = {}
    for node in nodes:
        kinds = [_kind_of(mark) for mark in node.marks]
        is_single = len(nodes) <= _MOST_SINGLE_ROWS or any(kind != "leave" for kind in kinds)
        groups.setdefault(node.name if is_single else (*node.seated, *kinds), []).append(node)
    # The crowds first, or they would be lost among the rest.
    return sorted(groups.values(), key=lambda group: len(group) == 1)
