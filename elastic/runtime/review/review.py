"""The review that ends `forward_backward`, and each backward pass that a script runs itself.

It costs a checksum of each parameter and one small all-reduce, which also carries the loss. The
ranks do more only if that shows something to do.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.reduction import Reduction
from elastic.runtime.review import embeddings
from elastic.runtime.review.embeddings import RenormalisedTable
from elastic.runtime.review.leaves import Leaf, Leaves
from elastic.runtime.review.manual_updates import ManualUpdates
from elastic.runtime.review.operations import TensorOperations, combined, gather, raise_any
from elastic.runtime.review.outside import OutsideParameters
from elastic.runtime.review.repeats import BufferSource, Repeatable, Repeats, buffer_checksums
from elastic.runtime.review.replicas import Replicas

# A thorough review also takes checksums before the passes, to see a change through `data` that is
# the same on all ranks. So many of the first are thorough, and after them one in so many.
FIRST_THOROUGH_REVIEWS = 3
THOROUGH_INTERVAL = 50


class ReviewedModel(BufferSource, Protocol):
    """What a framework knows of a model on the mesh."""

    # Why the model cannot train on this mesh, as found by this rank.
    problem: str | None
    # Whether changes to temporary copies of the weights are looked for by their checksums.
    is_thorough: bool

    @property
    def names(self) -> Mapping[Tensor, str]:
        """The parameters that this rank holds, less those that are only statistics."""

    @property
    def tables(self) -> Sequence[RenormalisedTable]: ...

    def begin_passes(self) -> None: ...

    def end_passes(self, changed: Sequence[Tensor]) -> None:
        """Sets `problem` if the passes have made a change that cannot be right on this mesh."""


class _Findings(NamedTuple):
    """One rank's, or the sum over all ranks."""

    problems: float
    imbalance: float
    outside_gradients: float
    new_outside_parameters: float
    manual_updates: float
    changed_parameters: float
    changed_buffers: float


class _Before(NamedTuple):
    """The model ahead of the passes. Only a thorough review has the checksums."""

    versions: list[int]
    checksums: dict[Tensor, int] | None
    buffers: dict[str, int] | None


