"""A launcher and its workers: its client, agent, deadlines, reaper and quarantine check."""

from elastic.rendezvous.client.participant import Launch, Participant
from elastic.rendezvous.protocol.messages import (
    PROTOCOL_VERSION,
    Ballot,
    Directive,
    ExitProgress,
    Failure,
    Halt,
    Heartbeat,
    Hello,
    NodeInfo,
    ProgressReport,
    Proposal,
    Reconnect,
    StoreAddress,
)
from tests.unit.rendezvous.simulation.server import JOB, Stream
from tests.unit.rendezvous.simulation.world import Process, Task

COOL_DOWN = 3.0
# Longer than it takes a faulty node, or a bad size, to fail.
FIRST_STEPS = 1.5


class Node(Process):
    def __init__(self, simulation, name, machine, workers):
        super().__init__(simulation.world, name, machine)
        self.spec = simulation.spec
        self._invariants = simulation.invariants
        self._script = simulation.script
        self._launched = 0.0
        self.info = NodeInfo(name, name, workers, name, name)
        self.participant = Participant()
        self.stream = None
        # The ticket of the generation whose workers run here. They run on if this is frozen.
        self.training = None
        # Its workers always fail, and so does its health command.
        self.faulty = False
        self.last_heard = self.world.now
        self._disconnected_since = self.world.now
        self._waiting_since = self.world.now
        self._quiet = []
        self._sent = None
        self._quarantine_entry = None
        self._busy = False
        self._failures = ()

    def start(self, resolver, warm_up):
        self.resolver = resolver
        self.info = resolver.describe(self.info)
        self.after(warm_up, self._finish, self.participant.mark_warm)
        self.after(self.spec.heartbeat_interval, self._tick)
        Task(self, self._connect(1e-6))

    def exit(self):
        self.alive = False
        self.end_training()
        for stream in filter(None, [self.stream, *self._quiet]):
            stream.send_up(None)
        self.resolver.close()

    def lose_power(self):
        """It closes no connection."""
        self.alive = False
        self.end_training()

    def leave(self, why):
        if not self.participant.leaving:
            self.participant.leave(why)
            self.step()

    def freeze(self, duration):
        super().freeze(duration)
        world = self.world
        spec = self.spec
        deadline = max(self.last_heard + spec.unattended_limit, world.now) + spec.heartbeat_timeout
        if self.training and deadline < self.frozen_until:
            world.after(deadline - world.now, self.reaper_kills, self.training)

    def reaper_kills(self, ticket):
        if self.training == ticket:
            self.world.tell(f"{self.name}'s reaper kills its workers")
            self.world.seen["workers of a frozen launcher killed"] += 1
            self._invariants.script_failed_in.add(ticket)
            self.end_training()
            self.participant.on_grace_expired()
            self.run(self.step)

    # The client

    async def _connect(self, pause):
        await self.sleep(pause)
        while (server := await self.resolver.find()) is None:
            await self.sleep(0.25)
        self.stream = stream = Stream(self, server, next(self.world.serial))
        self._sent = self.participant.status
        self._waiting_since = self.world.now
        known = (self._sent, self.participant.record, self.participant.unreachable)
        stream.send_up(Hello(PROTOCOL_VERSION, JOB, self.spec, self.info, stream.session, *known))
        self.resolver.when_replaced(lambda: stream is self.stream and self._lose_stream())

    def _lose_stream(self, closed=False, silent=False):
        stream = self.stream
        self.stream = None
        if closed:
            stream.send_up(None)
        else:
            self._quiet.append(stream)
        if self._disconnected_since is None:
            self._disconnected_since = self.world.now
        self.resolver.on_failure(silent)
        Task(self, self._connect(0.01 + self.world.some_time(0, 0.3)))

    @property
    def is_in_touch(self):
        is_recent = self.world.now - self.last_heard < 2 * self.spec.heartbeat_interval
        return self._disconnected_since is None and is_recent

    def _silent(self):
        return self.world.now - self._waiting_since > self.spec.heartbeat_timeout

    def _tick(self):
        spec = self.spec
        now = self.world.now
        if self.stream and self._silent():
            self._lose_stream(silent=True)
        elif self.stream:
            self.stream.send_up(Heartbeat(progress=self._progress()))
        if self.training and self._disconnected_since is not None:
            grace_ends = self.last_heard + spec.unattended_limit
            if now >= max(grace_ends, self._disconnected_since + spec.heartbeat_timeout):
                self.world.seen["grace period outlasted"] += 1
                # Its status cannot say so, and the peers' crashes pass for the script's.
                self._invariants.script_failed_in.add(self.training)
                self.participant.on_grace_expired()
                self.step()
        self.after(spec.heartbeat_interval, self._tick)

    def _progress(self):
        if not (self.training and self._script.reports_steps):
            return None
        is_whole = self._invariants.started[self.training].whole
        if not is_whole or self.world.now < self._launched + FIRST_STEPS:
            return None
        return ProgressReport(self.training, self._launched, first_step=0, step=2, steps=2)

    def receive(self, stream, message):
        if stream is not self.stream:
            return
        final = isinstance(message, Directive) and message.record.outcome
        if self._silent() and not final:
            self._lose_stream(silent=True)
        elif message is None or isinstance(message, Reconnect):
            if self._disconnected_since is None:
                self.world.tell(f"{self.name}'s stream to {stream.server.process.name} ends")
            self._lose_stream(closed=True)
        else:
            self.last_heard = self.world.now
            self._waiting_since = self.world.now
            while self._quiet:
                self._quiet.pop().send_up(None)
            if isinstance(message, Directive):
                self.follow(message)

    # The agent

    def follow(self, directive):
        self._disconnected_since = None
        self.participant.receive(directive)
        self.resolver.on_connected()
        set_aside = directive.record.suspects.set_aside
        entry = next((entry for entry in set_aside if entry.node_id == self.name), None)
        if entry and entry != self._quarantine_entry:
            self.world.seen["node set aside"] += 1
            self.after(COOL_DOWN, self._check_health, entry)
        self._quarantine_entry = entry
        if directive.drain and not self.participant.leaving:
            self.participant.leave("drained")
        self.step()

    def _check_health(self, entry):
        if entry == self._quarantine_entry:
            self.world.tell(f"{self.name} {'fails' if self.faulty else 'passes'} its health check")
            self.participant.report_health(entry.ticket, "it is faulty" * self.faulty)
            if self.faulty:
                self.after(COOL_DOWN, self._check_health, entry)
            self.step()

    def step(self):
        participant = self.participant
        done = participant.record and participant.record.outcome
        action = None if self._busy or done else participant.next_action()
        if self.stream and participant.status != self._sent:
            self._sent = participant.status
            self.stream.send_up(self._sent)
        if done or (participant.leaving and not participant.working):
            self.world.tell(f"{self.name} exits")
            self.exit()
        elif isinstance(action, Launch):
            self._launch(action)
        elif isinstance(action, Ballot):
            record = participant.record
            self._perform(lambda: self.resolver.vote(action, record))
        elif isinstance(action, Proposal):
            self.resolver.on_proposal(action)
            store = StoreAddress(self.name, 1, True) if action.opens_store else None
            self._perform(lambda: participant.acknowledge(action, store, first_port=1000))
        elif isinstance(action, Halt):
            self.world.tell(f"{self.name} stops its workers: {action.reason}")
            self.end_training()
            progress = participant.status.worker_group.progress
            self._perform(lambda: participant.report(progress, self._failures, stopped=True))

    def _perform(self, result):
        def done():
            self._busy = False
            result()

        self._busy = True
        self.after(self.world.some_time(0.01, 0.5), self._finish, done)

    def _finish(self, result):
        result()
        self.step()

    # The workers

    def _launch(self, action):
        ticket = action.generation.ticket
        self.world.tell(f"{self.name} starts workers in {ticket} as {action.assignment.group_rank}")
        self.training = ticket
        self._failures = ()
        self._launched = self.world.now
        self._invariants.launched(self, action)
        if self.participant.status.cleared:
            self.world.seen["node trained again after its cool-down"] += 1
        if self.faulty:
            self.world.after(0.2 + self.world.some_time(1), self.crash_workers, ticket)
        if action.generation.world_size in self._script.bad_sizes:
            self.world.after(self.world.some_time(0.01, 1), self._fail_for_size, ticket)

    def _fail_for_size(self, ticket):
        if self.training == ticket:
            self.world.tell(f"{self.name} cannot run on this size")
            self._invariants.size_failed_in.add(ticket)
            self._break_workers(ticket, False, True, lasting=self._script.errors_are_lasting)

    def crash_workers(self, ticket):
        if self.training == ticket:
            self.world.tell(f"{self.name} has a worker crash")
            self._invariants.script_failed_in.add(ticket)
            self._break_workers(ticket, secondary=False, plainly=self.faulty)

    def end_training(self, plainly=False):
        """Its peers' workers crash on the broken connection, sooner or later."""
        ticket = self.training
        self.training = None
        world = self.world
        for peer in self._invariants.started[ticket].assignments if ticket else ():
            # Half of the time the error is not one that we recognise as a broken connection.
            secondary = plainly or world.random.random() < 0.5
            world.after(world.some_time(0.05), peer._break_workers, ticket, secondary, plainly)

    def _break_workers(self, ticket, secondary, plainly, lasting=False):
        if self.training == ticket:
            self.end_training(plainly)
            rank = self.participant.status.worker_group.assignment.first_rank
            now = self.world.now
            failure = Failure(self.name, rank, 0, 1, 1, False, "", now, secondary, lasting=lasting)
            self._failures = (failure,)
            self.run(self._report_failures, ticket)

    def _report_failures(self, ticket):
        if self.participant.working and self.participant.status.worker_group.ticket == ticket:
            self.participant.report(ExitProgress.RUNNING, self._failures, stopped=False)
            self.step()

    def succeed(self):
        self.training = None
        self.participant.report(ExitProgress.ALL_SUCCEEDED, (), stopped=False)
        self.step()
