"""Reading files of `--events`: each event once, on one clock, and with fields of the right type."""

import bisect
import contextlib
import itertools
import json
import math
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic.formatting import count, listed

_VERSION = 1
_ADVICE = "Name a file that elastic-run --events wrote"
# Beyond any time, step or count, and within what `datetime` can show.
_LARGEST = 1e11
# Under Slurm each requeue has a name of its own, as `slurm_step` gives it, and is the same job.
_REQUEUED = re.compile(r"(slurm-\d+\.\d+)-\d+")
_TEXT = (str,)
_WHOLE = (int,)
_REAL = (int, float)
_NULL = (type(None),)
_COMMON = {"event": _TEXT, "job": _TEXT, "id": _TEXT, "time": _REAL, "skew": _REAL + _NULL}
_OF_A_NODE: dict[str, tuple[type, ...]] = {"node": _TEXT, "reason": _TEXT}
_MOMENTS = ("entered", "first_began", "first_finished", "last_finished")
# What the report reads of each kind. A field that may be null may be absent.
_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "join": _OF_A_NODE,
    "leave": _OF_A_NODE,
    "set_aside": _OF_A_NODE,
    "straggler": _OF_A_NODE,
    "failure": _OF_A_NODE | {"generation": _WHOLE, "traceback": _TEXT + _NULL},
    "generation": {
        **dict.fromkeys(("generation", "restart_count", "world_size"), _WHOLE),
        **dict.fromkeys(("stopping", "forming"), _REAL + _NULL),
        "reason": _TEXT,
        "mesh": _TEXT,
        "nodes": (list,),
    },
    "resume": {"generation": _WHOLE, "step": _WHOLE, "source": _TEXT},
    "progress": {
        **dict.fromkeys(("first_step", "step"), _WHOLE + _NULL),
        **dict.fromkeys(_MOMENTS, _REAL + _NULL),
        **dict.fromkeys(("generation", "steps"), _WHOLE),
        "step_seconds": _REAL,
        "final": (bool,),
    },
    "checkpoint": {"step": _WHOLE, "path": _TEXT},
    "end": {"outcome": _TEXT},
}


class ReportError(Exception):
    """Its message is all that the user needs to see."""


@dataclass(eq=False, slots=True)
class Event:
    kind: str
    job: str
    id: str
    # On the coordinator's clock, if the writer knew how its own differed.
    time: float
    skew: float | None
    # By a version that wrote no `progress`.
    is_early: bool
    fields: dict[str, Any]
    # The id of the generation that it names, if that came before it in its file.
    belongs_to: str = ""

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def turn_back(self, seconds: float) -> None:
        self.time -= seconds
        for name in _MOMENTS:
            if self.fields.get(name) is not None:
                self.fields[name] -= seconds


