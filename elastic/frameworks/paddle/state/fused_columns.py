"""Finds out by trial into which parts a model divides the output of each of fleet's columns.

A higher `mp` degree divides a rank's share again: each new rank gets one *slice* of a row's input,
and that slice of every part of the columns before it. That leaves the model as it is if a slice of
the input is computed from those features alone, and each slice in the same way. So a ratio of parts
counts only once both have been seen to hold for it.
"""

import inspect
import logging
import re
from collections.abc import Collection, Iterator
from math import gcd

import numpy as np
from paddle import nn

from elastic.checkpoint.state.widths import Matrix, before_each_row, look_plain
from elastic.dtypes import Array
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.state.block_trial import BlockTrial, enclosing, is_inside
from elastic.sharding.box import Shape

log = logging.getLogger(__name__)

PLAIN = (1,)
UNKNOWN = ()
_MAX_EQUAL_PARTS = 6
# In the name of an attribute that says which of a model's layers this is.
_NUMBERS_LAYER = re.compile(r"idx|index|_id$|layer_?n[ou]|name")


def find_parts(
    layers: dict[str, nn.Layer], columns: Collection[str], rows: Collection[str]
) -> dict[str, Shape]:
    """Returns each column's ratio or `UNKNOWN`, and `UNKNOWN` for a row that may be fused."""
    found: dict[str, Shape] = {}
    try:
        trial = BlockTrial(layers, columns, rows)
        with trial.isolated():
            found = _try_blocks(trial, layers, columns=columns, rows=rows)
    except Exception:
        # A save must go on. What it writes then fits only this degree.
        log.warning("the model's parallel layers cannot be tried for fused weights", exc_info=True)
    plain = _plain_by_width(layers, columns, rows)
    for name in columns:
        if name not in found:
            is_plain = name in plain or _is_head(name, layers, [*columns, *rows])
            found[name] = PLAIN if is_plain else UNKNOWN
    log.debug("the parts of the parallel layers: %s", found)
    return found


def _try_blocks(
    trial: BlockTrial,
    layers: dict[str, nn.Layer],
    *,
    columns: Collection[str],
    rows: Collection[str],
) -> dict[str, Shape]:
    found: dict[str, Shape] = {}
    with_rows = {block for row in rows for block in enclosing(row)}
    blocks = {block for name in columns for block in enclosing(name) if block in with_rows}
    in_order = [name for name in layers if name in blocks]
    # By what a block is made of, its verdicts by names within it. A model repeats few kinds.
    by_kind: dict[str, dict[str, Shape]] = {}
    # From the innermost, which is the quickest and the likeliest to take made-up arguments.
    for block in sorted(in_order, key=lambda name: -len(list(enclosing(name)))):
        pending = [name for name in columns if name not in found and is_inside(name, block)]
        own_rows = [row for row in rows if is_inside(row, block)]
        if all(_declared(layers[name]) for name in (*pending, *own_rows)):
            found |= {name: _declared(layers[name]) for name in pending}
        elif pending:
            kind = _describe(layers[block])
            if kind not in by_kind:
                ratios = _try_block(trial, block, layers=layers, columns=pending)
                by_kind[kind] = {name.removeprefix(block): ratios[name] for name in ratios}
            found |= {block + name: ratio for name, ratio in by_kind[kind].items()}
    return found


def _describe(block: nn.Layer) -> str:
    """Returns a text that is the same for blocks of the same classes, shapes and settings."""
    parts = []
    for name, layer in block.named_sublayers(include_self=True):
        settings = {}
        for key, value in vars(layer).items():
            if isinstance(value, int | str | tuple) and not _NUMBERS_LAYER.search(key):
                settings[key] = value
            elif inspect.isfunction(value):
                settings[key] = (id(value.__code__),)
        parameters = _compat.own_parameters(layer).values()
        shapes = [
            (own.shape, getattr(own, "fused_parts", ())) for own in parameters if own is not None
        ]
        parts.append((name, id(type(layer)), settings, shapes))
    return repr(parts)


def _plain_by_width(
    layers: dict[str, nn.Layer], columns: Collection[str], rows: Collection[str]
) -> set[str]:
    """Returns the columns that have the usual widths for their row, for where no trial runs."""
    matrices = [
        Matrix(
            name,
            inputs=layer.weight.shape[0],
            outputs=layer.weight.shape[1],
            is_column=name in columns,
            is_row=name in rows,
        )
        for name, layer in layers.items()
        if name in columns or name in rows
    ]
    return {
        column.name
        for before, row in before_each_row(matrices)
        if look_plain(before, row)
        for column in before
    }


