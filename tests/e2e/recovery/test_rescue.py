"""A job that ends unfinished, with no `--checkpoint-dir`, leaves a rescue checkpoint."""

import re
import resource
import shlex
import shutil
import signal
import socket
import stat

import pytest

import elastic
from elastic.errors import TrainingError
from elastic.snapshot.config import read_rescue_roots
from elastic.snapshot.persist import rescue, rescue_folders
from tests.support.cluster import read_events
from tests.support.daemon import Daemon, wait_for_state
from tests.support.learning import (
    EVERY_STEP,
    FOLDER,
    contents,
    finish,
    learner,
    no_step_was_repeated,
    start,
    step_in,
    steps_done,
    train,
)

EVENTS = ("--events", "events.jsonl")
FAILS_IN_STEP_6 = "index == 6 and 1 / 0"
STANDS_STILL = "at(None, 6) and hang()"


@pytest.fixture(autouse=True)
def _rescues_are_on(cluster):
    del cluster.environment["ELASTIC_RESCUE_DIR"]
    cluster.environment["XDG_STATE_HOME"] = str(cluster.folder / "state")


def rescues(cluster):
    """Every checkpoint in the test's folder, which holds the state folder too."""
    return sorted(index.parent for index in cluster.folder.rglob("step-*/index.json"))


def printed_flag(node):
    (flag,) = set(re.findall(r"with (--checkpoint-dir .*)", node.stderr))
    return shlex.split(flag)


def resumes_at(cluster, flag):
    """On three workers, which no job here has had. The script checks the state that it gets."""
    (cluster.folder / "finish").touch()
    node = cluster.run("--nproc-per-node", 3, *flag, *learner())
    return int(re.search(r"did step (\d+)", node.stdout)[1])


def test_a_failed_job_is_rescued_and_resumed_only_when_asked(cluster):
    flags = ("--local-nodes", 2, "--max-restarts", 1, *EVERY_STEP, *EVENTS)
    failed = cluster.run(*flags, *learner(late=FAILS_IN_STEP_6), code=1)

    (checkpoint,) = rescues(cluster)
    step = step_in(checkpoint)
    folder = checkpoint.parent
    assert step in (5, 6)
    assert folder.parent == cluster.folder / "elastic-rescue"
    assert printed_flag(failed) == ["--checkpoint-dir", str(folder)]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in folder.parent.rglob("*"))
    events = read_events(cluster.folder / "events.jsonl")
    (event,) = (event for event in events if event["event"] == "rescue")
    assert (event["step"], event["path"]) == (step, str(checkpoint))

    before = contents(folder)
    unasked = cluster.run(*learner(settings="total = 2"))
    assert "did step 0\n" in unasked.stdout
    assert printed_flag(unasked) == printed_flag(failed)
    assert contents(folder.parent) == before

    assert resumes_at(cluster, printed_flag(failed)) == step
    assert cluster.run(*learner(settings="total = 1")).stderr == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "time limit"])
@pytest.mark.long_except("ctrl-c")
def test_a_job_that_is_told_to_stop_loses_no_step(cluster, number):
    node = cluster.launch("--local-nodes", 3, *learner())
    train(cluster, 1)

    everyone = node.descendants() if number == signal.SIGTERM else []
    for process in [node.process, *everyone]:
        process.send_signal(number)

    assert node.wait() == 128 + number
    (checkpoint,) = rescues(cluster)
    assert step_in(checkpoint) == len(steps_done(cluster))
    assert printed_flag(node) == ["--checkpoint-dir", str(checkpoint.parent)]


@pytest.mark.long
def test_a_training_error_is_rescued_to_the_state_folder_if_the_current_one_will_not_do(cluster):
    (cluster.folder / "elastic-rescue").touch()
    late = "if index == 6: raise elastic.TrainingError('no restart would help')"

    node = cluster.run(*EVERY_STEP, *learner(late=late), code=1)

    (checkpoint,) = rescues(cluster)
    assert checkpoint.is_relative_to(cluster.folder / "state/elastic-rescue")
    assert resumes_at(cluster, printed_flag(node)) == step_in(checkpoint)


@pytest.mark.long
@pytest.mark.parametrize("lost", [0, 2], ids=["the coordinator", "too few nodes"])
def test_nodes_that_give_up_waiting_rescue_what_a_lost_one_held(cluster, lost):
    conf = "join_timeout=8,grace_period=1,heartbeat_timeout=2"
    nodes = start(cluster, 3, "3", *EVERY_STEP, conf=conf, early=STANDS_STILL)
    nodes[0].wait_for("hanging")

    nodes.pop(lost).kill()

    assert [node.wait() for node in nodes] == [3, 3]
    (checkpoint,) = rescues(cluster)
    assert step_in(checkpoint) in (5, 6)
    assert any(str(checkpoint.parent) in node.stderr for node in nodes)


