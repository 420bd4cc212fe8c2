"""Epochs, loops in a row and early stops: the code around the steps sees what it would unharmed."""

import shutil
import signal
import sys

import numpy as np
import pytest

import elastic
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import storage_path
from tests.support.daemon import Daemon
from tests.support.learning import EVERY_STEP, FOLDER, TOGETHER, checkpoints
from tests.support.staged import staged, take_seen, undisturbed

RESTARTS = ("--max-restarts", 9, *EVERY_STEP)
PLAIN = {"program": [sys.executable]}
SAVED = {"ELASTIC_CHECKPOINT_DIR": "saved", "ELASTIC_CHECKPOINT_EVERY": "1"}

STAGES = """
    list(job.steps(0, state))
    state and schedule.state_dict()
    for stage in range(5):
        for step in job.steps(4, state):
            update()
            (stage, step.index) in ((1, 2), (4, 2)) and once(f"in {stage}") and die()
        see(f"after {stage}")
        update()
        stage == 2 and once("between") and die()
"""

EPOCHS = """
    for epoch in job.epochs(4, state):
        see(f"top of {epoch}")
        update()
        order = random.random()
        for step in job.steps(4):
            update()
            see(f"step {epoch} {step.index} {order}")
            (epoch, step.index) in ((0, 2), (2, 2)) and once(f"in {epoch}") and die()
        update()
        see(f"validation of {epoch} after step {step.index}")
        epoch == 1 and once("validating") and die()
"""


def saved_steps(cluster):
    return [name for name in checkpoints(cluster.folder / "saved") if "step-" in name]


def forget_boundaries(checkpoint):
    """Makes its index say what the first release's does."""
    saved = index.read_index(storage_path(checkpoint))
    del saved.job["boundaries"]
    (checkpoint / index.NAME).write_bytes(saved.to_bytes())


def resumes(node):
    return node.stderr.count("resuming at step") + node.stderr.count("nothing is left to train")


@pytest.mark.parametrize("body", [STAGES, EPOCHS], ids=["stages", "epochs"])
def test_restarts_from_memory_change_nothing_that_the_script_sees(cluster, body):
    node = cluster.run("--nproc-per-node", 2, *RESTARTS, *staged(body))

    assert resumes(node) == 3
    assert take_seen(cluster) == undisturbed(body)


@pytest.mark.parametrize("body", [STAGES, EPOCHS], ids=["stages", "epochs"])
@pytest.mark.parametrize("has_launcher", [False, pytest.param(True, marks=pytest.mark.long)])
def test_new_launches_change_nothing_that_the_script_sees(cluster, body, has_launcher):
    env = SAVED | {"ELASTIC_CHECKPOINT_KEEP": "1"}
    for launch in range(4):
        if has_launcher:
            flags = "--nproc-per-node", launch % 2 + 1, "--max-restarts", 0
            cluster.run(*flags, *staged(body), env=env, code=int(launch < 3))
        else:
            cluster.run(*staged(body), **PLAIN, env=env, code=-9 * (launch < 3))

    assert take_seen(cluster) == undisturbed(body)


def test_an_earlier_loops_end_outlives_all_the_nodes_that_first_held_it(cluster):
    body = """
        for step in job.steps(2, state):
            update()
        see("between")
        for step in job.steps(12, state):
            update()
            step.index in (3, 7) and pause(f"at-{step.index}")
    """
    start = {"conf": TOGETHER, "script": staged(body)}
    nodes = cluster.start(2, "2", *RESTARTS, **start)
    for point in ("at-3", "at-7"):
        cluster.wait_until((cluster.folder / point).exists, point)
        (cluster.folder / f"{point}-over").touch()
        nodes.pop(0).kill()
        nodes += cluster.start(1, "2", *RESTARTS, **start)

    assert [node.wait() for node in nodes] == [0, 0]
    assert take_seen(cluster) == undisturbed(body)


@pytest.mark.long
def test_nodes_that_leave_together_hand_over_an_earlier_loops_end(cluster):
    body = """
        for step in job.steps(2, state):
            update()
        see("between")
        for step in job.steps(10**9, state):
            job.mesh.group().all_reduce(np.zeros(1))
            print("in the second loop", flush=True)
            time.sleep(0.01)
            if size == 1:
                break
    """
    nodes = cluster.start(3, "1:3", conf=TOGETHER, script=staged(body))
    nodes[0].wait_for("in the second loop")

    for node in nodes[1:]:
        node.signal(signal.SIGTERM)

    assert nodes[0].wait() == 0
    assert len(take_seen(cluster)["between"]) == 1


