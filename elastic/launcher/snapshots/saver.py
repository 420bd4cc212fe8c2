"""Having checkpoints written from snapshots, in a child process, so that the agent stays light."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from elastic.launcher.child_output import OutputTail
from elastic.launcher.config import Config
from elastic.launcher.endings import Ending
from elastic.launcher.snapshots.shelf import Shelf
from elastic.launcher.spawner import STOP_SIGNALS
from elastic.runtime.recovery.line import SHORT_GREETING, Message, RefusedError, dial_peer
from elastic.runtime.recovery.parts import NONE, Contact, Name

_TOLD_AT_ONCE = 64
_SCRIBE = ("-P", "-X", "faulthandler", "-m", "elastic.runtime.recovery.scribe")


class Saver:
    """Its methods block."""

    def __init__(
        self, config: Config, shelf: Shelf, agent: str, on_saved: Callable[[int, str], None]
    ) -> None:
        self._config, self._shelf, self._agent, self._on_saved = config, shelf, agent, on_saved
        self._security = config.meeting.security
        # That of another node, once the workers have told of it, if this one names no folder.
        self.policy = config.recovery
        # How long the last one took.
        self.seconds = 0.0
        self._saved = NONE
        # The newest that nodes have asked for on their way out, and what went wrong.
        self._last_wish = NONE, ""
        self._leading, self._wishing = threading.Lock(), threading.Lock()

    def lead(self, name: Name, peers: list[Contact]) -> str:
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

    def hear(self, name: Name, is_stored: bool, seconds: float) -> None:
        self._shelf.saved(name)
        if is_stored:
            self._saved, self.seconds = max(self._saved, name), seconds

    def grant(self, name: Name, peers: list[Contact]) -> str:
        """Every node asks when it ends, and one try serves them all."""
        with self._wishing:
            if name > self._last_wish[0]:
                self._last_wish = name, self.lead(name, peers)
            return self._last_wish[1]

    def save_last(self, name: Name, peers: list[Contact], own: str) -> str:
        """The first of that snapshot's agents that is still there leads."""
        for contact in peers:
            if name <= self._saved:
                return ""
            if contact.id == own:
                break
            with (
                contextlib.suppress(OSError),
                contextlib.closing(dial_peer(contact, self._security, SHORT_GREETING)) as line,
            ):
                line.tell("save", name=name)
                return str(line.outlast()["trouble"])
        return self.grant(name, [contact for contact in peers if contact.id != own])

    def tell_all(self, peers: list[Contact], request: str, fields: Message) -> None:
        """Several at a time, since each that has vanished takes seconds."""
        untold = iter(peers)

        def tell() -> None:
            for contact in untold:
                with (
                    contextlib.suppress(OSError),
                    contextlib.closing(dial_peer(contact, self._security, SHORT_GREETING)) as line,
                ):
                    line.tell(request, **fields)

        # Not a pool, whose threads the agent would wait for when it exits.
        threads = [threading.Thread(target=tell, daemon=True) for _ in peers[:_TOLD_AT_ONCE]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def run_scribe(self, task: Message) -> Message:
        policy = self.policy
        if policy.directory is None:
            raise RefusedError("this node has no --checkpoint-dir")
        order = task | {"directory": policy.directory, "keep": policy.keep, "agent": self._agent}
        order["security"] = self._security.dump().decode()
        # It inherits this thread's mask, and must outlast a signal to every process of the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with OutputTail() as errors:
                scribe = subprocess.Popen(
                    [sys.executable, *_SCRIBE],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors.sink,
                    env={**self._config.environment, "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
        except OSError as error:
            return {"error": f"cannot run the process that writes it: {error.strerror}"}
        assert scribe.stdin and scribe.stdout
        lines = []
        # It may die before it has read its order.
        with contextlib.suppress(BrokenPipeError), scribe.stdin, scribe.stdout:
            scribe.stdin.write(json.dumps(order).encode() + b"\n")
            scribe.stdin.flush()
            lines = scribe.stdout.read().decode(errors="replace").splitlines()
        ending = Ending(scribe.wait(), errors.text())
        with contextlib.suppress(StopIteration, ValueError):
            return dict(json.loads(next(line for line in reversed(lines) if line[:1] == "{")))
        return {"error": f"the process that wrote it {ending.summary()}"}
