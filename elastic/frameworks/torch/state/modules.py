"""A module's state, under the keys that it has with no wrapper around any part of it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch

from elastic.checkpoint.state.tensors import ModelListing, StateHandle
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch import _compat


class MeshHook:
    """A state dict hook of a partitioned model. It changes nothing that a checkpoint has."""


class KeyCleaner:
    """Removes wrappers, such as DDP's `module.`, from the keys of a state dict.

    It follows each key through the modules, so that a user's own `module` attribute stays in it.
    """

    def __init__(self, root: torch.nn.Module) -> None:
        # For each path seen: its clean prefix, and the module there.
        self._paths: dict[str, tuple[str, torch.nn.Module | None]] = {"": ("", root)}

    def clean(self, key: str) -> str:
        path, _, last = str(key).rpartition(".")
        return self._follow(path)[0] + last

    def _follow(self, path: str) -> tuple[str, torch.nn.Module | None]:
        if path not in self._paths:
            above, _, step = path.rpartition(".")
            clean, module = self._follow(above)
            # Some wrappers leave themselves out of their keys.
            while module is not None:
                inner = wrapped(module)
                if inner is None or inner == step:
                    break
                module = _compat.own_children(module)[inner]
            if module is None or wrapped(module) != step:
                clean += f"{step}."
            child = None if module is None else _compat.own_children(module).get(step)
            self._paths[path] = clean, child
        return self._paths[path]


class ModuleListing:
    """Lists what torch's own methods would, in a fraction of their time, for every snapshot."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.state: dict[str, torch.Tensor] = {}
        # The ids of its buffers, and of the parameters of its PEFT models.
        self.buffers: set[int] = set()
        self.adapted: set[int] = set()
        self.parameters: list[tuple[str, torch.Tensor]] = []
        self.modules: list[tuple[str, torch.nn.Module]] = []
        # False if a module has a say in its own state. Only torch's methods will do then.
        self.is_whole = self._visit(root, path="", prefix="", is_adapted=False)

    def _visit(self, module: torch.nn.Module, *, path: str, prefix: str, is_adapted: bool) -> bool:
        """`path` names every module above it, and `prefix` leaves the wrappers out."""
        kind: type = type(module)
        is_plain, inner = _traits_of(kind)
        if not is_plain or "state_dict" in vars(module):
            return False
        if _compat.has_state_dict_hooks(module) and _has_own_save_hook(module):
            return False
        self.modules.append((path, module))
        parameters = _compat.own_parameters(module)
        buffers = _compat.own_buffers(module)
        children = _compat.own_children(module)
        is_adapted = is_adapted or hugging_face.has_adapters(module)
        # Most of these dicts are empty, and skipping one is quicker than iterating it.
        for name, parameter in parameters.items() if parameters else ():
            if parameter is not None:
                key = prefix + name
                self.state[key] = parameter
                self.parameters.append((key, parameter))
                if is_adapted:
                    self.adapted.add(id(parameter))
        for name, buffer in buffers.items() if buffers else ():
            if buffer is not None:
                self.buffers.add(id(buffer))
                if name not in _compat.non_persistent_buffers(module):
                    self.state[prefix + name] = buffer
        for name, child in children.items() if children else ():
            if child is None:
                continue
            below = prefix if name == inner else f"{prefix}{name}."
            if not self._visit(child, path=f"{path}.{name}", prefix=below, is_adapted=is_adapted):
                return False
        return True


@lru_cache(maxsize=1024)
def _traits_of(kind: type) -> tuple[bool, str | None]:
    """Returns whether a class lists its state as `Module` does, and where it wraps a module."""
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
    """Yields its parameters under their clean names, a tied one under each."""
    listing = lister(module)
    if listing.is_whole:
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
    """Opens a module for a save or a load.

    Adds the ids of its buffers to `buffers`, and of its PEFT models' parameters to `adapted`.
    """
    clean_state: dict[str, Any]
    listing = lister(module)
    if listing.is_whole:
        clean_state = listing.state
        torch_state = None
        found = ModelListing("torch", listing.parameters, listing.modules)
        buffers.update(listing.buffers)
        adapted.update(listing.adapted)
    else:
        torch_state = module.state_dict(keep_vars=True)
        found = None
        keys = KeyCleaner(module)
        clean_state = OrderedDict((keys.clean(key), value) for key, value in torch_state.items())
        _collect_ids(module, buffers, adapted)

    def restore(state: dict[str, Any]) -> None:
        # What is the module's own tensor has been filled in place.
        live = {*map(id, module.parameters()), *buffers}
        has_load_hooks = any(map(_has_own_load_hook, module.modules()))
        if has_load_hooks or not all(id(value) in live for value in clean_state.values()):
            to_load = module.state_dict(keep_vars=True) if torch_state is None else torch_state
            keys = KeyCleaner(module)
            to_load.update({key: state[keys.clean(key)] for key in to_load})
            module.load_state_dict(to_load)

    # A copy, since a load puts its values in what it is given.
    return StateHandle(OrderedDict(clean_state), restore, listing=found)


def _collect_ids(root: torch.nn.Module, buffers: set[int], adapted: set[int]) -> None:
    """Adds the ids in one pass with no names, which `buffers()` spends most of its time on."""
    pending = [(root, False)]
    seen = {id(root)}
    while pending:
        module, is_adapted = pending.pop()
        # Only there does "no gradient" mean "never changes". An average of weights has none either.
        is_adapted = is_adapted or hugging_face.has_adapters(module)
        buffers.update(
            id(buffer) for buffer in _compat.own_buffers(module).values() if buffer is not None
        )
        if is_adapted:
            adapted.update(map(id, _compat.own_parameters(module).values()))
        for child in _compat.own_children(module).values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append((child, is_adapted))


def _has_own_save_hook(module: torch.nn.Module) -> bool:
    return not all(isinstance(hook, MeshHook) for hook in _compat.state_dict_hooks(module))


def _has_own_load_hook(module: torch.nn.Module) -> bool:
    """A method that does what a hook would counts too. torch's only adapt old keys, or check."""
    hooks = (hook for hook in _compat.state_loaders(module) if not isinstance(hook, MeshHook))
    return any(not (getattr(hook, "__module__", "") or "").startswith("torch.") for hook in hooks)


def wrapped(module: torch.nn.Module) -> str | None:
    """Returns the attribute under which a wrapper holds its module, or None for no wrapper."""
    for kind in type(module).__mro__:
        attribute = _compat.WRAPPERS.get(kind.__name__)
        if attribute in _compat.own_children(module):
            return attribute
    return None
