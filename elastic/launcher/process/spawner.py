"""Starts and kills the agent's processes, through the reaper and the fork server."""

import asyncio
import contextlib
import functools
import logging
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from elastic.concurrency.exits import OutputTail, ProcessExit
from elastic.concurrency.threads import off_loop
from elastic.formatting import describe_exit_code, listed
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import BrokenNodeError
from elastic.launcher.forkserver import entry
from elastic.launcher.forkserver.analysis.reader import plan_imports
from elastic.launcher.forkserver.import_plan import ImportPlan
from elastic.launcher.forkserver.standby_pool import StandbyPool
from elastic.launcher.process import descendants, spawn_server
from elastic.launcher.process.spawn_client import (
    ChildProcess,
    ServerDiedError,
    SpawnClient,
    SpawnError,
)
from elastic.launcher.process.spawn_server import Message
from elastic.launcher.workers.env import local_rank_variables, node_environment, per_worker_names

_log = logging.getLogger(__name__)

# Imports from a cold network filesystem take minutes.
_WARM_UP_TIMEOUT = 600.0
# From the closing of a process's channel until its exit code is known.
_EXIT_TIMEOUT = 1.0
# For processes to die, even once the launcher is out of time; and once they have had that chance.
_LEAST_WAIT = 2.0
_LEAST_FURTHER_WAIT = 0.5
_LONGEST_WAIT = descendants.KILL_TIMEOUT + 5
_RECHECK_INTERVAL = _LEAST_FURTHER_WAIT / 4

_T = TypeVar("_T")


@dataclass(frozen=True)
class StoreServer:
    """The process that serves torch's store to one generation."""

    child: ChildProcess
    output: OutputTail

    def ending(self) -> ProcessExit:
        """Tells how it ended, once it has."""
        return ProcessExit(self.child.exit_code.result(), self.output.text())


