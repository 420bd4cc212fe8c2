"""`job.evaluate` gives what one process gives, and leaves the training as it was."""

import functools

import pytest

from tests.integration.torch_jobs import evaluations

in_one_process = functools.cache(functools.partial(evaluations.scores, None))


@pytest.fixture
def ask(ranks_for):
    def ask(name, mesh, *arguments, backend="grpc", **options):
        ranks = ranks_for(mesh, backend)
        ranks.run("from tests.integration.torch_jobs import evaluations")
        return ranks.ask(f"evaluations.{name}({mesh!r}, *{arguments}, **{options})")

    return ask


@pytest.mark.long_except("sharding=2,ep=2-grpc", "pp=2,sp=2-grpc", "sharding=2,tp=2-grpc")
@pytest.mark.parametrize("backend", ["grpc", "gloo"])
@pytest.mark.parametrize(
    "mesh",
    ["dp=1", "dp=4", "pp=2,sharding=2", "sharding=2,ep=2", "pp=2,sp=2", "sharding=2,tp=2"],
)
def test_each_sample_counts_once_on_any_mesh(ask, mesh, backend):
    family = "llama" if "tp" in mesh else "mixtral"

    first, *others = ask("scores", mesh, family, backend=backend, shard_parameters=True)

    assert all(other == first for other in others)
    for found, expected in zip(first, in_one_process(family), strict=True):
        assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("mesh, wrapper", [("dp=2", "ddp"), ("sharding=2", None), ("pp=2", None)])
def test_training_goes_on_as_if_nothing_had_been_evaluated(ask, mesh, wrapper):
    assert ask("trained", mesh, wrapper, True) == ask("trained", mesh, wrapper, False)


def test_batch_statistics_are_the_first_ranks(ask):
    (first, of_first), (second, of_second) = ask("with_statistics_of_its_own", "dp=2")

    assert first == second == pytest.approx(of_first, abs=1e-12)
    assert abs(of_first - of_second) > 0.01


def test_samples_may_name_each_machines_own_files(ask):
    assert ask("of_local_files", "dp=2") == [4, 4]


def test_a_dataset_may_draw_from_a_generator_of_its_own(ask):
    first, second = ask("of_noise", "dp=2")

    assert first == second


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_a_copy_of_the_model_is_evaluated_too(ask, mesh):
    for cut, *copies in ask("of_a_copy", mesh):
        assert copies == pytest.approx([cut, cut], abs=1e-5)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("dataset=[]", "the dataset is empty"),
        ("dataset=iter([])", "can be read only once"),
        ("dataset={'test': POINTS}", "such as dataset['test']"),
        ("dataset=3", "indexed or iterable"),
        ("dataset=torch.utils.data.DataLoader(POINTS)", "Give it the loader's dataset"),
        ("dataset=POINTS[: 3 + rank]", "3 samples on one rank and 4 on another"),
        ("dataset=iter(POINTS[: 3 + rank])", "3 samples on one rank and 4 on another"),
        ("dataset=POINTS[rank:8:2]", "other samples on one rank"),
        ("dataset=iter(POINTS[rank:8:2])", "other samples on one rank"),
        ("dataset=iter(POINTS), loaders=1", "loaders= needs"),
        ("micro_batch=0", "micro_batch cannot be 0"),
        ("loss_fn=None", "needs loss_fn"),
        ("loss_fn=lambda out, _: {'all': out}", "shape [2, 2] for 'all'"),
        ("loss_fn=lambda out, _: None", "gave NoneType"),
        ("loss_fn=lambda out, _: {}", "Use names"),
        ("loss_fn=lambda out, _: {str(rank): 1}", "Give the same each time"),
        ("weight=lambda _: 0", "has any weight"),
    ],
)
def test_a_mistake_is_named_on_every_rank(ask, arguments, message):
    for said, is_training, has_gradients in ask("mistake", "dp=2", arguments):
        assert message in said and is_training and has_gradients
