"""Turns a pandas DataFrame or Series into plain values and arrays, and back."""

import importlib
import pickle
import sys
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.checkpoint.state.values import UnsupportedError

# A larger table is taken for data: only its end is looked at, and it is not saved.
_MAX_CELLS = 1 << 16
_LAST_ROWS = 64


def is_table(value: object) -> bool:
    """Returns whether it is a DataFrame or a Series. It does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def digest_of(table: Any) -> tuple[object, ...]:
    """Returns what changes with the table, at a far lower cost than `as_plain`."""
    rows = table if table.size <= _MAX_CELLS else table.tail(_LAST_ROWS)
    try:
        return table.shape, xxh3_64_intdigest(pickle.dumps(rows))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return (table.shape,)


def as_plain(table: Any) -> dict[str, Any]:
    """Describes the table, column by column."""
    if table.size > _MAX_CELLS:
        raise UnsupportedError("a large table")
    described = {"index": _plain_column(table.index), "index_names": list(table.index.names)}
    if table.ndim == 1:
        return described | {"name": table.name, "values": _plain_column(table)}
    return described | {
        "labels": _plain_column(table.columns),
        "label_names": list(table.columns.names),
        "columns": [_plain_column(column) for _, column in table.items()],
    }


def filled(current: Any, plain: dict[str, Any]) -> Any:
    """Undoes `as_plain`, if possible in the current table, which others may share."""
    pandas: Any = importlib.import_module("pandas")

    def series_of(column: list[Any]) -> Any:
        items, dtype = column
        return pandas.Series(items, dtype=dtype)

    def index_of(column: list[Any], names: list[Any]) -> Any:
        if len(names) > 1:
            return pandas.MultiIndex.from_tuples(column[0], names=names)
        return pandas.Index(series_of(column), name=names[0])

    index = index_of(plain["index"], plain["index_names"])
    if "values" in plain:
        table = series_of(plain["values"])
        table.name = plain["name"]
    else:
        columns = dict(enumerate(map(series_of, plain["columns"])))
        table = pandas.DataFrame(columns, index=range(len(index)))
        table.columns = index_of(plain["labels"], plain["label_names"])
    table.index = index
    if type(current) is not type(table):
        return table
    current.__init__(table)
    return current


def _plain_column(column: Any) -> list[Any]:
    """Returns its items and its dtype's name."""
    dtype = column.dtype
    # Their names do not say all, such as the categories.
    if dtype.name == "category" or type(dtype).__name__ == "ArrowDtype":
        raise UnsupportedError(f"a column of {dtype}")
    is_array = isinstance(dtype, np.dtype) and not dtype.hasobject
    return [column.to_numpy() if is_array else column.tolist(), str(dtype)]
