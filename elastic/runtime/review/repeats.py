"""Repeats a forward pass, to see whether it depends on the passes before it.

One process runs a step's micro-batches one after another, and ranks run them side by side. The
results agree only if what a forward pass changes in the model makes no difference to the next.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.parallel.plan import Module
from elastic.runtime.review.operations import TensorOperations, broadcast_copy, gather
from elastic.runtime.review.replicas import rounding_error

log = logging.getLogger(__name__)

# A constraint with an epsilon, such as w / (norm + 1e-4), moves a weight a little more each time.
# It counts as settled if each move is at most this share of the one before.
_SETTLING = 0.01
# The factor by which weights are moved off their constraints, and the share of an output by which
# that must change it, to be more than the effect of such an epsilon.
_PERTURBATION = 1.25
_MIN_EFFECT = 1e-3
# To which counters are put forward: past any warm-up, a multiple of the usual periods, and exact
# in float32.
_LATE_COUNT = 1024 * 15_000

_KEEPS_CHANGING = (
    "{} changes again in every forward pass, so it would depend on how the mesh shares out "
    "the passes. Make that change outside forward, once in each step, on every rank."
)
_CHANGES_LATE = (
    "a forward pass changes {} after it has used it, so the first micro-batch of each rank would "
    "see other weights than in one process. Change it before its use, or between steps."
)
_FEEDS_BACK = (
    "a forward pass changes the {} {} and later outputs depend on it, so each micro-batch "
    "would need those of other ranks to have run first. Keep its module in eval mode during "
    "training, and update it between steps, in the same way on every rank."
)
_COUNTS_CALLS = (
    "forward passes are counted in {}, and at a later count {}. Each rank counts only its own "
    "micro-batches, so that would come at another step than in one process. Count outside forward, "
    "as by setting the counter from step.index."
)


class Repeatable(Protocol):
    """This rank's first micro-batch. All ranks must repeat theirs equally often."""

    def repeat_forward(self) -> list[Tensor]:
        """Runs the model on it with the same random numbers, and returns the output's tensors."""

    def buffers_kept(self) -> AbstractContextManager[None]:
        """Gives the model its present buffers again afterwards."""


class RepeatableWithLoss(Repeatable, Protocol):
    """The first micro-batch of a `forward_backward`, which also knows the loss function."""

    def repeat_with_loss(self) -> list[Tensor]:
        """Does as `repeat_forward`, and on the last stage also returns the loss."""

    def loss_objects(self) -> ObjectState:
        """Returns what the loss function can reach, with no copies of its values."""

    def generators_kept(self) -> AbstractContextManager[None]:
        """Rewinds the script's own random generators afterwards."""


class BufferSource(Protocol):
    """A model's buffers and modules."""

    def buffers(self) -> Mapping[str, Tensor]:
        """Returns the buffers by name, less the statistics of the framework's own norms."""

    def named_modules(self) -> Iterable[tuple[str, Module]]: ...


