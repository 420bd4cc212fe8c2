"""The agent: follows the coordinator's directives, and supervises this node's workers.

The pure `Participant` decides what comes next: get ready for a proposed generation, launch its
workers, or halt them. The agent carries that out, one action at a time. Every callback only notes
what has happened and sets `_changed`, which wakes the loop in `_supervise`.
"""

import asyncio
import contextlib
import logging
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
from elastic.launcher.errors import SIGNAL_EXIT_BASE, BrokenNodeError, ExitCode, UsageError
from elastic.launcher.health.device_check import DeviceCheck
from elastic.launcher.health.quarantine import QuarantineCheck
from elastic.launcher.health.watchdog import Watchdog
from elastic.launcher.local_nodes import ParentLink
from elastic.launcher.output.console import Console
from elastic.launcher.output.reporter import StatusReporter
from elastic.launcher.output.worker_logs import WorkerLogs
from elastic.launcher.platform.preemption import PreemptionWatcher
from elastic.launcher.process.spawner import ProcessSpawner
from elastic.launcher.signals import handle_signals, is_forwarded
from elastic.launcher.witness import WitnessClient
from elastic.launcher.workers.env import GenerationEnv, gloo_interface
from elastic.launcher.workers.failure import RestartRequests
from elastic.launcher.workers.group import WorkerGroup
from elastic.launcher.workers.store import StoreHost, WorkerPorts
from elastic.net.address import DaemonEndpoint, NetworkEndpoint
from elastic.net.probe import Route
from elastic.net.rpc import AGENT_VARIABLE
from elastic.net.security import SettingsError
from elastic.rendezvous.client.participant import Action, Launch, Participant
from elastic.rendezvous.client.resolver import DaemonResolver, HostingError, RefusedError, Resolver
from elastic.rendezvous.client.stream import RendezvousClient
from elastic.rendezvous.embedded.failover import FailoverResolver
from elastic.rendezvous.embedded.resolver import EmbeddedResolver
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol import ports
from elastic.rendezvous.protocol.messages import (
    CHECK_ROLE,
    PROTOCOL_VERSION,
    Ballot,
    Directive,
    ExitProgress,
    Halt,
    Hello,
    JobEvent,
    JobState,
    NodeFault,
    NodeInfo,
    Outcome,
    Proposal,
    SnapshotHolder,
    Urgency,
)
from elastic.snapshot.server.server import SnapshotServer

_log = logging.getLogger(__name__)

_EXIT_CODES = {
    Outcome.FINISHED: ExitCode.FINISHED,
    Outcome.FAILED: ExitCode.SCRIPT_FAILED,
    Outcome.STOPPED: SIGNAL_EXIT_BASE + signal.SIGTERM,
}
_LONGEST_HOST_NAME = 64
# An event loop takes no infinite timeout.
_LONGEST_WAIT = 3600.0
_NO_SIGNAL = 0


