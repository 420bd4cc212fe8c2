"""Runs one pipeline stage on the 1F1B schedule, in either framework.

The frameworks' own schedules do not serve: torch's fixes the shapes at the first micro-batch, and
Paddle's needs the model rewritten as a `PipelineLayer`. Here a header goes ahead of each
micro-batch's activations, so every one may have other shapes.

Headers go through the host. Tensors go as broadcasts within a pair of stages, which both launch in
one order, so no stage needs a device to run two calls at once.
"""

import io
import json
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np

from elastic import dtypes
from elastic.collectives.group import Group, Tensor, Work
from elastic.dtypes import DType
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.stages import Stage

# Room for the dtypes and shapes of what one stage hands to the next.
_HEADER_BYTES = 512
# The ranks within a pair of stages.
_EARLIER = 0
_LATER = 1


Action = Literal["forward", "send activations", "receive gradients", "backward"]


def one_forward_one_backward(
    stage: int, stages: int, micro_batches: int
) -> Iterator[tuple[Action, int]]:
    """Yields the actions of one stage in order, each with its micro-batch's number.

    A stage runs ahead by as many forward passes as there are stages after it, and then alternates.
    So it holds the activations of at most `stages - stage` micro-batches.

    A forward pass begins by receiving, and a backward pass ends by sending. So the next stage sends
    gradients before it takes the newest activations, and this one keeps to that order.
    """
    ahead = stages - 1 - stage
    for number in range(micro_batches + ahead):
        has_forward = number < micro_batches
        has_backward = number >= ahead
        if has_forward:
            yield "forward", number
        if has_backward:
            yield "receive gradients", number - ahead
        if has_forward:
            yield "send activations", number
        if has_backward:
            yield "backward", number - ahead


class Passes(Protocol):
    """The forward and backward halves of each of a step's micro-batches."""

    # Each micro-batch's weight in the step. A padding micro-batch has none.
    shares: list[float]

    def forward(self, number: int, finish: Callable[[int, Any, Any], Any]) -> Any: ...

    def loss(self, number: int, output: Any, batch: Any) -> Tensor: ...

    def backward(self, number: int) -> AbstractContextManager[None]: ...


