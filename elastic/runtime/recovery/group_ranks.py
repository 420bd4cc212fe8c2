"""An all-gather of bytes on a group, which unlike a store sees a rank's death at once."""

import numpy as np
from xxhash import xxh3_128_digest

from elastic.collectives.group import Group

# Most messages fit, with their length, and so need one call.
_HEAD = 256
# Among more ranks it pays to ask first whether all say the same, as they mostly do.
_FEW_RANKS = 16


class GroupRanks:
    def __init__(self, group: Group) -> None:
        self.rank, self.size, self._group = group.rank, group.size, group

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        """The group's own timeout holds."""
        if self.size > _FEW_RANKS and self._is_everywhere(data):
            return [data] * self.size
        data = len(data).to_bytes(8) + data
        heads = self._gather(data[:_HEAD].ljust(_HEAD), [_HEAD] * self.size)
        ends = [8 + int.from_bytes(head[:8]) for head in heads]
        rests = self._gather(data[_HEAD:], [max(end - _HEAD, 0) for end in ends])
        return [(head + rest)[8:end] for head, rest, end in zip(heads, rests, ends, strict=True)]

    def _is_everywhere(self, data: bytes) -> bool:
        digest = np.frombuffer(xxh3_128_digest(data), np.int64)
        self._group.all_reduce(bits := np.stack([digest, ~digest]), "or")
        return not (bits[0] & bits[1]).any()

    def _gather(self, data: bytes, sizes: list[int]) -> list[bytes]:
        parts = [np.empty(size, np.uint8) for size in sizes]
        if any(sizes):
            self._group.all_gather(parts, np.frombuffer(data, np.uint8))
        return [part.tobytes() for part in parts]
