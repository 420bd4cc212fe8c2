"""Finds what forward passes change in a model, and decides when that needs a closer look.

Every step's changes are found by checksums. A closer look repeats the forward pass several times,
which is too slow for every step. So once a change has proved harmless, a parameter's needs only one
repeat, and a buffer's none, until something is switched.
"""

from collections.abc import Mapping
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.runtime.review.repeats import BufferSource, numbers_in

# What is trusted is also looked at in so many of the first reviews, and then in one of so many.
_FIRST_THOROUGH_REVIEWS = 3
_THOROUGH_INTERVAL = 50


def is_thorough(earlier_reviews: int) -> bool:
    """Returns whether the next review also makes the checks that are too slow for every step."""
    return earlier_reviews < _FIRST_THOROUGH_REVIEWS or earlier_reviews % _THOROUGH_INTERVAL == 0


class Checksums(NamedTuple):
    """A model's checksums at one moment."""

    parameters: Mapping[Tensor, int]
    # With the modules' attributes that are numbers.
    buffers: Mapping[str, int]


class Suspects(NamedTuple):
    """The parameters and buffers whose change must be checked by repeating a pass."""

    parameters: list[Tensor]
    buffers: list[str]
    # Whether any of the parameters needs the closer look.
    has_untrusted_parameters: bool = False


class ForwardChanges:
    """Remembers which changes to one model have proved harmless."""

    def __init__(self) -> None:
        # Parameters whose change is idempotent, and buffers whose change affects no output.
        self._harmless_parameters: set[Tensor] = set()
        self._harmless_buffers: set[str] = set()
        self._last_buffers: Mapping[str, int] = {}
        self._buffers_set_by_script: set[str] = set()
        self._known_switches: set[int] = set()

    def find(
        self, before: Checksums, after: Checksums, *, model: BufferSource, is_thorough: bool
    ) -> Suspects:
        """Returns what has changed between the two, and is not trusted under these flags."""
        parameters = [
            parameter
            for parameter, checksum in after.parameters.items()
            if before.parameters[parameter] != checksum
        ]
        buffers = _changed(before.buffers, after.buffers)
        # Such as the flag that turns fake quantization on.
        set_by_script = set(_changed(self._last_buffers, before.buffers))
        newly_set = set_by_script - self._buffers_set_by_script
        if self._last_buffers:
            self._buffers_set_by_script |= newly_set
        self._last_buffers = after.buffers
        if not (parameters or buffers):
            return Suspects([], [])

        # Which of the modules' flags and numbers are zero. Their mode is such a flag.
        numbers = dict(numbers_in(model))
        switches = hash(tuple(map(bool, numbers.values())))
        # A count of steps that the script hands in may end a warm-up at any value.
        has_counted = any(type(numbers.get(name)) is int for name in set_by_script - set(buffers))
        is_switched = bool(newly_set) or has_counted or switches not in self._known_switches
        self._known_switches.add(switches)
        if is_thorough or is_switched:
            return Suspects(parameters, buffers, has_untrusted_parameters=bool(parameters))
        return Suspects(
            parameters,
            [name for name in buffers if name not in self._harmless_buffers],
            has_untrusted_parameters=not self._harmless_parameters.issuperset(parameters),
        )

    def trust(self, suspects: Suspects) -> None:
        """Notes that these changes have proved harmless."""
        self._harmless_parameters.update(suspects.parameters)
        self._harmless_buffers.update(suspects.buffers)


def _changed(before: Mapping[str, int], after: Mapping[str, int]) -> list[str]:
    return [name for name, checksum in after.items() if before.get(name) != checksum]
