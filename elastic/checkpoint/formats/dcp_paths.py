"""A state, to and from the paths that torch's default planner flattens it into."""

from collections.abc import Mapping
from typing import Any

from elastic.checkpoint import parts, values
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.dcp_metadata import Path, flat_name
from elastic.checkpoint.formats.torch_file import name_parameters
from elastic.checkpoint.lazy import LazyTensor
from elastic.checkpoint.values import Key

_DEEPEST = 100
_MOST_GAPS = 1000


def flattened(state: dict[Any, Any]) -> tuple[dict[str, tuple[Path, Any]], list[Key]]:
    """The leaves by name, and the empty dicts, for which the format has no place."""
    leaves: dict[str, tuple[Path, Any]] = {}
    keys: dict[str, Key] = {}
    left_out: list[Key] = []
    groups = {id(g) for _, optimizer in parts.optimizers(state) for g in optimizer["param_groups"]}

    def visit(key: Key, path: Path, value: Any) -> None:
        count, reported = len(leaves), len(left_out)
        if isinstance(value, dict):
            # `dcp.load` demands them for an optimizer that was made from `named_parameters()`.
            if id(value) in groups and _are_names(value.get("params")):
                value = value | {"param_names": value.get("param_names", value["params"])}
            for step, child in value.items():
                visit((*key, step), (*path, str(step)), child)
        elif isinstance(value, list) and _is_opened(value):
            for index, child in enumerate(value):
                visit((*key, index), (*path, index), child)
        else:
            if (first := keys.setdefault(name := flat_name(path), key)) is not key:
                raise CheckpointError(
                    f"{values.shown(first)} and {values.shown(key)} would both be {name!r} in a "
                    "torch distributed checkpoint. Rename one of them."
                )
            leaves[name] = path, value
        if key and len(leaves) == count:
            left_out[reported:] = [key]

    visit((), (), state)
    return leaves, left_out


def nested(leaves: Mapping[Path, Any]) -> dict[str, Any]:
    """Raises `ValueError` if no state has those paths."""
    root = _Node()
    for path, value in leaves.items():
        if not 0 < len(path) <= _DEEPEST or not isinstance(path[0], str):
            raise ValueError(f"{flat_name(path)!r} is not a possible path")
        node = root
        for step in path[:-1]:
            if not isinstance(node := node.setdefault(step, _Node()), _Node):
                raise ValueError(f"{flat_name(path)!r} lies inside another value")
        if path[-1] in node:
            raise ValueError(f"other values lie inside {flat_name(path)!r}")
        node[path[-1]] = value
    state: dict[str, Any] = _built(root)
    name_parameters(state)
    return state


class _Node(dict[Any, Any]):
    """Not a dict that was stored as one value."""


def _built(node: object) -> Any:
    if not isinstance(node, _Node):
        return node
    children = {step: _built(child) for step, child in node.items()}
    if all(isinstance(step, str) for step in children):
        return _as_optimizer(children)
    if not all(isinstance(i, int) and 0 <= i < len(children) + _MOST_GAPS for i in children):
        raise ValueError("a list has an impossible index")
    # Only an empty dict leaves no path behind.
    return [children.get(index, {}) for index in range(max(children) + 1)]


def _as_optimizer(value: dict[str, Any]) -> dict[str, Any]:
    """Flattening drops the `state` of one that has not stepped, and makes text of its numbers."""
    groups, state = value.get("param_groups"), value.get("state", {})
    if not (isinstance(groups, list) and groups and isinstance(state, dict)):
        return value
    if not all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
        return value
    numbers = {str(n): n for group in groups for n in group["params"] if type(n) is int}
    state = {numbers.get(key, key): held for key, held in state.items()}
    return value | {"state": state} if "state" in value else {"state": state} | value


def _is_opened(items: list[Any]) -> bool:
    """Any other list is stored as one value, as every tuple is."""
    return any(
        isinstance(item, dict | LazyTensor) or (isinstance(item, list) and _is_opened(item))
        for item in items
    )


def _are_names(params: object) -> bool:
    return isinstance(params, list) and bool(params) and all(type(p) is str for p in params)
