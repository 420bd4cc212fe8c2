"""Keeps one live job to a `--checkpoint-dir`, with no lock to go stale and no common clock.

A job that starts writes itself into the file `owner`, and then keeps reading it. If it finds a
later job's name there it writes its own back, and if it finds an earlier job's it stops. So a
newcomer learns within moments that the folder is in use, and a dead owner holds nobody up. An
earlier job gives way only if it was silent for so long that the later one wrote a checkpoint.

Between generations a launcher runs this module, to answer in place of rank 0.
"""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import psutil

from elastic import logs
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage.filesystem import explain_os_errors
from elastic.concurrency.threads import in_thread
from elastic.net.rpc import AGENT_VARIABLE, RpcConnection, dial_agent, peer_pid_and_uid
from elastic.snapshot.metadata import TrainingProgress
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir, FolderInUseError
from elastic.snapshot.persist.owner import Owner, read_owner, write_owner
from elastic.snapshot.protocol.channel import Channel, expect
from elastic.snapshot.protocol.messages import HoldClaim, Say

# By name, since this may run as `__main__`.
log = logging.getLogger("elastic.snapshot.persist.claim")

# In seconds: how often the file is read, and how long a newcomer gives the last owner to answer.
_LOCAL_INTERVAL = 0.25
_LOCAL_GRACE = 2.0
_REMOTE_INTERVAL = 2.0
_REMOTE_GRACE = 5.0
# For a write that is under way when the launcher's claim ends.
_EXIT_TIMEOUT = 1.0


class FolderClaim:
    """Rank 0's claim, from its first step until it exits. Nobody waits for its thread."""

    def __init__(
        self, folder: CheckpointDir, start: TrainingProgress, say: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._say = say
        self._interval = _LOCAL_INTERVAL if folder.root.is_local else _REMOTE_INTERVAL
        self._own = Owner(
            run=start.run,
            host=socket.gethostname(),
            pid_space=_pid_space(),
            pid=os.getpid(),
            found_eras={start.run: start.era - start.generation},
            launcher_pid=_launcher_pid(),
        )
        self._is_written = False
        self._released = threading.Event()
        self._ended = threading.Event()
        # Set once the job must stop.
        self.conflict: FolderInUseError | None = None

    def acquire(self) -> None:
        """Takes the folder for a job that has yet to train. Raises if a live job has it."""
        root = self._folder.root
        with explain_os_errors("write in", root):
            previous = read_owner(root)
            self._take_from(previous)
            if previous is None or previous.run == self._own.run:
                return
            log.debug("giving the folder's last owner, %s, time to answer", previous)
            grace = _LOCAL_GRACE if root.is_local else _REMOTE_GRACE
            deadline = time.monotonic() + grace
            while self._may_be_alive(previous) and time.monotonic() < deadline:
                time.sleep(self._interval / 4)
                self._defend()

    def hold(self) -> None:
        """Takes the folder if need be, and keeps it, in the background: storage may hang."""
        in_thread(self._watch, name="folder claim").add_done_callback(self._on_watch_ended)

    def _watch(self) -> None:
        while self.conflict is None and not self._released.is_set():
            try:
                self._defend()
            except FolderInUseError as error:
                log.debug("giving up the folder: %s", error)
                self.conflict = error
            except (OSError, CheckpointError) as error:
                log.debug("cannot check who owns %s: %s", self._folder.root, error)
            self._released.wait(self._interval)

    def _on_watch_ended(self, watch: Future[None]) -> None:
        self._ended.set()
        # Raises a programming error, which `Future` then logs.
        watch.result()

    def _defend(self) -> None:
        """Reads the file, and puts it right. Raises `FolderInUseError` if this job must stop."""
        owner = read_owner(self._folder.root)
        if owner is None or not self._is_written:
            self._take_from(owner)
        else:
            self._answer(owner)

    def _answer(self, owner: Owner) -> None:
        root = self._folder.root
        if owner.began_after(self._own.run):
            self._take_from(owner)
            self._say(f"another job ({owner}) has started in {root}, and is told to stop")
        elif owner.run != self._own.run:
            raise FolderInUseError.held_by(owner, root)

    def _take_from(self, previous: Owner | None) -> None:
        run = self._own.run
        if previous:
            found_eras = dict(previous.found_eras)
            found_eras.setdefault(run, self._own.found_eras[run])
            self._own = replace(self._own, found_eras=found_eras)
        if previous and previous.run != run:
            for newest in self._folder.checkpoints()[:1]:
                self._folder.check_lineage(newest, run, self._own.found_eras[run])
        write_owner(self._folder.root, self._own)
        self._is_written = True

    def _may_be_alive(self, owner: Owner) -> bool:
        if (owner.host, owner.pid_space) != (self._own.host, self._own.pid_space):
            return True
        pids = {owner.pid, owner.launcher_pid} - {0, self._own.pid, self._own.launcher_pid}
        return any(map(psutil.pid_exists, pids))


class _LauncherClaim(FolderClaim):
    """Keeps a claim that rank 0 has made, and never makes one."""

    def __init__(self, folder: CheckpointDir, run: str, say: Callable[[str], None]) -> None:
        # The file has the era that counts.
        start = TrainingProgress(run, generation=0, era=0, loop=0, step=0, order=None)
        super().__init__(folder, start, say)
        self._own = replace(self._own, pid=os.getppid(), launcher_pid=os.getppid())

    def release(self) -> None:
        """Stops answering, and gives a write that is under way a moment to end."""
        self._released.set()
        self._ended.wait(_EXIT_TIMEOUT)

    def _defend(self) -> None:
        owner = read_owner(self._folder.root)
        if owner is None or self._own.run not in owner.found_eras:
            return
        self._answer(owner)
        names_this_launcher = owner.launcher_pid == self._own.launcher_pid
        if owner.run == self._own.run and not (names_this_launcher or self._may_be_alive(owner)):
            # Rank 0's launcher has gone too, so a newcomer would not wait for an answer.
            self._take_from(owner)


def _launcher_pid() -> int:
    """Returns the launcher's pid, or 0 if there is none or this process cannot see it."""
    agent = os.environ.get(AGENT_VARIABLE)
    if not agent:
        return 0
    try:
        with contextlib.closing(dial_agent(agent)) as connection:
            pid, _ = peer_pid_and_uid(connection.socket)
    except OSError as error:
        log.debug("cannot identify the launcher: %s", error)
        return 0
    return pid


def _pid_space() -> str:
    """Names the processes that this one can see: one boot of a machine, and one container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError as error:
        log.debug("cannot identify this machine: %s", error)
        return os.urandom(8).hex()


def main() -> None:
    """Keeps the claim that the agent names, until the agent hangs up."""
    logs.configure()
    agent = Channel(RpcConnection(socket.socket(fileno=sys.stdin.fileno())))
    request = expect(agent.receive(), HoldClaim)
    folder = CheckpointDir(request.directory)
    claim = _LauncherClaim(folder, request.run, say=lambda text: agent.send(Say(text)))
    claim.hold()
    # The agent sends nothing more.
    with contextlib.suppress(OSError):
        agent.receive()
    claim.release()
    # Storage may hang.
    os._exit(0)


if __name__ == "__main__":
    main()
