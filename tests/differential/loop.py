"""The training loop and its habits. The same lines run in one process and on a mesh."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from tests.differential.program import FROZEN_PART, Optimizer, Program, Tensor

# Each is below what the models give, and exact in float32, to which Paddle rounds some arguments.
MAX_GRAD_NORM = 0.125
_CLIPS = {"clip_2": (0.25, 2.0), "clip_1": (2.0, 1.0), "clip_inf": (0.03125, math.inf)}
_MAX_GRADIENT = 0.015625
_MAX_WEIGHT = 0.5


@dataclass
class Record:
    """What one process has seen."""

    # Losses and norms that every rank must have, by a description such as "loss of step 2".
    shared: dict[str, float] = field(default_factory=dict)
    # Those that only some ranks compute.
    partial: dict[str, float] = field(default_factory=dict)
    # This rank's elements of each parameter, before and after training.
    first_weights: dict[str, list[float]] = field(default_factory=dict)
    last_weights: dict[str, list[float]] = field(default_factory=dict)


class Runner(ABC):
    """The few lines in which a plain script and one for Elastic differ."""

    rank = 0
    data_rank = 0
    data_size = 1

    def __init__(self, program: Program) -> None:
        self.program = program

    @abstractmethod
    def parallelize(self) -> None: ...

    @abstractmethod
    def shard(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        """Returns those that the loop steps."""

    @abstractmethod
    def steps(self) -> Iterator[tuple[int, list[int]]]:
        """Yields each step's index and samples."""

    @abstractmethod
    def forward_backward(self, samples: list[int]) -> float: ...

    @abstractmethod
    def step_with_max_grad_norm(self, optimizers: list[Optimizer]) -> float:
        """Returns the norm before clipping."""


def micro_batches(program: Program, samples: list[int]) -> list[tuple[dict[str, Tensor], float]]:
    """Each with its share of the step's loss."""
    size = program.draw.micro_batch
    starts = range(0, len(samples), size)
    batches = [program.batch_of(samples[start : start + size]) for start in starts]
    total = sum(map(program.weight, batches))
    return [(batch, program.weight(batch) / total) for batch in batches]


