"""The part of a node that follows the coordinator and supervises the workers."""

import asyncio
import contextlib
import math
import os
import secrets
import signal
import socket
import time
from collections.abc import Coroutine

from elastic.launcher import descendants
from elastic.launcher.config import Config
from elastic.launcher.console import Console
from elastic.launcher.environment import gloo_interface
from elastic.launcher.errors import ExitCode, GaveUpError, UsageError
from elastic.launcher.logs import Logs
from elastic.launcher.narrator import Narrator
from elastic.launcher.processes import Processes
from elastic.launcher.signals import PASSED_ON, handle_signals
from elastic.launcher.store import StoreHost
from elastic.launcher.workers import WorkerGroup
from elastic.phrases import seconds
from elastic.rendezvous.client import RefusedError, RendezvousClient
from elastic.rendezvous.embedded import EmbeddedRendezvous, Route
from elastic.rendezvous.messages import (
    PROTOCOL_VERSION,
    Directive,
    Halt,
    Hello,
    NodeInfo,
    Notice,
    Outcome,
    Proposal,
    Urgency,
)
from elastic.rendezvous.participant import Action, Launch, Participant

# A takeover on this machine is over before it is worth a line.
_QUIET_TROUBLE = 2.0


class Agent:
    def __init__(self, config: Config, console: Console) -> None:
        self._config, self._console = config, console
        self._id = secrets.token_hex(8)
        self._name = f"{socket.gethostname()[:200]}-{os.getpid()}"
        self._narrator = Narrator(config, self._name, console)
        self._logs = Logs(config, console)
        self._participant = Participant()
        self._changed = asyncio.Event()
        self._address = ""
        self._interfaces: dict[str, str | None] = {}
        self._group: WorkerGroup | None = None
        self._stop_signal: int | None = None
        self._waiting_since: float | None = None
        handle_signals(config, self._on_signal)
        self._processes = Processes(config, console.say, self._changed.set)
        self._store = StoreHost(config, self._processes)
        rendezvous = EmbeddedRendezvous(config.meeting.endpoint, self._id)
        self._client = RendezvousClient(
            rendezvous, self._hello, self._on_message, self._changed.set
        )

    async def run(self) -> int:
        """Returns the exit code, or raises a `LauncherError`."""
        self._task = self._begin(self._warm_up())
        self._attending = self._begin(self._client.run())
        try:
            return await self._follow()
        except RefusedError as error:
            raise UsageError(str(error)) from None
        finally:
            for task in (self._task, self._attending):
                task.cancel()
            await asyncio.gather(self._task, self._attending, return_exceptions=True)
            self._store.close()
            # Workers first: the job may go on the moment that this node's stream closes.
            if self._participant.working:
                await self._processes.close()
            await asyncio.gather(self._processes.close(), self._client.close())
            if self._group:
                self._group.close()
            descendants.kill_descendants(os.getpid())
            descendants.reap_children()

    async def _follow(self) -> int:
        participant = self._participant
        while True:
            self._changed.clear()
            self._processes.check()
            for task in (self._task, self._attending):
                if task.done():
                    task.result()
            record = participant.record
            if record and record.outcome:
                self._narrator.end(record)
                failed = record.outcome is Outcome.FAILED
                return ExitCode.SCRIPT_FAILED if failed else ExitCode.FINISHED
            if self._stop_signal is not None and not participant.working:
                return 128 + self._stop_signal

            deadline = self._check_patience()
            if self._task.done() and (action := participant.next_action()):
                self._task = self._begin(self._perform(action))
            self._client.publish(participant.status)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(deadline - time.monotonic(), 3600)):
                    await self._changed.wait()

    def _begin(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    def _check_patience(self) -> float:
        """Enforce the grace period and the join timeout. Returns when to check again."""
        client, participant, spec = self._client, self._participant, self._config.spec
        now, deadline = time.monotonic(), math.inf
        group = self._group if participant.working else None
        training = group is not None and group.training
        if client.trouble is not None:
            if now < client.trouble_since + _QUIET_TROUBLE or client.trouble == client.CONNECTING:
                deadline = max(client.trouble_since + _QUIET_TROUBLE, now + 0.1)
            else:
                self._narrator.trouble(client.trouble, training)
            # After a long freeze of its own, a node gets one chance to reconnect first.
            limit = max(
                client.last_heard + spec.unattended_limit,
                client.trouble_since + spec.heartbeat_timeout,
            )
            if training and now >= limit:
                participant.outlast_grace()
            elif training:
                deadline = min(deadline, limit)

        directive = participant.directive
        wait = directive.wait if directive else None
        if training or (directive and client.trouble is None and _job_is_running(directive)):
            self._waiting_since = None
        elif client.trouble is not None or (wait and wait.short_of_nodes):
            self._waiting_since = self._waiting_since or now
            if now < self._waiting_since + self._config.join_timeout:
                deadline = min(deadline, self._waiting_since + self._config.join_timeout)
            elif client.trouble != client.CONNECTING:
                raise self._give_up(wait.reason if wait else "")
        return deadline

    def _give_up(self, waiting_for: str) -> GaveUpError:
        meeting, waited = self._config.meeting, seconds(self._config.join_timeout)
        if self._client.trouble is None:
            advice = meeting.advice or "Check that the others have the same --rdzv-id and endpoint."
            return GaveUpError(
                f"job {meeting.job} gave up after {waited} of {waiting_for}. {advice} "
                "--rdzv-conf join_timeout=SECONDS waits longer."
            )
        if self._group and self._participant.working:
            self._narrator.unreported(self._group.failures)
        return GaveUpError(
            f"gave up after {waited}: cannot reach the coordinator at {meeting.endpoint}: "
            f"{self._client.trouble}. Check the address, that a launcher runs on that machine, and "
            "that no firewall is between. --rdzv-conf join_timeout=SECONDS waits longer."
        )

    # Actions

    async def _warm_up(self) -> None:
        await self._processes.warm_up()
        self._participant.warmed()

    async def _perform(self, action: Action) -> None:
        match action:
            case Proposal():
                self._store.close()
                await self._processes.warm_up()
                store = await self._store.open(self._address) if action.opens_store else None
                self._participant.promise(action, store)
            case Launch(generation, seat):
                assert self._participant.record is not None
                run = self._participant.record.run
                self._group = group = WorkerGroup(
                    self._config, self._name, self._processes, generation, seat, self._on_workers
                )
                interface = await self._interface(seat.address)
                await group.start(self._logs, run, interface, self._store.server)
            case Halt():
                await self._halt(action)

    async def _halt(self, halt: Halt) -> None:
        config, group = self._config, self._group
        assert group is not None
        if self._client.trouble is not None and self._stop_signal is None:
            self._console.say(f"stopping the workers: {halt.reason}")
        grace = config.shutdown_timeout
        if halt.urgency is Urgency.BROKEN:
            grace = config.abort_timeout
            if self._client.trouble is not None:
                # The coordinator counts on them being gone by then.
                grace = min(grace, config.spec.heartbeat_timeout)
        await group.stop(self._stop_signal or signal.SIGTERM, grace)
        self._store.close()
        self._participant.report(group.progress, group.failures, stopped=True)
        self._client.publish(self._participant.status)

    async def _interface(self, address: str) -> str | None:
        if address not in self._interfaces:
            environ = self._config.environment
            self._interfaces[address] = await asyncio.to_thread(gloo_interface, address, environ)
        return self._interfaces[address]

    # What the agent hears

    def _hello(self, route: Route, session: int) -> Hello:
        config, participant = self._config, self._participant
        self._address = config.local_addr or route.own_address
        node = NodeInfo(
            id=self._id,
            name=self._name,
            workers=config.workers,
            address=self._address,
            endpoint_address=route.endpoint_address,
            role=config.role,
            node_rank=config.node_rank,
            node_rank_is_exclusive=config.node_rank_is_exclusive,
            wants_events=config.events is not None,
        )
        job, status = config.meeting.job, participant.status
        return Hello(PROTOCOL_VERSION, job, config.spec, node, session, status, participant.record)

    def _on_message(self, message: Directive | Notice) -> None:
        if isinstance(message, Notice):
            self._narrator.notice(message)
        else:
            self._participant.receive(message)
            self._narrator.directive(message)
            self._changed.set()

    def _on_workers(self) -> None:
        assert self._group is not None
        self._participant.report(self._group.progress, self._group.failures, stopped=False)
        self._changed.set()

    def _on_signal(self, number: signal.Signals) -> None:
        group = self._group if self._participant.working else None
        if number in PASSED_ON:
            if group:
                group.pass_on(number)
        elif self._stop_signal is None:
            self._stop_signal = number
            self._participant.leave(number.name)
            self._client.publish(self._participant.status)
            self._narrator.leaving(number.name)
        elif number == signal.SIGINT and group:
            group.kill_now()
        self._changed.set()


def _job_is_running(directive: Directive) -> bool:
    return directive.record.generation is not None and not directive.record.settled
