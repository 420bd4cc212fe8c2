"""What is known to be whole, even if it has the sizes of one rank's part of some cut model."""

import gc
import logging
from collections.abc import Mapping
from typing import Any

from elastic.runtime.backend import StateDicts
from elastic.runtime.export.part_shapes import Saved, saved_in

log = logging.getLogger(__name__)

# The sorted sizes of each whole state dict that this process has gathered.
_gathered: set[tuple[int, ...]] = set()


def note_gathered(state_dict: Mapping[str, object]) -> None:
    _gathered.add(_sorted_sizes(saved_in(state_dict.items())))


def was_gathered(saved: Saved) -> bool:
    return _sorted_sizes(saved) in _gathered


def is_of_whole_module(saved: Saved, state_dicts: StateDicts) -> bool:
    """Whether these are the keys and sizes of a live module that is not cut. It walks the heap."""
    sizes = dict(saved)
    if "" in sizes:
        return False
    for value in gc.get_objects():
        if not issubclass(type(value), state_dicts.module_type):
            continue
        try:
            if _has_sizes(value, sizes) and not state_dicts.cut_model_of(value):
                return True
        except (AttributeError, RuntimeError) as error:
            log.debug("a module that is half built, or half gone, is passed over: %s", error)
    return False


def _has_sizes(module: Any, sizes: dict[str, int]) -> bool:
    parameters = dict(saved_in(module.named_parameters()))
    if not parameters.items() <= sizes.items():
        return False
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
    return sizes.items() <= dict(saved_in(named)).items()


def _sorted_sizes(saved: Saved) -> tuple[int, ...]:
    return tuple(sorted(size for _, size in saved))