class Agent:
    """One node of a job. It must be made on a running event loop."""

    def __init__(
        self, config: LaunchConfig, console: Console, parent: ParentLink | None = None
    ) -> None:
        self._config = config
        self._console = console
        self._parent = parent
        self._id = secrets.token_hex(8)
        self._name = f"{socket.gethostname()[:_LONGEST_HOST_NAME]}-{os.getpid()}"
        self._participant = Participant()
        self._changed = asyncio.Event()
        # The latest generation's workers, also once they have stopped.
        self._group: WorkerGroup | None = None
        self._stop_signal: int | None = None
        # A notice of preemption may shorten it.
        self._shutdown_timeout = config.shutdown_timeout
        self._gloo_interfaces: dict[str, str | None] = {}
        self._reporter = StatusReporter(config, self._name, console)
        self._logs = WorkerLogs(config, console)
        handle_signals(config, self._on_signal)

        self._watchdog = Watchdog(config, console, on_urgent=lambda: self._client.send_progress())
        self._snapshots = SnapshotServer(
            snapshot_server_config(config),
            say=console.say,
            event=self._reporter.write_event,
            on_commit=self._on_snapshot_commit,
        )
        self._spawner = ProcessSpawner(
            config,
            say=console.say,
            on_change=self._changed.set,
            variables={AGENT_VARIABLE: self._snapshots.socket_name},
        )
        self._store = StoreHost(config, self._spawner)
        # One more than the workers', for Paddle's store.
        self._paddle_ports = WorkerPorts(config.workers + 1)
        self._restart_requests = RestartRequests(config)
        self._witness = WitnessClient(config, self._id, save=self._snapshots.save_while_waiting)
        self._resolver = self._make_resolver()
        self._client: RendezvousClient = RendezvousClient(
            self._resolver,
            config.rendezvous.security,
            make_hello=self._make_hello,
            on_message=self._on_message,
            on_change=self._changed.set,
            progress=self._watchdog.progress_report,
        )
        self._deadlines = Deadlines(
            config,
            client=self._client,
            participant=self._participant,
            reporter=self._reporter,
            spawner=self._spawner,
        )
        self._devices = DeviceCheck(config, self._spawner)
        self._quarantine = QuarantineCheck(
            config,
            self._spawner,
            devices=self._devices,
            say=self._reporter.say_about_node,
            on_result=self._on_health,
        )
        self._preemption = PreemptionWatcher(
            config, self._spawner, say=console.say, on_notice=self._on_preemption
        )

    @property
    def was_told_to_stop(self) -> bool:
        return self._stop_signal is not None

    async def run(self) -> int:
        """Takes part in the job until it ends or this node leaves, and returns the exit code.

        Raises a `LauncherError` if the node cannot go on.
        """
        _log.debug("node %s starts, with id %s", self._name, self._id)
        self._action = self._start_task(self._warm_up())
        self._services = [
            self._start_task(self._client.run()),
            self._start_task(self._preemption.run()),
        ]
        try:
            code = await self._supervise()
        except (RefusedError, SettingsError) as error:
            raise UsageError(str(error)) from None
        except HostingError as error:
            raise BrokenNodeError(str(error)) from None
        finally:
            await self._close_workers_and_stream()
            checkpoint_error = await self._snapshots.close(self._outcome())
            await self._spawner.kill_remaining()
        if code == ExitCode.FINISHED:
            if checkpoint_error:
                raise BrokenNodeError(
                    "the job has finished, but --checkpoint-dir lacks its last step."
                )
            mistake = self._snapshots.check_ending()
            if mistake:
                raise UsageError(mistake)
        return code

    # The main loop

    async def _supervise(self) -> int:
        participant = self._participant
        last_save: asyncio.Task[None] | None = None
        while True:
            self._changed.clear()
            self._raise_background_errors()
            record = participant.record
            if record and record.outcome:
                _log.debug("the job is over: %s", record.outcome.name)
                self._reporter.job_ended(record)
                return _EXIT_CODES[record.outcome]
            if self._stop_signal is not None and not participant.working:
                if last_save is None and record and _awaits_upgrade(record):
                    last_save = self._start_task(self._save_for_successors())
                    self._services.append(last_save)
                if last_save is None or last_save.done():
                    _log.debug("no worker is running, so this node exits")
                    return SIGNAL_EXIT_BASE + self._stop_signal

            wake_at = self._deadlines.enforce(self._running_group())
            if self._action.done():
                action = participant.next_action()
                if action and record:
                    self._action = self._start_task(self._perform(action, record))
            wake_at = min(wake_at, self._deadlines.renew_reaper_deadline())
            self._client.publish(participant.status)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(wake_at - time.monotonic(), _LONGEST_WAIT)):
                    await self._changed.wait()

    def _start_task(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    def _raise_background_errors(self) -> None:
        self._spawner.check_reaper()
        self._quarantine.raise_if_failed()
        self._devices.raise_if_failed()
        for task in (self._action, *self._services):
            if task.done():
                task.result()

    def _running_group(self) -> WorkerGroup | None:
        return self._group if self._participant.working else None

    def _outcome(self) -> Outcome | None:
        if self._participant.finished_last:
            return Outcome.FINISHED
        record = self._participant.record
        return record.outcome if record else None

    async def _close_workers_and_stream(self) -> None:
        self._quarantine.set_entry(None)
        self._devices.cancel()
        tasks = [self._action, *self._services]
        self._witness.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._store.close()
        self._paddle_ports.close()
        # Workers first: the job may go on the moment that this node's stream closes.
        if self._participant.working:
            await self._spawner.close()
        await asyncio.gather(self._spawner.close(), self._client.close())
        if self._group:
            self._group.close()
        self._watchdog.close()

    # Actions

    async def _warm_up(self) -> None:
        await self._spawner.warm_up()
        _log.debug("ready for a generation")
        self._participant.mark_warm()

    async def _save_for_successors(self) -> None:
        """Writes the last checkpoint while this node still counts, and so holds the others back."""
        await self._snapshots.save_last()

    async def _perform(self, action: Action, record: JobState) -> None:
        """Carries out an action. `record` is the one that came with it."""
        match action:
            case Proposal():
                self._witness.announce(action, record)
                await self._prepare(action)
            case Ballot():
                await self._vote(action, record)
            case Launch():
                await self._launch(action, record)
            case Halt():
                await self._halt(action)

    async def _prepare(self, proposal: Proposal) -> None:
        """Gets ready for a proposed generation, and acknowledges it."""
        _log.debug("generation %d is proposed, with %s", proposal.number, proposal.assignment)
        self._store.close()
        await self._spawner.warm_up()
        store = None
        if proposal.opens_store:
            store = await self._store.open(proposal.assignment.address)
        first_port = 0
        if self._config.paddle:
            # The port below the workers' is for Paddle's store.
            first_port = self._paddle_ports.renew() + 1
        await self._resolver.prepare_for_generation()
        self._participant.acknowledge(proposal, store, first_port)

    async def _vote(self, ballot: Ballot, record: JobState) -> None:
        """Agrees to a proposed generation, unless the witness is asked and does not."""
        refusal = ""
        if ballot.asks_witness:
            refusal, claims = await self._witness.ask(ballot, record)
            self._participant.learn(claims)
        self._participant.vote(ballot, refusal)

    async def _launch(self, launch: Launch, record: JobState) -> None:
        """Starts this node's workers of a generation."""
        generation = launch.generation
        assignment = launch.assignment
        _log.debug(
            "launching generation %d, from rank %d", generation.number, assignment.first_rank
        )
        group = WorkerGroup(
            self._config,
            generation,
            assignment,
            node_name=self._name,
            spawner=self._spawner,
            restart_requests=self._restart_requests,
            on_change=self._on_workers_changed,
        )
        self._group = group
        pages = self._watchdog.watch(group)
        self._reporter.workers_started(generation, pages[0])
        self._snapshots.start_generation(generation, assignment, record, self._watchdog.reached)
        endpoints = []
        if self._config.paddle:
            endpoints = ports.endpoints(launch.ports, generation.world_size)
        env = GenerationEnv(
            generation=generation,
            assignment=assignment,
            gloo_interface=await self._gloo_interface(assignment.address),
            progress_pages=pages,
            paddle_endpoints=endpoints,
        )
        await group.start(env, logs=self._logs, run=record.run, store=self._store.server)
        self._devices.watch(group)

    async def _halt(self, halt: Halt) -> None:
        """Stops the workers, keeps their state, and tells the coordinator."""
        group = self._group
        assert group is not None
        snapshots = self._snapshots
        _log.debug("halting (%s): %s", halt.urgency.name, halt.reason)
        if self._client.last_error is not None and self._stop_signal is None:
            self._console.say(f"stopping the workers: {halt.reason}")
        grace = self._grace_for(halt)
        pending_signal = self._parent.pending_signal() if self._parent else None
        number = self._stop_signal or pending_signal or signal.SIGTERM
        if number in self._config.time_limit_signals:
            number = signal.SIGTERM
        if pending_signal and not snapshots.is_leaving:
            snapshots.begin_leaving()

        handed_over = False
        if halt.urgency is Urgency.PLANNED:
            handed_over = await snapshots.hand_over()
        if handed_over:
            # They exit by themselves, as soon as their exits no longer count as failures.
            number = _NO_SIGNAL
            grace = self._config.flags.shutdown_timeout or self._config.abort_timeout
            asyncio.get_running_loop().call_soon(snapshots.release_workers)
        elif snapshots.has_workers_in_loop:
            # They would take any other signal as leave to finish the step.
            number = signal.SIGKILL
            grace = 0
        _log.debug("handed over: %s; sending signal %d, with %g s", handed_over, number, grace)

        self._devices.cancel()
        snapshots.hold_claim()
        saving = asyncio.create_task(snapshots.save_early())
        try:
            await group.stop(
                number,
                grace,
                waits_for_saves=self._client.last_error is None,
                after_failure=not halt.blameless,
            )
        finally:
            saving.cancel()
        snapshots.release_workers()
        if snapshots.all_nodes_leave:
            # Spares would otherwise begin before there is a checkpoint to begin from.
            await snapshots.save_last()
        self._store.close()
        if self._stop_signal is None:
            await self._devices.examine_failure(group)
        self._report_workers(group, stopped=True)
        self._watchdog.close()
        self._client.publish(self._participant.status)

    def _grace_for(self, halt: Halt) -> float:
        """Returns the seconds that the workers get between the signal to stop and SIGKILL."""
        if halt.urgency is not Urgency.BROKEN:
            return self._shutdown_timeout
        if self._client.last_error is None:
            return self._config.abort_timeout
        # The coordinator counts on them being gone by then.
        return min(self._config.abort_timeout, self._config.spec.heartbeat_timeout)

    def _leave(self, stop_signal: int, why: str) -> None:
        """Begins to leave the job. The participant then asks for a planned halt."""
        _log.debug("leaving within %g s: %s", self._shutdown_timeout, why)
        self._stop_signal = stop_signal
        self._devices.cancel()
        self._snapshots.begin_leaving()
        # A hand-over takes part of the time, and exit handlers would get all of it anew.
        asyncio.get_running_loop().call_later(self._shutdown_timeout, self._kill_workers)
        # The other half may be needed for a checkpoint.
        self._spawner.stop_waiting_in(self._shutdown_timeout / 2)
        self._participant.leave(why)
        self._client.publish(self._participant.status)
        self._reporter.leaving(why)

    def _kill_workers(self) -> None:
        group = self._running_group()
        if group:
            _log.debug("the workers' time to stop is up")
            group.end_grace()

    async def _gloo_interface(self, address: str) -> str | None:
        if address not in self._gloo_interfaces:
            interface = await off_loop(gloo_interface, address, self._config.environment)
            _log.debug("gloo's interface for %s: %s", address, interface or "its own choice")
            self._gloo_interfaces[address] = interface
        return self._gloo_interfaces[address]

    # To the coordinator

    def _make_resolver(self) -> Resolver:
        endpoint = self._config.rendezvous.endpoint
        security = self._config.rendezvous.security
        if isinstance(endpoint, DaemonEndpoint):
            return DaemonResolver(endpoint)
        is_check = self._config.flags.role == CHECK_ROLE
        if isinstance(endpoint, NetworkEndpoint) and not (endpoint.private or is_check):
            return FailoverResolver(
                endpoint,
                job=self._config.rendezvous.job,
                spec=self._config.spec,
                node_id=self._id,
                security=security,
                participant=self._participant,
                silence=lambda: time.monotonic() - self._client.last_heard,
                read_folder=self._witness.read_peers,
                on_change=self._changed.set,
                on_ended=self._on_message,
                say=self._console.say,
            )
        if not isinstance(endpoint, EtcdSettings):
            return EmbeddedResolver(endpoint, self._id, security, self._console.say)
        # Late, since it brings a whole coordinator along.
        from elastic.rendezvous.etcd.resolver import EtcdResolver

        return EtcdResolver(
            endpoint,
            job=self._config.rendezvous.job,
            spec=self._config.spec,
            node_id=self._id,
            node_name=self._name,
            local_addr=self._config.flags.local_addr,
            participant=self._participant,
            security=security,
            warn=self._console.say,
        )

    def _make_hello(self, route: Route, session: int) -> Hello:
        config = self._config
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
            peer_port=self._resolver.peer_port,
            has_witness=self._witness.has_folder,
        )
        return Hello(
            protocol_version=PROTOCOL_VERSION,
            job=config.rendezvous.job,
            spec=config.spec,
            node=node,
            session=session,
            status=self._participant.status,
            record=self._participant.record,
            unreachable=self._participant.unreachable,
        )

    def _report_workers(self, group: WorkerGroup, *, stopped: bool) -> None:
        self._watchdog.report_now()
        if stopped or group.progress is ExitProgress.ALL_SUCCEEDED:
            self._reporter.workers_ended()
        # Deaths that the reaper has caused are not the script's failures.
        killed_by_reaper = self._spawner.reaper_killed(group.generation.ticket)
        failures = () if killed_by_reaper else group.failures
        _log.debug("workers: %s, %d failed, stopped: %s", group.progress, len(failures), stopped)
        self._advertise_snapshots()
        self._participant.report(group.progress, failures, stopped)

    def _advertise_snapshots(self) -> None:
        # A later generation may have no member that knows of this node.
        if self._snapshots.holds_snapshots:
            self._participant.set_snapshot_holder(SnapshotHolder(*self._snapshots.address))

    # Callbacks

    def _on_message(self, message: Directive | JobEvent) -> None:
        if isinstance(message, JobEvent):
            self._reporter.on_job_event(message)
            return
        self._participant.receive(message)
        self._reporter.on_directive(message, self._resolver.location)
        self._snapshots.on_directive(message)
        if message.wait and message.wait.lacks_quorum:
            self._witness.save_once(message.record)
        if message.hang:
            self._watchdog.on_verdict(message.hang)
        own_entries = (e for e in message.record.suspects.set_aside if e.node_id == self._id)
        self._quarantine.set_entry(next(own_entries, None))
        if message.drain and self._stop_signal is None:
            self._leave(signal.SIGTERM, "drained")
        self._changed.set()

    def _on_health(self, ticket: str, problem: str) -> None:
        self._participant.report_health(ticket, problem)
        self._changed.set()

    def _on_snapshot_commit(self, step: int, taken_at: float | None) -> None:
        if taken_at is not None:
            self._watchdog.note_snapshot(step, taken_at)
        if not self._participant.status.has_snapshot:
            self._participant.mark_has_snapshot()
            self._advertise_snapshots()
            self._changed.set()

    def _on_workers_changed(self) -> None:
        assert self._group is not None
        self._report_workers(self._group, stopped=False)
        self._snapshots.abandon_hand_over_in(0)
        self._changed.set()

    def _on_signal(self, number: signal.Signals) -> None:
        _log.debug("got %s", number.name)
        if is_forwarded(self._config, number):
            group = self._running_group()
            if group:
                group.forward_signal(number)
        elif self._stop_signal is None:
            self._leave(number, number.name)
        elif number == signal.SIGINT:
            # Ctrl-C while the node is leaving means now.
            self._snapshots.end_grace_period()
            self._spawner.stop_waiting_in(0)
            self._kill_workers()
        self._changed.set()

    def _on_preemption(self, source: str, time_left: float) -> None:
        if self._stop_signal is not None:
            return
        self._shutdown_timeout = min(self._shutdown_timeout, time_left)
        self._snapshots.set_shutdown_timeout(self._shutdown_timeout)
        self._leave(signal.SIGTERM, f"{source}; within {seconds(self._shutdown_timeout)}")
        self._changed.set()


def _awaits_upgrade(record: JobState) -> bool:
    """Whether nodes that differ from the job's members will take over once those have gone."""
    return any(entry.fault is NodeFault.MISMATCH for entry in record.suspects.set_aside)
