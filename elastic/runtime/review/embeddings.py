"""Merges the weights of embeddings with `max_norm`, whose lookups renormalise rows in place.

One process renormalises the rows of all micro-batches, and a rank only those of its own. So each
rank marks the rows that it looks up, and gets the others' before the optimizer's step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from elastic.collectives.group import Group, Tensor
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.parallel.plan import Module

USED_WHOLE = (
    "{} is renormalised by an embedding's max_norm and is also used whole, as by a tied head, so "
    "each micro-batch would depend on those of other ranks. Leave max_norm out, and renormalise "
    "the weight after the optimizer's step."
)


class RenormalisedTable(Protocol):
    """The weight of such an embedding."""

    weight: Tensor
    # An int32 for each row, which a lookup sets to 1.
    marks: Tensor

    def read(self, rows: Tensor, is_wanted: Tensor) -> Tensor:
        """Returns a copy of those rows, with zeros in place of the unwanted ones."""

    def write(self, rows: Tensor, values: Tensor) -> None:
        """Overwrites those rows."""

    def watch_other_uses(self, report: Callable[[], None]) -> Callable[[], object]:
        """Reports a gradient for an unmarked row, until what this returns is called."""


def find_tables(
    grad_sync: GradSync,
    names: Mapping[Tensor, str],
    *,
    holders: Iterable[tuple[Module, Tensor]],
    renormalises: Callable[[Module], bool],
) -> tuple[dict[Tensor, list[Module]], str | None]:
    """Returns the embeddings of each weight with a `max_norm`, and the problem with a tied one.

    `holders` pairs each module with each of its own parameters.
    """
    owners = defaultdict(list)
    for module, parameter in holders:
        owners[parameter].append(module)
    tables = {}
    problem = None
    # In the whole model's order, in which all ranks merge them.
    for weight in sorted(names, key=lambda weight: grad_sync.specs[weight].number):
        if not any(map(renormalises, owners[weight])):
            continue
        if all(map(renormalises, owners[weight])):
            tables[weight] = owners[weight]
        elif grad_sync.mesh.data_size * grad_sync.mesh.pp > 1:
            problem = USED_WHOLE.format(names[weight])
    return tables, problem


def merge_rows(table: RenormalisedTable, group: Group) -> None:
    """Gives all replicas each marked row, as the first rank that has looked it up has left it.

    Copying keeps their bits equal. Renormalising would not, since a second time may round anew.
    """
    priority = group.size - group.rank
    owners = table.marks * priority
    table.marks.zero_()
    group.all_reduce(owners, "max")
    rows = owners.nonzero().flatten()
    if rows.shape[0]:
        values = table.read(rows, owners[rows] == priority)
        group.all_reduce(values)
        table.write(rows, values)
