"""A rank that stops making progress is named, and one that is only slow or waiting is not."""

import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support.cluster import read_events

STEPPER = str(Path(__file__).parents[2] / "support/stepper.py")
TIMEOUT = "--hang-timeout=2"
# Long enough for a wrong verdict.
LINGER = "time.sleep(3.5)"

DDP = """
    import ctypes, os, signal, sys, time
    import torch
    import elastic

    job = elastic.init(backend=sys.argv[1])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

    def stuck():
        {how}

    for step in job.steps(6):
        if (job.rank, step.index) == (1, 3) and job.generation == 1:
            stuck()
        model(torch.ones(2, 4)).sum().backward()
"""


def start(cluster, *hooks, nodes=2, workers=1, flags=(TIMEOUT,), conf=""):
    flags = f"--nproc-per-node={workers}", "--max-restarts=1", *flags
    return cluster.start(nodes, nodes, *flags, conf=conf, script=(STEPPER, *hooks))


def report_of(nodes):
    """The job recovers, and every node has printed the same report."""
    assert [node.wait() for node in nodes] == [0] * len(nodes)
    pattern = r"first failure: (.*?)\n\[elastic\] generation 2: .*1 of 1 restart spent"
    (report,) = {re.search(pattern, node.stderr, re.S)[1] for node in nodes}
    return report


def ran_undisturbed(nodes):
    codes = [node.wait() for node in nodes]
    return set(codes) == {0} and all("generation 1 has finished" in node.stdout for node in nodes)


@pytest.mark.long_except("hold_the_gil", "stop_itself")
@pytest.mark.parametrize(
    "how, said",
    [
        pytest.param("sleep_for_ever", r"no progress for [\d.]+ s\n", id="sleep_for_ever"),
        pytest.param("hold_the_gil", r"no progress for .* s, holding the GIL", id="hold_the_gil"),
        pytest.param("stop_itself", r"stopped by a signal for", id="stop_itself"),
    ],
)
def test_the_rank_that_is_behind_is_named_on_every_node(cluster, how, said):
    nodes = start(cluster, f"early=at(3, 5) and {how}()", workers=2)

    report = report_of(nodes)

    assert re.match(
        rf"rank 3 \(local rank 1, .*\) on {nodes[1].name} hung in step 5: {said}", report
    )
    assert re.search(rf'in hook\n.*\n.*stepper.py", line \d+ in {how}\n.*last collectives', report)
    assert "all_reduce(int32[1], op=sum) in group world, call 6\n[elastic]   Meanwhile" in report
    # Its last message of step 4 may not have left it.
    assert re.search(r"Meanwhile rank [01] waits in step [45], at all_reduce\(int32", report)
    (event,) = [
        e for e in read_events(cluster.folder / "events-0.jsonl") if e["event"] == "failure"
    ]
    assert (event["rank"], event["hung"]) == (3, True) and how in event["traceback"]


@pytest.mark.long_except("between steps", "phase")
@pytest.mark.parametrize(
    "hook, said",
    [
        pytest.param("between=at(1, 2) and stop_itself()", "after step 2:", id="between steps"),
        pytest.param("between=at(1, 2) and hold_the_gil()", "after step 2:", id="snapshot"),
        pytest.param("loading=at(1, 2) and sleep_for_ever()", "loading data after", id="loading"),
        pytest.param("before=at(1) and stop_itself()", "outside the loop:", id="before the loop"),
        pytest.param("early=at(1, 0) and sleep_for_ever()", "in step 0:", id="first step"),
        pytest.param("late=at(1, 7) and sleep_for_ever()", "in step 7:", id="last step"),
        pytest.param(
            "late=if at(1, 2):\n with phase('eval', 1): sleep_for_ever()",
            "in phase 'eval' of step 2:",
            id="phase",
        ),
        pytest.param(
            "late=with phase('eval', 2): at(1, 2) and sleep_for_ever(); group.barrier()",
            "in phase 'eval' of step 2:",
            id="phase of all",
        ),
    ],
)
def test_a_rank_may_hang_anywhere(cluster, hook, said):
    # A phase's own timeout serves with the learned limit too.
    nodes = start(cluster, hook, flags=() if "phase" in hook else (TIMEOUT,))

    assert re.match(rf"rank 1 \(.*\) on {nodes[1].name} hung {said}", report_of(nodes))


