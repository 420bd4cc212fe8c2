"""What a script does with its gradients gives one plain process's result, or is refused."""

import pytest

from tests.integration.paddle_jobs.parallel import gradient_habits

PLACES = [("sharding=2", True), ("tp=2", False), ("pp=2", False)]
CLIPPING = {
    "clip_grad_norm_": "clip_grad_norm_(parameters, 0.25)",
    "order 1": "clip_grad_norm_(parameters, 1.0, 1)",
    "order inf": "clip_grad_norm_(parameters, 0.125, float('inf'))",
    "by value, then a norm": (
        "clip_grad_value_(parameters, 0.125) or clip_grad_norm_(parameters, 0.25)"
    ),
    "paddle.norm": "sum(paddle.norm(g) ** 2 for g in gradients(model)) ** 0.5",
    "numbers": "sum(g.norm().item() ** 2 for g in gradients(model))",
    "add_n": "paddle.add_n([paddle.sum(paddle.square(g)) for g in gradients(model)])",
    "assignment": "halve(model) or clip_grad_norm_(parameters, 0.25)",
}
OWN_SUM = "sum_over_the_stages(model, {}.all_reduce)"
LAZY_ADAM = "optimizer.Adam(0.125, parameters=parameters, lazy_mode=True)"
GLOBAL_NORM = "optimizer.SGD(0.5, parameters, grad_clip=nn.ClipGradByGlobalNorm(0.125))"


@pytest.fixture
def on(ranks_for):
    """Each rank's result of a function of `gradient_habits`."""

    def run(mesh, function, *arguments, **options):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.paddle_jobs.parallel import gradient_habits")
        return ranks.ask(f"gradient_habits.{function}({mesh!r}, *{arguments!r}, **{options!r})")

    return run


def assert_as_in_one_process(on, mesh, **options):
    expected = gradient_habits.train(None, **options)
    for found in on(mesh, "train", **options):
        assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("code", CLIPPING.values(), ids=CLIPPING)
@pytest.mark.parametrize(("mesh", "sharded"), PLACES)
def test_norms_and_clipping_are_of_the_whole_model(on, mesh, sharded, code):
    assert_as_in_one_process(on, mesh, before_step=code, sharded=sharded)


@pytest.mark.parametrize(("mesh", "sharded"), [*PLACES, ("pp=2", True)])
def test_an_optimizers_own_clip_is_of_the_whole_model(on, mesh, sharded):
    assert_as_in_one_process(on, mesh, make=GLOBAL_NORM, sharded=sharded, saves=True)


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_a_function_that_was_imported_by_name_sees_the_whole_gradient(on, mesh):
    assert_as_in_one_process(on, mesh, before_step="by_imported_names(model)")


def test_a_stage_with_no_gradient_gets_the_whole_models_norm(on):
    code = CLIPPING["clip_grad_norm_"]
    assert_as_in_one_process(on, "pp=2", before_step=code, frozen=("words", "blocks.0"))


@pytest.mark.parametrize("how", ["in place", "by value"])
def test_an_update_by_hand_needs_the_whole_models_total(on, how):
    code = f"update_by_hand(model, {how!r}, {{}})"

    assert_as_in_one_process(on, "pp=2", before_step=code.format(CLIPPING["numbers"]))
    for error in on("pp=2", "train", before_step=code.format("by_hypot(model)")):
        assert "into plain numbers" in error


@pytest.mark.parametrize(("mesh", "sharded"), PLACES[:2])
def test_one_rank_reads_a_norm_alone(on, mesh, sharded):
    code = "(not job or job.rank == 0) and model.blocks[0].up.weight.grad.norm()"

    first, _ = on(mesh, "train", before_step=code, sharded=sharded)

    assert first == pytest.approx(gradient_habits.train(None, before_step=code), abs=1e-6)


