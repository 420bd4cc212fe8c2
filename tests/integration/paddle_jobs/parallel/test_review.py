"""Parameters outside the model, and models that change their own weights, against one process."""

import pytest

from tests.integration.paddle_jobs import forked_ranks
from tests.integration.paddle_jobs.parallel import reviewed

# CI has the differential test for these kinds, and these in their turn.
pytestmark = pytest.mark.long


@pytest.fixture
def on(ranks_for):
    """Each rank's result of a script."""

    def run(mesh, script, **options):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.paddle_jobs.parallel import reviewed")
        return ranks.ask(f"reviewed.{script.__name__}({mesh!r}, **{options})")

    return run


def assert_equal(found, expected):
    assert isinstance(found, dict), found
    # Paddle rounds a Python factor, such as a micro-batch's share, to float32.
    for name, values in found.items():
        assert values == pytest.approx(expected[name], abs=1e-7), name


def assert_refused(results, *words):
    for message in results:
        assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("mesh", "script", "options"),
    [
        ("dp=2", reviewed.everything_outside, {"global_batch": 6}),
        ("dp=2", reviewed.everything_outside, {"own_backward": True}),
        ("sharding=2", reviewed.everything_outside, {"sharded": True}),
        ("pp=2", reviewed.everything_outside, {}),
        ("tp=2", reviewed.everything_outside, {}),
        ("pp=2", reviewed.made_in_the_loop, {}),
        ("dp=2", reviewed.made_in_the_loop, {"own_backward": True}),
        ("dp=2", reviewed.recomputed_criterion, {}),
        ("dp=2", reviewed.with_nothing_to_score, {}),
        ("dp=2", reviewed.renormalised, {}),
        ("pp=2", reviewed.renormalised, {}),
        ("dp=2", reviewed.renormalised, {"own_backward": True}),
        ("sharding=2", reviewed.renormalised, {"sharded": True, "global_batch": 6}),
        ("dp=2", reviewed.changing_itself, {"change": "clip"}),
        ("sharding=2", reviewed.changing_itself, {"change": "normalise", "sharded": True}),
        ("dp=2", reviewed.with_buffers, {"kind": "statistics"}),
        ("dp=2", reviewed.with_buffers, {"kind": "statistics", "global_batch": 6}),
        ("dp=2", reviewed.with_buffers, {"kind": "statistics", "own_batches": True}),
        ("pp=2", reviewed.with_buffers, {"kind": "statistics"}),
        ("dp=2", reviewed.with_buffers, {"kind": "spectral norm", "global_batch": 6}),
        ("dp=2", reviewed.with_buffers, {"kind": "spectral norm", "own_batches": True}),
        ("dp=2", reviewed.changing_itself, {"change": "clip", "own_backward": True}),
        ("dp=2", reviewed.with_collected_features, {}),
        ("dp=2", reviewed.with_a_running_centre, {"is_read": False}),
        ("dp=2", reviewed.with_a_running_centre, {"is_read": False, "own_batches": True}),
    ],
)
def test_a_script_trains_as_in_one_process(on, mesh, script, options):
    expected = script(None, **options)
    for found in on(mesh, script, **options):
        assert_equal(found, expected)


@pytest.mark.parametrize("own_backward", [False, True])
def test_other_models_in_the_process_are_left_alone(on, own_backward):
    results = on("dp=2", reviewed.beside_other_models, own_backward=own_backward)

    for rank, (ours, others) in enumerate(results):
        expected, expected_others = reviewed.beside_other_models(None, rank)
        assert_equal(ours, expected)
        assert others == expected_others


@pytest.mark.parametrize(
    ("script", "options", "words"),
    [
        (reviewed.updated_by_hand, {}, ["updated it differently"]),
        (reviewed.updated_by_hand, {"own_backward": True}, ["updated it differently"]),
        (reviewed.in_one_ranks_optimizer, {}, ["cannot tell which of their tensors"]),
        (reviewed.with_a_running_maximum, {}, ["loss_fn changes"]),
        (
            reviewed.with_a_running_centre,
            {"is_read": True, "own_batches": True},
            ["changes centre"],
        ),
        (reviewed.table_used_whole, {}, ["words.weight", "also used whole"]),
        (reviewed.changed_on_one_rank, {"factor": 1.001}, ["head.bias", "no longer the same"]),
        (reviewed.with_buffers, {"kind": "feedback"}, ["the buffer head.calls"]),
        (reviewed.with_buffers, {"kind": "feedback", "own_backward": True}, ["head.calls"]),
    ],
)
def test_what_cannot_be_right_is_refused(on, script, options, words):
    assert_refused(on("dp=2", script, **options), *words)


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        ("dp=2", {"change": "decay", "global_batch": 4}, "changes again in every forward pass"),
        ("dp=2", {"change": "average", "first_step": 4}, "no longer the same on all ranks"),
        ("dp=2", {"change": "average", "own_backward": True}, "no longer the same on all ranks"),
        ("dp=2", {"change": "decay", "first_step": 4}, "changes again in every forward pass"),
        ("dp=2", {"change": "decay", "own_backward": True}, "changes again in every forward pass"),
        ("tp=2", {"change": "normalise"}, "a rank has only a part of it"),
    ],
)
def test_a_change_that_depends_on_the_mesh_is_refused(on, mesh, options, message):
    assert_refused(on(mesh, reviewed.changing_itself, **options), "blocks.0.up.weight", message)


@pytest.mark.parametrize("in_buffer", [False, True])
def test_a_count_of_calls_that_matters_later_is_refused_at_once(on, in_buffer):
    results = on("dp=2", reviewed.decaying_after_many_calls, in_buffer=in_buffer)
    assert_refused(results, "counted in head.calls", "they change head.weight")


def test_a_loss_that_depends_on_its_earlier_calls_is_refused(on):
    results = on("dp=2", reviewed.with_a_running_centre, is_read=True)
    assert_refused(results, "loss_fn changes loss.centre")


def test_replicas_that_differ_by_rounding_are_made_equal(on):
    first, second = on("dp=2", reviewed.changed_on_one_rank, factor=1 + 1e-15)

    assert first == second
    assert_equal(first, reviewed.changed_on_one_rank(None, 1))


@pytest.mark.long
def test_the_review_works_on_a_device(kept_jobs):
    ranks = kept_jobs.get(
        forked_ranks.start, "from tests.integration.paddle_jobs.parallel import reviewed"
    )

    for script in (reviewed.everything_outside, reviewed.renormalised):
        for found in ranks.ask(f"reviewed.{script.__name__}('dp=4')"):
            assert_equal(found, script(None))
    assert_refused(ranks.ask("reviewed.changed_on_one_rank('dp=4', 1.001)"), "head.bias")
