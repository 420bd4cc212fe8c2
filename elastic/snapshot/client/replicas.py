"""Compares the tensors that count as replicated, before each snapshot and checkpoint.

Ranks share the work of copying such tensors, so replicas that differ would be mixed. A tensor that
only its first rank changes, such as an average of weights under `if rank == 0`, is from then on
taken from that rank, as a module's buffers are. Any other difference is refused.
"""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Container, Iterable

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from elastic.checkpoint import save_plan
from elastic.checkpoint.state import entries
from elastic.checkpoint.state.devices import digests_of, summaries_of
from elastic.checkpoint.state.entries import Entries, TensorEntry
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, GroupByteGather, RankSync
from elastic.collectives.group import Group
from elastic.sharding.layout import Layout
from elastic.snapshot.client.placement import layout_of
from elastic.snapshot.client.plain_values import DIGEST_RANGE, ValueCheck

log = logging.getLogger(__name__)


class Replicas:
    """The tensors of one table that are assumed to be replicated, by the ranks that share them."""

    def __init__(self, table: Entries, assumed: list[Key], rank: int) -> None:
        self.keys = [key for key in assumed if not entries.is_extra(key)]
        by_layout: dict[Layout, list[Key]] = defaultdict(list)
        for key in self.keys:
            entry = table[key]
            assert isinstance(entry, TensorEntry)
            by_layout[layout_of(entry)].append(key)
        # Each set of ranks that hold the same shards has a number. These are this rank's sets.
        self.own: dict[int, list[Key]] = {}
        self.count = 0
        for layout, keys in by_layout.items():
            firsts = sorted({layout.first_replica(holder) for holder in layout.grid.ranks})
            if rank in layout.grid:
                self.own[self.count + firsts.index(layout.first_replica(rank))] = keys
            self.count += len(firsts)


class ReplicaCheck:
    """Compares replicas. One for the process, since a difference lasts into later loops."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._from_first_rank: set[Key] = set()
        # Of each tensor, when the replicas were last found equal, or else when it was first seen.
        self._earlier: dict[Key, bytes] = {}
        self._has_compared = False
        self.values = ValueCheck(group)

    def begin(self, state: object, *, is_loaded: bool) -> None:
        """Notes the state's new tensors, or all if it has just been loaded, before they change."""
        if self._group.size == 1:
            return
        try:
            flat = FlatState(state, self._group.rank, self._group.size)
        except Exception as error:
            # As with a lazy module. The first snapshot reports whatever is still wrong by then.
            log.debug("the state cannot be read before the first step: %s", error)
            return
        if is_loaded:
            self._earlier.clear()
        self.values.begin(flat, is_loaded=is_loaded)
        self._earlier |= _quick_digests(flat, flat.tensors.keys() - self._earlier.keys())

    def compare(self, flat: FlatState, replicas: Replicas, *, hash_all: bool) -> set[Key]:
        """Returns the tensors that must be taken from their first rank. Every rank calls it."""
        is_first = not self._has_compared
        self._has_compared = True
        if not replicas.keys:
            return set()
        own = [key for keys in replicas.own.values() for key in keys]
        quick = _quick_digests(flat, own)
        digests = quick
        if hash_all or is_first:
            trained = set(flat.trained).intersection(own)
            digests = quick | digests_of({key: flat.tensors[key] for key in trained})
        if not self._are_equal(replicas, digests):
            self._explain_differences(replicas, quick=quick, digests=digests)
        self._earlier |= quick
        return self._from_first_rank.intersection(replicas.keys)

    def _are_equal(self, replicas: Replicas, digests: dict[Key, bytes]) -> bool:
        """Compares in one small all-reduce, of each set's greatest and least digest."""
        extremes = np.full((replicas.count, 2), -np.inf)
        for number, keys in replicas.own.items():
            digest = xxh3_64_intdigest(b"".join(map(digests.__getitem__, keys))) % DIGEST_RANGE
            extremes[number] = digest, -digest
        self._group.all_reduce(extremes.reshape(-1), "max")
        return bool((extremes[:, 0] == -extremes[:, 1]).all())

    def _explain_differences(
        self, replicas: Replicas, *, quick: dict[Key, bytes], digests: dict[Key, bytes]
    ) -> None:
        """Finds the tensors that differ, and refuses those that another rank has changed."""
        positions = {key: position for position, key in enumerate(replicas.keys)}

        def report() -> list[tuple[int, int, str, str, bool]]:
            """Lists each tensor, its set, its digests now and earlier, and if it is unchanged."""
            rows = []
            for number, keys in replicas.own.items():
                for key in keys:
                    earlier = self._earlier.get(key, b"")
                    hashes = xxh3_64_hexdigest(digests[key]), xxh3_64_hexdigest(earlier)
                    rows.append((positions[key], number, *hashes, quick[key] == earlier))
            return rows

        sync = RankSync(GroupByteGather(self._group), "compare the state", DEFAULT_TIMEOUT)
        # By tensor and set: its first rank, and that rank's digests now and earlier.
        firsts: dict[tuple[int, int], tuple[int, str, str]] = {}
        differing: set[Key] = set()
        for ranks, rows in sync.gather_distinct(report):
            # None stands for this rank's own.
            if rows is None:
                rows = report()
            for position, number, digest, earlier, is_unchanged in rows:
                own = ranks[0], digest, earlier
                first, first_digest, first_earlier = firsts.setdefault((position, number), own)
                key = replicas.keys[position]
                if digest == first_digest or key in self._from_first_rank:
                    continue
                if not is_unchanged or earlier != first_earlier:
                    save_plan.refuse(key, first, ranks[0])
                differing.add(key)
        # All of a module's, since a sample may have missed that another of them has changed too.
        owners = {key[:-1] for key in differing if len(key) > 1}
        self._from_first_rank |= differing | {key for key in replicas.keys if key[:-1] in owners}


def from_first_rank(table: Entries, keys: Container[Key]) -> Entries:
    """Returns the table with those tensors marked as a module's buffers are."""
    return table | {
        key: dataclasses.replace(entry, is_buffer=True)
        for key, entry in table.items()
        if isinstance(entry, TensorEntry) and key in keys
    }


def _quick_digests(flat: FlatState, keys: Iterable[Key]) -> dict[Key, bytes]:
    """Hashes tensors. Weights and moments are large and change all over, so a sample serves."""
    trained = set(flat.trained)
    tensors = {key: flat.tensors[key] for key in keys}
    sampled = {key: tensor for key, tensor in tensors.items() if key in trained}
    hashed = {key: tensor for key, tensor in tensors.items() if key not in trained}
    return summaries_of(sampled, hashed)
