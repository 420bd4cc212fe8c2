"""A fleet model goes on the same after a load on another `mp` degree, or the load is refused."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from elastic.checkpoint import CheckpointError, load, save
from tests.integration.paddle_jobs import forked_ranks
from tests.integration.paddle_jobs.fused_cases import KINDS, PLAIN
from tests.integration.paddle_jobs.test_layouts import PRELUDE

# By kind of block, what the first release's code has written of `fused_cases.save` on mp=2.
RELEASED = {
    kind: str(Path(__file__).parents[2] / "data" / "fleet-mp-2" / name)
    for kind, name in {"q, k and v": "plain", "q and kv": "q-and-kv", "rotary": "qkv"}.items()
}


@pytest.fixture
def job(kept_jobs):
    return kept_jobs.get(forked_ranks.start, PRELUDE)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "saved")


def ask(job, name, path, kind, ways, *more, **options):
    """Returns the block's output, or the refusal."""
    terms = job.ask(f"fused_cases.{name}(*{(path, kind, ways, *more)!r}, **{options!r})")
    if isinstance(terms[0], str):
        return terms[0]
    return np.sum(terms[: max(ways, 1)], axis=0).tolist()


def saved(job, *arguments):
    return pytest.approx(ask(job, "save", *arguments), abs=1e-4)


def loaded(job, *arguments, **options):
    return ask(job, "load", *arguments, **options)


def elastic_ckpt(*arguments):
    program = Path(sys.executable).with_name("elastic-ckpt")
    return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("kind", [*sorted(KINDS.keys() - {"joined"}), "rotary"])
def test_a_block_needs_no_declaration(job, path, kind):
    expected = saved(job, path, kind, 4)

    for ways in (2, PLAIN):
        assert loaded(job, path, kind, ways) == expected
    save(load(path), whole := f"{path}-whole")
    assert loaded(job, whole, kind, PLAIN) == expected


@pytest.mark.parametrize(
    ("kind", "declared"),
    [("joined", {"columns.0": (1, 1), "out": (1, 1)}), ("no row", {"both": (1, 1)})],
)
def test_what_a_trial_cannot_tell_fits_one_degree_until_it_is_declared(job, path, kind, declared):
    expected = saved(job, path, kind, 2)

    assert loaded(job, path, kind, 2) == expected
    assert "Set fused_parts" in loaded(job, path, kind, 4)
    assert "fused_parts={" in loaded(job, path, kind, PLAIN)
    assert loaded(job, path, kind, 4, declared) == expected
    assert loaded(job, path, kind, PLAIN, declared) == expected
    assert loaded(job, path, kind, 4, fused_parts=declared) == expected


def test_a_row_that_joins_its_input_is_refused_although_its_column_is_declared(job, path):
    saved(job, path, "joined", 2)

    assert "model/out.weight" in loaded(job, path, "joined", 4, {"columns.0": (1, 1)})


@pytest.mark.parametrize("kind", RELEASED)
def test_a_released_checkpoint_loads_into_a_model_that_shows_its_parts(job, path, kind):
    expected = saved(job, path, kind, 2)

    for ways in (1, 2, 4):
        assert loaded(job, RELEASED[kind], kind, ways) == expected
    if kind == "q, k and v":
        assert loaded(job, RELEASED[kind], kind, PLAIN) == expected
    else:
        assert "fused_parts={" in loaded(job, RELEASED[kind], kind, PLAIN)


def test_a_released_checkpoint_opens_and_converts_with_no_argument(job, path):
    expected = saved(job, path, kind := "q, k and v", 2)
    placeholders = {"model": None, "optimizer": None}

    save(load(RELEASED[kind]), whole := f"{path}-whole")
    load(RELEASED[kind], into=placeholders)
    done = elastic_ckpt("convert", RELEASED[kind], f"{path}.safetensors", "--to", "safetensors")

    assert loaded(job, whole, kind, PLAIN) == expected
    assert done.returncode == 0, done.stderr
    np.testing.assert_equal(load_file(f"{path}.safetensors"), dict(load(path)["model"]))
    assert placeholders["model"].keys() == load(path)["model"].keys()


def test_a_released_checkpoint_whose_widths_look_plain_is_not_opened_on_a_guess(job, path):
    saved(job, path, kind := "q and kv", 2)
    command = ["convert", RELEASED[kind], f"{path}.safetensors", "--to", "safetensors"]

    with pytest.raises(CheckpointError, match="fused_parts="):
        load(RELEASED[kind])
    with pytest.raises(CheckpointError, match="fused_parts="):
        load(RELEASED[kind], into={"model": None}, strict=False)
    refused = elastic_ckpt(*command)
    done = elastic_ckpt(*command, "--fused-parts", "columns.1=1,1")
    opened = load(RELEASED[kind], fused_parts={"columns.1": (1, 1)})

    assert refused.returncode == 2 and "--fused-parts" in refused.stderr
    assert done.returncode == 0, done.stderr
    np.testing.assert_equal(dict(opened["model"]), dict(load(path)["model"]))
    np.testing.assert_equal(load_file(f"{path}.safetensors"), dict(load(path)["model"]))


