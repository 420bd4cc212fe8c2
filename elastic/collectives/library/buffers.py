"""Any tensors as one flat buffer, which is all that a library is given."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

from elastic.collectives.group import Tensor
from elastic.collectives.library.kit import Memory


class Buffers:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def pack(self, parts: Sequence[Tensor], width: int = 0) -> Tensor:
        """End to end, each padded to `width` elements. It is their own memory if they lie so."""
        if (whole := self._view(parts, width)) is None:
            whole = self._allocate(parts, width)
            for part, place in self._places(whole, parts, width):
                self._memory.copy(place, part)
        return whole

    def room_for(
        self, parts: Sequence[Tensor], width: int = 0
    ) -> tuple[Tensor, Callable[[], None]]:
        """A buffer as `pack` lays it out, and what brings its content to the parts."""
        if (whole := self._view(parts, width)) is None:
            whole = self._allocate(parts, width)
        return whole, partial(self.unpack, whole, parts, width)

    def unpack(self, whole: Tensor, parts: Sequence[Tensor], width: int = 0) -> None:
        for part, place in self._places(whole, parts, width):
            if part.data_ptr() != place.data_ptr():
                self._memory.copy(part, place)

    def like(self, tensor: Tensor, count: int) -> Tensor:
        return self._memory.empty(count, self._memory.dtype_of(tensor))

    def clone(self, whole: Tensor) -> Tensor:
        self._memory.copy(copy := self.like(whole, count_of(whole)), whole)
        return copy

    def _view(self, parts: Sequence[Tensor], width: int) -> Tensor | None:
        return None if _are_padded(parts, width) else self._memory.joined(parts)

    def _allocate(self, parts: Sequence[Tensor], width: int) -> Tensor:
        make = self._memory.zeros if _are_padded(parts, width) else self._memory.empty
        return make(sum(max(count_of(p), width) for p in parts), self._memory.dtype_of(parts[0]))

    def _places(
        self, whole: Tensor, parts: Sequence[Tensor], width: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for part in parts:
            if count := count_of(part):
                yield part, self._memory.window(whole, start, tuple(part.shape))
            start += max(count, width)


def count_of(tensor: Tensor) -> int:
    return int(prod(tensor.shape))


def _are_padded(parts: Sequence[Tensor], width: int) -> bool:
    return any(count_of(part) < width for part in parts)