class Loop:
    def __init__(self, runner: Runner, record: Record) -> None:
        """It fills `record` as it goes, so that a refusal leaves what came before."""
        self._runner = runner
        self._record = record
        self._program = runner.program
        self._draw = runner.program.draw
        self._optimizers: list[Optimizer] = []

    def run(self) -> None:
        program = self._program
        draw = self._draw
        self._runner.parallelize()
        self._record.first_weights = self._weights()
        self._optimizers = self._runner.shard(program.build_optimizers())
        program.build_schedulers(self._optimizers)

        period = 2 if draw.has("accumulate") else 1
        for index, samples in self._runner.steps():
            if draw.has("zero_first") and index % period == 0:
                program.zero_gradients(self._optimizers)
            if index == 2:
                self._change_what_trains()
            if draw.has("retry", "retry_on_one_rank") and index == 2:
                self._backward_with_retry(index, samples)
            else:
                self._backward(index, samples)
            if (index + 1) % period:
                continue
            self._change_gradients()
            self._read_gradients(index)
            self._clip(index)
            if not (draw.has("skip_step") and index == 1):
                self._step(index)
            # Always before the next pass: a ShardedOptimizer's step uses the gradients up.
            if not draw.has("zero_first"):
                program.zero_gradients(self._optimizers)
            self._change_weights()
        self._record.last_weights = self._weights()
        # Only passes that the job deals out, and that run to their end, are merged.
        if not draw.has("own_backward", "retry", "retry_on_one_rank"):
            self._record_statistics()

    def _record_statistics(self) -> None:
        for name, statistic in self._program.running_statistics():
            for index, value in enumerate(self._program.local_values(statistic)):
                self._record.partial[f"{name}[{index}]"] = value

    def _weights(self) -> dict[str, list[float]]:
        program = self._program
        return {name: program.local_values(tensor) for name, tensor in program.named_parameters()}

    def _change_what_trains(self) -> None:
        if self._draw.has("thaw_later"):
            for parameter in self._program.parameters(FROZEN_PART):
                self._program.set_trainable(parameter, True)
        if self._draw.has("freeze_later"):
            for parameter in self._program.parameters("blocks.first.down."):
                self._program.set_trainable(parameter, False)

    def _backward_with_retry(self, index: int, samples: list[int]) -> None:
        fault = self._program.fault
        fault.is_armed = self._draw.has("retry") or self._runner.data_rank == 0
        try:
            self._backward(index, samples)
        except self._program.BACKWARD_ERROR as error:
            if fault.MESSAGE not in str(error):
                raise
            self._record.partial["caught errors"] = 1
            self._program.zero_gradients(self._optimizers)
            self._backward(index, samples)

    def _backward(self, index: int, samples: list[int]) -> None:
        runner = self._runner
        if not self._draw.has("own_backward"):
            self._record.shared[f"loss of step {index}"] = runner.forward_backward(samples)
            return
        batches = micro_batches(self._program, samples)
        # All ranks call backward equally often, and their gradients are averaged, as in DDP.
        rounds = math.ceil(len(batches) / runner.data_size)
        for number in range(runner.data_rank, rounds * runner.data_size, runner.data_size):
            if number < len(batches):
                batch, share = batches[number]
                loss = self._program.backward(batch, share * runner.data_size)
                self._record.partial[f"loss {number} of step {index}"] = loss
            else:
                self._program.backward(batches[0][0], 0.0)

    def _change_gradients(self) -> None:
        if self._draw.has("scale_gradients"):
            self._scale_gradients(0.75)
        if self._draw.has("drop_gradients"):
            for parameter in self._program.parameters(("blocks.last.down.", "head.bias")):
                self._program.drop_gradient(parameter)

    def _read_gradients(self, index: int) -> None:
        draw = self._draw
        record = self._record
        if draw.has("norm_on_rank_0") and self._runner.rank == 0:
            (bias,) = self._program.parameters("blocks.first.up.bias")
            record.partial[f"norm on rank 0 in step {index}"] = bias.grad.norm().item()
        if draw.has("own_squares"):
            squares = sum(tensor.grad.pow(2).sum().item() for tensor in self._with_gradients())
            record.shared[f"squares of step {index}"] = squares

    def _clip(self, index: int) -> None:
        program = self._program
        draw = self._draw
        if draw.has("own_norm"):
            norms = [parameter.grad.norm().item() for parameter in self._with_gradients()]
            norm = math.hypot(*norms)
            self._scale_gradients(0.5 / max(norm, 0.5))
            # Only now, since what Python has made of the numbers shows no sooner than its use.
            self._record.shared[f"own norm of step {index}"] = norm
        for name, (most, order) in _CLIPS.items():
            if draw.has(name):
                norm = program.clip_norm(self._clipped_parameters(), most, order)
                self._record.shared[f"norm of order {order} in step {index}"] = norm
        if draw.has("clip_value"):
            program.clip_value(program.dense_parameters(), _MAX_GRADIENT)

    def _step(self, index: int) -> None:
        if self._draw.has("set_rate"):
            for optimizer in self._optimizers:
                self._program.set_rate(optimizer, 0.03125 / (index + 1))
        if self._draw.has("max_grad_norm"):
            norm = self._runner.step_with_max_grad_norm(self._optimizers)
            self._record.shared[f"grad_norm of step {index}"] = norm
        else:
            for optimizer in self._optimizers:
                optimizer.step()
        for scheduler in self._program.schedulers:
            scheduler.step()

    def _change_weights(self) -> None:
        for parameter in self._program.parameters():
            if self._draw.has("change_data"):
                self._program.clamp_weight(parameter, _MAX_WEIGHT)
            if self._draw.has("assign_data"):
                parameter.data = parameter.data * 0.875

    def _clipped_parameters(self) -> list[Tensor]:
        if not self._draw.has("clip_groups"):
            return self._program.dense_parameters()
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def _with_gradients(self) -> list[Tensor]:
        return [tensor for tensor in self._program.dense_parameters() if tensor.grad is not None]

    def _scale_gradients(self, factor: float) -> None:
        for parameter in self._with_gradients():
            self._program.scale_gradient(parameter, factor)
