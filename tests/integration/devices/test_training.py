"""On a device, every mesh computes what one plain process computes on the CPU."""

import pytest

from tests.integration.devices.axes import CASES, assert_trains_as_one_process


@pytest.mark.long_except("dp=2")
@pytest.mark.parametrize("case", CASES)
def test_each_axis(ranks_for, tmp_path, case):
    mesh, _ = CASES[case]
    job = ranks_for(mesh)

    assert_trains_as_one_process(job, case, tmp_path, oracle_device="cpu")

    devices = job.ask("str(elastic.init().device)")
    assert devices == [f"strict:{rank}" for rank in range(len(job.workers))]
