"""Nodes come and go."""

import os
import signal

import pytest

from tests.support.cluster import PUPPET, free_port, is_running, read_events
from tests.support.daemon import wait_for_state

LONG_LAST_CALL = "last_call_timeout=600"


def reason_for_generation(node, number):
    return node.wait_for_event("generation", generation=number)["reason"]


def test_a_job_starts_at_once_at_max(cluster):
    nodes = cluster.start(3, "2:3", conf=LONG_LAST_CALL)

    first = cluster.wait_for_generation(1)

    assert [first.ranks_of(node) for node in nodes] == [[0], [1], [2]]
    first.finish()
    assert [node.wait() for node in nodes] == [0, 0, 0]


def test_a_job_starts_at_min_after_the_last_call_and_grows(cluster):
    a, b = cluster.start(2, "2:4", conf="last_call_timeout=1")
    first = cluster.wait_for_generation(1)
    assert len(first.workers) == 2

    c = cluster.add_node("2:4", conf="last_call_timeout=1")

    second = cluster.wait_for_generation(2)
    assert [second.ranks_of(node) for node in (a, b, c)] == [[0], [1], [2]]
    assert not any(is_running(worker.process) for worker in first.workers)
    a.wait_for(f"{c.name} joined\n.*generation 2: 3 nodes, dp=3")


def test_nodes_that_arrive_together_cost_one_restart(cluster):
    cluster.start(2, "2:4", conf="last_call_timeout=6")
    cluster.wait_for_generation(1)

    cluster.add_node("2:4", conf="last_call_timeout=6")
    cluster.add_node("2:4", conf="last_call_timeout=6")

    assert len(cluster.wait_for_generation(2).workers) == 4


@pytest.mark.parametrize("victim", [0, 1], ids=["the host, with rank 0", "another node"])
@pytest.mark.long_except("the host, with rank 0")
def test_a_spare_takes_a_dead_nodes_ranks(cluster, victim):
    nodes = cluster.start(3, "3", "--nproc-per-node=2")
    first = cluster.wait_for_generation(1)
    spare = cluster.add_node("3", "--nproc-per-node=2")
    wait_for_state(spare, "spare", "the job has its 3 nodes")

    dead = nodes.pop(victim)
    dead.kill()

    second = cluster.wait_for_generation(2)
    assert second.ranks_of(spare) == first.ranks_of(dead)
    assert [second.ranks_of(node) for node in nodes] == [first.ranks_of(node) for node in nodes]
    assert second.variable("TORCHELASTIC_RESTART_COUNT") == "1"
    assert second.variable("MASTER_PORT") != first.variable("MASTER_PORT")
    assert reason_for_generation(nodes[-1], 2) == f"{dead.name} was lost (connection closed)"


def test_survivors_keep_their_order_as_one_host_after_another_dies(cluster):
    # Without heartbeats to fall back on, only the closed connection can tell.
    nodes = cluster.start(4, "1:4", conf=f"{LONG_LAST_CALL},heartbeat_timeout=600")
    cluster.wait_for_generation(1)

    for number in (2, 3, 4):
        (host,) = [
            n
            for n in nodes
            if any("elastic.rendezvous.embedded.host" in p.cmdline() for p in n.descendants())
        ]
        nodes.remove(host)
        host.kill()

        generation = cluster.wait_for_generation(number)
        assert [generation.ranks_of(node) for node in nodes] == [[i] for i in range(len(nodes))]
        assert generation.variable("TORCHELASTIC_RESTART_COUNT") == str(number - 1)


def test_losing_only_the_coordinator_disturbs_no_worker(cluster):
    a, b = cluster.start(2, "2")
    first = cluster.wait_for_generation(1)

    a.helper("elastic.rendezvous.embedded.host").kill()

    spare = cluster.add_node("2")
    wait_for_state(spare, "spare")
    first.finish()
    assert [node.wait() for node in (a, b, spare)] == [0, 0, 0]
    assert len(cluster.workers) == 2


@pytest.mark.long
def test_a_frozen_coordinator_blames_nobody_when_it_wakes(cluster):
    a, b = cluster.start(2, "2", conf="heartbeat_timeout=2")
    first = cluster.wait_for_generation(1)
    coordinator = a.helper("elastic.rendezvous.embedded.host")

    coordinator.suspend()
    b.wait_for("cannot reach the coordinator.*the workers run on for up to 600 s")
    coordinator.resume()

    b.wait_for("the coordinator is back")
    first.finish()
    assert [a.wait(), b.wait()] == [0, 0]
    assert len(cluster.workers) == 2


