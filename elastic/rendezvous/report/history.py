"""One job's events, sorted into its generations and its nodes."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic.rendezvous.report.events import Event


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
        self.name, self.events = name, list(events)
        self.clocks_disagree = _keep_in_order([e for e in self.events if e.kind == "generation"])
        self.events.sort(key=lambda event: event.time)
        self.generations = [Generation(it) for it in self.of_kind("generation")]
        self._starts = [generation.start for generation in self.generations]
        self.first, self.last = self.events[0].time, self.events[-1].time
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
            new.time, disagree = last.time, True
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
