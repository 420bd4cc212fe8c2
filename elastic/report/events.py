"""Reads files of `--events`: each event once, on one clock, and with fields that are safe to use.

Types and ranges are checked here, and text is made printable, so that nothing later has to.
"""

import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic import tracebacks
from elastic.formatting import count, listed, printable, printable_lines

_VERSION = 1
_ADVICE = "Name a file that elastic-run --events wrote"
# Beyond any time, step or count, and within what `datetime` can show.
_LARGEST = 1e11
# Under Slurm each requeue has a name of its own, and is the same job.
_REQUEUED = re.compile(r"(slurm-\d+\.\d+)-\d+")

# The types that each field may have. One that may be null may be absent.
_Schema = dict[str, tuple[type, ...]]
_TEXT = (str,)
_WHOLE = (int,)
_REAL = (int, float)
_NULL = (type(None),)
_COMMON: _Schema = {"event": _TEXT, "job": _TEXT, "id": _TEXT, "time": _REAL, "skew": _REAL + _NULL}
_OF_A_NODE: _Schema = {"node": _TEXT, "reason": _TEXT}
# The fields of a `progress` event that are Unix times.
_MOMENTS = ("entered", "first_began", "first_finished", "last_finished")
# What the report reads of each kind of event.
_SCHEMAS: dict[str, _Schema] = {
    "join": _OF_A_NODE,
    "leave": _OF_A_NODE,
    "set_aside": _OF_A_NODE,
    "straggler": _OF_A_NODE,
    "failure": {
        **_OF_A_NODE,
        "generation": _WHOLE,
        "hung": (bool, *_NULL),
        "error": _TEXT + _NULL,
        "traceback": _TEXT + _NULL,
    },
    "generation": {
        "generation": _WHOLE,
        "restart_count": _WHOLE,
        "world_size": _WHOLE,
        "stopping": _REAL + _NULL,
        "forming": _REAL + _NULL,
        "reason": _TEXT,
        "mesh": _TEXT,
        "nodes": (list,),
    },
    "resume": {"generation": _WHOLE, "step": _WHOLE, "source": _TEXT},
    "progress": {
        "generation": _WHOLE,
        "first_step": _WHOLE + _NULL,
        "step": _WHOLE + _NULL,
        "steps": _WHOLE,
        "step_seconds": _REAL,
        "final": (bool,),
        **dict.fromkeys(_MOMENTS, _REAL + _NULL),
    },
    "checkpoint": {"step": _WHOLE, "path": _TEXT},
    "end": {"outcome": _TEXT},
}


class ReportError(Exception):
    """Its message is all that the user needs to see."""


@dataclass(eq=False, slots=True)
class Event:
    """One line of a file. `event[name]` is a field of its kind's schema."""

    kind: str
    job: str
    id: str
    # On the coordinator's clock, if the writer knew how its own differed.
    time: float
    # How far the writer's clock was ahead of the coordinator's.
    skew: float | None
    # By a version that wrote no `progress`.
    is_old_format: bool
    fields: dict[str, Any]
    # The id of the generation that it names, if that came before it in its file.
    generation_id: str = ""

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def turn_back(self, seconds: float) -> None:
        """Makes all its times earlier."""
        self.time -= seconds
        for name in _MOMENTS:
            if self.fields.get(name) is not None:
                self.fields[name] -= seconds


@dataclass
class Events:
    """The events of all files."""

    # By job and id, in the order in which they were first read.
    by_job: dict[str, dict[str, Event]] = field(default_factory=dict)
    # What the reader should know of the files.
    notes: list[str] = field(default_factory=list)


def read_events(paths: Sequence[str]) -> Events:
    """Reads and merges the files. Raises `ReportError` unless they hold an event."""
    found = Events()
    for path in paths:
        try:
            events, damaged = _read_file(path)
        except OSError as error:
            raise ReportError(f"cannot read {path}: {error.strerror}. {_ADVICE}.") from None
        if damaged and not events:
            raise ReportError(
                f"{path} holds no events: line {damaged[0]} is not one. {_ADVICE}, "
                "which has one JSON object on each line."
            )
        if damaged:
            noun = "lines" if len(damaged) > 1 else "line"
            found.notes.append(
                f"Left out of {printable(path)}, as cut short or damaged: {noun} {listed(damaged)}."
            )
        _align_clocks(found, events)
        _merge(found, events)
    if not found.by_job:
        which = paths[0] if len(paths) == 1 else f"each of the {count(len(paths), 'file')}"
        raise ReportError(f"{which} has no event yet. Try again once a node has joined the job.")
    return found


