import pytest


@pytest.fixture
def ranks_for(kept_jobs, tmp_path):
    from tests.parallel import ranks

    def find(mesh, backend="grpc"):
        job = kept_jobs.get(ranks.start, ranks.size_of(mesh), backend)
        job.run(f"os.chdir({str(tmp_path)!r})")
        return job

    return find
