"""Times and shares as the page shows them, and what it has to say about its own figures."""

from datetime import datetime

from elastic.formatting import brief_seconds, count
from elastic.report.events import Generation, History
from elastic.report.goodput import Accounts, Use

_WORTH_A_NOTE = 1.0


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return brief_seconds(round(max(seconds, 0), 3)) if seconds >= 0.0005 else "0 ms"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{max(share, 0):.1%}"


def local(time: float) -> datetime:
    return datetime.fromtimestamp(time).astimezone()


def size_of(generation: Generation) -> str:
    axes = [axis for axis in generation.event["mesh"].split(",") if not axis.endswith("=1")]
    return ", ".join([count(len(generation.nodes), "node"), *filter(None, [",".join(axes)])])


def caveats(history: History, accounts: Accounts) -> list[str]:
    notes = []
    generations = history.generations
    if not generations:
        notes.append("No generation has started.")
    elif not history.outcome:
        notes.append(
            "The job has no end yet: it is still running, or all its nodes have gone. "
            "The figures are as of its last event."
        )
    if generations and not generations[0].is_launch:
        notes.append(
            f"The events begin at generation {generations[0].number}. For the earlier ones, add "
            "the file of a node that was there."
        )
    if any(generation.event.is_early for generation in generations):
        notes.append(
            "An earlier version of elastic-run wrote these events. They lack the steps finished "
            "and the phases of a recovery, so they give no goodput and no steps lost, and a "
            "recovery is timed from the news of its cause."
        )
    elif generations and not accounts.has_steps:
        notes.append(
            "No steps are recorded, so there is no goodput and no count of steps lost. "
            "They need a script that uses job.steps, and the file of a node that ran it."
        )
    if unrecorded := accounts.uses.get(Use.UNRECORDED):
        notes.append(
            f"For {duration(unrecorded)}, no node that wrote these events recorded its steps. That "
            "time is left out of goodput; add the file of a node that had a seat then."
        )
    skew = max(abs(event.skew or 0) for event in history.events)
    if skew >= _WORTH_A_NOTE:
        notes.append(
            f"A node's clock was {duration(skew)} from the coordinator's. Times are corrected."
        )
    if history.clocks_disagree:
        notes.append("The nodes' clocks disagree, so the order is right but some times are not.")
    return notes
