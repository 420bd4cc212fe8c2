"""Long-lived ranks that run one draw after another, and are restarted when out of step."""

import contextlib
import dataclasses
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from tests.differential import in_one_process
from tests.differential.draws import Draw
from tests.differential.loop import Record
from tests.differential.verdicts import Outcome, RankResult, Verdict, judge
from tests.support.cluster import DEADLINE, PUPPET, Cluster
from tests.support.puppet_job import PuppetJob

# The launcher imports these once, and forks the ranks.
_IMPORTS = {"torch": "torch, torch._dynamo, torch.distributed.fsdp", "paddle": "paddle"}
_SCRIPT = """
    import runpy
    import {imports}
    import elastic

    runpy.run_path({puppet!r})
"""
_PRELUDE = """
    from tests.differential import on_mesh, {framework}_program
    from tests.differential.draws import Draw
"""
# How long the others get once a rank has raised. They may be waiting for it.
_SECONDS_AFTER_ERROR = 2.0


class Ranks(contextlib.AbstractContextManager["Ranks"]):
    """Keeps one job, of the framework and size that the last draw needed."""

    def __init__(self, make_folder: Callable[[], Path], deadline: float = DEADLINE) -> None:
        self._make_folder = make_folder
        self._deadline = deadline
        self._cluster: Cluster | None = None
        self._kind: tuple[str, int] | None = None
        # That of the ranks' `elastic.init`, if the next draw can use it too.
        self._mesh: str | None = None

    def __exit__(self, *error: object) -> None:
        self._end()

    def check(self, draw: Draw) -> Verdict:
        """Trains the draw in this process and on its mesh, and compares."""
        try:
            expected = in_one_process.train(draw)
        except Exception as error:
            summary = " ".join(repr(error).split())
            return Verdict(Outcome.PLAIN_RAISES, summary, traceback.format_exc())

        job = self._job_for(draw)
        needs_new_job = draw.mesh != self._mesh
        job.run(f"report(on_mesh.train({draw!r}, {needs_new_job}, {self._deadline}))")
        results = self._collect(job)
        verdict = judge(draw, expected, results)
        if verdict.is_failure and len(results) < draw.world_size:
            # Only the log says where the silent ranks hang, or why they have died.
            details = f"{verdict.details}\n{job.node.output[-12000:]}"
            verdict = dataclasses.replace(verdict, details=details)

        endings = {(result.refusal, result.error) for result in results.values()}
        if len(results) < draw.world_size or len(endings) > 1:
            self._end()
        else:
            # An error that all ranks raise may still leave calls of Elastic's groups unfinished.
            self._mesh = draw.mesh if endings == {(None, None)} else None
        return verdict

    def _job_for(self, draw: Draw) -> PuppetJob:
        kind = draw.framework, draw.world_size
        if kind != self._kind:
            self._end()
            self._cluster = Cluster(self._make_folder())
            try:
                self._job = PuppetJob(
                    self._cluster,
                    _SCRIPT.format(imports=_IMPORTS[draw.framework], puppet=PUPPET),
                    _PRELUDE.format(framework=draw.framework),
                    f"--nproc-per-node={draw.world_size}",
                    env={"OMP_NUM_THREADS": "1"},
                )
            except AssertionError as error:
                # `_end` hides the log, which alone says why a job has not started.
                error.add_note(self._cluster.nodes[0].output)
                raise
            # So that the imports do not count against a draw's deadline.
            self._job.ask("'ready'")
            self._kind = kind
        return self._job

    def _collect(self, job: PuppetJob) -> dict[int, RankResult]:
        """By rank, from those that answer in time."""
        assert self._cluster is not None
        results: dict[int, RankResult] = {}
        end = time.monotonic() + self._deadline
        while len(results) < len(job.workers) and time.monotonic() < end:
            for worker, report in self._cluster.take_reports(timeout=0.2):
                record = Record(**report.pop("record"))
                results[worker.rank] = RankResult(record, **report)
            has_raised = any(result.traceback for result in results.values())
            if has_raised or any(worker.has_hung_up for worker in job.workers):
                end = min(end, time.monotonic() + _SECONDS_AFTER_ERROR)
        return dict(sorted(results.items()))

    def _end(self) -> None:
        cluster = self._cluster
        self._cluster = None
        self._kind = None
        self._mesh = None
        if cluster is not None:
            # It prints the launcher's log. A verdict has what matters of that.
            with contextlib.redirect_stdout(None):
                cluster.close()


def grouped_by_mesh(draws: Iterable[Draw]) -> list[Draw]:
    """In the order that starts the fewest ranks and jobs."""
    return sorted(draws, key=lambda draw: (draw.framework, draw.world_size, draw.mesh, draw.seed))
