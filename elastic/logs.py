"""`ELASTIC_LOG`: showing what our modules write to the standard `logging`."""

import functools
import logging
import os

_LEVELS = ("debug", "info", "warning", "error")
_FORMAT = "%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s"


class LogLevelError(ValueError):
    """`ELASTIC_LOG` names no level."""


@functools.cache
def configure() -> None:
    """Sends our records to stderr from the level in `ELASTIC_LOG` up. Each process calls it.

    Without the variable, logging stays as the program has set it up.
    """
    typed = os.environ.get("ELASTIC_LOG", "")
    level = typed.strip().lower()
    if not level:
        return
    if level not in _LEVELS:
        raise LogLevelError(f"ELASTIC_LOG cannot be {typed!r}. Use one of {', '.join(_LEVELS)}.")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    logger = logging.getLogger("elastic")
    logger.setLevel(level.upper())
    logger.addHandler(handler)
    # A handler that the script has put on the root logger would print each record again.
    logger.propagate = False
