"""Describes a state's PEFT models beside their weights, for `elastic-ckpt convert --to peft`."""

import json
import logging
from collections.abc import Iterator
from typing import Any

import torch

from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import Key
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.torch.state.modules import KeyCleaner

logger = logging.getLogger(__name__)

_MAX_DEPTH = 8


def described(state: object) -> list[dict[str, Any]]:
    """Returns the place, the configs and the resized embeddings of each PEFT model in a state."""
    return [model for key, module in _modules((), state) for model in _describe(key, module)]


def as_json(value: object) -> str:
    """Returns JSON, with sets and arrays as lists, and any other object as its text."""

    def plain(odd: Any) -> object:
        if isinstance(odd, set):
            return sorted(odd)
        return odd.tolist() if hasattr(odd, "tolist") else str(odd)

    return json.dumps(value, default=plain)


def _modules(key: Key, value: object) -> Iterator[tuple[Key, torch.nn.Module]]:
    if isinstance(value, torch.nn.Module):
        yield key, value
    elif len(key) < _MAX_DEPTH:
        for step, child in values.children(value):
            yield from _modules((*key, step), child)


def _describe(key: Key, root: torch.nn.Module) -> Iterator[dict[str, Any]]:
    # A tuner and the base model in it share their configs. The base model comes last.
    bases = {}
    for path, module in root.named_modules():
        configs = _compat.peft_configs_of(module)
        if configs:
            bases[id(configs)] = path, module, configs
    for path, base, configs in bases.values():
        yield {
            "key": values.name_of(key),
            "prefix": KeyCleaner(root).clean(f"{path}." if path else ""),
            "configs": {name: _as_saved(config, base) for name, config in configs.items()},
            "embeddings": _changed_embeddings(base),
        }


def _as_saved(config: Any, base: Any) -> Any:
    """Returns the config's fields as `save_pretrained` writes them."""
    fields = json.loads(as_json(config.to_dict())) | {"inference_mode": True}
    if not fields.get("base_model_name_or_path"):
        fields["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if fields.get("task_type") is None:
        # So that `AutoPeftModel` finds the class. FSDP puts one of torch.distributed's before it.
        kind = next(cls for cls in type(base).__mro__ if not cls.__module__.startswith("torch.d"))
        fields["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return fields


def _changed_embeddings(base: Any) -> list[str]:
    """Returns the layers of a resized vocabulary, which must go with the adapter."""
    try:
        own = base.config
        source = base.name_or_path
        published = source and type(own).from_pretrained(source, local_files_only=True)
        if not published or published.vocab_size == own.vocab_size:
            return []
        layers = base.get_input_embeddings(), base.get_output_embeddings()
    # Not every model is transformers', and what a config raises differs with its release.
    except Exception:
        logger.debug("cannot compare the vocabulary with the published model's", exc_info=True)
        return []
    paths = (path for path, module in base.named_modules() if module in layers)
    return [KeyCleaner(base).clean(f"{path}.") for path in paths]
