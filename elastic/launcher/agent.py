"""The part of a node that follows the coordinator and supervises the workers."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import signal
import socket
import time
from collections.abc import Coroutine

from elastic.concurrency.threads import off_loop
from elastic.formatting import seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.config.snapshots import snapshot_server_config
from elastic.launcher.deadlines import Deadlines
from elastic.launcher.errors import BrokenNodeError, ExitCode, UsageError
from elastic.launcher.health.quarantine import QuarantineCheck
from elastic.launcher.health.watchdog import Watchdog
from elastic.launcher.output.console import Console
from elastic.launcher.output.reporter import StatusReporter
from elastic.launcher.output.worker_logs import WorkerLogs
from elastic.launcher.platform.preemption import PreemptionWatcher
from elastic.launcher.process.spawner import ProcessSpawner
from elastic.launcher.signals import handle_signals, is_passed_on
from elastic.launcher.workers.env import gloo_interface
from elastic.launcher.workers.failure import RestartRequests
from elastic.launcher.workers.group import WorkerGroup
from elastic.launcher.workers.store import StoreHost, WorkerPorts
from elastic.net.address import DaemonEndpoint
from elastic.net.probe import Route
from elastic.net.rpc import AGENT_VARIABLE
from elastic.net.security import SettingsError
from elastic.rendezvous.client.participant import Action, Launch, Participant
from elastic.rendezvous.client.resolver import DaemonResolver, HostingError, RefusedError, Resolver
from elastic.rendezvous.client.stream import RendezvousClient
from elastic.rendezvous.embedded.resolver import EmbeddedResolver
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol import ports
from elastic.rendezvous.protocol.messages import (
    PROTOCOL_VERSION,
    Directive,
    ExitProgress,
    Halt,
    Hello,
    JobEvent,
    NodeInfo,
    Outcome,
    Proposal,
    SnapshotHolder,
    Urgency,
)
from elastic.snapshot.server.server import SnapshotServer

_EXIT_CODES = {
    Outcome.FINISHED: ExitCode.FINISHED,
    Outcome.FAILED: ExitCode.SCRIPT_FAILED,
    Outcome.STOPPED: 128 + signal.SIGTERM,
}


class Agent:
    def __init__(
        self, config: LaunchConfig, console: Console, signal_file: int | None = None
    ) -> None:
        """`--local-nodes` writes a stop signal to `signal_file` before it sends it to any node."""
        self._config = config
        self._console = console
        self._signal_file = signal_file
        self._id = secrets.token_hex(8)
        self._name = f"{socket.gethostname()[:64]}-{os.getpid()}"
        self._narrator = StatusReporter(config, self._name, console)
        self._logs = WorkerLogs(config, console)
        self._participant = Participant()
        self._changed = asyncio.Event()
        self._interfaces: dict[str, str | None] = {}
        self._group: WorkerGroup | None = None
        self._stop_signal: int | None = None
        handle_signals(config, self._on_signal)
        self._watchdog = Watchdog(config, console, lambda: self._client.send_progress())
        self._depot = SnapshotServer(
            snapshot_server_config(config),
            say=self._narrator.say,
            event=self._narrator.event,
            on_commit=self._on_commit,
        )
        variables = {AGENT_VARIABLE: self._depot.socket_name}
        self._processes = ProcessSpawner(config, console.say, self._changed.set, variables)
        self._store = StoreHost(config, self._processes)
        # One more than the workers', for Paddle's store.
        self._ports = WorkerPorts(config.workers + 1)
        self._requests = RestartRequests(config)
        self._client: RendezvousClient = RendezvousClient(
            self._make_locator(),
            config.rendezvous.security,
            make_hello=self._hello,
            on_message=self._on_message,
            on_change=self._changed.set,
            progress=self._watchdog.vitals,
        )
        self._patience = Deadlines(
            config, self._client, self._participant, self._narrator, self._processes
        )
        self._probation = QuarantineCheck(
            config, self._processes, self._narrator.of_self, self._on_health
        )

    async def run(self) -> int:
        """Returns the exit code, or raises a `LauncherError`."""
        self._task = self._begin(self._warm_up())
        self._attending = self._begin(self._client.run())
        watch = PreemptionWatcher(
            self._config, self._processes, self._console.say, self._on_reclaim
        )
        self._watching = self._begin(watch.run())
        try:
            code = await self._follow()
        except (RefusedError, SettingsError) as error:
            raise UsageError(str(error)) from None
        except HostingError as error:
            raise BrokenNodeError(str(error)) from None
        finally:
            self._probation.follow(None)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._store.close()
            self._ports.close()
            # Workers first: the job may go on the moment that this node's stream closes.
            if self._participant.working:
                await self._processes.close()
            await asyncio.gather(self._processes.close(), self._client.close())
            if self._group:
                self._group.close()
            self._watchdog.close()
            trouble = await self._depot.close(self._outcome)
            await self._processes.kill_the_rest()
        if trouble and code == ExitCode.FINISHED:
            raise BrokenNodeError("the job has finished, but --checkpoint-dir lacks its last step.")
        if code == ExitCode.FINISHED:
            mistake = self._depot.check_ending()
            if mistake:
                raise UsageError(mistake)
        return code

    async def _follow(self) -> int:
        participant = self._participant
        while True:
            self._changed.clear()
            self._processes.check()
            self._probation.check()
            for task in self._tasks:
                if task.done():
                    task.result()
            record = participant.record
            if record and record.outcome:
                self._narrator.end(record)
                return _EXIT_CODES[record.outcome]
            if self._stop_signal is not None and not participant.working:
                return 128 + self._stop_signal

            deadline = self._patience.check(self._group if participant.working else None)
            if self._task.done() and (action := participant.next_action()):
                self._task = self._begin(self._perform(action))
            deadline = min(deadline, self._patience.renew_keepers_deadline())
            self._client.publish(participant.status)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(deadline - time.monotonic(), 3600)):
                    await self._changed.wait()

    @property
    def _outcome(self) -> Outcome | None:
        if self._participant.finished_last:
            return Outcome.FINISHED
        record = self._participant.record
        return record.outcome if record else None

    @property
    def was_told_to_stop(self) -> bool:
        return self._stop_signal is not None

    @property
    def _tasks(self) -> tuple[asyncio.Task[None], ...]:
        return self._task, self._attending, self._watching

    def _begin(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    def _make_locator(self) -> Resolver:
        config = self._config
        say = self._console.say
        endpoint = config.rendezvous.endpoint
        security = config.rendezvous.security
        if isinstance(endpoint, DaemonEndpoint):
            return DaemonResolver(endpoint)
        if not isinstance(endpoint, EtcdSettings):
            return EmbeddedResolver(endpoint, self._id, security, say)
        # Late, since it brings a whole coordinator along.
        from elastic.rendezvous.etcd.resolver import EtcdResolver

        return EtcdResolver(
            endpoint,
            job=config.rendezvous.job,
            spec=config.spec,
            node_id=self._id,
            node_name=self._name,
            local_addr=config.flags.local_addr,
            participant=self._participant,
            security=security,
            warn=say,
        )

    # Actions

    async def _warm_up(self) -> None:
        await self._processes.warm_up()
        self._participant.mark_warm()

    async def _perform(self, action: Action) -> None:
        match action:
            case Proposal():
                self._store.close()
                await self._processes.warm_up()
                store = (
                    await self._store.open(action.assignment.address)
                    if action.opens_store
                    else None
                )
                first_port = self._ports.renew() + 1 if self._config.paddle else 0
                self._participant.acknowledge(action, store, first_port)
            case Launch(generation, seat, entries):
                assert self._participant.record is not None
                run = self._participant.record.run
                node = self._config, self._name, self._processes
                self._group = group = WorkerGroup(
                    *node, generation, seat, self._requests, self._on_workers
                )
                if self._config.paddle:
                    group.endpoints = ports.endpoints(entries, generation.world_size)
                group.pages = self._watchdog.follow(group)
                self._narrator.workers_start(generation, group.pages[0])
                record = self._participant.record
                self._depot.start_generation(generation, seat, record, self._watchdog.reached)
                interface = await self._interface(seat.address)
                await group.start(self._logs, run, interface, self._store.server)
            case Halt():
                await self._halt(action)

    async def _halt(self, halt: Halt) -> None:
        config = self._config
        group = self._group
        assert group is not None
        if self._client.last_error is not None and self._stop_signal is None:
            self._console.say(f"stopping the workers: {halt.reason}")
        grace = config.shutdown_timeout
        if halt.urgency is Urgency.BROKEN:
            grace = config.abort_timeout
            if self._client.last_error is not None:
                # The coordinator counts on them being gone by then.
                grace = min(grace, config.spec.heartbeat_timeout)
        on_its_way = b"" if self._signal_file is None else os.pread(self._signal_file, 1, 0)
        number = self._stop_signal or int.from_bytes(on_its_way) or signal.SIGTERM
        depot = self._depot
        if number in config.time_limit_signals:
            number = signal.SIGTERM
        if on_its_way and not depot.is_leaving:
            depot.begin_leaving()
        if halt.urgency is Urgency.PLANNED and await depot.hand_over():
            # They exit by themselves, as soon as their exits no longer count as failures.
            number = 0
            grace = config.abort_timeout
            asyncio.get_running_loop().call_soon(depot.release_workers)
        elif depot.has_workers_in_loop:
            # They would take a signal as leave to finish the step.
            number = signal.SIGKILL
            grace = 0
        depot.hold_claim()
        saving = asyncio.create_task(depot.save_early())
        try:
            await group.stop(number, grace)
        finally:
            saving.cancel()
        depot.release_workers()
        if depot.all_nodes_leave:
            # Spares would otherwise begin before there is a checkpoint to begin from.
            await depot.save_last()
        self._store.close()
        self._report(group, stopped=True)
        self._watchdog.close()
        self._client.publish(self._participant.status)

    def _report(self, group: WorkerGroup, stopped: bool) -> None:
        self._watchdog.catch_up()
        if stopped or group.progress is ExitProgress.ALL_SUCCEEDED:
            self._narrator.workers_ended()
        by_keeper = self._processes.killed_workers_of(group.generation.ticket)
        self._advertise_snapshots()
        self._participant.report(group.progress, () if by_keeper else group.failures, stopped)

    def _advertise_snapshots(self) -> None:
        """A later generation may have no member that knows of this node."""
        if self._depot.holds_snapshots:
            self._participant.set_snapshot_holder(SnapshotHolder(*self._depot.address))

    async def _interface(self, address: str) -> str | None:
        if address not in self._interfaces:
            environ = self._config.environment
            self._interfaces[address] = await off_loop(gloo_interface, address, environ)
        return self._interfaces[address]

    # What the agent hears

    def _hello(self, route: Route, session: int) -> Hello:
        config = self._config
        participant = self._participant
        node = NodeInfo(
            id=self._id,
            name=self._name,
            workers=config.workers,
            address=config.flags.local_addr or route.own_address,
            endpoint_address=route.endpoint_address,
            role=config.flags.role,
            node_rank=config.flags.node_rank,
            node_rank_is_exclusive=config.flags.is_static,
            wants_events=config.flags.events is not None,
            arguments=config.rendezvous.arguments,
        )
        job = config.rendezvous.job
        status = participant.status
        return Hello(PROTOCOL_VERSION, job, config.spec, node, session, status, participant.record)

    def _on_message(self, message: Directive | JobEvent) -> None:
        if isinstance(message, JobEvent):
            self._narrator.notice(message)
        else:
            self._participant.receive(message)
            self._narrator.directive(message)
            self._depot.on_directive(message)
            self._watchdog.hear(message.hang)
            set_aside = message.record.suspects.set_aside
            self._probation.follow(next((e for e in set_aside if e.node_id == self._id), None))
            if message.drain and self._stop_signal is None:
                self._leave(signal.SIGTERM, "drained")
            self._changed.set()

    def _on_health(self, ticket: str, problem: str) -> None:
        self._participant.report_health(ticket, problem)
        self._changed.set()

    def _on_commit(self, step: int, taken: float | None) -> None:
        if taken is not None:
            self._watchdog.snapshot_committed(step, taken)
        if not self._participant.status.has_snapshot:
            self._participant.mark_has_snapshot()
            self._advertise_snapshots()
            self._changed.set()

    def _on_workers(self) -> None:
        assert self._group is not None
        self._report(self._group, stopped=False)
        self._depot.abandon_hand_over_in(0)
        self._changed.set()

    def _on_signal(self, number: signal.Signals) -> None:
        group = self._group if self._participant.working else None
        if is_passed_on(self._config, number):
            if group:
                group.pass_on(number)
        elif self._stop_signal is None:
            self._leave(number, number.name)
        elif number == signal.SIGINT:
            self._depot.end_grace_period()
            self._processes.stop_waiting_in(0)
            self._kill_workers()
        self._changed.set()

    def _on_reclaim(self, source: str, time_left: float) -> None:
        if self._stop_signal is None:
            grace = min(self._config.shutdown_timeout, time_left)
            self._config = dataclasses.replace(self._config, shutdown_timeout=grace)
            self._depot.set_shutdown_timeout(grace)
            self._leave(signal.SIGTERM, f"{source}; within {seconds(grace)}")
            self._changed.set()

    def _kill_workers(self) -> None:
        if self._group and self._participant.working:
            self._group.kill_now()

    def _leave(self, stop_signal: int, why: str) -> None:
        self._stop_signal = stop_signal
        self._depot.begin_leaving()
        # A hand-over takes part of the time, and exit handlers would get all of it anew.
        asyncio.get_running_loop().call_later(self._config.shutdown_timeout, self._kill_workers)
        # The other half may be needed for a checkpoint.
        self._processes.stop_waiting_in(self._config.shutdown_timeout / 2)
        self._participant.leave(why)
        self._client.publish(self._participant.status)
        self._narrator.leaving(why)
