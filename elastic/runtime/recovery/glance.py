"""A quick pass over a state: enough to copy it, and to tell whether its structure has changed.

It visits what a `Survey` does, in a fraction of the time.
"""

import time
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
        self._state, self._rank, self._size = state, rank, size
        self._frameworks = Frameworks(state)
        try:
            self._visit((), state)
        except (UnsupportedError, RecursionError):
            self.survey()  # It says where.
            raise
        self.seconds = time.monotonic() - began

    def survey(self) -> Survey:
        return Survey(self._state, Frameworks(self._state), self._rank, self._size)

    def _visit(self, key: Key, value: Any) -> None:
        if isinstance(value, dict):
            self.structure.append((type(value), *value))
            for step, child in value.items():
                self._visit((*key, step), child)
        elif tensor := self._frameworks.glance(value):
            self.structure.append(tensor[0])
            self.tensors[key] = tensor[1]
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
            self._visit((*key, self._rank), value.value)
        else:
            self._visit(key, self._frameworks.unfold(value).state)
