"""Real ranks that all run what the test sends, and a way to share them between tests."""

import contextlib
from pathlib import Path

from tests.support.cluster import Cluster


class PuppetJob:
    """`script` ends by running the puppet. `prelude` may import from `tests`."""

    def __init__(self, cluster, script, prelude, *flags, **options):
        name = f"job-{len(cluster.nodes)}"
        job = f"{cluster.folder}/{name}"
        path = cluster.write(f"{name}.py", script)
        self.node = cluster.launch(*flags, f"--rdzv-id={job}", path, **options)
        self.workers = cluster.wait_for_generation(1, job, self.node).workers
        self.run(f"sys.path.insert(0, {str(Path(__file__).parents[2])!r})")
        self.run(prelude)
        # Each model that joins a mesh has the collector's objects searched, and these make many.
        self.run("import gc; gc.freeze()")

    def run(self, code):
        for worker in self.workers:
            worker.do(code)

    def ask(self, expression, ranks=None):
        asked = [worker for worker in self.workers if ranks is None or worker.rank in ranks]
        for worker in asked:
            worker.do(f"report({expression})")
        return [worker.next_report() for worker in asked]


class KeptJobs(contextlib.AbstractContextManager):
    """Starting torch takes longer than most tests do, so those of a module share their jobs."""

    def __init__(self, make_folder):
        self._make_folder = make_folder
        self._cluster = None
        self._jobs = {}

    def __exit__(self, *error):
        self.end()

    def get(self, start, *arguments):
        """What `start(cluster, *arguments)` has returned."""
        self._cluster = self._cluster or Cluster(self._make_folder())
        if (key := (start, *arguments)) not in self._jobs:
            self._jobs[key] = start(self._cluster, *arguments)
        return self._jobs[key]

    def end(self):
        cluster = self._cluster
        self._cluster = None
        self._jobs = {}
        if cluster:
            cluster.close()
