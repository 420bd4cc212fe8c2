"""The page, which needs no other file."""

import base64
import hashlib
import html
import json
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from elastic.formatting import count, listed, printable
from elastic.report.events import History, ReportError, read_events
from elastic.report.goodput import Accounts, Interruption, Phase, Use, is_loss
from elastic.report.timeline import timeline
from elastic.report.wording import caveats, duration, local, percent, size_of

# MERGED
# HTML in which any plain string is text, whatever it looks like.


class Markup(str):
    """HTML of our own."""


def tag(name: str, /, *children: str | None, **attributes: object) -> Markup:
    """`name` may have classes, as in `div.card.wide`."""
    name, *classes = name.split(".")
    named = ({"class": " ".join(classes)} if classes else {}) | attributes
    head = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in named.items()
    )
    body = "".join(it if isinstance(it, Markup) else html.escape(it) for it in children if it)
    return Markup(f"<{name}{head}>{body}</{name}>")


# MERGED
# The page's list of failures and planned changes.


_MOST_MACHINES = 5
_MOST_LEAVES = 8


def interruptions(history: History, accounts: Accounts, anchor: str) -> Markup | None:
    if not accounts.interruptions:
        return None
    places = {generation: place for place, generation in enumerate(history.generations)}
    # Where each traceback is shown, since a thousand failures may have the same.
    shown: dict[str, tuple[str, int]] = {}
    items = [_item(it, f"{anchor}-{places[it.generation]}", shown) for it in accounts.interruptions]
    return tag(
        "section.card",
        tag("h3", "Failures and changes"),
        _machines(accounts),
        tag("ol.interruptions", *items),
    )


def bar(phases: dict[Phase, float]) -> Markup:
    total = sum(phases.values()) or 1
    parts = [
        tag(f"i.{phase.name.lower()}", style=f"flex:{spent / total:.4f}")
        for phase, spent in phases.items()
        if spent > 0
    ]
    return tag("div.bar", *parts)


def _item(it: Interruption, anchor: str, shown: dict[str, tuple[str, int]]) -> Markup:
    generation = it.generation
    successor = it.successor
    phases = {phase: spent for phase, spent in it.phases.items() if spent >= 0.0005}
    then = f" → {successor.number}" if successor else ""
    when = tag(
        "div.when",
        tag("time", f"{local(it.began):%b %d %H:%M:%S}"),
        tag("span.dim", f"generation {generation.number}{then}"),
    )
    others = [leave["reason"] for leave in generation.leaves if leave["reason"] != it.cause]
    if len(others) > _MOST_LEAVES:
        others[_MOST_LEAVES:] = [f"{len(others) - _MOST_LEAVES} more left"]
    what = tag(
        "div.what",
        tag("p.cause", printable(it.cause)),
        tag("p.dim", printable(f"Also: {'; '.join(others)}.")) if others else None,
        tag("p.dim.then", printable(_sequel(it))),
        _traceback(it, anchor, shown),
    )
    lost = ""
    if it.steps_lost is not None:
        lost = f"{count(it.steps_lost, 'step')} lost" if it.steps_lost else "no step lost"
        lost += f" ({duration(it.seconds_lost)})" * bool(it.steps_lost)
    legend = [
        tag(f"span.key.{phase.name.lower()}", f"{phase.value} ", tag("b", duration(spent)))
        for phase, spent in phases.items()
    ]
    cost = tag(
        "div.cost",
        tag("p", tag("b.took", duration(it.seconds)) if phases else None, tag("span.lost", lost)),
        bar(phases) if phases else None,
        tag("p.legend", *legend),
    )
    return tag(f"li.{'bad' if it.is_failure else 'planned'}", when, what, cost, id=anchor)


def _sequel(it: Interruption) -> str:
    if (successor := it.successor) is None:
        outcome = it.generation.outcome
        return f"The job {outcome}." if outcome else "No generation has followed yet."
    text = "Went on" if it.away is None else f"Launched again {duration(it.away)} later,"
    text += f" with {size_of(successor)}"
    if resume := successor.resume:
        text += f", at step {resume['step']}, from {resume['source']}"
    return f"{text}."