def test_a_released_column_that_is_wider_than_its_row_needs_its_parts(job, path):
    expected = saved(job, path, "rotary", 2)
    released = RELEASED["rotary"]
    command = ["convert", released, f"{path}.safetensors", "--to", "safetensors"]

    with pytest.raises(CheckpointError, match="fused_parts="):
        load(released)
    with pytest.raises(CheckpointError, match="fused_parts="):
        load(released, into={"optimizer": None}, strict=False)
    with pytest.raises(CheckpointError, match="'qvk', which names no layer"):
        load(released, fused_parts={"qvk": (1, 1, 1)})
    with pytest.raises(CheckpointError, match="do not divide"):
        load(released, fused_parts={"*": (1, 1, 1, 1, 1)})
    refused = elastic_ckpt(*command)
    done = elastic_ckpt(*command, "--fused-parts", "qkv=1,1,1")
    save(load(released, fused_parts={"qkv": (1, 1, 1)}), whole := f"{path}-whole")

    assert refused.returncode == 2 and "--fused-parts" in refused.stderr
    assert done.returncode == 0, done.stderr
    np.testing.assert_equal(load_file(f"{path}.safetensors"), dict(load(whole)["model"]))
    assert loaded(job, whole, "rotary", PLAIN) == expected


@pytest.mark.parametrize("kind", ["q and kv", "rotary"])
def test_a_resharded_checkpoint_keeps_the_order_in_which_fleet_wrote_it(job, path, kind):
    expected = saved(job, path, kind, 2)

    steps = [
        elastic_ckpt("reshard", RELEASED[kind], f"{path}-4", "--mesh", "tp=4,sharding=2"),
        elastic_ckpt("reshard", f"{path}-4", f"{path}-1", "--mesh", "dp=1"),
        elastic_ckpt("convert", f"{path}-1", f"{path}-copy", "--to", "elastic"),
    ]

    assert [step.stderr for step in steps if step.returncode] == []
    for ways in (2, 4):
        assert loaded(job, f"{path}-4", kind, ways) == expected
        assert loaded(job, f"{path}-copy", kind, ways) == expected
    assert "on mp=2" in loaded(job, f"{path}-copy", kind, PLAIN)


def test_a_plain_block_that_no_trial_can_run_needs_no_declaration(job, path):
    expected = saved(job, path, "needs a mask", 2)
    save(load(path), whole := f"{path}-whole")

    for source, ways in ((path, 2), (path, 4), (path, PLAIN), (whole, 2)):
        assert loaded(job, source, "needs a mask", ways) == expected


def test_hand_made_weights_fit_another_degree_if_they_are_plain_or_declared(job, path):
    plain = saved(job, f"{path}-plain", "hand-made mlp", 2)
    gated = saved(job, path, "hand-made gate_up", 2)

    assert loaded(job, f"{path}-plain", "hand-made mlp", PLAIN) == plain
    assert loaded(job, path, "hand-made gate_up", 2) == gated
    assert "fused_parts={" in loaded(job, path, "hand-made gate_up", PLAIN)
    assert loaded(job, path, "hand-made gate_up", PLAIN, {"up": (1, 1)}) == gated


def test_layers_of_one_kind_share_a_trial(job):
    (few, many), *_ = job.ask("[fused_cases.calls_in_a_trial(layers) for layers in (1, 12)]")

    assert 0 < few == many


def test_a_whole_tensor_is_sharded_by_parts_only_if_the_script_says_so(job, path):
    expected = saved(job, path, "q and kv", PLAIN)

    assert "Set fused_parts = (1, 1)" in loaded(job, path, "q and kv", 2)
    assert loaded(job, path, "q and kv", 2, {"columns.1": (1, 1)}) == expected


@pytest.mark.parametrize(("width", "gathers"), [(10, False), (4, True)])
def test_a_head_is_not_fused(job, path, width, gathers):
    job.ask(f"fused_cases.save_with_a_head({path!r}, {width}, {gathers})")

    assert load(path)["2.weight"].shape[1] == width


@pytest.mark.parametrize("communicates", [False, True])
def test_a_trial_leaves_no_trace_and_needs_no_other_rank(job, communicates):
    job.ask("fused_cases.group_of(2).nranks")

    assert job.ask(f"fused_cases.traces_of_a_trial({communicates})", ranks=[0]) == [[]]