def _read_file(path: str) -> tuple[list[Event], list[int]]:
    """Returns the events, and the numbers of the lines that are none."""
    events = []
    damaged = []
    # By job and number. A job that is launched anew may use a number again.
    generation_ids: dict[tuple[str, int], str] = {}
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                event = _parse(line, f"line {number} of {path}")
            except (ValueError, LookupError, TypeError, RecursionError):
                damaged.append(number)
                continue
            if event is None:
                continue
            if "generation" in event.fields:
                key = (event.job, event["generation"])
                if event.kind == "generation":
                    generation_ids[key] = event.id
                event.generation_id = generation_ids.get(key, "")
            events.append(event)
    return events, damaged


def _parse(line: bytes, where: str) -> Event | None:
    """Parses one line. Returns None for a kind of event that a later version has added."""
    given = json.loads(line)
    version = given["version"]
    if type(version) is int and version > _VERSION:
        raise ReportError(
            f"{where} has format {version}, and this version reads {_VERSION}. Upgrade elastic-run."
        )
    head = _read_fields(given, _COMMON)
    kind = head["event"]
    if kind not in _SCHEMAS:
        return None
    fields = _read_fields(given, _SCHEMAS[kind])
    if kind == "generation":
        # Interned, since thousands of generations name the same thousand nodes.
        fields["nodes"] = tuple([printable(sys.intern(node["name"])) for node in fields["nodes"]])
    if kind == "failure" and fields["error"] is None:
        fields["error"] = _error_of(fields)
    requeued = _REQUEUED.fullmatch(head["job"])
    event = Event(
        kind=kind,
        job=requeued[1] if requeued else head["job"],
        id=head["id"],
        time=head["time"],
        skew=head["skew"],
        is_old_format="skew" not in given,
        fields=fields,
    )
    event.turn_back(event.skew or 0)
    if not 0 < event.time < _LARGEST:
        raise ValueError("time")
    return event


def _error_of(failure: dict[str, Any]) -> str:
    """Works out a failure's `error`, which an earlier version did not write."""
    report = failure["traceback"] or ""
    if not failure["hung"]:
        return tracebacks.error_headline(report)
    summary = failure["reason"].partition(f" on {failure['node']} ")[2]
    return tracebacks.hang_headline(summary, report)


def _read_fields(given: dict[str, Any], schema: _Schema) -> dict[str, Any]:
    """Picks the schema's fields. Raises `ValueError` for one of the wrong type or size."""
    fields = {}
    for name, types in schema.items():
        value: Any = given.get(name)
        if type(value) not in types:
            raise ValueError(name)
        # Written so that NaN fails too.
        if type(value) in _REAL and not abs(value) < _LARGEST:
            raise ValueError(name)
        if name == "traceback" and value:
            value = printable_lines(value)
        elif isinstance(value, str):
            value = printable(value)
        fields[name] = value
    return fields


def _align_clocks(found: Events, events: list[Event]) -> None:
    """Moves a file's events that have no `skew` onto the clock of the files before it.

    Nodes hear an event at the same moment, so one that two files have relates their clocks.
    """
    unaligned = [event for event in events if event.skew is None]
    leads: dict[str, list[float]] = defaultdict(list)
    for event in unaligned:
        earlier = found.by_job.get(event.job, {}).get(event.id)
        # A newcomer hears of earlier joins late.
        if earlier is not None and event.kind != "join":
            leads[event.job].append(event.time - earlier.time)
    offsets = {job: statistics.median(of_job) for job, of_job in leads.items()}
    for event in unaligned:
        event.turn_back(offsets.get(event.job, 0.0))


def _merge(found: Events, events: list[Event]) -> None:
    """Adds a file's events. Of one that several have, it keeps the earliest time and most steps."""
    for event in events:
        by_id = found.by_job.setdefault(event.job, {})
        kept = by_id.setdefault(event.id, event)
        kept.time = min(kept.time, event.time)
        if kept.kind == event.kind == "progress" and event["steps"] > kept["steps"]:
            kept.fields = event.fields
