"""Turns a pandas DataFrame or Series into plain values and arrays, and back."""

import importlib
import sys
from typing import Any

import numpy as np

from elastic.checkpoint.state.values import UnsupportedError


def is_table(value: object) -> bool:
    """Returns whether it is a DataFrame or a Series. It does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def as_plain(table: Any) -> dict[str, Any]:
    """Describes the table, column by column."""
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
        if isinstance(dtype, list):
            categories, is_ordered = dtype
            dtype = pandas.CategoricalDtype(series_of(categories), is_ordered)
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
    """Returns its items, and its dtype's name or its categories."""
    dtype = column.dtype
    if dtype.name == "category":
        return [column.tolist(), [_plain_column(dtype.categories), dtype.ordered]]
    # Its name does not say all.
    if type(dtype).__name__ == "ArrowDtype":
        raise UnsupportedError(f"column of {dtype}")
    is_array = isinstance(dtype, np.dtype) and not dtype.hasobject
    return [column.to_numpy() if is_array else column.tolist(), str(dtype)]
