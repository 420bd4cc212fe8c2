"""A module's state, under the keys that it has with no wrapper around any part of it."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from elastic.checkpoint.live import Unfolded

# By the name of a wrapper's class, to spare the imports: the attribute that holds the module.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_PEFT = ("peft_config", "_peft_config")


class Keys:
    """Follows a key through the modules, so that a user's own `module` attribute stays in it."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._paths: dict[str, tuple[str, torch.nn.Module | None]] = {"": ("", root)}

    def clean(self, key: str) -> str:
        path, _, last = key.rpartition(".")
        return self._follow(path)[0] + last

    def _follow(self, path: str) -> tuple[str, torch.nn.Module | None]:
        if path not in self._paths:
            above, _, step = path.rpartition(".")
            clean, module = self._follow(above)
            # Some wrappers leave themselves out of their keys.
            while module is not None and (inner := wrapped(module)) and inner != step:
                module = module._modules[inner]
            hidden = module is not None and wrapped(module) == step
            child = None if module is None else module._modules.get(step)
            self._paths[path] = clean + f"{step}." * (not hidden), child
        return self._paths[path]


def named_parameters(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    keys = Keys(module)
    # After a forward pass with no backward, FSDP2 still has its whole parameters in place.
    for part in module.modules():
        if hasattr(type(part), "_get_fsdp_state"):
            type(part).reshard(part)  # type: ignore[attr-defined]
    for name, parameter in module.named_parameters(remove_duplicate=False):
        yield keys.clean(name), parameter


def unfold(module: torch.nn.Module, buffers: set[int], adapted: set[int]) -> Unfolded:
    """Adds the ids of its buffers to `buffers`, and of its PEFT models' parameters to `adapted`."""
    own, keys = module.state_dict(keep_vars=True), Keys(module)
    names = {key: keys.clean(key) for key in own}
    _note_tensors(module, buffers, adapted)

    def restore(state: dict[str, Any]) -> None:
        # What is the module's own tensor has been filled in place.
        live = {*map(id, module.parameters()), *buffers}
        hooked = any(map(_has_own_load_hook, module.modules()))
        if hooked or not all(id(value) in live for value in own.values()):
            own.update((key, state[name]) for key, name in names.items())
            module.load_state_dict(own)

    return Unfolded(OrderedDict((names[key], value) for key, value in own.items()), restore)


def _note_tensors(root: torch.nn.Module, buffers: set[int], adapted: set[int]) -> None:
    """In one pass with no names, which `buffers()` would spend most of its time on."""
    left, seen = [(root, False)], {id(root)}
    while left:
        module, is_adapted = left.pop()
        # Only there does "no gradient" mean "never changes". An average of weights has none either.
        is_adapted = is_adapted or any(name in vars(module) for name in _PEFT)
        buffers.update(id(it) for it in module._buffers.values() if it is not None)
        if is_adapted:
            adapted.update(map(id, module._parameters.values()))
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                left.append((child, is_adapted))


def _has_own_load_hook(module: torch.nn.Module) -> bool:
    """Or a method that does what a hook would. torch's own only adapt old keys, or check."""
    before = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    methods = [type(module)._load_from_state_dict, type(module).load_state_dict]
    hooks = [*before, *methods, *module._load_state_dict_post_hooks.values()]
    return any(not (getattr(hook, "__module__", "") or "").startswith("torch.") for hook in hooks)


def wrapped(module: torch.nn.Module) -> str | None:
    """The attribute under which a wrapper holds its module."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS and _WRAPPERS[kind.__name__] in module._modules:
            return _WRAPPERS[kind.__name__]
    return None