class RepeatChecks:
    """Checks that each return this rank's problem, or None, and leave the model as it was."""

    def __init__(
        self,
        mesh: JobMesh,
        operations: TensorOperations,
        *,
        passes: Repeatable,
        changed: Mapping[Tensor, str],
    ) -> None:
        """`changed` names the parameters that the step's passes have changed on this rank."""
        self._operations = operations
        self._passes = passes
        self._changed = changed
        self._mesh = mesh
        self._device = mesh.backend.device
        self._saved = self._copies()

    def repeat_once(self) -> bool:
        """Returns whether one more pass leaves the changed parameters as they are, on all ranks."""
        operations = self._operations
        with self._passes.buffers_kept():
            self._passes.repeat_forward()
        is_settled = all(
            operations.distance(parameter, saved) <= rounding_error(operations, saved)
            for parameter, saved in self._saved.items()
        )
        self._restore()
        return all(gather(self._mesh, is_settled))

    def check_parameters(self) -> str | None:
        """Finds a parameter whose change is not idempotent, or comes only after its use."""
        operations = self._operations
        # The passes have met the constraints already. This breaks them, as a step would.
        for parameter in filter(operations.epsilon, self._changed):
            operations.scale(parameter, _PERTURBATION)
        values = []
        outputs = []
        with self._passes.buffers_kept():
            for _ in range(3):
                values.append(self._copies())
                outputs.append(self._passes.repeat_forward())
        self._restore()

        before, after_one, after_two = values
        moved = []
        for parameter, name in self._changed.items():
            first_move = operations.distance(after_one[parameter], before[parameter])
            second_move = operations.distance(after_two[parameter], after_one[parameter])
            if second_move > max(rounding_error(operations, parameter), _SETTLING * first_move):
                return _KEEPS_CHANGING.format(name)
            if first_move:
                moved.append(name)
        if moved and self._mesh.data_size > 1 and self._first_differs(*outputs):
            return _CHANGES_LATE.format(moved[0])
        return None

    def _first_differs(self, *outputs: list[Tensor]) -> bool:
        """Returns whether the first of three outputs is far from the other two, which agree."""
        operations = self._operations
        for first, second, third in zip(*outputs, strict=False):
            if operations.epsilon(first) and first.shape == second.shape == third.shape:
                noise = operations.distance(second, third) / _SETTLING
                least = _MIN_EFFECT * operations.magnitude(second)
                rounding = rounding_error(operations, second)
                if operations.distance(first, second) > max(noise, least, rounding):
                    return True
        return False

    def check_buffers(
        self,
        model: BufferSource,
        weights: Callable[[], Mapping[str, int]],
        *,
        steered: Sequence[Tensor],
    ) -> str | None:
        """Finds a buffer or an attribute whose change alters later passes.

        `weights` returns the checksum of each parameter. `steered` buffers are meant to differ
        between ranks, as spectral norm's vectors do until a step's last micro-batch.
        """
        before = state_checksums(self._mesh, self._operations, model)
        with self._passes.buffers_kept():
            first = self._output()
            after = state_checksums(self._mesh, self._operations, model)
            moved = [name for name in after if after[name] != before.get(name)]
            first_counts = _scalars(model, moved)
            second = self._output()
            second_counts = _scalars(model, moved)
        with self._passes.buffers_kept():
            control = self._output()
        # A running maximum does not move for the same samples, but each rank has its own.
        with self._passes.buffers_kept():
            replaced = self._load_first_ranks_buffers(model, steered)
            borrowed = self._output()
        counters = _counters(first_counts, second_counts)
        earlier_weights = weights()
        late_outputs = self._late_outputs(model, counters)
        for name, checksum in weights().items():
            if counters and checksum != earlier_weights[name]:
                return _COUNTS_CALLS.format(" and ".join(counters), f"they change {name}")
        # An output that differs from the same buffers too says nothing about them.
        if control != first:
            return None
        if moved and second != first:
            kind = "buffer" if moved[0] in model.buffers() else "attribute"
            return _FEEDS_BACK.format(kind, moved[0])
        if replaced and borrowed != first:
            return _FEEDS_BACK.format("buffer", replaced[0])
        if counters and any(output != first for output in late_outputs):
            return _COUNTS_CALLS.format(" and ".join(counters), "they give another output")
        return None

    def _late_outputs(self, model: BufferSource, counters: Mapping[str, int]) -> list[list[int]]:
        """Runs the passes that reach and leave `_LATE_COUNT`, if any rank has a counter."""
        mesh = self._mesh
        if mesh.data_size == 1 or not any(gather(mesh, bool(counters))):
            return []
        with self._passes.buffers_kept():
            for name, increment in counters.items():
                self._set_scalar(model, name, _LATE_COUNT - increment)
            try:
                return [self._output(), self._output()]
            except Exception as error:
                # Anything that the script's model raises: the counter may be an index.
                # Another stage, though, would wait for this pass.
                if mesh.pp > 1:
                    problem = _COUNTS_CALLS.format(" and ".join(counters), f"they raise {error!r}")
                    raise TrainingError(problem) from error
                log.debug("the counters %s could not be put forward: %r", list(counters), error)
                self._restore()
                return []

    def _set_scalar(self, model: BufferSource, name: str, value: int) -> None:
        buffer = model.buffers().get(name)
        if buffer is not None:
            zero = self._operations.copy(buffer, self._device) * 0
            self._operations.write(buffer, zero + value)
        else:
            path, _, attribute = name.rpartition(".")
            vars(dict(model.named_modules())[path])[attribute] = value

    def _load_first_ranks_buffers(
        self, model: BufferSource, steered: Sequence[Tensor]
    ) -> list[str]:
        """Overwrites those that differ on ranks with other tokens, and names this rank's."""
        buffers = model.buffers()
        checksums = _buffer_checksums(self._operations, model)
        forms = {name: f"{buffer.dtype} {list(buffer.shape)}" for name, buffer in buffers.items()}
        group = self._mesh.host_group("dp", "sharding", "sp")
        everyone = gather(self._mesh, [forms, checksums])
        all_forms = [everyone[rank][0] for rank in group.ranks]
        all_checksums = [everyone[rank][1] for rank in group.ranks]
        replaced = []
        skipped = set(map(id, steered))
        for name in sorted(name for name in buffers if id(buffers[name]) not in skipped):
            # A cache has grown with each rank's longest sample.
            if any(theirs.get(name) != forms[name] for theirs in all_forms):
                continue
            if any(theirs[name] != checksums[name] for theirs in all_checksums):
                values = broadcast_copy(self._mesh, self._operations, buffers[name], group=group)
                self._operations.write(buffers[name], values)
            if all_checksums[0][name] != checksums[name]:
                replaced.append(name)
        return replaced

    def _output(self) -> list[int]:
        """Repeats the pass, and returns the checksums of its output."""
        checksums = self._operations.checksums(self._passes.repeat_forward())
        self._restore()
        return checksums

    def _copies(self) -> dict[Tensor, Tensor]:
        copy = self._operations.copy
        return {parameter: copy(parameter, self._device) for parameter in self._changed}

    def _restore(self) -> None:
        for parameter, values in self._saved.items():
            self._operations.write(parameter, values)


