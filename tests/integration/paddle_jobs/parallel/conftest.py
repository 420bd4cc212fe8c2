import pytest

from tests.integration.paddle_jobs.parallel import ranks
from tests.support.puppet_job import KeptJobs


@pytest.fixture(scope="package")
def _jobs_of_module(tmp_path_factory):
    """The whole folder shares them."""
    with KeptJobs(lambda: tmp_path_factory.mktemp("jobs")) as jobs:
        yield jobs


@pytest.fixture
def ranks_for(kept_jobs, tmp_path):
    def find(mesh, backend="grpc"):
        job = kept_jobs.get(ranks.start, ranks.size_of(mesh), backend)
        job.run(f"os.chdir({str(tmp_path)!r})")
        return job

    return find
