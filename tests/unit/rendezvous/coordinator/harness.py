"""A coordinator and its nodes on a simulated clock, for tests that each tell one story."""

from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.messages import (
    PROTOCOL_VERSION,
    Directive,
    ExitProgress,
    Failure,
    Halt,
    Hello,
    JobSpec,
    NodeInfo,
    Proposal,
    StoreAddress,
)


def hello(name, spec, participant):
    info = NodeInfo(name, name, 1, "127.0.0.1", "127.0.0.1")
    return Hello(PROTOCOL_VERSION, "job", spec, info, 1, participant.status, participant.record)


class Job:
    """Nodes that answer at once, over a network that takes no time."""

    def __init__(self, least, most, **settings):
        self.spec = JobSpec(least, most, **settings)
        self.coordinator = Coordinator(self.spec, "c", host_id="")
        self.nodes = {}
        self.silent = set()
        self.now = 0.0
        self.messages = 0

    @property
    def record(self):
        return self.coordinator.record

    @property
    def number(self):
        return self.record.generation.number if self.record.generation else 0

    @property
    def members(self):
        return set(self.coordinator.assignments) if self.coordinator.running else set()

    def join(self, *names, warm=True):
        for name in names:
            node = self.nodes[name] = Participant()
            if warm:
                node.mark_warm()
            assert self.coordinator.hello(hello(name, self.spec, node), self.now) is None
            self.settle()

    def tell(self, name):
        self.coordinator.update(name, self.nodes[name].status, self.now)

    def fail(self, name, secondary=False):
        failure = Failure(name, 0, 0, 1, 1, False, "", self.now, secondary)
        self.nodes[name].report(ExitProgress.RUNNING, (failure,), stopped=False)
        self.tell(name)
        self.settle()

    def set_aside(self, name):
        for _ in range(self.spec.set_aside_after):
            self.fail(name)

    def check_health(self, name, problem=""):
        self.nodes[name].report_health(self.coordinator.quarantined()[name].ticket, problem)
        self.tell(name)
        self.settle()

    def kill(self, name):
        del self.nodes[name]
        self.coordinator.disconnect(name, self.now)
        self.settle()

    def wait(self, duration):
        for _ in range(round(duration * 10)):
            self.now = round(self.now + 0.1, 1)
            for name in self.nodes.keys() - self.silent:
                self.coordinator.heartbeat(name, self.now)
            self.settle()

    def settle(self):
        self.coordinator.advance(self.now)
        while outbox := self.coordinator.take_outbox():
            for name, message in outbox:
                if isinstance(message, Directive) and name not in self.silent:
                    self.messages += 1
                    self.obey(name, message)
            self.coordinator.advance(self.now)

    def obey(self, name, directive):
        node = self.nodes[name]
        node.receive(directive)
        if directive.drain:
            node.leave("drained")
        match action := node.next_action():
            case Proposal():
                node.acknowledge(action, StoreAddress(name, 1, True))
            case Halt():
                node.report(
                    node.status.worker_group.progress,
                    node.status.worker_group.failures,
                    stopped=True,
                )
        self.tell(name)


def running_job(least, most, nodes, **settings):
    job = Job(least, most, **{"max_restarts": 10} | settings)
    job.join(*nodes)
    job.wait(2)
    assert job.number == 1
    return job
