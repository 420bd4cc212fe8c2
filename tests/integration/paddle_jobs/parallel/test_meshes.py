"""Every mesh computes what one process computes: AdamW steps, with clipping and padding."""

import itertools
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.integration.paddle_jobs.parallel.ranks import assert_agrees, size_of
from tests.integration.paddle_jobs.parallel.training import Recipe

EXAMPLE = Path(__file__).parents[4] / "examples" / "paddle_llama.py"
AXES = ("dp", "sharding", "tp", "sp", "pp", "ep")
PAIRS = [",".join(f"{axis}=2" for axis in pair) for pair in itertools.combinations(AXES, 2)]
MESHES = [f"{axis}=2" for axis in AXES] + PAIRS + ["pp=2,sharding=2,tp=2"]
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4}
# The example as it is, but that four ranks go no further than step 4.
GATED = f"""
    import os, runpy, sys
    import paddle
    import elastic

    def gate(line):
        print(line, flush=True)
        if os.environ["WORLD_SIZE"] == "4" and line.startswith("step 4 "):
            open("gate").read()

    sys.path.insert(0, {str(EXAMPLE.parent)!r})
    runpy.run_path({str(EXAMPLE)!r}, {{"print": gate}})
"""


def losses_in(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  loss (\S+)", text)}


def train(ranks_for, folder, mesh, recipe, backend="grpc", tolerance=1e-4, **options):
    results = ranks_for(mesh, backend).ask(f"on_mesh({mesh!r}, {recipe!r}, 'end', **{options})")
    assert_agrees(results, folder / "end", recipe, tolerance)


@pytest.mark.long
@pytest.mark.parametrize(
    "mesh, backend", [(mesh, "grpc") for mesh in MESHES] + [(mesh, "gloo") for mesh in MESHES[:6]]
)
def test_twenty_steps_on_each_axis_and_each_pair(ranks_for, tmp_path, mesh, backend):
    train(
        ranks_for,
        tmp_path,
        mesh,
        Recipe("llama", EXPERTS if "ep" in mesh else TIED, steps=20),
        backend,
    )


@pytest.mark.long_except("tp=2,pp=2")
@pytest.mark.parametrize("mesh", ["tp=2,pp=2", "tp=2,sp=2", "sharding=2,sp=2", "sp=4"])
def test_a_llama_needs_no_plan(ranks_for, tmp_path, mesh):
    train(ranks_for, tmp_path, mesh, Recipe("llama", TIED))


@pytest.mark.long_except("tp=2,sp=2", "pp=2,sharding=2,ep=2")
@pytest.mark.parametrize(
    "mesh", ["tp=2,sp=2", "pp=2,sharding=2,ep=2", "dp=2,tp=2,ep=2", "pp=2,sp=2", "tp=4", "pp=3"]
)
def test_a_users_own_layer_agrees_to_the_last_digits(ranks_for, tmp_path, mesh):
    train(ranks_for, tmp_path, mesh, Recipe("own", dtype="float64"), tolerance=1e-9, stage=1)


@pytest.mark.long
def test_a_layer_that_is_used_twice_is_sharded_once(ranks_for, tmp_path):
    train(ranks_for, tmp_path, "dp=2,tp=2,ep=2", Recipe("own", {"layers": 1, "repeats": 2}))


@pytest.mark.long
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("mesh", ["pp=2,tp=2", "pp=2,sp=2", "dp=2,pp=2,ep=2"])
def test_an_ordinary_loss_and_recomputed_activations(ranks_for, tmp_path, mesh, reentrant):
    recipe = Recipe("own", {"reentrant": reentrant}, steps=2, ordinary_loss=True)
    train(ranks_for, tmp_path, mesh, recipe)


@pytest.mark.long_except("sharding=4,ep=4")
@pytest.mark.parametrize("mesh", ["pp=4", "sharding=4,ep=4"])
def test_fewer_micro_batches_than_stages_or_ranks(ranks_for, tmp_path, mesh):
    settings = EXPERTS | {"num_hidden_layers": 4}
    train(
        ranks_for, tmp_path, mesh, Recipe("llama", settings, global_batch=5, micro_batch=3, steps=2)
    )


@pytest.mark.long_except("dp=2,pp=2,ep=2")
@pytest.mark.parametrize("mesh", ["dp=2,pp=2,ep=2", "dp=2,tp=2,ep=2"])
def test_training_the_experts_alone(ranks_for, tmp_path, mesh):
    """Only they train, so nothing that is sent to them in the first layer needs a gradient."""
    recipe = Recipe("llama", EXPERTS | {"initializer_range": 0.3}, steps=2, trained="*.experts.*")
    train(ranks_for, tmp_path, mesh, recipe)


@pytest.mark.long_except("experts-2")
@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("settings", [TIED, EXPERTS], ids=["dense", "experts"])
def test_training_goes_on_from_one_mesh_to_the_next(ranks_for, tmp_path, settings, steps):
    recipe = Recipe("llama", settings, steps=steps)
    ep = ",ep=2" * (settings == EXPERTS)
    meshes = [f"sharding=2,tp=2{ep}", f"pp=2,sharding=2{ep}", "tp=2,sp=2", f"sharding=4{ep}"]
    losses = []
    norms = []
    saved = None
    for number, mesh in enumerate(meshes[:steps], 1):
        so_far = replace(recipe, steps=number)
        call = f"on_mesh({mesh!r}, {so_far!r}, '{number}', {saved!r})"
        result = ranks_for(mesh).ask(call)[0]
        saved = str(number)
        losses = losses + result["losses"]
        norms = norms + result["norms"]
    assert_agrees([{"losses": losses, "norms": norms}], tmp_path / saved, recipe)


@pytest.mark.long
@pytest.mark.parametrize(
    "mesh, experts", [("pp=2,sharding=2,tp=2", 0), ("dp=2,sp=2", 0), ("sharding=4,ep=2", 4)]
)
def test_the_example_learns_real_text_as_it_does_in_one_process(cluster, mesh, experts):
    def losses(*flags, **how):
        script = (EXAMPLE, "--steps=30", f"--experts={experts}")
        node = cluster.launch(*flags, *script, env={"OMP_NUM_THREADS": "1"}, **how)
        assert node.process.wait(280) == node.wait() == 0
        return losses_in(node.stdout)

    alone = losses(program=[sys.executable])
    assert len(alone) == 30 and alone[29] < alone[0] - 1
    sharded = losses(f"--nproc-per-node={size_of(mesh)}", f"--mesh={mesh}")
    assert sharded == pytest.approx(alone, abs=1e-4)


@pytest.mark.long
def test_a_sharded_model_comes_back_from_memory_on_fewer_nodes(cluster):
    """Each node has two ranks. Losing one moves a stage's experts, and halves the sharding."""
    script = cluster.write("gated.py", GATED)
    arguments = ("--steps=8", "--experts=4")
    flags = ("--nproc-per-node=2", "--mesh=pp=2,sharding=auto,ep=auto", "--snapshot-every=1")
    os.mkfifo(cluster.folder / "gate")

    kept, lost = cluster.start(
        2, "1:2", *flags, script=(script, *arguments), conf="last_call_timeout=600"
    )
    cluster.wait_until(lambda: "step 4 " in kept.stdout + lost.stdout, "step 4")
    lost.kill()

    assert kept.wait() == 0 and "from memory" in kept.stderr
    expected = losses_in(cluster.run(EXAMPLE, *arguments, program=[sys.executable]).stdout)
    found = losses_in(lost.stdout + kept.stdout)
    assert len(expected) == 8 and found == pytest.approx(expected, abs=1e-4)