def _traceback(it: Interruption, anchor: str, shown: dict[str, tuple[str, int]]) -> Markup | None:
    if not (it.generation.failure and (text := it.generation.failure["traceback"] or "").strip()):
        return None
    lines = [printable(line.expandtabs()) for line in text.rstrip().split("\n")]
    # An exception is at the end, and a crash or a hang has no one line that tells it.
    gist = lines[-1] if "Traceback (most recent call last)" in text else lines[0]
    first, number = shown.setdefault(text, (anchor, it.generation.number))
    if first != anchor:
        link = tag("a", f"as in generation {number}", href=f"#{first}")
        return tag("p.again", tag("code", gist[:200]), " ", link)
    return tag("details", tag("summary", tag("code", gist[:200])), tag("pre", "\n".join(lines)))


def _machines(accounts: Accounts) -> Markup | None:
    """A machine that keeps failing does so under a new node's name each time."""
    blamed: Counter[str] = Counter()
    for it in accounts.interruptions:
        culprits = [leave for leave in it.generation.leaves if is_loss(leave["reason"])]
        culprits += filter(None, [it.generation.failure])
        names = (culprit["node"] for culprit in culprits)
        blamed.update({name.rpartition("-")[0] or name for name in names})
    worst = [f"{name} ({n})" for name, n in blamed.most_common(_MOST_MACHINES) if n > 1]
    if not worst or len(blamed) == 1:
        return None
    return tag("p.machines", printable(f"Machines that failed most often: {listed(worst)}."))


_MARKS = {
    "seated": "has a seat",
    "present": "waits",
    "failure": "a worker failed",
    "lost": "lost",
    "leave": "left",
    "straggler": "slow, or set aside",
    "checkpoint": "checkpoint",
}