def _try_block(
    trial: BlockTrial, block: str, *, layers: dict[str, nn.Layer], columns: list[str]
) -> dict[str, Shape]:
    """Returns the verdicts on those of the columns whose outputs reach a row of the block."""
    usual = trial.choose(block)
    if usual is None:
        return {}
    sources: dict[str, list[str]] = {}
    for name in columns:
        width = layers[name].weight.shape[1]
        changed = trial.run({name: width + np.arange(width)}) or {}
        for row, values in usual.items():
            if row not in changed or not np.array_equal(changed[row], values):
                sources.setdefault(row, []).append(name)

    found: dict[str, Shape] = {}
    for row, names in sources.items():
        ratios = _ratios_for(trial, layers, row=row, columns=names)
        for name, ratio in (ratios or dict.fromkeys([*names, row], UNKNOWN)).items():
            # A column that feeds several rows must fit them all.
            found[name] = ratio if found.get(name, ratio) == ratio else UNKNOWN
    return found


def _ratios_for(
    trial: BlockTrial, layers: dict[str, nn.Layer], *, row: str, columns: list[str]
) -> dict[str, Shape] | None:
    # A rank with one head has nothing to slice, so the block is then tried with two.
    for scale in (1, 2):
        usual = (trial.run({}, scale) or {}).get(row)
        if usual is None:
            continue
        widths = {name: layers[name].weight.shape[1] * scale for name in columns}
        for count in _primes_in(gcd(usual.shape[1], *widths.values())):
            slicing = _Slicing(trial, row, usual=usual, count=count, scale=scale)
            ratios = slicing.fit(layers, widths)
            if ratios:
                return ratios
    return None


class _Slicing:
    """Tests whether a row's input, and the columns before it, can be cut into `count` slices."""

    def __init__(
        self, trial: BlockTrial, row: str, *, usual: Array, count: int, scale: int
    ) -> None:
        self._trial = trial
        self._row = row
        self._usual = usual
        self._count = count
        self._scale = scale

    def fit(self, layers: dict[str, nn.Layer], widths: dict[str, int]) -> dict[str, Shape] | None:
        """Returns the ratio for each column with which they can."""
        row_width = self._usual.shape[1]
        of_row = self._slices(_declared(layers[self._row]) or PLAIN, row_width)
        if of_row is None:
            return None
        ratios = {}
        of_columns = {}
        for name, width in widths.items():
            declared = _declared(layers[name])
            for ratio in [declared] if declared else _likely_ratios(width, row_width):
                slices = self._slices(ratio, width)
                if slices is not None and self._moves({name: slices}, of_row, target=0):
                    ratios[name] = ratio
                    of_columns[name] = slices
                    break
            else:
                return None
        are_alike = all(self._moves(of_columns, of_row, target=n) for n in range(1, self._count))
        return ratios if are_alike else None

    def _slices(self, ratio: Shape, width: int) -> Array | None:
        """Returns the positions of each slice's features, or None if the parts do not divide."""
        if min(ratio) < 1 or any(width * share % (sum(ratio) * self._count) for share in ratio):
            return None
        ends = np.cumsum(ratio) * width // sum(ratio)
        parts = np.split(np.arange(width), ends[:-1])
        return np.concatenate([part.reshape(self._count, -1) for part in parts], axis=1)

    def _moves(self, of_columns: dict[str, Array], of_row: Array, *, target: int) -> bool:
        """Returns whether the row's first slice follows the columns' to `target`, among noise."""
        features = {}
        for name, slices in of_columns.items():
            features[name] = slices.size + np.arange(slices.size)
            features[name][slices[target]] = slices[0]
        moved = (self._trial.run(features, self._scale) or {}).get(self._row)
        if moved is None or moved.shape != self._usual.shape:
            return False
        expected = self._usual[:, of_row[0]]
        # Kernels may round otherwise at another position.
        precision = 2**-6 if expected.dtype == np.float16 else 2**-14
        error = np.abs(moved[:, of_row[target]] - expected).max()
        return bool(error < precision * np.abs(expected).max())


def _likely_ratios(width: int, row_width: int) -> Iterator[Shape]:
    """Yields equal parts, and then queries beside fewer keys and values."""
    for count in range(1, _MAX_EQUAL_PARTS + 1):
        yield PLAIN * count
    if width > row_width:
        lengths = (2 * row_width, width - row_width, width - row_width)
        yield tuple(length // gcd(*lengths) for length in lengths)


def _primes_in(number: int) -> list[int]:
    factors = [factor for factor in range(2, number + 1) if number % factor == 0]
    return [one for one in factors if all(one % other for other in factors if other < one)]


def _declared(layer: nn.Layer) -> Shape:
    return tuple(getattr(layer.weight, "fused_parts", ()))


def _is_head(name: str, layers: dict[str, nn.Layer], linear: list[str]) -> bool:
    """Returns whether a column that reaches no row comes last, and gives a logit for each class."""
    if name != next(last for last in reversed(layers) if last in linear):
        return False
    width = layers[name].weight.shape[1] * vars(layers[name]).get("world_size", 1)
    return any(
        type(layer).__name__ == "ParallelCrossEntropy"
        or vars(layer).get("num_embeddings") == width
        or (isinstance(layer, nn.Embedding) and layer.weight.shape[0] == width)
        for layer in layers.values()
    )
