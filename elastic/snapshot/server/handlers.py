"""One connection to the agent's snapshots, from a worker, a scribe or another agent."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from elastic import descriptors
from elastic.net.rpc import (
    SIGN_OF_LIFE_INTERVAL,
    SILENCE_TIMEOUT,
    AgentAddress,
    Message,
    RpcConnection,
)
from elastic.snapshot.config import RecoveryConfig
from elastic.snapshot.metadata import PROTOCOL_VERSION, PartMetadata, SnapshotId
from elastic.snapshot.server.buffer_pool import Buffer, ShortOfMemoryError
from elastic.snapshot.server.replicator import ReplicationResult, Replicator

if TYPE_CHECKING:
    from elastic.snapshot.server.server import SnapshotServer

_FROM_ANYONE = (
    *("list", "open", "read", "copy", "superseded", "save", "write", "saved"),
    *("rescue", "rescued"),
)
_FROM_WORKERS = (
    *("sized", "hand_over"),
    *("join", "restored", "begin", "status", "borrow", "seal", "commit", "stored"),
    *("unkept", "say", "park", "skip", "end", "introduce", "discard", "await_saves"),
)
# A scheduler that signals every process gets to the agent well within this.
_SIGNAL_SPREAD = 2.0


@dataclass
class WorkerGroupState:
    """One generation's workers on this node."""

    generation: int
    first_rank: int
    address: str
    run: str
    had_stepped: bool = False
    had_snapshot: bool = False
    # As a page has it.
    reached: int = 0
    # Those in a loop of `job.steps`, and those of them that wait to be told to exit.
    looping: set["RequestHandler"] = field(default_factory=set)
    parked: set["RequestHandler"] = field(default_factory=set)
    # How often one has left a loop.
    ends: int = 0
    # The step in which the last loop was left, and the later loop that has yet to be restored.
    left_in: int | None = None
    skips_to: int | None = None
    stop_wanted: bool = False
    all_leave: bool = False
    # When a hand-over can no longer succeed, since another worker has gone.
    hopeless_at: float = math.inf
    released: threading.Event = field(default_factory=threading.Event)
    step_time: float = 0.0


