"""Refuses a script that has counted its steps by the length of one rank's share of a loader.

`job.steps` gives a distributed sampler all samples, so a schedule of that length would end early.
"""

import functools
import linecache
import re
import sys
import weakref
from collections.abc import Hashable
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.data.loaders.adapter import LoaderAdapter, length_of
from elastic.runtime.script_code import is_script_module

_ONLY_SHOWS = re.compile(r"""\s*(print\(|[\w.]*log\w*\.\w+\(|f["'])""")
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
            line = linecache.getline(file, caller.f_lineno)
            # `list(loader)` asks too.
            if not line or ("len(" in line and not _ONLY_SHOWS.match(line)):
                _asked.setdefault(original, f"{file}:{caller.f_lineno}")
        return own_len(original)

    kind.__len__ = watched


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
