"""What each rank runs for a draw."""

import faulthandler
import traceback
from collections.abc import Iterator
from typing import Any

import elastic
from elastic.runtime import job as job_module
from elastic.runtime.grad import buckets
from elastic.runtime.job import Job
from tests.differential.draws import Draw
from tests.differential.loop import MAX_GRAD_NORM, Loop, Record, Runner
from tests.differential.program import STEPS, Optimizer, Program, build_program, plan_of
from tests.support.cluster import DEADLINE

_USUAL_BUCKET = buckets.BUCKET_ELEMENTS
_SMALL_BUCKET = 150


class ElasticRunner(Runner):
    def __init__(self, program: Program, job: Job) -> None:
        super().__init__(program)
        self.rank = job.rank
        self.data_rank = job.mesh.data_rank
        self.data_size = job.mesh.data_size
        self._job = job

    def parallelize(self) -> None:
        draw = self.program.draw
        self.program.model = elastic.parallelize(
            self.program.model,
            self._job.mesh,
            plan=plan_of(draw),
            shard_parameters=draw.has("shard_parameters"),
        )

    def shard(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        draw = self.program.draw
        if not draw.stage:
            return optimizers
        most = MAX_GRAD_NORM if draw.has("max_grad_norm") else None
        model = self.program.model
        return [elastic.ShardedOptimizer(model, optimizers, stage=draw.stage, max_grad_norm=most)]

    def steps(self) -> Iterator[tuple[int, list[int]]]:
        for step in self._job.steps(
            STEPS,
            dataset=self.program.dataset,
            global_batch=self.program.draw.global_batch,
            micro_batch=self.program.draw.micro_batch,
            shuffle=False,
        ):
            self._step = step
            yield step.index, step.samples

    def forward_backward(self, samples: list[int]) -> float:
        program = self.program
        weight = program.weight if program.draw.has("token_weights") else None
        return float(self._step.forward_backward(program.model, program.loss, weight))

    def step_with_max_grad_norm(self, optimizers: list[Optimizer]) -> float:
        (sharded,) = optimizers
        sharded.step()
        return float(sharded.grad_norm)


def train(draw: Draw, needs_new_job: bool, deadline: float) -> dict[str, Any]:
    """Returns the fields of a `RankResult`."""
    # A little before the test gives up, so that the log shows where this rank hangs.
    faulthandler.dump_traceback_later(0.9 * deadline)
    record = Record()
    failure = {}
    try:
        if needs_new_job:
            _end_job()
        job = elastic.init(mesh=draw.mesh, framework=draw.framework, timeout=DEADLINE)
        buckets.BUCKET_ELEMENTS = _SMALL_BUCKET if draw.has("small_buckets") else _USUAL_BUCKET
        Loop(ElasticRunner(build_program(draw, job.rank), job), record).run()
    except elastic.TrainingError as error:
        failure = {"refusal": str(error), "traceback": traceback.format_exc()}
    except Exception as error:
        failure = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    finally:
        faulthandler.cancel_dump_traceback_later()
    return {"record": vars(record), **failure}


def _end_job() -> None:
    """Starting ranks is slow, so the same ones take one mesh after another."""
    if job_module._job:
        job_module._job.mesh.world.close()
        job_module._job = None