def test_workers_stop_when_the_coordinator_stays_away_for_the_grace_period(cluster):
    a, _ = cluster.start(2, "2", conf="heartbeat_timeout=2,grace_period=1")
    first = cluster.wait_for_generation(1)
    coordinator = a.helper("elastic.rendezvous.embedded.host")

    coordinator.suspend()
    for worker in first.workers:
        worker.wait_for_exit()
    coordinator.resume()

    assert len(cluster.wait_for_generation(2).workers) == 2


@pytest.mark.parametrize("victim", [0, 1], ids=["the host", "another node"])
@pytest.mark.long_except("the host")
def test_a_frozen_node_is_lost_and_comes_back_as_a_new_one(cluster, victim):
    conf = f"{LONG_LAST_CALL},heartbeat_timeout=3"
    nodes = cluster.start(3, "2:3", "--max-restarts=0", conf=conf)
    first = cluster.wait_for_generation(1)
    frozen = nodes.pop(victim)

    frozen.signal(signal.SIGSTOP)
    second = cluster.wait_for_generation(2)
    assert [second.ranks_of(node) for node in nodes] == [[0], [1]]
    assert reason_for_generation(nodes[0], 2) == f"{frozen.name} was lost (no heartbeat for 3 s)"

    frozen.signal(signal.SIGCONT)
    third = cluster.wait_for_generation(3)
    assert third.ranks_of(frozen) == [2]
    assert not is_running(first.on(frozen)[0].process)


def test_a_frozen_launchers_workers_end_before_a_spares_begin(cluster):
    conf = "heartbeat_timeout=2,grace_period=0"
    # The coordinator is a process of its own, and is not frozen with its launcher.
    member, private = (
        cluster.add_node(n, "--grow-interval=never", conf=conf) for n in ("1:2", "1")
    )
    cluster.wait_until(lambda: len(cluster.workers) == 2, "both jobs")
    workers = {worker.launcher_pid: worker for worker in cluster.workers}
    spare = cluster.add_node("1:2", "--grow-interval=never", conf=conf)
    wait_for_state(spare, "spare")

    for node in (private, member):
        node.signal(signal.SIGSTOP)

    assert cluster.wait_for_generation(2).ranks_of(spare) == [0]
    assert not is_running(workers[member.pid].process)
    assert workers[private.pid].ask("'here'") == "here"
    member.signal(signal.SIGCONT)
    member.wait_for("frozen past the grace period")


@pytest.mark.long
def test_workers_killed_at_their_deadline_spend_no_restart(cluster):
    conf = "heartbeat_timeout=2,grace_period=0"
    node = cluster.add_node("1:2", "--max-restarts=0", conf=conf)
    (worker,) = cluster.wait_for_generation(1).workers
    # A deadline that was not moved would pass meanwhile.
    worker.run("import time; time.sleep(7)")
    coordinator = node.helper("elastic.rendezvous.embedded.host")

    coordinator.suspend()
    node.signal(signal.SIGSTOP)
    worker.wait_for_exit()
    node.signal(signal.SIGCONT)
    coordinator.resume()

    cluster.wait_for_generation(2).finish()
    assert node.wait() == 0


@pytest.mark.long
def test_a_busy_machine_does_not_trip_the_heartbeat(cluster):
    # All on one core, which leaves the rest to the tests that run beside this one.
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *cluster.program]
    nodes = cluster.start(2, "2", "--nproc-per-node=3", program=one_core)
    first = cluster.wait_for_generation(1)

    for worker in first.workers:
        worker.do("""
            import time
            end = time.monotonic() + 7
            while time.monotonic() < end: pass
            sys.exit(0)
        """)

    assert [node.wait() for node in nodes] == [0, 0]
    assert len(cluster.workers) == len(first.workers)


def test_below_min_the_survivors_wait_and_say_what_for(cluster):
    a, b = cluster.start(2, "2:3")
    cluster.wait_for_generation(1)

    b.kill()
    a.wait_for("was lost.*\n.*waiting for nodes: 1 of the 2 needed are here")
    c = cluster.add_node("2:3")

    second = cluster.wait_for_generation(2)
    assert [second.ranks_of(a), second.ranks_of(c)] == [[0], [1]]


def test_below_min_the_survivors_give_up_at_the_join_timeout(cluster):
    a = cluster.add_node("2")
    wait_for_state(a, "waiting")
    b = cluster.add_node("2", conf="join_timeout=3")
    cluster.wait_for_generation(1)

    a.kill()

    assert b.wait() == 3
    assert "gave up after 3 s of waiting for nodes: 1 of the 2 needed are here" in b.stderr


