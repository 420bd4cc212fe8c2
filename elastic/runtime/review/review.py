"""Runs the checks that end `forward_backward`, and each backward pass that a script runs itself.

They cost a checksum of each parameter and buffer before and after, and one small all-reduce, which
also carries the loss. The ranks do more only if that shows something to do.

A device's checksums are read late, together with the gradients' norms, so that a step waits for the
device once.
"""

import contextlib
import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol

from elastic.collectives.group import Tensor
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.grad.views import scale
from elastic.runtime.parallel.plan import Module
from elastic.runtime.review import embeddings
from elastic.runtime.review.embeddings import RenormalisedTable
from elastic.runtime.review.forward_changes import Checksums, ForwardChanges, Suspects, is_thorough
from elastic.runtime.review.freezing import Freezing
from elastic.runtime.review.leaves import Leaf, LeafRegistry
from elastic.runtime.review.loss_state import LossState
from elastic.runtime.review.manual_updates import ManualUpdates
from elastic.runtime.review.operations import combined, gather, raise_any, values_kept
from elastic.runtime.review.outside import OutsideParameters
from elastic.runtime.review.repeats import (
    BufferSource,
    Repeatable,
    RepeatableWithLoss,
    RepeatChecks,
    start_state_checksums,
)
from elastic.runtime.review.replicas import Replicas
from elastic.runtime.review.spectral_norms import PowerIterations, SpectralNorm, without_iterating

log = logging.getLogger(__name__)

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

    @property
    def names(self) -> Mapping[Tensor, str]:
        """The parameters that this rank holds, less those that are only statistics."""

    @property
    def tables(self) -> Sequence[RenormalisedTable]: ...

    @property
    def spectral_norms(self) -> Sequence[SpectralNorm]: ...

    def module(self) -> Module | None:
        """Returns the model itself, unless it has been collected."""

    def problem_with_changing(self, parameter: Tensor) -> str | None:
        """Returns why no change that a forward pass makes to it can be right on this mesh."""


class _Findings(NamedTuple):
    """What one rank has found, or the sum over all ranks. Each is 0 if there is nothing to do."""

    problems: float
    replica_imbalance: float
    changed_freezing: float
    outside_gradients: float
    new_outside_parameters: float
    manual_updates: float
    changed_parameters: float
    untrusted_parameters: float
    changed_buffers: float
    changed_by_loss: float
    cannot_repeat: float


class _LateChecksums(NamedTuple):
    """Functions that give the model's checksums of one moment, and may wait for the device."""

    parameters: Callable[[], dict[Tensor, int]]
    buffers: Callable[[], dict[str, int]]


