"""Each axis computes what one plain process computes on the same device."""

import pytest

from tests.integration.devices.axes import CASES, assert_trains_as_one_process
from tests.integration.torch_jobs.ranks import PRELUDE, SCRIPT, size_of
from tests.support.puppet_job import PuppetJob


def start(cluster, size, backend, device):
    env = {"TEST_BACKEND": backend, "TEST_DEVICE": device}
    return PuppetJob(cluster, SCRIPT, PRELUDE, f"--nproc-per-node={size}", env=env)


@pytest.mark.parametrize("choice", ["library", "grpc"])
@pytest.mark.parametrize("case", CASES)
def test_training(hardware, kept_jobs, tmp_path, case, choice):
    mesh, _ = CASES[case]
    size = size_of(mesh)
    backend = hardware.backend(choice, size)
    ranks = kept_jobs.get(start, size, backend, hardware.device_for(size))

    assert_trains_as_one_process(ranks, case, tmp_path, oracle_device=hardware.kind)

    assert ranks.ask("elastic.init().device.type") == [hardware.kind] * size
