"""Storage that hangs does not hold a launcher's exit, and storage that is slow is waited for."""

import os
import signal
import time

import psutil
import pytest

import elastic
from tests.support.learning import EVERY_STEP, FOLDER, learner, step_in, steps_done, train

STALL_LIMIT = 6
# Two writes may each stall on a helper and then on the leader, and the machine may be busy.
IN_TIME = 3 * STALL_LIMIT + 30

# The checkpoint writer's writes wait on a named pipe that nobody opens, or are slow.
_STORAGE = f"""
import contextlib, os, sys, time
if "elastic.snapshot.persist.writer" in sys.orig_argv:
    from elastic.checkpoint.storage.filesystem import StoragePath

    writing = StoragePath.writing

    @contextlib.contextmanager
    def troubled(place):
        with writing(place) as write:
            if os.environ["HANGS"] in place.path:
                open(f"writer-{{os.getpid()}}", "w").close()
                open("pipe").close()
            yield lambda data: (time.sleep(float(os.environ["DELAY"])), write(data))

    StoragePath.writing = troubled
elif sys.orig_argv[1].endswith("elastic-run") or "elastic.launcher.launch" in sys.orig_argv:
    from elastic.snapshot.server import writer_process

    writer_process._LEAST_STALL_LIMIT = {STALL_LIMIT}
"""


def storage(cluster, hangs="no such path", delay=0):
    os.mkfifo(cluster.folder / "pipe")
    cluster.write("site/sitecustomize.py", _STORAGE)
    return {"PYTHONPATH": str(cluster.folder / "site"), "HANGS": hangs, "DELAY": str(delay)}


def hanging_writer(cluster):
    (file, *_) = cluster.wait_until(
        lambda: list(cluster.folder.glob("writer-*")), "a write that hangs", recheck=0.02
    )
    return psutil.Process(int(file.name.removeprefix("writer-")))


def exit_code_in_time(node):
    began = time.monotonic()
    code = node.wait()
    assert time.monotonic() - began < IN_TIME
    return code


@pytest.mark.long
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_finished_job_gives_up_on_a_folder_that_hangs_and_is_rescued(cluster, nodes):
    flags = (*FOLDER, "--local-nodes", nodes, "--shutdown-timeout=1", "--rescue-dir=rescues")
    env = storage(cluster, hangs="/saved/")
    node = cluster.launch(*flags, *learner(settings="total = 3"), env=env)
    hanging_writer(cluster)

    assert exit_code_in_time(node) == 4
    assert f"made no progress for {STALL_LIMIT} s" in node.stderr
    (folder,) = (cluster.folder / "rescues").iterdir()
    assert step_in(elastic.checkpoint.latest(folder)) == 3


def test_a_rescue_that_hangs_ends_at_the_deadline_and_leaves_no_half(cluster):
    flags = ("--shutdown-timeout=4", "--rescue-dir=rescues")
    node = cluster.launch(*flags, *learner(), env=storage(cluster, hangs="/rescues/"))
    train(cluster, 1)

    node.signal(signal.SIGTERM)

    assert exit_code_in_time(node) == 143
    assert "no rescue checkpoint could be written: there was no time left" in node.stderr
    assert list(cluster.folder.glob("rescues/*")) == []


@pytest.mark.long
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_stopped_job_whose_folder_hangs_is_rescued_in_time(cluster, nodes):
    flags = (*FOLDER, "--local-nodes", nodes, "--shutdown-timeout=15", "--rescue-dir=rescues")
    node = cluster.launch(*flags, *learner(), env=storage(cluster, hangs="/saved/"))
    train(cluster, 1)

    node.signal(signal.SIGTERM)

    assert exit_code_in_time(node) == 143
    (folder,) = (cluster.folder / "rescues").iterdir()
    assert step_in(elastic.checkpoint.latest(folder)) == len(steps_done(cluster))
    assert f"--checkpoint-dir {folder}" in node.stderr
    assert "no rescue checkpoint could be written" not in node.stderr


@pytest.mark.long
def test_a_rescue_whose_first_place_hangs_goes_to_the_second(cluster):
    del cluster.environment["ELASTIC_RESCUE_DIR"]
    first = cluster.folder / "elastic-rescue"
    second = cluster.folder / "state"
    env = storage(cluster, hangs=f"{first}/") | {"XDG_STATE_HOME": str(second)}
    node = cluster.launch(*learner(), env=env)
    train(cluster, 1)

    node.signal(signal.SIGTERM)

    assert exit_code_in_time(node) == 143
    (index,) = second.rglob("index.json")
    assert step_in(index.parent) == len(steps_done(cluster))
    assert not first.exists()


@pytest.mark.long
def test_slow_storage_gets_its_checkpoint_however_long_that_takes(cluster):
    # The file has four pieces, and the index a fifth.
    env = storage(cluster, delay=STALL_LIMIT / 3)

    cluster.run(*FOLDER, "--shutdown-timeout=1", *learner(settings="total = 3"), env=env)

    assert step_in(elastic.checkpoint.latest(cluster.folder / "saved")) == 3


@pytest.mark.long
def test_a_stopped_writer_does_not_outlive_a_launcher_that_is_killed(cluster):
    flags = (*FOLDER, *EVERY_STEP, "--checkpoint-every=1")
    node = cluster.launch(*flags, *learner(), env=storage(cluster, hangs="/saved/"))
    writer = hanging_writer(cluster)
    writer.suspend()

    node.kill()

    psutil.wait_procs([writer], IN_TIME)
    assert not writer.is_running()


@pytest.mark.long
def test_an_error_file_that_hangs_does_not_hold_the_exit(cluster):
    env = storage(cluster) | {"TORCHELASTIC_ERROR_FILE": "pipe"}

    node = cluster.launch("--shutdown-timeout=1", "--no-python", "false", env=env)

    assert exit_code_in_time(node) == 1
    assert "the job failed" in node.stderr and "files are incomplete" in node.stderr
