"""Limits how long a node trains without a coordinator, and how long it waits for a job."""

import logging
import math
import time

from elastic.formatting import seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import GaveUpError, LauncherError, UnconfirmedFinishError
from elastic.launcher.output.reporter import StatusReporter
from elastic.launcher.process.spawner import ProcessSpawner
from elastic.launcher.workers.group import WorkerGroup
from elastic.net.address import DaemonEndpoint
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.client.stream import RendezvousClient
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import Directive, ExitProgress, Wait

_log = logging.getLogger(__name__)

# A lost coordinator is not mentioned for this long: a takeover is over before it is worth a line.
_QUIET_PERIOD = 2.0
_SHORTEST_RECHECK = 0.1
_SERVER_NAMES = {EtcdSettings: "etcd", DaemonEndpoint: "the daemon"}
_WAIT_LONGER = "--rdzv-conf join_timeout=SECONDS waits longer."


class Deadlines:
    """Enforces the grace period and the join timeout. Times are from `time.monotonic`."""

    def __init__(
        self,
        config: LaunchConfig,
        *,
        client: RendezvousClient,
        participant: Participant,
        reporter: StatusReporter,
        spawner: ProcessSpawner,
    ) -> None:
        self._config = config
        self._client = client
        self._participant = participant
        self._reporter = reporter
        self._spawner = spawner
        self._waiting_since: float | None = None
        # The ticket of the workers that the reaper has a deadline for, if any.
        self._guarded_ticket = ""
        self._renew_at = math.inf

    def enforce(self, group: WorkerGroup | None) -> float:
        """Acts on any deadline that has passed, and returns when to call again.

        Raises a `LauncherError` if the node has waited for too long.
        """
        now = time.monotonic()
        training = group is not None and group.training
        if self._guarded_ticket and self._spawner.reaper_killed(self._guarded_ticket):
            self._reporter.killed_while_frozen(self._guarded_ticket)
            self._participant.on_grace_expired()
        if self._client.stall:
            self._reporter.coordinator_stalled(self._client.stall, workers_run_on=training)
        return min(
            self._report_disconnection(training, now),
            self._enforce_grace_period(training, now),
            self._enforce_join_timeout(group, training, now),
        )

    def renew_reaper_deadline(self) -> float:
        """Moves on the time at which the reaper kills the workers, should this process freeze.

        Returns when to call again.
        """
        now = time.monotonic()
        ticket = self._ticket_to_guard()
        if ticket == self._guarded_ticket and now < self._renew_at:
            return self._renew_at
        deadline = math.inf
        self._renew_at = math.inf
        if ticket:
            spec = self._config.spec
            # Always ahead: while we run, it is we who stop the workers, and more gently.
            grace_ends = max(self._client.last_heard + spec.unattended_limit, now)
            deadline = grace_ends + spec.heartbeat_timeout
            self._renew_at = now + spec.heartbeat_interval
        self._spawner.kill_workers_at(deadline, ticket)
        self._guarded_ticket = ticket
        return self._renew_at

    def _ticket_to_guard(self) -> str:
        # No other node can take over from it, so it may stay suspended.
        if self._config.is_single_node:
            return ""
        workers = self._participant.status.worker_group
        if workers is None or workers.stopped or workers.progress is ExitProgress.ALL_SUCCEEDED:
            return ""
        return workers.ticket

    def _report_disconnection(self, training: bool, now: float) -> float:
        client = self._client
        if client.last_error is None:
            return math.inf
        quiet_until = client.disconnected_since + _QUIET_PERIOD
        if now < quiet_until or client.last_error == client.CONNECTING:
            return max(quiet_until, now + _SHORTEST_RECHECK)
        if not client.stall:
            self._reporter.coordinator_unreachable(client.last_error, workers_run_on=training)
        return math.inf

    def _enforce_grace_period(self, training: bool, now: float) -> float:
        client = self._client
        if client.last_error is None or not training:
            return math.inf
        spec = self._config.spec
        deadline = max(
            client.last_heard + spec.unattended_limit,
            # After a long freeze of its own, a node gets one chance to reconnect first.
            client.disconnected_since + spec.heartbeat_timeout,
        )
        if now < deadline:
            return deadline
        _log.debug("the grace period is over, with no coordinator: %s", client.last_error)
        self._participant.on_grace_expired()
        return math.inf

    def _enforce_join_timeout(self, group: WorkerGroup | None, training: bool, now: float) -> float:
        error = self._client.stall or self._client.last_error
        directive = self._participant.directive
        if training or (directive and error is None and _job_is_running(directive)):
            self._waiting_since = None
            return math.inf
        wait = directive.wait if directive else None
        if error is None and not (wait and wait.short_of_nodes):
            return math.inf

        if self._waiting_since is None:
            self._waiting_since = now
        deadline = self._waiting_since + self._config.flags.rdzv_conf.join_timeout
        if now < deadline:
            return deadline
        # The attempt that is under way may yet succeed, or tell why not.
        if error == self._client.CONNECTING:
            return math.inf
        if error is None:
            assert wait is not None
            raise self._too_few_nodes(wait)
        if group:
            self._reporter.say_own_failure(group.failures)
        raise self._no_coordinator()

    def _too_few_nodes(self, wait: Wait) -> LauncherError:
        rendezvous = self._config.rendezvous
        waited = seconds(self._config.flags.rdzv_conf.join_timeout)
        advice = rendezvous.advice or "Check that the others have the same --rdzv-id and endpoint."
        if wait.lacks_quorum:
            advice = "With a --checkpoint-dir that all nodes share, any of them can go on."
        return GaveUpError(
            f"job {rendezvous.job} gave up after {waited} of {wait.reason}. {advice} {_WAIT_LONGER}"
        )

    def _no_coordinator(self) -> LauncherError:
        job = self._config.rendezvous.job
        endpoint = self._config.rendezvous.endpoint
        if self._client.stall:
            why = self._client.stall
            advice = "Check the space and health of etcd, or the daemon's disk."
        else:
            server = _SERVER_NAMES.get(type(endpoint), "a launcher")
            why = f"cannot reach the coordinator at {endpoint}: {self._client.last_error}"
            advice = (
                f"Check the address, that {server} runs on that machine, and that no firewall is "
                "between."
            )
        if self._participant.finished_last:
            return UnconfirmedFinishError(
                f"every worker of job {job} has exited 0, but that is not recorded: {why}."
            )
        waited = seconds(self._config.flags.rdzv_conf.join_timeout)
        message = f"gave up after {waited}: {why}. {advice} {_WAIT_LONGER}"
        if self._participant.finished:
            message = (
                "this node's workers all exited 0, but whether the other nodes' did is unknown; "
                + message
            )
        return GaveUpError(message)


def _job_is_running(directive: Directive) -> bool:
    return directive.record.generation is not None and not directive.record.settled
