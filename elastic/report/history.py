"""Sorts one job's events into its generations and its nodes."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic.formatting import count
from elastic.report.events import Event

# From one Unix time to another.
Span = tuple[float, float]


@dataclass(eq=False)
class Generation:
    """A generation's own event, and the events that belong to it."""

    event: Event
    # When its workers were told to stop.
    halt: float = 0.0
    # The last sign of its launch before the next generation.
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
        """Whether it is the first of a launch, as after a requeue, even if the numbers go on."""
        return bool(self.event["restart_count"] == 0)

    @property
    def outcome(self) -> str:
        return str(self.end["outcome"]) if self.end else ""

    @property
    def first_step(self) -> int | None:
        """The step that it began with, if that is known."""
        if self.resume:
            return int(self.resume["step"])
        return self.progress[-1]["first_step"] if self.progress else None

    @property
    def size(self) -> str:
        """Its nodes and the axes of its mesh that are not 1, as in `2 nodes, dp=2,tp=4`."""
        nodes = count(len(self.nodes), "node")
        axes = ",".join(axis for axis in self.event["mesh"].split(",") if not axis.endswith("=1"))
        return f"{nodes}, {axes}" if axes else nodes

    def add(self, event: Event) -> None:
        self.over = max(self.over, event.time)
        match event.kind:
            case "progress":
                self.progress.append(event)
            case "leave":
                self.leaves.append(event)
            case "resume":
                self.resume = event
            case "failure":
                self.failure = event
            case "end":
                self.end = event


@dataclass
class Node:
    """One launcher's time in the job."""

    name: str
    # From its joining to its leaving.
    present: list[Span] = field(default_factory=list)
    # While it was a member of generations in a row.
    member: list[Span] = field(default_factory=list)
    # Its failures, leaves and the like.
    marks: list[Event] = field(default_factory=list)


class History:
    """One job's events in the order of time, and its generations."""

    def __init__(self, name: str, events: Iterable[Event]) -> None:
        self.name = name
        self.events = list(events)
        self.clocks_disagree = _keep_in_order(self.of_kind("generation"))
        self.events.sort(key=lambda event: event.time)
        # The times of the first event and of the last.
        self.first = self.events[0].time
        self.last = self.events[-1].time
        self.generations = [Generation(event) for event in self.of_kind("generation")]
        self._sort_into_generations()
        for generation, successor in itertools.zip_longest(self.generations, self.generations[1:]):
            _find_halt(generation, successor)

    @property
    def outcome(self) -> str:
        """How its last launch ended, or "" if that has not."""
        if self.generations:
            return self.generations[-1].outcome
        return next((str(end["outcome"]) for end in self.of_kind("end")), "")

    def of_kind(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    def nodes(self) -> list[Node]:
        """Returns every node, in the order of their arrival."""
        nodes: dict[str, Node] = {}
        joins_and_leaves: dict[str, list[Event]] = defaultdict(list)
        for event in self.of_kind("join", "leave", "failure", "straggler", "set_aside"):
            node = nodes.setdefault(event["node"], Node(event["node"]))
            if event.kind != "join":
                node.marks.append(event)
            if event.kind in ("join", "leave"):
                joins_and_leaves[node.name].append(event)
        for name, span in self._memberships():
            nodes.setdefault(name, Node(name)).member.append(span)

        pairs = itertools.pairwise(self.generations)
        launch_ends = [*(old.over for old, new in pairs if new.is_launch), self.last]
        for name, events in joins_and_leaves.items():
            nodes[name].present = _presences(events, launch_ends)
        return sorted(
            nodes.values(), key=lambda node: min(node.present + node.member, default=(0, 0))
        )

    def _memberships(self) -> list[tuple[str, Span]]:
        """Lists each unbroken time for which a node was a member, within one launch."""
        spans = []
        member_since: dict[str, float] = {}
        last_halt = 0.0
        for generation in self.generations:
            staying = set() if generation.is_launch else set(generation.nodes)
            for name in [name for name in member_since if name not in staying]:
                spans.append((name, (member_since.pop(name), last_halt)))
            for name in generation.nodes:
                member_since.setdefault(name, generation.start)
            last_halt = generation.halt
        return spans + [(name, (since, last_halt)) for name, since in member_since.items()]

    def _sort_into_generations(self) -> None:
        by_id = {generation.event.id: generation for generation in self.generations}
        starts = [generation.start for generation in self.generations]
        for event in self.events:
            if event.kind == "join":
                continue
            started = bisect.bisect_right(starts, event.time)
            # The latest, and the one before too, since a node may hear of its end late.
            candidates = self.generations[max(started - 2, 0) : started]
            if event.generation_id in by_id:
                candidates = [by_id[event.generation_id]]
            for generation in reversed(candidates):
                if _may_belong_to(event, generation):
                    generation.add(event)
                    break


def _may_belong_to(event: Event, generation: Generation) -> bool:
    if event.kind == "leave":
        return event["node"] in generation.nodes and not generation.end
    return bool(event.fields.get("generation", generation.number) == generation.number)


def _presences(joins_and_leaves: list[Event], launch_ends: list[float]) -> list[Span]:
    """Lists the times from each join of a node to its next event, or to the end of that launch."""
    spans = []
    for event, following in itertools.zip_longest(joins_and_leaves, joins_and_leaves[1:]):
        if event.kind != "join":
            continue
        launch = min(bisect.bisect_left(launch_ends, event.time), len(launch_ends) - 1)
        left_at = following.time if following else math.inf
        spans.append((event.time, min(left_at, launch_ends[launch])))
    return spans


def _keep_in_order(generations: list[Event]) -> bool:
    """Redates any generation that seems to start before the one that it follows in its file.

    Returns whether there was one.
    """
    redated = False
    for old, new in itertools.pairwise(generations):
        follows = all(new[name] == old[name] + 1 for name in ("generation", "restart_count"))
        if follows and new.time < old.time:
            new.time = old.time
            redated = True
    return redated


def _find_halt(generation: Generation, successor: Generation | None) -> None:
    """Sets `halt` and `over`, between the generation's start and its successor's."""
    generation.progress.sort(key=lambda event: (event["steps"], event["final"]))
    causes = [event.time for event in (generation.failure, *generation.leaves) if event]
    limit = successor.start if successor else math.inf
    generation.over = clamp(generation.over, generation.start, limit)
    if successor is not None and not successor.is_launch:
        pause = (successor.event["stopping"] or 0) + (successor.event["forming"] or 0)
        # A coordinator that has taken over meanwhile knows only the end of the pause.
        halt = min([*causes, limit - pause])
    elif generation.outcome == "finished":
        halt = generation.over
    else:
        halt = min([*causes, generation.over])
    generation.halt = clamp(halt, generation.start, limit)


def clamp(time: float, earliest: float, latest: float) -> float:
    """Moves a time into a span. If the span is empty, returns `latest`."""
    return min(max(time, earliest), latest)
