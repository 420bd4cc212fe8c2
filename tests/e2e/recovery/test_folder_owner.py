"""Two jobs that are given one `--checkpoint-dir`."""

import contextlib
import json
import shutil
import signal
import sys
import time

import psutil
import pytest

from elastic.snapshot.metadata import TrainingProgress
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir, FolderInUseError
from elastic.snapshot.persist.claim import FolderClaim
from tests.support.cluster import ELASTIC_RUN
from tests.support.daemon import Daemon
from tests.support.learning import (
    EVERY_STEP,
    FOLDER,
    LEARNER,
    checkpoints,
    contents,
    finish,
    learner,
    run_plain,
    start,
    step_in,
    steps_done,
    train,
)

SAVES_ONCE = "at(None, 1) and step.save()"
# Generation 1 dies at step 4, and generation 2 is silent until it is told to go on.
PAUSES = {
    "before": """if job.generation == 2:
        print('paused')
        while not os.path.exists('go-on'): time.sleep(0.01)""",
    "early": "at(None, 4) and die()",
}


def launch_plain(cluster, folder="saved", **hooks):
    env = {"ELASTIC_CHECKPOINT_DIR": folder, "PYTHONUNBUFFERED": "1"}
    return cluster.launch(*learner(**hooks), program=[sys.executable], env=env)


def wait_for_checkpoint(cluster):
    folder = cluster.folder / "saved"
    cluster.wait_until(lambda: list(folder.glob("step-*/index.json")), "a checkpoint", recheck=0.02)


@pytest.mark.parametrize("scheme", ["", pytest.param("local://", marks=pytest.mark.long)])
def test_a_second_job_is_refused_before_its_first_step_and_the_first_goes_on(cluster, scheme):
    folder = f"{scheme}{cluster.folder}/saved"
    first = cluster.launch("--checkpoint-dir", folder, *learner(late=SAVES_ONCE))
    wait_for_checkpoint(cluster)

    second = launch_plain(cluster, folder)

    assert second.wait() == 1
    assert "another job (process" in second.stderr and "Traceback" not in second.stderr
    assert "did step" not in second.stdout
    first.wait_for(f"another job .process {second.pid} ")
    finish(cluster, first)
    assert step_in(max((cluster.folder / "saved").glob("step-*-gen-1"))) > 2


@pytest.mark.long
def test_of_jobs_that_start_together_one_trains(cluster):
    (cluster.folder / "saved").mkdir()
    wait = "print('ready')\nwhile not os.path.exists('go'): time.sleep(0.001)"
    jobs = [launch_plain(cluster, before=wait) for _ in range(3)]
    for job in jobs:
        job.wait_for("ready")

    (cluster.folder / "go").touch()

    cluster.wait_until(lambda: sum("TrainingError" in job.stderr for job in jobs) == 2, "refusals")
    (cluster.folder / "finish").touch()
    assert sorted(job.wait() for job in jobs) == [0, 1, 1]


@pytest.mark.parametrize("host", ["the same", pytest.param("another", marks=pytest.mark.long)])
def test_a_killed_job_is_resumed_with_nothing_to_unlock(cluster, host):
    killed = launch_plain(cluster, late=SAVES_ONCE)
    wait_for_checkpoint(cluster)
    killed.kill()
    if host == "another":
        file = cluster.folder / "saved" / "owner"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"host": "gone"}))

    began = time.monotonic()
    requeued = run_plain(cluster, settings="total = 3")

    assert time.monotonic() - began < 30
    assert "resuming at step 2" in requeued.stderr
    assert checkpoints(cluster.folder / "saved") == ["step-000002-gen-1", "step-000003-gen-2"]


@pytest.mark.long
def test_a_job_that_is_restarting_keeps_its_folder(cluster):
    first = cluster.launch(*FOLDER, *EVERY_STEP, "--max-restarts", 1, *learner(**PAUSES))
    first.wait_for("paused")

    second = launch_plain(cluster, late=SAVES_ONCE)

    assert second.wait() == 1 and "another job (process" in second.stderr
    assert "did step" not in second.stdout
    (cluster.folder / "go-on").touch()
    train(cluster, 2)
    finish(cluster, first)
    (name,) = checkpoints(cluster.folder / "saved")
    assert name.endswith("gen-2")


@pytest.mark.long
def test_a_job_that_waits_for_nodes_keeps_its_folder_until_its_last_launcher_dies(cluster):
    Daemon(cluster)
    nodes = start(cluster, 2, "2", *FOLDER, "--rdzv-backend=daemon", late=SAVES_ONCE)
    wait_for_checkpoint(cluster)
    lost, waiting = sorted(nodes, key=lambda node: "did step" not in node.stdout)

    def is_answered_for():
        return json.loads((cluster.folder / "saved/owner").read_text())["pid"] == waiting.pid

    lost.kill()
    cluster.wait_until(is_answered_for, "the other launcher's claim", recheck=0.02)
    second = launch_plain(cluster, late=SAVES_ONCE)

    assert second.wait() == 1 and f"another job (process {waiting.pid} " in second.stderr
    assert "did step" not in second.stdout
    children = waiting.descendants()
    waiting.signal(signal.SIGKILL)
    waiting.wait()
    assert "resuming at step 2" in run_plain(cluster, settings="total = 3").stderr
    assert not psutil.wait_procs(children, 30)[1]


