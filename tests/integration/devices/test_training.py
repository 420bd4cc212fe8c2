"""On a device, every mesh computes what one plain process computes on the CPU."""

import pytest

from tests.integration.torch_jobs.ranks import assert_agrees
from tests.integration.torch_jobs.training import Recipe


@pytest.mark.long_except("dp=2")
@pytest.mark.parametrize("mesh", ["dp=2", "sharding=2", "tp=2", "sp=2", "pp=2", "ep=2"])
def test_each_axis(ranks_for, tmp_path, mesh):
    recipe = Recipe("mixtral" if "ep" in mesh else "llama", steps=3)
    job = ranks_for(mesh)

    results = job.ask(f"on_mesh({mesh!r}, {recipe!r}, 'end')")

    assert job.ask("str(elastic.init().device)") == ["strict:0", "strict:1"]
    assert_agrees(results, tmp_path / "end", recipe)
