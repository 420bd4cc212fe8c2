"""Finds where a module's code is, and whose it is, without importing it."""

import contextlib
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# A file's time and size, or None if it is missing.
FileStamp = tuple[int, int] | None

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
# The launcher is running this code, so an edit to it needs a new launcher anyway.
_OURS = os.path.join(Path(__file__).parents[2], "")


def is_library(file: str, path: Sequence[str]) -> bool:
    """Whether it is installed. Anything else, an editable install too, may be edited any time."""
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return True
    installed = [prefix for folder in path for prefix in _installed_in(os.path.abspath(folder))]
    prefixes = (_STANDARD_LIBRARY, _OURS, *installed)
    return os.path.join(os.path.abspath(file), "").startswith(prefixes)


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """Lists the packages and modules that `pip install --target`, or the like, has put there."""
    names = set()
    # One that we may not read, or that has just gone, installs nothing.
    with contextlib.suppress(OSError):
        if os.path.basename(folder) not in ("site-packages", "dist-packages"):
            for record in Path(folder).glob("*.dist-info/RECORD"):
                names.update(re.findall(rb"(?m)^[^/,\s]+", record.read_bytes()))
    return {os.path.join(folder, os.fsdecode(name), "") for name in names}


def import_path(first_folder: str) -> list[str]:
    """Returns the `sys.path` of a new interpreter whose script is in `first_folder`."""
    # Our own `-P`, as each of --local-nodes has, is not the workers'.
    rest = sys.path if sys.flags.safe_path else sys.path[1:]
    return list(rest) if os.environ.get("PYTHONSAFEPATH") else [first_folder, *rest]


def find_module(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Finds a top-level module, as an interpreter with that `sys.path` would."""
    if not name.isidentifier():
        return None
    for finder in sys.meta_path:
        try:
            spec = finder.find_spec(name, list(path) if finder is PathFinder else None)
        except (ImportError, AttributeError, ValueError):
            continue
        if spec is not None:
            return spec
    return None


def find_levels(module: str, path: Sequence[str]) -> list[tuple[str, ModuleSpec | None]]:
    """Finds each level of a dotted name, with None from the first that is missing."""
    name, *parts = module.split(".")
    spec = find_module(name, path)
    levels = [(name, spec)]
    for part in parts:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, folders) if folders else None
        name = f"{name}.{part}"
        levels.append((name, spec))
    return levels


def stamp(path: str) -> FileStamp:
    """Returns what changes when the file is edited."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