@pytest.mark.long
def test_a_stopped_job_is_rescued_and_its_next_launch_replaces_nothing(cluster):
    daemon = Daemon(cluster)
    first = daemon.add_node("job", "1:2", script=learner())
    train(cluster, 1, steps=30)
    first.signal(signal.SIGTERM)
    assert first.wait() == 143
    (earlier,) = rescues(cluster)

    second = daemon.add_node("job", "1:2", script=learner())
    second.wait_for("did step 3\n")
    daemon.operate("stop", "job")

    assert second.wait() == 143
    assert "did step 0\n" in second.stdout
    (later,) = set(rescues(cluster)) - {earlier}
    assert step_in(earlier) == first.stdout.count("did step")
    assert step_in(later) == second.stdout.count("did step")


def test_nodes_that_leave_a_job_that_goes_on_write_nothing(cluster):
    a, b = start(cluster, 2, "1:2")
    train(cluster, 1)

    b.signal(signal.SIGTERM)

    assert b.wait() == 143
    assert rescues(cluster) == [] and "rescue checkpoint on" not in b.stderr
    finish(cluster, a)
    assert not (cluster.folder / "elastic-rescue").exists()


@pytest.mark.long
def test_nodes_that_leave_one_by_one_write_before_the_state_is_lost(cluster):
    a, b, c, d = start(cluster, 4, "4", *EVERY_STEP)
    train(cluster, 1)

    for node in (d, c, b, a):
        node.signal(signal.SIGTERM)
        assert node.wait() == 143

    (checkpoint,) = rescues(cluster)
    assert step_in(checkpoint) == len(steps_done(cluster))


@pytest.mark.long
def test_a_spare_carries_on_from_the_last_members_rescue_which_goes_when_the_job_finishes(cluster):
    Daemon(cluster)
    flags = ("--grow-interval=never", "--rdzv-backend=daemon")
    first = cluster.add_node("1:2", *flags, script=learner())
    train(cluster, 1)
    spare = cluster.add_node("1:2", *flags, script=learner())
    wait_for_state(spare, "spare")

    first.signal(signal.SIGTERM)

    assert first.wait() == 143
    train(cluster, 2)
    finish(cluster, spare)
    assert no_step_was_repeated(cluster)
    assert not (cluster.folder / "elastic-rescue").exists()


@pytest.mark.long
def test_with_no_shared_disk_every_node_says_where_the_rescue_lies(cluster):
    script = learner(late=FAILS_IN_STEP_6)
    nodes = [
        cluster.add_node(
            "2", *EVERY_STEP, f"--rescue-dir=disk {n}", f"--node-rank={n}", script=script
        )
        for n in range(2)
    ]

    assert [node.wait() for node in nodes] == [1, 1]
    (checkpoint,) = rescues(cluster)
    assert not (cluster.folder / "disk 1").exists()
    for node in nodes:
        assert f"on {socket.gethostname()}, in {checkpoint.parent}." in node.stderr
    assert resumes_at(cluster, printed_flag(nodes[1])) == step_in(checkpoint)


@pytest.mark.long
def test_workers_with_no_memory_for_snapshots_keep_only_their_latest_rescue(cluster):
    def limit():
        # Shared memory counts as a file. A snapshot has all the weights, and a rank's file half.
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))

    script = learner(
        settings="rows = 1 << 16; is_sharded = False",
        before="state['more'] = [pattern.copy(), pattern.copy()]",
        late="at(1, 6) and die()",
    )
    flags = ("--local-nodes", 2, "--max-restarts", 1, *EVERY_STEP)
    node = cluster.launch(*flags, *script, preexec_fn=limit)
    train(cluster, 2, steps=8)

    node.signal(signal.SIGTERM)

    assert node.wait() == 143
    assert steps_done(cluster, 2)[0] > 0
    (checkpoint,) = rescues(cluster)
    assert elastic.checkpoint.load(checkpoint)["lr"] == {"done": steps_done(cluster)[-1] + 1}
    assert printed_flag(node) == ["--checkpoint-dir", str(checkpoint.parent)]


@pytest.mark.long
def test_a_last_checkpoint_that_its_folder_refuses_is_rescued(cluster):
    spoil = "at(0, 1) and (os.rename('saved', 'gone'), Path('saved').touch())"
    script = learner(early=spoil, late=FAILS_IN_STEP_6)

    node = cluster.run("--local-nodes", 2, *FOLDER, *EVERY_STEP, *script, code=1)

    (checkpoint,) = rescues(cluster)
    assert resumes_at(cluster, printed_flag(node)) == step_in(checkpoint)


@pytest.mark.long
def test_a_rescue_has_the_state_at_the_end_of_an_earlier_loop(cluster):
    first_loop = (
        "state['first'] = first = np.zeros(1)\n"
        "for _ in job.steps(2, {'first': first}): first += 1\n"
        "print('after the first loop', first)"
    )
    script = learner(before=first_loop, late="os.path.exists('finish') or " + FAILS_IN_STEP_6)
    failed = cluster.run(*EVERY_STEP, *script, code=1)

    (cluster.folder / "finish").touch()
    resumed = cluster.run("--nproc-per-node", 2, *printed_flag(failed), *script)

    assert "after the first loop [2.]" in resumed.stdout
    assert "did step 0" not in resumed.stdout


