"""Refuses parameters that have been frozen by their position, in a list that lacks other ranks'.

`list(model.parameters())[:k]` then means each stage's first `k`. That shows as the same cut through
the lists of several stages, which a script that goes by names does not make. Likewise `ep` removes
other ranks' experts, and the same cut then parts each rank's own.
"""

import itertools
import re
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.review.operations import TensorOperations, gather

# A stage's parameters in order: whether each trains, by its name.
_Stage = dict[str, bool]
_MAX_NESTING = 4


class _Cut(NamedTuple):
    """A stage whose parameters train on one side of a position, and are frozen on the other."""

    position: int
    length: int
    begins_frozen: bool
    # A frozen parameter next to that position.
    name: str

    def is_like(self, other: "_Cut") -> bool:
        """Returns whether both are as far from one end, or at the same fraction."""
        if self.begins_frozen != other.begins_frozen:
            return False
        apart = abs(self.position * other.length - other.position * self.length)
        is_same_fraction = apart < max(self.length, other.length)
        is_same_from_end = self.length - self.position == other.length - other.position
        return self.position == other.position or is_same_from_end or is_same_fraction


class Freezing:
    """Follows which of one model's parameters train."""

    def __init__(
        self,
        mesh: JobMesh,
        operations: TensorOperations,
        *,
        names: Mapping[Tensor, str],
        trains: Callable[[Tensor], bool],
        of_experts: Container[str],
    ) -> None:
        """`of_experts` names the parameters that `ep` leaves to only some ranks."""
        self._of_experts = of_experts
        self._mesh = mesh
        self._operations = operations
        self._names = names
        self._trains = trains
        # What the script has frozen while the model was whole is right.
        self._checked = self._stage()

    def has_changed(self) -> bool:
        """Returns whether this stage needs a `check`."""
        return self._mesh.pp * self._mesh.ep > 1 and self._stage() != self._checked

    def check(self) -> None:
        """Raises if stages are cut alike. Every rank calls it."""
        own = self._stage()
        ranks = gather(self._mesh, own)
        stages = [ranks[rank] for rank in self._mesh.sizes.group("pp", 0)]
        shared = set.intersection(*map(set, stages))
        cuts = [cut for stage in stages if (cut := _cut_of(stage, shared))]
        for one, other in itertools.combinations(cuts, 2):
            if one.is_like(other) and not _goes_by_kind(stages):
                raise TrainingError(
                    f"{one.name} and {other.name} are frozen at the same place in their pipeline "
                    "stages, as by list(model.parameters())[:k]. With pp that list has only one "
                    "stage's parameters. Freeze by name, or before elastic.parallelize."
                )
        if self._mesh.ep > 1:
            self._check_experts(own)
        self._checked = own

    def _check_experts(self, own: _Stage) -> None:
        cut = _cut_of(own, shared=set()) if _parts_experts(own, self._of_experts) else None
        cuts = [_Cut(*found) for found in gather(self._mesh, cut) if found]
        for one, other in itertools.combinations(sorted(set(cuts)), 2):
            if one.name != other.name and one.is_like(other):
                raise TrainingError(
                    f"{one.name} and {other.name} are frozen at the same place among their ranks' "
                    "experts, as by list(model.parameters())[:k]. With ep that list has only one "
                    "rank's experts. Freeze by name, or before elastic.parallelize."
                )

    def _stage(self) -> _Stage:
        return {name: self._trains(parameter) for parameter, name in self._names.items()}


def _cut_of(stage: _Stage, shared: set[str]) -> _Cut | None:
    runs = [list(names) for _, names in itertools.groupby(stage, stage.get)]
    if len(runs) != 2:
        return None
    # A weight that every stage has, such as a position table, is at the same place in all.
    if any(map(shared.issuperset, runs)):
        return None
    before, after = runs
    begins_frozen = not stage[before[0]]
    name = before[-1] if begins_frozen else after[0]
    return _Cut(len(before), len(stage), begins_frozen=begins_frozen, name=name)


def _parts_experts(stage: _Stage, of_experts: Container[str]) -> bool:
    """Returns whether some layer's experts are frozen unlike each other."""
    for are_experts, names in itertools.groupby(stage, of_experts.__contains__):
        kinds = {(re.sub(r"\.\d+\.", ".", name), stage[name]) for name in names}
        if are_experts and len(dict(kinds)) < len(kinds):
            return True
    return False


def _goes_by_kind(stages: list[_Stage]) -> bool:
    """Returns whether all layers have the same parts frozen, such as their attention."""
    names = {name: trains for stage in stages for name, trains in stage.items()}
    # Drop the numbers from the front of each name, until the layers' names coincide.
    for numbers in range(1, _MAX_NESTING + 1):
        kinds = {name: re.sub(r"\d+", "", name, count=numbers) for name in names}
        if len(set(kinds.values())) < len(names):
            break
    frozen = {kinds[name] for name, trains in names.items() if not trains}
    return frozen.isdisjoint(kinds[name] for name, trains in names.items() if trains)
