"""Decides which tensors on different ranks are copies of one parameter."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """What a rank tells the others of a tensor in one of its optimizers."""

    # Equal for the same place in optimizers of the same class and contents.
    key: int
    # The order in which the optimizer was made on that rank, if it is known.
    age: int | None
    checksum: int
    has_gradient: bool


class Matches(NamedTuple):
    """The result of `match`."""

    # For each parameter, its index in each rank's candidates.
    matched: list[list[int]]
    # The rank and index of each candidate that has a gradient, and no sure copy on every rank.
    unmatched: list[tuple[int, int]]


def match(ranks: Sequence[Sequence[Candidate]]) -> Matches:
    """Matches the candidates of all ranks. Every rank gets the same result."""
    alike: dict[int, list[dict[int, Candidate]]] = defaultdict(lambda: [{} for _ in ranks])
    for rank, candidates in enumerate(ranks):
        for index, candidate in enumerate(candidates):
            alike[candidate.key][rank][index] = candidate
    matched = [indices for group in alike.values() for indices in _match_alike(group)]
    with_copies = {(rank, index) for indices in matched for rank, index in enumerate(indices)}
    unmatched = [
        (rank, index)
        for rank, candidates in enumerate(ranks)
        for index, candidate in enumerate(candidates)
        if candidate.has_gradient and (rank, index) not in with_copies
    ]
    return Matches(matched, unmatched)


def _match_alike(ranks: list[dict[int, Candidate]]) -> list[list[int]]:
    """Tells apart candidates with one key, such as a temperature and that of a second model."""
    if len({len(own) for own in ranks}) == 1:
        for field in ("age", "checksum"):
            orders = _orders_by(field, ranks)
            if orders is not None:
                return [list(indices) for indices in zip(*orders, strict=True)]
    # Some ranks may have more, as when only rank 0 trains a second model.
    chosen = [
        [index for index, candidate in own.items() if candidate.has_gradient or len(own) == 1]
        for own in ranks
    ]
    if all(len(indices) == 1 for indices in chosen):
        return [[indices[0] for indices in chosen]]
    return []


def _orders_by(field: str, ranks: list[dict[int, Candidate]]) -> list[list[int]] | None:
    """Sorts each rank's indices by that field, or returns None if it does not tell them apart."""
    by_value = [
        {getattr(candidate, field): index for index, candidate in own.items()} for own in ranks
    ]
    if any(None in own or len(own) < len(ranks[0]) for own in by_value):
        return None
    # Ages need only be in the same order, but values identify a tensor only if they are equal.
    if field == "checksum" and any(own.keys() != by_value[0].keys() for own in by_value):
        return None
    return [[own[value] for value in sorted(own)] for own in by_value]
