"""Scripts fail: who is blamed, and what it costs."""

import json
import os
import signal
from pathlib import Path

import pytest

from elastic.concurrency.backoff import wait_until
from tests.support.cluster import DEADLINE, PUPPET, wait_until_gone
from tests.support.daemon import jobs_in, operate, states


def wait_until_finished(cluster, node):
    """No event tells that the coordinator has heard of a node's success, but the status does."""

    def is_finished():
        status = operate(cluster, "status", "--json", "--endpoint", cluster.endpoint)
        return states(jobs_in(status)["job"])[node.name] == "finished"

    assert wait_until(is_finished, DEADLINE)


def test_a_fixed_size_job_fails_at_once_and_every_node_names_the_cause(cluster):
    a, b = cluster.start(2, "2", "--nproc-per-node=2")
    first = cluster.wait_for_generation(1)
    spare = cluster.add_node("2", "--nproc-per-node=2", "--events=spare.jsonl")
    spare.wait_for_event("join", node=spare.name)
    culprit = first.workers[3]

    culprit.do("raise ValueError('the loss is NaN')")

    for node in (a, b, spare):
        assert node.wait() == 1
        assert (
            f"first failure: rank 3 (local rank 1, pid {culprit.process.pid}) on {b.name} "
            "exited with code 1\n[elastic]   Traceback (most recent call last):\n"
            f'[elastic]     File "{PUPPET}"'
        ) in node.stderr
        assert "[elastic]   ValueError: the loss is NaN\n" in node.stderr
        assert node.stderr.endswith("and --max-restarts is 0.\n")
        assert "elastic/launcher" not in node.stderr


def test_an_elastic_job_has_three_restarts_for_all_its_nodes_together(cluster):
    nodes = cluster.start(2, "2:3")

    for number in (1, 2, 3, 4):
        generation = cluster.wait_for_generation(number)
        assert generation.variable("TORCHELASTIC_RESTART_COUNT") == str(number - 1)
        assert generation.variable("TORCHELASTIC_MAX_RESTARTS") == "3"
        generation.workers[number % 2].do("sys.exit(7)")

    for node in nodes:
        assert node.wait() == 1
        assert node.stderr.endswith("exited with code 7, and --max-restarts 3 is spent.\n")


@pytest.mark.long
def test_spent_restarts_outlive_the_coordinator(cluster):
    a, b, _ = cluster.start(3, "2", "--max-restarts=1")
    cluster.wait_for_generation(1).workers[0].do("sys.exit(1)")
    cluster.wait_for_generation(2)
    a.kill()

    cluster.wait_for_generation(3).workers[0].do("sys.exit(1)")

    assert b.wait() == 1


def test_a_healthy_run_refills_the_restarts(cluster):
    node = cluster.launch("--max-restarts=1", "--rdzv-conf=healthy_period=0", PUPPET)

    for number in (1, 2, 3):
        cluster.wait_for_generation(number).workers[0].do("sys.exit(1)")
    cluster.wait_for_generation(4).finish()

    assert node.wait() == 0


def test_a_lost_node_spends_no_restart_though_the_survivors_crash_first(cluster):
    conf = "last_call_timeout=600,heartbeat_timeout=600"
    a, _, c = cluster.start(3, "2:3", "--max-restarts=0", conf=conf)
    first = cluster.wait_for_generation(1)

    c.signal(signal.SIGSTOP)
    first.workers[0].do("raise RuntimeError('an error that nobody would recognise')")
    # The other node stops its worker once the coordinator has heard of the failure.
    first.workers[1].wait_for_exit()
    c.kill()

    assert len(cluster.wait_for_generation(2).workers) == 2
    assert "first failure" not in a.stderr


@pytest.mark.parametrize(
    ("error", "excused"), [("Connection closed by peer", True), ("the loss is NaN", False)]
)
@pytest.mark.long_except("Connection closed by peer-True")
def test_a_preempted_node_whose_worker_exited_0_excuses_a_broken_connection(
    cluster, error, excused
):
    a, b = cluster.start(2, "1:2", "--max-restarts=0", conf="last_call_timeout=600")
    first = cluster.wait_for_generation(1)
    first.on(b)[0].do("sys.exit(0)")
    wait_until_finished(cluster, b)
    spare = cluster.add_node("1:2", "--max-restarts=0", conf="last_call_timeout=600")
    a.wait_for_event("join", node=spare.name)

    b.signal(signal.SIGTERM)
    a.wait_for_event("leave", node=b.name)
    first.on(a)[0].do(f"raise RuntimeError({error!r})")

    if excused:
        assert cluster.wait_for_generation(2).ranks_of(a) == [0]
    else:
        assert a.wait() == 1


