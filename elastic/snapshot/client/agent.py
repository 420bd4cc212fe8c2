"""A worker's connection to its node's agent, with a method for each request."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self

from elastic.concurrency.threads import in_thread
from elastic.errors import TrainingError
from elastic.net.address import AgentAddress
from elastic.net.rpc import ProtocolError
from elastic.snapshot.config import RecoveryConfig
from elastic.snapshot.metadata import PartMetadata, SnapshotId, SnapshotStep
from elastic.snapshot.protocol import messages
from elastic.snapshot.protocol.channel import Channel, expect
from elastic.snapshot.protocol.messages import AgentStatus, NodeInfo, Push, RunIdentity

log = logging.getLogger(__name__)


class BufferGrant(NamedTuple):
    """A buffer of the agent's for a worker to write its part into."""

    # None if the agent has no memory for one.
    number: int | None
    # Its file, unless the worker has it mapped already. The caller closes it.
    fd: int | None
    # Those of the worker's mapped buffers that still exist.
    kept: Sequence[int]


class AgentClient:
    """A worker's requests. Methods raise `OSError`.

    One thread may use it at a time, and a second may `seal`.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @classmethod
    def connect(cls, socket_name: str) -> Self:
        return cls(Channel.to_agent(socket_name))

    def close(self) -> None:
        self._channel.close()

    # Starting

    def run_identity(self, known_id: str | None = None) -> RunIdentity:
        """Asks for the run's id. `known_id` tells the agent which one the folder has."""
        return self._channel.call(messages.GetRunIdentity(known_id), RunIdentity)

    def join(self) -> NodeInfo:
        """Asks what this node holds. Raises `TrainingError` if the agent is of another release."""
        self._channel.send(messages.Join(messages.PROTOCOL_VERSION))
        try:
            reply = self._channel.receive()
        except (ConnectionResetError, ProtocolError):
            # An agent that cannot read the request hangs up.
            raise TrainingError(messages.OTHER_RELEASE) from None
        if isinstance(reply, messages.VersionMismatch):
            raise TrainingError(messages.OTHER_RELEASE)
        return expect(reply, NodeInfo)

    def report_restored(
        self,
        *,
        peers: Sequence[AgentAddress],
        config: RecoveryConfig,
        committed: tuple[SnapshotId, int],
        snapshot: SnapshotId | None,
        checkpoint: str | None,
        step: int | None,
        owed: tuple[SnapshotId, int] | None,
    ) -> None:
        """Says what the generation starts from: a snapshot, a checkpoint or neither.

        `committed` is the newest snapshot known to have been whole, and `owed` one that this agent
        must still write a checkpoint of. Each comes with its step.
        """
        restored = messages.Restored(
            peers=peers,
            config=config,
            committed=SnapshotStep(*committed),
            snapshot=snapshot,
            checkpoint=checkpoint,
            step=step,
            owed=SnapshotStep(*owed) if owed else None,
        )
        self._channel.send(restored)

    # The loop

    def begin_loop(self) -> None:
        """Says that this worker can now stop between steps, if it is asked to."""
        self._channel.send(messages.BeginLoop())

    def skip_to_loop(self, loop: int) -> None:
        """Says that the saved state belongs to that later loop, which the script must reach."""
        self._channel.send(messages.SkipToLoop(loop))

    def end_loop(self, left_in: int | None = None) -> None:
        """Says that the loop is over. `left_in` is the step that `break` or an error has ended."""
        self._channel.send(messages.EndLoop(left_in))

    def status(self, *, wait_for_replication: bool, step_time: float, pause: float) -> AgentStatus:
        """Asks between two steps. `pause` is the seconds for which a snapshot stalls training."""
        request = messages.GetStatus(wait_for_replication, step_time, pause)
        return self._channel.call(request, AgentStatus)

    def wait_for_release(self, *, is_signalled: bool, all_leave: bool) -> bool:
        """Waits, after the last snapshot, until the agent lets this worker exit.

        Returns False if the worker has had a signal and the agent wants no stop.
        """
        # An exit that the agent has not asked for is a failure. It has the deadlines.
        self._channel.connection.socket.settimeout(None)
        request = messages.WaitForRelease(is_signalled, all_leave)
        return self._channel.call(request, messages.Release).is_released

    def say(self, text: str) -> None:
        """Has the launcher print a line for the user."""
        self._channel.send(messages.Say(text))

    # Snapshots

    def acquire_buffer(
        self, *, rank: int, size: int, mapped: list[int], base: SnapshotId | None
    ) -> BufferGrant:
        """Gets a buffer for this rank's next part, and gives up its last one if not committed."""
        request = messages.AcquireBuffer(rank=rank, size=size, mapped=mapped, base=base)
        reply = self._channel.call(request, messages.BufferAcquired)
        is_new = reply.number is not None and reply.number not in mapped
        fd = self._channel.connection.receive_file() if is_new else None
        return BufferGrant(reply.number, fd, reply.kept)

    def seal(self, part: PartMetadata, receivers: Sequence[AgentAddress]) -> None:
        """Says that the buffer now holds that part, which the agent copies to `receivers`."""
        self._channel.send(messages.Seal(part, receivers))

    def discard(self, rank: int) -> None:
        """Gives up this rank's part of a snapshot that is not committed."""
        self._channel.send(messages.Discard(rank))

    def commit(
        self, snapshot: SnapshotId, *, step: int, taken_at: float | None, leads: bool, to_save: bool
    ) -> None:
        """Says that every part is in place. The agent of the rank that `leads` saves it, if due."""
        self._channel.send(
            messages.Commit(snapshot, step=step, taken_at=taken_at, leads=leads, to_save=to_save)
        )

    def hand_over(self, rank: int, snapshots: Sequence[SnapshotId], receiver: AgentAddress) -> None:
        """Moves that rank's parts of those snapshots, and of their frozen weights, and waits."""
        self._channel.call(messages.HandOver(rank, snapshots, receiver), messages.Done)

    def report_state_size(self, state_bytes: int, nodes: int) -> None:
        """Lets the agent warn if a rescue checkpoint of that size would not fit."""
        self._channel.send(messages.StateSize(state_bytes, nodes))

    def report_snapshots_off(self) -> None:
        """Says that training goes on with neither snapshots nor --checkpoint-dir."""
        self._channel.send(messages.SnapshotsOff())

    # Checkpoints

    def wait_for_saves(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the checkpoints that this agent is writing."""
        self._channel.call(messages.WaitForSaves(timeout), messages.Done)

    def report_checkpoint(self, step: int, path: str) -> None:
        """Says that the workers have written a checkpoint themselves."""
        self._channel.send(messages.CheckpointWritten(step, path))


def subscribe(socket_name: str, on_push: Callable[[Push], None]) -> Future[None]:
    """Calls `on_push`, on a thread, with each message that the agent pushes from now on.

    Pushes have a connection of their own, so they reach a worker that is stuck in a collective,
    and no request waits for a thread switch. The future ends when the agent has gone.
    """
    channel = Channel.to_agent(socket_name)
    channel.call(messages.Subscribe(), messages.Done)
    channel.connection.socket.settimeout(None)

    def listen() -> None:
        with contextlib.closing(channel):
            while True:
                try:
                    push = expect(channel.receive(), Push)
                except OSError as error:
                    log.debug("no more pushes from the agent: %s", error)
                    return
                on_push(push)

    return in_thread(listen, name="agent pushes")
