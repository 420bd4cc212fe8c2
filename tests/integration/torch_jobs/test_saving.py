"""A cut model's whole state dict, and the refusal to save one rank's part as if it were that."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from elastic.checkpoint import load
from tests.integration.torch_jobs import saving

FSDP = {"shard_parameters": True}
ELASTIC_CKPT = Path(sys.executable).with_name("elastic-ckpt")


@pytest.fixture
def call(ranks_for):
    def on_all_ranks(function, mesh, *arguments, **options):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import saving")
        return ranks.ask(f"saving.{function}({mesh!r}, *{arguments}, **{options})")

    return on_all_ranks


@pytest.mark.parametrize(
    "mesh, family, options",
    [
        ("dp=2", "own", {}),
        ("pp=2,tp=2", "own", {}),
        ("sharding=2,tp=2", "own", FSDP),
        ("pp=2", "llama", {}),
        ("dp=2,ep=2,pp=2", "mixtral", {}),
        ("sharding=4,ep=2", "mixtral", FSDP),
    ],
)
def test_the_whole_state_dict_comes_out_and_goes_in(call, mesh, family, options):
    call("gathers_and_loads_the_whole", mesh, family, **options)


@pytest.mark.parametrize(
    "mesh, wrapper", [("dp=2", "ddp"), ("sharding=2", "fsdp"), ("pp=2", "checkpoint and compile")]
)
@pytest.mark.long_except("sharding=2-fsdp")
def test_wrappers_leave_no_trace_in_it(call, mesh, wrapper):
    call("gathers_through_wrappers", mesh, wrapper)


@pytest.mark.parametrize(
    "mesh, has_adapter, options",
    [("pp=2", False, {}), ("tp=2", False, {}), ("pp=2", True, {}), ("sharding=2", True, FSDP)],
)
def test_save_pretrained_takes_it(call, tmp_path, mesh, has_adapter, options):
    refusals = call("saves_pretrained", mesh, has_adapter, **options)

    name = "adapter_model.safetensors" if has_adapter else "model.safetensors"
    saving.assert_same(load_file(tmp_path / "ours" / name), load_file(tmp_path / "theirs" / name))
    assert all("only this rank's part" in refusal for refusal in refusals)


def assert_whole(path):
    expected = saving.tensors_of(saving.build())
    saving.assert_same(torch.load(path), expected)


@pytest.mark.parametrize(
    "mesh, ways, options",
    [
        ("pp=2", list(saving.WAYS_TO_SAVE), {}),
        ("tp=2", list(saving.WAYS_TO_SAVE), {}),
        ("sharding=2", ["plain", "copied", "safetensors"], FSDP),
        ("dp=2,ep=2", ["plain"], {}),
    ],
)
@pytest.mark.long_except("pp=2-ways0-options0")
def test_one_rank_cannot_save_its_shard_and_loses_nothing(call, tmp_path, mesh, ways, options):
    (tmp_path / "model.pt").write_text("an earlier model")

    refusals, _ = call("saves_on_rank_0", mesh, ways, **options)

    for way, refusal in zip(ways, refusals, strict=True):
        assert refusal and "job.full_state_dict(model)" in refusal, way
        assert_whole(refusal.rpartition(" wrote ")[2].removesuffix("."))
    assert (tmp_path / "model.pt").read_text() == "an earlier model"


def test_a_whole_model_is_not_taken_for_a_shard_of_another(call, tmp_path):
    refusal, _ = call("saves_a_student_like_the_teachers_first_stage", "pp=2")

    assert "job.full_state_dict(model)" in refusal
    assert len(torch.load(tmp_path / "student.pt")["student"]) == 4
    assert len(torch.load(tmp_path / "converted.pt")) == 4


def test_the_scripts_own_fsdp_is_guarded_too(call, tmp_path):
    refusal, _ = call("saves_own_fsdp_on_rank_0", "dp=2")

    assert "job.full_state_dict(model)" in refusal
    assert_whole(tmp_path / "model.whole.pt")


def test_a_rank_that_gathers_alone_is_told_who_is_missing(call, tmp_path):
    refusal, _ = call("calls_full_state_dict_on_rank_0", "tp=2")

    assert "rank 0 called job.full_state_dict(model), and rank 1 did not" in refusal
    assert_whole(tmp_path / "model.whole.pt")


def test_where_no_weight_is_sharded_one_rank_may_gather_alone(call):
    assert call("calls_full_state_dict_on_rank_0", "dp=2") == [None, None]


@pytest.mark.parametrize("mesh, options", [("pp=2", {}), ("tp=2", {}), ("sharding=2", FSDP)])
def test_the_local_state_dict_still_serves_all_ranks_together(call, tmp_path, mesh, options):
    refusals = call("keeps_what_is_right_working", mesh, **options)

    assert all("job.full_state_dict(model)" in refusal for refusal in refusals)
    assert not (tmp_path / "one-file.pt").exists()


@pytest.mark.long
def test_the_ranks_of_one_replica_may_each_save_their_shard(call, tmp_path):
    call("saves_on_one_replica", "dp=2,pp=2")

    first, second = (torch.load(tmp_path / f"stage-{n}.pt", weights_only=False) for n in (0, 1))
    assert (first | second).keys() == saving.build().state_dict().keys()


@pytest.mark.parametrize(
    "mesh, kind, sharded",
    [
        ("sharding=2", "Adafactor", True),
        ("dp=2", "zero", False),
        ("pp=2", "AdamW", False),
        ("tp=2", "AdamW", False),
    ],
)
def test_half_of_an_optimizer_is_never_saved_as_the_whole(call, mesh, kind, sharded):
    first, second = call("saves_optimizer", mesh, kind, sharded)

    assert "alone=True would save only this rank's part" in first["alone"]
    assert kind == "zero" or "only this rank's part of the optimizer's state" in first["file"]
    assert all("whose state lacks it" in found["lacking"] for found in (first, second))


@pytest.mark.parametrize("mesh, sharded", [("pp=2", False), ("tp=2", True), ("sharding=2", True)])
def test_being_ready_to_save_a_model_does_not_keep_it_alive(call, mesh, sharded):
    assert all(call("is_freed_once_deleted", mesh, sharded))


SAVES_AFTER_THE_LOOP = """
import torch
import elastic

