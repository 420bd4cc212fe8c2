"""The embedded coordinator outlives its machine. Each machine is a network namespace."""

import contextlib
import itertools
import re
import shlex
import signal
import subprocess

import psutil
import pytest

import elastic
from tests.support import learning
from tests.support.cluster import PUPPET, read_events
from tests.support.daemon import jobs_in, operate
from tests.support.learning import EVERY_STEP, FOLDER, learner, steps_done, train

pytestmark = pytest.mark.root("network namespaces")

QUICK = "heartbeat_timeout=3"
# Only a closed connection can tell.
NO_HEARTBEAT = "heartbeat_timeout=600"


class Job:
    """One command on every machine. The first is the endpoint, and ranks follow their order."""

    def __init__(self, network, cluster, count, nnodes, *flags, conf=QUICK, script=(PUPPET,)):
        self.cluster = cluster
        self.network = network
        self.machines = [network.machine() for _ in range(count)]
        self._command = (nnodes, "--rdzv-backend=c10d", "--max-restarts=0", *flags)
        self._options = {"conf": f"last_call_timeout=600,{conf}", "script": script}
        cluster.endpoint = self.machines[0].address
        self.nodes = []
        for machine in self.machines:
            node = self.add_node(machine)
            node.wait_for_event("join", node=node.name)
            self.nodes.append(node)
        self.first = cluster.wait_for_generation(1) if script == (PUPPET,) else train(cluster, 1)

    def add_node(self, machine=None, *flags):
        machine = machine or self.network.machine()
        words = [*self._command, "--events=events-{node}.jsonl", *flags]
        return self.cluster.add_node(
            *(str(word).format(node=len(self.cluster.nodes)) for word in words),
            program=machine.command(*self.cluster.program),
            env={"GLOO_SOCKET_IFNAME": None},
            **self._options,
        )

    def split(self, *side):
        """Cuts the machines with these indexes off from the others."""
        for index in side:
            for other, machine in enumerate(self.machines):
                if other not in side:
                    self.machines[index].block(machine)

    def heal(self):
        for machine in self.machines:
            machine.heal()

    def status(self, machine):
        words = ["status", "--json", "--endpoint", machine.address]
        return jobs_in(operate(self.cluster, *words, machine=machine))["job"]

    def wait_for_size(self, node, world_size, after):
        """Returns the number of the first such generation after that one."""

        def find():
            events = [event for event in read_events(node.events_file) if "world_size" in event]
            later = [event for event in events if event["generation"] > after]
            return next((e["generation"] for e in later if e["world_size"] == world_size), None)

        return self.cluster.wait_until(find, f"{world_size} nodes", recheck=0.01)


def kill_machine(node):
    """As when a container is killed, with no last word. The reaper only tidies up after it."""
    reaper = node.helper("elastic.launcher.process.reaper")
    node.signal(signal.SIGSTOP)
    for process in node.descendants():
        if process != reaper:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    node.kill()


def generations_of(node):
    events = read_events(node.events_file)
    return [event["generation"] for event in events if event["event"] == "generation"]


def test_the_job_goes_on_from_memory_as_one_host_after_another_is_killed(network, cluster):
    job = Job(network, cluster, 3, "1:3", *EVERY_STEP, conf=NO_HEARTBEAT, script=learner())
    head, second, last = job.nodes

    for number, host in enumerate([head, second], start=2):
        reached = max(steps_done(cluster))
        kill_machine(host)
        train(cluster, number)
        assert steps_done(cluster, number)[0] >= reached - 2
        reason = last.wait_for_event("generation", generation=number)["reason"]
        assert reason == f"{host.name} was lost (connection closed)"

    assert "Traceback" not in last.stderr
    learning.finish(cluster, last)


def test_the_job_goes_on_when_its_head_and_then_its_successor_fall_silent(network, cluster):
    job = Job(network, cluster, 4, "2:4", *EVERY_STEP, script=learner())

    for number, machine in enumerate(job.machines[:2], start=2):
        reached = max(steps_done(cluster))
        machine.block()
        train(cluster, number)
        assert steps_done(cluster, number)[0] >= reached - 2

    job.heal()
    train(cluster, job.wait_for_size(job.nodes[3], 4, after=3))
    learning.finish(cluster, *job.nodes)


@pytest.mark.long
def test_a_head_that_is_told_to_stop_hands_over_without_repeating_a_step(network, cluster):
    job = Job(network, cluster, 2, "1:2", conf=NO_HEARTBEAT, script=learner())
    head, other = job.nodes

    head.signal(signal.SIGTERM)

    assert head.wait() == 128 + signal.SIGTERM
    train(cluster, 2)
    learning.finish(cluster, other)
    assert learning.no_step_was_repeated(cluster)


