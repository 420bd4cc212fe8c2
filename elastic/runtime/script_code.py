"""Tells the script's own code from a library's, and finds its running frames."""

import ast
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_OURS = os.path.join(Path(__file__).parents[1], "")
_PER_RANK = re.compile(r"#\s*per[ -]rank\b", re.IGNORECASE)


@functools.cache
def is_script_file(file: str) -> bool:
    """Returns whether it is neither an installed library's, nor Python's, nor ours."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return not (is_installed or file.startswith((_STANDARD_LIBRARY, _OURS, "<frozen ")))


def is_script_module(name: str | None) -> bool:
    """Returns whether the module of that name is the script's, as one that `runpy` has run is."""
    if name is None or name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return isinstance(file, str) and is_script_file(file)


def script_frames() -> list[FrameType]:
    """Returns the frames of the script's code that have led to this call, outermost first."""
    frames = [
        frame
        for frame in _callers()
        if is_script_module(frame.f_globals.get("__name__"))
        # The fork server's entry is `__main__` too.
        if not frame.f_code.co_filename.startswith(_OURS)
    ]
    return frames[::-1]


def find_script_frame() -> FrameType | None:
    """Returns the nearest caller that is neither ours nor a generator, as a progress bar is."""
    for frame in _callers():
        is_ours = frame.f_globals.get("__name__", "").startswith("elastic.")
        if not is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return frame
    return None


def is_run_by_integration() -> bool:
    """Returns whether something like an attached Trainer runs the loop, and not the script."""
    script = find_script_frame()
    for frame in _callers():
        if frame is script:
            break
        if frame.f_globals.get("__name__", "").startswith("elastic.frameworks."):
            return True
    return False


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame.f_back if frame else None
    while frame:
        yield frame
        frame = frame.f_back


def is_marked_per_rank(filename: str, node: ast.stmt | ast.expr) -> bool:
    """Returns whether one of the node's lines has the comment `# per rank`."""
    lines = linecache.getlines(filename)[node.lineno - 1 : node.end_lineno]
    return any(_PER_RANK.search(line) for line in lines)


@functools.cache
def parse(filename: str) -> ast.Module:
    """Returns a source file's syntax tree, which is empty if it cannot be read."""
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        # The file has been edited since the script started.
        return ast.Module([], [])
