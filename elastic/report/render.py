"""Writes the page, which needs no other file. The markup is in `templates/`."""

import base64
import functools
import hashlib
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import jinja2

from elastic.formatting import SHORTEST_DURATION, any_duration, count, listed, printable
from elastic.report.events import ReportError, read_events
from elastic.report.goodput import Outage, Phase, TimeBreakdown, Use, is_loss
from elastic.report.history import History
from elastic.report.timeline import local_time, timeline

_TEMPLATES = Path(__file__).with_name("templates")
_LEAST_SKEW_NOTED = 1.0
_MOST_MACHINES = 5

_Key = TypeVar("_Key")


@dataclass
class JobReport:
    """One job, and the figures that the templates show of it."""

    history: History
    breakdown: TimeBreakdown

    @property
    def state(self) -> str:
        return self.history.outcome or "no end yet"

    def summary(self) -> str:
        """Returns the main figures in one line."""
        breakdown = self.breakdown
        parts = [
            self.state,
            count(len(self.history.generations), "generation"),
            count(breakdown.failures, "failure"),
        ]
        if breakdown.has_steps:
            parts.append(f"{count(breakdown.steps_lost, 'step')} lost")
            parts.append(f"goodput {_percent(breakdown.goodput)}")
        return ", ".join(parts)

    def node_counts(self) -> list[int]:
        return sorted({len(generation.nodes) for generation in self.history.generations}) or [0]

    def uses(self) -> dict[Use, float]:
        """Returns the seconds of each use that is long enough to show."""
        return _long_enough({use: self.breakdown.uses.get(use, 0) for use in Use})

    def recoveries(self, of_failures: bool) -> list[Outage]:
        """Returns the failures, or else the planned changes, after which the job trained again."""
        outages = [outage for outage in self.breakdown.outages if outage.has_recovered]
        return [outage for outage in outages if outage.is_failure == of_failures]

    def recovery_phases(self, of_failures: bool) -> dict[Phase, list[float]]:
        """Returns each phase's seconds in those recoveries, if their sum is long enough to show."""
        spent: dict[Phase, list[float]] = defaultdict(list)
        for outage in self.recoveries(of_failures):
            for phase, seconds in outage.phases.items():
                spent[phase].append(seconds)
        return {phase: spent[phase] for phase in Phase if sum(spent[phase]) >= SHORTEST_DURATION}

    def worst_machines(self) -> list[str]:
        """Names the machines that failed more than once, each with its count."""
        blamed: Counter[str] = Counter()
        for interruption in self.breakdown.interruptions:
            generation = interruption.generation
            names = [leave["node"] for leave in generation.leaves if is_loss(leave["reason"])]
            if generation.failure:
                names.append(generation.failure["node"])
            # A machine that keeps failing does so under a new node's name each time.
            blamed.update({name.rpartition("-")[0] or name for name in names})
        if len(blamed) == 1:
            return []
        worst = blamed.most_common(_MOST_MACHINES)
        return [f"{machine} ({times})" for machine, times in worst if times > 1]

    def caveats(self) -> list[str]:
        """Says what the figures leave out, or may have wrong."""
        history = self.history
        generations = history.generations
        notes = []
        if not generations:
            notes.append("No generation has started.")
        elif not history.outcome:
            notes.append(
                "The job has no end yet: it is still running, or all its nodes have gone. "
                "The figures are as of its last event."
            )
        if generations and not generations[0].is_launch:
            notes.append(
                f"The events begin at generation {generations[0].number}. For the earlier ones, "
                "add the file of a node that was there."
            )
        if any(generation.event.is_old_format for generation in generations):
            notes.append(
                "An earlier version of elastic-run wrote these events. They lack the steps "
                "finished and the phases of a recovery, so they give no goodput and no steps lost, "
                "and a recovery is timed from the report of its cause."
            )
        elif generations and not self.breakdown.has_steps:
            notes.append(
                "No steps are recorded, so there is no goodput and no count of steps lost. "
                "They need a script that uses job.steps, and the file of a node that ran it."
            )
        if unrecorded := self.breakdown.uses.get(Use.UNRECORDED):
            notes.append(
                f"For {any_duration(unrecorded)}, no node that wrote these events recorded its "
                "steps. That time is left out of goodput; add the file of a node that was a "
                "member then."
            )
        skew = max(abs(event.skew or 0) for event in history.events)
        if skew >= _LEAST_SKEW_NOTED:
            notes.append(
                f"A node's clock was {any_duration(skew)} from the coordinator's. "
                "Times are corrected."
            )
        if history.clocks_disagree:
            notes.append(
                "The nodes' clocks disagree, so the order is right but some times are not."
            )
        return notes


def write(paths: Sequence[str], output: str) -> list[str]:
    """Writes the report of these event files to `output`. Returns a few lines for the terminal."""
    events = read_events(paths)
    if os.path.isfile(output) and any(os.path.samefile(output, path) for path in paths):
        raise ReportError(f"--output {output} would overwrite the events. Name another file.")
    histories = [History(name, by_id.values()) for name, by_id in events.by_job.items()]
    histories.sort(key=lambda history: history.first)
    jobs = [JobReport(history, TimeBreakdown(history)) for history in histories]

    script = (_TEMPLATES / "timeline.js").read_text("utf-8")
    page = _page_template().render(
        jobs=jobs,
        notes=events.notes,
        file_names=[printable(os.path.basename(path)) for path in paths],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    try:
        Path(output).write_text(page, "utf-8")
    except OSError as error:
        raise ReportError(
            f"cannot write {output}: {error.strerror}. Name a file in a folder you own."
        ) from None
    return [*events.notes, *(f"{job.history.name}: {job.summary()}" for job in jobs)]


@functools.cache
def _page_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(Use=Use, timeline=timeline)
    environment.filters.update(
        count=count,
        listed=listed,
        name_parts=re.compile(r"(?<=[_./])").split,
        duration=any_duration,
        percent=_percent,
        thousands="{:,}".format,
        strftime=lambda time, pattern: local_time(time).strftime(pattern),
        median=statistics.median,
        long_enough=_long_enough,
    )
    return environment.get_template("page.html")


def _long_enough(seconds: dict[_Key, float]) -> dict[_Key, float]:
    return {key: spent for key, spent in seconds.items() if spent >= SHORTEST_DURATION}


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{max(share, 0):.1%}"