def test_a_broken_connection_with_no_known_cause_points_to_the_other_ranks(cluster):
    node = cluster.launch("--nproc-per-node=2", PUPPET)

    cluster.wait_for_generation(1).workers[0].do("raise OSError('Connection reset by peer')")

    assert node.wait() == 1
    assert "the cause may be on another rank" in node.stderr


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_ranks_that_lost_their_peer_take_one_line_even_if_they_fail_first(cluster, method):
    node = cluster.launch("--nproc-per-node=3", f"--start-method={method}", PUPPET)
    first = cluster.wait_for_generation(1)
    # They stay until they are told to stop, and so have failed before anything is decided.
    for worker in first.workers:
        worker.run("signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    node.signal(signal.SIGSTOP)
    for rank in (0, 2, 1):
        error = "OSError('disk full')" if rank == 1 else "RuntimeError('Connection closed by peer')"
        first.workers[rank].do(f"raise {error}")
        first.workers[rank].wait_for_exit()
    node.signal(signal.SIGCONT)

    assert node.wait() == 1
    report = node.stderr[node.stderr.index("[elastic] first failure: rank 1 ") :]
    assert "OSError: disk full\n[elastic] ranks 0 and 2 failed after it\n" in report
    assert "Connection closed" not in report


def test_the_first_to_raise_is_the_cause_though_it_exits_last(cluster):
    node = cluster.launch("--nproc-per-node=3", PUPPET)
    slow, quick, bystander = cluster.wait_for_generation(1).workers
    gate = cluster.folder / "gate"
    os.mkfifo(gate)

    slow.do(f"""
        import atexit
        atexit.register(lambda: (report('exiting'), print(open({str(gate)!r}).read())))
        raise ValueError('first')
    """)
    assert slow.next_report() == "exiting"
    quick.do("raise ValueError('second')")
    # So the launcher has begun to stop the workers.
    bystander.wait_for_exit()
    gate.write_text("the exit handler ran to its end")

    assert node.wait() == 1
    assert "first failure: rank 0 " in node.stderr
    assert "the exit handler ran to its end" in node.stdout


def test_a_spawned_worker_that_has_recorded_its_error_is_the_cause_however_late_it_exits(cluster):
    flags = ["--nproc-per-node=2", "--start-method=spawn", "--shutdown-timeout=0"]
    node = cluster.launch(*flags, PUPPET)
    quick, slow = cluster.wait_for_generation(1).workers
    recorded = {"message": {"extraInfo": {"py_callstack": "MemoryError: the cause"}}}
    Path(slow.environment["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps(recorded))

    quick.do("raise RuntimeError('Connection closed by peer')")

    assert node.wait() == 1
    report = node.stderr.partition("first failure: ")[2]
    assert report.startswith("rank 1 ") and "MemoryError: the cause" in report


def test_a_worker_that_raises_and_then_hangs_on_its_way_out_is_a_failure(cluster):
    node = cluster.launch("--shutdown-timeout=0", PUPPET)

    cluster.wait_for_generation(1).workers[0].do("""
        import threading
        threading.Thread(target=threading.Event().wait).start()
        raise ValueError('stuck behind a thread')
    """)

    assert node.wait() == 1
    assert "[elastic]   ValueError: stuck behind a thread" in node.stderr


def test_a_crash_does_not_wait_for_the_time_of_a_planned_stop(cluster):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--shutdown-timeout=3600"]
    cluster.launch(*flags, PUPPET)
    raiser, peer = cluster.wait_for_generation(1).workers
    peer.run("signal.signal(signal.SIGTERM, signal.SIG_IGN)")

    raiser.do("import atexit; atexit.register(signal.pause); raise ValueError")

    cluster.wait_for_generation(2)


def test_a_failure_is_reported_while_its_worker_is_stuck_in_an_exit_handler(cluster):
    node = cluster.launch("--abort-timeout=0", PUPPET)

    cluster.wait_for_generation(1).workers[0].do("""
        import atexit, time
        atexit.register(lambda: (time.sleep(4), print('still there')))
        raise ValueError
    """)

    assert node.wait() == 1
    assert "still there" not in node.stdout


@pytest.mark.long
def test_the_others_run_on_while_a_failed_workers_thread_saves_with_them(cluster):
    node = cluster.launch("--nproc-per-node=2", PUPPET)
    raiser, peer = cluster.wait_for_generation(1).workers
    peer.run("signal.signal(signal.SIGTERM, lambda *_: (open('stopped', 'w'), sys.exit(1)))")

    raiser.do("""
        import threading
        threading.Timer(2, lambda: report(os.path.exists('stopped'))).start()
        raise ValueError
    """)

    assert raiser.next_report() is False
    assert node.wait() == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("saver", "hook"), [(0, "atexit.register(save)"), (1, "signal.signal(signal.SIGTERM, save)")]
)
def test_a_save_that_makes_progress_outlasts_the_wait_after_a_crash(cluster, saver, hook):
    node = cluster.launch("--nproc-per-node=2", "--abort-timeout=3", PUPPET)
    workers = cluster.wait_for_generation(1).workers
    workers[saver].run(f"""
        import atexit, time

        def save(*_):
            with open('saving', 'wb', buffering=0) as file:
                for _ in range(30):
                    file.write(bytes(1 << 18))
                    time.sleep(0.2)
            os.rename('saving', 'saved')
            os._exit(1)

        {hook}
    """)

    workers[0].do("raise ValueError")

    assert node.wait() == 1
    assert (cluster.folder / "saved").exists()


@pytest.mark.long
def test_a_background_save_to_slow_storage_outlasts_the_wait_after_a_crash(cluster):
    script = """
        import time
        import elastic.checkpoint
        from elastic.checkpoint.writer import StagedCheckpoint

        def commit_slowly(*arguments, commit=StagedCheckpoint.commit, **keywords):
            time.sleep(9)
            return commit(*arguments, **keywords)

        StagedCheckpoint.commit = commit_slowly
        elastic.checkpoint.save({"step": 7}, "saved", background=True)
        raise ValueError
    """

    cluster.run("--abort-timeout=2", cluster.write("train.py", script), code=1)

    assert (cluster.folder / "saved").is_dir()


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.parametrize(
    ("code", "verdict", "detail"),
    [
        ("import ctypes; ctypes.string_at(0)", "was killed by SIGSEGV", "in string_at"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed by SIGKILL", ""),
        ("sys.exit('no such dataset')", "exited with code 1", "no such dataset"),
        ("print('bad config', file=sys.stderr); os._exit(9)", "exited with code 9", "bad config"),
    ],
)
def test_the_report_says_how_a_worker_ended(cluster, method, code, verdict, detail):
    node = cluster.launch(f"--start-method={method}", PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]

    worker.do(f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {code}")

    assert node.wait() == 1
    head, _, rest = node.stderr.partition("first failure: ")[2].partition("\n")
    assert head.endswith(verdict)
    assert detail in rest


def test_the_first_cause_reaches_the_launchers_own_error_file(cluster):
    path = cluster.folder / "error.json"
    script = cluster.write("train.py", "1 / 0")

    cluster.run(script, code=1, env={"TORCHELASTIC_ERROR_FILE": str(path)})

    message = json.loads(path.read_text())["message"]
    assert message["extraInfo"]["py_callstack"].endswith("ZeroDivisionError: division by zero")


@pytest.fixture
def small_cgroup():
    """The `cgroup.procs` of a new cgroup with 200 MB of memory."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path for _, controllers, path in lines}
    if "memory" in paths:
        parent = f"/sys/fs/cgroup/memory{paths['memory']}"
        limit = "memory.limit_in_bytes"
    else:
        parent = "/sys/fs/cgroup"
        limit = "memory.max"
    group = Path(parent) / f"elastic-test-{os.getpid()}"
    group.mkdir()
    try:
        (group / limit).write_text(str(200 << 20))
        for no_swap in ("memory.swap.max", "memory.swappiness"):
            if (group / no_swap).exists():
                (group / no_swap).write_text("0")
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


@pytest.mark.root("a memory cgroup")
def test_an_out_of_memory_kill_is_named(small_cgroup, cluster):
    enter = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', str(small_cgroup)]
    node = cluster.launch(PUPPET, program=[*enter, *cluster.program])
    worker = cluster.wait_for_generation(1).workers[0]
    everything = node.descendants()

    worker.do("hoard = b'x' * (1 << 30)")

    assert node.wait() == 1
    assert "was killed by the kernel: out of memory" in node.stderr
    wait_until_gone(everything)
