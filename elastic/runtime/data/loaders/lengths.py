"""Refuses a script that has counted its steps by the length of one rank's share of a loader.

`job.steps` gives a distributed sampler all samples, so a schedule of that length would end early.
"""

import ast
import functools
import re
import sys
import weakref
from collections.abc import Hashable
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.data.loaders.adapter import LoaderAdapter, length_of
from elastic.runtime.script_code import is_script_module, parse

# Functions that print or log.
_SHOWS = re.compile(r"(^|\.)(\w*print\w*|write|debug|info|warning)$|^[\w.]*log\w*\.\w+$")
# By loader, where the script has first asked for its length, or None once that has been checked.
_asked: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


@functools.cache
def watch_lengths(kind: Any) -> None:
    """Notes from now on where the script takes `len()` of a loader of that class."""
    own_len = kind.__len__

    @functools.wraps(own_len)
    def watched(original: Any) -> Any:
        caller = sys._getframe(1)
        if isinstance(original, Hashable) and is_script_module(caller.f_globals.get("__name__")):
            file = caller.f_code.co_filename
            if _may_count_steps(file, caller.f_lineno):
                _asked.setdefault(original, f"{file}:{caller.f_lineno}")
        return own_len(original)

    kind.__len__ = watched


@functools.cache
def _may_count_steps(file: str, line: int) -> bool:
    """Returns False if that line only shows a length, or only asks as `list(loader)` does."""
    tree = parse(file)
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        match node:
            case ast.JoinedStr() | ast.Assert():
                continue
            case ast.Call(function) if _SHOWS.search(ast.unparse(function)):
                continue
            case ast.Call(function, arguments) if ast.unparse(function).endswith("tqdm"):
                # What a progress bar iterates over may count, unlike its `total=`.
                pending += arguments
                continue
            case ast.Call(ast.Name("len"), lineno=number) if number == line:
                return True
        pending += ast.iter_child_nodes(node)
    # With no source, it cannot be told.
    return not tree.body


def check_length_was_not_used(loader: LoaderAdapter, *, batches: int, steps: int) -> None:
    """`batches` and `steps` are those of one pass, as `job.steps` will run it."""
    if not loader.distributed_samplers:
        return
    place = _asked.get(loader.original)
    _asked[loader.original] = None
    share = length_of(loader.index_sampler)
    if place and share not in (batches, steps):
        raise TrainingError(
            f"{place} takes len() of the loader, which is {share} for one rank's share, but a pass "
            f"of job.steps has {batches} batches in {steps} steps. Leave the "
            f"{type(loader.distributed_samplers[0]).__name__} out, since job.steps deals out the "
            "batches, or count from the dataset's length."
        )
