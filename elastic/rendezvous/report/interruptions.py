"""The page's list of failures and planned changes."""

from collections import Counter

from elastic.phrases import count, listed, printable
from elastic.rendezvous.report.accounts import Accounts, Interruption, Phase, is_loss
from elastic.rendezvous.report.history import History
from elastic.rendezvous.report.markup import Markup, tag
from elastic.rendezvous.report.wording import duration, local, size_of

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
    generation, successor = it.generation, it.successor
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
