"""Keeps the fused weights of Paddle's fleet right when the `mp` degree changes.

Each rank divides such a layer's output by itself, as in `qkv(x).chunk(3)`. So two shards end to end
are `q0 k0 v0 q1 k1 v1`, where one process has `q0 q1 k0 k1 v0 v1`. With the split's `parts` a
checkpoint has one process's order, and a column that is not fused has one part. Without them it is
in *rank order*, and fits only one degree.

The first release marked no weight. Its columns count as plain, unless `widths` has doubts.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery, values, widths
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import LocalTensor
from elastic.checkpoint.state.values import Key
from elastic.dtypes import Array
from elastic.sharding.box import Box, Shape
from elastic.sharding.layout import Layout, Split

# By a pattern of a layer's name, the ratio of its parts.
Ratios = Mapping[str, Sequence[int]]

HOW_TO_DECLARE = (
    "Set fused_parts on the layer's weight and bias to the ratio in which each rank divides a "
    "column's output or joins a row's input: (1, 1, 1) for chunk(3), or (1,) if it is not fused or "
    "goes head by head."
)
AS_ARGUMENT = 'fused_parts={"qkv": (1, 1, 1)} to load'
AS_FLAG = "--fused-parts qkv=1,1,1"
# Of a fleet parameter's grid in a checkpoint.
FLEET_AXES = (("tp",), ("tp", "replicas"))


def is_in_rank_order(layout: Layout | None) -> bool:
    """Returns whether it is the layout of a weight that may be fused, in unknown parts."""
    return layout is not None and any(split.is_fused and not split.parts for split in layout.splits)


def must_confirm(ratio: Shape) -> str:
    """Says why a whole tensor is not sharded by parts that the script has not declared."""
    return (
        f"The model divides that layer's output as {ratio}, and a whole tensor does not say "
        f"whether it has each part in one piece, as one process does. Set fused_parts = {ratio} on "
        "the layer's weight and bias if so. If it is fleet's shards end to end, as an earlier "
        "elastic-ckpt wrote them, load the checkpoint that it was made from."
    )


def fleet_split_of(saved: LazyTensor) -> Split | None:
    """Returns how fleet had sharded a saved tensor, if it had."""
    layout = saved.layout
    if layout is None or saved.framework != "paddle":
        return None
    if layout.grid.names in FLEET_AXES:
        return _tp_split(layout)[0]
    return next((split for split in layout.splits if split.is_fused or split.fleet_shards), None)


def lacks_parts(saved: LazyTensor) -> bool:
    """Returns whether a saved tensor may be fused, and is in rank order."""
    split = fleet_split_of(saved)
    return split is not None and split.is_fused and not split.parts


def saved_without_parts(key: Key, saved: LazyTensor, how_to_give: str) -> CheckpointError:
    """Returns the refusal to use a tensor in rank order as one process's."""
    return CheckpointError(
        f"{values.shown(key)} was saved by fleet on mp={_fleet_degree(saved)}, and may be a fused "
        "weight, whose output each rank divides as in qkv(x).chunk(3, -1). It would then be "
        f"scrambled. Give the ratio of its layer's parts, as with {how_to_give}. The ratio is a "
        "single 1 if the layer is not fused, or goes head by head."
    )


def check_parts_are_known(saved: object, how_to_give: str, key: Key = ()) -> None:
    """Refuses to use a saved state as one process's if it may not be."""
    by_model: dict[Key, list[widths.Matrix]] = defaultdict(list)
    unmarked = {}
    for inner, tensor in discovery.tensors(saved):
        if lacks_parts(tensor):
            raise saved_without_parts((*key, *inner), tensor, how_to_give)
        if matrix := _as_matrix(inner, tensor):
            by_model[inner[:-1]].append(matrix)
            if _is_unmarked_column(tensor):
                unmarked[inner] = tensor
    for model, matrices in by_model.items():
        for columns in widths.find_unclear(matrices):
            names = [(*model, f"{column.name}.weight") for column in columns]
            # Whoever has given one's parts has looked at the others too.
            if all(name in unmarked for name in names):
                raise saved_without_parts((*key, *names[-1]), unmarked[names[-1]], how_to_give)