@dataclass(eq=False)
class _InFlight:
    """A micro-batch between its forward and its backward pass."""

    inputs: list[Tensor]
    # On the last stage, the loss.
    outputs: list[Tensor]
    sends: list[Work] = field(default_factory=list)
    # Of the outputs.
    gradients: list[Tensor | None] = field(default_factory=list)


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
        self._headers = mesh.world.host_group(mesh.world.ranks_along("pp"), "pp, headers")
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
        for action, number in schedule:
            if action == "forward":
                in_flight[number] = self._forward(passes, number)
            elif action == "send activations":
                in_flight[number].sends += self._send_tensors(in_flight[number].outputs)
            elif action == "receive gradients":
                in_flight[number].gradients = self._receive_gradients(in_flight[number].outputs)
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
        return _InFlight(inputs, outputs, sends=self._send_header(outputs))

    def _finish_forward(self, passes: Passes, number: int, output: Any, batch: Any) -> list[Tensor]:
        outputs = [passes.loss(number, output, batch)] if self._is_last else output
        if passes.shares[number]:
            self.stage.check_for_nan(outputs[:1])
        return outputs

    def _backward(self, passes: Passes, number: int, micro_batch: _InFlight) -> list[Work]:
        """Runs backward, and starts sending the inputs' gradients. Returns those sends."""
        _wait(micro_batch.sends)
        received = micro_batch.inputs[0] if micro_batch.inputs else None
        with passes.backward(number), self.stage.in_backward(received):
            self._run_backward(micro_batch.outputs, micro_batch.gradients)
        return [
            self._with_previous().broadcast(self._gradient_of(tensor), _LATER, blocking=False)
            for tensor in micro_batch.inputs
        ]

    # Messages

    def send_to_next_stage(self, activations: Sequence[Tensor]) -> None:
        """Sends the activations, and waits until they have gone."""
        _wait([*self._send_header(activations), *self._send_tensors(activations)])

    def _send_header(self, activations: Sequence[Tensor]) -> list[Work]:
        if self._is_last:
            return []
        header = self._header_of(activations)
        assert len(header) <= _HEADER_BYTES
        padded = np.frombuffer(header.ljust(_HEADER_BYTES), np.uint8)
        return [self._headers.send(padded, self._index + 1, blocking=False)]

    def _send_tensors(self, activations: Sequence[Tensor]) -> list[Work]:
        if self._is_last:
            return []
        return [
            self._with_next().broadcast(self._detached(tensor), _EARLIER, blocking=False)
            for tensor in activations
        ]

    def receive_activations(self) -> list[Tensor]:
        """Waits for the previous stage's activations. The first stage gets none."""
        if self._is_first:
            return []
        header = np.empty(_HEADER_BYTES, np.uint8)
        self._headers.receive(header, self._index - 1)
        tensors = self._allocate_for(header.tobytes())
        for tensor in tensors:
            self._with_previous().broadcast(tensor, _EARLIER)
        return tensors

    def _receive_gradients(self, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        if self._is_last:
            return [None]
        gradients = [self._allocate(self._describe(output)) for output in outputs]
        for gradient in gradients:
            self._with_next().broadcast(gradient, _LATER)
        return gradients

    def _with_previous(self) -> Group:
        assert self._mesh.previous_stage is not None
        return self._mesh.stage_pair(self._mesh.previous_stage)

    def _with_next(self) -> Group:
        assert self._mesh.next_stage is not None
        return self._mesh.stage_pair(self._mesh.next_stage)

    def _broadcast_from_last(self, output: Any) -> Any:
        """Gives all stages the last one's output: a pickle, and then its tensors one by one."""
        group = self._mesh.group("pp")
        root = group.size - 1
        pickled, tensors = self._pickle_without_tensors(output) if self._is_last else (b"", [])

        size = np.array([len(pickled)], np.int64)
        self._headers.broadcast(size, root)
        buffer = np.frombuffer(bytearray(pickled.ljust(int(size[0]))), np.uint8)
        self._headers.broadcast(buffer, root)
        file = io.BytesIO(buffer.tobytes())

        header = file.readline()
        if not self._is_last:
            tensors = self._allocate_for(header)
        for tensor in tensors:
            group.broadcast(tensor, root)
        # On the last stage too, since unpickling may put an output's fields in another order.
        return _TensorUnpickler(file, tensors).load()

    def _pickle_without_tensors(self, output: Any) -> tuple[bytes, list[Tensor]]:
        """Returns the tensors' header followed by the output's pickle, and the tensors."""
        file = io.BytesIO()
        pickler = _TensorPickler(file, self.tensor_type)
        pickler.dump(output)
        tensors = [self._detached(tensor) for tensor in pickler.tensors]
        return self._header_of(tensors) + file.getvalue(), tensors

    def _header_of(self, tensors: Sequence[Tensor]) -> bytes:
        """Returns their shapes and dtypes, as one line of JSON."""
        return json.dumps([self._describe(tensor) for tensor in tensors]).encode() + b"\n"

    def _allocate_for(self, header: bytes) -> list[Tensor]:
        return [self._allocate(description) for description in json.loads(header)]

    def _describe(self, tensor: Tensor) -> tuple[list[int], str]:
        return list(tensor.shape), self._headers.dtype_of(tensor).name

    def _allocate(self, description: tuple[list[int], str]) -> Tensor:
        shape, dtype = description
        return self._empty(shape, dtypes.BY_NAME[dtype])

    # What a framework supplies

    def running(self, inputs: list[Tensor]) -> AbstractContextManager[None]:
        """Wraps the model's forward pass, in which a stub returns the received activations."""
        return self.stage.running(inputs[0] if inputs else None)

    @abstractmethod
    def _empty(self, shape: list[int], dtype: DType) -> Tensor: ...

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
