"""The review that ends `forward_backward`, and each backward pass that a script runs itself.

It costs a checksum of each parameter and buffer before and after, and one small all-reduce, which
also carries the loss. The ranks do more only if that shows something to do.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.grad.views import scale
from elastic.runtime.parallel.plan import Module
from elastic.runtime.review import embeddings
from elastic.runtime.review.embeddings import RenormalisedTable
from elastic.runtime.review.forward_changes import (
    Checksums,
    ForwardChanges,
    Suspects,
    is_thorough,
)
from elastic.runtime.review.leaves import Leaf, Leaves
from elastic.runtime.review.loss_state import LossState
from elastic.runtime.review.manual_updates import ManualUpdates
from elastic.runtime.review.operations import TensorOperations, combined, gather, raise_any
from elastic.runtime.review.outside import OutsideParameters
from elastic.runtime.review.repeats import (
    BufferSource,
    Rehearsable,
    Repeatable,
    Repeats,
    record_checksums,
)
from elastic.runtime.review.replicas import Replicas
from elastic.runtime.review.spectral_norms import PowerIterations, SpectralNorm, held_still

_UNREPEATABLE = (
    "{} changes in a pass over step.batches that does not call the model itself, as with "
    "model.forward(x) or model.encoder(x), so nothing can check that this is the same on any mesh. "
    "Call model(...), with an argument that chooses the part, or make the change outside that loop."
)


class ReviewedModel(BufferSource, Protocol):
    """What a framework knows of a model on the mesh."""

    # Why the model cannot train on this mesh, as found by this rank.
    problem: str | None
    # Whether changes to temporary copies of the weights are looked for by their checksums.
    is_thorough: bool

    def module(self) -> Module | None:
        """Returns the model itself, unless it has been collected."""

    @property
    def names(self) -> Mapping[Tensor, str]:
        """The parameters that this rank holds, less those that are only statistics."""

    @property
    def tables(self) -> Sequence[RenormalisedTable]: ...

    @property
    def spectral_norms(self) -> Sequence[SpectralNorm]: ...

    def problem_with_changing(self, parameter: Tensor) -> str | None:
        """Says why no change that a forward pass makes to it can be right on this mesh."""


class _Findings(NamedTuple):
    """One rank's, or the sum over all ranks."""

    problems: float
    imbalance: float
    outside_gradients: float
    new_outside_parameters: float
    manual_updates: float
    changed_parameters: float
    untrusted_parameters: float
    changed_buffers: float
    changed_by_loss: float
    calls_unknown: float


