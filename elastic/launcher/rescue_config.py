"""`--rescue-dir`: where a job's rescue checkpoint may go."""

import hashlib
import os
from collections.abc import Mapping

from elastic.launcher import values
from elastic.launcher.errors import UsageError
from elastic.runtime.recovery.rescue_folders import DEFAULT_NAME

_VARIABLE = "ELASTIC_RESCUE_DIR"


def read_rescue_roots(flag: str | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the folders in which a run may get one of its own, the best first."""
    source = _VARIABLE if flag is None else "--rescue-dir"
    text = environ.get(_VARIABLE) or None if flag is None else flag
    if text is None:
        return _default_roots(environ)
    if text == "off":
        return ()
    path = text.removeprefix("file://")
    if not path or "://" in path:
        raise UsageError(
            f"{source} must be a folder or off, not {text!r}. For a URL, use --checkpoint-dir."
        )
    return (os.path.abspath(values.path(source, path)),)


def _default_roots(environ: Mapping[str, str]) -> tuple[str, ...]:
    try:
        current = os.getcwd()
    except FileNotFoundError:
        # It has been deleted.
        current = ""
    state = os.path.expanduser(environ.get("XDG_STATE_HOME") or "~/.local/state")
    # Apart for each current folder, since every project has a train.py.
    project = hashlib.sha256(os.fsencode(current)).hexdigest()[:8]
    roots = os.path.join(current, DEFAULT_NAME), os.path.join(state, DEFAULT_NAME, project)
    return tuple(filter(os.path.isabs, roots))
