"""Wrapping a library's function in every module that has already imported it by name."""

import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def wrap_everywhere(names: Iterable[str], wrap: Callable[[Function, str], Function]) -> None:
    """Each name is `module:function`. `wrap` gets the function and its dotted name."""
    wrappers = {}
    for name in names:
        module_name, _, function_name = name.partition(":")
        function = getattr(importlib.import_module(module_name), function_name)
        wrappers[id(function)] = wrap(function, f"{module_name}.{function_name}")
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars`, which would make a lazy module load itself.
            namespace = object.__getattribute__(module, "__dict__")
            for key, value in list(namespace.items()):
                if id(value) in wrappers:
                    namespace[key] = wrappers[id(value)]