def write(paths: Sequence[str], output: str) -> list[str]:
    """Returns a few lines for the terminal."""
    events = read_events(paths)
    if os.path.isfile(output) and any(os.path.samefile(output, path) for path in paths):
        raise ReportError(f"--output {output} would overwrite the events. Name another file.")
    histories = [History(name, found.values()) for name, found in events.by_job.items()]
    jobs = [(it, Accounts(it)) for it in sorted(histories, key=lambda it: it.first)]
    try:
        with open(output, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(_page(jobs, paths, events.notes))
    except OSError as error:
        raise ReportError(
            f"cannot write {output}: {error.strerror}. Name a file in a folder you own."
        ) from None
    return [*events.notes, *(f"{job[0].name}: {_summary(*job)}" for job in jobs)]


def _page(jobs: list[tuple[History, Accounts]], paths: Sequence[str], notes: list[str]) -> str:
    style, script = (
        Path(__file__).with_name(name).read_text("utf-8") for name in ("page.css", "timeline.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    index = [
        tag("li", tag("a", printable(job[0].name), href=f"#job{place}"), " ", _summary(*job))
        for place, job in enumerate(jobs)
    ]
    names = [os.path.basename(path) for path in paths]
    body = tag(
        "body",
        tag("nav.card", tag("h3", count(len(jobs), "job")), tag("ul", *index)) if jobs[1:] else "",
        _notes(notes),
        *(_job(*job, f"job{place}") for place, job in enumerate(jobs)),
        tag("footer.dim", printable(f"By elastic-rendezvous report, from {listed(names)}.")),
        tag("div", id="tip", hidden=""),
        tag("script", Markup(script)),
    )
    title = tag("title", printable(f"{listed([job[0].name for job in jobs])}: report"))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{title}<style>{style}</style></head>{body}</html>\n"
    )


def _summary(history: History, accounts: Accounts) -> str:
    parts = [
        printable(history.outcome) or "no end yet",
        count(len(history.generations), "generation"),
    ]
    parts.append(count(accounts.failures, "failure"))
    if accounts.has_steps:
        parts += [f"{count(accounts.steps_lost, 'step')} lost"]
        parts += [f"goodput {percent(accounts.goodput)}"]
    return ", ".join(parts)


def _notes(notes: list[str]) -> Markup | None:
    return tag("ul.notes", *(tag("li", printable(note)) for note in notes)) if notes else None


def _job(history: History, accounts: Accounts, anchor: str) -> Markup:
    first = local(history.first)
    last = local(history.last)
    span = f"{first:%Y-%m-%d %H:%M:%S} to {last:%Y-%m-%d %H:%M:%S %Z}"
    span += f", {duration(history.last - history.first)}"
    if (launches := sum(it.is_launch for it in history.generations)) > 1:
        span += f", in {launches} launches"
    state = printable(history.outcome) or "no end yet"
    return tag(
        "article",
        tag(
            "header",
            tag("h2", printable(history.name)),
            tag("span.state", state, data_state=state),
            tag("span.dim", span),
        ),
        _notes(caveats(history, accounts)),
        _figures(history, accounts),
        _timeline(history, accounts),
        tag("div.pair", _uses(accounts), _phases(accounts)),
        interruptions(history, accounts, anchor),
        id=anchor,
    )


def _figures(history: History, accounts: Accounts) -> Markup:
    def figure(name: str, value: str, detail: str) -> Markup:
        parts = tag("dt", name), tag("dd", value), tag("dd.dim", detail)
        return tag("div.card", *parts, data_figure=name)

    planned = len(accounts.interruptions) - accounts.failures
    took = [it.seconds for it in accounts.interruptions if it.successor and it.away is None]
    sizes = sorted({len(it.nodes) for it in history.generations}) or [0]
    nodes = f"{sizes[0]} to " * (len(sizes) > 1) + count(sizes[-1], "node")
    goodput = percent(accounts.goodput)
    lost = "n/a"
    of_goodput = f"workers ran {percent(accounts.share(Use.RUNNING))} of the time"
    of_lost = "steps are not recorded"
    if accounts.has_steps:
        of_goodput = f"{duration(accounts.uses[Use.KEPT])} of {duration(accounts.total)}"
        lost = f"{accounts.steps_lost:,}"
        of_lost = duration(accounts.uses[Use.LOST])
        of_lost += f"; the job is at step {accounts.step:,}" if accounts.step is not None else ""
    return tag(
        "dl.figures",
        figure("Goodput", goodput, of_goodput if accounts.total else "nothing has run yet"),
        figure("Failures", f"{accounts.failures:,}", f"and {count(planned, 'planned change')}"),
        figure("Steps lost", lost, of_lost),
        figure(
            "Median recovery",
            duration(statistics.median(took)) if took else "n/a",
            f"the longest took {duration(max(took))}" if took else "there was none",
        ),
        figure("Generations", f"{len(history.generations):,}", f"of {nodes}"),
    )


def _timeline(history: History, accounts: Accounts) -> Markup:
    data = json.dumps(timeline(history, accounts), separators=(",", ":")).replace("<", "\\u003c")
    return tag(
        "section.card.timeline",
        tag(
            "div.head",
            tag("h3", "Timeline"),
            tag("span.dim", "Drag to zoom. Click a red or grey band for its cause."),
            tag("button", "Show all", disabled=""),
        ),
        tag("div.top"),
        tag("div.rows"),
        tag("noscript", "The timeline needs JavaScript."),
        tag("p.legend", *(tag(f"span.key.{kind}", text) for kind, text in _MARKS.items())),
        tag("script", Markup(data), type="application/json"),
    )


def _uses(accounts: Accounts) -> Markup | None:
    uses = {use: accounts.uses[use] for use in Use if accounts.uses.get(use, 0) >= 0.0005}
    counted = {use: it for use, it in uses.items() if use.counts_for_goodput}
    if not counted:
        return None
    parts = [
        tag(f"i.use-{use.name.lower()}", style=f"flex:{spent / accounts.total:.5f}")
        for use, spent in counted.items()
    ]
    rows = [
        tag(
            "tr",
            tag("th", tag(f"span.key.use-{use.name.lower()}", use.value)),
            tag("td", duration(spent)),
            tag("td.dim", percent(accounts.share(use)) if use in counted else "left out"),
        )
        for use, spent in uses.items()
    ]
    head = tag("h3", "Where the time went")
    return tag("section.card.uses", head, tag("div.bar", *parts), tag("table", *rows))


def _phases(accounts: Accounts) -> Markup | None:
    spent: dict[Phase, list[float]] = defaultdict(list)
    for it in accounts.interruptions:
        for phase, seconds in it.phases.items() if it.away is None else ():
            spent[phase].append(seconds)
    totals = {phase: sum(spent[phase]) for phase in Phase if sum(spent[phase]) >= 0.0005}
    if not totals:
        return None
    rows = [
        tag(
            "tr",
            tag("th", tag(f"span.key.{phase.name.lower()}", phase.value.capitalize())),
            *(tag("td", duration(how(spent[phase]))) for how in (statistics.median, max, sum)),
        )
        for phase in totals
    ]
    columns = tag("tr.dim", tag("th"), *(tag("td", it) for it in ("median", "longest", "in all")))
    head = tag("h3", "Where the recoveries' time went")
    return tag("section.card.phases", head, bar(totals), tag("table", columns, *rows))
