"""The agent's handle on the keeper and the fork server, which start processes for it."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from elastic.concurrency.exits import OutputTail, ProcessExit
from elastic.concurrency.threads import off_loop
from elastic.formatting import describe_exit_code, listed, seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import BrokenNodeError
from elastic.launcher.forkserver import entry
from elastic.launcher.forkserver.analysis.reader import plan_imports
from elastic.launcher.forkserver.import_plan import ImportPlan
from elastic.launcher.forkserver.standby_pool import StandbyPool
from elastic.launcher.process import descendants, spawn_server
from elastic.launcher.workers.env import local_rank_variables, node_environment, per_worker_names

ANSWER_TIMEOUT = 60.0
# Imports from a cold network filesystem take minutes.
WARM_UP_TIMEOUT = 600.0
# From the closing of a process's channel until its exit code is known.
_EXIT_TIMEOUT = 1.0
# For processes to die, even once the launcher is out of time; and once they have had that chance.
_LEAST_WAIT = 2.0
_LEAST_FURTHER_WAIT = 0.5

_T = TypeVar("_T")


@dataclass(frozen=True)
class ChildProcess:
    pid: int
    exit_code: asyncio.Future[int]


@dataclass(frozen=True)
class StoreServer:
    child: ChildProcess
    output: OutputTail

    def ending(self) -> ProcessExit:
        return ProcessExit(self.child.exit_code.result(), self.output.text())


class _SpawnerError(Exception):
    pass


class _SpawnerDiedError(_SpawnerError):
    def __init__(self) -> None:
        super().__init__("it has died")


class _Spawner:
    """The agent's end of a channel. Answers come in the order of the requests."""

    def __init__(
        self,
        channel: socket.socket,
        children: dict[int, ChildProcess],
        on_change: Callable[[], None],
    ) -> None:
        self.alive = True
        # The ticket of the last generation whose workers it killed at their deadline.
        self.overdue = ""
        # Takes the pid and exit code of a process that it has adopted, and did not start.
        self.on_orphan_exit: Callable[[int, int], None] = lambda *_: None
        self._channel = channel
        self._children = children
        self._on_change = on_change
        self._answers: deque[asyncio.Future[spawn_server.Message]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(channel, self.catch_up)

    async def ask(
        self,
        request: spawn_server.Message,
        fds: Sequence[int] = (),
        timeout: float = ANSWER_TIMEOUT,
    ) -> spawn_server.Message:
        try:
            spawn_server.send(self._channel, request, fds)
        except OSError:
            raise _SpawnerDiedError from None
        answer: asyncio.Future[spawn_server.Message] = self._loop.create_future()
        self._answers.append(answer)
        try:
            message = await asyncio.wait_for(answer, timeout)
        except TimeoutError:
            raise _SpawnerError(f"it did not answer in {seconds(timeout)}") from None
        if "died" in message:
            raise _SpawnerDiedError
        if "error" in message:
            raise _SpawnerError(message["error"])
        return message

    def tell(self, note: spawn_server.Message) -> None:
        # If it has died, the reader finds out.
        with contextlib.suppress(OSError):
            spawn_server.send(self._channel, note)

    def catch_up(self) -> None:
        readable = select.poll()
        if self.alive:
            readable.register(self._channel, select.POLLIN)
        while self.alive and readable.poll(0):
            self._read()

    def close(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._channel)
            self._channel.close()
            while self._answers:
                self._answer({"died": True})

    def _read(self) -> None:
        received = spawn_server.receive(self._channel)
        if received is None:
            self.close()
        elif "exited" in (message := received[0]):
            if child := self._children.pop(message["exited"], None):
                child.exit_code.set_result(message["code"])
            else:
                self.on_orphan_exit(message["exited"], message["code"])
        elif "overdue" in message:
            self.overdue = message["overdue"]
        else:
            if pid := message.get("started"):
                # Here, and not in the caller: the exit may be the very next message.
                message["child"] = self._children[pid] = ChildProcess(
                    pid, self._loop.create_future()
                )
            self._answer(message)
        self._on_change()

    def _answer(self, message: spawn_server.Message) -> None:
        if not (answer := self._answers.popleft()).done():
            answer.set_result(message)


class ProcessSpawner:
    def __init__(
        self,
        config: LaunchConfig,
        say: Callable[[str], None],
        on_change: Callable[[], None],
        variables: dict[str, str],
    ) -> None:
        self.scratch = tempfile.mkdtemp(prefix="elastic-")
        self.serves_store = False
        self._config = config
        self._say = say
        self._environment = node_environment(config) | variables
        self._children: dict[int, ChildProcess] = {}
        self._commands: set[int] = set()
        self._on_change = on_change
        self._server: _Spawner | None = None
        self._server_pid = 0
        # Has its result if the fork server dies, and is cancelled once that one is not wanted.
        self._server_death: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._plan: ImportPlan | None = None
        self._stop_waiting_at = math.inf
        self._least_wait = _LEAST_WAIT
        self._standbys = self._make_standbys([])

        # Should the keeper be the one that is killed, the agent cleans up after it.
        descendants.adopt_orphans()
        ours, theirs = spawn_server.channel_pair()
        with theirs:
            module = ["-P", "-X", "faulthandler", "-m", "elastic.launcher.process.reaper"]
            ignored = [str(number.value) for number in config.time_limit_signals]
            # It shares our stderr, since it may have to speak after we have gone.
            self._keeper_process = subprocess.Popen(
                [sys.executable, *module, str(theirs.fileno()), self.scratch, *ignored],
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._keeper = _Spawner(ours, self._children, on_change)

    @property
    def warm(self) -> bool:
        return self._server is not None and self._server.alive

    def check(self) -> None:
        if self._keeper.alive:
            return
        how = "has stopped answering"
        with contextlib.suppress(subprocess.TimeoutExpired):
            how = describe_exit_code(self._keeper_process.wait(_EXIT_TIMEOUT))
        raise BrokenNodeError(
            f"the process that keeps this node's workers (pid {self._keeper_process.pid}) "
            f"{how}. Start the launcher again to rejoin the job."
        )

    async def warm_up(self) -> None:
        """Have a fork server that fits the script as it is now. No worker may be running."""
        died = self._server is not None and not self._server.alive
        plan = self._plan
        if self._config.warm and (died or not plan or await off_loop(plan.sources_changed)):
            await self._follow_plan(died)
        await self._standbys.fill()

    async def _follow_plan(self, died: bool) -> None:
        plan = await off_loop(plan_imports, self._config.command, self._environment)
        if died:
            await self._hear_of_server_death()
        if died or plan != self._plan:
            await self._drop_server()
            try:
                await self._start_server(plan)
            except _SpawnerError as error:
                self.check()
                if isinstance(error, _SpawnerDiedError):
                    await self._hear_of_server_death()
                await self._drop_server()
                self._say(f"workers start cold, without the fork server: {error}")
        self._plan = plan

    async def start_worker(
        self, local_rank: int, variables: dict[str, str], output: Sequence[int], notes: int
    ) -> ChildProcess:
        command = self._config.command
        request: spawn_server.Message = {"kind": "worker", "argv": command.argv(local_rank)}
        if self.warm:
            request |= {"variables": variables, "arguments": command.arguments_for(local_rank)}
            child = self._standbys.wake(local_rank, request, [*output, notes])
            child = child or await self._start(self._server, request, [*output, notes])
            if local_rank == self._config.workers - 1:
                self._standbys.refill_soon()
            return child
        request["environment"] = self._environment | variables
        return await self._start(self._keeper, request, output)

    async def start_command(self, argv: Sequence[str], output: int) -> ChildProcess:
        request = {"argv": list(argv), "environment": self._environment}
        child = await self._start(self._keeper, request, [output, output])
        self._commands.add(child.pid)
        child.exit_code.add_done_callback(lambda _: self._commands.discard(child.pid))
        return child

    async def start_store(self, listener: socket.socket, address: str) -> StoreServer:
        with OutputTail() as output:
            fds = [output.sink, output.sink, listener.fileno()]
            child = await self._start(self._server, {"kind": "store", "address": address}, fds)
        return StoreServer(child, output)

    def kill_workers_at(self, deadline: float, ticket: str) -> None:
        """Have the keeper do so, unless a later call has moved the deadline."""
        leeway = self._config.spec.heartbeat_timeout
        spare = [self._server_pid]
        self._keeper.tell(
            {"deadline": deadline, "ticket": ticket, "leeway": leeway, "spare": spare}
        )

    def killed_workers_of(self, ticket: str) -> bool:
        # Their exits may come from the fork server, and overtake the keeper's word.
        self._keeper.catch_up()
        return self._keeper.overdue == ticket

    def signal_all(self, number: int, spare: Sequence[int]) -> set[int]:
        """Signal all that the workers have started too. Returns their process groups."""
        living = descendants.living_descendants(
            self._keeper_process.pid, {self._server_pid, *self._standbys.pids, *spare}
        )
        groups = {}
        for process in living:
            with contextlib.suppress(ProcessLookupError):
                # A notice command that exits 0 on SIGTERM would seem to have found a notice.
                if (group := os.getpgid(process.pid)) not in self._commands:
                    groups[process] = group
        descendants.signal_each(groups, number)
        return set(groups.values())

    async def sweep(self) -> None:
        """Kill everything but the fork server and the standbys."""
        spare = {self._server_pid, *self._standbys.pids}
        stuck = await self._outwait(descendants.kill_descendants, self._keeper_process.pid, spare)
        if stuck:
            raise BrokenNodeError(
                f"SIGKILL did not end process {listed(stuck)}, which is probably stuck in a "
                "device driver or a filesystem. This node leaves the job; check the machine."
            )

    async def close(self) -> None:
        self._server_death.cancel()
        self._standbys.close()
        if self._server is not None:
            self._server.close()
        self._keeper.close()
        await self._outwait(self._keeper_process.wait)
        await self._outwait(functools.partial(shutil.rmtree, self.scratch, ignore_errors=True))

    async def kill_the_rest(self) -> None:
        """Kills whatever is still below the launcher."""
        self._least_wait = _LEAST_FURTHER_WAIT
        await self._outwait(descendants.kill_descendants, os.getpid())
        descendants.reap_children()

    def stop_waiting_in(self, delay: float) -> None:
        """For processes that outlast SIGKILL, as one that is stuck in a filesystem may."""
        self._stop_waiting_at = min(self._stop_waiting_at, time.monotonic() + delay)

    async def _outwait(self, work: Callable[..., _T], *arguments: object) -> _T | None:
        """Returns the result of blocking work, or None if the launcher cannot wait for it."""
        began = time.monotonic()
        result = off_loop(work, *arguments)
        while not result.done():
            deadline = min(self._stop_waiting_at, began + descendants.KILL_TIMEOUT + 5)
            if time.monotonic() >= max(deadline, began + self._least_wait):
                self._least_wait = _LEAST_FURTHER_WAIT
                result.cancel()
                return None
            await asyncio.wait([result], timeout=_LEAST_FURTHER_WAIT / 4)
        return result.result()

    async def _start(
        self, parent: _Spawner | None, request: spawn_server.Message, fds: Sequence[int]
    ) -> ChildProcess:
        assert parent is not None
        try:
            child: ChildProcess = (await parent.ask(request, fds))["child"]
        except _SpawnerError as error:
            self.check()
            if isinstance(error, _SpawnerDiedError):
                await self._hear_of_server_death()
            who = "keeper" if parent is self._keeper else "fork server"
            raise BrokenNodeError(
                f"this node's {who} could not start a process: {error}. "
                "Check its memory and process limits, and start the launcher again."
            ) from None
        return child

    async def _start_server(self, plan: ImportPlan) -> None:
        command = self._config.command
        per_worker = per_worker_names(self._config)
        request = {
            # The script is there for `ps` to show.
            "argv": [sys.executable, "-u", entry.__file__, command.target, *command.arguments],
            "environment": {k: v for k, v in self._environment.items() if k not in per_worker},
            "shielded": True,
        }
        ours, theirs = spawn_server.channel_pair()
        self._server = _Spawner(ours, self._children, self._on_change)
        # A pipe, since Python decides once whether its streams can seek, and a worker's cannot.
        with theirs, OutputTail() as output:
            fds = [output.sink, output.sink, theirs.fileno()]
            self._watch_server(await self._start(self._keeper, request, fds), output)
        setup = {
            "kind": command.kind,
            "target": command.target,
            "arguments": command.arguments,
            "folder": command.first_import_folder,
            "per_worker": per_worker,
            "imports": [dataclasses.asdict(planned) for planned in plan.imports],
        }
        ready = await self._server.ask(setup, timeout=WARM_UP_TIMEOUT)
        self._server_pid = ready["pid"]
        self.serves_store = ready["serves_store"]
        self._standbys = self._make_standbys(ready["for_standbys"])
        await self._standbys.fill()
        objections = ready["objections"] | self._standbys.objections
        reasons = [f"{module} {why}" for module, why in objections.items() if why]
        if reasons := reasons + [plan.caveat] * bool(plan.caveat):
            self._say(
                f"some imports are left to each worker, which slows restarts: {listed(reasons)}"
            )

    def _watch_server(self, first: ChildProcess, output: OutputTail) -> None:
        """Shows its error if it dies.

        With each import it moves to a new process, which the keeper adopts, and the last one exits
        with 0. So its pid is known only once it is ready.
        """
        death = self._server_death = asyncio.get_running_loop().create_future()

        def on_exit(pid: int, code: int) -> None:
            if code != 0 and self._server_pid in (0, pid) and not death.done():
                self._say(
                    f"the fork server (pid {pid}) {ProcessExit(code, output.text()).report()}"
                )
                death.set_result(code)

        first.exit_code.add_done_callback(lambda code: on_exit(first.pid, code.result()))
        self._keeper.on_orphan_exit = on_exit

    async def _hear_of_server_death(self) -> None:
        """Its channel closes before the keeper has its exit code."""
        await asyncio.wait([self._server_death], timeout=_EXIT_TIMEOUT)

    def _make_standbys(self, modules: list[str]) -> StandbyPool:
        fork = functools.partial(self._start, self._server)
        ranks = range(self._config.workers if modules else 0)
        variables = [local_rank_variables(self._config, rank) for rank in ranks]
        return StandbyPool(modules, variables, fork=fork, say=self._say, timeout=WARM_UP_TIMEOUT)

    async def _drop_server(self) -> None:
        self._server_death.cancel()
        self._standbys.close()
        self._standbys = self._make_standbys([])
        if self._server is not None:
            self._server.close()
            self._server = None
            self._server_pid = 0
            self.serves_store = False
            await self.sweep()


# MERGED
# Running one of the user's commands for its exit code and its last words.


async def run_errand(
    processes: ProcessSpawner, command: Sequence[str], timeout: float
) -> ProcessExit | None:
    """None if it had to be killed."""
    with OutputTail() as output:
        child = await processes.start_command(command, output.sink)
    try:
        await asyncio.wait([child.exit_code], timeout=timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return ProcessExit(child.exit_code.result(), output.text()) if child.exit_code.done() else None
