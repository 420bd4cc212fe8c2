"""A fleet model goes on the same after a load on another `mp` degree, or the load is refused."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from elastic.checkpoint import CheckpointError, load, save
from tests.integration.paddle_jobs import forked_ranks
from tests.integration.paddle_jobs.fused_cases import KINDS, PLAIN
from tests.integration.paddle_jobs.test_layouts import PRELUDE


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


def save_as_released(job, path, kind):
    """Writes the shards end to end, and nothing about their parts."""
    as_plain = dict.fromkeys(["columns.0", "columns.1", "columns.2", "out"], (1,))
    expected = saved(job, path, kind, 2, as_plain)
    index = Path(path, "index.json")
    _, rest = re.sub(rb',"parts":\[\d+\],"fused":true', b"", index.read_bytes()).split(b",", 1)
    index.write_bytes(b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(rest).encode(), rest))
    return expected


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


@pytest.mark.parametrize(("kind", "fits_plain"), [("q, k and v", True), ("q and kv", False)])
def test_a_released_checkpoint_loads_into_a_model_that_shows_its_parts(job, path, kind, fits_plain):
    expected = save_as_released(job, path, kind)

    for ways in (1, 2, 4):
        assert loaded(job, path, kind, ways) == expected
    if fits_plain:
        assert loaded(job, path, kind, PLAIN) == expected
    else:
        assert "fused_parts={" in loaded(job, path, kind, PLAIN)


def test_a_released_checkpoint_is_read_whole_only_with_its_parts(job, path):
    expected = save_as_released(job, path, "q and kv")

    with pytest.raises(CheckpointError, match="fused_parts="):
        load(path)
    with pytest.raises(CheckpointError, match="fused_parts="):
        load(path, into={"model": None, "optimizer": None})
    with pytest.raises(CheckpointError, match="1', which names no layer"):
        load(path, fused_parts={"colums.1": (1, 1), "*": (1,)})
    with pytest.raises(CheckpointError, match="do not divide"):
        load(path, fused_parts={"*": (1, 1, 1)})
    save(load(path, fused_parts={"columns.1": (1, 1), "*": (1,)}), whole := f"{path}-whole")
    assert loaded(job, whole, "q and kv", PLAIN) == expected


def test_a_released_checkpoint_is_converted_only_with_its_parts(job, path):
    expected = save_as_released(job, path, "q and kv")
    command = ["convert", path, converted := f"{path}-converted", "--to", "elastic"]

    refused = elastic_ckpt(*command)
    done = elastic_ckpt(*command, "--fused-parts", "columns.1=1,1", "--fused-parts", "*=1")

    assert refused.returncode == 2 and "--fused-parts" in refused.stderr
    assert done.returncode == 0, done.stderr
    for ways in (4, PLAIN):
        assert loaded(job, converted, "q and kv", ways) == expected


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
