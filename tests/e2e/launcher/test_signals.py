"""Stopping a launcher, gently or not, leaves nothing running."""

import os
import signal

import psutil
import pytest

from tests.support.cluster import PUPPET, is_running, wait_until_gone

# A daemon as well hidden as one can be: orphaned, in its own session, deaf to SIGTERM.
START_A_DAEMON = """
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            report(os.getpid())
            os.execvp("sleep", ["sleep", "600"])
        os._exit(0)
"""
REPORT_SIGNALS = """
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], lambda number, _: report(number))
"""


def start_daemon(worker):
    worker.do(START_A_DAEMON)
    return psutil.Process(worker.next_report())


@pytest.mark.parametrize(
    "flag", ["--start-method=forkserver", "--start-method=spawn", "--local-nodes=2"]
)
def test_nothing_outlives_a_launcher_whose_process_group_gets_sigkill(cluster, flag):
    node = cluster.launch(flag, f"--rdzv-id={cluster.folder}", PUPPET, start_new_session=True)
    daemon = start_daemon(cluster.wait_for_generation(1).workers[0])
    everything = node.descendants()
    assert daemon in everything

    os.killpg(node.pid, signal.SIGKILL)

    wait_until_gone(everything)
    assert list(cluster.temporary.iterdir()) == []


def test_nothing_outlives_a_generation_or_a_job(cluster):
    node = cluster.launch("--max-restarts=1", PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]
    old = start_daemon(worker)

    worker.do("sys.exit(1)")
    worker = cluster.wait_for_generation(2).workers[0]
    assert not is_running(old)

    new = start_daemon(worker)
    worker.do("sys.exit(0)")
    assert node.wait() == 0
    assert not is_running(new)


def test_a_process_whose_first_thread_has_ended_is_killed_too(cluster):
    node = cluster.launch(PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]
    worker.do("""
        import ctypes, threading, time
        def linger():
            while open("/proc/self/stat").read().split()[2] != "Z":
                os.sched_yield()
            report(os.getpid())
            time.sleep(600)
        if os.fork() == 0:
            os.setsid()
            threading.Thread(target=linger).start()
            ctypes.CDLL(None).pthread_exit(None)
    """)
    headless = psutil.Process(worker.next_report())

    worker.do("sys.exit(0)")

    assert node.wait() == 0
    assert not headless.is_running()


def test_a_node_whose_reaper_is_killed_cleans_up_and_leaves(cluster):
    conf = "last_call_timeout=600"
    _, b = cluster.start(2, "1:2", "--max-restarts=0", conf=conf)
    daemon = start_daemon(cluster.wait_for_generation(1).on(b)[0])

    b.helper("reaper").kill()

    assert b.wait() == 4
    assert "was killed by SIGKILL. Start the launcher again" in b.stderr
    assert not is_running(daemon)
    assert len(cluster.wait_for_generation(2).workers) == 1


def test_a_killed_fork_server_is_replaced(cluster):
    cluster.launch("--max-restarts=1", PUPPET)
    server = cluster.wait_for_generation(1).workers[0].process.parent()

    server.kill()

    replacement = cluster.wait_for_generation(2).workers[0].process.parent()
    assert replacement != server
    assert replacement.cmdline()[2].endswith("forkserver/entry.py")


@pytest.mark.parametrize("flag", ["--nproc-per-node=2", "--local-nodes=2"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.long_except("15---local-nodes=2", "2---nproc-per-node=2", "1---nproc-per-node=2")
def test_a_stop_signal_reaches_the_workers_which_get_time_to_finish(cluster, flag, number):
    default_hup = ["env", "--default-signal=HUP", *cluster.program]
    node = cluster.launch(flag, f"--rdzv-id={cluster.folder}", PUPPET, program=default_hup)
    first = cluster.wait_for_generation(1)
    for worker in first.workers:
        worker.run(REPORT_SIGNALS)

    node.signal(number)

    for worker in first.workers:
        assert worker.next_report() == number
        worker.do("print('saved'); sys.exit(0)")
    assert node.wait() == 128 + number
    assert node.stdout.count("saved") == 2
    assert "Traceback" not in node.stderr


def test_workers_get_their_time_when_a_scheduler_signals_every_process(cluster):
    node = cluster.launch("--events=events", PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]
    worker.run(REPORT_SIGNALS)

    for process in [*node.descendants(), psutil.Process(node.pid)]:
        process.terminate()

    node.wait_for_event("leave", node=node.name)
    worker.do("print('saved'); sys.exit(0)")
    assert node.wait() == 128 + signal.SIGTERM
    assert "is leaving (SIGTERM)" in node.stderr
    assert "saved" in node.stdout


def test_a_program_behind_a_wrapper_script_gets_its_time_too(cluster):
    node = cluster.launch("--no-python", "sh", "-c", '"$0" "$1"; true', cluster.python, PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]
    worker.run(REPORT_SIGNALS)
    wrapper = worker.process.parent()

    node.signal(signal.SIGTERM)

    assert worker.next_report() == signal.SIGTERM
    wait_until_gone([wrapper])
    worker.do("subprocess.run([sys.executable, '-c', 'print(\"saved\")']); sys.exit(0)")
    assert node.wait() == 128 + signal.SIGTERM
    assert "saved" in node.stdout


def test_a_worker_that_ignores_the_signal_is_killed_after_the_grace_period(cluster):
    node = cluster.launch("--shutdown-timeout=0.5", PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]
    worker.run(REPORT_SIGNALS)

    node.signal(signal.SIGTERM)

    assert node.wait() == 128 + signal.SIGTERM
    assert not is_running(worker.process)


def test_a_second_ctrl_c_does_not_wait(cluster):
    node = cluster.launch("--shutdown-timeout=3600", PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]
    worker.run(REPORT_SIGNALS)

    node.signal(signal.SIGINT)
    assert worker.next_report() == signal.SIGINT
    node.signal(signal.SIGINT)

    assert node.wait() == 128 + signal.SIGINT


def test_usr1_and_usr2_are_passed_on_and_the_job_goes_on(cluster):
    node = cluster.launch("--signals-to-handle=SIGTERM,SIGUSR1,SIGUSR2", PUPPET)
    first = cluster.wait_for_generation(1)
    first.workers[0].run(REPORT_SIGNALS)

    for number in (signal.SIGUSR1, signal.SIGUSR2):
        node.signal(number)
        assert first.workers[0].next_report() == number

    first.finish()
    assert node.wait() == 0


def test_nohup_is_respected(cluster):
    node = cluster.launch(PUPPET, program=["nohup", *cluster.program])
    first = cluster.wait_for_generation(1)

    node.signal(signal.SIGHUP)

    first.finish()
    assert node.wait() == 0


def test_a_node_can_be_stopped_while_it_waits_or_warms_up(cluster):
    gate = cluster.folder / "gate"
    os.mkfifo(gate)
    cluster.write("site-packages/slow.py", f"open({str(gate)!r}).read()")
    script = cluster.write("train.py", "import slow")
    node = cluster.add_node("2", script=[script], env={"PYTHONPATH": "site-packages"})

    with gate.open("w"):
        node.signal(signal.SIGINT)
        assert node.wait() == 128 + signal.SIGINT
    assert "Traceback" not in node.stderr


def test_exit_code_0_in_answer_to_a_restart_does_not_end_the_job(cluster):
    cluster.add_node("1:2")
    worker = cluster.wait_for_generation(1).workers[0]
    worker.run("signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))")

    cluster.add_node("1:2")

    assert len(cluster.wait_for_generation(2).workers) == 2
