"""Compares the plain values that several ranks have, before each snapshot and checkpoint.

A restart gives every rank one value. That is right for one that only its first rank changes, such
as a best loss under `if rank == 0`. Any other difference is refused.
"""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.checkpoint.state import values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, GroupByteGather, RankSync
from elastic.collectives.group import Group
from elastic.errors import TrainingError

# What a float64 holds exactly.
DIGEST_RANGE = 2**53


class ValueCheck:
    """Compares plain values. One for the process, since a difference lasts into later loops."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # This rank's digests at the last comparison or load, and when the loop began.
        self._earlier: dict[Key, int] = {}
        self._began: dict[Key, int] = {}

    def begin(self, flat: FlatState, *, is_loaded: bool) -> None:
        """Notes the values with which a loop begins."""
        self._began = _digests_of(flat)
        if is_loaded:
            self._earlier = dict(self._began)

    def compare(self, flat: FlatState, numbers: Mapping[Key, int] | None = None) -> dict[Key, Any]:
        """Returns the first rank's encoded values where this rank's differ. Every rank calls it.

        With `numbers`, a place for each value that any rank has, equal ones cost one all-reduce.
        """
        if self._group.size == 1:
            return {}
        digests = _digests_of(flat)
        suspects = digests if numbers is None else self._find_unequal(digests, numbers)
        replacements = (
            {} if suspects is None else self._explain_differences(flat, digests, suspects)
        )
        self._earlier |= digests
        return replacements

    def _find_unequal(self, digests: dict[Key, int], numbers: Mapping[Key, int]) -> set[Key] | None:
        """Returns those of this rank's that differ, or None if no rank has any."""
        if not numbers:
            return None
        extremes = np.full((len(numbers), 2), -np.inf)
        for key in digests.keys() & numbers.keys():
            extremes[numbers[key]] = digests[key], -digests[key]
        self._group.all_reduce(extremes.reshape(-1), "max")
        is_unequal = extremes[:, 0] > -extremes[:, 1]
        if not is_unequal.any():
            return None
        return {key for key in digests if key in numbers and is_unequal[numbers[key]]}

    def _explain_differences(
        self, flat: FlatState, digests: dict[Key, int], suspects: Container[Key]
    ) -> dict[Key, Any]:
        """Returns the first rank's values for this one's, or refuses the difference."""
        own = {values.name_of(key): (key, value) for key, value in flat.values if key in suspects}
        report = {
            name: (value, digests[key], self._earlier.get(key), self._began.get(key))
            for name, (key, value) in own.items()
        }
        sync = RankSync(GroupByteGather(self._group), "compare the state", DEFAULT_TIMEOUT)
        # By name: its first rank, and that rank's value and digests now and at the loop's start.
        firsts: dict[str, tuple[int, Any, int, int | None]] = {}
        replacements = {}
        for ranks, rows in sync.gather_distinct(lambda: report):
            is_own = rows is None
            theirs = report if rows is None else rows
            for name, (value, digest, earlier, began) in theirs.items():
                found = ranks[0], value, digest, began
                first, first_value, first_digest, first_began = firsts.setdefault(name, found)
                if digest == first_digest:
                    continue
                is_unchanged = digest == earlier or digest == began == first_began
                if not is_unchanged:
                    raise TrainingError(
                        f"{name or 'the state'} differs between ranks {first} and {ranks[0]}: "
                        f"{_shown(first_value)} and {_shown(value)}. A restart would give all "
                        "ranks one of them. Compute it from what all ranks have, such as what "
                        "job.evaluate returns: a sum of your own covers one rank's samples. If "
                        "it is meant to differ, change it only on rank 0, or wrap it in "
                        "elastic.PerRank."
                    )
                if is_own:
                    replacements[own[name][0]] = first_value
        return replacements


def _digests_of(flat: FlatState) -> dict[Key, int]:
    return {
        key: xxh3_64_intdigest(repr(value).encode()) % DIGEST_RANGE for key, value in flat.values
    }


def _shown(encoded: Any) -> str:
    return repr(values.decode(encoded))[:80]
