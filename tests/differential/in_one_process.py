"""The oracle: one process that accumulates the same micro-batches, with none of Elastic's code."""

from collections.abc import Iterator

from tests.differential.draws import Draw
from tests.differential.loop import MAX_GRAD_NORM, Loop, Record, Runner, micro_batches
from tests.differential.program import SAMPLES, STEPS, Optimizer, build_program


class PlainRunner(Runner):
    def parallelize(self) -> None:
        pass

    def shard(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        return optimizers

    def steps(self) -> Iterator[tuple[int, list[int]]]:
        size = self.program.draw.global_batch
        for index in range(STEPS):
            yield index, [(index * size + offset) % SAMPLES for offset in range(size)]

    def forward_backward(self, samples: list[int]) -> float:
        loss = 0.0
        for batch, share in micro_batches(self.program, samples):
            loss += share * self.program.backward(batch, share)
        return loss

    def step_with_max_grad_norm(self, optimizers: list[Optimizer]) -> float:
        norm = self.program.clip_like_max_grad_norm(MAX_GRAD_NORM)
        for optimizer in optimizers:
            optimizer.step()
        return norm


def train(draw: Draw) -> Record:
    record = Record()
    Loop(PlainRunner(build_program(draw, rank=0)), record).run()
    return record
