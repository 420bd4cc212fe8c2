"""A new shape may compile again in any step, which is no hang."""

import sys

from elastic.runtime.pulse import this_pulse


def watch() -> None:
    """It may be called again: dynamo is imported late, and its `reset` drops callbacks."""
    if module := sys.modules.get("torch._dynamo.callback"):
        handler = module.callback_handler
        if _on_compile not in handler.start_callbacks:
            handler.register_start_callback(_on_compile)


def _on_compile(*_: object) -> None:
    this_pulse().note_compiling()
