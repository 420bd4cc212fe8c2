import pytest

from tests.integration.devices import ranks
from tests.integration.torch_jobs.ranks import size_of
from tests.support.puppet_job import KeptJobs


@pytest.fixture(scope="package")
def _jobs_of_module(tmp_path_factory):
    """The whole folder shares them."""
    with KeptJobs(lambda: tmp_path_factory.mktemp("jobs")) as jobs:
        yield jobs


@pytest.fixture
def ranks_for(kept_jobs, tmp_path):
    """Returns ranks on the strict device, as many as the mesh needs."""

    def find(mesh, backend="grpc"):
        job = kept_jobs.get(ranks.start, size_of(mesh), backend)
        job.run(f"os.chdir({str(tmp_path)!r})")
        return job

    return find
