"""The launcher's side of rescue checkpoints: having one written, and telling the user of them."""

import itertools
import logging
import math
import os
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from elastic.concurrency.exits import run_probe
from elastic.formatting import count, printable, seconds, size
from elastic.net.rpc import SHORT_CONNECT_TIMEOUT, AgentAddress, Message, RpcRefusedError
from elastic.snapshot.metadata import NO_SNAPSHOT, SnapshotId
from elastic.snapshot.persist import rescue_folders
from elastic.snapshot.server.checkpointer import Checkpointer
from elastic.snapshot.server.config import ServerConfig

log = logging.getLogger(__name__)

# What fails on so many nodes would fail on the rest too.
_MOST_LEADERS = 4
# In seconds. A scribe shows no progress while it starts, and waits twice for nodes that are gone.
_LEAST_PATIENCE = 2 * SHORT_CONNECT_TIMEOUT + 1


class Rescue(NamedTuple):
    step: int
    # Of the checkpoint, on that machine.
    path: str
    host: str

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)


class Rescuer:
    """Any thread may call it. Methods that reach storage or other nodes say that they block."""

    def __init__(
        self,
        config: ServerConfig,
        saver: Checkpointer,
        *,
        time_left: Callable[[], float],
        run_id: Callable[[], str],
    ) -> None:
        self._config = config
        self._saver = saver
        self._time_left = time_left
        self._run_id = run_id
        self._script = rescue_folders.script_name(config.script)
        # Those that this run's rescue may go to, the best first. None of them need exist.
        self.folders: list[str] = []
        self.latest: Rescue | None = None
        # The workers have used one of the folders, whatever this node has seen written.
        self.may_exist = False
        # Why the last try has failed.
        self.trouble = ""
        self.is_writing = False
        self.has_failed_here = False
        # How long one is expected to take.
        self.seconds = 0.0
        # The newest snapshot that has been written, or that no node is left to try.
        self._tried = NO_SNAPSHOT
        # A snapshot, and the agents that it is known to survive without.
        self._spared: tuple[SnapshotId, list[str]] = NO_SNAPSHOT, []
        self._lock = threading.Lock()
        # An earlier run's rescue, if it is this job's --checkpoint-dir.
        self._resumed: str | None = None

    def follow(self, run: str) -> None:
        self.folders = rescue_folders.of_run(self._config.rescue_roots, self._script, run)

    def folder_of(self, path: str) -> str | None:
        """Returns which of this run's folders the path is in."""
        return next((folder for folder in self.folders if path.startswith(f"{folder}/")), None)

    # Before it is needed

    def mention_earlier(self) -> str:
        """Returns what to say of the rescues that this script's earlier runs have left. Blocks."""
        policy = self._config.recovery
        folders = rescue_folders.of_script(self._config.rescue_roots, self._script)
        found = rescue_folders.holding_a_rescue(folders)
        for folder in found:
            if _is_within(policy.directory, folder):
                self._resumed = folder
            if self._resumed or _is_within(policy.resume_from, folder):
                return ""
        if not found:
            return ""
        newest = rescue_folders.newest_checkpoint(found[0])
        older = f", and {count(len(found) - 1, 'older one')}" if found[1:] else ""
        return (
            f"an earlier run of {self._script} has left a rescue checkpoint, {newest.name}{older}. "
            f"This job does not use it. To resume from it, run with {_flag_for(found[0])}"
        )

    def check_fit(self, state_bytes: int, nodes: int) -> str:
        """Returns a warning if a state of that size could not be rescued. Blocks."""
        grace = self._config.shutdown_timeout
        troubles = []
        for folder in self.folders:
            try:
                rescue_folders.check_room(folder, state_bytes)
                self.seconds = rescue_folders.seconds_to_write(folder, state_bytes, nodes)
            except OSError as error:
                troubles.append(str(error))
                continue
            if self.seconds <= grace:
                return ""
            troubles.append(
                f"writing to {os.path.dirname(folder)} would take about {seconds(self.seconds)}, "
                f"and --shutdown-timeout is {seconds(grace)}"
            )
        return (
            f"if this job ends unfinished, its state of {size(state_bytes)} may be lost, since a "
            f"rescue checkpoint would not fit: {'; '.join(dict.fromkeys(troubles))}. "
            "Give a --checkpoint-dir, or another --rescue-dir"
        )

    # Writing one

    def has_tried(self, name: SnapshotId) -> bool:
        return name <= self._tried

    def is_settled(self, name: SnapshotId, *, asker: str, is_over: bool) -> bool:
        """Whether `request` would have nothing to do."""
        is_spared = not is_over and name == self._spared[0] and asker in self._spared[1]
        return is_spared or self.has_tried(name)

    def request(
        self, name: SnapshotId, *, peers: list[AgentAddress], own: str, is_over: bool
    ) -> None:
        """Asks the first of that snapshot's agents that is still there to `lead`. Blocks."""
        answer = self._saver.ask_earlier(
            peers,
            own=own,
            request={"request": "rescue", "name": name, "asker": own, "is_over": is_over},
            is_settled=lambda: self.has_tried(name),
        )
        if answer is None:
            self.lead(name, peers=peers, own=own, asker=own, is_over=is_over)
        else:
            self.hear(**answer)
            if not self.has_tried(name):
                self._spared = name, [own]

    def lead(
        self,
        name: SnapshotId,
        *,
        peers: list[AgentAddress],
        own: str,
        asker: str,
        is_over: bool,
        troubles: Sequence[str] = (),
    ) -> Message:
        """Writes a rescue, unless the job may go on and has its state without `asker`. Blocks.

        If that fails, the next of `peers` leads. `troubles` are those of the leaders before.
        Returns the arguments of `hear`.
        """
        if not self.folders:
            raise RpcRefusedError("this node has --rescue-dir off")
        with self._lock:
            if self.is_settled(name, asker=asker, is_over=is_over):
                return self._outcome()
            result = self._write(name, is_over)
            if "spared" in result:
                self._spared = name, result["spared"]
                return self._outcome()

            if "path" in result:
                self.note_written(result["step"], result["path"])
            troubles = [*troubles, result["error"]] if "error" in result else []
            self.trouble = "; ".join(dict.fromkeys(troubles))
            if 0 < len(troubles) < _MOST_LEADERS:
                # Only a later node, so that no two wait for each other's lock.
                later = list(itertools.dropwhile(lambda contact: contact.id != own, peers))[1:]
                request = {"request": "rescue", "name": name, "asker": asker, "is_over": is_over}
                answer = self._saver.ask_earlier(
                    later,
                    own=own,
                    request=request | {"troubles": troubles},
                    is_settled=lambda: self.has_tried(name),
                )
                if answer is not None:
                    self.hear(**answer)
                    return self._outcome()

            self._tried = max(self._tried, name)
            # Those that ask later may find this node gone.
            others = [contact for contact in peers if contact.id != own]
            self._saver.tell_all(others, "rescued", self._outcome())
            return self._outcome()

    def hear(self, tried: list[int], latest: list[object] | None, trouble: str) -> None:
        """Takes in what another node's `lead` has come to."""
        if (name := SnapshotId(*tried)) > self._tried:
            self._tried = name
            self.trouble = trouble
            self.latest = Rescue._make(latest) if latest else self.latest

    def note_written(self, step: int, path: str) -> None:
        self.latest = Rescue(step, path, socket.gethostname())
        self.trouble = ""

    def _write(self, name: SnapshotId, is_over: bool) -> Message:
        """Returns the scribe's result. That passes over a folder that fails, unless it hangs."""
        result: Message = {}
        for first in range(len(self.folders)):
            folders = self.folders[first:]
            terms = {
                "folders": folders,
                "is_over": is_over,
                "time_left": self._time_left(),
                "run_id": self._run_id(),
            }
            patience = self._patience if folders[1:] else lambda: math.inf
            self.is_writing = True
            result = self._saver.run_scribe({"name": name, "rescue": terms}, folders[0], patience)
            self.is_writing = False
            self.has_failed_here |= "error" in result
            if "has_stalled" not in result:
                break
        return result

    def _patience(self) -> float:
        """A third of the time that was left when the scribe last made progress."""
        return max(self._time_left() / 2, _LEAST_PATIENCE)

    def _outcome(self) -> Message:
        return {"tried": self._tried, "latest": self.latest, "trouble": self.trouble}

    # At the exit

    def report(self) -> list[str]:
        """Returns what to tell the user of a job that has not finished."""
        lines = []
        if self.trouble:
            lines.append(
                f"no rescue checkpoint could be written: {printable(self.trouble.rstrip('.'))}. "
                "With a --checkpoint-dir, the state is saved as training goes"
            )
        if rescue := self.latest:
            has_other_machines = self._config.has_other_machines
            copy = "copy that folder to each node that does not share its disk, and "
            lines.append(
                f"the state of step {rescue.step} is in a rescue checkpoint on "
                f"{printable(rescue.host)}, in {printable(rescue.folder)}. To resume, "
                f"{copy if has_other_machines else ''}run again with {_flag_for(rescue.folder)}"
            )
        return lines

    def retire(self, timeout: float) -> None:
        """Removes a finished run's own rescue, and unmarks the one that it resumed in. Blocks."""
        if self._resumed:
            _tidy("unmark", [self._resumed], timeout)
        if self.latest or self.may_exist:
            _tidy("remove", self.folders, timeout)

    def remove_drafts(self, timeout: float) -> None:
        """For a write that has been cut short. Blocks."""
        _tidy("remove-drafts", self.folders, timeout)


def _tidy(action: str, folders: list[str], timeout: float) -> None:
    """In a child, since a thread that is stuck in a filesystem can keep its process alive."""
    command = [sys.executable, "-P", "-m", rescue_folders.__name__, action, *folders]
    try:
        log.debug("%s %s: %s", action, folders, run_probe(command, timeout).ending)
    except (OSError, subprocess.TimeoutExpired) as error:
        log.debug("%s %s: %s", action, folders, error)


def _flag_for(folder: str) -> str:
    return f"--checkpoint-dir {printable(shlex.quote(folder))}"


def _is_within(path: str | None, folder: str) -> bool:
    if path is None or not os.path.isabs(path):
        return False
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/")
