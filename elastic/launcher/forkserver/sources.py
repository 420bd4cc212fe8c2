"""Where a module's code is, and whose it is, found without importing it."""

import contextlib
import functools
import glob
import importlib.machinery
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
# The launcher is running this code, so an edit to it needs a new launcher anyway.
_OURS = os.path.join(Path(__file__).parents[2], "")


def is_library(file: str, import_path: Sequence[str]) -> bool:
    """Whether it is installed. Anything else, an editable install too, may be edited any time."""
    file = os.path.abspath(file)
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return True
    installed = (path for folder in import_path for path in _installed_in(os.path.abspath(folder)))
    return os.path.join(file, "").startswith((_STANDARD_LIBRARY, _OURS, *installed))


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """Lists the packages and modules that `pip install --target`, or the like, has put there."""
    names = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, "rb") as lines:
            names |= {re.split(rb"[/,]", line, maxsplit=1)[0] for line in lines}
    return {os.path.join(folder, os.fsdecode(name), "") for name in names if name}


def import_path(first_folder: str) -> list[str]:
    """The `sys.path` of a new interpreter whose script is in `first_folder`."""
    # Our own `-P`, as each of --local-nodes has, is not the workers'.
    rest = sys.path[0 if sys.flags.safe_path else 1 :]
    return rest if os.environ.get("PYTHONSAFEPATH") else [first_folder, *rest]


def find_module(name: str, path: Sequence[str]) -> importlib.machinery.ModuleSpec | None:
    """Look for one level of a dotted name: in `sys.path`, or in its package's folders."""
    if not name.isidentifier():
        return None
    for finder in sys.meta_path:
        on_path = finder is importlib.machinery.PathFinder
        try:
            spec = finder.find_spec(name, list(path) if on_path else None)
        except (ImportError, AttributeError, ValueError):
            continue
        if spec is not None:
            return spec
    return None


def find_levels(
    module: str, path: Sequence[str]
) -> list[tuple[str, importlib.machinery.ModuleSpec | None]]:
    """Each level of a dotted name, with None from the first that is not found."""
    name, *parts = module.split(".")
    spec = find_module(name, path)
    levels = [(name, spec)]
    for part in parts:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, folders) if folders else None
        name = f"{name}.{part}"
        levels.append((name, spec))
    return levels


def stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
