"""What is wrong with a script or its settings, and would be wrong again after a restart."""

import functools
import sys
from types import TracebackType


class TrainingError(RuntimeError):
    """The message is written for the user."""

    # By this name the launcher knows it, and spends no restart on it.
    __module__ = "elastic"


@functools.cache
def show_without_traceback() -> None:
    """If one ends the program."""
    earlier = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, TrainingError):
            print(f"elastic.TrainingError: {error}", file=sys.stderr)
        else:
            earlier(kind, error, frames)

    sys.excepthook = show


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise TrainingError(f"{name} cannot be {value!r}. Use a whole number of {least} or more.")
