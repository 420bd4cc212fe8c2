"""What the shapes of fleet's weights say about which columns are fused, where nothing else does."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# With half as many key heads as query heads, such a column has the width of a plain one.
_KEYS_AND_VALUES = re.compile(r"kv|key_?value")
# Only their names tell a gate and its values from such queries, keys and values.
_GATE = re.compile(r"(.*\.)?(gate|w1|wi_0)[^.]*")


class Matrix(NamedTuple):
    """A whole weight of shape `[inputs, outputs]`. Fleet shards a column's outputs."""

    name: str
    inputs: int
    outputs: int
    is_column: bool
    is_row: bool


def before_each_row(matrices: Iterable[Matrix]) -> Iterator[tuple[list[Matrix], Matrix]]:
    """Yields the columns since the last row, with the row that follows them."""
    columns = []
    for matrix in matrices:
        if matrix.is_column:
            columns.append(matrix)
        elif matrix.is_row:
            yield columns, matrix
            columns = []


def look_plain(columns: list[Matrix], row: Matrix) -> bool:
    """Returns whether they are one projection, a gate with its values, or query, key and value."""
    if any(_KEYS_AND_VALUES.search(column.name) for column in columns):
        return False
    widths = sorted((column.outputs for column in columns), reverse=True)
    if len(widths) == 3:
        return widths[0] == row.inputs and widths[1] == widths[2]
    return len(widths) < 3 and set(widths) == {row.inputs}


def find_doubtful(matrices: list[Matrix]) -> Iterator[str]:
    """Yields the weights of a whole model that do not look plain. A last column is its head."""
    for columns, row in before_each_row(matrices):
        if not look_plain(columns, row):
            yield from (column.name for column in columns)
    # Two weights of shape [outputs, inputs] have the roles the other way round.
    if [matrix.is_column for matrix in matrices] == [False, True]:
        first, second = matrices
        if first.inputs > second.outputs and first.inputs % second.outputs == 0:
            yield first.name


def find_unclear(matrices: list[Matrix]) -> Iterator[list[Matrix]]:
    """Yields each run of columns that may have a fused one, where no model is at hand to try."""
    after_rows = matrices
    for columns, row in before_each_row(matrices):
        is_gated = any(_GATE.fullmatch(column.name) for column in columns)
        if columns and not (look_plain(columns, row) and (len(columns) != 2 or is_gated)):
            yield columns
        after_rows = matrices[matrices.index(row) + 1 :]
    # A last column is the head.
    if columns := [matrix for matrix in after_rows[:-1] if matrix.is_column]:
        yield columns


def find_fused(siblings: list[Matrix]) -> Iterator[str]:
    """Yields the columns of one module that give a multiple of the features that their row takes.

    Queries and keys may both be wider than values, and another layer may take the whole output.
    """
    for columns, row in before_each_row(siblings):
        wider = [column for column in columns if column.outputs > row.inputs]
        if len(wider) != 1 or wider[0].outputs % row.inputs:
            continue
        between = siblings[siblings.index(wider[0]) + 1 : siblings.index(row)]
        if all(matrix.inputs != wider[0].outputs for matrix in between):
            yield wider[0].name