@pytest.mark.parametrize(
    "write",
    [
        "Path('best').write_text(text)",
        "Path('draft').write_text(text), os.replace('draft', 'best')",
        "Path('best').unlink(missing_ok=True), Path('best').write_text(text)",
        pytest.param("torch.save(text, 'best')", marks=pytest.mark.long),
    ],
)
def test_code_that_is_repeated_does_not_bring_back_a_file_that_a_later_loop_has_replaced(
    cluster, write
):
    body = f"""
        def write(text):
            {write}

        for step in job.steps(1, state):
            update()
        write("of the first loop")
        assert b"first" in Path("best").read_bytes()
        for step in job.steps(4, state):
            update()
            step.index == 0 and write("of the second loop")
            step.index == 2 and once("killed") and die()
    """
    script = staged(body, "import torch" if "torch" in write else "")
    cluster.run(*script, **PLAIN, env=SAVED, code=-9)

    cluster.run(*script, **PLAIN, env=SAVED)

    assert b"second" in (cluster.folder / "best").read_bytes()
    assert not list(cluster.folder.glob(".*"))


@pytest.mark.parametrize("place", ["in-a-later-loop", "at-its-first-step", "between"])
def test_code_that_is_repeated_does_not_append_its_lines_again(cluster, place):
    body = f"""
        import csv, time
        Path("anew").write_text("-1,0\\n")
        print(f"started,{{time.time()}}", file=open("flushed", "a"), flush=True)
        flushed, unflushed = open("flushed", "a", buffering=1), open("unflushed", "a")
        table = csv.writer(flushed, lineterminator="\\n")
        for stage in range(3):
            for step in job.steps(3, state):
                update()
                index = {{"in-a-later-loop": 2, "at-its-first-step": 0}}.get({place!r})
                (stage, step.index) == (2, index) and once("killed") and die()
            seconds = time.time()
            with open("closed", "a") as file:
                print(f"{{stage}},{{seconds}}", file=file)
            with Path("anew").open("a") as file:
                print(f"{{stage}},0", file=file)
            table.writerow([stage, seconds])
            print(f"{{stage}},0", file=unflushed)
            ({place!r}, stage) == ("between", 1) and once("killed") and die()
        unflushed.close()
    """

    node = cluster.run(*RESTARTS, *staged(body))

    assert resumes(node) == 1
    for name in ("closed", "flushed", "unflushed", "anew"):
        stages = [line.split(",")[0] for line in (cluster.folder / name).read_text().split()]
        stages = [stage for stage in stages if stage != "started"]
        assert stages == ["-1"] * (name == "anew") + ["0", "1", "2"], name


@pytest.mark.parametrize("has_launcher", [True, False])
def test_lines_with_a_time_are_appended_once_wherever_their_code_is_cut_short(
    cluster, has_launcher
):
    body = """
        import pickle, time

        def log(*words):
            with open("log", "a", buffering=1) as file:
                for word in words:
                    print(word, time.ctime(), time.time(), sep=",", end="", file=file, flush=True)
                    word in (11, 21, 31) and once(f"in {word}") and die()
                    print(",done", file=file)

        for epoch in job.epochs(2, state):
            log(10 * epoch, 10 * epoch + 1)
            for step in job.steps(2):
                update()
            log(10 * epoch + 20, 10 * epoch + 21, 10 * epoch + 22)
        log(40, 41)
        once("at the end") and die()
        log(42)
        assert pickle.loads(pickle.dumps(open)) is io.open
    """

    if has_launcher:
        cluster.run(*RESTARTS, *staged(body))
    else:
        for code in [-signal.SIGKILL] * 4 + [0]:
            cluster.run(*staged(body), env=SAVED, code=code, **PLAIN)

    rows = [line.split(",") for line in (cluster.folder / "log").read_text().splitlines()]
    assert [int(row[0]) for row in rows] == [0, 1, 20, 21, 22, 10, 11, 30, 31, 32, 40, 41, 42]
    assert {len(row) for row in rows} == {4}
    assert not list(cluster.folder.glob("**/.elastic*"))


