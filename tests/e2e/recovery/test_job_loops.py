"""Scripts with several loops, loops that are left early, and states that grow."""

import pytest

from tests.support.daemon import wait_for_state
from tests.support.learning import (
    FOLDER,
    checkpoints,
    damage,
    finish,
    learner,
    run_plain,
    step_in,
    train,
)

EVERY_STEP = {"ELASTIC_CHECKPOINT_EVERY": "1"}
FIRST_LOOP = "for step in job.steps(2, {'weights': weights}): print('first loop')"


def test_a_second_loop_resumes_without_the_first_being_run_again(cluster):
    run_plain(cluster, -9, EVERY_STEP, before=FIRST_LOOP, late="index == 1 and die()")

    again = run_plain(cluster, settings="total = 3", before=FIRST_LOOP)

    assert "first loop" not in again.stdout and "resuming at step 1" in again.stderr
    assert "the job had got to loop 2 of job.steps" in again.stderr
    refused = run_plain(cluster, 1, before=FIRST_LOOP.replace("'weights'", "'teacher'"))
    assert "is of another model, or another state" in refused.stderr


@pytest.mark.long
def test_a_script_that_never_reaches_the_saved_loop_is_no_success(cluster):
    run_plain(cluster, settings="total = 1", before="for step in job.steps(2, state): pass")

    node = cluster.run(*FOLDER, *learner(), code=2)

    assert "the script ended before loop 2 of job.steps" in node.stderr


@pytest.mark.long
def test_a_checkpoint_of_a_loop_that_was_skipped_is_not_taken_for_this_ones(cluster):
    first_loop = "for step in job.steps(2, state): pass"
    run_plain(cluster, settings="total = 1", before=first_loop)
    damage(cluster.folder / "saved" / "loop-2-step-000001-gen-1")

    again = run_plain(cluster, 1, settings="total = 1", before=first_loop)

    assert "step-000002-gen-1 is of loop 1 of job.steps" in again.stderr
    assert "has finished" not in again.stdout and "Traceback" not in again.stderr


@pytest.mark.long
def test_checkpoints_of_short_loops_do_not_queue_up_in_the_agent(cluster):
    loops = "for _ in range(60):\n for step in job.steps(1, state): pass"
    count = "import psutil; print('threads', max(p.num_threads() for p in launchers()))"
    launchers = (
        "launchers = lambda: (p for p in psutil.Process().parents() if 'elastic-run' in p.name())"
    )

    node = cluster.run(
        *FOLDER, *learner(settings=f"total = 1; {launchers}", before=loops, after=count)
    )

    assert int(node.wait_for(r"threads (\d+)")[1]) < 40
    assert step_in(cluster.folder / "saved" / "loop-61-step-000001-gen-1") == 1


@pytest.mark.long
def test_a_loop_that_was_left_but_is_still_held_takes_no_sigterm_from_the_next(cluster):
    held = "bar = job.steps(5, state)\nfor step in bar: break"
    notice = "index == 1 and os.kill(os.getpid(), signal.SIGTERM)"

    run_plain(cluster, 143, settings="total = 300", before=held, early=notice)

    name, of_the_break = checkpoints(cluster.folder / "saved")
    assert of_the_break == "step-000000-gen-1"
    assert 2 <= step_in(cluster.folder / "saved" / name) < 300


@pytest.mark.parametrize(
    ("hooks", "note"),
    [
        ({"early": "index == 3 and sys.exit()"}, "the loop was left in step 3, "),
        ({"settings": "total = 1", "before": "state = None"}, "gave job.steps no state"),
    ],
)
@pytest.mark.long
def test_a_job_whose_folder_lacks_its_end_says_so(cluster, hooks, note):
    assert note in cluster.run(*FOLDER, *learner(**hooks)).stderr


def test_what_the_loop_has_added_to_the_states_dicts_comes_back(cluster):
    script = learner(
        settings="total = 5",
        before="state.update(history=(history := {}), rng=(rng := np.random.default_rng(0)))",
        early="history[index] = weights.copy(), rng.random();"
        "index == 1 and state.update(best={'step': 1})",
        late="at(0, 3) and die()",
        after="assert state['best'] == {'step': 1};"
        "assert all((history[n][0] == -n * pattern).all() for n in range(5));"
        "assert history[4][1] == np.random.default_rng(0).random(5)[4]",
    )

    node = cluster.run("--nproc-per-node", 2, "--max-restarts", 1, "--snapshot-every", 1, *script)

    assert "resuming at step 3, from memory" in node.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            "total = 2; data = dict(dataset=range(8), global_batch=2, micro_batch=1, seed=rank)",
            "seed is 0 on rank 0 and 1 on rank 1",
        ),
        ("total = 2 + rank", "the number of steps is 2 on rank 0 and 3 on rank 1"),
    ],
    ids=["seed", "total"],
)
@pytest.mark.long_except("seed")
def test_ranks_that_ask_for_different_steps_are_refused(cluster, settings, message):
    node = cluster.run("--nproc-per-node", 2, *learner(settings=settings), code=1)

    assert message in node.stderr and "Traceback" not in node.stderr


def test_an_optimizers_state_dict_in_its_place_is_refused(cluster):
    copy = "state['optimizer'] = {'state': {}, 'param_groups': []}"

    node = run_plain(cluster, 1, settings="total = 1", before=copy)

    assert "Put the optimizer itself in the state" in node.stderr


@pytest.mark.long
def test_a_spare_whose_workers_failed_between_two_loops_ends_with_the_job(cluster):
    script = learner(before=f"{FIRST_LOOP}\nassert size == 1")
    a = cluster.add_node("1:2", "--max-restarts=0", script=script)
    train(cluster, 1)

    b = cluster.add_node("1:2", "--max-restarts=0", script=script)
    wait_for_state(b, "spare", "AssertionError")

    finish(cluster, a, b)


def test_a_process_that_has_trained_can_restore_again_as_a_later_generation(cluster):
    run_plain(cluster, settings="total = 3")
    late = """
if index == 5:
    from elastic.runtime.recovery.context import RecoveryContext
    from elastic.runtime.recovery.resume_checks import LoopCall
    from elastic.runtime.recovery.resume_point import ResumePoint
    from elastic.runtime.recovery.tracker import StepSettings
    resume_point = ResumePoint(RecoveryContext(job.mesh, generation=2, timeout=60))
    restored = resume_point.load_if_reached(LoopCall(0, StepSettings(state, total), None))
    elastic.checkpoint.save(state, "again")
    print("restored", restored.progress.step)
    sys.exit()
"""

    node = run_plain(cluster, settings="import elastic; total = 9", late=late)

    assert "restored 3" in node.stdout
    assert step_in(cluster.folder / "again") == 3
