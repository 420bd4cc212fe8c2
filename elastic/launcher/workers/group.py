"""One generation's workers on this node: started, watched and stopped together."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from elastic import cgroups
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.output.worker_logs import WorkerLogs, WorkerStream
from elastic.launcher.process import spawn_server
from elastic.launcher.process.spawner import ChildProcess, ProcessSpawner, StoreServer
from elastic.launcher.workers import failure as post_mortem
from elastic.launcher.workers.env import worker_variables
from elastic.launcher.workers.failure import RestartRequests
from elastic.rendezvous.protocol.messages import ExitProgress, Failure, Generation, NodeAssignment

# A worker that has raised, and is still there after this long, is stuck on its way out.
SLOW_EXIT = 5.0
# Whoever kills a whole node takes a moment to get from a worker to its launcher.
_NODE_KILL_SPREAD = 0.1
_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_RECHECK_INTERVAL = 0.02
# A hung worker dies as soon as it has written its stacks, unless it is stuck in the kernel.
_STACK_TIMEOUT = 2.0


@dataclass
class _Worker:
    local_rank: int
    child: ChildProcess
    streams: tuple[WorkerStream, WorkerStream]
    notes: socket.socket
    error_file: str
    # What it said when its script raised or called sys.exit; only a warm worker does.
    last_note: dict[str, Any] | None = None
    # How it hung, and what gives the rest of the report.
    hang: tuple[str, Callable[[], str]] | None = None
    failure: Failure | None = None
    succeeded: bool = False


class WorkerGroup:
    def __init__(
        self,
        config: LaunchConfig,
        node_name: str,
        processes: ProcessSpawner,
        generation: Generation,
        seat: NodeAssignment,
        requests: RestartRequests,
        on_change: Callable[[], None],
    ) -> None:
        self.generation = generation
        self.seat = seat
        self._config = config
        self._node_name = node_name
        self._processes = processes
        self._requests = requests
        self._on_change = on_change
        self._workers: list[_Worker] = []
        # For each worker, where it finds the page for its progress.
        self.pages: list[str] = []
        # For each rank of the generation, if the workers may use Paddle.
        self.endpoints: list[str] = []
        self._store: ChildProcess | None = None
        self._oom_kills = cgroups.oom_kills()
        self._stopping = False
        self._kill_at = 0.0
        self._loop = asyncio.get_running_loop()

    @property
    def progress(self) -> ExitProgress:
        succeeded = sum(worker.succeeded for worker in self._workers)
        if succeeded == self._config.workers:
            return ExitProgress.ALL_SUCCEEDED
        return ExitProgress.SOME_SUCCEEDED if succeeded else ExitProgress.RUNNING

    @property
    def training(self) -> bool:
        return bool(self._running()) and not self.failures and not self._stopping

    @property
    def failures(self) -> tuple[Failure, ...]:
        """Only the first keeps its traceback: a thousand would not fit a message."""
        found = sorted((w.failure for w in self._workers if w.failure), key=Failure.order)
        return (*found[:1], *(replace(failure, traceback="") for failure in found[1:]))

    async def start(
        self, logs: WorkerLogs, run: str, interface: str | None, store: StoreServer | None
    ) -> None:
        self._requests.workers_start()
        for local_rank in range(self._config.workers):
            await self._start_worker(local_rank, logs, run, interface)
        if store is not None:
            self._store = store.child
            store.child.exit_code.add_done_callback(lambda _: self._on_store_exit(store))

    def pass_on(self, number: int) -> None:
        for worker in self._running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.child.pid, number)

    def pid_of(self, local_rank: int) -> int | None:
        """While it runs."""
        return next((w.child.pid for w in self._running() if w.local_rank == local_rank), None)

    def fail_as_hung(self, local_rank: int, how: str, report: Callable[[], str]) -> None:
        """The caller then kills it. `report` is called once it has ended, or should have."""
        worker = self._workers[local_rank]
        if worker.hang is None:
            worker.hang = how, report
            self._loop.call_later(_STACK_TIMEOUT, self._fail, worker, -signal.SIGKILL)

    def kill_now(self) -> None:
        self._kill_at = -1.0

    async def stop(self, number: int, grace: float) -> None:
        """Signal the workers, give them `grace` seconds, and leave nothing of theirs running."""
        exiting = []
        for worker in self._running():
            self._read_note(worker)
            if worker.hang:
                self._fail(worker, -signal.SIGKILL)
            # A new interpreter sends no note, and may exit well after a peer that it broke.
            if self.failures and post_mortem.recorded_traceback(worker.error_file):
                worker.last_note = worker.last_note or {"code": 1}
            if worker.last_note:
                self._fail(worker, worker.last_note["code"])
                # Its exit handlers may be saving something. One that only lost a peer need not.
                if worker.failure and not worker.failure.secondary:
                    exiting.append(worker.child.pid)
                    grace = max(grace, self._config.shutdown_timeout)
        self._stopping = True
        spare = exiting + ([self._store.pid] if self._store else [])
        groups = self._processes.signal_all(number, spare) | set(exiting)
        groups &= {worker.child.pid for worker in self._workers}
        if self._kill_at >= 0:
            self._kill_at = time.monotonic() + grace

        # A wrapper script dies at once, while the program that it started is still saving.
        while (self._running() or any(map(_group_exists, groups))) and not self._out_of_time():
            await self._next_exit()
        await self._processes.sweep()
        for failure in self.failures:
            if failure.exit_code in _KILLED_FROM_OUTSIDE and not failure.out_of_memory:
                await asyncio.sleep(min(failure.time + _NODE_KILL_SPREAD - time.time(), 1))
        self.close()

    def close(self) -> None:
        self._stopping = True
        for worker in self._workers:
            self._close_notes(worker)
            for stream in worker.streams:
                stream.close()
            with contextlib.suppress(OSError):
                os.remove(worker.error_file)

    async def _start_worker(
        self, local_rank: int, logs: WorkerLogs, run: str, interface: str | None
    ) -> None:
        generation = self.generation
        rank = self.seat.first_rank + local_rank
        error_file = os.path.join(self._processes.scratch, f"error-{generation.number}-{rank}.json")
        page = self.pages[local_rank]
        seat = self.seat
        variables = worker_variables(
            self._config, generation, seat, local_rank, error_file, interface, page, self.endpoints
        )
        out, err = (logs.open(run, generation.number, rank, local_rank, fd) for fd in (1, 2))
        notes, their_notes = spawn_server.channel_pair()
        try:
            child = await self._processes.start_worker(
                local_rank, variables, [out.worker_end, err.worker_end], their_notes.fileno()
            )
        finally:
            for fd in (out.worker_end, err.worker_end, their_notes.detach()):
                os.close(fd)
        worker = _Worker(local_rank, child, (out, err), notes, error_file)
        self._workers.append(worker)
        notes.setblocking(False)
        self._loop.add_reader(notes, self._read_note, worker)
        child.exit_code.add_done_callback(lambda code: self._on_exit(worker, code.result()))

    def _running(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.child.exit_code.done()]

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._kill_at

    async def _next_exit(self) -> None:
        # Nothing announces that a process group has emptied.
        exits = [worker.child.exit_code for worker in self._running()]
        await asyncio.wait(
            exits or [self._loop.create_future()],
            timeout=_RECHECK_INTERVAL,
            return_when=asyncio.FIRST_COMPLETED,
        )

    def _read_note(self, worker: _Worker) -> None:
        try:
            data = worker.notes.recv(1 << 18)
        except OSError:
            return
        self._close_notes(worker)
        with contextlib.suppress(ValueError):
            worker.last_note = note = json.loads(data)
            self._loop.call_later(SLOW_EXIT, self._on_slow_exit, worker, note["code"])

    def _close_notes(self, worker: _Worker) -> None:
        if worker.notes.fileno() >= 0:
            self._loop.remove_reader(worker.notes)
            worker.notes.close()

    def _on_slow_exit(self, worker: _Worker, code: int) -> None:
        if not worker.child.exit_code.done():
            self._fail(worker, code)

    def _on_exit(self, worker: _Worker, code: int) -> None:
        self._read_note(worker)
        if code != 0 or worker.hang:
            self._fail(worker, code)
        elif not self._stopping and worker.failure is None:
            # Exit code 0 in answer to our signal does not mean that the work is done.
            worker.succeeded = True
            self._on_change()

    def _on_store_exit(self, store: StoreServer) -> None:
        """Ranks would wait half an hour for a store that is gone."""
        if running := self._running():
            ending = store.ending()
            name = f"The store that this node serves to the workers (pid {store.child.pid})"
            self._fail(running[0], ending.code, f"{name} {ending.report()}")

    def _fail(self, worker: _Worker, code: int, text: str = "") -> None:
        if self._stopping or worker.failure:
            return
        note = worker.last_note or {}
        stderr = worker.streams[1]
        stderr.drain()
        if worker.hang:
            code = -signal.SIGKILL
            text = worker.hang[1]()
        text = (
            text
            or note.get("traceback")
            or post_mortem.recorded_traceback(worker.error_file)
            or post_mortem.traceback_in(stderr.tail, code)
        )
        # A shell reports its child's signal as 128 plus the number.
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not worker.hang
        message = post_mortem.training_error_in(text) if code == 1 else ""
        asks_restart = self._requests.grants(code)
        is_own = worker.hang or message or asks_restart
        worker.failure = Failure(
            node=self._node_name,
            rank=self.seat.first_rank + worker.local_rank,
            local_rank=worker.local_rank,
            pid=worker.child.pid,
            exit_code=code,
            out_of_memory=killed and cgroups.oom_kills() > self._oom_kills,
            traceback=(message or text).rstrip()[-post_mortem.LONGEST_TRACEBACK :],
            time=note.get("time", time.time()),
            secondary=post_mortem.looks_secondary(text) and not is_own,
            lasting=bool(message),
            hang=worker.hang[0] if worker.hang else "",
            asks_restart=asks_restart,
            state_lost=bool(message) and post_mortem.tells_of_lost_state(text),
        )
        self._on_change()


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