def test_the_lines_of_repeated_steps_are_appended_once(cluster):
    body = """
        import csv, logging, socket, time
        host = socket.gethostname = lambda: "first" if not os.path.exists("moved") else "second"
        table = csv.writer(open("unflushed", "a"), lineterminator="\\n")
        logger = logging.getLogger("mine")
        logger.addHandler(logging.FileHandler("logged"))
        for step in job.steps(9, state):
            update()
            table.writerow([step.index, time.time()])
            logger.warning("%d,%s", step.index, time.ctime())
            with open("closed", "a") as file:
                print(step.index, host(), time.time(), sep=",", file=file)
            step.index == 6 and once("moved") and die()
    """

    node = cluster.run("--max-restarts", 1, "--snapshot-every", 4, *staged(body))

    assert resumes(node) == 1
    for name in ("unflushed", "logged", "closed"):
        lines = (cluster.folder / name).read_text().splitlines()
        assert [int(line.split(",")[0]) for line in lines] == list(range(9)), name


LOGS = """
    import csv, logging, time
    mine = lambda name: name if rank == 0 else os.devnull
    kept = open("kept", "w")
    table = csv.writer(kept, lineterminator="\\n")
    rank == 0 and table.writerow(["header", time.time()])
    logger = logging.getLogger("mine")
    logger.addHandler(logging.FileHandler(mine("logged"), mode="w"))
    logger.warning("header,%s", time.time())
    Path(mine("closed")).write_text("header\\n")
    of_rank = open(f"own-{rank}", "w+")
    print("header", file=of_rank)
    status = open(mine("status"), "w")
    os.path.exists("in 6") and once("in the set-up") and die()

    def note(label):
        rank == 0 and table.writerow([label, time.time()])
        logger.warning("%s,%s", label, time.ctime())
        print(label, file=of_rank)
        with open(mine("closed"), "a") as file:
            print(label, time.time(), sep=",", file=file)
        status.seek(0)
        status.write(f"{label:>9}")
        status.flush()

    def train(steps, first=0):
        for step in steps:
            note(first + step.index)
            update()
            first + step.index in (6, 9) and once(f"in {first + step.index}") and die()
"""
LOOPS = {
    "steps": ("train(job.steps(10, state))", [*range(10)]),
    "stages": (
        "train(job.steps(5, state)); note('between'); train(job.steps(5, state), 5)",
        [*range(5), "between", *range(5, 10)],
    ),
    "epochs": (
        "for epoch in job.epochs(2, state): note('top'); train(job.steps(5), 5 * epoch)",
        ["top", *range(5), "top", *range(5, 10)],
    ),
}


def check_logs(cluster, labels):
    for name in ("kept", "logged", "closed", *(own.name for own in cluster.folder.glob("own-*"))):
        lines = (cluster.folder / name).read_text().splitlines()
        assert [line.split(",")[0] for line in lines] == ["header", *map(str, labels)], name
    assert (cluster.folder / "status").read_text() == f"{labels[-1]:>9}"
    assert not list(cluster.folder.glob("**/.elastic*"))


@pytest.mark.long_except("steps")
@pytest.mark.parametrize("kind", LOOPS)
def test_logs_that_the_set_up_empties_keep_their_lines_through_restarts(cluster, kind):
    loop, labels = LOOPS[kind]
    flags = ("--nproc-per-node", 2, "--max-restarts", 3, "--snapshot-every", 4)

    node = cluster.run(*flags, *staged(f"{LOGS}    {loop}"))

    assert resumes(node) == 2
    check_logs(cluster, labels)


def test_such_logs_go_on_in_a_later_launch_and_a_new_run_starts_them_afresh(cluster):
    def launch(steps):
        body = f"{LOGS}    train(job.steps({steps}, state)); note('done')"
        cluster.run(*staged(body), env=SAVED, **PLAIN)

    launch(3)
    launch(3)
    check_logs(cluster, [0, 1, 2, "done"])
    launch(5)
    check_logs(cluster, [0, 1, 2, 3, 4, "done"])

    for name in saved_steps(cluster):
        shutil.rmtree(cluster.folder / "saved" / name)
    launch(2)
    check_logs(cluster, [0, 1, "done"])


