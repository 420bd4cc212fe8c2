"""Prints the errors whose message says all, with no traceback."""

import functools
import sys
from types import TracebackType

from elastic.collectives.errors import PeerLostError
from elastic.errors import DeviceError, MismatchError, StateLostError, TrainingError


@functools.cache
def show_without_traceback() -> None:
    """Installs the hook, for a `TrainingError` or a lost peer that ends the program."""
    earlier = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if kind in (StateLostError, DeviceError, MismatchError):
            print(f"elastic.errors.{kind.__name__}: {error}", file=sys.stderr)
        elif isinstance(error, TrainingError):
            print(f"elastic.TrainingError: {error}", file=sys.stderr)
        elif isinstance(error, PeerLostError):
            # Every survivor of a lost node has one, and where it stood says nothing of the cause.
            print(f"PeerLostError: {str(error).splitlines()[0]}", file=sys.stderr)
        else:
            earlier(kind, error, frames)

    sys.excepthook = show
