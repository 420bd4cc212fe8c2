"""Serves one connection to the agent, from a worker, a checkpoint writer or another agent."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from elastic import descriptors
from elastic.concurrency.threads import SerialExecutor
from elastic.net.rpc import SIGN_OF_LIFE_INTERVAL, SILENCE_TIMEOUT, ProtocolError, RpcRefusedError
from elastic.net.security import SettingsError
from elastic.snapshot.metadata import Inventory, SnapshotId, SnapshotStep
from elastic.snapshot.protocol import messages
from elastic.snapshot.protocol.channel import Channel
from elastic.snapshot.protocol.messages import Done, Message, Refusal
from elastic.snapshot.server.buffer_pool import Buffer, ShortOfMemoryError
from elastic.snapshot.server.node_state import NodeState
from elastic.snapshot.server.replicator import ReplicationResult, Replicator

log = logging.getLogger(__name__)

# By the type of request. A handler returns the reply, or None if it has none or has sent it.
_Handlers = dict[type[Message], Callable[[Any], Message | None]]


class RequestHandler:
    """Runs on its connection's thread, which alone touches its fields."""

    def __init__(self, node: NodeState, channel: Channel) -> None:
        self._node = node
        self._pool = node.pool
        # That of the time of connecting, so a worker that lingers cannot disturb its successors.
        self._group = node.group
        self._channel = channel
        self._connection = channel.connection
        # The parts that the client is reading, by snapshot and rank, and the buffer it is filling.
        self._opened: dict[tuple[SnapshotId, int], Buffer] = {}
        self._acquired: Buffer | None = None
        self._replicator = Replicator(node.pool, node.config.security)
        # Of the worker's last part, and how long the last that has succeeded took.
        self._replication = _completed(ReplicationResult())
        self._replication_seconds = 0.0

    def serve(self) -> None:
        """Answers requests until the connection ends, which it does with an `OSError`."""
        handlers = self._peer_handlers()
        if self._connection.is_local:
            handlers |= self._worker_handlers()
        try:
            while True:
                request = self._channel.receive()
                handler = handlers.get(type(request))
                if handler is None:
                    raise ProtocolError(f"it may not send {type(request).__name__}")
                reply = handler(request)
                if reply is not None:
                    self._channel.send(reply)
        finally:
            self._clean_up()

    def _worker_handlers(self) -> _Handlers:
        """Lists the requests that only a process of this node may make."""
        return {
            messages.Join: self._on_join,
            messages.GetRunIdentity: self._on_get_run_identity,
            messages.Restored: self._on_restored,
            messages.BeginLoop: lambda _: self._group.begin_loop(self),
            messages.SkipToLoop: lambda request: self._group.skip_to_loop(request.loop),
            messages.EndLoop: self._on_end_loop,
            messages.GetStatus: self._on_get_status,
            messages.WaitForRelease: self._on_wait_for_release,
            messages.Say: lambda request: self._node.bridge.say(request.text),
            messages.Subscribe: self._on_subscribe,
            messages.AcquireBuffer: self._on_acquire_buffer,
            messages.Seal: self._on_seal,
            messages.Discard: lambda request: self._discard(request.rank),
            messages.Commit: self._on_commit,
            messages.HandOver: self._on_hand_over,
            messages.StateSize: self._on_state_size,
            messages.SnapshotsOff: self._on_snapshots_off,
            messages.WaitForSaves: self._on_wait_for_saves,
            messages.CheckpointWritten: self._node.on_checkpoint_written,
        }

    def _peer_handlers(self) -> _Handlers:
        """Lists the requests that anyone who has been let in may make."""
        return {
            messages.GetInventory: self._on_get_inventory,
            messages.OpenPart: self._on_open_part,
            messages.ReadPart: self._on_read_part,
            messages.CopyPart: self._on_copy_part,
            messages.Superseded: lambda request: self._pool.commit(*request.committed),
            messages.SaveLast: self._on_save_last,
            messages.SaveEnded: self._node.checkpointer.on_save_ended,
            messages.WriteShare: self._on_write_share,
            messages.RescueRequest: self._on_rescue_request,
            messages.RescueOutcome: self._node.rescuer.on_outcome,
        }

    def _clean_up(self) -> None:
        for buffer in self._opened.values():
            self._pool.release(buffer)
        if self._acquired and self._connection.is_local:
            # A dead worker's device may go on writing to it for a moment.
            self._pool.retire(self._acquired)
        else:
            self._release_acquired()
        self._replicator.close()
        self._group.unsubscribe(self)
        if self._group.is_in_loop(self):
            self._on_end_loop(messages.EndLoop(left_in=None))

    # A worker's start

    def _on_join(self, request: messages.Join) -> Message:
        if request.protocol_version != messages.PROTOCOL_VERSION:
            return messages.VersionMismatch()
        node = self._node
        group = self._group
        try:
            node.peers.own = node.rpc_server.open_port(group.address)
        except (OSError, SettingsError) as error:
            return Refusal(f"the launcher cannot open a port for snapshots: {error}")
        return messages.NodeInfo(
            run=group.run,
            config=node.checkpointer.recovery,
            rescue_folders=node.rescuer.folders,
            first_rank=group.first_rank,
            inventory=node.inventory(),
            holders=node.peers.holders,
            had_stepped=group.had_stepped,
            had_snapshot=group.had_snapshot,
            reached=group.reached,
            location=node.config.location,
        )

    def _on_get_run_identity(self, request: messages.GetRunIdentity) -> messages.RunIdentity:
        node = self._node
        if request.known_id:
            node.known_run_id = request.known_id
        return messages.RunIdentity(
            directory=node.config.recovery.directory,
            run_id=node.run_id(),
            known_id=node.known_run_id,
            had_snapshot=self._group.had_snapshot,
            launch=node.group.run,
            is_late_node=not node.group.is_first_node,
            record=node.group.record,
            has_resume_from=node.config.recovery.resume_from is not None,
        )

    def _on_restored(self, restored: messages.Restored) -> None:
        node = self._node
        generation = self._group.generation
        self._group.note_restored()
        # At the end every node may ask this one for the last checkpoint.
        descriptors.make_room_for(len(restored.peers))
        node.checkpointer.adopt_config(restored.config)
        node.peers.set_generation(generation, restored.peers)
        self._pool.commit(*restored.committed)
        self._pool.drop_unrestored(generation, restored.snapshot)
        if restored.owed:
            node.checkpointer.enqueue(restored.owed)
        if restored.checkpoint and node.rescuer.folder_of(restored.checkpoint):
            node.rescuer.note_used_by_workers()
        if restored.step is not None:
            node.event(
                "resume",
                f"resume/{generation}",
                generation=generation,
                step=restored.step,
                source=restored.checkpoint or "memory",
            )

    # A worker's loop

    def _on_end_loop(self, request: messages.EndLoop) -> None:
        self._group.end_loop(self, request.left_in)
        self._node.bridge.wake()

    def _on_get_status(self, request: messages.GetStatus) -> messages.AgentStatus:
        node = self._node
        if request.wait_for_replication:
            self._replication.result()
        is_pending = not self._replication.done()
        replication = ReplicationResult() if is_pending else self._replication.result()
        if replication.seconds:
            self._replication_seconds = replication.seconds

        previous_step_time = self._group.record_step_time(request.step_time)
        # The first step is often far slower than the rest.
        step_time = min(request.step_time, previous_step_time)
        node.check_shutdown_timeout(step_time, request.pause + self._replication_seconds)

        stop = self._group.stop_wanted
        return messages.AgentStatus(
            stop=stop,
            leaving=stop and node.is_leaving,
            replication_pending=is_pending,
            replication_failed=bool(replication.error),
            short_of_memory=replication.is_short_of_memory,
            saving=node.checkpointer.is_saving,
            snapshot_cost=2 * replication.cpu_seconds,
            failure_rate=node.failure_rate.rate(time.monotonic()),
        )

    def _on_wait_for_release(self, request: messages.WaitForRelease) -> messages.Release:
        self._group.note_waiting(self, all_leave=request.all_leave)
        self._node.bridge.wake()
        is_released = self._group.wait_for_release(is_signalled=request.is_signalled)
        return messages.Release(is_released)

    def _on_subscribe(self, _: messages.Subscribe) -> None:
        # The event loop must not wait for a worker that does not read.
        sender = SerialExecutor("pushes")

        def send(message: Message) -> None:
            # If it fails the worker has gone, and `serve` ends too.
            sender.submit(lambda: self._channel.send(message))

        # The reply comes before any push, and only once no push can be missed.
        subscribed = Future[None]()
        sender.submit(subscribed.result)
        send(Done())
        self._group.subscribe(self, send)
        subscribed.set_result(None)

    # A worker's snapshots

    def _on_acquire_buffer(self, request: messages.AcquireBuffer) -> None:
        self._discard(request.rank, request.base)
        buffer = self._acquire(request.size, request.mapped)
        kept = self._pool.existing(request.mapped)
        if buffer is None:
            self._replication = _completed(ReplicationResult(is_short_of_memory=True))
            self._channel.send(messages.BufferAcquired(None, kept))
            return
        self._channel.send(messages.BufferAcquired(buffer.number, kept))
        if buffer.number not in request.mapped:
            self._connection.send_file(buffer.fd)

    def _on_seal(self, request: messages.Seal) -> None:
        if self._acquired is None:
            raise ProtocolError("it has sealed a part, and acquired no buffer")
        self._pool.put(request.part, self._acquired)
        self._acquired = None
        if request.receivers:
            copy = request.part._replace(is_copy=True)
            self._replication = self._replicator.send(copy, request.receivers)

    def _on_commit(self, commit: messages.Commit) -> None:
        node = self._node
        generation = commit.snapshot.generation
        committed = SnapshotStep(commit.snapshot, commit.step)
        self._pool.commit(*committed)
        node.bridge.report_trained(generation, commit.step, commit.taken_at)
        if commit.leads:
            # Those that are spares now have been keeping their parts for us.
            outsiders = node.peers.take_outsiders(generation)
            if outsiders:
                superseded = messages.Superseded(committed)
                node.bridge.in_background(lambda: node.peers.notify_all(outsiders, superseded))
        # On rank 0's node, another rank's commit may come before the one that needs them.
        if commit.leads or node.group.first_rank:
            node.peers.forget_before(generation)
        if commit.leads and commit.to_save:
            node.checkpointer.enqueue(committed)

    def _on_hand_over(self, request: messages.HandOver) -> Done:
        own = [part for part in self._pool.parts() if part.rank == request.rank]
        own = [part for part in own if not part.is_copy]
        bases = {part.base for part in own if part.snapshot in request.snapshots}
        # Frozen weights last, since the receiver keeps them only for a part that it has.
        for part in sorted(own, key=lambda part: part.is_base):
            if part.snapshot in request.snapshots or part.snapshot in bases:
                self._replicator.send(part, [request.receiver]).result()
        return Done()

    def _on_state_size(self, request: messages.StateSize) -> None:
        rescuer = self._node.rescuer
        if rescuer.folders and not self._node.directory:
            self._node.advise(
                "rescue fit", lambda: rescuer.check_fit(request.state_bytes, request.nodes)
            )

    def _on_snapshots_off(self, _: messages.SnapshotsOff) -> None:
        node = self._node
        # With nothing to show for it, so that a restart is known to have lost it.
        node.bridge.report_trained(node.group.generation, step=0, taken_at=None)
        node.rescuer.note_used_by_workers()

    def _on_wait_for_saves(self, request: messages.WaitForSaves) -> Done:
        self._node.checkpointer.wait_for_saves(request.timeout)
        return Done()

    def _discard(self, rank: int, base: SnapshotId | None = None) -> None:
        self._release_acquired()
        self._pool.abandon(self._group.generation, rank, base)

    def _acquire(self, size: int, preferred: Sequence[int] = ()) -> Buffer | None:
        """Acquires the buffer that the client is to fill. Returns None if memory is short."""
        try:
            self._acquired = self._pool.acquire(size, preferred)
        except ShortOfMemoryError as error:
            self._node.bridge.say_once("memory", f"this node has no memory for a snapshot: {error}")
        return self._acquired

    def _release_acquired(self) -> None:
        if self._acquired:
            self._pool.release(self._acquired)
        self._acquired = None

    # Reading and copying parts

    def _on_get_inventory(self, _: messages.GetInventory) -> Inventory:
        return self._node.inventory()

    def _on_open_part(self, request: messages.OpenPart) -> None:
        key = request.snapshot, request.rank
        if key not in self._opened:
            try:
                self._opened[key] = self._pool.open(*key)
            except KeyError:
                self._channel.send(messages.PartOpened(is_here=False))
                return
        self._channel.send(messages.PartOpened(is_here=True))
        if self._connection.is_local:
            self._connection.send_file(self._opened[key].fd)

    def _on_read_part(self, request: messages.ReadPart) -> None:
        buffer = self._opened.get((request.snapshot, request.rank))
        stop = request.start + request.size
        if buffer is None or stop > buffer.capacity:
            raise ProtocolError("it reads outside the parts that it has opened")
        self._channel.send(Done())
        self._connection.write(buffer.view[request.start : stop])

    def _on_copy_part(self, request: messages.CopyPart) -> Message:
        part = request.part
        generation = part.snapshot.generation
        size = part.size - part.first_byte
        if size < 0:
            raise ProtocolError("its part ends before it begins")
        if generation != self._node.group.generation:
            return Refusal("it has gone on to another generation")
        self._pool.commit(*request.committed)
        self._release_acquired()
        self._pool.abandon(generation, part.rank, part.base)
        buffer = self._acquire(size)
        if buffer is None:
            return messages.CopyAccepted(has_memory=False)
        self._channel.send(messages.CopyAccepted(has_memory=True))
        self._connection.socket.settimeout(SILENCE_TIMEOUT)
        self._connection.read_into(buffer.view[:size])
        self._connection.socket.settimeout(None)
        self._pool.put(part, buffer)
        self._acquired = None
        return Done()

    # Checkpoints

    def _on_save_last(self, request: messages.SaveLast) -> None:
        checkpointer = self._node.checkpointer
        self._reply_slowly(
            lambda: messages.SaveOutcome(checkpointer.save_for_exit(request.snapshot))
        )

    def _on_write_share(self, share: messages.WriteShare) -> None:
        checkpointer = self._node.checkpointer
        # Another node cannot choose where this one writes, but among its own folders.
        folder = self._node.rescuer.folder_of(share.target)
        self._reply_slowly(
            lambda: checkpointer.run_writer(share.snapshot, share=share, rescue_folder=folder)
        )

    def _on_rescue_request(self, request: messages.RescueRequest) -> None:
        self._reply_slowly(lambda: self._node.rescuer.lead(request))

    def _reply_slowly(self, work: Callable[[], Message]) -> None:
        """Replies with what `work` returns, and sends heartbeats meanwhile."""

        def reply() -> None:
            future = self._node.bridge.in_background(work)
            while not wait([future], SIGN_OF_LIFE_INTERVAL).done:
                self._channel.send(messages.Heartbeat())
            try:
                outcome = future.result()
            except RpcRefusedError as error:
                outcome = Refusal(str(error))
            self._channel.send(outcome)

        # So that this agent does not exit before the reply has left.
        self._node.checkpointer.run_as_save(reply).result()


def _completed(result: ReplicationResult) -> Future[ReplicationResult]:
    future = Future[ReplicationResult]()
    future.set_result(result)
    return future
