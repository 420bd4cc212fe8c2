"""Having checkpoints written from snapshots, in a child process, so that the agent stays light."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from elastic.net.rpc import SHORT_CONNECT_TIMEOUT, AgentAddress, Message, RpcRefusedError, dial_peer
from elastic.snapshot.metadata import NO_SNAPSHOT, SnapshotId
from elastic.snapshot.server.buffer_pool import BufferPool
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.writer_process import WriterProcess, stall_limit

_TOLD_AT_ONCE = 64


class Checkpointer:
    """Its methods block."""

    def __init__(
        self,
        config: ServerConfig,
        shelf: BufferPool,
        agent: str,
        on_saved: Callable[[int, str], None],
    ) -> None:
        self._config = config
        self._shelf = shelf
        self._agent = agent
        self._on_saved = on_saved
        self._security = config.security
        # That of another node, once the workers have told of it, if this one names no folder.
        self.policy = config.recovery
        # How long the last one took.
        self.seconds = 0.0
        self._saved = NO_SNAPSHOT
        # The newest that nodes have asked for on their way out, and what went wrong.
        self._last_wish = NO_SNAPSHOT, ""
        self._leading = threading.Lock()
        self._wishing = threading.Lock()
        self.is_exiting = False
        self._is_closed = False
        self._scribes: set[WriterProcess] = set()

    @property
    def idle_seconds(self) -> float | None:
        """The longest that a scribe of this node has been without progress. None if none runs."""
        return max((scribe.idle_seconds for scribe in self._scribes.copy()), default=None)

    def has_saved(self, name: SnapshotId) -> bool:
        return name <= self._saved

    def lead(self, name: SnapshotId, peers: list[AgentAddress]) -> str:
        """Of the newest whole snapshot up to that one. Returns what has gone wrong."""
        with self._leading:
            if name <= self._saved:
                return ""
            began = time.monotonic()
            result = self.run_scribe({"name": name})
            if "path" in result:
                self.seconds = time.monotonic() - began
                self._on_saved(result["step"], result["path"])
            self.hear(name, "error" not in result, self.seconds)
        news = {"name": name, "is_stored": "error" not in result, "seconds": self.seconds}
        self.tell_all(peers, "saved", news)
        return str(result.get("error", ""))

    def hear(self, name: SnapshotId, is_stored: bool, seconds: float) -> None:
        self._shelf.saved(name)
        if is_stored:
            self._saved = max(self._saved, name)
            self.seconds = seconds

    def grant(self, name: SnapshotId, peers: list[AgentAddress]) -> str:
        """Every node asks when it ends, and one try serves them all."""
        with self._wishing:
            if name > self._last_wish[0]:
                self._last_wish = name, self.lead(name, peers)
            return self._last_wish[1]

    def save_last(self, name: SnapshotId, peers: list[AgentAddress], own: str) -> str:
        """The first of that snapshot's agents that is still there leads."""
        answer = self.ask_earlier(
            peers,
            own=own,
            request={"request": "save", "name": name},
            is_settled=lambda: name <= self._saved,
        )
        if answer is not None:
            return str(answer["trouble"])
        if name <= self._saved:
            return ""
        return self.grant(name, [contact for contact in peers if contact.id != own])

    def ask_earlier(
        self,
        peers: list[AgentAddress],
        *,
        own: str,
        request: Message,
        is_settled: Callable[[], bool],
    ) -> Message | None:
        """Returns the answer of the first agent before this one that gives one."""
        for contact in peers:
            if contact.id == own or is_settled():
                break
            with (
                contextlib.suppress(OSError),
                contextlib.closing(
                    dial_peer(contact, self._security, SHORT_CONNECT_TIMEOUT)
                ) as line,
            ):
                line.send(request)
                return line.outlast()
        return None

    def tell_all(self, peers: list[AgentAddress], request: str, fields: Message) -> None:
        """Several at a time, since each that has vanished takes seconds."""
        untold = iter(peers)

        def tell() -> None:
            for contact in untold:
                with (
                    contextlib.suppress(OSError),
                    contextlib.closing(
                        dial_peer(contact, self._security, SHORT_CONNECT_TIMEOUT)
                    ) as line,
                ):
                    line.tell(request, **fields)

        # Not a pool, whose threads the agent would wait for when it exits.
        threads = [threading.Thread(target=tell, daemon=True) for _ in peers[:_TOLD_AT_ONCE]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def run_scribe(
        self,
        task: Message,
        rescue_folder: str | None = None,
        patience: Callable[[], float] = lambda: math.inf,
    ) -> Message:
        """Raises `RpcRefusedError` if this node cannot serve, so that the asker tries another.

        `patience` may shorten the time for which the scribe may make no progress.
        """
        policy = self.policy
        if not (rescue_folder or policy.directory):
            raise RpcRefusedError("this node has no --checkpoint-dir")
        order = task | {"directory": policy.directory, "keep": policy.keep, "agent": self._agent}
        if rescue_folder:
            order |= {"directory": rescue_folder, "keep": 1, "is_private": True}
        order["security"] = self._security.dump().decode()

        scribe = WriterProcess(order, self._config)
        self._scribes.add(scribe)
        result = {}
        if not self._is_closed:
            result = scribe.run(lambda: min(self._patience_with(order), patience()))
        self._scribes.discard(scribe)
        if self._is_closed:
            raise RpcRefusedError("this node is exiting")
        return result

    def close(self) -> None:
        """Kills the scribes that are still at work."""
        self._is_closed = True
        for scribe in self._scribes.copy():
            scribe.kill()

    def _patience_with(self, order: Message) -> float:
        """For how many seconds the scribe may make no progress."""
        limit = stall_limit(self._config.shutdown_timeout)
        if "ranks" in order:
            # The leader then writes this share itself, and needs time for that.
            return limit / 2
        holds_up_an_exit = self.is_exiting or self._wishing.locked() or "rescue" in order
        return limit if holds_up_an_exit else math.inf
