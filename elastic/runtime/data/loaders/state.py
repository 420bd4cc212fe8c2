"""How far a rank's loaders have got, as a snapshot holds it.

It is kept beside the global generators and not in the script's state, since it is of one rank, may
be absent, and can be restored before the script has made its loader.
"""

import json
from typing import Any, Protocol


class Section(Protocol):
    """One kind of record."""

    def dump(self) -> list[dict[str, Any]]:
        """Returns plain values, for JSON."""

    def load(self, saved: list[dict[str, Any]]) -> None: ...


# By their stored names. The modules that keep them add them.
SECTIONS: dict[str, Section] = {}


def dump() -> bytes:
    """Returns all the records, for a snapshot."""
    return json.dumps({name: section.dump() for name, section in SECTIONS.items()}).encode()


def load(data: bytes) -> None:
    """Restores what `dump` has returned."""
    saved = json.loads(data)
    for name, section in SECTIONS.items():
        section.load(saved.get(name, []))