class ProcessSpawner:
    """Owns the reaper and the fork server. Making it starts the reaper."""

    def __init__(
        self,
        config: LaunchConfig,
        *,
        say: Callable[[str], None],
        on_change: Callable[[], None],
        variables: dict[str, str],
    ) -> None:
        """`variables` go to every process, beside the node's."""
        # A folder for the workers' small files, which the reaper removes.
        self.scratch = tempfile.mkdtemp(prefix="elastic-")
        # Those that a fork server has imported for the script.
        self.frameworks: list[str] = []
        self._config = config
        self._say = say
        self._on_change = on_change
        self._environment = node_environment(config) | variables
        self._children: dict[int, ChildProcess] = {}
        # Of the health commands, notice commands and probes that are running.
        self._command_pids: set[int] = set()
        self._stop_waiting_at = math.inf
        self._least_wait = _LEAST_WAIT

        self._plan: ImportPlan | None = None
        self._fork_server: SpawnClient | None = None
        # 0 until it is ready.
        self._fork_server_pid = 0
        self._fork_server_has_store = False
        # Has its result if the fork server dies, and is cancelled once that one is not wanted.
        self._fork_server_death: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._standbys = self._make_standbys([])

        # Should the reaper be the one that is killed, the agent cleans up after it.
        descendants.adopt_orphans()
        ours, theirs = spawn_server.channel_pair()
        with theirs:
            self._reaper_process = self._start_reaper(theirs)
        self._reaper = SpawnClient(ours, self._children, on_change)

    @property
    def is_warm(self) -> bool:
        return self._fork_server is not None and self._fork_server.alive

    @property
    def can_serve_store(self) -> bool:
        return self.is_warm and self._fork_server_has_store

    # Starting

    async def start_worker(
        self, local_rank: int, variables: dict[str, str], *, output: Sequence[int], exit_notes: int
    ) -> ChildProcess:
        """Starts a worker in the fastest way there is: a standby, a fork, or a new program.

        `output` is its stdout and stderr. A warm worker sends an exit note on `exit_notes`.
        """
        command = self._config.command
        request: Message = {"kind": "worker", "argv": command.argv(local_rank)}
        if not self.is_warm:
            _log.debug("local rank %d starts cold", local_rank)
            request["environment"] = self._environment | variables
            return await self._spawn(self._reaper, request, output)

        request["variables"] = variables
        request["arguments"] = command.arguments_for(local_rank)
        fds = [*output, exit_notes]
        child = self._standbys.wake(local_rank, request, fds)
        _log.debug("local rank %d starts from %s", local_rank, "a standby" if child else "a fork")
        if child is None:
            child = await self._spawn(self._fork_server, request, fds)
        if local_rank == self._config.workers - 1:
            self._standbys.refill_soon()
        return child

    async def start_store(self, listener: socket.socket, address: str) -> StoreServer:
        """Forks a process that serves torch's store on the listening socket."""
        with OutputTail() as output:
            request = {"kind": "store", "address": address}
            fds = [output.sink, output.sink, listener.fileno()]
            child = await self._spawn(self._fork_server, request, fds)
        return StoreServer(child, output)

    async def run_command(self, argv: Sequence[str], timeout: float) -> ProcessExit | None:
        """Runs a command or a probe. Returns how it ended, or None if it had to be killed."""
        with OutputTail() as output:
            request = {"argv": list(argv), "environment": self._environment}
            child = await self._spawn(self._reaper, request, [output.sink, output.sink])
        self._command_pids.add(child.pid)
        child.exit_code.add_done_callback(lambda _: self._command_pids.discard(child.pid))
        try:
            await asyncio.wait([child.exit_code], timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        if not child.exit_code.done():
            return None
        return ProcessExit(child.exit_code.result(), output.text())

    async def _spawn(
        self, server: SpawnClient | None, request: Message, fds: Sequence[int]
    ) -> ChildProcess:
        assert server is not None
        try:
            return await server.spawn(request, fds)
        except SpawnError as error:
            await self._report_any_death(error)
            who = "reaper" if server is self._reaper else "fork server"
            raise BrokenNodeError(
                f"this node's {who} could not start a process: {error}. "
                "Check its memory and process limits, and start the launcher again."
            ) from None

    async def _report_any_death(self, error: SpawnError) -> None:
        """Raises if the reaper has died, and lets a dead fork server's own error be shown first."""
        self.check_reaper()
        if isinstance(error, ServerDiedError):
            await self._wait_for_fork_server_exit()

    # The reaper

    def check_reaper(self) -> None:
        """Raises a `BrokenNodeError` if the reaper has died."""
        if self._reaper.alive:
            return
        try:
            how = describe_exit_code(self._reaper_process.wait(_EXIT_TIMEOUT))
        except subprocess.TimeoutExpired:
            how = "has stopped answering"
        raise BrokenNodeError(
            f"the process that keeps this node's workers (pid {self._reaper_process.pid}) "
            f"{how}. Start the launcher again to rejoin the job."
        )

    def kill_workers_at(self, deadline: float, ticket: str) -> None:
        """Has the reaper kill the workers then, unless a later call has moved the deadline."""
        self._reaper.notify(
            {
                "deadline": deadline,
                "ticket": ticket,
                "leeway": self._config.spec.heartbeat_timeout,
                "spare": [self._fork_server_pid],
            }
        )

    def reaper_killed(self, ticket: str) -> bool:
        """Whether the reaper has killed that generation's workers at their deadline."""
        # Their exits may come from the fork server, and overtake the reaper's message.
        self._reaper.read_pending()
        return self._reaper.overdue_ticket == ticket

    def _start_reaper(self, channel: socket.socket) -> subprocess.Popen[bytes]:
        python = [sys.executable, "-P", "-X", "faulthandler"]
        ignored_signals = [str(number.value) for number in self._config.time_limit_signals]
        arguments = [str(channel.fileno()), self.scratch, *ignored_signals]
        # It shares our stderr, since it may have to speak after we have gone.
        return subprocess.Popen(
            [*python, "-m", "elastic.launcher.process.reaper", *arguments],
            stdout=subprocess.DEVNULL,
            pass_fds=[channel.fileno()],
            start_new_session=True,
        )

    # The fork server

    async def warm_up(self) -> None:
        """Makes sure of a fork server that fits the script as it is now. No worker may run."""
        if self._config.warm:
            await self._refresh_fork_server()
        await self._standbys.fill()

    async def warm_up_afresh(self) -> None:
        """Replaces the fork server, which may hold what has been repaired. No worker may run."""
        self._plan = None
        await self.warm_up()

    async def _refresh_fork_server(self) -> None:
        died = self._fork_server is not None and not self._fork_server.alive
        if self._plan and not died:
            changed = await off_loop(self._plan.sources_changed)
            if not changed:
                return
        plan = await off_loop(plan_imports, self._config.command, self._environment)
        if died:
            await self._wait_for_fork_server_exit()
        if died or self._plan is None or plan.imports != self._plan.imports:
            _log.debug(
                "starting a fork server for %d imports; one died: %s", len(plan.imports), died
            )
            await self._drop_fork_server()
            try:
                await self._start_fork_server(plan)
            except SpawnError as error:
                await self._report_any_death(error)
                await self._drop_fork_server()
                self._say(f"workers start cold, without the fork server: {error}")
        self._plan = plan

    async def _start_fork_server(self, plan: ImportPlan) -> None:
        command = self._config.command
        per_worker = per_worker_names(self._config)
        environment = {
            name: value for name, value in self._environment.items() if name not in per_worker
        }
        request = {
            # The script is there for `ps` to show.
            "argv": [sys.executable, "-u", entry.__file__, command.target, *command.arguments],
            "environment": environment,
            "shielded": True,
        }
        ours, theirs = spawn_server.channel_pair()
        self._fork_server = SpawnClient(ours, self._children, self._on_change)
        # A pipe, since Python decides once whether its streams can seek, and a worker's cannot.
        with theirs, OutputTail() as output:
            fds = [output.sink, output.sink, theirs.fileno()]
            first = await self._spawn(self._reaper, request, fds)
            self._watch_fork_server(first, output)

        setup = {
            "kind": command.kind,
            "target": command.target,
            "arguments": command.arguments,
            "folder": command.first_import_folder,
            "per_worker": per_worker,
            "imports": plan.imports,
        }
        ready = await self._fork_server.call(setup, timeout=_WARM_UP_TIMEOUT)
        _log.debug("the fork server is ready: %s", ready)
        self._fork_server_pid = ready["pid"]
        self._fork_server_has_store = ready["serves_store"]
        self.frameworks = ready["frameworks"]
        self._standbys = self._make_standbys(ready["for_standbys"])
        await self._standbys.fill()
        self._say_skipped_imports(ready["skip_reasons"] | self._standbys.skip_reasons, plan)

    def _say_skipped_imports(self, skip_reasons: dict[str, str], plan: ImportPlan) -> None:
        reasons = [f"{module} {why}" for module, why in skip_reasons.items() if why]
        if plan.caveat:
            reasons.append(plan.caveat)
        if reasons:
            self._say(
                f"some imports are left to each worker, which slows restarts: {listed(reasons)}"
            )

    def _watch_fork_server(self, first: ChildProcess, output: OutputTail) -> None:
        """Shows its error if it dies.

        With each import it moves to a new process, which the reaper adopts, and the last one exits
        with 0. So its pid is known only once it is ready.
        """
        death: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._fork_server_death = death

        def on_exit(pid: int, code: int) -> None:
            may_be_server = self._fork_server_pid in (0, pid)
            if code != 0 and may_be_server and not death.done():
                ending = ProcessExit(code, output.text())
                self._say(f"the fork server (pid {pid}) {ending.report()}")
                death.set_result(code)

        first.exit_code.add_done_callback(lambda code: on_exit(first.pid, code.result()))
        self._reaper.on_orphan_exit = on_exit

    async def _wait_for_fork_server_exit(self) -> None:
        # Its channel closes before the reaper has its exit code.
        await asyncio.wait([self._fork_server_death], timeout=_EXIT_TIMEOUT)

    def _make_standbys(self, modules: list[str]) -> StandbyPool:
        local_ranks = range(self._config.workers if modules else 0)
        return StandbyPool(
            modules,
            [local_rank_variables(self._config, rank) for rank in local_ranks],
            fork=functools.partial(self._spawn, self._fork_server),
            say=self._say,
            timeout=_WARM_UP_TIMEOUT,
        )

    async def _drop_fork_server(self) -> None:
        self._fork_server_death.cancel()
        self._standbys.close()
        self._standbys = self._make_standbys([])
        if self._fork_server is not None:
            self._fork_server.close()
            self._fork_server = None
            self._fork_server_pid = 0
            self._fork_server_has_store = False
            await self.kill_workers()

    # Stopping

    def signal_workers(self, number: int, spare: Sequence[int]) -> set[int]:
        """Signals the workers and all that they have started. Returns their process groups."""
        living = descendants.living_descendants(
            self._reaper_process.pid, {*self._helper_pids(), *spare}
        )
        groups = {}
        for process in living:
            with contextlib.suppress(ProcessLookupError):
                group = os.getpgid(process.pid)
                # A notice command that exits 0 on SIGTERM would seem to have found a notice.
                if group not in self._command_pids:
                    groups[process] = group
        descendants.signal_each(groups, number)
        return set(groups.values())

    def worker_pids(self) -> list[int]:
        """Returns the pids of the workers, and of all that they have started. It may block."""
        living = descendants.living_descendants(self._reaper_process.pid, self._helper_pids())
        return [process.pid for process in living]

    async def kill_workers(self) -> None:
        """Kills everything below the reaper but the fork server and the standbys."""
        stuck = await self._run_bounded(
            descendants.kill_descendants, self._reaper_process.pid, self._helper_pids()
        )
        if stuck:
            raise BrokenNodeError(
                f"SIGKILL did not end process {listed(stuck)}, which is probably stuck in a "
                "device driver or a filesystem. This node leaves the job; check the machine."
            )

    async def close(self) -> None:
        """Ends the reaper, and with it everything below. It may be called again."""
        self._fork_server_death.cancel()
        self._standbys.close()
        if self._fork_server is not None:
            self._fork_server.close()
        self._reaper.close()
        await self._run_bounded(self._reaper_process.wait)
        await self._run_bounded(functools.partial(shutil.rmtree, self.scratch, ignore_errors=True))

    async def kill_remaining(self) -> None:
        """Kills whatever is still below the launcher."""
        self._least_wait = _LEAST_FURTHER_WAIT
        await self._run_bounded(descendants.kill_descendants, os.getpid())
        descendants.reap_children()

    def stop_waiting_in(self, delay: float) -> None:
        """Limits the wait for processes that outlast SIGKILL, as one stuck in a filesystem may."""
        self._stop_waiting_at = min(self._stop_waiting_at, time.monotonic() + delay)

    def _helper_pids(self) -> set[int]:
        return {self._fork_server_pid, *self._standbys.pids}

    async def _run_bounded(self, work: Callable[..., _T], *arguments: object) -> _T | None:
        """Returns the result of blocking work, or None if the launcher cannot wait for it."""
        began = time.monotonic()
        result = off_loop(work, *arguments)
        while not result.done():
            # Read anew each time, since a signal may bring it forward.
            deadline = min(self._stop_waiting_at, began + _LONGEST_WAIT)
            if time.monotonic() >= max(deadline, began + self._least_wait):
                _log.debug("no time is left to wait for %s", work)
                self._least_wait = _LEAST_FURTHER_WAIT
                result.cancel()
                return None
            await asyncio.wait([result], timeout=_RECHECK_INTERVAL)
        return result.result()