@pytest.mark.long
def test_ranks_that_wait_for_each_other_are_found(cluster):
    nodes = start(
        cluster, "early=index == 2 and generation == 1 and group.receive(finish, 1 - rank)"
    )

    report = report_of(nodes)

    assert "s, waiting in a collective" in report
    assert "rank 1 waits in step 2, at receive(int32[1]) with rank 0" in report


@pytest.mark.long
def test_a_stopped_rank_is_found_with_no_flag(cluster):
    nodes = start(cluster, "early=at(1, 3) and stop_itself()", flags=())
    nodes[0].process.wait(120)

    assert "hung in step 3: stopped by a signal for 30" in report_of(nodes)


@pytest.mark.parametrize("how", ["sleep", "gil", "stop"])
@pytest.mark.parametrize("backend", ["grpc", "gloo"])
@pytest.mark.long_except("grpc-gil")
def test_under_ddp_the_rank_is_named_with_its_stack(cluster, backend, how):
    code = {
        "sleep": "time.sleep(3600)",
        "gil": "ctypes.PyDLL(None).sleep(3600)",
        "stop": "os.kill(os.getpid(), signal.SIGSTOP)",
    }
    script = cluster.write("train.py", DDP.format(how=code[how]))

    node = cluster.run("--nproc-per-node=3", "--max-restarts=1", TIMEOUT, script, backend)

    report = node.stderr.partition("first failure: ")[2]
    assert re.match(r"rank 1 .* hung in step 3: ", report)
    assert re.search(r'train.py", line 13 in <module>\n.*train.py", line 9 in stuck\n', report)
    assert re.search(r"rank 2 waits in step 3, at (gloo:)?all_reduce\(float(32)?\[20\]", report)
    if backend == "grpc" or how == "sleep":
        assert re.search(r"all_reduce\(float(32)?\[20\].* call \d+\n.*Meanwhile", report)
    else:
        assert "could not list the collectives" in report


@pytest.mark.long
def test_a_job_with_no_restart_left_fails_with_the_hang_even_under_a_wrapper(cluster):
    wrapped = (
        "sh",
        "-c",
        f'{sys.executable} {STEPPER} "$0"; true',
        "early=at(0, 3) and hold_the_gil()",
    )

    node = cluster.run(TIMEOUT, "--no-python", *wrapped, code=1)

    assert "in hold_the_gil" in node.stderr
    assert re.search("the job failed: rank 0 on .* hung in step 3", node.stderr)


@pytest.mark.long
def test_long_work_in_a_phase_or_outside_the_steps_is_no_hang_though_others_wait(cluster):
    nodes = start(
        cluster,
        f"early=at(1, 0) and {LINGER}",
        f"late=if at(0, 2):\n with phase('eval', 600): {LINGER}",
        f"between=at(1, 4) and {LINGER}",
        f"after=at(0) and {LINGER}",
    )

    assert ran_undisturbed(nodes)


@pytest.mark.long
def test_a_rank_may_come_to_the_loop_later_than_a_first_step_may_take(cluster):
    assert ran_undisturbed(start(cluster, "before=at(1) and time.sleep(23)"))


@pytest.mark.long
def test_off_is_off_for_phases_too(cluster):
    hook = f"late=if at(0, 2):\n with phase('eval', 1): {LINGER}"

    assert ran_undisturbed(start(cluster, hook, nodes=1, flags=["--hang-timeout=off"]))


@pytest.mark.long
def test_a_pause_of_a_whole_machine_is_no_hang(cluster):
    hooks = "before=total = 10**9", "early=time.sleep(0.05); index == 3 and print('under way')"
    nodes = start(cluster, *hooks, conf="heartbeat_timeout=60")
    nodes[1].wait_for("under way")
    machine = nodes[1].descendants()

    nodes[1].signal(signal.SIGSTOP)
    for process in machine:
        process.suspend()
    # The pause is what is tested, and nothing may happen during it.
    cluster.run("-c", f"import time; {LINGER}", program=[sys.executable])
    nodes[1].signal(signal.SIGCONT)
    cluster.run("-c", "import time; time.sleep(0.3)", program=[sys.executable])
    for process in machine:
        process.resume()
    cluster.write("finish", "")

    assert ran_undisturbed(nodes)


@pytest.mark.long
def test_a_reader_that_stalls_causes_no_hang(cluster):
    flood = "early=index == 2 and print(('x' * 999 + '\\n') * 8000)"
    command = f'"$0" {TIMEOUT} {STEPPER} "$1" | (sleep 8; tail -1)'

    node = cluster.run("-c", command, *cluster.program, flood, program=["sh"])

    assert "generation 1 has finished" in node.stdout
