"""The tree map, with numbers standing in for tensors."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

from elastic.runtime.tree import TensorTree

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Output:
    values: object


def tree(a, b, c, d):
    return [a, Pair("text", (b,)), UserDict(inner=Output({"deep": c})), d]


def test_it_maps_through_every_kind_of_container_and_leaves_the_original():
    original = tree(1, 2, 3, 4)

    mapped = TensorTree(int).map_tensors(lambda number: -number, original)

    assert mapped == tree(-1, -2, -3, -4)
    assert list(map(type, mapped)) == list(map(type, original))
    assert TensorTree(int).tensors_in(original) == [1, 2, 3, 4]