class Review:
    """Of one model, on a mesh of several ranks."""

    def __init__(
        self,
        reduction: GradSync,
        model: ReviewedModel,
        *,
        operations: TensorOperations,
        leaves: Leaves,
    ) -> None:
        mesh = reduction.mesh
        spreads = {parameter: reduction.specs[parameter] for parameter in model.names}
        self.model = model
        # Counts the models as they are put on a mesh, alike on every rank.
        self.number = leaves.models_added
        self._mesh = mesh
        self._autograd = reduction.autograd
        self._operations = operations
        self._leaves = leaves
        self._spreads = spreads
        self._replicas = Replicas(mesh, operations, spreads)
        self._outside = OutsideParameters(mesh, operations, leaves)
        self._manual_updates = ManualUpdates(mesh, operations, leaves)
        self._reviews = 0
        self._has_finished_passes = False
        self._changes = ForwardChanges()
        self._before = Checksums({}, {})
        # The script's last call of the model, until the backward pass that follows it.
        self._call: Repeatable | None = None
        # Whether the last backward pass followed a call, as the next then likely will.
        self._expects_call = False
        # In a turn of `step.batches` that may have no call, what `_in_place` gave at its start.
        self._before_turn: dict[tuple[str, str], int] = {}
        self._table_watches = contextlib.ExitStack()
        # In a `forward_backward` whose loss function is watched.
        self._loss_state: LossState | None = None
        self._iterations: PowerIterations | None = None
        # Whether any model has a spectral norm, as agreed when so many had been put on a mesh.
        self._has_spectral_norms = False
        self._models_seen = 0
        leaves.add_model(reduction, self._outside.take_first_ranks_values)

    @contextlib.contextmanager
    def of_passes(self, passes: Rehearsable) -> Iterator[None]:
        """Around `forward_backward`, which must end with `finish_passes`."""
        if not self._has_finished_passes:
            self._leaves.search()
            self._outside.borrow_first_ranks_values()
        self._leaves.follow_optimizers()
        self._leaves.take_reached()
        self._call = None
        self._before = self._look(self._checksums())
        self._leaves.is_in_passes = True
        self._mesh.gradient_factor = self._mesh.data_size
        self._scale_averaged(1 / self._mesh.data_size)
        if self._is_thorough and self._mesh.data_size > 1:
            self._loss_state = LossState(self._mesh, self._operations, passes)
        try:
            self._iterations = self._plan_power_iterations(passes)
            self._watch_other_uses_of_tables()
            with self._outside.in_passes():
                yield
        finally:
            self._table_watches.close()
            self._iterations = None
            self._loss_state = None
            self._leaves.is_in_passes = False
            self._mesh.gradient_factor = 1
            self._scale_averaged(self._mesh.data_size)

    def iterating(self) -> contextlib.AbstractContextManager[None]:
        """Around the passes themselves."""
        return self._iterations.in_force() if self._iterations else contextlib.nullcontext()

    def of_loss(self) -> contextlib.AbstractContextManager[None]:
        """Around the loss function, for the first micro-batch."""
        return self._loss_state.watching() if self._loss_state else contextlib.nullcontext()

    def begin_micro_batch(self, is_padding: bool) -> None:
        if self._iterations:
            self._iterations.begin_micro_batch(is_padding)

    def finish_passes(self, loss: Tensor, passes: Repeatable) -> Tensor:
        """Returns the sum of all ranks' `loss`, a float64 scalar."""
        self._has_finished_passes = True
        if self._iterations:
            self._iterations.share_last_vectors()
            self.model.problem = self.model.problem or self._iterations.problem
        return self._review(loss, passes)

    def begin_call(self, call: Repeatable) -> None:
        """Precedes a call of the model with gradients that the script makes itself."""
        if self._leaves.is_in_passes or not any(map(self._operations.trains, self.model.names)):
            return
        self._call = call
        self._before = self._look(self._checksums())
        self._watch_other_uses_of_tables()

    @contextlib.contextmanager
    def of_turn(self) -> Iterator[None]:
        """Around the script's own passes for one of `step.batches`."""
        is_reviewed = any(map(self._operations.trains, self.model.names))
        if is_reviewed and not self._expects_call:
            self._before_turn = self._in_place()
            self._watch_other_uses_of_tables()
        try:
            yield
        finally:
            self._before_turn = {}
            self._table_watches.close()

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
        call = self._call
        self._call = None
        self._expects_call = call is not None
        if call is None and self._before_turn:
            self._refuse_changes_in_turn()
        self._before_turn = {}
        self._table_watches.close()
        self._review(None, call)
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
        device = self._mesh.backend.device
        tensors = [tensor for table in self.model.tables for tensor in (table.weight, table.marks)]
        copies = [self._operations.copy(tensor, device) for tensor in tensors]
        yield
        for tensor, values in zip(tensors, copies, strict=True):
            self._operations.write(tensor, values)

    def _review(self, loss: Tensor | None, passes: Repeatable | None) -> Tensor:
        """`loss` is None after a script's own backward pass."""
        is_driven = loss is not None
        self.merge_tables()
        checksums = self._checksums()
        suspects = self._suspects(checksums) if passes else Suspects([], [])
        outside, others = self._split_reached(is_driven)
        weights = self._weights(checksums) if others and not is_driven else None
        updated = self._manual_updates.find(others, weights)
        own = _Findings(
            problems=self.model.problem is not None,
            imbalance=self._replicas.imbalance(checksums),
            outside_gradients=len(outside),
            new_outside_parameters=not self._outside.are_known(outside),
            manual_updates=len(updated),
            changed_parameters=len(suspects.parameters),
            untrusted_parameters=suspects.has_untrusted_parameters,
            changed_buffers=len(suspects.buffers),
            changed_by_loss=len(self._loss_state.changed) if self._loss_state else 0,
            calls_unknown=passes is None,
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
        has_suspects = found.changed_parameters or found.changed_buffers
        if passes and has_suspects and not found.calls_unknown:
            with held_still(self._right_spectral_norms()):
                self._repeat_forward(passes, suspects, found)
        if self._loss_state and found.changed_by_loss:
            with held_still(self._right_spectral_norms()):
                problem = self._loss_state.check(suspects.parameters)
            raise_any(self._mesh, self._operations, problem)
        return total_loss

    def _scale_averaged(self, factor: float) -> None:
        """A wrapper averages gradients that must be summed, and with them any earlier ones."""
        if factor != 1:
            averaged = self._leaves.averaged_by_wrappers(self._mesh)
            for parameter in filter(self._autograd.has_gradient, averaged):
                self._autograd.apply_change(parameter.grad, scale(factor))

    def _sum_over_ranks(self, loss: Tensor | None, own: _Findings) -> tuple[Tensor, _Findings]:
        sums = self._operations.doubles([0.0, *map(float, own)], self._mesh.backend.device)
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
        return is_thorough(self._reviews)

    def _checksums(self) -> dict[Tensor, int]:
        parameters = list(self.model.names)
        return dict(zip(parameters, self._operations.checksums(parameters), strict=True))

    def _weights(self, checksums: Mapping[Tensor, int]) -> int | None:
        """Returns one checksum for the model, or None if it is frozen and so never steps."""
        if not any(map(self._operations.trains, checksums)):
            return None
        tables = {table.weight for table in self.model.tables}
        return combined([own for parameter, own in checksums.items() if parameter not in tables])

    def _look(self, checksums: Mapping[Tensor, int]) -> Checksums:
        tables = {table.weight for table in self.model.tables}
        parameters = {weight: own for weight, own in checksums.items() if weight not in tables}
        return Checksums(parameters, record_checksums(self._mesh, self._operations, self.model))

    def _weights_by_name(self) -> dict[str, int]:
        parameters = self._look(self._checksums()).parameters
        return {self.model.names[parameter]: own for parameter, own in parameters.items()}

    def _in_place(self) -> dict[tuple[str, str], int]:
        """Returns checksums by name and shape, so that a cache which grows is not compared."""
        found = {(name, ""): checksum for name, checksum in self._weights_by_name().items()}
        if self._mesh.data_size * self._mesh.sp > 1:
            norms = self.model.spectral_norms
            vectors = {id(vector) for norm in norms for vector in norm.vectors()}
            buffers = {
                (name, str(buffer.shape)): buffer
                for name, buffer in self.model.buffers().items()
                if id(buffer) not in vectors
            }
            found |= zip(buffers, self._operations.checksums(list(buffers.values())), strict=True)
        return found

    def _refuse_changes_in_turn(self) -> None:
        for key, checksum in self._in_place().items():
            if self._before_turn.get(key, checksum) != checksum:
                self.model.problem = self.model.problem or _UNREPEATABLE.format(key[0])

    def _suspects(self, checksums: Mapping[Tensor, int]) -> Suspects:
        model = self.model
        suspects = self._changes.find(
            self._before,
            self._look(checksums),
            model=model,
            is_thorough=self._is_thorough,
        )
        for parameter in suspects.parameters:
            model.problem = model.problem or model.problem_with_changing(parameter)
        return suspects

    def _repeat_forward(self, passes: Repeatable, suspects: Suspects, found: _Findings) -> None:
        changed = {parameter: self.model.names[parameter] for parameter in suspects.parameters}
        repeats = Repeats(self._mesh, self._operations, passes=passes, changed=changed)
        problems = []
        if found.untrusted_parameters or (found.changed_parameters and not repeats.are_settled()):
            problems.append(repeats.check_parameters())
        if found.changed_buffers:
            problems.append(repeats.check_buffers(self.model, self._weights_by_name))
        problems.append(self.model.problem)
        raise_any(self._mesh, self._operations, next(filter(None, problems), None))
        self._changes.trust(suspects)

    def _watch_other_uses_of_tables(self) -> None:
        """Until `_table_watches` is closed."""

        def report(name: str) -> None:
            self.model.problem = embeddings.OTHER_USE.format(name)

        self._table_watches.close()
        for table in self.model.tables if self._mesh.data_size > 1 else ():
            if self._operations.trains(table.weight):
                name = self.model.names[table.weight]
                self._table_watches.callback(table.watch_other_uses(partial(report, name)))

    # Spectral norms

    def _plan_power_iterations(self, passes: Rehearsable) -> PowerIterations | None:
        mesh = self._mesh
        if mesh.data_size == 1:
            return None
        if self._models_seen != self._leaves.models_added:
            self._models_seen = self._leaves.models_added
            if len(self._all_spectral_norms()) > len(self.model.spectral_norms):
                # Another model may only await collection.
                gc.collect()
            has_any = bool(self._all_spectral_norms())
            self._has_spectral_norms = any(gather(mesh, self._operations, has_any))
        if not self._has_spectral_norms:
            return None

        norms = self._all_spectral_norms()
        if mesh.pp > 1:
            own = self.model.spectral_norms
            calls = Counter(norm for norm in own if getattr(norm.module(), "training", False))
        else:
            with held_still(norms) as calls, passes.buffers_kept():
                passes.rehearse()
        expected = Counter({norm: calls[norm] for norm in norms})
        return PowerIterations(mesh, self._operations, expected)

    def _all_spectral_norms(self) -> list[SpectralNorm]:
        """A loss function may call another model, as a generator's calls the discriminator."""
        reviews = [model.review for model in self._leaves.models() if model.mesh is self._mesh]
        return [norm for review in reviews if review for norm in review.model.spectral_norms]

    def _right_spectral_norms(self) -> Sequence[SpectralNorm]:
        """Returns those whose vectors may feed the next call. In a script's own loop, all may."""
        return self._iterations.followed if self._iterations else self.model.spectral_norms
