"""Runs one pipeline stage on the 1F1B schedule, in either framework.

The frameworks' own schedules do not serve: torch's fixes the shapes at the first micro-batch, and
Paddle's needs the model rewritten as a `PipelineLayer`. Here a header goes ahead of each
micro-batch's activations, so every one may have other shapes.
"""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np

from elastic import dtypes
from elastic.collectives.group import Tensor, Work
from elastic.dtypes import Array, DType
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.stages import Stage

# Room for the dtypes and shapes of what one stage hands to the next.
_HEADER_BYTES = 512
_UINT8 = dtypes.BY_NAME["uint8"]
_INT64 = dtypes.BY_NAME["int64"]


def one_forward_one_backward(
    stage: int, stages: int, micro_batches: int
) -> Iterator[tuple[Literal["forward", "backward"], int]]:
    """Yields the passes of one stage in order, each with its micro-batch's number.

    A stage runs ahead by as many forward passes as there are stages after it, and then alternates.
    So it holds the activations of at most `stages - stage` micro-batches.
    """
    ahead = stages - 1 - stage
    for number in range(micro_batches + ahead):
        if number < micro_batches:
            yield "forward", number
        if number >= ahead:
            yield "backward", number - ahead


class Passes(Protocol):
    """The forward and backward halves of each of a step's micro-batches."""

    # Each micro-batch's weight in the step. A padding micro-batch has none.
    shares: list[float]

    def forward(self, number: int, finish: Callable[[int, Any, Any], Any]) -> Any: ...

    def loss(self, number: int, output: Any, batch: Any) -> Tensor: ...

    def backward(self, number: int) -> AbstractContextManager[None]: ...


@dataclass(frozen=True, eq=False)
class _InFlight:
    """A micro-batch between its forward and its backward pass."""

    inputs: list[Tensor]
    # On the last stage, the loss.
    outputs: list[Tensor]
    sends: list[Work]


