"""Tells which of fleet's `ColumnParallelLinear` layers seem to be several layers in one.

Only the model's `forward` knows. But a plain column gives as many features as its row takes, or
is one of a narrower pair, as keys and values are.
"""

import re
from collections import defaultdict

from paddle import nn

# With half as many key heads as query heads, this one has the width of a plain column.
_KEYS_AND_VALUES = re.compile(r"kv|key_?value")


def find(parallel: dict[str, nn.Layer], layers: dict[str, nn.Layer]) -> set[str]:
    """Returns their names. `parallel` has those of the model's `layers` that are fleet's."""
    vocabularies = {vars(layer).get("num_embeddings") for layer in parallel.values()}
    row_widths = _row_widths(parallel)
    # By parent and then by name, the width of each column whose output stays sharded.
    columns: dict[str, dict[str, int]] = defaultdict(dict)
    for name in row_widths:
        if vars(parallel[name]).get("gather_output", True):
            continue
        columns[_parent_of(name)][name] = _width(parallel[name], dim=1)

    fused = set()
    for parent, widths in columns.items():
        for name, width in widths.items():
            own_name = name.rpartition(".")[2]
            # PaddleNLP puts each head's queries beside its keys and values, which fits any degree.
            if own_name == "qkv_proj" and vars(layers[parent]).get("fuse_attention_qkv"):
                continue
            is_head = width in vocabularies and name == next(reversed(parallel))
            is_one_of_pair = width < row_widths[name] and list(widths.values()).count(width) > 1
            is_plain = width == row_widths[name] or is_one_of_pair or is_head
            if not is_plain or _KEYS_AND_VALUES.search(own_name):
                fused.add(name)
    return fused


def _row_widths(parallel: dict[str, nn.Layer]) -> dict[str, int]:
    """Returns for each layer the input width of the row that it likely feeds, if there is one.

    That is the next row among its siblings, or else an earlier one, or else the model's next.
    """
    rows = {
        name: _width(layer, dim=0)
        for name, layer in parallel.items()
        if "input_is_parallel" in vars(layer)
    }
    # Going backwards, it has each parent's last row until a nearer one takes its place.
    among_siblings = {_parent_of(name): width for name, width in rows.items()}
    in_model = None
    found = {}
    for name in reversed(parallel):
        if name in rows:
            in_model = rows[name]
            among_siblings[_parent_of(name)] = rows[name]
        elif width := among_siblings.get(_parent_of(name), in_model):
            found[name] = width
    return found


def _width(layer: nn.Layer, *, dim: int) -> int:
    return int(layer.weight.shape[dim] * layer.world_size)


def _parent_of(name: str) -> str:
    return name.rpartition(".")[0]
