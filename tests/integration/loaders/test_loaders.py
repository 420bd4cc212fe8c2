"""A script's `DataLoader` gives one process's batches, on any size and through any restart."""

import contextlib
import functools
import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SECONDS = 200


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Runs an expression of `cases`, in one process for each framework."""

    @functools.cache
    def start(framework):
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.integration.loaders.cases", framework],
            cwd=tmp_path_factory.mktemp(framework),
            env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def ask(expression, framework="torch"):
        process = start(framework)
        print(expression, file=process.stdin, flush=True)
        assert select.select([process.stdout], [], [], SECONDS)[0], f"{expression} has not ended"
        answer = json.loads(process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer["value"]

    with contextlib.ExitStack() as stack:
        yield ask


@pytest.mark.long_except("torch-distributed", "paddle-distributed")
@pytest.mark.parametrize(
    "framework, loader",
    [
        *(("torch", name) for name in ("distributed", "generator", "drop_last", "weighted")),
        *(("torch", name) for name in ("workers", "persistent", "unbatched", "in_place")),
        *(("torch", name) for name in ("numpy", "set_epoch")),
        *(("paddle", name) for name in ("distributed", "workers", "in_place")),
    ],
)
def test_a_seeded_loader_has_a_plain_processes_batches_through_resizes(ask, framework, loader):
    ask(f"has_plain_order({loader!r})", framework)


@pytest.mark.long
@pytest.mark.parametrize(
    "framework, loader",
    [
        *(("torch", name) for name in ("shuffle", "subset", "random", "np.random")),
        *(("paddle", name) for name in ("shuffle", "subset")),
    ],
)
def test_each_epoch_has_its_own_order_which_no_resize_changes(ask, framework, loader):
    ask(f"has_undisturbed_order({loader!r})", framework)


@pytest.mark.long
@pytest.mark.parametrize("form", ["range", "total"])
def test_passes_outside_job_epochs_have_the_same_orders(ask, form):
    ask(f"has_plain_order('generator', {form!r}, KILLS)")
    ask(f"has_plain_order('distributed', {form!r})")


def test_a_dataset_with_no_total_is_one_pass_in_each_epoch(ask):
    ask("has_undisturbed_order('shuffle', 'dataset', [(2, 5), (1, None)])")


@pytest.mark.long
def test_a_stream_starts_again_in_each_epoch(ask):
    ask("stream_has_undisturbed_order()")


@pytest.mark.long
@pytest.mark.parametrize("mesh", ["dp=2,tp=2", "dp=2,pp=2"])
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_loader_serves_a_parallelized_model(ask, framework, mesh):
    ask(f"has_plain_weights_on({mesh!r})", framework)


@pytest.mark.long
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_schedule_that_follows_the_size_is_refused_on_another(ask, framework):
    assert "the function of" in ask("refusal_of_a_schedule(True)", framework)
    assert ask("refusal_of_a_schedule(False)", framework) == ""


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_length_or_a_split_of_one_ranks_is_refused(ask, framework):
    assert "takes len() of the loader" in ask("refusal_on_two_ranks('counts')", framework)
    assert "Subset of other samples" in ask("refusal_on_two_ranks('splits by rank')", framework)
    assert ask("refusal_on_two_ranks('splits alike')", framework) == ""


def test_a_total_that_follows_the_size_is_refused_between_two_epochs(ask):
    assert "had 4 steps on 2 ranks" in ask("epochs_resized_between_two('8 // size')")


@pytest.mark.long
def test_so_is_a_global_batch_that_follows_the_size(ask):
    assert "global_batch was 4 on 2" in ask("epochs_resized_between_two('4', '2 * size')")


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments, steps", [("'4'", 8), ("'4 + epoch'", 9), ("'8 // size', resume_from='4'", 12)]
)
def test_epochs_whose_length_is_meant_go_on_at_another_size(ask, arguments, steps):
    assert ask(f"epochs_resized_between_two({arguments})") == list(range(steps))


@pytest.mark.long_except("torch")
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_an_optimizer_or_a_scheduler_that_the_state_lacks_is_refused(ask, framework):
    assert "changes optimizer" in ask("refusal_without('optimizer')", framework)
    assert ask("refusal_without('scheduler', 'held')", framework) == ""
    # Paddle's optimizer saves its scheduler.
    assert ("changes scheduler" in ask("refusal_without('scheduler')", framework)) == (
        framework == "torch"
    )


def test_resuming_loads_no_finished_batch(ask):
    ask("loads_no_finished_batch()")


@pytest.mark.long
def test_rank_0_may_validate_alone_with_the_loaders_generator(ask):
    ask("shares_its_generator_with_validation()")


@pytest.mark.long_except("iterable", "length", "unseeded", "subclass", "multiple", "micro", "seed")
@pytest.mark.parametrize(
    "framework, expression, fix",
    [
        pytest.param("torch", "is_refused('iterable')", "the stream itself", id="iterable"),
        pytest.param("torch", "is_refused('no length')", "Give it __len__", id="length"),
        pytest.param("torch", "is_refused('unseeded')", "global generators", id="unseeded"),
        pytest.param("torch", "is_refused('subclass')", "in collate_fn", id="subclass"),
        pytest.param("torch", "is_refused('shuffle', global_batch=4)", "such as 6", id="multiple"),
        pytest.param("torch", "is_refused('shuffle', micro_batch=4)", "Leave micro", id="micro"),
        pytest.param("torch", "is_refused('shuffle', loaders=1)", "Leave loaders=", id="loaders"),
        pytest.param("torch", "is_refused('accelerate')", "out of prepare", id="accelerate"),
        pytest.param("torch", "differs_between_ranks()", "sampler of one process", id="ranks"),
        pytest.param("torch", "changes_after_a_restart()", "another seed=", id="seed"),
        pytest.param("paddle", "is_refused('iterable')", "stream itself", id="paddle-iterable"),
        pytest.param("paddle", "is_refused('unseeded')", "global gener", id="paddle-unseeded"),
    ],
)
def test_a_loader_that_cannot_resume_is_refused(ask, framework, expression, fix):
    assert fix in ask(expression, framework)


@pytest.mark.long_except("torch-mean-2", "paddle-mean-2")
@pytest.mark.parametrize(
    "framework, style, size",
    [
        *(("torch", "mean", size) for size in (2, 4)),
        *(("torch", style, 2) for style in ("sum", "no_sync", "fsdp", "sharded")),
        *(("paddle", style, 2) for style in ("mean", "sum", "sharded", "clamped")),
        ("torch", "clamped", 2),
    ],
)
def test_own_passes_over_the_steps_batches_give_one_processes_weights(ask, framework, style, size):
    ask(f"own_passes_are_one_processes({style!r}, {size})", framework)


def test_the_only_batch_of_a_step_may_be_unpacked(ask):
    ask("own_passes_are_one_processes('unpacked', 2, global_batch=3)")


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize(
    "style, fix", [("stepping", "Step it after that loop"), ("listed", "inside one `for")]
)
def test_own_passes_that_would_depend_on_the_size_are_refused_on_any(ask, framework, style, fix):
    assert fix in ask(f"own_passes_are_refused({style!r})", framework)


@pytest.mark.long_except("torch-made_in_each_epoch-shuffle")
@pytest.mark.parametrize(
    "framework, habit, loader",
    [
        *(
            ("torch", habit, loader)
            for habit in ("made_in_each_epoch", "zipped_in_job_epochs")
            for loader in ("shuffle", "distributed", "generator", "workers")
        ),
        *(
            ("torch", habit, loader)
            for habit in ("made_again_at_its_end", "cycled")
            for loader in ("shuffle", "distributed", "generator", "accelerate")
        ),
        ("paddle", "made_in_each_epoch", "distributed"),
        ("paddle", "cycled", "distributed"),
        ("paddle", "made_again_at_its_end", "shuffle"),
        ("paddle", "never_told_the_epoch", "distributed"),
        *(
            ("torch", habit, loader)
            for habit in ("short_epochs", "short_passes")
            for loader in ("shuffle", "generator")
        ),
    ],
)
def test_a_scripts_own_iterator_goes_on_where_it_was(ask, framework, habit, loader):
    ask(f"draws_as_if_undisturbed({habit!r}, {loader!r})", framework)


@pytest.mark.long_except("sliced-distributed")
@pytest.mark.parametrize(
    "habit, loader",
    [
        ("sliced", "distributed"),
        ("sliced_short", "shuffle"),
        ("sliced_short", "drop_last"),
        ("sliced_and_prefetched", "distributed"),
        ("caught_up", "distributed"),
        ("caught_up", "generator"),
        ("sampler_told", "shuffle"),
        ("made_in_each_step", "shuffle"),
    ],
)
def test_a_script_that_positions_its_loader_is_not_helped_twice(ask, habit, loader):
    ask(f"draws_as_if_undisturbed({habit!r}, {loader!r})")


@pytest.mark.long
def test_an_own_loader_is_named_at_once_if_the_size_may_change(ask):
    assert ask("said_of_other_sizes({'ELASTIC_RESIZABLE': '1'})").count("other size") == 1
    assert "other size" not in ask("said_of_other_sizes({})")


@pytest.mark.long_except("torch")
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_an_own_loader_with_a_fixed_global_batch_goes_on_at_another_size(ask, framework):
    ask("keeps_its_batches_through_resizes()", framework)


@pytest.mark.long_except("torch-prefetched", "torch-in_place", "torch-resized")
@pytest.mark.parametrize(
    "framework, arguments, cause, steps",
    [
        pytest.param(framework, *case, id=f"{framework}-{name}")
        for framework in ("torch", "paddle")
        for name, case in {
            "prefetched": ("'prefetched', 'shuffle'", "ahead of the steps", 2),
            "thread": ("'in_a_thread', 'shuffle'", "ahead of the steps", 1),
            "in_place": ("'cycled', 'in_place'", "a restart would change", 1),
            "counting": ("'made_in_each_epoch', 'counting'", "a restart would change", 1),
            "resumed": ("'cycled', 'counting', (1, 9), (1, None)", "a restart would change", 9),
            "resized": ("'cycled', 'distributed', (1, 2), (3, None)", "batch_size=3 //", 2),
            "shuffled": ("'cycled', 'shuffle', (2, 2), (1, None)", "one size only", 2),
        }.items()
    ],
)
def test_an_own_iterator_is_refused_before_a_wrong_step(ask, framework, arguments, cause, steps):
    message, begun = ask(f"is_refused_in_step({arguments})", framework)
    assert cause in message and begun == steps


@pytest.mark.parametrize("habit", ["zipped_first", "itertools_cycle"])
def test_an_iterator_that_could_not_resume_is_refused_in_an_undisturbed_run(ask, habit):
    assert "job.steps(loader" in ask(f"drawing_is_refused({habit!r})")


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_an_iterator_from_before_init_is_refused_in_an_undisturbed_run(ask, framework):
    assert "after elastic.init()" in ask("is_made_before_init()", framework)


# Habits of one process, on two ranks


@pytest.fixture(params=["torch", pytest.param("paddle", marks=pytest.mark.long)])
def habit(ask, request):
    def run(name, *arguments, **options):
        return ask(f"habits.{name}(framework, *{arguments!r}, **{options!r})", request.param)

    return run


@pytest.mark.parametrize(
    ("kind", "as_loader", "words"),
    [
        ("strided", False, "other samples on rank 1"),
        ("augmented and strided", True, "other samples on rank 1"),
        ("one text", False, "other samples on rank 1"),
        ("one row", True, "other samples on rank 1"),
        ("label noise", False, "other samples on rank 1"),
        pytest.param("label noise", True, "other samples on rank 1", marks=pytest.mark.long),
        pytest.param("long with its own end", False, "other samples", marks=pytest.mark.long),
        pytest.param("texts", False, "other samples on rank 1", marks=pytest.mark.long),
        pytest.param("strided files", False, "torch.manual_seed(0)", marks=pytest.mark.long),
        pytest.param("uneven", False, "9 on rank 0 and 8 on rank 1", marks=pytest.mark.long),
    ],
)
def test_a_dataset_that_is_divided_by_rank_is_refused(habit, kind, as_loader, words):
    found = habit("steps_over", kind, as_loader)

    assert words in found["refusal"]
    assert found["steps"] == 0


@pytest.mark.parametrize(
    "kind", ["augmented", "rarely flipped", "rounded", "local files", "stamped"]
)
def test_samples_may_differ_by_augmentation_rounding_and_where_they_are_read(habit, kind):
    assert len(habit("steps_over", kind)) > 2


def test_every_sample_of_a_subset_of_tensors_is_compared_and_no_other(habit):
    assert "other samples on rank 1" in habit("steps_over_tensors", 10)["refusal"]
    assert habit("steps_over_tensors", 100) == [0, 0]


def test_freezing_by_position_among_a_ranks_experts_is_refused(ask):
    def freezes(mesh, choice):
        return ask(f"habits.freezes_experts(framework, {mesh!r}, {choice!r})", "paddle")

    found = freezes("dp=2,ep=2", "by position")

    assert "experts.0.bias and experts.2.bias" in found["refusal"]
    assert found["steps"] == 0
    assert freezes("dp=2,ep=2", "by name") == pytest.approx(freezes(None, "by name"))


@pytest.mark.long_except("slice")
@pytest.mark.parametrize("choice", ["slice", "index", "count", "function"])
def test_so_is_any_position_that_other_ranks_experts_would_shift(ask, choice):
    found = ask(f"habits.freezes_experts(framework, 'dp=2,ep=2', {choice!r})", "paddle")

    assert "goes by position" in found["refusal"]
    assert found["steps"] == 0


def test_a_position_before_the_experts_is_that_of_one_process(ask):
    def freezes(mesh):
        return ask(f"habits.freezes_experts(framework, {mesh!r}, 'before the experts')", "paddle")

    assert freezes("dp=2,ep=2") == pytest.approx(freezes(None))


def test_parameter_groups_by_position_in_a_stage_are_refused(habit):
    assert "make parameter groups by name" in habit("groups_by_position", "pp=2")["refusal"]


def test_a_bare_model_is_refused_unless_the_script_reduces_its_gradients(habit):
    found = habit("own_passes", None)

    assert "Give it to elastic.parallelize" in found["refusal"]
    assert found["steps"] <= 1
    assert habit("own_passes", "by hand") == pytest.approx(habit("own_passes", None, ranks=1))


@pytest.mark.parametrize(
    "choice",
    [
        "first",
        pytest.param("all but the last", marks=pytest.mark.long),
        "first half",
        "out of sight",
    ],
)
def test_freezing_by_position_in_a_stage_is_refused(habit, choice):
    found = habit("freezes", "pp=2", choice)

    assert "Freeze by name" in found["refusal"]
    assert found["steps"] == 1


@pytest.mark.parametrize("choice", ["layers", pytest.param("biases", marks=pytest.mark.long)])
def test_layers_keep_their_positions_and_names_in_a_stage(habit, choice):
    assert habit("freezes", "pp=2", choice) == pytest.approx(habit("freezes", None, choice))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("centres features", {"at_step": 1}),
        ("penalizes", {"at_step": 1}),
        pytest.param("centres features", {"at_step": 0}, marks=pytest.mark.long),
        pytest.param("penalizes", {"at_step": 0}, marks=pytest.mark.long),
        pytest.param("penalizes", {"at_step": 1, "own_backward": True}, marks=pytest.mark.long),
    ],
)
def test_a_hook_that_needs_a_whole_activation_is_refused_whenever_it_comes(habit, kind, options):
    found = habit("hooks", "tp=2", kind, **options)

    assert found["steps"] == options["at_step"]


@pytest.mark.parametrize("kind", [pytest.param("halves", marks=pytest.mark.long), "logs on rank 0"])
def test_a_later_hook_may_work_element_by_element_or_only_look(habit, kind):
    expected = habit("hooks", None, kind, at_step=1)

    assert habit("hooks", "tp=2", kind, at_step=1) == pytest.approx(expected)


# Figures that the script keeps itself


@pytest.fixture(params=["torch", pytest.param("paddle", marks=pytest.mark.long)])
def figure(ask, request):
    return lambda name, *arguments: ask(f"figures.{name}(framework, *{arguments!r})", request.param)


@pytest.mark.long_except("torch-kept")
@pytest.mark.parametrize("kind", ["kept", "printed", "on the module"])
def test_a_hooks_statistic_of_a_shard_is_refused(figure, kind):
    found = figure("statistic", "tp=2", kind)

    assert "gets only this rank's features" in found["refusal"]
    assert found["steps"] == 0


@pytest.mark.long_except("torch-whole")
@pytest.mark.parametrize("kind", ["whole", "reduced"])
def test_a_hooks_statistic_may_be_of_a_whole_activation_or_reduced(figure, kind):
    expected = figure("statistic", None, kind)

    assert figure("statistic", "tp=2", kind) == pytest.approx(expected)


@pytest.mark.long_except("torch-picks_the_best-dp=2-correct", "torch-stops_early-dp=2-total")
@pytest.mark.parametrize(
    ("script", "mesh", "variable"),
    [
        ("picks_the_best", "dp=2", "correct"),
        ("picks_the_best", "pp=2", "correct"),
        ("stops_early", "dp=2", "total"),
        ("prints_a_meter", "dp=2", "Meter.total"),
        ("steps_on_the_last_loss", "dp=2", "loss"),
        ("fills_a_partials_list", "dp=2", "errors"),
        ("sums_a_comprehension", "dp=2", "step.batches"),
        ("calibrates_by_a_hook", "dp=2", "ranges['head']"),
        ("picks_by_the_models_count", "dp=2", "self.seen"),
        ("balances_by_a_buffer", "dp=2", "self.load"),
        ("weighs_the_next_loss", "dp=2", "sizes"),
        ("sums_a_generator", "dp=2", "step.batches"),
        ("picks_from_a_generator", "dp=2", "total"),
        ("adds_a_hook_later", "dp=2", "peaks"),
        ("broadcasts_rank_0s", "dp=2", "sums"),
        ("reduces_within_a_stage", "pp=2", "sums"),
    ],
)
def test_a_figure_of_one_ranks_micro_batches_is_refused(figure, script, mesh, variable):
    found = figure("outcome_of", script, mesh)

    assert found["refusal"].startswith(f"{variable} covers")
    assert found["steps"] == 0


def test_so_is_a_collective_that_would_count_padding(figure):
    found = figure("outcome_of", "reduces_each_micro_batch", "dp=2")

    assert "would count twice" in found["refusal"]


def test_so_is_a_running_statistic_that_only_evaluation_uses(ask):
    found = ask("figures.outcome_of(framework, 'has_its_own_norm', 'dp=2')")

    assert "keeps a running statistic" in found["refusal"]
    # Evaluation alone changes nothing.
    assert found["steps"] == 1


def test_so_is_a_metric_of_paddles(ask):
    found = ask("figures.outcome_of(framework, 'prints_paddles_metric', 'dp=2')", "paddle")

    assert found["refusal"].startswith("metric covers")


@pytest.mark.long_except("torch-reduces_in_evaluation-dp=2", "torch-reduces_own_passes-dp=2")
@pytest.mark.parametrize(
    ("script", "mesh"),
    [
        ("reduces_in_evaluation", "dp=2"),
        ("reduces_in_evaluation", "pp=2"),
        ("reduces_own_passes", "dp=2"),
        ("reduces_with_an_idle_rank", "dp=2"),
        ("logs_what_is_meant", "dp=2"),
        ("reduces_the_models_sums", "dp=2"),
        ("reduces_by_other_ways", "dp=2"),
    ],
)
def test_a_sum_that_the_script_reduces_is_one_processs_without_the_padding(figure, script, mesh):
    expected = figure("outcome_of", script, None)

    assert expected
    assert figure("outcome_of", script, mesh) == pytest.approx(expected)