def test_a_job_that_may_never_grow_keeps_newcomers_as_spares_and_says_why(cluster):
    _, b = cluster.start(2, "2:4", "--grow-interval=never")
    cluster.wait_for_generation(1)

    spare = cluster.add_node("2:4", "--grow-interval=never")
    spare.wait_for("waiting as a spare: --grow-interval is never")
    assert len(cluster.workers) == 2

    b.kill()
    assert cluster.wait_for_generation(2).ranks_of(spare) == [1]


@pytest.mark.parametrize("leaver", [0, 1], ids=["the host", "another node"])
@pytest.mark.long_except("the host")
def test_a_node_that_is_told_to_stop_leaves_without_spending_a_restart(cluster, leaver):
    conf = f"{LONG_LAST_CALL},heartbeat_timeout=600"
    nodes = cluster.start(3, "2:3", "--max-restarts=0", conf=conf)
    cluster.wait_for_generation(1)
    leaving = nodes.pop(leaver)

    leaving.signal(signal.SIGTERM)

    assert leaving.wait() == 128 + signal.SIGTERM
    assert len(cluster.wait_for_generation(2).workers) == 2
    assert reason_for_generation(nodes[0], 2).startswith(f"{leaving.name} is leaving")


def test_a_node_that_finishes_early_does_not_disturb_a_slow_one(cluster):
    fast, slow = cluster.start(2, "2:3")
    first = cluster.wait_for_generation(1)

    first.on(fast)[0].do("sys.exit(0)")
    first.on(fast)[0].wait_for_exit()
    late = cluster.add_node("2:3")
    wait_for_state(late, "spare", "the job is finishing")
    assert fast.process.poll() is None

    first.on(slow)[0].do("sys.exit(0)")
    assert [node.wait() for node in (fast, slow, late)] == [0, 0, 0]
    assert len(cluster.workers) == 2


def test_losing_a_host_that_has_finished_does_not_disturb_a_slow_node(cluster):
    fast, slow = cluster.start(2, "2:3")
    first = cluster.wait_for_generation(1)
    first.on(fast)[0].do("sys.exit(0)")
    first.on(fast)[0].wait_for_exit()
    # In one file, since only the first to reach the next coordinator is told of the loss.
    spare = cluster.add_node("2:3", "--events", slow.events_file)
    wait_for_state(spare, "spare", "the job is finishing")

    fast.kill()
    slow.wait_for_event("leave", node=fast.name)
    first.on(slow)[0].do("sys.exit(0)")

    assert slow.wait() == 0
    assert len(cluster.workers) == 2


def test_a_job_id_can_be_used_again_on_an_endpoint_that_stays_up(cluster):
    host = cluster.add_node("2", "--rdzv-id=other")
    wait_for_state(host, "waiting")

    for _ in range(2):
        nodes = cluster.start(2, "2")
        generation = cluster.wait_for_generation(1, "job")
        assert generation.variable("TORCHELASTIC_RESTART_COUNT") == "0"
        generation.finish()
        assert [node.wait() for node in nodes] == [0, 0]
        cluster.workers.clear()


@pytest.mark.long
def test_a_spare_that_slept_through_the_end_does_not_run_the_job_again(cluster):
    wait_for_state(cluster.add_node("2", "--rdzv-id=other"), "waiting")
    nodes = cluster.start(2, "1:2", conf=f"{LONG_LAST_CALL},heartbeat_timeout=2")
    first = cluster.wait_for_generation(1)
    spare = cluster.add_node("1:2", conf=f"{LONG_LAST_CALL},heartbeat_timeout=2")
    wait_for_state(spare, "spare")

    spare.signal(signal.SIGSTOP)
    nodes[0].wait_for_event("leave", node=spare.name)
    first.finish()
    assert [node.wait() for node in nodes] == [0, 0]
    spare.signal(signal.SIGCONT)

    assert spare.wait() == 0
    assert len(cluster.workers) == 2


@pytest.mark.parametrize("endpoint", [False, True], ids=["on one machine", "on one endpoint"])
def test_the_same_command_is_one_job_and_different_commands_never_mix(cluster, endpoint):
    flags = ["--nnodes=2:4", "--rdzv-conf=last_call_timeout=0"]
    flags += [f"--rdzv-endpoint={cluster.endpoint}"] * endpoint
    red, blue = (f"{colour}-{cluster.folder}" for colour in ("red", "blue"))

    for argument in (red, blue, blue, red):
        cluster.launch(*flags, PUPPET, argument)

    cluster.wait_until(lambda: len(cluster.workers) == 4, "four workers")
    jobs = {(w.environment["TORCHELASTIC_RUN_ID"], w.argv[1]) for w in cluster.workers}
    assert len(jobs) == 2
    for job, _ in jobs:
        assert len(cluster.wait_for_generation(1, job).workers) == 2


