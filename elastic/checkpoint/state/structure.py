"""A quick pass over a state: enough to copy it, and to tell whether its structure has changed.

It visits what a `FlatState` does, in a fraction of the time.
"""

import time
from collections.abc import Iterable
from typing import Any

from elastic.checkpoint.state import values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.tensors import Fingerprint, Frameworks, Glancer, TensorAccess
from elastic.checkpoint.state.values import Key, Names, PerRank, UnsupportedError


class Glance:
    def __init__(self, state: object, rank: int, size: int) -> None:
        began = time.monotonic()
        self.structure: list[object] = []
        self.tensors: dict[Key, TensorAccess] = {}
        self.values: list[tuple[Key, Any]] = []
        # Of `tensors`: parameters, and what is in a module or an optimizer.
        self.trained: list[Key] = []
        # Not among `tensors`.
        self.frozen: dict[Key, object] = {}
        self.fingerprints: dict[Key, Fingerprint] = {}
        # What is kept beside the state.
        self.extra: dict[str, Any] = {}
        self.state = state
        self._rank = rank
        self._size = size
        self._is_in_model = self._is_own = False
        self._frameworks = Frameworks(state)
        self._glancers: dict[type, Glancer | None] = {}
        try:
            self._visit([()], [state])
        except (UnsupportedError, RecursionError):
            self.survey()  # It says where.
            raise
        self.seconds = time.monotonic() - began

    def add_extra(self, extra: dict[str, Any]) -> None:
        self.extra |= extra
        self.structure += extra
        self._visit([(values.EXTRA, name) for name in extra], extra.values())

    def survey(self) -> FlatState:
        return FlatState(
            self.state,
            Frameworks(self.state),
            rank=self._rank,
            size=self._size,
            frozen=self.frozen,
            extra=self.extra,
        )

    def _visit(self, keys: Iterable[Key], found: Iterable[Any]) -> None:
        """Many at once, since a call for each tensor would be much of a snapshot's pause."""
        glancers = self._glancers
        structure = self.structure
        for key, value in zip(keys, found, strict=True):
            if (kind := type(value)) not in glancers:
                glancers[kind] = self._frameworks.glancer_for(kind)
            if not (glancer := glancers[kind]):
                self._visit_other(key, value)
                continue
            described, memory, is_trained, fingerprint = glancer(value)
            if fingerprint and not self._is_own:
                structure.append("frozen")
                self.frozen[key] = value
                self.fingerprints[key] = fingerprint
                continue
            structure.append(described)
            self.tensors[key] = memory
            if is_trained or self._is_in_model:
                self.trained.append(key)

    def _visit_other(self, key: Key, value: Any) -> None:
        if isinstance(value, dict):
            self.structure.append((type(value), *value))
            self._visit([(*key, step) for step in value], value.values())
        elif isinstance(value, Names):
            self.structure.append(list(value))
        elif values.is_plain(value):
            self.structure.append(None)
            self.values.append((key, values.encode(value)))
        elif isinstance(value, list | tuple):
            self.structure.append((type(value), len(value)))
            self._visit([(*key, step) for step in range(len(value))], value)
        elif isinstance(value, PerRank):
            self.structure.append(PerRank)
            before = self._is_own
            self._is_own = True
            self._visit([(*key, self._rank)], [value.value])
            self._is_own = before
        else:
            unfolded = self._frameworks.unfold(value)
            before = self._is_in_model
            self._is_in_model = not unfolded.open_ended
            self._visit([key], [unfolded.state])
            self._is_in_model = before
