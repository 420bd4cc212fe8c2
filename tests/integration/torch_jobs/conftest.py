import itertools

import pytest

from tests.integration.torch_jobs import ranks
from tests.support.puppet_job import KeptJobs

_gloo_uses = itertools.count(1)


@pytest.fixture(scope="package")
def _jobs_of_module(tmp_path_factory):
    """The whole folder shares them."""
    with KeptJobs(lambda: tmp_path_factory.mktemp("jobs")) as jobs:
        yield jobs


@pytest.fixture
def ranks_for(kept_jobs, tmp_path):
    def find(mesh, backend="grpc"):
        # Each mesh leaves gloo groups behind, whose threads wake a hundred times a second.
        if backend == "gloo" and next(_gloo_uses) % 10 == 0:
            kept_jobs.end()
        job = kept_jobs.get(ranks.start, ranks.size_of(mesh), backend)
        job.run(f"os.chdir({str(tmp_path)!r})")
        return job

    return find