class Review:
    """Of one model, on a mesh of several ranks."""

    def __init__(
        self,
        reduction: Reduction,
        model: ReviewedModel,
        *,
        operations: TensorOperations,
        leaves: Leaves,
    ) -> None:
        mesh = reduction.mesh
        spreads = {parameter: reduction.spreads[parameter] for parameter in model.names}
        self.model = model
        self._mesh = mesh
        self._operations = operations
        self._leaves = leaves
        self._spreads = spreads
        self._replicas = Replicas(mesh, operations, spreads)
        self._outside = OutsideParameters(mesh, operations, leaves)
        self._manual_updates = ManualUpdates(mesh, operations, leaves)
        self._reviews = 0
        self._has_finished_passes = False
        self._can_sum = False
        self._before = _Before([], None, None)
        # Parameters whose change in a forward pass has proved idempotent.
        self._constrained: set[Tensor] = set()
        leaves.add_model(reduction, self._outside.take_first_ranks_values)

    @contextlib.contextmanager
    def of_passes(self) -> Iterator[None]:
        """Around `forward_backward`, which must end with `finish_passes`."""
        if not self._has_finished_passes:
            self._leaves.search()
            self._outside.borrow_first_ranks_values()
            averages = self._leaves.has_averaging_wrapper(self._mesh)
            self._can_sum = not any(gather(self._mesh, self._operations, averages))
        self._leaves.follow_optimizers()
        self._leaves.take_reached()
        self._before = self._look_before_passes()
        self.model.begin_passes()
        self._leaves.is_in_passes = True
        self._mesh.gradient_factor = self._mesh.data_size if self._can_sum else 1
        try:
            with self._outside.in_passes(), self._other_uses_of_tables_watched():
                yield
        finally:
            self._leaves.is_in_passes = False
            self._mesh.gradient_factor = 1

    def finish_passes(self, loss: Tensor, passes: Repeatable) -> Tensor:
        """Returns the sum of all ranks' `loss`, a float64 scalar."""
        self._has_finished_passes = True
        return self._review(loss, passes)

    def finish_backward(self) -> None:
        """Ends a backward pass that the script has run itself."""
        # This model is then used by another's loss, and what else is reached is the other's.
        if self._leaves.is_in_passes:
            return
        if not self._reviews:
            self._leaves.search()
            # These had no hook yet. The next pass that reaches one shows whether it has changed.
            unplaced = {
                leaf: tensor for leaf, tensor in self._leaves.all().items() if not leaf.place
            }
            self._manual_updates.find(unplaced, self._weights(self._checksums()))
        self._review(None, None)
        self._leaves.follow_optimizers()

    def other_leaves(self) -> list[Tensor]:
        """Returns what a trial's backward pass must leave alone, beside the model's parameters."""
        return list(self._leaves.all().values())

    def merge_tables(self) -> None:
        """Gives every rank the rows that any has renormalised. Every rank calls it."""
        for table in self.model.tables:
            spread = self._spreads[table.weight]
            if group := self._mesh.group_in(spread.layout.grid, spread.summed_axes, "max_norm"):
                embeddings.merge_rows(table, group)

    @contextlib.contextmanager
    def tables_kept(self) -> Iterator[None]:
        """Around a filler, whose samples may be of another step, and so must renormalise no row."""
        device = self._mesh.trainer.device
        tensors = [tensor for table in self.model.tables for tensor in (table.weight, table.marks)]
        copies = [self._operations.copy(tensor, device) for tensor in tensors]
        yield
        for tensor, values in zip(tensors, copies, strict=True):
            self._operations.write(tensor, values)

    def _review(self, loss: Tensor | None, passes: Repeatable | None) -> Tensor:
        is_driven = passes is not None
        self.merge_tables()
        checksums = self._checksums()
        changed = {}
        if is_driven:
            changed = self._changed_parameters(checksums)
            self.model.end_passes(list(changed))
        outside, others = self._split_reached(is_driven)
        weights = self._weights(checksums) if others and not is_driven else None
        updated = self._manual_updates.find(others, weights)
        own = _Findings(
            problems=self.model.problem is not None,
            imbalance=self._replicas.imbalance(checksums),
            outside_gradients=len(outside),
            new_outside_parameters=not self._outside.are_known(outside),
            manual_updates=len(updated),
            changed_parameters=len(changed),
            changed_buffers=is_driven and self._have_buffers_changed(),
        )
        total_loss, found = self._sum_over_ranks(loss, own)
        self._reviews += 1
        self.model.is_thorough = self._is_thorough

        if found.problems:
            raise_any(self._mesh, self._operations, self.model.problem)
        if found.imbalance:
            self._replicas.reconcile(checksums, self.model.names)
        if found.manual_updates:
            self._manual_updates.compare(updated)
        if found.new_outside_parameters:
            self._outside.admit(outside)
        if found.outside_gradients:
            self._outside.reduce(outside)
        if passes and (found.changed_parameters or found.changed_buffers):
            self._repeat_forward(passes, changed, found)
        return total_loss

    def _sum_over_ranks(self, loss: Tensor | None, own: _Findings) -> tuple[Tensor, _Findings]:
        sums = self._operations.doubles([0.0, *map(float, own)], self._mesh.trainer.device)
        if loss is not None:
            sums[0] = loss
        self._mesh.group().all_reduce(sums)
        return sums[0], _Findings(*sums.tolist()[1:])

    def _split_reached(self, is_driven: bool) -> tuple[set[Leaf], dict[Leaf, Tensor]]:
        """Returns the outside parameters that have got a gradient, and the other such leaves."""
        outside = set()
        others = {}
        for leaf, tensor in self._leaves.take_reached().items():
            # Where the script makes the inputs, an optimizer of plain tensors may be for those.
            may_be_input = not is_driven and tensor.ndim > 1
            if leaf.place and (leaf.place.is_beside_parameters or not may_be_input):
                outside.add(leaf)
            else:
                others[leaf] = tensor
        return outside, others

    # What the forward passes change

    @property
    def _is_thorough(self) -> bool:
        return self._reviews < FIRST_THOROUGH_REVIEWS or self._reviews % THOROUGH_INTERVAL == 0

    def _checksums(self) -> dict[Tensor, int]:
        parameters = list(self.model.names)
        return dict(zip(parameters, self._operations.checksums(parameters), strict=True))

    def _weights(self, checksums: Mapping[Tensor, int]) -> int | None:
        """Returns one checksum for the model, or None if it is frozen and so never steps."""
        if not any(map(self._operations.trains, checksums)):
            return None
        tables = {table.weight for table in self.model.tables}
        return combined([own for parameter, own in checksums.items() if parameter not in tables])

    def _look_before_passes(self) -> _Before:
        versions = list(map(self._operations.version, self.model.names))
        if not self._is_thorough:
            return _Before(versions, None, None)
        return _Before(versions, self._checksums(), buffer_checksums(self._operations, self.model))

    def _changed_parameters(self, checksums: Mapping[Tensor, int]) -> dict[Tensor, str]:
        """Names those whose change in the passes calls for a closer look."""
        before = self._before
        tables = {table.weight for table in self.model.tables}
        changed = {}
        for parameter, version in zip(self.model.names, before.versions, strict=True):
            is_written = self._operations.version(parameter) != version
            is_new = is_written and parameter not in self._constrained
            differs = before.checksums and before.checksums[parameter] != checksums[parameter]
            if (is_new or differs) and parameter not in tables:
                changed[parameter] = self.model.names[parameter]
        return changed

    def _have_buffers_changed(self) -> bool:
        before = self._before.buffers
        return before is not None and before != buffer_checksums(self._operations, self.model)

    def _repeat_forward(
        self, passes: Repeatable, changed: Mapping[Tensor, str], found: _Findings
    ) -> None:
        mesh = self._mesh
        repeats = Repeats(mesh, self._operations, passes=passes, changed=changed)
        problems = []
        if found.changed_parameters:
            problems.append(repeats.check_parameters())
        if found.changed_buffers and mesh.data_size * mesh.sp > 1:
            problems.append(repeats.check_buffers(self.model))
        raise_any(mesh, self._operations, next(filter(None, problems), None))
        self._constrained.update(changed)

    @contextlib.contextmanager
    def _other_uses_of_tables_watched(self) -> Iterator[None]:
        def report(name: str) -> None:
            self.model.problem = embeddings.OTHER_USE.format(name)

        is_watched = self._is_thorough and self._mesh.data_size > 1
        with contextlib.ExitStack() as stack:
            for table in self.model.tables if is_watched else ():
                if self._operations.trains(table.weight):
                    name = self.model.names[table.weight]
                    stack.callback(table.watch_other_uses(partial(report, name)))
            yield
