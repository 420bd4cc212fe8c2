"""Fleet's parallel layers and distributed tensors, in and out of checkpoints."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from elastic.checkpoint import load, save
from tests.integration.paddle_jobs import forked_ranks
from tests.integration.paddle_jobs.layout_cases import whole

PRELUDE = "from tests.integration.paddle_jobs.layout_cases import *; start_fleet()"


@pytest.fixture
def job(kept_jobs):
    return kept_jobs.get(forked_ranks.start, PRELUDE)


@pytest.mark.parametrize(
    ("shape", "mesh", "placements"),
    [
        ((8, 3), "line", "Shard(0)"),
        ((2, 7), "line", "Shard(1)"),
        ((4, 6), "square", "Replicate(), Replicate()"),
        ((5, 6), "square", "Shard(1), Shard(0)"),
        ((4, 6), "turned", "Replicate(), Shard(1)"),
        ((8, 2), "square", "Shard(0, shard_order=0), Shard(0, shard_order=1)"),
        ((8, 2), "square", "Shard(0, shard_order=1), Shard(0, shard_order=0)"),
        ((8, 2), "square", "Shard(0, split_factor=2), Replicate()"),
        ((), "line", "Replicate()"),
        ((4, 6), "square", "Partial(), Shard(1)"),
        ((4, 6), "half", "Shard(1)"),
    ],
)
def test_a_distributed_tensor_is_saved_whole_and_loaded_as_paddle_cuts_it(
    job, tmp_path, shape, mesh, placements
):
    given = f"{str(tmp_path / 'saved')!r}, {shape}, {mesh!r}, [{placements}]"

    assert job.ask(f"save_distributed({given})") == [None] * 4

    np.testing.assert_array_equal(load(tmp_path / "saved")["it"], whole(shape))
    assert job.ask(f"loads_as_paddle_cuts({given})") == [True] * 4


def test_a_partial_maximum_is_refused(job, tmp_path):
    placements = "[Partial(dist.ReduceType.kRedMax)]"

    for error in job.ask(f"save_distributed({str(tmp_path / 'x')!r}, (2,), 'line', {placements})"):
        assert "reshard it first" in error


@pytest.mark.parametrize(("is_own_group", "ways"), [(False, 2), (True, 4)])
def test_fleets_layers_hold_their_part_of_the_whole(job, tmp_path, is_own_group, ways):
    # Each parameter's shape, and the dimension that Paddle's docs say is cut.
    cuts = {
        "0.weight": ((8, 4), 0),
        "1.weight": ((4, 12), 1),
        "1.bias": ((12,), 0),
        "2.weight": ((12, 3), 0),
        "2.bias": ((3,), None),
    }
    source = str(tmp_path / "source")
    target = str(tmp_path / "target")
    save({"model": {name: whole(shape) for name, (shape, _) in cuts.items()}}, source)

    held = job.ask(f"reload_layers({source!r}, {target!r}, {is_own_group})")

    for name, (shape, dim) in cuts.items():
        parts = [whole(shape)] * ways if dim is None else np.split(whole(shape), ways, dim)
        assert [shards[name] for shards in held] == [
            parts[rank % ways].tolist() for rank in range(4)
        ]
        np.testing.assert_array_equal(load(target)["model"][name], whole(shape))


def test_a_cut_parameter_that_does_not_say_how_is_refused(job, tmp_path):
    for error in job.ask(f"save_without_split_axis({str(tmp_path / 'x')!r})"):
        assert "is_distributed and no split_axis" in error


def output_of(terms, ways):
    return pytest.approx(np.sum(terms[:ways], axis=0), abs=1e-5)


@pytest.mark.parametrize(
    ("saved_ways", "saved_parts", "ways", "parts"),
    [
        (2, None, 2, None),
        (2, None, 4, (1, 1)),
        (4, None, 2, (1, 1)),
        (1, None, 2, (1, 1)),
        (2, (1, 1), 4, (1, 1)),
        (2, (1, 1), 1, None),
    ],
)
def test_a_fused_column_gives_the_same_output_after_a_load(
    job, tmp_path, saved_ways, saved_parts, ways, parts
):
    path = str(tmp_path / "saved")
    before = job.ask(f"save_gated({path!r}, {saved_ways}, {saved_parts})")

    after = job.ask(f"load_gated({path!r}, {ways}, {parts})")

    assert np.sum(after[:ways], axis=0) == output_of(before, saved_ways)


@pytest.mark.parametrize(
    ("saved_ways", "as_state_dict", "ways"),
    [(2, False, 4), (2, False, 1), (1, False, 2), (2, True, 1)],
)
def test_a_fused_column_of_unknown_parts_is_refused_on_another_degree(
    job, tmp_path, saved_ways, as_state_dict, ways
):
    path = str(tmp_path / "saved")
    job.ask(f"save_gated({path!r}, {saved_ways}, as_state_dict={as_state_dict})")

    for error in job.ask(f"load_gated({path!r}, {ways})"):
        assert ("fused_parts={" if ways == 1 else "Set fused_parts") in error


def test_a_fused_column_loads_from_a_release_that_did_not_mark_it(job, tmp_path):
    path = str(tmp_path / "saved")
    before = job.ask(f"save_gated({path!r}, 2)")
    index = tmp_path / "saved" / "index.json"
    _, rest = index.read_bytes().replace(b',"fused":true', b"").split(b",", 1)
    index.write_bytes(b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(rest).encode(), rest))

    assert job.ask(f"load_gated({path!r}, 2)") == before
    assert all("Set fused_parts" in error for error in job.ask(f"load_gated({path!r}, 4)"))
    assert np.sum(job.ask(f"load_gated({path!r}, 4, (1, 1))"), axis=0) == output_of(before, 2)


def test_a_fused_column_is_converted_and_gathered_only_with_its_parts(job, tmp_path):
    path = str(tmp_path / "saved")
    before = job.ask(f"save_gated({path!r}, 2)")
    program = Path(sys.executable).with_name("elastic-ckpt")

    subprocess.run([program, "reshard", "--mesh", "tp=4", path, f"{path}-4"], check=True)
    for source in (path, f"{path}-4"):
        command = [program, "convert", "--to", "safetensors", source, tmp_path / "out"]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode == 2
        assert b"--fused-parts" in done.stderr
    assert job.ask(f"load_gated('{path}-4', 2)") == before
    assert all("Set fused_parts" in error for error in job.ask(f"load_gated('{path}-4', 4)"))
    assert all("Set fused_parts" in error for error in job.ask(f"gather_gated({path!r}, None)"))
    assert job.ask(f"gather_gated({path!r}, (1, 1))")[0] == output_of(before, 2)


def test_fleets_tracked_generators_resume_unless_the_rank_has_another_seed(job):
    assert job.ask("restores_fleets_own_generator()") == [True] * 4
    for undisturbed, resumed in job.ask("draws_across_a_restart(seed_after=7)"):
        assert resumed == undisturbed
    for undisturbed, resumed in job.ask("draws_across_a_restart(seed_after=8)"):
        assert resumed != undisturbed
    draws, *of_others = job.ask("draws_after_two_restarts()")
    at_step_0, reseeded, undisturbed, resumed = draws
    assert reseeded != at_step_0
    assert resumed == undisturbed
    assert of_others == [draws] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("axis", "key", "shape"), [("mp", "1.weight", [4, 12]), ("pp", "3.weight", [3, 3])]
)
def test_one_rank_cannot_save_its_part_of_fleets_model(kept_jobs, tmp_path, axis, key, shape):
    ranks = kept_jobs.get(forked_ranks.start, PRELUDE.replace("()", f"({axis!r})"))

    (refusals, shapes), *_ = ranks.ask(f"saves_fleets_model({str(tmp_path)!r}, {axis == 'pp'})")

    assert len(refusals) == 2
    assert all("job.full_state_dict(model)" in refusal for refusal in refusals)
    assert shapes[key] == shape
    assert not (tmp_path / "model.pdparams").exists()
