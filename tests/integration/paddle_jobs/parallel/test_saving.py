"""A cut model's whole state dict, and the refusal to save one rank's part as if it were that."""

import pytest

from tests.integration.paddle_jobs.parallel import saving
from tests.integration.paddle_jobs.parallel.training import Recipe

pytestmark = pytest.mark.long

LLAMA = Recipe()
OWN = Recipe("own")


@pytest.fixture
def call(ranks_for):
    def on_all_ranks(function, mesh, *arguments):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.paddle_jobs.parallel import saving")
        return ranks.ask(f"saving.{function}({mesh!r}, *{arguments})")

    return on_all_ranks


@pytest.mark.parametrize(
    "mesh, recipe", [("dp=2", LLAMA), ("pp=2,tp=2", LLAMA), ("dp=2,ep=2,tp=2", OWN), ("pp=2", OWN)]
)
def test_the_whole_state_dict_comes_out_and_goes_in(call, mesh, recipe):
    call("gathers_and_loads_the_whole", mesh, recipe)


@pytest.mark.parametrize(
    "mesh, recipe, ways",
    [
        ("tp=2", LLAMA, list(saving.WAYS_TO_SAVE)),
        ("pp=2", LLAMA, list(saving.WAYS_TO_SAVE)),
        ("dp=2,ep=2", OWN, ["plain"]),
    ],
    ids=["tp", "pp", "ep"],
)
@pytest.mark.long_except("tp", "ep")
def test_one_rank_cannot_save_its_shard_and_loses_nothing(call, tmp_path, mesh, recipe, ways):
    (tmp_path / "model.pdparams").write_text("an earlier model")

    refusals, _ = call("saves_on_rank_0", mesh, recipe, ways)

    assert len(refusals) == len(ways)
    assert all("job.full_state_dict(model)" in refusal for refusal in refusals)
    assert (tmp_path / "model.pdparams").read_text() == "an earlier model"


@pytest.mark.parametrize(
    "mesh, kind, sharded", [("sharding=2", "Lamb", True), ("pp=2", "AdamW", False)]
)
def test_half_of_an_optimizer_is_never_saved_as_the_whole(call, mesh, kind, sharded):
    first, second = call("saves_optimizer", mesh, kind, sharded)

    assert "alone=True would save only this rank's part" in first["alone"]
    assert "only this rank's part of the optimizer's state" in first["file"]
    assert all("whose state lacks it" in found["lacking"] for found in (first, second))
