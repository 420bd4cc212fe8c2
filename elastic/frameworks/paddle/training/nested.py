"""The tree map, for Paddle's tensors."""

from paddle import Tensor

from elastic.runtime.tree import TensorTree

_TREE = TensorTree(Tensor)
map_leaves = _TREE.map_leaves
map_tensors = _TREE.map_tensors
tensors_in = _TREE.tensors_in


def results_in(value: object) -> list[Tensor]:
    """Returns the tensors in the value that a backward pass goes through."""
    # One whose `stop_gradient` was set later is no leaf.
    return [tensor for tensor in tensors_in(value) if not (tensor.is_leaf or tensor.stop_gradient)]
