"""How long a node trains without a coordinator, and how long it waits for a job."""

import math
import time

from elastic.launcher.config import Config
from elastic.launcher.errors import GaveUpError
from elastic.launcher.narrator import Narrator
from elastic.launcher.workers import WorkerGroup
from elastic.phrases import seconds
from elastic.rendezvous.client import RendezvousClient
from elastic.rendezvous.endpoint import DaemonEndpoint
from elastic.rendezvous.etcd.settings import EtcdSettings
from elastic.rendezvous.messages import Directive
from elastic.rendezvous.participant import Participant

# A takeover is over before it is worth a line.
_QUIET_TROUBLE = 2.0


class Patience:
    def __init__(
        self, config: Config, client: RendezvousClient, participant: Participant, narrator: Narrator
    ) -> None:
        self._config, self._client = config, client
        self._participant, self._narrator = participant, narrator
        self._waiting_since: float | None = None

    def check(self, group: WorkerGroup | None) -> float:
        """Enforce the grace period and the join timeout. Returns when to check again."""
        now, training = time.monotonic(), group is not None and group.training
        return min(self._check_grace(training, now), self._check_join_timeout(group, training, now))

    def _check_grace(self, training: bool, now: float) -> float:
        client, spec, deadline = self._client, self._config.spec, math.inf
        if client.trouble is None:
            return deadline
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
            self._participant.outlast_grace()
        elif training:
            deadline = min(deadline, limit)
        return deadline

    def _check_join_timeout(self, group: WorkerGroup | None, training: bool, now: float) -> float:
        trouble, directive = self._client.trouble, self._participant.directive
        wait = directive.wait if directive else None
        if training or (directive and trouble is None and _job_is_running(directive)):
            self._waiting_since = None
        elif trouble is not None or (wait and wait.short_of_nodes):
            self._waiting_since = self._waiting_since or now
            if now < (deadline := self._waiting_since + self._config.conf.join_timeout):
                return deadline
            if trouble != self._client.CONNECTING:
                if group and trouble:
                    self._narrator.unreported(group.failures)
                raise self._give_up(wait.reason if wait else "")
        return math.inf

    def _give_up(self, waiting_for: str) -> GaveUpError:
        meeting, waited = self._config.meeting, seconds(self._config.conf.join_timeout)
        longer = "--rdzv-conf join_timeout=SECONDS waits longer."
        if self._client.trouble is None:
            advice = meeting.advice or "Check that the others have the same --rdzv-id and endpoint."
            return GaveUpError(
                f"job {meeting.job} gave up after {waited} of {waiting_for}. {advice} {longer}"
            )
        servers = {EtcdSettings: "etcd", DaemonEndpoint: "the daemon"}
        server = servers.get(type(meeting.endpoint), "a launcher")
        return GaveUpError(
            f"gave up after {waited}: cannot reach the coordinator at {meeting.endpoint}: "
            f"{self._client.trouble}. Check the address, that {server} runs on that machine, and "
            f"that no firewall is between. {longer}"
        )


def _job_is_running(directive: Directive) -> bool:
    return directive.record.generation is not None and not directive.record.settled
