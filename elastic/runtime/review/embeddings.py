"""Embeddings with `max_norm`, whose lookups renormalise rows of the weight in place.

One process renormalises the rows of all micro-batches, and a rank only those of its own. So each
rank marks the rows that it looks up, and gets the others' before the optimizer's step.
"""

from collections.abc import Callable
from typing import Protocol

from elastic.collectives.group import Group, Tensor

OTHER_USE = (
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

    def write(self, rows: Tensor, values: Tensor) -> None: ...

    def watch_other_uses(self, report: Callable[[], None]) -> Callable[[], object]:
        """Reports a gradient for an unmarked row, until what this returns is called."""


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