def test_jobs_of_one_node_are_private(cluster):
    for _ in range(2):
        cluster.add_node("1")

    cluster.wait_until(lambda: len(cluster.workers) == 2, "both jobs")
    assert [worker.environment["WORLD_SIZE"] for worker in cluster.workers] == ["1", "1"]


def test_ranks_follow_node_rank_in_a_static_job(cluster):
    static = ["--nnodes=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = {
        rank: cluster.launch(*static, f"--node-rank={rank}", PUPPET, f"--shard={rank}")
        for rank in (2, 0, 1)
    }

    first = cluster.wait_for_generation(1)

    assert all(first.ranks_of(node) == [rank] for rank, node in nodes.items())


def test_static_nodes_with_no_rank_and_other_arguments_do_not_mix(cluster):
    port = free_port()
    static = ["--nnodes=2", f"--master-port={port}"]
    red = cluster.launch(*static, PUPPET, "red")
    wait_for_state(red, "waiting", where=("--endpoint", f"127.0.0.1:{port}"))

    blue = cluster.run(*static, PUPPET, "blue", code=2)
    cluster.launch(*static, "--node-rank=1", PUPPET, "red, second half")

    assert f"{red.name} runs puppet.py with other arguments" in blue.stderr
    assert cluster.wait_for_generation(1).ranks_of(red) == [0]


def test_local_nodes_can_be_killed_one_by_one(cluster):
    flags = ["--nnodes=2:3", f"--rdzv-conf={LONG_LAST_CALL}", f"--rdzv-id={cluster.folder}"]
    launcher = cluster.launch("--local-nodes=3", *flags, PUPPET)
    first = cluster.wait_for_generation(1)
    pids = [worker.launcher_pid for worker in first.workers]
    assert len({*pids, launcher.pid}) == 4

    os.kill(pids[0], signal.SIGKILL)

    second = cluster.wait_for_generation(2)
    assert [worker.launcher_pid for worker in second.workers] == pids[1:]
    second.finish()
    assert launcher.wait() == 0
    assert launcher.stderr.count("generation 2: 2 nodes") == 1


def test_a_mesh_takes_the_nodes_that_fit_it(cluster):
    flags = ["--mesh=tp=2", "--uneven-nodes"]
    single = cluster.add_node("2:4", *flags)
    wait_for_state(single, "waiting", "1 of the 2 needed")
    double = cluster.add_node("2:4", *flags, "--nproc-per-node=2")
    why = "needs a multiple of 2 workers, and no choice among the 2 nodes here"
    wait_for_state(single, "waiting", why)
    other = cluster.add_node("2:4", *flags)

    first = cluster.wait_for_generation(1)
    assert first.variable("ELASTIC_MESH") == "dp=2,pp=1,sharding=1,sp=1,tp=2,ep=1"
    assert [first.ranks_of(node) for node in (double, single, other)] == [[0, 1], [2], [3]]
    wait_for_state(cluster.add_node("2:4", *flags), "spare", "multiple of 2 workers")


def test_the_event_log_has_each_event_once_though_nodes_share_it(cluster):
    path = cluster.folder / "shared.jsonl"
    a = cluster.add_node("2:3", "--events", path)
    a.wait_for_event("join", node=a.name)
    b = cluster.add_node("2:3", "--events", path)
    cluster.wait_for_generation(1)
    c = cluster.add_node("2:3", "--events", path)
    cluster.wait_for_generation(2).workers[2].do("raise KeyError('k')")
    cluster.wait_for_generation(3)
    a.kill()
    cluster.wait_for_generation(4).finish()
    assert [b.wait(), c.wait()] == [0, 0]

    events = read_events(path)
    assert [(event["event"], event.get("node")) for event in events] == [
        ("join", a.name),
        ("join", b.name),
        ("generation", None),
        ("join", c.name),
        ("generation", None),
        ("failure", c.name),
        ("generation", None),
        ("leave", a.name),
        ("generation", None),
        ("end", None),
    ]
    failure = events[5]
    last = events[8]
    assert (failure["rank"], failure["exit_code"], failure["generation"]) == (2, 1, 2)
    assert failure["traceback"].endswith("KeyError: 'k'")
    assert last["reason"] == f"{a.name} was lost (connection closed)"
    assert last["nodes"] == [
        {"name": b.name, "first_rank": 0, "workers": 1},
        {"name": c.name, "first_rank": 1, "workers": 1},
    ]
    assert {event["version"] for event in events} == {1}
