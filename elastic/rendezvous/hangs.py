"""Which rank a job that has stopped is waiting for. Only the coordinator can tell, and it is pure.

A rank that is overdue may merely be waiting for another, on any node, which may be within its own
time: in a phase, say, or not yet in the loop.
"""

from collections.abc import Mapping

from elastic.rendezvous.messages import Accusation, Vitals


def accuse(nodes: Mapping[str, Vitals], is_whole: bool) -> tuple[str, Accusation] | None:
    """The node of the rank that has hung, if one has. `is_whole`: every member has reported."""
    overdue = {node: vitals.overdue for node, vitals in nodes.items() if vitals.overdue}
    if not overdue:
        return None
    node = min(overdue, key=lambda node: overdue[node].order())
    suspect = overdue[node]
    in_order = sorted(
        nodes, key=lambda other: (" waits " not in nodes[other].witness, other == node)
    )
    witness = next(filter(None, (nodes[other].witness for other in in_order)), "")
    accusation = node, Accusation(suspect.rank, suspect.moves, witness)
    if suspect.stopped:
        # Outside the loop it holds up nobody, until another rank is inside, or waits.
        return accusation if witness or not suspect.outside else None
    if not is_whole:
        return None
    for vitals in nodes.values():
        # A rank that is waiting itself cannot be why one that is not has stopped.
        holds_from = vitals.holds_from if suspect.waiting else vitals.works_from
        if holds_from is not None and holds_from <= suspect.place:
            return None
    return accusation