@pytest.mark.long
def test_no_number_of_refused_jobs_displaces_the_first(tmp_path):
    def claim(run):
        claim = FolderClaim(
            CheckpointDir(str(tmp_path)), TrainingProgress(run, 1, 1, 0, 0, None), print
        )
        claim.acquire()
        return claim

    first = claim("first")
    for number in range(300):
        later = claim(f"later-{number}")
        first._defend()
        with pytest.raises(FolderInUseError):
            later._defend()


@pytest.mark.long
def test_a_job_that_was_frozen_stops_once_its_successor_has_a_checkpoint(cluster):
    frozen = launch_plain(cluster, late=SAVES_ONCE)
    wait_for_checkpoint(cluster)
    frozen.signal(signal.SIGSTOP)
    run_plain(cluster, settings="total = 3")
    before = contents(cluster.folder / "saved")

    frozen.signal(signal.SIGCONT)

    assert frozen.wait() == 1 and "another job has written step-000003-gen-2" in frozen.stderr
    assert contents(cluster.folder / "saved") == before


@pytest.mark.parametrize("program", [ELASTIC_RUN, sys.executable], ids=["launcher", "python"])
@pytest.mark.long_except("python")
def test_a_frozen_job_loses_no_work_to_another_script_in_its_folder(cluster, program):
    first_loop = (
        "state['first'] = first = np.zeros(1)\n"
        "for _ in job.steps(2, {'first': first}): first += 1\n"
        "print('after the first loop', first)"
    )
    env = {"ELASTIC_CHECKPOINT_DIR": "saved", "ELASTIC_RESCUE_DIR": "rescues"}
    script = learner(before=first_loop, late=SAVES_ONCE)
    frozen = cluster.launch(*script, program=[program], env=env | {"PYTHONUNBUFFERED": "1"})
    saved = cluster.folder / "saved"
    cluster.wait_until(lambda: list(saved.glob("loop-2-*")), "a checkpoint", recheck=0.02)
    train(cluster, 1, steps=8)
    processes = [frozen.process, *frozen.descendants()]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP)
    earlier = set(saved.glob("*step-*-gen-1"))
    other = shutil.copy(LEARNER, cluster.folder / "other.py")
    _, *hooks = learner(before=first_loop, settings="total = 4")
    cluster.run(other, *hooks, program=[sys.executable], env=env | {"ELASTIC_CHECKPOINT_KEEP": "1"})

    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGCONT)

    assert frozen.wait() == 1
    assert earlier <= set(saved.iterdir())
    (folder,) = (cluster.folder / "rescues").iterdir()
    assert str(folder) in frozen.stderr
    (cluster.folder / "finish").touch()
    shutil.rmtree(saved)
    resumed = run_plain(cluster, env={"ELASTIC_CHECKPOINT_DIR": str(folder)}, before=first_loop)
    assert "after the first loop [2.]" in resumed.stdout
    assert f"did step {frozen.stdout.count('did step')}\n" in resumed.stdout


@pytest.mark.long
def test_a_job_whose_folder_was_taken_as_it_lost_rank_0_is_rescued_without_a_wait(cluster):
    Daemon(cluster)
    flags = (*FOLDER, *EVERY_STEP, "--rdzv-backend=daemon", "--rescue-dir=rescues")
    before = "while job.generation > 1 and not os.path.exists('go-on'): time.sleep(0.01)"
    hooks = {"settings": "is_sharded = False", "before": before, "late": SAVES_ONCE}
    nodes = start(cluster, 2, "1:2", *flags, **hooks)
    wait_for_checkpoint(cluster)
    train(cluster, 1, steps=8)
    lost, left = sorted(nodes, key=lambda node: "did step" not in node.stdout)
    (cluster.folder / "saved").rename(cluster.folder / "away")
    lost.kill()
    # Out of the first job's sight, as if it were too slow to answer.
    run_plain(cluster, env={"ELASTIC_CHECKPOINT_DIR": "away"}, settings="total = 3")
    (cluster.folder / "away").rename(cluster.folder / "saved")

    (cluster.folder / "go-on").touch()

    assert left.wait() == 1 and "another job has written" in left.stderr
    (checkpoint,) = cluster.folder.glob("rescues/*/step-*")
    assert step_in(checkpoint) == steps_done(cluster)[-1] + 1


def test_a_job_that_has_lost_its_memory_does_not_fall_back_to_anothers_checkpoint(cluster):
    run_plain(cluster, env={"ELASTIC_CHECKPOINT_DIR": "other"}, settings="total = 30")
    flags = (*FOLDER, *EVERY_STEP, "--mesh", "dp=1", "--max-restarts", 1)
    script = learner(early="at(None, 4) and hang()")
    member = cluster.add_node("1:2", *flags, script=script)
    member.wait_for("hanging")
    events = cluster.folder / "events.jsonl"
    spare = cluster.add_node("1:2", *flags, "--events", events, script=script)
    cluster.wait_for_event(events, "join", node=spare.name)
    shutil.copytree(
        cluster.folder / "other",
        cluster.folder / "saved",
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("owner"),
    )

    member.kill()

    assert spare.wait() == 1
    assert "another job has written step-000030-gen-1" in spare.stderr
    assert steps_done(cluster, 2) == []
    assert step_in(cluster.folder / "saved" / "step-000030-gen-1") == 30
