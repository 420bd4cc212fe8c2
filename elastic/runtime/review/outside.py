"""Reduces the gradients of parameters outside the model, such as a loss's learned temperature.

A tensor counts as one if an optimizer has it, and a backward pass through the model reaches it.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Set

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.review.leaves import Leaf, LeafRegistry
from elastic.runtime.review.matching import Candidate, Matches, match
from elastic.runtime.review.operations import (
    broadcast_copy,
    combined,
    gather,
    imbalance,
    raise_any,
)
from elastic.runtime.review.replicas import align

log = logging.getLogger(__name__)

_OUTSIDE = "a parameter of shape {} that is not the model's "
_FIX = "make it an attribute of the model before elastic.parallelize."
_UNMATCHED = (
    f"{_OUTSIDE}has got a gradient, and the ranks cannot tell which of their tensors are its "
    f"copies. Give it to the same optimizer on every rank, or {_FIX}"
)
_DIFFERS = (
    f"{_OUTSIDE}has other values on one rank than on another. Seed all ranks alike before you "
    f"make it and change it only between steps, or {_FIX}"
)
_PARTIAL = (
    f"{_OUTSIDE}is used between a column and a row, where a rank of tp has only part of its "
    "gradient. Register it in a module with the role headwise, before elastic.parallelize."
)
# How far the ranks of tp may be apart on a gradient that each has whole, as in 16 bits.
_TP_TOLERANCE = 0.05


class OutsideParameters:
    """Matches the outside parameters of one model across ranks, and reduces their gradients."""

    def __init__(self, mesh: JobMesh, leaves: LeafRegistry) -> None:
        self._mesh = mesh
        self._operations = leaves.operations
        self._leaves = leaves
        self._device = mesh.backend.device
        # In the same order on every rank. Not weak, since ranks collect garbage at other times.
        self._matched: dict[Leaf, Tensor] = {}
        # What `grad` held before the passes.
        self._earlier_gradients: dict[Leaf, Tensor] = {}
        # This rank's own values, of those that have rank 0's during the first passes.
        self._own_values: dict[Leaf, Tensor] = {}
        # Gives the checksums of `_matched` as the passes ended.
        self._checksums: Callable[[], list[int]] = list

    def start_checksums(self) -> None:
        """Begins to read what `reduce` compares, ahead of the step's wait for the device."""
        self._checksums = self._operations.start_checksums(list(self._matched.values()))

    def are_matched(self, reached: Set[Leaf]) -> bool:
        """Returns whether the other ranks' copies of all of them are known."""
        return all(leaf in self._matched for leaf in reached)

    def synchronize(self, tensors: Mapping[Leaf, Tensor]) -> None:
        """Gives rank 0's values to tensors in one optimizer with the model's, as every rank makes.

        A script that calls backward itself has no later point at which all ranks are sure to meet.
        """
        # A frozen stage's optimizer may have none of the model's. `forward_backward` sees to pp.
        if self._mesh.pp > 1:
            return
        for leaf, tensor in tensors.items():
            if not leaf.is_synchronized:
                leaf.is_synchronized = True
                self._broadcast(tensor)

    def synchronize_for_first_passes(self) -> None:
        """Gives rank 0's values to all that may turn out to be parameters. Every rank calls it.

        Only the passes show which are. The others get their own values back afterwards.
        """
        tensors = self._candidates()
        leaves = list(tensors)
        ranks = self._describe_on_all_ranks(tensors, reached=set())
        for indices in match(ranks).matched:
            checksums = {own[index].checksum for own, index in zip(ranks, indices, strict=True)}
            if len(checksums) == 1:
                continue
            leaf = leaves[indices[self._mesh.rank]]
            assert leaf.slot is not None
            # One that is stepped together with the model trains with it, even if only later.
            if not leaf.slot.is_beside_model:
                self._own_values[leaf] = self._operations.copy(tensors[leaf], self._device)
            self._broadcast(tensors[leaf])

    @contextlib.contextmanager
    def around_forward_backward(self) -> Iterator[None]:
        """Sets earlier gradients aside during `forward_backward`, which includes `reduce`."""
        # What the passes add is summed over stages and data ranks, but what was there is on each.
        for leaf, tensor in self._leaves.all().items():
            gradient = self._operations.take_gradient(tensor)
            if gradient is not None:
                self._earlier_gradients[leaf] = gradient
        try:
            yield
        finally:
            for leaf, tensor in self._leaves.all().items():
                self._finish_unreduced(leaf, tensor)
            self._earlier_gradients.clear()
            while self._own_values:
                leaf, values = self._own_values.popitem()
                if (tensor := leaf.reference()) is not None and leaf not in self._matched:
                    self._operations.write(tensor, values)

    def match_new(self, reached: Set[Leaf]) -> None:
        """Finds all ranks' copies of those that are reached for the first time on any rank."""
        tensors = self._candidates()
        leaves = list(tensors)
        ranks = self._describe_on_all_ranks(tensors, reached)
        matches = match(ranks)
        self._refuse_unmatched(matches, list(tensors.values()))
        matched = [
            leaves[indices[self._mesh.rank]]
            for indices in matches.matched
            if any(own[index].has_gradient for own, index in zip(ranks, indices, strict=True))
        ]
        log.debug("reducing the gradients of %d more parameters outside the model", len(matched))
        if self._mesh.tp > 1:
            self._check_are_whole_under_tp([tensors[leaf] for leaf in matched])
        for leaf in matched:
            leaf.is_reduced = True
            self._matched[leaf] = tensors[leaf]
        self.start_checksums()

    def reduce(self, reached: Set[Leaf], *, compares: bool) -> None:
        """Leaves one process's gradient in each that any rank has reached. Every rank calls it.

        Unless it `compares` the ranks' values, a later pass of the step must.
        """
        group = self._mesh.group()
        checksums = self._checksums() if compares else [0] * len(self._matched)
        # Three numbers for each parameter.
        flags: list[float] = []
        for (leaf, tensor), checksum in zip(self._matched.items(), checksums, strict=True):
            flags.append(leaf in reached)
            flags.append(self._operations.has_sparse_gradient(tensor))
            flags.append(imbalance(combined([checksum]), group.rank, group.size))
        totals = self._mesh.reduce_on_host(flags)
        is_used = dict(zip(self._matched, totals[0::3], strict=True))
        is_sparse = dict(zip(self._matched, totals[1::3], strict=True))
        differs = dict(zip(self._matched, totals[2::3], strict=True))
        used = {leaf: tensor for leaf, tensor in self._matched.items() if is_used[leaf]}
        self._reconcile([tensor for leaf, tensor in used.items() if differs[leaf]])
        self._sum_gradients(used, is_sparse)

    def _finish_unreduced(self, leaf: Leaf, tensor: Tensor) -> None:
        """Gives back what `grad` held before the passes, unless `reduce` has included that."""
        operations = self._operations
        earlier = self._earlier_gradients.get(leaf)
        is_reduced = leaf in self._matched and earlier is None
        if is_reduced or not operations.has_gradient(tensor):
            if earlier is not None:
                operations.restore_gradient(tensor, earlier)
            return
        # A script that reduces such a gradient itself takes the mean, as it would under DDP.
        is_sparse = operations.has_sparse_gradient(tensor)
        gradient = operations.take_gradient(tensor)
        # Paddle's sparse ones stay where they are, so this may be from before the passes.
        if gradient is None:
            return
        terms = [(gradient, float(self._mesh.gradient_factor))]
        if earlier is not None:
            terms.append((earlier, 1.0))
        total = operations.weighted_sum(tensor, terms, self._device)
        operations.set_gradient(tensor, total, is_sparse)

    def _sum_gradients(self, used: Mapping[Leaf, Tensor], is_sparse: Mapping[Leaf, float]) -> None:
        # As in DDP, a gradient that was reduced earlier is averaged again, and stays as it is.
        world_size = self._mesh.sizes.world_size
        totals = {}
        works = []
        for leaf, tensor in used.items():
            terms = []
            gradient = self._operations.take_gradient(tensor)
            if gradient is not None:
                terms.append((gradient, self._mesh.pp * self._mesh.gradient_factor / world_size))
            if leaf in self._earlier_gradients:
                terms.append((self._earlier_gradients.pop(leaf), 1 / world_size))
            totals[leaf] = self._operations.weighted_sum(tensor, terms, self._device)
            works.append(self._mesh.group().all_reduce(totals[leaf], blocking=False))
        for work in works:
            work.result()
        for leaf, tensor in used.items():
            self._operations.set_gradient(tensor, totals[leaf], bool(is_sparse[leaf]))

    def _broadcast(self, tensor: Tensor) -> None:
        values = broadcast_copy(self._mesh, self._operations, tensor, group=self._mesh.group())
        self._operations.write(tensor, values)

    def _reconcile(self, unequal: list[Tensor]) -> None:
        problem = None
        for tensor in unequal:
            if not align(self._mesh, self._operations, tensor, group=self._mesh.group()):
                problem = problem or _DIFFERS.format(list(tensor.shape))
        if unequal:
            raise_any(self._mesh, problem)

    def _candidates(self) -> dict[Leaf, Tensor]:
        """Returns the tensors in optimizers that have not been matched yet."""
        self._leaves.forget_garbage()
        tensors = self._leaves.in_optimizers()
        return {leaf: tensor for leaf, tensor in tensors.items() if leaf not in self._matched}

    def _describe_on_all_ranks(
        self, tensors: Mapping[Leaf, Tensor], reached: Set[Leaf]
    ) -> list[list[Candidate]]:
        checksums = self._operations.checksums(list(tensors.values()))
        own = []
        for leaf, checksum in zip(tensors, checksums, strict=True):
            assert leaf.slot is not None
            own.append(Candidate(leaf.slot.key, leaf.slot.age, checksum, leaf in reached))
        ranks = gather(self._mesh, own)
        return [[Candidate(*fields) for fields in candidates] for candidates in ranks]

    def _refuse_unmatched(self, matches: Matches, tensors: list[Tensor]) -> None:
        if matches.unmatched:
            rank, index = matches.unmatched[0]
            shape = list(tensors[index].shape) if rank == self._mesh.rank else None
            shapes = gather(self._mesh, shape)
            raise TrainingError(_UNMATCHED.format(shapes[rank]))

    def _check_are_whole_under_tp(self, tensors: list[Tensor]) -> None:
        """Refuses a tensor whose gradient differs between the ranks of tp."""
        operations = self._operations
        problem = None
        for tensor in tensors:
            gradient = operations.take_gradient(tensor)
            terms = [] if gradient is None else [(gradient, 1.0)]
            own = operations.weighted_sum(tensor, terms, self._device)
            if gradient is not None:
                operations.restore_gradient(tensor, gradient)
            first = broadcast_copy(self._mesh, operations, own, group=self._mesh.group("tp"))
            if operations.distance(own, first) > _TP_TOLERANCE * operations.magnitude(first):
                problem = problem or _PARTIAL.format(list(tensor.shape))
        raise_any(self._mesh, problem)