@pytest.mark.long
def test_arrays_that_repeated_code_appends_stay_readable(cluster):
    body = """
        def append():
            with open("arrays", "ab") as file:
                np.save(file, np.arange(5000))
                np.save(file, np.arange(5000).astype(object))
        for loop in range(2):
            for step in job.steps(4, state):
                update()
                append()
                (loop, step.index) == (1, 2) and once("died") and die()
            append()
    """

    node = cluster.run(*RESTARTS, *staged(body))

    assert resumes(node) == 1
    path = cluster.folder / "arrays"
    with path.open("rb") as file:
        while file.tell() < path.stat().st_size:
            assert np.load(file, allow_pickle=True).tolist() == list(range(5000))


def test_finished_epochs_are_skipped_with_their_code(cluster):
    body = """
        for epoch in job.epochs(epochs, state):
            for step in job.steps(2):
                update()
            see(epoch)
    """
    cluster.run(*staged(body, "epochs = 2"), **PLAIN, env=SAVED)
    take_seen(cluster)

    cluster.run(*staged(body, "epochs = 3"), **PLAIN, env=SAVED)

    whole = undisturbed(body, "epochs = 3")
    assert take_seen(cluster) == {2: whole[2], "end": whole["end"]}
    assert "epoch-3-step-000006-gen-2" in saved_steps(cluster)


def test_code_whose_state_is_gone_is_refused_before_it_reads_another(cluster):
    body = """
        for step in job.steps(2, state):
            update()
        reads and schedule.state_dict() and see("between")
        for step in job.steps(2, state):
            update()
    """
    cluster.run(*staged(body, "reads = False"), **PLAIN, env=SAVED)
    expected = take_seen(cluster)
    shutil.rmtree(cluster.folder / "saved" / "step-000002-gen-1")

    refused = cluster.run(*staged(body, "reads = True"), **PLAIN, env=SAVED, code=1)
    insisting = SAVED | {"ELASTIC_RESUME_FROM": "loop-2-step-000002-gen-1"}
    at_the_read = cluster.run(*staged(body, "reads = True"), **PLAIN, env=insisting, code=1)
    cluster.run(*staged(body, "reads = False"), **PLAIN, env=insisting)

    assert "Put step-000002-gen-1 beside" in refused.stderr
    assert "Put step-000002-gen-1 beside" in at_the_read.stderr
    assert take_seen(cluster) == expected


LARGE_LOOPS = """
    class Model:
        values = np.zeros(600_000, np.int8)
        state_dict = lambda self: {"values": self.values}
        load_state_dict = lambda self, state: None

    large = {"model": Model(), "count": 0}
    for loop in range(7):
        for step in job.steps(2, large):
            large["count"] += 1
            (loop, step.index) == (6, 1) and once("killed") and die()
        print("count", loop, large["count"])
        reads and large["model"].state_dict()
"""


def test_more_large_loops_than_are_kept_are_refused_undisturbed_if_their_ends_are_read(cluster):
    node = cluster.run(*staged(LARGE_LOOPS, "reads = True"), code=1)

    assert "loop 4 of job.steps cannot be kept" in node.stderr and "job.epochs" in node.stderr


def test_any_number_of_large_loops_resume_if_only_numbers_are_read_between_them(cluster):
    node = cluster.run(*RESTARTS, *staged(LARGE_LOOPS, "reads = False"))

    counts = {line for line in node.stdout.splitlines() if "count" in line}
    assert {line.split("count ")[1] for line in counts} == {f"{n} {2 * n + 2}" for n in range(7)}
    assert resumes(node) == 1


LEAVING = """
    for step in job.steps(8, state):
        if how == "before" and step.index == 5:
            break
        update()
        if how == "stop" and step.index == 4:
            step.stop()
        if how == "after" and step.index == 4:
            break
    see("left")
    once("after the loop") and die()
"""