class Pipeline(ABC):
    """Runs this rank's stage, and exchanges activations and gradients with its neighbours.

    Stages pass a list of tensors, whose first is the last layer's result. A subclass supplies the
    framework's tensor operations.
    """

    tensor_type: ClassVar[type]

    def __init__(self, stage: Stage, mesh: JobMesh) -> None:
        self.stage = stage
        self._mesh = mesh
        self._index = mesh.coordinates["pp"]
        self._is_first = mesh.previous_stage is None
        self._is_last = mesh.next_stage is None
        # A device's library takes a group's messages in order, so each direction has its own.
        ranks = mesh.world.ranks_along("pp")
        self._forward_group = mesh.world.group(ranks, "pp, forward")
        self._backward_group = mesh.world.group(ranks, "pp, backward")
        # Whether the model's next call begins with a check of its plan, on all stages at once.
        self.is_check_due: Callable[[], bool] = lambda: False
        # Every stage calls these when it has run a step's passes.
        self.after_run: list[Callable[[], None]] = []
        self._deferred_start: Callable[[], None] | None = None

    def __deepcopy__(self, _: object) -> Self:
        return self

    def run(self, passes: Passes) -> None:
        """Runs the forward and backward passes of one step."""
        in_flight: dict[int, _InFlight] = {}
        gradient_sends: list[Work] = []
        schedule = one_forward_one_backward(self._index, self._mesh.pp, len(passes.shares))
        for direction, number in schedule:
            if direction == "forward":
                in_flight[number] = self._forward(passes, number)
            else:
                # Waiting one pass late lets a send overlap with work, and still frees its memory.
                earlier_sends = gradient_sends
                gradient_sends = self._backward(passes, number, in_flight.pop(number))
                _wait(earlier_sends)
        _wait(gradient_sends)

    def pass_on(self, model: Callable[[], Any], counts: bool) -> Any:
        """Runs forward only, while the other stages work on other micro-batches.

        `counts` is false for a padding micro-batch.
        """
        return self._run_forward_only(model, counts, defers=self.is_check_due())

    def _run_forward_only(self, model: Callable[[], Any], counts: bool, defers: bool) -> Any:
        with self._forward_pass([], trains=False, defers=defers):
            output = model()
            if counts:
                self.stage.check_for_nan(self._tensors_in(output))
        if not self._is_last:
            self.send_to_next_stage(output)
        return output

    def _call_on_all_stages(self, model: Callable[[], Any]) -> Any:
        """Runs forward on one stage after another, and gives each the last one's output."""
        return self._broadcast_from_last(self._run_forward_only(model, counts=False, defers=False))

    # Starting a forward pass

    @property
    def is_running(self) -> bool:
        return self.stage.is_running

    @property
    def is_start_deferred(self) -> bool:
        """Whether the model has been called, but the stage has not yet waited for its input."""
        return self._deferred_start is not None

    def start_deferred(self) -> None:
        """Receives the stage's input. The previous stage sends none until the plan is checked."""
        start = self._deferred_start
        self._deferred_start = None
        if start:
            start()

    @contextmanager
    def _forward_pass(self, inputs: list[Tensor], *, trains: bool, defers: bool) -> Iterator[None]:
        """Wraps a call of the model, and adds what the previous stage sends to `inputs`."""
        with ExitStack() as running:

            def start() -> None:
                inputs.extend(self.receive_activations())
                if trains:
                    for tensor in inputs:
                        self._require_gradient(tensor)
                running.enter_context(self.running(inputs))

            self._deferred_start = start
            if not defers:
                self.start_deferred()
            try:
                yield
            finally:
                self._deferred_start = None

    # Training

    def _forward(self, passes: Passes, number: int) -> _InFlight:
        inputs: list[Tensor] = []
        with self._forward_pass(inputs, trains=True, defers=self.is_check_due()):
            outputs = passes.forward(number, partial(self._finish_forward, passes))
        sends = [] if self._is_last else self._send_activations(outputs)
        return _InFlight(inputs, outputs, sends)

    def _finish_forward(self, passes: Passes, number: int, output: Any, batch: Any) -> list[Tensor]:
        outputs = [passes.loss(number, output, batch)] if self._is_last else output
        if passes.shares[number]:
            self.stage.check_for_nan(outputs[:1])
        return outputs

    def _backward(self, passes: Passes, number: int, micro_batch: _InFlight) -> list[Work]:
        """Runs backward, and starts sending the inputs' gradients. Returns those sends."""
        gradients = self._receive_gradients(micro_batch.outputs)
        _wait(micro_batch.sends)
        received = micro_batch.inputs[0] if micro_batch.inputs else None
        with passes.backward(number), self.stage.in_backward(received):
            self._run_backward(micro_batch.outputs, gradients)
        return [
            self._backward_group.send(self._gradient_of(tensor), self._index - 1, blocking=False)
            for tensor in micro_batch.inputs
        ]

    # Messages

    def send_to_next_stage(self, activations: Sequence[Tensor]) -> None:
        """Sends the activations, and waits until they have gone."""
        _wait(self._send_activations(activations))

    def _send_activations(self, activations: Sequence[Tensor]) -> list[Work]:
        group = self._forward_group
        tensors = [self._detached(tensor) for tensor in activations]
        header = pickle.dumps([self._describe(tensor) for tensor in tensors])
        assert len(header) <= _HEADER_BYTES
        tensors.insert(0, self._from_bytes(header.ljust(_HEADER_BYTES)))
        return [group.send(tensor, self._index + 1, blocking=False) for tensor in tensors]

    def receive_activations(self) -> list[Tensor]:
        """Waits for the previous stage's activations. The first stage gets none."""
        if self._is_first:
            return []
        header = self._empty([_HEADER_BYTES], _UINT8)
        self._forward_group.receive(header, self._index - 1)
        descriptions = pickle.loads(self._to_numpy(header).tobytes())
        tensors = [self._allocate(description) for description in descriptions]
        for tensor in tensors:
            self._forward_group.receive(tensor, self._index - 1)
        return tensors

    def _receive_gradients(self, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        if self._is_last:
            return [None]
        gradients = [self._allocate(self._describe(output)) for output in outputs]
        for gradient in gradients:
            self._backward_group.receive(gradient, self._index + 1)
        return gradients

    def _broadcast_from_last(self, output: Any) -> Any:
        """Gives all stages the last one's output: a pickle, and then its tensors one by one."""
        group = self._mesh.group("pp")
        root = group.size - 1
        pickled, tensors = self._pickle_without_tensors(output) if self._is_last else (b"", [])

        size = self._from_numpy(np.array([len(pickled)], _INT64.numpy))
        group.broadcast(size, root)
        buffer = self._from_bytes(pickled.ljust(int(size[0])))
        group.broadcast(buffer, root)
        file = io.BytesIO(self._to_numpy(buffer).tobytes())

        descriptions = pickle.load(file)
        if not self._is_last:
            tensors = [self._allocate(description) for description in descriptions]
        for tensor in tensors:
            group.broadcast(tensor, root)
        # On the last stage too, since unpickling may put an output's fields in another order.
        return _TensorUnpickler(file, tensors).load()

    def _pickle_without_tensors(self, output: Any) -> tuple[bytes, list[Tensor]]:
        """Returns two pickles in a row (the tensors' descriptions, the output) and the tensors."""
        file = io.BytesIO()
        pickler = _TensorPickler(file, self.tensor_type)
        pickler.dump(output)
        tensors = [self._detached(tensor) for tensor in pickler.tensors]
        descriptions = pickle.dumps([self._describe(tensor) for tensor in tensors])
        return descriptions + file.getvalue(), tensors

    def _describe(self, tensor: Tensor) -> tuple[list[int], str]:
        return list(tensor.shape), self._forward_group.dtype_of(tensor).name

    def _allocate(self, description: tuple[list[int], str]) -> Tensor:
        shape, dtype = description
        return self._empty(shape, dtypes.BY_NAME[dtype])

    def _from_bytes(self, data: bytes) -> Tensor:
        return self._from_numpy(np.frombuffer(bytearray(data), np.uint8))

    # What a framework supplies

    def running(self, inputs: list[Tensor]) -> AbstractContextManager[None]:
        """Wraps the model's forward pass, in which a stub returns the received activations."""
        return self.stage.running(inputs[0] if inputs else None)

    @abstractmethod
    def _empty(self, shape: list[int], dtype: DType) -> Tensor: ...

    @abstractmethod
    def _from_numpy(self, array: Array) -> Tensor: ...

    @abstractmethod
    def _to_numpy(self, tensor: Tensor) -> Array: ...

    @abstractmethod
    def _detached(self, tensor: Tensor) -> Tensor:
        """Returns the tensor contiguous, on the job's device, and with no gradient."""

    @abstractmethod
    def _tensors_in(self, output: Any) -> list[Tensor]: ...

    @abstractmethod
    def _require_gradient(self, received: Tensor) -> None:
        """Makes the tensor require a gradient, if its dtype can have one."""

    @abstractmethod
    def _run_backward(self, outputs: list[Tensor], gradients: list[Tensor | None]) -> None:
        """Runs backward from those outputs that require a gradient."""

    @abstractmethod
    def _gradient_of(self, received: Tensor) -> Tensor:
        """Returns the gradient ready to send, or zeros if backward has not reached the tensor."""


class _TensorPickler(pickle.Pickler):
    """Collects the tensors that it meets, and writes each as its index among them."""

    def __init__(self, file: io.BytesIO, tensor_type: type) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._tensor_type = tensor_type
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, self._tensor_type) and id(value) not in self._indices:
            self._indices[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._indices.get(id(value))


class _TensorUnpickler(pickle.Unpickler):
    """Puts the tensors back in place of their indices."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


def _wait(works: Sequence[Work]) -> None:
    for work in works:
        work.result()
