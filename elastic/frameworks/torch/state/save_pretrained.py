"""Guards `save_pretrained` of a sharded model, which must be given the whole weights."""

import os
from functools import partial
from typing import Any

from torch import Tensor, nn

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats import peft
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch.state import tensors
from elastic.frameworks.torch.training.pretrained import is_pretrained
from elastic.runtime.export import guard
from elastic.runtime.export.sharded_models import ShardedModel

_USE_A_PLAIN_MODEL = "Load the weights into an unsharded model, and call its save_pretrained."


def guard_save_pretrained(model: nn.Module, sharded_model: ShardedModel) -> None:
    """Replaces the method on each module that would save only this rank's shard with it."""
    specs = sharded_model.specs
    # Under the script's own FSDP2, transformers and PEFT gather the weights themselves.
    if any(spec.scale is None for spec in specs.values()):
        return
    module: Any
    for module in model.modules():
        if not hasattr(type(module), "save_pretrained"):
            continue
        # A wrapper such as PEFT's saves only what trains.
        saves_all = is_pretrained(module)
        saved = [weight for weight in module.parameters() if weight.requires_grad or saves_all]
        has_stages = sharded_model.mesh.pp > 1
        if not (has_stages or any(map(sharded_model.is_partial, saved))):
            continue
        save = module.save_pretrained
        lacks_modules = has_stages or any(specs[weight].is_one_expert for weight in saved)
        if lacks_modules and any(map(hugging_face.has_adapters, module.modules())):
            save = partial(_save_adapters, module)
        module.save_pretrained = partial(guard.save_pretrained, sharded_model, save)


def _save_adapters(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    state_dict: dict[str, Any],
    selected_adapters: list[str] | None = None,
    is_main_process: bool = True,
    safe_serialization: bool = True,
    **options: Any,
) -> None:
    """Writes PEFT's folder. PEFT itself would keep only the adapters of this rank's modules."""
    from elastic.frameworks.hugging_face import peft_configs

    if options or not safe_serialization:
        option = next(iter(options), "safe_serialization")
        raise TrainingError(
            f"a PEFT model whose modules are on several ranks cannot be saved with {option}. "
            f"{_USE_A_PLAIN_MODEL}"
        )
    if not is_main_process:
        return
    weights = {
        key: LazyTensor.of_array(tensors.local_tensor(value, is_buffer=False).memory.read())
        for key, value in state_dict.items()
        if isinstance(value, Tensor)
    }
    for found in peft_configs.described(model):
        names = selected_adapters or found["configs"]
        configs = {name: found["configs"][name] for name in names}
        adapted = peft.Adapted("", found["prefix"], configs, tuple(found["embeddings"]))
        try:
            adapters = peft.adapters_of(weights, adapted)
        except CheckpointError as error:
            reason = str(error).partition(". ")[0]
            raise TrainingError(f"{reason}. {_USE_A_PLAIN_MODEL}") from None
        peft.write(adapters, storage_path(save_directory), progress=lambda _: None)
