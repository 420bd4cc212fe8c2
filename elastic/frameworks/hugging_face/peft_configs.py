"""What a state's PEFT models have beside their weights, for `elastic-ckpt convert --to peft`."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import Key
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.torch.state.modules import KeyCleaner

_DEEPEST = 8


def described(state: object) -> list[dict[str, Any]]:
    return [it for key, module in _modules((), state) for it in _describe(key, module)]


def as_json(value: object) -> str:
    def plain(odd: Any) -> object:
        if isinstance(odd, set):
            return sorted(odd)
        return odd.tolist() if hasattr(odd, "tolist") else str(odd)

    return json.dumps(value, default=plain)


def _modules(key: Key, value: object) -> Iterator[tuple[Key, torch.nn.Module]]:
    if isinstance(value, torch.nn.Module):
        yield key, value
    elif isinstance(value, dict | list | tuple) and len(key) < _DEEPEST:
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _modules((*key, step), child)


def _describe(key: Key, root: torch.nn.Module) -> Iterator[dict[str, Any]]:
    # A tuner and the base model in it share their configs. The base model comes last.
    bases = {
        id(configs): (path, module, configs)
        for path, module in root.named_modules()
        if (configs := _compat.peft_configs_of(module))
    }
    for path, base, configs in bases.values():
        yield {
            "key": values.name_of(key),
            "prefix": KeyCleaner(root).clean(f"{path}." if path else ""),
            "configs": {name: _as_saved(config, base) for name, config in configs.items()},
            "embeddings": _changed_embeddings(base),
        }


def _as_saved(config: Any, base: Any) -> Any:
    fields = json.loads(as_json(config.to_dict())) | {"inference_mode": True}
    if not fields.get("base_model_name_or_path"):
        fields["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if fields.get("task_type") is None:
        # So that `AutoPeftModel` finds the class.
        kind = next(it for it in type(base).__mro__ if not it.__module__.startswith("torch.d"))
        fields["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return fields


def _changed_embeddings(base: Any) -> list[str]:
    """A resized vocabulary has rows that the published model lacks, so they go with the adapter."""
    # Not every model is transformers', or has been loaded from somewhere.
    with contextlib.suppress(Exception):
        own = base.config
        source = base.name_or_path
        published = source and type(own).from_pretrained(source, local_files_only=True)
        if published and published.vocab_size != own.vocab_size:
            layers = base.get_input_embeddings(), base.get_output_embeddings()
            found = (path for path, module in base.named_modules() if module in layers)
            return [KeyCleaner(base).clean(f"{path}.") for path in found]
    return []