def with_parts(saved: Any, ratios: Ratios | None) -> Any:
    """Returns a saved state in which the matching tensors of fleet's have those parts."""
    saved = with_marks_by_width(saved)
    if not ratios:
        return saved
    unused = dict.fromkeys(ratios)
    reordered: dict[LazyTensor, LazyTensor] = {}
    for key, tensor in discovery.tensors(saved):
        pattern = next((pattern for pattern in ratios if _is_of_layer(key, pattern)), None)
        if pattern is None:
            continue
        unused.pop(pattern, None)
        split = fleet_split_of(tensor)
        if split and not split.parts and tensor not in reordered:
            reordered[tensor] = _in_one_process_order(key, tensor, tuple(ratios[pattern]))
    if unused:
        raise CheckpointError(
            f"fused parts are given for {next(iter(unused))!r}, which names no layer that an "
            "earlier pattern has not. `elastic-ckpt inspect` lists the names."
        )
    return _with_tensors(saved, reordered)


def with_marks_by_width(saved: Any) -> Any:
    """Marks the unmarked columns that their shapes show to be fused, with biases and moments."""
    unmarked = {}
    by_module: dict[tuple[Key, str], list[widths.Matrix]] = defaultdict(list)
    for key, tensor in discovery.tensors(saved):
        if _is_unmarked_column(tensor):
            unmarked[key] = tensor
        if matrix := _as_matrix(key, tensor):
            by_module[key[:-1], matrix.name.rpartition(".")[0]].append(matrix)

    marked = {}
    for (model, _), siblings in by_module.items():
        for layer in widths.find_fused(siblings):
            names = {f"{layer}.weight", f"{layer}.bias"}
            for key, tensor in unmarked.items():
                # An optimizer has its state under the parameter's name.
                if names.intersection(key[-1:] if key[:-1] == model else key[:-1]):
                    marked[tensor] = _marked(tensor)
    return _with_tensors(saved, marked)


def as_resharded(saved: Any) -> Any:
    """Returns a state in one process's order, with layouts that no load takes for fleet's."""
    renamed = {}
    for tensor in discovery.distinct_tensors(saved):
        layout = tensor.layout
        if layout and fleet_split_of(tensor):
            grid = layout.grid
            if grid.names in FLEET_AXES:
                grid = replace(grid, names=("mp", *grid.names[1:]))
            splits = tuple(
                Split(split.axis, split.dim, split.parts if len(split.parts) > 1 else ())
                for split in layout.splits
            )
            renamed[tensor] = replace(tensor, layout=replace(layout, grid=grid, splits=splits))
    return _with_tensors(saved, renamed)


def with_order_of(saved: LazyTensor, layout: Layout) -> Layout:
    """Returns a layout on a mesh that still says in which order fleet has written the tensor."""
    split = fleet_split_of(saved)
    if split is None:
        return layout
    axis = layout.grid.names.index("tp")
    kept = replace(split, axis=axis, fleet_shards=0 if split.parts else _fleet_degree(saved))
    others = [other for other in layout.splits if other.axis != axis]
    return replace(layout, splits=(kept, *others))


def in_order_of(live: LocalTensor, saved: LazyTensor, key: Key) -> LazyTensor:
    """Returns `saved` with its elements where `live` needs them, or raises if that is unknown."""
    own_split, own_degree = _tp_split(live.layout)
    ratio = own_split.parts if own_split and own_split.is_fused else live.fused_parts
    is_unknown = is_in_rank_order(live.layout)
    saved_split = fleet_split_of(saved)

    if saved_split and not saved_split.parts:
        if ratio:
            return _in_one_process_order(key, saved, ratio)
        saved_degree = _fleet_degree(saved)
        is_fleets = live.layout is not None and live.layout.grid.names in FLEET_AXES
        if (is_fleets and own_degree == saved_degree) or not saved_split.is_fused:
            return saved
        if is_unknown:
            raise _unknown_parts(key, f"on mp={saved_degree}", own_degree)
        raise saved_without_parts(key, saved, AS_ARGUMENT)

    if is_unknown:
        if saved_split is None:
            raise _unknown_parts(key, "whole", own_degree)
        runs = _runs(key, saved, saved_split.dim, ratio=saved_split.parts, degree=own_degree)
        return _reordered(saved, saved_split.dim, [(own, start, n) for start, own, n in runs])

    saved_splits = saved.layout.splits if saved.layout else ()
    if len(ratio) < 2 or any(split.parts for split in saved_splits):
        return saved
    if _tp_split(saved.layout)[0]:
        raise CheckpointError(
            f"{values.shown(key)} is a fused weight, and was saved in even shards, but not by "
            "fleet, so its order is unknown. If elastic-ckpt resharded it, load the original."
        )
    if own_split and live.are_parts_inferred:
        raise CheckpointError(
            f"{values.shown(key)} was saved whole. {must_confirm(live.fused_parts)}"
        )
    return saved


