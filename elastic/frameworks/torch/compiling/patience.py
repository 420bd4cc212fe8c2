"""A new shape may compile again in any step, which is no hang."""

from elastic.frameworks.torch import _compat
from elastic.runtime.pulse import this_pulse


def watch() -> None:
    """It may be called again: dynamo is imported late, and its `reset` drops callbacks."""
    _compat.call_before_compiling(_on_compile)


def _on_compile(*_: object) -> None:
    this_pulse().note_compiling()