@pytest.mark.parametrize("how", ["before", "after", "stop"])
@pytest.mark.long_except("after")
def test_an_early_stop_keeps_the_last_state_and_a_restart_trains_no_further(cluster, how):
    # A second generation would not leave the loop by itself.
    settings = f"how = {how!r} if os.environ['ELASTIC_GENERATION'] == '1' else ''"
    flags = "--nproc-per-node", 2, "--max-restarts", 1, "--snapshot-every", 100, *FOLDER

    cluster.run(*flags, *staged(LEAVING, settings))

    assert take_seen(cluster) == undisturbed(LEAVING, f"how = {how!r}")
    assert saved_steps(cluster) == ["step-000005-gen-1"]
    saved = elastic.checkpoint.load(cluster.folder / "saved" / "step-000005-gen-1")
    assert saved["lr"] == {"done": 5}


@pytest.mark.parametrize("how", ["before", "after", "stop"])
def test_a_later_launch_trains_on_after_a_break_and_not_after_a_stop(cluster, how):
    (cluster.folder / "after the loop").touch()
    env = {"ELASTIC_CHECKPOINT_DIR": "saved"}
    cluster.run(*staged(LEAVING, f"how = {how!r}"), **PLAIN, env=env)
    take_seen(cluster)

    cluster.run(*staged(LEAVING, "how = ''"), **PLAIN, env=env)

    assert take_seen(cluster) == undisturbed(LEAVING, f"how = {how if how == 'stop' else ''!r}")


@pytest.mark.parametrize(
    ("leave", "checkpoint"),
    [("break", "epoch-2-step-000006-gen-1"), ("step.stop()", "epoch-2-step-000006-gen-1")],
)
@pytest.mark.long_except("break-epoch-2-step-000006-gen-1")
def test_early_stopping_after_a_validation_ends_the_epochs(cluster, leave, checkpoint):
    body = f"""
        for epoch in job.epochs(5, state):
            for step in job.steps(3):
                update()
            update()
            if epoch == 1 and is_first:
                {leave}
        once("after the loop") and die()
    """
    settings = "is_first = os.environ['ELASTIC_GENERATION'] == '1'"

    cluster.run("--max-restarts", 1, *FOLDER, *staged(body, settings))

    assert take_seen(cluster) == undisturbed(body, "is_first = True")
    assert saved_steps(cluster) == [checkpoint]


def test_one_iterator_goes_on_after_a_break_and_a_restart(cluster):
    body = """
        steps = job.steps(6, state)
        for part in range(2):
            for step in steps:
                update()
                if step.index == 2:
                    break
            see(part)
            once("between") and die()
    """

    cluster.run("--max-restarts", 1, *staged(body))

    assert take_seen(cluster) == undisturbed(body)


@pytest.mark.long
def test_using_the_state_between_two_parts_of_one_iterator_is_refused_undisturbed(cluster):
    body = """
        steps = job.steps(6, state)
        for part in range(2):
            for step in steps:
                break
            schedule.state_dict()
    """

    assert "goes on with the same steps" in cluster.run(*staged(body), code=1).stderr


@pytest.mark.long
def test_the_model_of_a_finished_loop_can_be_freed_and_any_number_may_follow(cluster):
    body = """
        import gc, weakref

        class Model:
            values = np.zeros(600_000, np.int8)
            state_dict = lambda self: {"values": self.values}
            load_state_dict = lambda self, state: None
            parameters = named_parameters = children = lambda self: iter(())

        def train_fold():
            model = Model()
            for step in job.steps(2, {"model": model}):
                pass
            return weakref.ref(model)

        for fold in range(5):
            reference = train_fold()
            gc.collect()
            assert reference() is None
    """

    cluster.run(*staged(body))


@pytest.mark.long
def test_a_model_whose_end_was_not_kept_is_named_and_cannot_be_used_after_a_restart(cluster):
    body = """
        class Model:
            values = np.zeros(600_000, np.int8)
            state_dict = lambda self: {"values": self.values}
            load_state_dict = lambda self, state: None
            parameters = named_parameters = children = lambda self: iter(())

        models = [Model() for fold in range(6)]
        for model in models:
            for step in job.steps(2, {"model": model}):
                pass
        for fold, model in enumerate(models):
            model.state_dict()
            see(fold)
    """
    first = cluster.run(*staged(body), **PLAIN, env=SAVED)
    assert "lacks its model" in first.stderr and len(take_seen(cluster)) == 7

    cluster.run(*staged(body), **PLAIN, env=SAVED, code=1)

    assert take_seen(cluster).keys() == {0, 1, 2}


