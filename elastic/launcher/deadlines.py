"""How long a node trains without a coordinator, and how long it waits for a job."""

import math
import time

from elastic.formatting import seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import ExitCode, GaveUpError, LauncherError
from elastic.launcher.output.reporter import StatusReporter
from elastic.launcher.process.spawner import ProcessSpawner
from elastic.launcher.workers.group import WorkerGroup
from elastic.net.address import DaemonEndpoint
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.client.stream import RendezvousClient
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import Directive, ExitProgress

# A takeover is over before it is worth a line.
_QUIET_TROUBLE = 2.0


class UnconfirmedFinishError(LauncherError):
    """The job has finished, and no coordinator has said so."""

    exit_code = ExitCode.FINISHED


class Deadlines:
    def __init__(
        self,
        config: LaunchConfig,
        client: RendezvousClient,
        participant: Participant,
        narrator: StatusReporter,
        processes: ProcessSpawner,
    ) -> None:
        self._config = config
        self._client = client
        self._processes = processes
        self._participant = participant
        self._narrator = narrator
        self._waiting_since: float | None = None
        # The ticket of the workers that the keeper has a deadline for.
        self._kept = ""
        self._renew_at = math.inf

    def check(self, group: WorkerGroup | None) -> float:
        """Enforce the grace period and the join timeout. Returns when to check again."""
        now = time.monotonic()
        training = group is not None and group.training
        if self._kept and self._processes.killed_workers_of(self._kept):
            self._narrator.overdue(self._kept)
            self._participant.on_grace_expired()
        if self._client.stall:
            self._narrator.stall(self._client.stall, training)
        return min(self._check_grace(training, now), self._check_join_timeout(group, training, now))

    def renew_keepers_deadline(self) -> float:
        """It enforces the grace period if this process is frozen. Returns when to renew again."""
        spec = self._config.spec
        work = self._participant.status.worker_group
        now = time.monotonic()
        ticket = ""
        # No other node can take over a private job, so that may stay suspended.
        is_private = spec.max_nodes == 1 and not self._config.flags.local_nodes
        if work and not work.stopped and not is_private:
            ticket = "" if work.progress is ExitProgress.ALL_SUCCEEDED else work.ticket
        if ticket != self._kept or now >= self._renew_at:
            # Always ahead: while we run, it is we who stop the workers, and more gently.
            limit = max(self._client.last_heard + spec.unattended_limit, now)
            deadline = limit + spec.heartbeat_timeout if ticket else math.inf
            self._processes.kill_workers_at(deadline, ticket)
            self._kept = ticket
            self._renew_at = now + spec.heartbeat_interval if ticket else math.inf
        return self._renew_at

    def _check_grace(self, training: bool, now: float) -> float:
        client = self._client
        spec = self._config.spec
        deadline = math.inf
        if client.last_error is None:
            return deadline
        if (
            now < client.disconnected_since + _QUIET_TROUBLE
            or client.last_error == client.CONNECTING
        ):
            deadline = max(client.disconnected_since + _QUIET_TROUBLE, now + 0.1)
        elif not client.stall:
            self._narrator.trouble(client.last_error, training)
        # After a long freeze of its own, a node gets one chance to reconnect first.
        limit = max(
            client.last_heard + spec.unattended_limit,
            client.disconnected_since + spec.heartbeat_timeout,
        )
        if training and now >= limit:
            self._participant.on_grace_expired()
        elif training:
            deadline = min(deadline, limit)
        return deadline

    def _check_join_timeout(self, group: WorkerGroup | None, training: bool, now: float) -> float:
        trouble = self._client.stall or self._client.last_error
        directive = self._participant.directive
        wait = directive.wait if directive else None
        if training or (directive and trouble is None and _job_is_running(directive)):
            self._waiting_since = None
        elif trouble is not None or (wait and wait.short_of_nodes):
            self._waiting_since = self._waiting_since or now
            if now < (deadline := self._waiting_since + self._config.flags.rdzv_conf.join_timeout):
                return deadline
            if trouble != self._client.CONNECTING:
                if group and trouble:
                    self._narrator.unreported(group.failures)
                raise self._give_up(wait.reason if wait else "")
        return math.inf

    def _give_up(self, waiting_for: str) -> LauncherError:
        client = self._client
        meeting = self._config.rendezvous
        waited = seconds(self._config.flags.rdzv_conf.join_timeout)
        longer = "--rdzv-conf join_timeout=SECONDS waits longer."
        if client.stall:
            why = client.stall
            advice = "Check the space and health of etcd, or the daemon's disk."
        elif client.last_error is not None:
            servers = {EtcdSettings: "etcd", DaemonEndpoint: "the daemon"}
            server = servers.get(type(meeting.endpoint), "a launcher")
            why = f"cannot reach the coordinator at {meeting.endpoint}: {client.last_error}"
            advice = (
                f"Check the address, that {server} runs on that machine, and that no firewall is "
                "between."
            )
        else:
            advice = meeting.advice or "Check that the others have the same --rdzv-id and endpoint."
            return GaveUpError(
                f"job {meeting.job} gave up after {waited} of {waiting_for}. {advice} {longer}"
            )
        if self._participant.finished_last:
            return UnconfirmedFinishError(
                f"every worker of job {meeting.job} has exited 0, but that is not recorded: {why}."
            )
        finished = "this node's workers all exited 0, but whether the other nodes' did is unknown; "
        return GaveUpError(
            f"{finished if self._participant.finished else ''}gave up after {waited}: {why}. "
            f"{advice} {longer}"
        )


def _job_is_running(directive: Directive) -> bool:
    return directive.record.generation is not None and not directive.record.settled