def main():
    job = elastic.init()
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(1200, 1200), torch.nn.Linear(1200, 1200))
    model = elastic.parallelize(layers, job.mesh, plan={"*": "layer"})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in job.steps(1, dataset=torch.ones(1, 1200), global_batch=1, micro_batch=1):
        step.forward_backward(model, lambda output, _: output.mean())
        optimizer.step()
    if job.rank == 0:
        job.mesh.backend.store.wait(["collected"])
        torch.save(model.state_dict(), "model.pt")

main()
import gc; gc.collect()
elastic.init().mesh.backend.store.set("collected", "")
"""


def test_the_weights_are_saved_from_ranks_whose_script_has_ended(cluster):
    script = cluster.write("train.py", SAVES_AFTER_THE_LOOP)

    node = cluster.run("--nproc-per-node", 2, "--mesh", "pp=2", script, code=1)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1200, 1200), torch.nn.Linear(1200, 1200))
    model(torch.ones(1, 1200)).mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    whole = cluster.folder / "model.whole.pt"
    assert f"wrote {whole}" in node.stderr
    torch.testing.assert_close(torch.load(whole), model.state_dict())


@pytest.mark.long
@pytest.mark.parametrize("leave", ["sys.exit(7)", "1 / 0", "raise SystemExit(7)"])
def test_a_rank_that_fails_does_not_wait_to_be_asked_for_its_weights(cluster, leave):
    script = f"""
        import sys, threading, torch, elastic
        job = elastic.init()
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        elastic.parallelize(layers, job.mesh, plan={{"*": "layer"}})
        if job.rank == 0:
            threading.Event().wait()
        {leave}
    """
    flags = ("--nproc-per-node", 2, "--mesh", "pp=2")
    node = cluster.run(*flags, cluster.write("train.py", script), code=1)
    assert "rank 1" in node.stderr


@pytest.mark.long
@pytest.mark.parametrize("ending, has_returned", [("pass", True), ("raise SystemExit(1)", False)])
def test_an_exit_handler_can_tell_how_a_plain_script_has_ended(ending, has_returned):
    script = (
        "import atexit; from elastic.runtime import script_exit\n"
        "atexit.register(lambda ending: print(ending.is_success), script_exit.watch())\n"
    )
    done = subprocess.run([sys.executable, "-c", script + ending], capture_output=True, text=True)
    assert done.stdout == f"{has_returned}\n"


def save_numbered(folder, family, keeps_frozen):
    """Returns each parameter's second moment, by name."""
    model = saving.partly_frozen(family)
    optimizer = saving.grouped(model, keeps_frozen)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight) if weight.requires_grad else None
    optimizer.step()
    optimizer.param_groups[1]["lr"] = 0.25
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "a.pt")
    convert = [ELASTIC_CKPT, "convert", folder / "a.pt", folder / "converted", "--to", "elastic"]
    subprocess.run(convert, check=True, capture_output=True)
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    return {name: optimizer.state[weight]["exp_avg_sq"] for name, weight in trained}


@pytest.mark.parametrize(
    "mesh, family, sharded, keeps_frozen",
    [
        ("dp=2", "llama", False, True),
        ("pp=2,tp=2", "llama", False, False),
        ("pp=2,sharding=2,ep=2", "mixtral", True, True),
    ],
)
def test_a_numbered_optimizer_gets_its_moments(call, tmp_path, mesh, family, sharded, keeps_frozen):
    expected = save_numbered(tmp_path, family, keeps_frozen)

    assert not any(call("resumes_numbered", mesh, family, sharded))

    resumed = load(tmp_path / "resumed")["optimizer"]
    assert resumed["state"].keys() == expected.keys()
    for name, moment in expected.items():
        np.testing.assert_array_equal(resumed["state"][name]["exp_avg_sq"], moment)
    assert resumed["param_groups"][1]["lr"] == 0.25


def test_numbers_that_the_stages_cannot_place_are_refused(call, tmp_path):
    save_numbered(tmp_path, "llama", keeps_frozen=True)

    for refusal in call("resumes_numbered", "pp=2", "llama", False, reverse=True):
        assert "Load it in one process" in refusal
