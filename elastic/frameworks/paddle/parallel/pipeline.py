"""Running a stage on the 1F1B schedule, with micro-batches of any shapes.

Paddle's own schedule needs the model rewritten as a `PipelineLayer`, and fleet's groups.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.collectives.group import Group, Work
from elastic.frameworks.paddle.arrays import FROM_PADDLE, TO_PADDLE
from elastic.frameworks.paddle.parallel.stages import PaddleStage
from elastic.frameworks.paddle.training import nested, seeds
from elastic.frameworks.paddle.training.passes import Passes
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.order import derived
from elastic.runtime.parallel.stages import ONLY_A_STAGE, StageEnded

_DTYPES = list(TO_PADDLE.values())
# A dtype, a number of dimensions, and the nine that Paddle allows at most.
_HEADER = 11


class Pipeline:
    def __init__(self, stage: PaddleStage, mesh: JobMesh) -> None:
        self.stage, self._mesh, self._at = stage, mesh, mesh.coordinates["pp"]
        self._is_first, self._is_last = mesh.previous_stage is None, mesh.next_stage is None
        # A device's library takes a group's messages in order, so each direction has its own.
        ranks = mesh.world.ranks_along("pp")
        self._onward = mesh.world.group(ranks, "pp, forward")
        self._back = mesh.world.group(ranks, "pp, backward")

    def __deepcopy__(self, _: object) -> "Pipeline":
        return self

    def run(self, passes: Passes) -> None:
        rounds, under_way = len(passes.loaded), deque[_UnderWay]()
        ahead, returning = self._mesh.pp - 1 - self._at, list[Work]()
        for number in range(rounds + ahead):
            if number < rounds:
                under_way.append(self._forward(passes, number))
            if number >= ahead:
                earlier, returning = returning, self._backward(passes, under_way.popleft())
                _wait(earlier)
        _wait(returning)

    def call(self, model: Callable[[], Any]) -> Any:
        """For evaluation: one stage after another, and each gets the last one's output."""
        if paddle.is_grad_enabled():
            raise TrainingError(ONLY_A_STAGE.format("paddle"))
        # All stages draw once, so that they go on to sample the same tokens from the output.
        seed = derived(int(paddle.randint(0, 2**31 - 1)[0]), self._at)
        with seeds.seeded(seed, self._mesh.trainer.device), self.stage.running(self._receive()):
            output = model()
        if not self._is_last:
            _wait(self._send(output))
        return _shared(output, self._mesh.group("pp"))

    def pass_on(self, model: Callable[[], Any], counts: bool) -> Any:
        """Forward only, while the other stages work on other micro-batches."""
        with self.stage.running(self._receive()):
            output = model()
            if counts:
                self.stage.check_first_needs_no_more(nested.tensors_in(output))
        if not self._is_last:
            _wait(self._send(output))
        return output

    def _forward(self, passes: Passes, number: int) -> "_UnderWay":
        if (received := self._receive()) is not None:
            received.stop_gradient = not received.is_floating_point()
        with self.stage.running(received):
            result = passes.forward(number, partial(self._finish, passes))
        return _UnderWay(number, received, result, [] if self._is_last else self._send(result))

    def _finish(self, passes: Passes, number: int, output: Any, batch: Any) -> Tensor:
        result: Tensor = passes.loss(number, output, batch) if self._is_last else output
        if passes.shares[number] and result.is_floating_point():
            self.stage.check_needs_no_more(result)
        return result

    def _backward(self, passes: Passes, of: "_UnderWay") -> list[Work]:
        gradient = None
        if not self._is_last:
            self._back.receive(
                gradient := paddle.empty(of.result.shape, of.result.dtype), self._at + 1
            )
            _wait(of.sending)
        with passes.backward(of.number), self.stage.in_backward(of.received):
            if not of.result.stop_gradient:
                of.result.backward(gradient)
        if (received := of.received) is None:
            return []
        own = paddle.zeros_like(received) if received.grad is None else received.grad
        return [self._back.send(own.detach().contiguous(), self._at - 1, blocking=False)]

    def _send(self, result: Tensor) -> list[Work]:
        form = [_DTYPES.index(result.dtype), result.ndim, *result.shape]
        header = paddle.to_tensor(form + [0] * (_HEADER - len(form)), "int64")
        return [
            self._onward.send(it, self._at + 1, blocking=False)
            for it in (header, result.detach().contiguous())
        ]

    def _receive(self) -> Tensor | None:
        if self._is_first:
            return None
        self._onward.receive(header := paddle.empty([_HEADER], "int64"), self._at - 1)
        dtype, dimensions, *shape = header.numpy().tolist()
        received = paddle.empty(shape[:dimensions], _DTYPES[dtype])
        self._onward.receive(received, self._at - 1)
        return received


@dataclass(frozen=True, eq=False)
class _UnderWay:
    """A micro-batch between its forward and its backward pass."""

    number: int
    received: Tensor | None
    result: Tensor
    sending: list[Work]


@dataclass(eq=False)
class Root:
    """The model's own forward pass, which ends early on a stage before the last."""

    # Under this name, `inspect.signature` finds it.
    __wrapped__: Callable[..., Any]
    pipeline: Pipeline

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        pipeline = self.pipeline
        if not pipeline.stage.is_running:
            return pipeline.call(partial(self, *arguments, **keywords))
        try:
            return self.__wrapped__(*arguments, **keywords)
        except StageEnded:
            return pipeline.stage.result()


def _wait(works: list[Work]) -> None:
    for work in works:
        work.result()


def _shared(output: Any, group: Group) -> Any:
    """The last stage's. Its form goes first, and then the tensors in it."""
    last, form, tensors = group.size - 1, io.BytesIO(), list[Tensor]()

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None
            tensors.append(value.detach().contiguous())
            return list(value.shape), FROM_PADDLE[value.dtype].name

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, described: Any) -> Tensor:
            shape, dtype = described
            tensors.append(paddle.empty(shape, TO_PADDLE[dtypes.BY_NAME[dtype]]))
            return tensors[-1]

    if group.rank == last:
        Packer(form).dump(output)
    group.broadcast(size := paddle.to_tensor([form.tell()], "int64"), last)
    text = paddle.to_tensor(np.frombuffer(form.getvalue().ljust(int(size[0])), np.uint8))
    group.broadcast(text, last)
    if group.rank != last:
        output = Unpacker(io.BytesIO(text.numpy().tobytes())).load()
    for tensor in tensors:
        group.broadcast(tensor, last)
    return output
