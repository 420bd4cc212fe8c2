"""Tells which of another library's objects are followed, like the script's own.

A meter's changes are replayed on all ranks and saved. Those of any other object are saved, unless
it is a tool, such as a tracker or a progress bar, which stays each process's own.
"""

import argparse
import contextlib
import enum
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import Sampler
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments

from elastic.checkpoint.state import values
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.hugging_face.script_state import codec, tracing
from elastic.frameworks.hugging_face.validation import refuse
from elastic.runtime.loop.analysis.variable_flow import is_random_generator
from elastic.runtime.recovery.context import can_keep_state

_FRAMEWORKS = ("accelerate", "datasets", "elastic", "peft", "torch", "transformers")
# Of writers, loggers, progress bars and figures.
_SINK_METHODS = ("write", "flush", "log", "emit", "add_scalar", "set_description", "draw")
_RESOURCE_METHODS = ("__enter__", "close", "remove", "cancel", "join", "ready", "wait")
_METER_METHODS = ("update", "add", "step", "reset")
# Of caches, tokenizers, progress bars and timers.
_OTHER_METHODS = ("__getitem__", "__iter__", "__enter__")
_VALUES = (int, float, str, np.generic, np.ndarray, torch.Tensor, type(None))
_SETTINGS = (enum.Enum, torch.device, torch.dtype, Accelerator)
_MAX_DEPTH = 4
_MAX_KEYS = 1024

# The first instance decides for its class, so that a meter stays one whatever it comes to hold.
_is_meter_class: dict[type, bool] = {}


def is_meter(value: object) -> bool:
    """Returns whether it is a library's object that holds only numbers, or a module that counts."""
    if isinstance(value, torch.nn.Module):
        return _is_counting_module(value)
    kind = type(value)
    if kind not in _is_meter_class:
        _is_meter_class[kind] = _has_meters_methods(kind) and _holds_only_values(value, 0)
    return _is_meter_class[kind]


def is_plain_object(value: object) -> bool:
    """Returns whether it is a library's object that holds no file, lock or connection."""
    kind = type(value)
    if kind is argparse.Namespace:
        return True
    if _is_pythons(kind) or _is_frameworks(kind) or isinstance(value, type | enum.Enum):
        return False
    if any(hasattr(kind, name) for name in _OTHER_METHODS) or is_random_generator(value):
        return False
    return hasattr(value, "__dict__") and _has_no_resource(vars(value), 0)


def is_tool(value: object) -> bool:
    """Returns whether each process makes its own, as it does a function, a file or a logger."""
    kind = type(value)
    if kind in codec.PYTHONS_TYPES.values() or issubclass(kind, values.SCALARS):
        return False
    if codec.is_simple(kind):
        return False
    if issubclass(kind, torch.Tensor | np.ndarray | Sampler) or is_random_generator(value):
        return kind is np.memmap
    if issubclass(kind, type | ModuleType | torch.nn.Module | np.ufunc) or _is_pythons(kind):
        return True
    is_frameworks = _package_of(kind) in (*_FRAMEWORKS, "tokenizers")
    if is_frameworks or issubclass(kind, Trainer | TrainingArguments | PreTrainedTokenizerBase):
        return True
    # A table or a matrix may have such a method too.
    is_container = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return not is_container and any(hasattr(kind, name) for name in _SINK_METHODS)


def is_resource(tool: object) -> bool:
    """Returns whether it ends with its process, as a file, a future or a hook's handle does."""
    if isinstance(tool, BaseException):
        return True
    return any(hasattr(type(tool), name) for name in (*_SINK_METHODS, *_RESOURCE_METHODS))


def _has_no_resource(value: Any, depth: int) -> bool:
    is_known = isinstance(value, (*_VALUES, *_SETTINGS, bytes, range, set, os.PathLike))
    if is_known or callable(value) or is_random_generator(value) or _is_frameworks(type(value)):
        return True
    if depth > _MAX_DEPTH:
        return False
    if isinstance(value, dict):
        items = list(value.values()) if len(value) <= _MAX_KEYS else [next(iter(value.values()))]
        return all(_has_no_resource(item, depth + 1) for item in items)
    if isinstance(value, list | tuple | deque):
        return not value or _has_no_resource(value[-1], depth + 1)
    if _is_pythons(type(value)):
        return isinstance(value, logging.Logger | argparse.Namespace | re.Pattern)
    return hasattr(value, "__dict__") and _has_no_resource(vars(value), depth + 1)


def meters_in(name: str, module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Returns the meters among its modules, by name. From now on they share no state."""
    # What else is in a network is a layer.
    is_network = _has_parameters(module)
    if is_network and "torchmetrics" not in sys.modules:
        return []
    found = []
    for path, inner in module.named_modules(prefix=name):
        _compat.stop_grouping(inner)
        if is_torchmetric(inner) or (not is_network and is_meter(inner)):
            found.append((path, inner))
    return found


def is_torchmetric(value: object) -> bool:
    """Returns whether it is a `torchmetrics.Metric`, without importing that."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def mark_whole(meter: object) -> None:
    """Keeps a meter that has every micro-batch from adding itself up over the ranks."""
    if is_torchmetric(meter):
        _compat.stop_syncing(meter)


@contextlib.contextmanager
def marking_updated(meters: dict[str, Any], world_size: int) -> Iterator[None]:
    """Marks as whole those that the block updates, or refuses a state that cannot be followed."""
    counts = {name: meter.update_count for name, meter in meters.items() if is_torchmetric(meter)}
    yield
    for name, count in counts.items():
        meter = meters[name]
        if meter.update_count == count:
            continue
        mark_whole(meter)
        states = meter.metric_state.values()
        latest = [state[-1:] if isinstance(state, list) else state for state in states]
        if not tracing.is_plain(latest) and (world_size > 1 or can_keep_state()):
            raise refuse(
                f"a micro-batch that updates {name}, whose state is large or has a gradient",
                "Give it detached tensors. Update a large one in compute_metrics",
            )


def _is_counting_module(module: torch.nn.Module) -> bool:
    if is_torchmetric(module):
        return True
    if _has_parameters(module) or next(module.children(), None) is not None:
        return False
    return hasattr(type(module), "update") or bool(module.state_dict())


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_meters_methods(kind: type) -> bool:
    if _is_pythons(kind) or _is_frameworks(kind):
        return False
    if any(hasattr(kind, name) for name in ("get", *_OTHER_METHODS)):
        return False
    return any(hasattr(kind, name) for name in _METER_METHODS)


def _is_pythons(kind: type) -> bool:
    return _package_of(kind) in sys.stdlib_module_names


def _is_frameworks(kind: type) -> bool:
    return any(_package_of(base) in _FRAMEWORKS for base in kind.__mro__)


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _holds_only_values(owner: Any, depth: int) -> bool:
    """Returns whether it has attributes, and no file, lock or connection among them."""
    return hasattr(owner, "__dict__") and _is_value(vars(owner), depth)


def _is_value(value: Any, depth: int) -> bool:
    if isinstance(value, _VALUES + _SETTINGS) or callable(value):
        return True
    if depth > _MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return len(value) <= _MAX_KEYS and all(_is_value(v, depth + 1) for v in value.values())
    if isinstance(value, list | tuple | deque):
        return not value or _is_value(value[-1], depth + 1)
    return _has_meters_methods(type(value)) and _holds_only_values(value, depth + 1)