@contextlib.contextmanager
def unreduced(grad_sync: GradSync) -> Iterator[None]:
    """Wraps a repeated forward pass, so that a gradient taken inside it starts no reduction."""
    grad_sync.in_passes = True
    try:
        yield
    finally:
        grad_sync.in_passes = False


def state_checksums(
    mesh: JobMesh, operations: TensorOperations, model: BufferSource
) -> dict[str, int]:
    """Returns a checksum of each buffer and number that one pass may leave for the next."""
    return start_state_checksums(mesh, operations, model)()


def start_state_checksums(
    mesh: JobMesh, operations: TensorOperations, model: BufferSource
) -> Callable[[], dict[str, int]]:
    """Returns a function that gives the present `state_checksums`."""
    buffers = model.buffers() if mesh.data_size * mesh.sp > 1 else {}
    names = list(buffers)
    read = operations.start_checksums(list(buffers.values()))
    numbers = numbers_in(model) if mesh.data_size > 1 else ()
    # A flag marks the first call, as in each of Paddle's layers, and counts nothing.
    of_numbers = {name: hash(number) for name, number in numbers if not isinstance(number, bool)}
    return lambda: dict(zip(names, read(), strict=True)) | of_numbers


def numbers_in(model: BufferSource) -> Iterator[tuple[str, float]]:
    """Yields the attributes of its modules that are flags or Python numbers."""
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if isinstance(value, (int, float)):
                yield f"{path}.{key}" if path else key, value


def _scalars(model: BufferSource, names: list[str]) -> dict[str, float]:
    """Returns the values of those buffers and attributes that are one real number."""
    found = dict(numbers_in(model))
    for name, buffer in model.buffers().items():
        if name in names and math.prod(buffer.shape) == 1:
            found[name] = buffer.item().real
    return {name: found[name] for name in names if name in found}


def _counters(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, int]:
    """Returns the increment of each that a pass has raised by a whole number."""
    increments = {name: after[name] - before[name] for name in before if name in after}
    return {name: int(rise) for name, rise in increments.items() if rise > 0 and rise % 1 == 0}


def _buffer_checksums(operations: TensorOperations, model: BufferSource) -> dict[str, int]:
    buffers = model.buffers()
    return dict(zip(buffers, operations.checksums(list(buffers.values())), strict=True))