@pytest.mark.parametrize(
    "clear",
    [
        "stepped.clear_grad()",
        "stepped.clear_grad(set_to_zero=False)",
        "stepped.zero_grad()",
        "inner.clear_grad()",
        "model.clear_gradients()",
        "[parameter.clear_grad() for parameter in parameters]",
        "[parameter.clear_gradient(False) for parameter in parameters]",
        "[setattr(parameter, 'grad', None) for parameter in parameters]",
        "stepped.clear_grad(), model.to('cpu')",
    ],
)
def test_an_idle_parameter_steps_only_if_zeros_were_left(on, clear):
    assert_as_in_one_process(on, "sharding=2", clear=clear, sharded=True, has_branch=True)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {"make": LAZY_ADAM, "sparse": True}),
        ("pp=2", {"make": LAZY_ADAM, "sparse": True}),
        ("dp=2", {"make": LAZY_ADAM, "sparse": True, "clear": "None"}),
        ("dp=2", {"make": GLOBAL_NORM, "sparse": True}),
        ("sharding=2", {"sparse": True, "sharded": True}),
        ("tp=2", {"sparse": True}),
        ("tp=2", {"make": "Squashed(parameters=parameters)"}),
        ("tp=2", {"make": "CannotBeCopied(parameters, elementwise=True)"}),
        ("pp=2", {"make": "Layerwise(parameters=parameters)"}),
        ("tp=2", {"make": "Layerwise(parameters=parameters)", "sharded": True}),
        ("dp=2", {"make": "Normalised(parameters=parameters)", "sharded": True}),
    ],
    ids=str,
)
def test_sparse_gradients_and_subclasses_step_as_in_one_process(on, mesh, options):
    assert_as_in_one_process(on, mesh, **options)


@pytest.mark.parametrize(
    ("mesh", "options", "expected"),
    [
        ("sharding=2", {"before_step": "parameters[0].grad.numpy()"}, "does not support numpy"),
        ("sharding=2", {"before_step": "parameters[0].gradient()"}, "reading its elements"),
        ("sharding=2", {"before_step": "parameters[0].grad.sum()"}, "without abs or square"),
        ("sharding=2", {"make": LAZY_ADAM, "sparse": True}, "sparse gradient of words.weight"),
        ("sharding=2", {"make": "Normalised(parameters=parameters)"}, "depends on the others"),
        ("tp=2", {"make": LAZY_ADAM, "sparse": True}, "sparse gradient of words.weight"),
        ("tp=2", {"make": "Layerwise(parameters=parameters)"}, "must see whole parameters"),
        ("pp=2", {"make": "Normalised(parameters=parameters)"}, "depends on the others"),
        ("pp=2", {"make": "NormalisedLater(parameters=parameters)"}, "depends on the others"),
        ("pp=2", {"make": "CannotBeCopied(parameters)"}, "could not show"),
        ("sharding=2", {"make": "CannotBeCopied(parameters)"}, "could not show"),
        ("pp=2", {"before_step": "by_hypot(model)"}, "into plain numbers"),
        (
            "pp=2",
            {"before_step": "sum(float(g.norm()) for g in gradients(model))"},
            "plain numbers",
        ),
        ("pp=2", {"before_step": OWN_SUM.format("job.mesh.group('pp')")}, "model's already"),
        ("pp=2", {"before_step": OWN_SUM.format("paddle.distributed")}, "model's already"),
        ("tp=2", {"before_step": "paddle.nansum(parameters[0].grad)"}, "cannot take this nansum"),
        ("tp=2", {"before_step": "parameters[0].grad.__setitem__(0, 0.0)"}, "by position"),
    ],
    ids=str,
)
def test_what_cannot_be_right_is_refused(on, mesh, options, expected):
    for message in on(mesh, "train", sharded=mesh == "sharding=2", **options):
        assert expected in message


@pytest.mark.parametrize(
    "how",
    [
        "weight.set_value(value)",
        "weight.copy_(value, True)",
        "paddle.assign(value, weight)",
        "weight[:] = value",
        "weight.data = value",
        "weight.data = value.t().contiguous().t()",
        "model.set_state_dict({'weight': value})",
    ],
)
def test_a_weight_that_is_set_replaces_its_master(on, how):
    assert on("sharding=2", "after_setting_a_weight", how) == [[1.0, 2.0, 3.0, 4.0]] * 2


def test_a_parameter_outside_the_model_is_stepped_and_saved(on):
    expected = gradient_habits.with_a_temperature(None, restarts=False)

    found = on("sharding=2", "with_a_temperature", restarts=True)

    assert found == pytest.approx([expected] * 2, abs=1e-6)
