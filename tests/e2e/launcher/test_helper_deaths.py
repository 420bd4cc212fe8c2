"""Each process that works for the launcher dies, and shows its own error."""

import re
import signal
from typing import NamedTuple

import pytest

from tests.support.cluster import PUPPET
from tests.support.learning import FOLDER, learner

LIBRARIES = {"PYTHONPATH": "site-packages"}


class Death(NamedTuple):
    statement: str
    how: str
    # What shows of it in a traceback or in a dump of the stack.
    trace: str


EXCEPTION = Death("raise OSError('the true cause')", "exited with code 1", "the true cause")
CRASH = Death("ctypes.string_at(0)", "was killed by SIGSEGV", "ctypes")
each_death = pytest.mark.parametrize("death", [EXCEPTION, CRASH], ids=["exception", "signal"])


def library(cluster, name, death, source):
    """An installed module, whose `source` may call `die()`."""
    preamble = "import ctypes, os, resource, signal, sys\ndef die(*_, **__):\n"
    preamble += f"    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n    {death.statement}\n"
    cluster.write(f"site-packages/{name}.py", preamble + source)


def dies_on_import(cluster, death, *, process, module):
    """Of the Python processes that have `process` in their command line."""
    hook = f"lambda event, details: event == 'import' and details[0] == {module!r} and die()"
    source = f"if {process!r} in ' '.join(sys.orig_argv): sys.addaudithook({hook})"
    library(cluster, "sitecustomize", death, source)


def puppet(cluster, imports):
    return cluster.write("train.py", f"{imports}\nimport runpy; runpy.run_path({PUPPET!r})")


@each_death
def test_the_store(cluster, death):
    library(cluster, "broken_store", death, "import torch; torch.distributed.TCPStore = die")
    # The variable keeps dynamo from being imported ahead, which would only take time.
    script = "import broken_store, os, signal\nos.environ[os.getcwd()] = ''\nsignal.pause()"

    node = cluster.run(cluster.write("train.py", script), env=LIBRARIES, code=1)

    assert re.search(rf"The store that this node serves .* {death.how}\n", node.stderr)
    assert death.trace in node.stderr


@each_death
def test_the_fork_server_as_it_starts(cluster, death):
    dies_on_import(
        cluster, death, process="forkserver/entry.py", module="elastic.launcher.forkserver.preload"
    )

    node = cluster.run(cluster.write("train.py", "print('cold')"), env=LIBRARIES)

    assert re.search(rf"the fork server \(pid \d+\) {death.how}\n", node.stderr)
    assert death.trace in node.stderr
    assert node.stdout == "[rank0]: cold\n"


@each_death
def test_the_fork_server_under_its_workers(cluster, death):
    library(cluster, "trap", death, "signal.signal(signal.SIGWINCH, die)")
    node = cluster.launch("--max-restarts=1", puppet(cluster, "import trap"), env=LIBRARIES)
    server = cluster.wait_for_generation(1).workers[0].process.parent()

    server.send_signal(signal.SIGWINCH)

    cluster.wait_for_generation(2).finish()
    assert node.wait() == 0
    assert node.stderr.count(f"the fork server (pid {server.pid}) {death.how}\n") == 1
    assert death.trace in node.stderr


def test_the_trial_of_an_import(cluster):
    library(cluster, "unforkable", CRASH, "if 'forkserver/entry.py' in sys.orig_argv[2]: die()")

    node = cluster.run(cluster.write("train.py", "import unforkable"), env=LIBRARIES)

    assert f"unforkable ends the process that tries it, which {CRASH.how} (at " in node.stderr


def start_with_standby(cluster, death, source):
    library(cluster, "device", death, f"os.environ.get('FLAGS_selected_gpus')\n{source}")
    script = puppet(cluster, "import device")
    return cluster.launch("--gpus=0", "--max-restarts=1", script, env=LIBRARIES)


def test_a_standby_during_its_imports(cluster):
    is_standby = "'FLAGS_selected_gpus' in os.environ and 'forkserver/entry.py' in sys.orig_argv[2]"
    source = f"if {is_standby}: print('the driver is busy', file=sys.stderr); die()"
    node = start_with_standby(cluster, CRASH, source)

    cluster.wait_for_generation(1).finish()

    assert node.wait() == 0
    assert node.stderr.count(f"the standby for local rank 0 {CRASH.how}\n") == 1
    assert "the driver is busy" in node.stderr


@each_death
def test_a_standby_as_it_waits(cluster, death):
    # The first becomes the worker. The one that takes its place dies as it waits for a request.
    source = """
if 'FLAGS_selected_gpus' in os.environ:
    if os.path.exists('has_a_worker'):
        import socket
        socket.recv_fds = die
    open('has_a_worker', 'w').close()
"""
    node = start_with_standby(cluster, death, source)
    generation = cluster.wait_for_generation(1)

    node.wait_for(f"the standby for local rank 0 {death.how}\n")

    generation.finish()
    assert node.wait() == 0
    assert death.trace in node.stderr


@each_death
def test_the_reaper(cluster, death):
    dies_on_import(cluster, death, process="process.reaper", module="elastic.descriptors")

    node = cluster.run(PUPPET, env=LIBRARIES, code=4)

    assert re.search(rf"keeps this node's workers \(pid \d+\) {death.how}\.", node.stderr)
    assert death.trace in node.stderr


@each_death
def test_the_coordinator_as_it_starts(cluster, death):
    dies_on_import(
        cluster, death, process="embedded.host", module="elastic.rendezvous.server.job_registry"
    )

    node = cluster.run("--standalone", PUPPET, env=LIBRARIES, code=4)

    assert re.search(rf"the coordinator that this node hosts .* {death.how}\n", node.stderr)
    assert death.trace in node.stderr


def test_the_coordinator_during_the_job(cluster):
    node = cluster.add_node(1)
    generation = cluster.wait_for_generation(1)
    coordinator = node.helper("elastic.rendezvous.embedded.host")

    coordinator.kill()

    generation.finish()
    assert node.wait() == 0
    assert f"hosts (pid {coordinator.pid}) was killed by SIGKILL\n" in node.stderr


@each_death
def test_the_writer_of_checkpoints(cluster, death):
    dies_on_import(cluster, death, process="persist.writer", module="numpy")

    node = cluster.run(*FOLDER, *learner(settings="total = 2"), env=LIBRARIES, code=4)

    assert re.search(rf"the process that wrote it {death.how} \(.*{death.trace}", node.stderr)


@each_death
def test_a_rank_of_the_check(cluster, death):
    dies_on_import(cluster, death, process="preflight/allreduce_worker.py", module="datetime")

    node = cluster.run("--check", "--local-nodes=2", env=LIBRARIES, code=1)

    assert re.search(rf"a worker {death.how} \(.*{death.trace}", node.stdout)


def test_they_are_silent_and_unhindered_when_a_library_floods_their_output(cluster):
    source = "os.register_at_fork(before=lambda: print('noise\\n' * 500_000))"
    library(cluster, "noisy", EXCEPTION, source)

    node = cluster.run(cluster.write("train.py", "import noisy; print('done')"), env=LIBRARIES)

    assert node.stdout == "[rank0]: done\n"
    assert "noise" not in node.stderr and "fork server" not in node.stderr