@dataclass
class Events:
    # In the order in which they were first read.
    by_job: dict[str, dict[str, Event]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_events(paths: Sequence[str]) -> Events:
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
            lines = f"line{'s' * (len(damaged) > 1)} {listed(damaged)}"
            found.notes.append(f"Left out of {path}, as cut short or damaged: {lines}.")
        _merge(found, events)
    if not found.by_job:
        which = paths[0] if len(paths) == 1 else f"each of the {count(len(paths), 'file')}"
        raise ReportError(f"{which} has no event yet. Try again once a node has joined the job.")
    return found


def _read_file(path: str) -> tuple[list[Event], list[int]]:
    events = []
    damaged = []
    latest: dict[tuple[str, int], str] = {}
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                event = _parse(line, f"line {number} of {path}") if line.strip() else None
            except (ValueError, LookupError, TypeError, RecursionError):
                damaged.append(number)
                continue
            if event is None:
                continue
            if "generation" in event.fields:
                key = event.job, event["generation"]
                if event.kind == "generation":
                    latest[key] = event.id
                event.belongs_to = latest.get(key, "")
            events.append(event)
    return events, damaged


def _parse(line: bytes, where: str) -> Event | None:
    """None for a kind that a later version has added."""
    given = json.loads(line)
    if type(version := given["version"]) is int and version > _VERSION:
        raise ReportError(
            f"{where} has format {version}, and this version reads {_VERSION}. Upgrade elastic-run."
        )
    head = _checked(given, _COMMON)
    if (kind := head["event"]) not in _FIELDS:
        return None
    fields = _checked(given, _FIELDS[kind])
    if kind == "generation":
        # Thousands of generations name the same thousand nodes.
        fields["nodes"] = tuple([sys.intern(node["name"]) for node in fields["nodes"]])
    skew = head["skew"]
    requeued = _REQUEUED.fullmatch(head["job"])
    job = requeued[1] if requeued else head["job"]
    event = Event(kind, job, head["id"], head["time"], skew, "skew" not in given, fields)
    event.turn_back(skew or 0)
    if not 0 < event.time < _LARGEST:
        raise ValueError("time")
    return event


def _checked(given: dict[str, Any], types: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    fields: dict[str, Any] = {name: given.get(name) for name in types}
    for name, value in fields.items():
        if type(value) not in types[name] or (type(value) in _REAL and not abs(value) < _LARGEST):
            raise ValueError(name)
    return fields


def _merge(found: Events, events: list[Event]) -> None:
    """Nodes hear an event at the same moment, so one that two files have relates their clocks."""
    leads: dict[str, list[float]] = {}
    for event in events:
        # A newcomer hears of earlier joins late.
        if event.skew is None and event.kind != "join":
            with contextlib.suppress(KeyError):
                lead = event.time - found.by_job[event.job][event.id].time
                leads.setdefault(event.job, []).append(lead)
    offsets = {job: statistics.median(of_job) for job, of_job in leads.items()}
    for event in events:
        if event.skew is None:
            event.turn_back(offsets.get(event.job, 0.0))
        first = found.by_job.setdefault(event.job, {}).setdefault(event.id, event)
        first.time = min(first.time, event.time)
        if first.kind == event.kind == "progress" and event["steps"] > first["steps"]:
            first.fields = event.fields


# MERGED
# One job's events, sorted into its generations and its nodes.


@dataclass(eq=False)
class Generation:
    event: Event
    # When its workers were told to stop, and the last sign of its launch before the next one.
    halt: float = 0.0
    over: float = 0.0
    # Oldest first.
    progress: list[Event] = field(default_factory=list)
    leaves: list[Event] = field(default_factory=list)
    resume: Event | None = None
    failure: Event | None = None
    end: Event | None = None

    @property
    def number(self) -> int:
        return int(self.event["generation"])

    @property
    def start(self) -> float:
        return self.event.time

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self.event["nodes"])

    @property
    def is_launch(self) -> bool:
        """The first of a launch, as after a requeue, even if the numbers go on."""
        return bool(self.event["restart_count"] == 0)

    @property
    def outcome(self) -> str:
        return str(self.end["outcome"]) if self.end else ""


@dataclass
class Node:
    name: str
    # From its joining to its leaving, and the stretches in which it had a seat.
    present: list[tuple[float, float]] = field(default_factory=list)
    seated: list[tuple[float, float]] = field(default_factory=list)
    # Its failures, leaves and the like.
    marks: list[Event] = field(default_factory=list)


class History:
    def __init__(self, name: str, events: Iterable[Event]) -> None:
        self.name = name
        self.events = list(events)
        self.clocks_disagree = _keep_in_order([e for e in self.events if e.kind == "generation"])
        self.events.sort(key=lambda event: event.time)
        self.generations = [Generation(it) for it in self.of_kind("generation")]
        self._starts = [generation.start for generation in self.generations]
        self.first = self.events[0].time
        self.last = self.events[-1].time
        self._sort_into_generations()
        following = [*self.generations[1:], None]
        for generation, successor in zip(self.generations, following, strict=False):
            _find_halt(generation, successor)

    @property
    def outcome(self) -> str:
        """Of its last launch, and empty if that has not ended."""
        if self.generations:
            return self.generations[-1].outcome
        return next((str(end["outcome"]) for end in self.of_kind("end")), "")

    def of_kind(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    def nodes(self) -> list[Node]:
        """In the order of their coming."""
        nodes: dict[str, Node] = {}
        comings: dict[str, list[Event]] = defaultdict(list)
        for event in self.of_kind("join", "leave", "failure", "straggler", "set_aside"):
            node = nodes.setdefault(event["node"], Node(event["node"]))
            if event.kind != "join":
                node.marks.append(event)
            if event.kind in ("join", "leave"):
                comings[node.name].append(event)
        self._seat(nodes)
        pairs = itertools.pairwise(self.generations)
        ends = [*(last.over for last, new in pairs if new.is_launch), self.last]
        for name, events in comings.items():
            for event, then in zip(events, [*(it.time for it in events[1:]), None], strict=True):
                if event.kind == "join":
                    end = ends[min(bisect.bisect_left(ends, event.time), len(ends) - 1)]
                    nodes[name].present.append((event.time, min(then or math.inf, end)))
        return sorted(nodes.values(), key=lambda it: min(it.present + it.seated, default=(0, 0)))

    def _seat(self, nodes: dict[str, Node]) -> None:
        since: dict[str, float] = {}
        until = 0.0
        for generation in [*self.generations, None]:
            members = generation.nodes if generation else ()
            stay = set() if generation is None or generation.is_launch else set(members)
            for name in [name for name in since if name not in stay]:
                nodes.setdefault(name, Node(name)).seated.append((since.pop(name), until))
            if generation:
                since |= {name: generation.start for name in members if name not in since}
                until = generation.halt

    def _sort_into_generations(self) -> None:
        by_id = {generation.event.id: generation for generation in self.generations}
        for event in self.events:
            place = bisect.bisect_right(self._starts, event.time)
            # The one before too, since a node may hear of its end late.
            recent = self.generations[max(place - 2, 0) : place][::-1]
            if event.kind == "leave":
                recent = [it for it in recent if event["node"] in it.nodes and not it.end]
            elif "generation" in event.fields:
                named = [by_id[event.belongs_to]] if event.belongs_to in by_id else recent
                recent = [it for it in named if it.number == event["generation"]]
            if not recent or event.kind == "join":
                continue
            generation = recent[0]
            generation.over = max(generation.over, event.time)
            match event.kind:
                case "progress":
                    generation.progress.append(event)
                case "leave":
                    generation.leaves.append(event)
                case "resume":
                    generation.resume = event
                case "failure":
                    generation.failure = event
                case "end":
                    generation.end = event


def _keep_in_order(generations: list[Event]) -> bool:
    """As they were read. Returns whether one was dated before the one that it follows."""
    disagree = False
    for last, new in itertools.pairwise(generations):
        follows = all(new[name] == last[name] + 1 for name in ("generation", "restart_count"))
        if follows and new.time < last.time:
            new.time = last.time
            disagree = True
    return disagree


def _find_halt(generation: Generation, successor: Generation | None) -> None:
    generation.progress.sort(key=lambda event: (event["steps"], event["final"]))
    causes = [event.time for event in filter(None, [generation.failure, *generation.leaves])]
    limit = successor.start if successor else math.inf
    generation.over = min(max(generation.over, generation.start), limit)
    if successor is None or successor.is_launch:
        halt = generation.over if generation.outcome == "finished" else min(causes, default=limit)
        halt = min(halt, generation.over)
    else:
        pause = (successor.event["stopping"] or 0) + (successor.event["forming"] or 0)
        # A coordinator that has taken over meanwhile knows only the end of the pause.
        halt = min([*causes, limit - pause])
    generation.halt = min(max(halt, generation.start), limit)
