"""Starts, watches and stops one generation's workers on this node."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from elastic import cgroups
from elastic.concurrency.threads import off_loop
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import SIGNAL_EXIT_BASE
from elastic.launcher.output.console import STDERR, STDOUT
from elastic.launcher.output.worker_logs import WorkerLogs, WorkerStream
from elastic.launcher.process import spawn_server
from elastic.launcher.process.spawn_client import ChildProcess
from elastic.launcher.process.spawner import ProcessSpawner, StoreServer
from elastic.launcher.workers.activity import SaveActivity
from elastic.launcher.workers.env import GenerationEnv, worker_variables
from elastic.launcher.workers.failure import (
    LONGEST_TRACEBACK,
    RestartRequests,
    is_state_lost,
    looks_secondary,
    node_fault_in,
    recorded_traceback,
    traceback_in,
    training_error_in,
)
from elastic.rendezvous.protocol.messages import ExitProgress, Failure, Generation, NodeAssignment

_log = logging.getLogger(__name__)

# How long a failure is kept back from the job, which stops the other ranks as soon as it hears.
# A thread of the worker's may be writing a checkpoint with them, and they may be raising too.
_WAIT_FOR_THREADS = 5.0
_WAIT_FOR_EXIT = 0.5
_ACTIVITY_INTERVAL = 0.5
# Whoever kills a whole node takes a moment to get from a worker to its launcher.
_NODE_KILL_SPREAD = 0.1
_LONGEST_KILL_WAIT = 1.0
_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_RECHECK_INTERVAL = 0.02
# A hung worker dies as soon as it has written its stacks, unless it is stuck in the kernel.
_STACK_TIMEOUT = 2.0
_LONGEST_NOTE = 1 << 18


@dataclass(frozen=True)
class _ExitNote:
    """What a warm worker sends when its script raises or calls `sys.exit`, before it exits."""

    code: int
    traceback: str = ""
    time: float | None = None
    # It sends a second note once Python has joined its threads, before the exit handlers.
    has_threads: bool = True


@dataclass(frozen=True)
class _Hang:
    summary: str
    # Called once the worker has written its stacks.
    make_report: Callable[[], str]


@dataclass
class _Worker:
    local_rank: int
    child: ChildProcess
    stdout: WorkerStream
    stderr: WorkerStream
    note_socket: socket.socket
    # Where torch's `@record` writes.
    error_file: str
    note: _ExitNote | None = None
    hang: _Hang | None = None
    failure: Failure | None = None
    succeeded: bool = False


class WorkerGroup:
    """The workers of one generation. It calls `on_change` when one of them fails or succeeds."""

    def __init__(
        self,
        config: LaunchConfig,
        generation: Generation,
        assignment: NodeAssignment,
        *,
        node_name: str,
        spawner: ProcessSpawner,
        restart_requests: RestartRequests,
        on_change: Callable[[], None],
    ) -> None:
        self.generation = generation
        self.assignment = assignment
        self._config = config
        self._node_name = node_name
        self._spawner = spawner
        self._restart_requests = restart_requests
        self._on_change = on_change
        self._workers: list[_Worker] = []
        self._store: ChildProcess | None = None
        self._oom_kills_at_start = cgroups.oom_kills()
        self._stopping = False
        self._grace_ended = False
        self._loop = asyncio.get_running_loop()

    @property
    def progress(self) -> ExitProgress:
        succeeded = sum(worker.succeeded for worker in self._workers)
        if succeeded == self._config.workers:
            return ExitProgress.ALL_SUCCEEDED
        return ExitProgress.SOME_SUCCEEDED if succeeded else ExitProgress.RUNNING

    @property
    def training(self) -> bool:
        """Whether workers are running, and nothing is about to stop them."""
        return bool(self._running()) and not self.failures and not self._stopping

    @property
    def failures(self) -> tuple[Failure, ...]:
        """The likeliest cause first. Only it has its traceback: a thousand would fit no message."""
        failures = [worker.failure for worker in self._workers if worker.failure]
        if not failures:
            return ()
        first, *others = sorted(failures, key=Failure.order)
        return (first, *(replace(failure, traceback="") for failure in others))

    def pid_of(self, local_rank: int) -> int | None:
        """Returns the worker's pid while it runs."""
        for worker in self._running():
            if worker.local_rank == local_rank:
                return worker.child.pid
        return None

    def _running(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.child.exit_code.done()]

    # Starting

    async def start(
        self, env: GenerationEnv, *, logs: WorkerLogs, run: str, store: StoreServer | None
    ) -> None:
        """Starts the workers. If this node serves their `store`, its death is their failure."""
        self._restart_requests.on_workers_start()
        for local_rank in range(self._config.workers):
            await self._start_worker(local_rank, env=env, logs=logs, run=run)
        if store is not None:
            self._store = store.child
            store.child.exit_code.add_done_callback(lambda _: self._on_store_exit(store))

    async def _start_worker(
        self, local_rank: int, *, env: GenerationEnv, logs: WorkerLogs, run: str
    ) -> None:
        number = self.generation.number
        rank = self.assignment.first_rank + local_rank
        error_file = os.path.join(self._spawner.scratch, f"error-{number}-{rank}.json")
        variables = worker_variables(
            self._config, env, local_rank=local_rank, error_file=error_file
        )
        stdout, stderr = (
            logs.open(fd, run=run, generation=number, rank=rank, local_rank=local_rank)
            for fd in (STDOUT, STDERR)
        )
        output = [stdout.worker_end, stderr.worker_end]
        note_socket, worker_end = spawn_server.channel_pair()
        try:
            child = await self._spawner.start_worker(
                local_rank, variables, output=output, exit_notes=worker_end.fileno()
            )
        finally:
            worker_end.close()
            for fd in output:
                os.close(fd)
        _log.debug("rank %d has pid %d", rank, child.pid)
        worker = _Worker(
            local_rank=local_rank,
            child=child,
            stdout=stdout,
            stderr=stderr,
            note_socket=note_socket,
            error_file=error_file,
        )
        self._workers.append(worker)
        note_socket.setblocking(False)
        self._loop.add_reader(note_socket, self._read_note, worker)
        child.exit_code.add_done_callback(lambda code: self._on_exit(worker, code.result()))

    # Stopping

    def forward_signal(self, number: int) -> None:
        """Sends the signal to each worker, and not to its children."""
        for worker in self._running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.child.pid, number)

    def end_grace(self) -> None:
        """Makes `stop` kill the workers at once, whether or not it has begun."""
        self._grace_ended = True

    async def stop(
        self, number: int, grace: float, *, waits_for_saves: bool, after_failure: bool
    ) -> None:
        """Signals the workers, gives them `grace` seconds, and leaves nothing of theirs running.

        If it `waits_for_saves`, those seconds count from the last sign that they are saving, within
        `--shutdown-timeout`. It is `after_failure` if a worker of any node has failed.
        """
        exiting = self._record_pending_failures(after_failure or bool(self.failures))
        if exiting:
            # Their exit handlers may be saving something.
            grace = max(grace, self._config.abort_timeout)
        longest = grace
        if waits_for_saves or exiting:
            longest = max(grace, self._config.shutdown_timeout)
        self._stopping = True
        spare = [*exiting, self._store.pid] if self._store else exiting
        groups = self._spawner.signal_workers(number, spare) | set(exiting)
        groups &= {worker.child.pid for worker in self._workers}
        await self._wait_for_exits(groups, grace=grace, longest=longest)
        await self._spawner.kill_workers()
        await self._wait_in_case_node_is_killed()
        self.close()

    def close(self) -> None:
        """Takes in the last of the workers' output, and releases their files."""
        self._stopping = True
        for worker in self._workers:
            self._close_note_socket(worker)
            worker.stdout.close()
            worker.stderr.close()
            # Most workers write none.
            with contextlib.suppress(OSError):
                os.remove(worker.error_file)

    def _record_pending_failures(self, after_failure: bool) -> list[int]:
        """Counts as failed the workers that have hung or raised, and have not exited yet.

        Returns the pids of those that are exiting for a reason other than a lost peer.
        """
        exiting = []
        for worker in self._running():
            self._read_note(worker)
            if worker.hang:
                self._fail(worker, -signal.SIGKILL)
            # A new interpreter sends no note, and may exit well after a peer that it broke.
            if worker.note is None and after_failure and recorded_traceback(worker.error_file):
                worker.note = _ExitNote(code=1)
            if worker.note:
                self._fail(worker, worker.note.code)
                if worker.failure and not worker.failure.secondary:
                    exiting.append(worker.child.pid)
        return exiting

    async def _wait_for_exits(self, groups: set[int], *, grace: float, longest: float) -> None:
        began = time.monotonic()
        deadline = began + grace
        activity = SaveActivity(self._spawner.worker_pids, self._spawner.scratch)
        look_at = began + _ACTIVITY_INTERVAL
        # A wrapper script dies at once, while the program that it started is still saving.
        while self._running() or any(_group_exists(group) for group in groups):
            if deadline < began + longest and time.monotonic() >= look_at:
                if await off_loop(activity.has_advanced):
                    deadline = min(time.monotonic() + grace, began + longest)
                look_at = time.monotonic() + _ACTIVITY_INTERVAL
            if self._grace_ended or time.monotonic() >= deadline:
                _log.debug("%d workers have not stopped in time", len(self._running()))
                return
            exits = [worker.child.exit_code for worker in self._running()]
            if exits:
                await asyncio.wait(
                    exits, timeout=_RECHECK_INTERVAL, return_when=asyncio.FIRST_COMPLETED
                )
            else:
                # Nothing announces that a process group has emptied.
                await asyncio.sleep(_RECHECK_INTERVAL)

    async def _wait_in_case_node_is_killed(self) -> None:
        """Gives whoever killed a worker time to kill us too, so that the script is not blamed."""
        for failure in self.failures:
            if failure.exit_code in _KILLED_FROM_OUTSIDE and not failure.out_of_memory:
                remaining = failure.time + _NODE_KILL_SPREAD - time.time()
                await asyncio.sleep(min(remaining, _LONGEST_KILL_WAIT))

    # Exits and failures

    def mark_hung(self, local_rank: int, summary: str, make_report: Callable[[], str]) -> None:
        """Counts a worker as hung. The caller then kills it.

        `make_report` is called once it has ended, or should have.
        """
        worker = self._workers[local_rank]
        if worker.hang is None:
            worker.hang = _Hang(summary, make_report)
            self._loop.call_later(_STACK_TIMEOUT, self._fail, worker, -signal.SIGKILL)

    def blame_device(self, report: str) -> None:
        """Makes a probe's `DeviceError` the cause of the workers' failure, or fails them by it."""
        failures = self.failures
        running = self._running()
        if failures:
            self._workers[failures[0].local_rank].failure = replace(
                failures[0],
                traceback=training_error_in(report),
                secondary=False,
                hang="",
                lasting=True,
                node_fault=node_fault_in(report),
            )
            self._on_change()
        elif running:
            self._fail(running[0], 1, report)

    def _read_note(self, worker: _Worker) -> None:
        try:
            data = worker.note_socket.recv(_LONGEST_NOTE)
        # None has come yet, or the socket has been read and closed.
        except OSError:
            return
        try:
            worker.note = _ExitNote(**json.loads(data))
        # The worker has closed its end with no further note.
        except ValueError:
            self._close_note_socket(worker)
            return
        delay = _WAIT_FOR_THREADS if worker.note.has_threads else _WAIT_FOR_EXIT
        self._loop.call_later(delay, self._on_slow_exit, worker, worker.note.code)

    def _close_note_socket(self, worker: _Worker) -> None:
        if worker.note_socket.fileno() >= 0:
            self._loop.remove_reader(worker.note_socket)
            worker.note_socket.close()

    def _on_slow_exit(self, worker: _Worker, code: int) -> None:
        if not worker.child.exit_code.done():
            _log.debug("local rank %d is slow to exit", worker.local_rank)
            self._fail(worker, code)

    def _on_exit(self, worker: _Worker, code: int) -> None:
        _log.debug("local rank %d has exited with %d", worker.local_rank, code)
        self._read_note(worker)
        if code != 0 or worker.hang:
            self._fail(worker, code)
        # Exit code 0 in answer to our signal does not mean that the work is done.
        elif not self._stopping and worker.failure is None:
            worker.succeeded = True
            self._on_change()

    def _on_store_exit(self, store: StoreServer) -> None:
        # Ranks would wait half an hour for a store that is gone.
        running = self._running()
        if running:
            ending = store.ending()
            name = f"The store that this node serves to the workers (pid {store.child.pid})"
            self._fail(running[0], ending.code, f"{name} {ending.report()}")

    def _fail(self, worker: _Worker, code: int, report: str = "") -> None:
        """Records a worker's first failure, unless we are stopping it anyway."""
        if self._stopping or worker.failure:
            return
        worker.stderr.drain()
        if worker.hang:
            code = -signal.SIGKILL
            report = worker.hang.make_report()
        note = worker.note or _ExitNote(code)
        report = (
            report
            or note.traceback
            or recorded_traceback(worker.error_file)
            or traceback_in(worker.stderr.tail, code)
        )
        # A shell reports its child's signal as 128 plus the number.
        killed = code in (-signal.SIGKILL, SIGNAL_EXIT_BASE + signal.SIGKILL) and not worker.hang
        # It would be raised again after a restart.
        training_error = training_error_in(report) if code == 1 else ""
        asks_restart = self._restart_requests.grant(code)
        has_own_cause = worker.hang or training_error or asks_restart
        worker.failure = Failure(
            node=self._node_name,
            rank=self.assignment.first_rank + worker.local_rank,
            local_rank=worker.local_rank,
            pid=worker.child.pid,
            exit_code=code,
            out_of_memory=killed and cgroups.oom_kills() > self._oom_kills_at_start,
            traceback=(training_error or report).rstrip()[-LONGEST_TRACEBACK:],
            time=note.time or time.time(),
            secondary=looks_secondary(report) and not has_own_cause,
            lasting=bool(training_error),
            hang=worker.hang.summary if worker.hang else "",
            asks_restart=asks_restart,
            state_lost=bool(training_error) and is_state_lost(report),
            node_fault=node_fault_in(report) if training_error else None,
        )
        _log.debug("%s", replace(worker.failure, traceback=""))
        self._on_change()


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
