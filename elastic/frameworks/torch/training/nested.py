"""The tree map, for torch's tensors and the containers that are registered with its pytree."""

from torch import Tensor

from elastic.frameworks.torch import _compat
from elastic.runtime.tree import TensorTree

_TREE = TensorTree(Tensor, _compat.tree_map)
map_leaves = _TREE.map_leaves
map_tensors = _TREE.map_tensors
tensors_in = _TREE.tensors_in