class RequestHandler:
    def __init__(self, depot: "SnapshotServer", line: RpcConnection) -> None:
        self._depot = depot
        self._line = line
        self._shelf = depot.shelf
        self._shift = depot.shift
        self._opened: dict[tuple[SnapshotId, int], Buffer] = {}
        self._borrowed: Buffer | None = None
        self._courier: Replicator | None = None
        self._delivery = _done(ReplicationResult())
        self._hand_over = 0.0

    def serve(self) -> None:
        allowed = _FROM_ANYONE + _FROM_WORKERS * self._line.is_local
        try:
            while (request := (fields := self._line.receive()).pop("request")) in allowed:
                if (answer := getattr(self, f"_on_{request}")(**fields)) is not None:
                    self._line.send(answer)
        finally:
            for buffer in filter(None, [*self._opened.values(), self._borrowed]):
                self._shelf.release(buffer)
            if self._courier:
                self._courier.close()
            if self in self._shift.looping:
                self._on_end()

    # A worker's loop

    def _on_introduce(self, known_id: str | None = None) -> Message:
        """`run_id` is for a folder that has none yet. A worker tells the one that it has found."""
        self._depot.known_run_id = known_id or self._depot.known_run_id
        return {
            "directory": self._depot.config.recovery.directory,
            "run_id": self._depot.run_id(),
            "known_id": self._depot.known_run_id,
            "had_snapshot": self._shift.had_snapshot,
        }

    def _on_join(self) -> Message:
        depot = self._depot
        shift = self._shift
        depot.contact = depot.doors.contact_at(shift.address)
        return {
            "id": depot.contact.id,
            "first_rank": shift.first_rank,
            "run": shift.run,
            "policy": dataclasses.asdict(depot.saver.policy),
            "inventory": depot.inventory(),
            "holders": depot.holders,
            "had_stepped": shift.had_stepped,
            "had_snapshot": shift.had_snapshot,
            "reached": shift.reached,
            "rescue_folders": depot.rescuer.folders,
            "dialect": PROTOCOL_VERSION,
        }

    def _on_restored(
        self,
        peers: list[Any],
        policy: Message,
        committed: Any,
        name: Any,
        step: int | None,
        checkpoint: str | None,
        owed: Any,
    ) -> None:
        depot = self._depot
        generation = self._shift.generation
        self._shift.skips_to = None
        # At the end every node may ask this one for the last checkpoint.
        descriptors.make_room_for(len(peers))
        if policy["directory"] and not depot.saver.policy.directory:
            depot.saver.policy = RecoveryConfig(**policy)
        depot.peers = depot.peers | {generation: [AgentAddress(*peer) for peer in peers]}
        self._shelf.commit(SnapshotId(*committed[0]), committed[1])
        self._shelf.settle(generation, name and SnapshotId(*name))
        if owed:
            depot.begin_saving(SnapshotId(*owed[0]), owed[1])
        if checkpoint and depot.rescuer.folder_of(checkpoint):
            depot.rescuer.may_exist = True
        if step is not None:
            fields = {"generation": generation, "step": step, "source": checkpoint or "memory"}
            depot.event("resume", f"resume/{generation}", **fields)

    def _on_begin(self) -> None:
        self._shift.left_in = None
        self._shift.looping.add(self)

    def _on_status(self, waits: bool, step_time: float, pause: float) -> Message:
        depot = self._depot
        shift = self._shift
        is_done = self._delivery.done() or (waits and bool(self._delivery.result()))
        delivery = self._delivery.result() if is_done else ReplicationResult()
        self._hand_over = delivery.seconds or self._hand_over
        # The first step is often far slower than the rest.
        depot.check_grace(min(step_time, shift.step_time), pause + self._hand_over)
        shift.step_time = step_time
        return {
            "stop": shift.stop_wanted,
            "leaving": depot.is_leaving and shift.stop_wanted,
            "pending": not is_done,
            "failed": bool(delivery.trouble),
            "short": delivery.is_short_of_memory,
            "saving": depot.is_saving,
            "snapshot_cost": 2 * delivery.work,
            "failure_rate": depot.setbacks.rate(time.monotonic()),
        }

    def _on_borrow(self, rank: int, size: int, mapped: list[int], base: Any) -> None:
        self._on_discard(rank, base)
        self._borrowed = buffer = self._lend(size, mapped)
        if buffer is None:
            self._delivery = _done(ReplicationResult(is_short_of_memory=True))
        self._line.send({"buffer": buffer and buffer.number, "kept": self._shelf.existing(mapped)})
        if buffer and buffer.number not in mapped:
            self._line.send_file(buffer.fd)

    def _on_discard(self, rank: int, base: Any = None) -> None:
        if self._borrowed:
            self._shelf.release(self._borrowed)
        self._borrowed = None
        self._shelf.abandon(self._shift.generation, rank, base and SnapshotId(*base))

    def _on_await_saves(self, timeout: float) -> Message:
        self._depot.await_saves(timeout)
        return {}

    def _on_seal(self, label: list[Any], receivers: list[Any]) -> None:
        sealed = PartMetadata.read(label)
        buffer = self._borrowed
        self._borrowed = None
        if buffer is None:
            raise ValueError("nothing was borrowed")
        self._shelf.put(sealed, buffer)
        if receivers:
            self._delivery = self._send(sealed, [AgentAddress(*it) for it in receivers])

    def _on_hand_over(self, rank: int, names: list[Any], receiver: list[Any]) -> Message:
        """Moves that rank's parts of those snapshots, and of their frozen weights."""
        own = {it.snapshot: it for it in self._shelf.labels() if it.rank == rank and not it.is_copy}
        wanted = {SnapshotId(*name) for name in names if name} & own.keys()
        bases = {own[name].base for name in wanted}
        # Frozen weights last, since the receiver keeps them only for a part that it has.
        for label in sorted(own.values(), key=lambda label: label.is_base):
            if label.snapshot in wanted | bases:
                self._send(label, [AgentAddress(*receiver)], is_whole=True).result()
        return {}

    def _send(
        self, label: PartMetadata, receivers: list[AgentAddress], *, is_whole: bool = False
    ) -> Future[ReplicationResult]:
        self._courier = self._courier or Replicator(self._shelf, self._depot.config.security)
        return self._courier.send(label._replace(is_copy=not is_whole), receivers)

    def _on_commit(
        self, name: Any, step: int, taken: float | None, leads: bool, to_save: bool
    ) -> None:
        self._depot.commit(SnapshotId(*name), step, taken, leads)
        if leads and to_save:
            self._depot.begin_saving(SnapshotId(*name), step)

    def _on_stored(self, step: int, path: str) -> None:
        self._depot.stored(step, path)

    def _on_sized(self, state_bytes: int, nodes: int) -> None:
        self._depot.check_rescue_fits(state_bytes, nodes)

    def _on_unkept(self) -> None:
        self._depot.note_training()

    def _on_say(self, text: str) -> None:
        self._depot.say(text)

    def _on_park(self, is_signalled: bool, all_leave: bool) -> Message:
        shift = self._shift
        shift.all_leave = all_leave
        shift.parked.add(self)
        self._depot.notify()
        shift.released.wait(_SIGNAL_SPREAD if is_signalled else None)
        return {"is_released": shift.stop_wanted and shift.released.wait()}

    def _on_skip(self, to: int) -> None:
        self._shift.skips_to = to

    def _on_end(self, left_in: int | None = None) -> None:
        self._shift.left_in = left_in
        self._shift.looping.discard(self)
        self._shift.ends += 1
        self._depot.notify()

    # Reading

    def _on_list(self) -> Message:
        return {"inventory": self._depot.inventory()}

    def _on_open(self, name: Any, rank: int) -> None:
        part = SnapshotId(*name), rank
        try:
            buffer = self._opened[part] = self._opened.get(part) or self._shelf.open(*part)
        except KeyError:
            self._line.send({"is_here": False})
            return
        self._line.send({"is_here": True})
        if self._line.is_local:
            self._line.send_file(buffer.fd)

    def _on_read(self, name: Any, rank: int, start: int, size: int) -> None:
        view = self._opened[SnapshotId(*name), rank].view
        if not 0 <= start <= start + size <= len(view):
            raise ValueError("past the end of the part")
        self._line.send({})
        self._line.write(view[start : start + size])

    # Other agents

    def _on_copy(self, label: list[Any], committed: Any) -> Message:
        copy = PartMetadata.read(label)
        line = self._line
        if copy.snapshot.generation != self._depot.shift.generation:
            return {"error": "it has gone on to another generation"}
        self._shelf.commit(SnapshotId(*committed[0]), committed[1])
        self._shelf.abandon(copy.snapshot.generation, copy.rank, copy.base)
        self._borrowed = buffer = self._lend(size := copy.size - copy.origin, [])
        if buffer is None:
            return {"is_short": True}
        line.send({"is_short": False})
        line.socket.settimeout(SILENCE_TIMEOUT)
        line.read_into(buffer.view[:size])
        line.socket.settimeout(None)
        self._borrowed = None
        self._shelf.put(copy, buffer)
        return {}

    def _on_superseded(self, name: Any, step: int) -> None:
        self._shelf.commit(SnapshotId(*name), step)

    def _on_save(self, name: Any) -> None:
        depot = self._depot
        wanted = SnapshotId(*name)
        others = depot.others(wanted.generation)
        self._answer_in_time(lambda: {"trouble": depot.saver.grant(wanted, others)})

    def _on_rescue(self, name: Any, asker: str, is_over: bool, troubles: Any = ()) -> None:
        rescuer = self._depot.rescuer
        wanted = SnapshotId(*name)
        peers = self._depot.peers.get(wanted.generation, [])
        own = self._depot.contact.id
        self._answer_in_time(
            lambda: rescuer.lead(
                wanted, peers=peers, own=own, asker=asker, is_over=is_over, troubles=troubles
            )
        )

    def _on_rescued(self, **outcome: Any) -> None:
        self._depot.rescuer.hear(**outcome)

    def _on_write(self, name: Any, ranks: Any, draft: Any, inventories: Any, target: str) -> None:
        """`target` only chooses among this node's own folders."""
        rescue_folder = self._depot.rescuer.folder_of(target)
        task = {"name": name, "ranks": ranks, "draft": draft, "inventories": inventories}
        self._answer_in_time(lambda: self._depot.saver.run_scribe(task, rescue_folder))

    def _on_saved(self, name: Any, is_stored: bool, seconds: float) -> None:
        self._depot.saver.hear(SnapshotId(*name), is_stored, float(seconds))

    def _answer_in_time(self, work: Callable[[], Message]) -> None:
        """With signs of life meanwhile, which tell slow storage from a lost node."""
        depot = self._depot

        def attend() -> None:
            future = depot.in_background(work)
            while not wait([future], SIGN_OF_LIFE_INTERVAL).done:
                self._line.send({"is_working": True})
            self._line.send(future.result())

        depot.while_saving(attend).result()

    def _lend(self, size: int, preferred: list[int]) -> Buffer | None:
        try:
            return self._shelf.lend(size, preferred)
        except ShortOfMemoryError as error:
            self._depot.say(f"this node has no memory for a snapshot: {error}", once_for="memory")
            return None


def _done(delivery: ReplicationResult) -> Future[ReplicationResult]:
    future = Future[ReplicationResult]()
    future.set_result(delivery)
    return future
