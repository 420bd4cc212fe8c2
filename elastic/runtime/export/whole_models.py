"""Recognises whole state dicts that happen to have the sizes of some other model's shard."""

import gc
import logging
from collections.abc import Mapping
from typing import Any

from elastic.runtime.export.shard_sizes import SavedSizes, sizes_in
from elastic.runtime.export.sharded_models import GuardSupport

log = logging.getLogger(__name__)

# The sorted sizes of each whole state dict that this process has gathered.
_gathered: set[tuple[int, ...]] = set()


def note_gathered(state_dict: Mapping[str, object]) -> None:
    """Remembers the sizes of a state dict that is known to be whole."""
    _gathered.add(_sorted_sizes(sizes_in(state_dict.items())))


def was_gathered(saved: SavedSizes) -> bool:
    """Returns whether this process has gathered a state dict of these sizes."""
    return _sorted_sizes(saved) in _gathered


def is_of_whole_module(saved: SavedSizes, framework: GuardSupport) -> bool:
    """Searches the heap for a module that is not sharded and has these keys and sizes."""
    sizes = dict(saved)
    if "" in sizes:
        return False
    for value in gc.get_objects():
        if not issubclass(type(value), framework.module_type):
            continue
        try:
            if _has_sizes(value, sizes) and not framework.sharded_model_of(value):
                return True
        except (AttributeError, RuntimeError) as error:
            log.debug("a module that is half built, or half gone, is passed over: %s", error)
    return False


def _has_sizes(module: Any, sizes: dict[str, int]) -> bool:
    parameters = dict(sizes_in(module.named_parameters()))
    if not parameters.items() <= sizes.items():
        return False
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
    return sizes.items() <= dict(sizes_in(named)).items()


def _sorted_sizes(saved: SavedSizes) -> tuple[int, ...]:
    return tuple(sorted(size for _, size in saved))
