"""Refuses a tensor outside the model that the script trains with no optimizer.

Nothing tells which tensors on other ranks are its copies, so its gradient stays this rank's own.
That is harmless for a teacher that nobody has frozen, or for an input, until the script steps it.
"""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.review.leaves import Leaf, LeafRegistry
from elastic.runtime.review.operations import gather

# A tensor's shape, and its new checksum.
Change = tuple[list[int], int]


class _LastSeen(NamedTuple):
    checksum: int
    # Of the model's weights at that time, or None if that is of no interest.
    weights: int | None


class ManualUpdates:
    """Notices such tensors changing between one gradient and the next."""

    def __init__(self, mesh: JobMesh, leaves: LeafRegistry) -> None:
        self._mesh = mesh
        self._operations = leaves.operations
        self._objects = leaves.objects
        self._seen: weakref.WeakKeyDictionary[Leaf, _LastSeen] = weakref.WeakKeyDictionary()

    def find(self, reached: Mapping[Leaf, Tensor], weights: int | None) -> list[Change]:
        """Returns the change of each that has been changed since its last gradient.

        A plain tensor that changes while the model's `weights` do not is an input that is being
        optimised, as in adversarial training, and is each rank's own. None rules that out.
        """
        # FSDP2's gathered parameters are left with no gradient, and no memory either.
        has_gradient = self._operations.has_gradient
        leaves = {leaf: tensor for leaf, tensor in reached.items() if has_gradient(tensor)}
        checksums = self._operations.checksums(list(leaves.values()))
        changed = []
        for (leaf, tensor), checksum in zip(leaves.items(), checksums, strict=True):
            earlier = self._seen.get(leaf)
            self._seen[leaf] = _LastSeen(checksum, weights)
            if earlier is None or earlier.checksum == checksum:
                continue
            has_stepped = weights is None or weights != earlier.weights
            if has_stepped or self._objects.is_parameter(tensor):
                changed.append((list(tensor.shape), checksum))
        return sorted(changed)

    def compare(self, changed: list[Change]) -> None:
        """Refuses unless all ranks have made the same changes. Every rank calls it."""
        ranks = gather(self._mesh, changed)
        for shape, checksum in (change for own in ranks for change in own):
            if not all([shape, checksum] in own for own in ranks):
                raise TrainingError(
                    f"a tensor of shape {shape} that is not a parameter of the model gets "
                    "gradients, and the script has updated it differently on each rank. Make it "
                    "a Parameter and give it to an optimizer, or make it an attribute of the "
                    "model before elastic.parallelize. If it should not train, freeze it."
                )
