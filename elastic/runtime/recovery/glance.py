"""A quick pass over a state: enough to copy it, and to tell whether its structure has changed.

It visits what a `Survey` does, in a fraction of the time.
"""

import time
from collections.abc import Hashable
from typing import Any

from elastic.checkpoint import values
from elastic.checkpoint.live import Frameworks, Memory
from elastic.checkpoint.survey import Survey
from elastic.checkpoint.values import Key, Names, PerRank, UnsupportedError


class Glance:
    def __init__(self, state: object, rank: int, size: int) -> None:
        began = time.monotonic()
        self.structure: list[object] = []
        self.tensors: dict[Key, Memory] = {}
        self.values: list[tuple[Key, Any]] = []
        # Of `tensors`: parameters, and what is in a module or an optimizer.
        self.trained: list[Key] = []
        # Not among `tensors`.
        self.frozen: dict[Key, object] = {}
        self.seals: dict[Key, Hashable] = {}
        self.state, self._rank, self._size = state, rank, size
        self._is_in_model = self._is_own = False
        self._frameworks = Frameworks(state)
        try:
            self._visit((), state)
        except (UnsupportedError, RecursionError):
            self.survey()  # It says where.
            raise
        self.seconds = time.monotonic() - began

    def survey(self) -> Survey:
        return Survey(self.state, Frameworks(self.state), self._rank, self._size, self.frozen)

    def _visit(self, key: Key, value: Any) -> None:
        if isinstance(value, dict):
            self.structure.append((type(value), *value))
            for step, child in value.items():
                self._visit((*key, step), child)
        elif tensor := self._frameworks.glance(value):
            self._add_tensor(key, value, *tensor)
        elif isinstance(value, Names):
            self.structure.append(list(value))
        elif values.is_plain(value):
            self.structure.append(None)
            self.values.append((key, values.encode(value)))
        elif isinstance(value, list | tuple):
            self.structure.append((type(value), len(value)))
            for step, child in enumerate(value):
                self._visit((*key, step), child)
        elif isinstance(value, PerRank):
            self.structure.append(PerRank)
            before, self._is_own = self._is_own, True
            self._visit((*key, self._rank), value.value)
            self._is_own = before
        else:
            unfolded = self._frameworks.unfold(value)
            before, self._is_in_model = self._is_in_model, not unfolded.open_ended
            self._visit(key, unfolded.state)
            self._is_in_model = before

    def _add_tensor(self, key: Key, tensor: object, kind: object, memory: Memory) -> None:
        role = self._frameworks.role_of(tensor)
        if role.seal is not None and not self._is_own:
            self.structure.append("frozen")
            self.frozen[key], self.seals[key] = tensor, (kind, role.seal)
            return
        self.structure.append(kind)
        self.tensors[key] = memory
        if role.is_trained or self._is_in_model:
            self.trained.append(key)