@pytest.mark.long
def test_one_node_of_four_goes_on_if_the_others_are_killed_at_once(network, cluster):
    job = Job(network, cluster, 4, "1:4", conf=NO_HEARTBEAT)
    *lost, last = job.nodes

    for node in lost:
        node.signal(signal.SIGSTOP)
    for node in lost:
        kill_machine(node)

    assert cluster.wait_for_generation(2).ranks_of(last) == [0]


@pytest.mark.long
def test_a_spare_goes_on_if_every_member_is_killed(network, cluster):
    job = Job(network, cluster, 2, "2", conf=NO_HEARTBEAT)
    spares = [job.add_node() for _ in range(2)]
    for spare in spares:
        spare.wait_for("waiting as a spare")
        cluster.wait_until(lambda s=spare: len(watched_by(s)) == 3, "its watches", recheck=0.01)

    for node in job.nodes:
        node.signal(signal.SIGSTOP)
    for node in job.nodes:
        kill_machine(node)

    second = cluster.wait_for_generation(2)
    assert sorted(second.ranks_of(spare) for spare in spares) == [[0], [1]]


def watched_by(node):
    """The addresses of the peers that have sent it a record, on a connection that it has opened."""
    command = ["nsenter", f"--net=/proc/{node.pid}/ns/net", "ss", "-HtniO", "state", "established"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    sizes = {line: re.search(r"bytes_sent:(\d+).*bytes_received:(\d+)", line) for line in lines}
    watches = [line for line, size in sizes.items() if size and int(size[1]) < 200 < int(size[2])]
    return {line.split()[3] for line in watches}


def test_a_head_that_is_outnumbered_saves_and_waits_and_joins_again(network, cluster):
    script = learner(settings="is_sharded = False")
    job = Job(network, cluster, 3, "1:3", *EVERY_STEP, "--rescue-dir=rescued", script=script)
    head, *others = job.nodes

    job.split(0)

    train(cluster, 2)
    rescue = head.wait_for_event("rescue")
    assert learning.step_in(rescue["path"]) == rescue["step"] > 0
    head.wait_for(f"waiting for a quorum: .* {others[0].name} and {others[1].name}")
    assert generations_of(head) == [1]

    job.heal()
    number = job.wait_for_size(head, 3, after=2)
    train(cluster, number)
    assert len(job.status(job.machines[0])["nodes"]) == 3
    learning.finish(cluster, *job.nodes)


@pytest.mark.parametrize("folder", ["none", "shared", "one each"])
@pytest.mark.long_except("shared")
def test_of_two_equal_halves_only_one_goes_on(network, cluster, folder):
    flags = {"none": (), "shared": FOLDER, "one each": ("--checkpoint-dir=saved-{node}",)}
    job = Job(network, cluster, 2, "1:2", *flags[folder])
    _, other = job.nodes
    if folder != "none":
        wait_for_announcements(cluster, 2)

    job.split(0)

    (worker,) = cluster.wait_for_generation(2).workers
    (loser,) = [node for node in job.nodes if node.pid != worker.launcher_pid]
    assert loser is other or folder == "shared"
    loser.wait_for("waiting for a quorum")
    assert generations_of(loser) == [1]
    job.heal()
    assert len(cluster.wait_for_generation(3).workers) == 2
    assert len(cluster.workers) == 5


def wait_for_announcements(cluster, count):
    def announced():
        return len(list(cluster.folder.glob("saved*/.nodes/*.node"))) == count

    cluster.wait_until(announced, "the nodes' files", recheck=0.01)


def test_the_witness_stands_in_for_a_majority_and_leads_a_new_node_to_the_job(network, cluster):
    job = Job(network, cluster, 2, "1:2", *FOLDER, *EVERY_STEP, script=learner())
    head, other = job.nodes
    wait_for_announcements(cluster, 2)
    reached = max(steps_done(cluster))

    job.machines[0].block()
    kill_machine(head)
    train(cluster, 2)
    newcomer = job.add_node()

    train(cluster, 3)
    assert steps_done(cluster, 2)[0] >= reached - 2
    assert newcomer.wait_for_event("generation", generation=3)["world_size"] == 2
    learning.finish(cluster, other, newcomer)
    assert learning.step_in(elastic.checkpoint.latest(cluster.folder / "saved")) > reached


@pytest.mark.long
def test_after_an_outage_of_the_whole_network_the_job_goes_on_from_memory(network, cluster):
    job = Job(network, cluster, 4, "1:4", *FOLDER, *EVERY_STEP, script=learner())
    wait_for_announcements(cluster, 4)
    reached = max(steps_done(cluster))

    for machine in job.machines:
        machine.block()
    for node in job.nodes:
        node.wait_for("cannot save all of the state")
    job.heal()

    train(cluster, job.wait_for_size(job.nodes[0], 4, after=1))
    assert min(steps_done(cluster)[len(steps_done(cluster, 1)) :]) >= reached - 2
    learning.finish(cluster, *job.nodes)


@pytest.mark.long
@pytest.mark.parametrize("where", ["--checkpoint-dir", "--rescue-dir"])
def test_a_save_that_failed_in_a_partition_is_tried_again_at_the_exit(network, cluster, where):
    job = Job(network, cluster, 3, "3", f"{where}=saved", *EVERY_STEP, script=learner())
    *left, lost = job.nodes
    reached = max(steps_done(cluster))
    for machine in job.machines:
        machine.block()
    for node in left:
        node.wait_for("could not be saved from here|no rescue checkpoint could be written")
    kill_machine(lost)

    job.heal()
    for node in left:
        node.wait_for(r"(?s)out of reach.*2 of the 3 needed are here \(")
    for node in left:
        node.signal(signal.SIGTERM)

    assert [node.wait() for node in left] == [128 + signal.SIGTERM] * 2
    (checkpoint,) = (cluster.folder / "saved").rglob("step-*")
    assert learning.step_in(checkpoint) >= reached - 2


@pytest.mark.long
def test_a_node_that_alone_is_left_falls_back_to_a_checkpoint_in_the_end(network, cluster):
    flags = (*FOLDER, *EVERY_STEP, "--checkpoint-every=5")
    job = Job(network, cluster, 4, "1:4", *flags, conf=f"{QUICK},join_timeout=60", script=learner())
    *lost, last = job.nodes
    wait_for_announcements(cluster, 4)
    saved = job.nodes[0].wait_for_event("checkpoint")["step"]

    for node, machine in zip(lost, job.machines, strict=False):
        machine.block()
        kill_machine(node)

    train(cluster, 2)
    assert steps_done(cluster, 2)[0] >= saved
    learning.finish(cluster, last)


def test_new_nodes_stop_waiting_for_a_quorum_once_the_old_ones_have_gone(network, cluster):
    job = Job(network, cluster, 2, "2")
    head, other = job.nodes
    job.machines[0].block()
    kill_machine(head)
    other.wait_for("waiting for a quorum")
    replacement = network.machine()
    replacement.take_address_of(job.machines[0])
    restarted = job.add_node(replacement)
    restarted.wait_for("waiting for a quorum")

    other.signal(signal.SIGTERM)
    other.wait()
    job.add_node(job.machines[1])

    cluster.wait_until(lambda: len(cluster.workers) == 4, "a new run")
    assert [worker.environment["ELASTIC_GENERATION"] for worker in cluster.workers] == ["1"] * 4


@pytest.mark.long
def test_a_head_that_returns_with_a_wrong_flag_does_not_end_the_job(network, cluster):
    job = Job(network, cluster, 1, "1:2", conf=f"{NO_HEARTBEAT},last_call_timeout=8")
    (head,) = job.nodes
    static = ("--rdzv-backend=static", "--node-rank=1")
    other = job.add_node(None, *static)
    cluster.wait_for_generation(2)
    kill_machine(head)
    (worker,) = cluster.wait_for_generation(3).workers
    other.signal(signal.SIGSTOP)

    wrong = job.add_node(job.machines[0], *static)
    wrong.wait_for_event("join", node=wrong.name)
    other.signal(signal.SIGCONT)

    other.wait_for("turns this node away: --node-rank 1 is taken")
    worker.do("sys.exit(0)")
    assert other.wait() == 0


@pytest.mark.long
def test_a_job_that_is_suspended_goes_on_though_its_head_wakes_last(network, cluster):
    job = Job(network, cluster, 3, "1:3", conf="heartbeat_timeout=6")
    head, *others = ([node.process, *node.descendants()] for node in job.nodes)
    clock = job.add_node()
    clock.wait_for("waiting as a spare")

    for process in itertools.chain(head, *others):
        process.send_signal(signal.SIGSTOP)
    clock.wait_for("waiting for a quorum")
    kill_machine(clock)
    for process in itertools.chain(*others):
        process.send_signal(signal.SIGCONT)
    job.nodes[1].wait_for("yet to answer since this node was suspended")
    for process in head:
        process.send_signal(signal.SIGCONT)

    job.nodes[1].wait_for("the coordinator is back")
    job.first.finish()
    assert [node.wait() for node in job.nodes] == [0, 0, 0]
    assert len(cluster.workers) == 3


def test_a_side_with_no_quorum_names_the_command_that_makes_it_go_on(network, cluster):
    job = Job(network, cluster, 2, "1:2")
    head, other = job.nodes
    where = job.machines[1]
    early = ["force-quorum", "job", "--endpoint", cluster.endpoint]
    assert "not waiting for a quorum" in operate(cluster, *early, code=1, machine=where).stderr

    job.machines[0].block()
    kill_machine(head)

    command = other.wait_for("go on with: elastic-rendezvous (.*)\n")[1]
    assert generations_of(other) == [1]
    operate(cluster, *shlex.split(command), machine=where)
    assert cluster.wait_for_generation(2).ranks_of(other) == [0]


@pytest.mark.long
def test_a_side_with_no_quorum_gives_up_at_the_join_timeout(network, cluster):
    job = Job(network, cluster, 2, "1:2", conf=f"{QUICK},join_timeout=6")

    job.split(0)

    assert job.nodes[1].wait() == 3
    assert "gave up after 6 s of waiting for a quorum" in job.nodes[1].stderr


@pytest.mark.long
def test_a_firewall_that_resets_connections_proves_no_exit(network, cluster):
    job = Job(network, cluster, 2, "1:2")
    head, other = job.nodes

    for machine in job.machines:
        machine.reject()

    assert cluster.wait_for_generation(2).ranks_of(head) == [0]
    other.wait_for("waiting for a quorum")
    assert generations_of(other) == [1]


def test_a_restarted_head_gets_the_job_back_and_leads_new_nodes_to_it(network, cluster):
    job = Job(network, cluster, 3, "1:3", conf=NO_HEARTBEAT)
    head, *others = job.nodes
    kill_machine(head)
    run = cluster.wait_for_generation(2).variable("TORCHELASTIC_RUN_ID")

    restarted = job.add_node(job.machines[0])

    third = cluster.wait_for_generation(3)
    assert [third.ranks_of(node) for node in (*others, restarted)] == [[0], [1], [2]]
    assert third.variable("TORCHELASTIC_RUN_ID") == run
    spare = job.add_node()
    spare.wait_for("waiting as a spare")
    third.finish()
    assert [node.wait() for node in (*others, restarted, spare)] == [0, 0, 0, 0]
    assert len(cluster.workers) == 3 + 2 + 3


@pytest.mark.long
def test_a_new_node_joins_at_the_address_that_the_successor_names(network, cluster):
    job = Job(network, cluster, 2, "1:2", conf=NO_HEARTBEAT)
    head, other = job.nodes
    kill_machine(head)
    cluster.wait_for_generation(2)

    cluster.endpoint = other.wait_for(r"can join with --rdzv-endpoint (\S+)\n")[1]
    newcomer = job.add_node()

    assert cluster.wait_for_generation(3).ranks_of(newcomer) == [1]


@pytest.mark.long
def test_a_head_that_restarts_out_of_reach_leaves_the_jobs_checkpoints_alone(network, cluster):
    flags = (*FOLDER, *EVERY_STEP, "--checkpoint-every=20")
    job = Job(network, cluster, 3, "1:3", *flags, script=learner())
    head, *others = job.nodes
    job.machines[0].block()
    kill_machine(head)
    train(cluster, 2, steps=50)

    alone = job.add_node(job.machines[0], "--rdzv-conf=last_call_timeout=0")

    assert alone.wait() != 0
    assert "another job" in alone.stderr and "did step" not in alone.stdout
    learning.finish(cluster, *others)
    assert learning.step_in(elastic.checkpoint.latest(cluster.folder / "saved")) > 50


@pytest.mark.long
def test_losing_only_the_coordinators_process_disturbs_no_worker(network, cluster):
    job = Job(network, cluster, 3, "3")

    job.nodes[0].helper("elastic.rendezvous.embedded.host").kill()

    spare = job.add_node()
    spare.wait_for("waiting as a spare")
    job.first.finish()
    assert [node.wait() for node in (*job.nodes, spare)] == [0, 0, 0, 0]
    assert len(cluster.workers) == 3


@pytest.mark.long
def test_a_head_whose_machine_is_frozen_is_replaced_and_joins_when_it_wakes(network, cluster):
    job = Job(network, cluster, 3, "1:3")
    head = job.nodes[0]
    frozen = [head.process, *head.descendants()]

    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    assert cluster.wait_for_generation(2).ranks_of(head) == []
    for process in frozen:
        process.send_signal(signal.SIGCONT)

    assert cluster.wait_for_generation(3).ranks_of(head) == [2]
    assert len(cluster.workers) == 3 + 2 + 3


@pytest.mark.long
def test_a_spare_that_was_cut_off_at_the_end_does_not_run_the_job_again(network, cluster):
    job = Job(
        network, cluster, 1, "1:2", "--grow-interval=never", conf=f"{QUICK},last_call_timeout=0"
    )
    (head,) = job.nodes
    spare = job.add_node()
    spare.wait_for("waiting as a spare")
    cluster.wait_until(lambda: watched_by(spare), "its watch", recheck=0.01)

    spare.signal(signal.SIGSTOP)
    head.wait_for_event("leave", node=spare.name)
    job.first.finish()
    assert head.wait() == 0
    spare.signal(signal.SIGCONT)

    assert spare.wait() == 0
    assert len(cluster.workers) == 1
