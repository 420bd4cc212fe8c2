"""Has rescue checkpoints written, and tells the user of them.

A rescue checkpoint holds the state of a job that ends unfinished, with no `--checkpoint-dir` or
with one that has failed.
"""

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

from elastic.concurrency.exits import run_probe
from elastic.formatting import count, printable, seconds, size
from elastic.net.address import AgentAddress
from elastic.net.rpc import SHORT_CONNECT_TIMEOUT, RpcRefusedError
from elastic.snapshot.metadata import NO_SNAPSHOT, SnapshotId
from elastic.snapshot.persist import rescue_folders
from elastic.snapshot.protocol.messages import (
    CheckpointWritten,
    Rescue,
    RescueOutcome,
    RescueRequest,
    RescueTerms,
    WriterResult,
)
from elastic.snapshot.server.checkpointer import Checkpointer
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.peers import Peers

log = logging.getLogger(__name__)

# What fails on so many nodes would fail on the rest too.
_MOST_LEADERS = 4
# In seconds. A writer shows no progress while it starts, and waits twice for nodes that are gone.
_LEAST_STALL_TIMEOUT = 2 * SHORT_CONNECT_TIMEOUT + 1


class Rescuer:
    """Any thread may call it. Methods that reach storage or other nodes say that they block."""

    def __init__(
        self,
        config: ServerConfig,
        *,
        checkpointer: Checkpointer,
        peers: Peers,
        time_left: Callable[[], float],
        run_id: Callable[[], str],
    ) -> None:
        self._config = config
        self._checkpointer = checkpointer
        self._peers = peers
        self._time_left = time_left
        self._run_id = run_id
        self._script = rescue_folders.script_name(config.script)

        # Each of these is replaced whole, and depends on no other.
        # Those that this run's rescue may go to, the best first. None of them need exist.
        self.folders: list[str] = []
        # How long a rescue is expected to take.
        self.seconds = 0.0
        self._is_used_by_workers = False
        # An earlier run's rescue, if it is this job's --checkpoint-dir.
        self._resumed_folder: str | None = None

        # Guards the fields below, and is never held during a write.
        self._lock = threading.Lock()
        self._outcome = RescueOutcome(tried=NO_SNAPSHOT, latest=None, error="")
        # A snapshot, and the agents that it is known to survive without.
        self._survivor = NO_SNAPSHOT
        self._survives_without: Sequence[str] = ()

        # Held while this agent leads a rescue, and by whoever sets the two flags.
        self._lead_lock = threading.Lock()
        self._is_writing = False
        self._has_failed_here = False

    @property
    def latest(self) -> Rescue | None:
        """The newest rescue that this node knows of, on any node."""
        return self._outcome.latest

    @property
    def may_have_drafts(self) -> bool:
        """Whether a write from this node may leave unfinished files behind."""
        return self._is_writing or self._has_failed_here

    def set_run(self, run: str) -> None:
        self.folders = rescue_folders.of_run(self._config.rescue_roots, self._script, run)

    def folder_of(self, path: str) -> str | None:
        """Returns which of this run's folders the path is in."""
        return next((folder for folder in self.folders if path.startswith(f"{folder}/")), None)

    # Before it is needed

    def mention_earlier(self) -> str:
        """Returns what to say of the rescues that this script's earlier runs have left. Blocks."""
        recovery = self._config.recovery
        folders = rescue_folders.of_script(self._config.rescue_roots, self._script)
        found = rescue_folders.holding_a_rescue(folders)
        for folder in found:
            if _is_within(recovery.directory, folder):
                self._resumed_folder = folder
            if self._resumed_folder or _is_within(recovery.resume_from, folder):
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
        problems = []
        for folder in self.folders:
            try:
                rescue_folders.check_room(folder, state_bytes)
                self.seconds = rescue_folders.seconds_to_write(folder, state_bytes, nodes)
            except OSError as error:
                problems.append(str(error))
                continue
            if self.seconds <= grace:
                return ""
            problems.append(
                f"writing to {os.path.dirname(folder)} would take about {seconds(self.seconds)}, "
                f"and --shutdown-timeout is {seconds(grace)}"
            )
        return (
            f"if this job ends unfinished, its state of {size(state_bytes)} may be lost, since a "
            f"rescue checkpoint would not fit: {'; '.join(dict.fromkeys(problems))}. "
            "Give a --checkpoint-dir, or another --rescue-dir"
        )

    # What has come of it

    def note_used_by_workers(self) -> None:
        """Records that a folder may hold a rescue, whatever this node has seen written."""
        self._is_used_by_workers = True

    def note_written(self, written: CheckpointWritten) -> None:
        rescue = Rescue(written.step, written.path, socket.gethostname())
        with self._lock:
            self._outcome = self._outcome._replace(latest=rescue, error="")

    def note_failed(self, error: str) -> None:
        with self._lock:
            self._outcome = self._outcome._replace(error=error)

    def forget_failure(self) -> None:
        """Lets a rescue that has failed be tried again."""
        with self._lock:
            if self._outcome.error:
                self._outcome = self._outcome._replace(tried=NO_SNAPSHOT, error="")

    def on_outcome(self, outcome: RescueOutcome) -> None:
        """Takes in what another node's `lead` has come to."""
        with self._lock:
            if outcome.tried > self._outcome.tried:
                self._outcome = outcome._replace(latest=outcome.latest or self.latest)

    def is_settled(self, request: RescueRequest) -> bool:
        """Whether that request would have nothing to do."""
        with self._lock:
            survives = (
                request.snapshot == self._survivor and request.asker in self._survives_without
            )
        return (survives and not request.is_over) or self._has_tried(request.snapshot)

    def _has_tried(self, snapshot: SnapshotId) -> bool:
        return snapshot <= self._outcome.tried

    def _note_survives(self, snapshot: SnapshotId, without: Sequence[str]) -> None:
        log.debug("%s needs no rescue, since the nodes that stay hold it", snapshot)
        with self._lock:
            self._survivor = snapshot
            self._survives_without = without

    # Writing one

    def request(self, request: RescueRequest) -> None:
        """Has the first of that snapshot's agents that is still there `lead`. Blocks."""
        agents = self._peers.of(request.snapshot.generation)
        if not self._delegate(request, agents):
            self.lead(request)
        elif not self._has_tried(request.snapshot):
            self._note_survives(request.snapshot, without=[request.asker])

    def lead(self, request: RescueRequest) -> RescueOutcome:
        """Writes a rescue if one is needed. If that fails, the next agent leads. Blocks."""
        if not self.folders:
            raise RpcRefusedError("this node has --rescue-dir off")
        with self._lead_lock:
            if not self.is_settled(request):
                self._lead(request)
            return self._outcome

    def _lead(self, request: RescueRequest) -> None:
        snapshot = request.snapshot
        agents = self._peers.of(snapshot.generation)
        own_id = self._peers.own.id
        result = self._write(request)
        if result.is_rescue_needless:
            self._note_survives(snapshot, without=result.leaving_agents)
            return

        if result.written:
            self.note_written(result.written)
        errors = [] if result.error is None else [*request.errors, result.error]
        self.note_failed("; ".join(dict.fromkeys(errors)))
        if 0 < len(errors) < _MOST_LEADERS:
            # Only a later node, so that no two wait for each other's lock.
            later = list(itertools.dropwhile(lambda agent: agent.id != own_id, agents))[1:]
            if self._delegate(request._replace(errors=errors), later):
                return

        with self._lock:
            self._outcome = self._outcome._replace(tried=max(self._outcome.tried, snapshot))
        # Those that ask later may find this node gone.
        others = [agent for agent in agents if agent.id != own_id]
        self._peers.notify_all(others, self._outcome)

    def _delegate(self, request: RescueRequest, agents: list[AgentAddress]) -> bool:
        """Asks those agents in turn to lead. Returns whether one has."""
        outcome = self._peers.call_first(
            agents, request, RescueOutcome, is_settled=lambda: self._has_tried(request.snapshot)
        )
        if outcome is None:
            return False
        self.on_outcome(outcome)
        return True

    def _write(self, request: RescueRequest) -> WriterResult:
        """Runs a writer, which passes over a folder that fails. If one hangs, runs another."""
        result = WriterResult()
        folders = self.folders
        while folders:
            terms = RescueTerms(
                folders=folders,
                is_over=request.is_over,
                time_left=self._time_left(),
                run_id=self._run_id(),
            )
            folder, *folders = folders
            self._is_writing = True
            result = self._checkpointer.run_writer(
                request.snapshot,
                rescue=terms,
                rescue_folder=folder,
                timeout=self._stall_timeout if folders else lambda: math.inf,
            )
            self._is_writing = False
            if result.error is not None:
                self._has_failed_here = True
            if not result.has_stalled:
                break
        return result

    def _stall_timeout(self) -> float:
        """Returns a third of the time that was left when the writer last made progress."""
        return max(self._time_left() / 2, _LEAST_STALL_TIMEOUT)

    # At the exit

    def report(self) -> list[str]:
        """Returns what to tell the user of a job that has not finished."""
        outcome = self._outcome
        lines = []
        if outcome.error:
            lines.append(
                f"no rescue checkpoint could be written: {printable(outcome.error.rstrip('.'))}. "
                "With a --checkpoint-dir, the state is saved as training goes"
            )
        rescue = outcome.latest
        if rescue:
            folder = os.path.dirname(rescue.path)
            how = f"run again with {_flag_for(folder)}"
            if self._config.has_other_machines:
                how = f"copy that folder to each node that does not share its disk, and {how}"
            lines.append(
                f"the state of step {rescue.step} is in a rescue checkpoint on "
                f"{printable(rescue.host)}, in {printable(folder)}. To resume, {how}"
            )
        return lines

    def retire(self, timeout: float) -> None:
        """Removes a finished run's own rescue, and unmarks the one that it resumed in. Blocks."""
        if self._resumed_folder:
            _tidy("unmark", [self._resumed_folder], timeout)
        if self.latest or self._is_used_by_workers:
            _tidy("remove", self.folders, timeout)

    def remove_drafts(self, timeout: float) -> None:
        """Removes what a write that was cut short has left. Blocks."""
        _tidy("remove-drafts", self.folders, timeout)


def _tidy(action: str, folders: list[str], timeout: float) -> None:
    """Acts in a child, since a thread that is stuck in a filesystem can keep its process alive."""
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
