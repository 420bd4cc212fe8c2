"""Nodes that reach etcd, and not a host that keeps renewing its lease.

Either they are cut off or the host is. They take the job only if the host cannot form a
generation and they are enough for one, so that no stray node can depose a host that works.
"""

import math
import time

from elastic.rendezvous import stored
from elastic.rendezvous.etcd.client import Etcd, Put
from elastic.rendezvous.etcd.tenure import Keys
from elastic.rendezvous.messages import JobSpec, Record, Work

# In heartbeat timeouts. Longer than a new host needs to give up on nodes, and form a generation.
_PATIENCE = 2


def is_deserted(record: Record) -> bool:
    """The host has lost every member, and must wait out the grace period unless one reports."""
    generation = None if record.settled or record.halt is None else record.generation
    return generation is not None and len(record.gone_seats) == generation.nodes


def would_do_better(record: Record, work: Work | None) -> bool:
    """Whether a node with this work could end the wait of the host that wrote `record`."""
    if record.generation and is_deserted(record):
        # Only a member can say that it has stopped. A spare would begin the same wait anew.
        return work is not None and work.ticket == record.generation.ticket
    return record.short_of_nodes


class Stranded:
    def __init__(self, etcd: Etcd, keys: Keys, job: str, spec: JobSpec, node_id: str) -> None:
        self._etcd, self._keys = etcd, keys
        self._job, self._spec, self._node_id = job, spec, node_id
        self._term = 0
        self._due = math.inf

    def reached(self) -> None:
        self._term = 0

    async def may_take_over(self, term: int, work: Work | None) -> bool:
        """Call after each failure to reach the host whose election key has the revision `term`."""
        now, timeout = time.monotonic(), self._spec.heartbeat_timeout
        if term != self._term:
            self._term, self._due = term, now + _PATIENCE * timeout
        if now < self._due:
            return False
        self._due = now + timeout

        entry, _ = await self._etcd.get(self._keys.record(self._job))
        if entry is None:
            return False
        record = stored.load_job(f"etcd key {entry.key}", entry.value, None).record
        if not (record.short_of_nodes or is_deserted(record)):
            return False
        folder = f"{self._keys.stranded}{term}/"
        lease = await self._etcd.grant(_PATIENCE * timeout + 5)
        await self._etcd.commit({}, [Put(folder + self._node_id, stored.dump_mark(), lease)])
        needed = record.resized.min_nodes if record.resized else self._spec.min_nodes
        return would_do_better(record, work) and await self._etcd.count(folder) >= needed
