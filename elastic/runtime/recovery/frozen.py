"""A state's frozen weights, which snapshots and checkpoints refer to by a name.

They are a state of their own: one dict, in which each has the name of its key in the whole.
"""

from collections.abc import Container, Hashable

from xxhash import xxh3_64_hexdigest

from elastic.checkpoint import values
from elastic.checkpoint.entries import Entries, Value
from elastic.checkpoint.values import Key
from elastic.runtime.recovery.glance import Glance
from elastic.runtime.recovery.parts import Progress


class FrozenWeights:
    def __init__(self) -> None:
        # The same on all ranks, and None if no rank has any.
        self.name: str | None = None
        # Of this rank's, when they got that name. None fits no weights.
        self._seals: dict[Key, Hashable] | None = {}

    def inherit(self, name: str, stored: Container[Key], glance: Glance) -> None:
        """Of a state just restored, whose source had those keys among the weights of that name."""
        is_alike = all(key in stored for key in glance.frozen) and not any(
            key in stored for key in glance.tensors
        )
        self.name, self._seals = name, glance.seals if is_alike else None

    def have_changed(self, glance: Glance) -> bool:
        return glance.seals != self._seals

    def rename(self, glance: Glance, exist: bool, progress: Progress) -> None:
        """Every rank calls it if they have changed on any."""
        moment = f"{progress.run}/{progress.era}/{progress.loop}/{progress.step}"
        self.name, self._seals = xxh3_64_hexdigest(moment.encode()) if exist else None, glance.seals


def state_of(glance: Glance) -> dict[str, object]:
    return {values.name_of(key): tensor for key, tensor in glance.frozen.items()}


def keys_in(table: Entries) -> frozenset[Key]:
    return frozenset(k for k, it in table.items() if isinstance(it, Value) and it.kind == "frozen")