def _tp_split(layout: Layout | None) -> tuple[Split | None, int]:
    """Returns the split by tensor parallelism, and into how many shards."""
    if layout is None or layout.grid.size_of("tp") == 1:
        return None, 1
    axis = layout.grid.names.index("tp")
    split = next((split for split in layout.splits if split.axis == axis), None)
    return split, layout.grid.shape[axis] if split else 1


def _unknown_parts(key: Key, how_saved: str, degree: int) -> CheckpointError:
    return CheckpointError(
        f"{values.shown(key)} was saved {how_saved}, and would be scrambled on mp={degree} if it "
        f"is a fused weight, which a trial of its layer could not rule out. {HOW_TO_DECLARE}"
    )


def _fleet_degree(saved: LazyTensor) -> int:
    """Returns how many of fleet's shards lie end to end in a tensor that has no parts."""
    split = fleet_split_of(saved)
    assert split is not None
    return split.fleet_shards or _tp_split(saved.layout)[1]


def _as_matrix(key: Key, saved: LazyTensor) -> widths.Matrix | None:
    """Describes a layer's weight."""
    if not (key and len(saved.shape) == 2 and str(key[-1]).endswith(".weight")):
        return None
    split = fleet_split_of(saved)
    dim = split.dim if split else None
    layer = str(key[-1]).removesuffix(".weight")
    return widths.Matrix(layer, *saved.shape, is_column=dim == 1, is_row=dim == 0)


def _is_unmarked_column(saved: LazyTensor) -> bool:
    split = fleet_split_of(saved)
    if split is None or split.is_fused or split.parts:
        return False
    return split.dim == len(saved.shape) - 1


def _marked(saved: LazyTensor) -> LazyTensor:
    assert saved.layout is not None
    fleets = fleet_split_of(saved)
    splits = tuple(replace(split, is_fused=split is fleets) for split in saved.layout.splits)
    return replace(saved, layout=replace(saved.layout, splits=splits))


def _is_of_layer(key: Key, pattern: str) -> bool:
    """Matches a layer's weight and bias alike, and the optimizer's state for them."""
    layer = pattern.removesuffix(".weight").removesuffix(".bias")
    return fnmatchcase(f".{'.'.join(map(str, key))}.", f"*.{layer}.*")


def _with_tensors(saved: Any, replacements: dict[LazyTensor, LazyTensor]) -> Any:
    if not replacements:
        return saved
    by_key = {key: replacements.get(tensor) for key, tensor in discovery.tensors(saved)}
    return discovery.with_replacements(saved, by_key.get)


def _in_one_process_order(key: Key, saved: LazyTensor, ratio: Shape) -> LazyTensor:
    """Reorders a tensor that is fleet's shards end to end, each with its chunk of every part."""
    split = fleet_split_of(saved)
    assert split is not None and saved.layout is not None
    degree = _fleet_degree(saved)
    runs = _runs(key, saved, split.dim, ratio=ratio, degree=degree)
    parts = tuple(length * degree for _, _, length in runs[: len(ratio)])
    layout = Layout(saved.layout.grid, (Split(split.axis, split.dim, parts, is_fused=True),))
    return replace(_reordered(saved, split.dim, runs), layout=layout)


def _runs(
    key: Key, saved: LazyTensor, dim: int, *, ratio: Shape, degree: int
) -> list[tuple[int, int, int]]:
    """Returns each chunk's start in rank order, its start in one process's, and its length."""
    length = saved.shape[dim]
    if not ratio or min(ratio) < 1 or any(length * n % (sum(ratio) * degree) for n in ratio):
        raise CheckpointError(
            f"{values.shown(key)} has {length} features on mp={degree}, which do not divide into "
            f"fused parts of the ratio {ratio}."
        )
    split = Split(0, dim, tuple(length * share // sum(ratio) for share in ratio))
    runs = []
    position = 0
    for rank in range(degree):
        for start, stop in split.ranges_at(length, degree, rank):
            runs.append((position, start, stop - start))
            position += stop - start
    return runs


def _reordered(saved: LazyTensor, dim: int, runs: list[tuple[int, int, int]]) -> LazyTensor:
    """Moves each run along `dim`, given by its old start, its new start and its length."""
    if all(old_start == start for old_start, start, _ in runs):
        return saved

    def read(box: Box, out: Array) -> None:
        for old_start, start, length in runs:
            low = max(start, box.offsets[dim])
            high = min(start + length, box.offsets[dim] + box.shape[dim])
            if low < high:
                source = box.along(dim, old_start + low - start, high - low)
                target = box.along(dim, low, high - low)
                saved.read(source, out[target.slices_in(box)])

    return replace(saved, read=read, layout=None)
