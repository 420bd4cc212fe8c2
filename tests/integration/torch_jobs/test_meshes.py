"""Every mesh computes what one process computes: 20 AdamW steps, with clipping and padding."""

import itertools
from dataclasses import replace

import pytest

from elastic.frameworks.torch.parallel import plans
from tests.integration.torch_jobs.models import FAMILIES
from tests.integration.torch_jobs.ranks import assert_agrees
from tests.integration.torch_jobs.training import Recipe

AXES = ("dp", "sharding", "tp", "sp", "pp", "ep")
PAIRS = [",".join(f"{axis}=2" for axis in pair) for pair in itertools.combinations(AXES, 2)]
MESHES = [f"{axis}=2" for axis in AXES] + PAIRS + ["pp=2,sharding=2,tp=2"]
# The tests of each axis train these two.
OTHER_FAMILIES = [family for family in FAMILIES if family not in ("llama", "mixtral")]
# The model computes its norms, its angles and its routing in float32.
TOLERANCES = {"float32": 1e-4, "float64": 1e-5}


def train(ranks_for, folder, mesh, recipe, backend="grpc", tolerance=None, **options):
    results = ranks_for(mesh, backend).ask(f"on_mesh({mesh!r}, {recipe!r}, 'end', **{options})")
    assert_agrees(results, folder / "end", recipe, tolerance or TOLERANCES[recipe.dtype])


@pytest.mark.long_except(
    *("tp=2-grpc-float32", "sp=2-grpc-float64", "sharding=2,ep=2-grpc-float32"),
    *("dp=2,sharding=2-grpc-float32", "pp=2-gloo-float32", "ep=2-gloo-float32"),
)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("backend", ["grpc", "gloo"])
@pytest.mark.parametrize("mesh", MESHES)
def test_each_axis_and_each_pair(ranks_for, tmp_path, mesh, backend, dtype):
    train(
        ranks_for,
        tmp_path,
        mesh,
        Recipe("mixtral" if "ep" in mesh else "llama", dtype=dtype),
        backend,
    )


@pytest.mark.long_except("sharding=2,tp=2,ep=2-grpc", "sharding=2,pp=2-grpc")
@pytest.mark.parametrize("backend", ["grpc", "gloo"])
@pytest.mark.parametrize(
    "mesh",
    [mesh for mesh in MESHES if "sharding" in mesh] + ["sharding=2,tp=2,ep=2", "sharding=4,ep=2"],
)
def test_with_sharded_parameters(ranks_for, tmp_path, mesh, backend):
    recipe = Recipe("mixtral" if "ep" in mesh else "llama")
    train(ranks_for, tmp_path, mesh, recipe, backend, shard_parameters=True)


def test_each_family_with_a_built_in_plan_has_a_model_to_test():
    assert FAMILIES.keys() == plans.FAMILIES.keys()


@pytest.mark.long_except("qwen3-sp=2,tp=2", "qwen2_moe-pp=2,sp=2")
@pytest.mark.parametrize("mesh", ["sp=2,tp=2", "pp=2,sp=2", "pp=2,tp=2", "sp=4"])
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_each_family(ranks_for, tmp_path, family, mesh):
    train(ranks_for, tmp_path, mesh, Recipe(family, steps=3))


@pytest.mark.long_except("sp=2,tp=2", "pp=2,sharding=2,ep=2")
@pytest.mark.parametrize("mesh", ["sp=2,tp=2", "pp=2,sharding=2,ep=2", "sharding=2,tp=2", "pp=3"])
def test_a_users_own_module_agrees_to_the_last_digits(ranks_for, tmp_path, mesh):
    recipe = Recipe("own", dtype="float64", steps=4)
    train(ranks_for, tmp_path, mesh, recipe, tolerance=1e-10, stage=1)
    train(ranks_for, tmp_path, mesh, recipe, tolerance=1e-10, shard_parameters=True)


@pytest.mark.long_except("pp=2,sp=2", "sp=4")
@pytest.mark.parametrize("mesh", ["pp=2,sp=2", "sp=4", "sp=2,tp=2", "dp=2,tp=2,ep=2"])
def test_an_ordinary_loss_eager_attention_and_recomputed_activations(ranks_for, tmp_path, mesh):
    settings = {"attn_implementation": "eager"}
    recipe = Recipe("mixtral", settings, steps=3, ordinary_loss=True, recomputes=True)
    train(ranks_for, tmp_path, mesh, recipe)


@pytest.mark.parametrize("mesh", ["pp=4", "sharding=4,ep=4"])
def test_fewer_micro_batches_than_stages_or_ranks(ranks_for, tmp_path, mesh):
    recipe = Recipe("mixtral", {"num_hidden_layers": 5}, global_batch=5, micro_batch=3, steps=2)
    train(ranks_for, tmp_path, mesh, recipe)


WHOLE = {}
SHARDED = {"shard_parameters": True}


@pytest.mark.long_except("llama-adamw")
@pytest.mark.parametrize("optimizer", ["adamw", "Adafactor"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_training_goes_on_from_one_mesh_to_the_next(ranks_for, tmp_path, family, optimizer):
    recipe = Recipe(family, optimizer=optimizer)
    ep = ",ep=2" * (family == "mixtral")
    meshes = [
        ("sharding=2,tp=2", WHOLE),
        (f"pp=2,sharding=2{ep}", WHOLE),
        (f"sharding=2,tp=2{ep}", SHARDED),
        ("sp=2", WHOLE),
        (f"sharding=4{ep}", WHOLE),
    ]
    losses = []
    norms = []
    saved = None
    for number, (mesh, options) in enumerate(meshes, 1):
        so_far = replace(recipe, steps=4 * number)
        call = f"on_mesh({mesh!r}, {so_far!r}, '{number}', {saved!r}, **{options})"
        result = ranks_for(mesh).ask(call)[0]
        saved = str(number)
        losses = losses + result["losses"]
        norms = norms + result["norms"]
    assert_agrees([{"losses": losses, "norms": norms}], tmp_path / saved, recipe)
