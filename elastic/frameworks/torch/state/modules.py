"""A module's state, under the keys that it has with no wrapper around any part of it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch

from elastic.checkpoint.state.tensors import StateHandle
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch import _compat


class MeshHook:
    """A state dict hook of a cut model, which changes nothing that a checkpoint saves or loads."""


class KeyCleaner:
    """Follows a key through the modules, so that a user's own `module` attribute stays in it."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._paths: dict[str, tuple[str, torch.nn.Module | None]] = {"": ("", root)}

    def clean(self, key: str) -> str:
        path, _, last = str(key).rpartition(".")
        return self._follow(path)[0] + last

    def _follow(self, path: str) -> tuple[str, torch.nn.Module | None]:
        if path not in self._paths:
            above, _, step = path.rpartition(".")
            clean, module = self._follow(above)
            # Some wrappers leave themselves out of their keys.
            while module is not None and (inner := wrapped(module)) and inner != step:
                module = _compat.own_children(module)[inner]
            hidden = module is not None and wrapped(module) == step
            child = None if module is None else _compat.own_children(module).get(step)
            self._paths[path] = clean + f"{step}." * (not hidden), child
        return self._paths[path]


class ModuleListing:
    """What torch's own methods would list, in a fraction of their time, for every snapshot."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.state: dict[str, torch.Tensor] = {}
        self.buffers: set[int] = set()
        self.adapted: set[int] = set()
        self.parameters: list[tuple[str, torch.Tensor]] = []
        # False if a module has a say in its own state.
        self.is_whole = self._visit(root, "", False)

    def _visit(self, module: torch.nn.Module, prefix: str, is_adapted: bool) -> bool:
        own = vars(module)
        kind: type = type(module)
        is_plain, inner = _traits_of(kind)
        if not is_plain or "state_dict" in own:
            return False
        if _compat.has_state_dict_hooks(module) and _has_own_save_hook(module):
            return False
        parameters = _compat.own_parameters(module)
        buffers = _compat.own_buffers(module)
        children = _compat.own_children(module)
        is_adapted = is_adapted or hugging_face.has_adapters(module)
        for name, parameter in parameters.items() if parameters else ():
            if parameter is not None:
                self.state[key := prefix + name] = parameter
                self.parameters.append((key, parameter))
                if is_adapted:
                    self.adapted.add(id(parameter))
        for name, buffer in buffers.items() if buffers else ():
            if buffer is not None:
                self.buffers.add(id(buffer))
                if name not in _compat.non_persistent_buffers(module):
                    self.state[prefix + name] = buffer
        for name, child in children.items() if children else ():
            below = prefix if name == inner else f"{prefix}{name}."
            if child is not None and not self._visit(child, below, is_adapted):
                return False
        return True


@lru_cache(maxsize=1024)
def _traits_of(kind: type) -> tuple[bool, str | None]:
    """Whether it lists its state as `Module` does, and where it would hold a wrapped module."""
    is_plain = not issubclass(kind, torch.jit.ScriptModule) and all(
        getattr(kind, name, None) is getattr(torch.nn.Module, name, None)
        for name in _compat.LISTING_METHODS
    )
    attributes = (_compat.WRAPPERS.get(base.__name__) for base in kind.__mro__)
    return is_plain, next(filter(None, attributes), None)


Lister = Callable[[torch.nn.Module], ModuleListing]


def named_parameters(
    module: torch.nn.Module, lister: Lister = ModuleListing
) -> Iterator[tuple[str, torch.Tensor]]:
    if (listing := lister(module)).is_whole:
        yield from listing.parameters
        return
    keys = KeyCleaner(module)
    # After a forward pass with no backward, FSDP2 still has its whole parameters in place.
    for part in module.modules():
        if _compat.is_fully_sharded(part):
            type(part).reshard(part)  # type: ignore[attr-defined]
    for name, parameter in module.named_parameters(remove_duplicate=False):
        yield keys.clean(name), parameter


def handle_of(
    module: torch.nn.Module, buffers: set[int], adapted: set[int], lister: Lister
) -> StateHandle:
    """Adds the ids of its buffers to `buffers`, and of its PEFT models' parameters to `adapted`."""
    own: dict[str, Any]
    if (listing := lister(module)).is_whole:
        own = listing.state
        theirs = None
        buffers.update(listing.buffers)
        adapted.update(listing.adapted)
    else:
        theirs = module.state_dict(keep_vars=True)
        keys = KeyCleaner(module)
        own = OrderedDict((keys.clean(key), value) for key, value in theirs.items())
        _note_tensors(module, buffers, adapted)

    def restore(state: dict[str, Any]) -> None:
        # What is the module's own tensor has been filled in place.
        live = {*map(id, module.parameters()), *buffers}
        hooked = any(map(_has_own_load_hook, module.modules()))
        if hooked or not all(id(value) in live for value in own.values()):
            whole = module.state_dict(keep_vars=True) if theirs is None else theirs
            keys = KeyCleaner(module)
            whole.update({key: state[keys.clean(key)] for key in whole})
            module.load_state_dict(whole)

    # A copy, since a load puts its values in what it is given.
    return StateHandle(OrderedDict(own), restore)


def _note_tensors(root: torch.nn.Module, buffers: set[int], adapted: set[int]) -> None:
    """In one pass with no names, which `buffers()` would spend most of its time on."""
    left = [(root, False)]
    seen = {id(root)}
    while left:
        module, is_adapted = left.pop()
        # Only there does "no gradient" mean "never changes". An average of weights has none either.
        is_adapted = is_adapted or hugging_face.has_adapters(module)
        buffers.update(id(it) for it in _compat.own_buffers(module).values() if it is not None)
        if is_adapted:
            adapted.update(map(id, _compat.own_parameters(module).values()))
        for child in _compat.own_children(module).values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                left.append((child, is_adapted))


def _has_own_save_hook(module: torch.nn.Module) -> bool:
    return not all(isinstance(hook, MeshHook) for hook in _compat.state_dict_hooks(module))


def _has_own_load_hook(module: torch.nn.Module) -> bool:
    """Or a method that does what a hook would. torch's own only adapt old keys, or check."""
    hooks = (hook for hook in _compat.state_loaders(module) if not isinstance(hook, MeshHook))
    return any(not (getattr(hook, "__module__", "") or "").startswith("torch.") for hook in hooks)


def wrapped(module: torch.nn.Module) -> str | None:
    """The attribute under which a wrapper holds its module."""
    for kind in type(module).__mro__:
        attribute = _compat.WRAPPERS.get(kind.__name__)
        if attribute in _compat.own_children(module):
            return attribute
    return None
