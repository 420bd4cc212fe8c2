"""What is wrong with a script or its settings, and would be wrong again after a restart."""

import functools
import sys
from types import TracebackType

from elastic.collectives.errors import PeerLostError


class TrainingError(RuntimeError):
    """The message is written for the user."""

    # By this name the launcher knows it, and spends no restart on it.
    __module__ = "elastic"


class StateLostError(TrainingError):
    """No state can be restored or stored. By this name the launcher tries no smaller size."""


@functools.cache
def show_without_traceback() -> None:
    """If one of these, or the loss of a peer, ends the program."""
    earlier = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, StateLostError):
            print(f"{__name__}.StateLostError: {error}", file=sys.stderr)
        elif isinstance(error, TrainingError):
            print(f"elastic.TrainingError: {error}", file=sys.stderr)
        elif isinstance(error, PeerLostError):
            # Every survivor of a lost node has one, and where it stood says nothing of the cause.
            print(f"PeerLostError: {str(error).splitlines()[0]}", file=sys.stderr)
        else:
            earlier(kind, error, frames)

    sys.excepthook = show


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise TrainingError(f"{name} cannot be {value!r}. Use a whole number of {least} or more.")