@pytest.mark.long
def test_a_released_checkpoint_of_a_second_loop_resumes_if_the_code_between_only_copies(cluster):
    body = """
        import copy
        for step in job.steps(2, state):
            update()
        state["reference"] = copy.deepcopy(schedule)
        for step in job.steps(total, state):
            update()
        see(state["reference"].done)
    """
    cluster.run(*staged(body, "total = 1"), **PLAIN, env=SAVED)
    forget_boundaries(cluster.folder / "saved" / "loop-2-step-000001-gen-1")
    take_seen(cluster)

    node = cluster.run(*staged(body, "total = 2"), **PLAIN, env=SAVED)

    assert "resuming at step 1" in node.stderr and "loop-2-step-000001" in node.stderr
    assert take_seen(cluster).keys() == {2, "end"}


def test_a_step_that_an_error_has_cut_short_is_never_kept(cluster):
    body = """
        try:
            for step in job.steps(6, state):
                update()
                1 / (step.index - 3)
        except ZeroDivisionError:
            pass
    """

    cluster.run(*staged(body), **PLAIN, env=SAVED)

    assert saved_steps(cluster)[-1] == "step-000003-gen-1"


@pytest.mark.long
def test_a_stop_on_one_rank_alone_is_refused(cluster):
    body = """
        backend.timeout = 1
        for step in job.steps(6, state):
            update()
            rank == 0 and step.stop()
    """

    node = cluster.run("--nproc-per-node", 2, *staged(body), code=1)

    assert "rank 0 has left the loop by step.stop()" in node.stderr


@pytest.mark.long
def test_a_total_that_follows_the_size_is_refused_with_nothing_lost(cluster):
    body = """
        for step in job.steps(12 // size, state):
            update()
            step.index == 7 and once("killed") and die()
    """
    cluster.run(*staged(body), **PLAIN, env=SAVED, code=-9)

    refused = cluster.run("--nproc-per-node", 2, *staged(body), env=SAVED, code=1)
    cluster.run(*staged(body), **PLAIN, env=SAVED)

    assert "had 12 steps on 1 rank and has 6 on 2" in refused.stderr
    assert take_seen(cluster) == undisturbed(body, "size = 1")


@pytest.mark.parametrize(
    ("inside", "message"),
    [
        ("list(job.steps(1)), list(job.steps(1))", "has one loop of job.steps"),
        ("job.steps(1, {'other': 1})", "Give all of it to job.epochs"),
        ("job.epochs(1, state)", "cannot run inside another"),
    ],
)
@pytest.mark.long
def test_what_an_epoch_cannot_hold_is_refused_at_once(cluster, inside, message):
    body = f"for epoch in job.epochs(2, state): {inside}"

    assert message in cluster.run(*staged(body), **PLAIN, code=1).stderr


@pytest.mark.long
def test_skipped_batches_are_counted_through_the_epochs(cluster):
    body = """
        for epoch in job.epochs(2, state):
            for step in job.steps(3):
                see((epoch, step.batch_index if asks else step.index))
    """
    env = {"ELASTIC_SKIP_BATCHES": "2:4"}

    refused = cluster.run(*staged(body, "asks = False"), **PLAIN, env=env, code=1)
    take_seen(cluster)
    cluster.run(*staged(body, "asks = True"), **PLAIN, env=env)

    assert "step.batch_index" in refused.stderr
    assert take_seen(cluster).keys() == {(0, 0), (0, 1), (1, 1), (1, 2), "end"}


@pytest.mark.long
def test_a_job_that_a_daemon_still_knows_trains_on_after_a_break_when_launched_anew(cluster):
    body = """
        for step in job.steps(8, state):
            update()
            if step.index == 4 and is_first:
                break
        is_first and pause("left")
    """
    daemon = Daemon(cluster)
    first = daemon.add_node("job", "1:2", *FOLDER, script=staged(body, "is_first = True"))
    saved = cluster.folder / "saved" / "step-000005-gen-1"
    cluster.wait_until(saved.exists, "the checkpoint", recheck=0.05)
    first.signal(signal.SIGTERM)
    daemon.wait_for_job("job", lambda job: job["state"] == "abandoned")

    second = daemon.add_node("job", "1:2", *FOLDER, script=staged(body, "is_first = False"))

    assert second.wait() == 0
    assert take_seen(cluster) == undisturbed(body, "is_first = False")