@pytest.mark.long
@pytest.mark.parametrize("folder", [(), FOLDER], ids=["a rescue", "the last checkpoint"])
def test_an_exit_handler_that_is_slow_leaves_time_for_the_state(cluster, folder):
    script = learner(before="import atexit; atexit.register(time.sleep, 3600)")
    node = cluster.launch("--shutdown-timeout=10", *folder, *script)
    train(cluster, 1)

    node.signal(signal.SIGTERM)

    assert node.wait() == 143
    assert max(map(step_in, rescues(cluster))) == len(steps_done(cluster))
    assert "no time left" not in node.stderr


@pytest.mark.long
def test_code_after_the_loop_that_ignores_ctrl_c_leaves_time_for_a_rescue(cluster):
    script = learner(settings="total = 3", after="signal.signal(2, signal.SIG_IGN); hang()")
    node = cluster.launch("--shutdown-timeout=10", *script)
    node.wait_for("hanging")

    node.signal(signal.SIGINT)

    assert node.wait() == 130
    assert list(map(step_in, rescues(cluster))) == [3]
    assert "no time left" not in node.stderr


@pytest.mark.long
@pytest.mark.parametrize("last", ["good", "file/last"])
def test_the_next_node_writes_the_rescue_that_one_cannot(cluster, last):
    (cluster.folder / "file").touch()
    flags = (*EVERY_STEP, "--snapshot-replicas=0")
    script = learner(late=FAILS_IN_STEP_6)
    nodes = [
        cluster.add_node("3", *flags, f"--rescue-dir={place}", f"--node-rank={n}", script=script)
        for n, place in enumerate(["file/first", "file/second", last])
    ]

    assert [node.wait() for node in nodes] == [1, 1, 1]
    if last == "good":
        (checkpoint,) = rescues(cluster)
        assert step_in(checkpoint) in (5, 6)
        assert all(printed_flag(node)[1] == str(checkpoint.parent) for node in nodes)
    has_failed = ["no rescue checkpoint could be written" in node.stderr for node in nodes]
    assert has_failed == [last != "good"] * 3


@pytest.mark.long
def test_a_job_that_resumes_from_a_rescue_keeps_its_run_id(cluster):
    before = "print('id', job.run_id)"
    failed = cluster.run(*EVERY_STEP, *learner(before=before, late=FAILS_IN_STEP_6), code=1)

    resumed = cluster.run(*printed_flag(failed), *learner(before=before, settings="total = 8"))

    (run_id,) = set(re.findall(r"id (.*)", failed.stdout.replace("did step", "")))
    assert f"id {run_id}\n" in resumed.stdout


def test_a_job_says_while_it_trains_that_its_state_could_not_be_rescued(cluster):
    (cluster.folder / "file").touch()
    node = cluster.launch("--rescue-dir=file/rescues", *learner())

    node.wait_for("rescue checkpoint would not fit: .*file is not a folder")
    node.signal(signal.SIGTERM)

    assert node.wait() == 143
    assert "no rescue checkpoint could be written" in node.stderr
    assert rescues(cluster) == []


def test_space_and_time_are_checked_without_leaving_anything(tmp_path):
    folder = str(tmp_path / "rescues/run")
    too_much = 2 * shutil.disk_usage(tmp_path).total

    rescue_folders.check_room(folder, 1000)
    with pytest.raises(OSError, match=f"{tmp_path} has .* free"):
        rescue_folders.check_room(folder, too_much)
    rescue._check_time(folder, state_bytes=1 << 30, nodes=1, time_left=3600)
    with pytest.raises(OSError, match="would take at least"):
        rescue._check_time(folder, state_bytes=1 << 50, nodes=8, time_left=30)

    assert list(tmp_path.iterdir()) == []


def test_a_rescue_follows_no_link_and_is_not_removed_under_a_job_that_has_resumed_in_it(tmp_path):
    rescue_folders.create(str(tmp_path / "run"), "id")
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with pytest.raises(OSError, match="is a link"):
        rescue_folders.create(str(tmp_path / "link"), "id")

    (tmp_path / "run/owner").touch()
    rescue_folders.remove(str(tmp_path / "run"))
    assert (tmp_path / "run").exists()


def test_the_flag_outranks_the_variable_and_both_take_off_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    at_home = {"ELASTIC_RESCUE_DIR": "~/rescues"}

    assert read_rescue_roots(None, at_home) == (f"{tmp_path}/rescues",)
    assert read_rescue_roots("off", at_home) == ()
    assert read_rescue_roots(None, {})[1].startswith(f"{tmp_path}/.local/state/elastic-rescue/")
    for bad in ("", "s3://bucket/run"):
        with pytest.raises(TrainingError, match="--rescue-dir must be a folder or off"):
            read_rescue_roots(bad, {})