class Review:
    """Reviews the passes of one model, on a mesh of several ranks."""

    def __init__(self, grad_sync: GradSync, model: ReviewedModel, leaves: LeafRegistry) -> None:
        mesh = grad_sync.mesh
        self.model = model
        # Counts the models as they are put on a mesh, alike on every rank.
        self.number = leaves.models_added
        self._mesh = mesh
        self._autograd = grad_sync.autograd
        self._operations = leaves.operations
        self._leaves = leaves
        self._specs = {parameter: grad_sync.specs[parameter] for parameter in model.names}
        self._replicas = Replicas(mesh, self._operations, self._specs)
        self._outside = OutsideParameters(mesh, leaves)
        self._manual_updates = ManualUpdates(mesh, leaves)
        self._freezing = Freezing(
            mesh,
            self._operations,
            names=model.names,
            trains=self._autograd.requires_grad,
            of_experts={
                name for weight, name in model.names.items() if self._specs[weight].is_one_expert
            },
        )
        self._changes = ForwardChanges()
        self._reviews = 0
        # As the passes that are under way began.
        self._before = _LateChecksums(dict, dict)
        # As they ended.
        self._after: _LateChecksums | None = None
        # Both of those, for each pass whose changes have not been looked at.
        self._unread: list[tuple[_LateChecksums, _LateChecksums]] = []
        self._table_hooks = contextlib.ExitStack()

        # In `forward_backward`:
        self._has_finished_passes = False
        self._loss_state: LossState | None = None
        self._iterations: PowerIterations | None = None
        # Whether any model has a spectral norm, as agreed when so many had been put on a mesh.
        self._has_spectral_norms = False
        self._models_seen = 0

        # In the script's own passes: its last call of the model, until the backward pass.
        self._call: Repeatable | None = None
        # Whether the last backward pass followed a call, as the next then likely will.
        self._expects_call = False
        # As a micro-batch of `step.batches` began that may have no call to repeat.
        self._before_own_pass: dict[tuple[str, str], int] = {}

        leaves.add_model(grad_sync, self._outside.synchronize)

    # For `forward_backward`

    @contextlib.contextmanager
    def around_forward_backward(self, passes: RepeatableWithLoss) -> Iterator[None]:
        """Wraps `forward_backward`, which must end with `finish_passes`."""
        if not self._has_finished_passes:
            self._leaves.search()
            self._outside.synchronize_for_first_passes()
        self._leaves.follow_optimizers()
        self._leaves.take_reached()
        self._call = None
        self._before = self._start_checksums()
        self._leaves.is_in_passes = True
        self._mesh.gradient_factor = self._mesh.data_size
        self._scale_averaged(1 / self._mesh.data_size)
        if is_thorough(self._reviews) and self._mesh.data_size > 1:
            self._loss_state = LossState(self._mesh, self._operations, passes)
        try:
            self._iterations = self._plan_power_iterations(passes)
            self._hook_tables()
            with self._outside.around_forward_backward():
                yield
        finally:
            self._table_hooks.close()
            self._iterations = None
            self._loss_state = None
            self._leaves.is_in_passes = False
            self._mesh.gradient_factor = 1
            self._scale_averaged(self._mesh.data_size)

    def around_micro_batches(self) -> AbstractContextManager[None]:
        """Wraps the passes themselves."""
        return self._iterations.active() if self._iterations else contextlib.nullcontext()

    def begin_micro_batch(self, is_padding: bool) -> None:
        """Precedes each forward pass."""
        if self._iterations:
            self._iterations.begin_micro_batch(is_padding)

    def around_loss(self) -> AbstractContextManager[None]:
        """Wraps the loss function, for the first micro-batch."""
        return self._loss_state.watching() if self._loss_state else contextlib.nullcontext()

    def tables_kept(self) -> AbstractContextManager[None]:
        """Wraps padding, whose samples may be of another step, and so must renormalise no row."""
        tensors = [tensor for table in self.model.tables for tensor in (table.weight, table.marks)]
        return values_kept(self._mesh, self._operations, tensors)

    def end_micro_batches(self, loss: Tensor) -> Callable[[], float]:
        """Begins to read the checksums, and this rank's part of the loss, a float64 scalar."""
        self._start_reading_end()
        return self._operations.start_reading(loss)

    def finish_passes(self, loss: Callable[[], float], passes: Repeatable) -> Tensor:
        """Reviews the passes, and returns the sum of all ranks' `loss` on the device."""
        self._has_finished_passes = True
        if self._iterations:
            self._iterations.share_last_vectors()
            self._report(self._iterations.problem)
        total = self._review(loss, passes)
        return self._operations.doubles([total], self._mesh.backend.device)[0]

    def _scale_averaged(self, factor: float) -> None:
        """Scales the gradients that a wrapper will average, where they must be summed."""
        if factor != 1:
            averaged = self._leaves.averaged_by_wrappers(self._mesh)
            for parameter in filter(self._autograd.has_gradient, averaged):
                self._autograd.apply_change(parameter.grad, scale(factor))

    # For the script's own passes

    @contextlib.contextmanager
    def around_own_pass(self) -> Iterator[None]:
        """Wraps the script's code for one micro-batch of `step.batches`."""
        if self._is_trained() and not self._expects_call:
            self._before_own_pass = self._checksums_by_name_and_shape()
            self._hook_tables()
        try:
            yield
        finally:
            self._before_own_pass = {}
            self._table_hooks.close()

    def begin_call(self, call: Repeatable) -> None:
        """Precedes a call of the model, with gradients, that the script makes itself."""
        if self._leaves.is_in_passes or not self._is_trained():
            return
        self._call = call
        self._before = self._start_checksums()
        self._hook_tables()

    def end_backward(self) -> None:
        """Begins to read the checksums for `finish_backward`."""
        if not self._leaves.is_in_passes:
            self._start_reading_end()

    def finish_backward(self, *, may_wait: bool = True) -> None:
        """Reviews a backward pass that the script has run itself.

        Unless `may_wait`, what needs the device's checksums is left to a later pass of the step.
        """
        # This model is then used by another's loss, and what else is reached is the other's.
        if self._leaves.is_in_passes:
            return
        if not self._reviews:
            self._leaves.search()
            # These had no hook yet. The next pass that reaches one shows whether it has changed.
            leaves = self._leaves.all()
            in_no_optimizer = {leaf: tensor for leaf, tensor in leaves.items() if not leaf.slot}
            weights = self._model_checksum(self._parameter_checksums())
            self._manual_updates.find(in_no_optimizer, weights)
        call = self._call
        self._call = None
        self._expects_call = call is not None
        if call is None and self._before_own_pass:
            for (name, shape), checksum in self._checksums_by_name_and_shape().items():
                if self._before_own_pass.get((name, shape), checksum) != checksum:
                    self._report(_UNREPEATABLE.format(name))
        self._before_own_pass = {}
        self._table_hooks.close()
        self._review(None, call, may_wait=may_wait or is_thorough(self._reviews))
        self._leaves.follow_optimizers()

    # For evaluation, and the check of a plan

    def other_leaves(self) -> list[Tensor]:
        """Returns what a trial's backward pass must leave alone, beside the model's parameters."""
        return list(self._leaves.all().values())

    def merge_tables(self) -> None:
        """Gives every rank the rows that any has renormalised. Every rank calls it."""
        for table in self.model.tables:
            spec = self._specs[table.weight]
            if group := self._mesh.host_group_in(spec.layout.grid, spec.summed_axes, "max_norm"):
                embeddings.merge_rows(table, group)

    # The review itself

    def _review(
        self, loss: Callable[[], float] | None, passes: Repeatable | None, *, may_wait: bool = True
    ) -> float:
        """Looks on this rank, sums the findings, and acts on them on all ranks together.

        `loss` is None after a script's own backward pass, and `passes` if it bypassed the model.
        """
        is_own_pass = loss is None
        self.merge_tables()
        after = self._after or self._start_checksums()
        self._after = None
        if passes:
            self._unread.append((self._before, after))
        checksums = after.parameters() if may_wait else {}
        suspects = self._find_suspects() if passes and may_wait else Suspects([], [])
        outside, others = self._split_reached(is_own_pass)
        weights = self._model_checksum(after.parameters()) if others and is_own_pass else None
        updated = self._manual_updates.find(others, weights)
        own = _Findings(
            problems=self.model.problem is not None,
            replica_imbalance=self._replicas.imbalance(checksums) if may_wait else 0,
            changed_freezing=self._freezing.has_changed(),
            outside_gradients=len(outside),
            new_outside_parameters=not self._outside.are_matched(outside),
            manual_updates=len(updated),
            changed_parameters=len(suspects.parameters),
            untrusted_parameters=suspects.has_untrusted_parameters,
            changed_buffers=len(suspects.buffers),
            changed_by_loss=len(self._loss_state.changed) if self._loss_state else 0,
            cannot_repeat=passes is None,
        )
        total_loss, *sums = self._mesh.reduce_on_host([loss() if loss else 0.0, *own])
        found = _Findings(*sums)
        if any(found):
            log.debug("review %d of model %d: %s", self._reviews, self.number, found)
        self._reviews += 1
        self.model.is_thorough = is_thorough(self._reviews)

        if found.problems:
            raise_any(self._mesh, self.model.problem)
        if found.changed_freezing:
            self._freezing.check()
        if found.replica_imbalance:
            self._replicas.reconcile(checksums, self.model.names)
        if found.manual_updates:
            self._manual_updates.compare(updated)
        if found.new_outside_parameters:
            self._outside.match_new(outside)
        if found.outside_gradients:
            self._outside.reduce(outside, compares=may_wait or bool(found.new_outside_parameters))
        has_suspects = found.changed_parameters or found.changed_buffers
        if passes and has_suspects and not found.cannot_repeat:
            with without_iterating(self._accepted_spectral_norms()):
                self._check_by_repeating(passes, suspects, found)
        if self._loss_state and found.changed_by_loss:
            with without_iterating(self._accepted_spectral_norms()):
                problem = self._loss_state.check(
                    suspects.parameters, on_mesh=self._leaves.ids_on_mesh()
                )
            raise_any(self._mesh, problem)
        return total_loss

    def _report(self, problem: str | None) -> None:
        """Keeps this rank's first problem, which the next review raises on every rank."""
        self.model.problem = self.model.problem or problem

    def _split_reached(self, is_own_pass: bool) -> tuple[set[Leaf], dict[Leaf, Tensor]]:
        """Returns the outside parameters that have got a gradient, and the other such leaves."""
        outside = set()
        others = {}
        for leaf, tensor in self._leaves.take_reached().items():
            # Where the script makes the inputs, an optimizer of plain tensors may be for those.
            may_be_input = is_own_pass and tensor.ndim > 1
            if leaf.slot and (leaf.slot.is_beside_parameters or not may_be_input):
                outside.add(leaf)
            else:
                others[leaf] = tensor
        return outside, others

    def _find_suspects(self) -> Suspects:
        """Looks at the changes of all the passes that have not been looked at."""
        unread = self._unread
        self._unread = []
        found = [
            self._changes.find(
                self._read(before),
                self._read(after),
                model=self.model,
                is_thorough=is_thorough(self._reviews),
            )
            for before, after in unread
        ]
        suspects = Suspects(
            list(dict.fromkeys(parameter for own in found for parameter in own.parameters)),
            list(dict.fromkeys(name for own in found for name in own.buffers)),
            has_untrusted_parameters=any(own.has_untrusted_parameters for own in found),
        )
        for parameter in suspects.parameters:
            self._report(self.model.problem_with_changing(parameter))
        return suspects

    def _check_by_repeating(self, passes: Repeatable, suspects: Suspects, found: _Findings) -> None:
        changed = {parameter: self.model.names[parameter] for parameter in suspects.parameters}
        checks = RepeatChecks(self._mesh, self._operations, passes=passes, changed=changed)
        must_check_parameters = bool(found.untrusted_parameters)
        if found.changed_parameters and not must_check_parameters:
            must_check_parameters = not checks.repeat_once()
        problems = []
        if must_check_parameters:
            problems.append(checks.check_parameters())
        if found.changed_buffers:
            norms = self._accepted_spectral_norms()
            vectors = [vector for norm in norms for vector in norm.vectors()]
            problem = checks.check_buffers(self.model, self._checksums_by_name, steered=vectors)
            problems.append(problem)
        problems.append(self.model.problem)
        raise_any(self._mesh, next(filter(None, problems), None))
        self._changes.trust(suspects)

    def _hook_tables(self) -> None:
        """Reports a `max_norm` table that is also used whole, until `_table_hooks` is closed."""
        self._table_hooks.close()
        if self._mesh.data_size == 1:
            return
        for table in self.model.tables:
            if self._autograd.requires_grad(table.weight):
                problem = embeddings.USED_WHOLE.format(self.model.names[table.weight])
                self._table_hooks.callback(table.watch_other_uses(partial(self._report, problem)))

    # Checksums

    def _is_trained(self) -> bool:
        return any(map(self._autograd.requires_grad, self.model.names))

    def _parameter_checksums(self) -> dict[Tensor, int]:
        return self._start_parameter_checksums()()

    def _start_parameter_checksums(self) -> Callable[[], dict[Tensor, int]]:
        parameters = list(self.model.names)
        read = self._operations.start_checksums(parameters)
        return lambda: dict(zip(parameters, read(), strict=True))

    def _start_checksums(self) -> _LateChecksums:
        buffers = start_state_checksums(self._mesh, self._operations, self.model)
        return _LateChecksums(self._start_parameter_checksums(), buffers)

    def _start_reading_end(self) -> None:
        """Starts the checksums ahead of the wait for the gradients, unless the review writes."""
        self._outside.start_checksums()
        will_write = self.model.tables or self._iterations
        self._after = None if will_write else self._start_checksums()

    def _without_tables(self, checksums: Mapping[Tensor, int]) -> dict[Tensor, int]:
        """Leaves out the `max_norm` tables, which every forward pass may change."""
        tables = {table.weight for table in self.model.tables}
        return {weight: checksum for weight, checksum in checksums.items() if weight not in tables}

    def _read(self, late: _LateChecksums) -> Checksums:
        return Checksums(self._without_tables(late.parameters()), late.buffers())

    def _model_checksum(self, checksums: Mapping[Tensor, int]) -> int | None:
        """Returns one checksum for all weights, or None if they are frozen and so never step."""
        if not self._is_trained():
            return None
        return combined(list(self._without_tables(checksums).values()))

    def _checksums_by_name(self) -> dict[str, int]:
        checksums = self._without_tables(self._parameter_checksums())
        return {self.model.names[parameter]: checksum for parameter, checksum in checksums.items()}

    def _checksums_by_name_and_shape(self) -> dict[tuple[str, str], int]:
        """Includes the buffers, with their shapes, so that a cache which grows is not compared."""
        checksums = {(name, ""): checksum for name, checksum in self._checksums_by_name().items()}
        if self._mesh.data_size * self._mesh.sp == 1:
            return checksums
        vectors = {id(vector) for norm in self.model.spectral_norms for vector in norm.vectors()}
        buffers = {
            (name, str(buffer.shape)): buffer
            for name, buffer in self.model.buffers().items()
            if id(buffer) not in vectors
        }
        checksums |= zip(buffers, self._operations.checksums(list(buffers.values())), strict=True)
        return checksums

    # Spectral norms

    def _plan_power_iterations(self, passes: RepeatableWithLoss) -> PowerIterations | None:
        """Counts how often a micro-batch calls each spectral norm, if any rank has one."""
        mesh = self._mesh
        if mesh.data_size == 1:
            return None
        if self._models_seen != self._leaves.models_added:
            self._models_seen = self._leaves.models_added
            if len(self._all_spectral_norms()) > len(self.model.spectral_norms):
                # Another model may only await collection.
                gc.collect()
            has_any = bool(self._all_spectral_norms())
            self._has_spectral_norms = any(gather(mesh, has_any))
        if not self._has_spectral_norms:
            return None

        norms = self._all_spectral_norms()
        if mesh.pp > 1:
            own = self.model.spectral_norms
            calls = Counter(norm for norm in own if norm.is_training())
        else:
            with without_iterating(norms) as calls, passes.buffers_kept():
                passes.repeat_with_loss()
        expected = Counter({norm: calls[norm] for norm in norms})
        return PowerIterations(mesh, self._operations, expected)

    def _all_spectral_norms(self) -> list[SpectralNorm]:
        """Returns every model's, since a generator's loss may call the discriminator."""
        reviews = [model.review for model in self._leaves.models_on(self._mesh)]
        return [norm for review in reviews if review for norm in review.model.spectral_norms]

    def _accepted_spectral_norms(self) -> Sequence[SpectralNorm]:
        """Returns those whose vectors may feed the next call. In a script's own loop, all may."""
        return self._iterations.called_norms if self._iterations else self.model.spectral_norms
