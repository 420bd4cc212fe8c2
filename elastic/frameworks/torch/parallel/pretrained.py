"""Finds a torch model's initial weights in a file that may spell their names otherwise."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack

from torch import Tensor, nn

from elastic.checkpoint.state.lazy import LazyTensor
from elastic.frameworks.torch.parallel import lora
from elastic.frameworks.torch.training.pretrained import prefix_of, pretrained_in
from elastic.runtime.parallel.pretrained import PretrainedWeights
from elastic.sharding.box import Shape

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
# What Qwen's and Mixtral's files call the weights of one expert.
_NAMES_IN_AN_EXPERT = {
    "gate_up": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down": (("down_proj",), ("w2",)),
}


class TorchPretrainedWeights(PretrainedWeights):
    """Also knows the prefixes of `transformers` models, and stacks separately saved experts."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module, opened: ExitStack) -> None:
        super().__init__(path, opened)
        self._model = model
        self._pretrained = pretrained_in(model)
        self._prefix = prefix_of(self._pretrained, model) if self._pretrained else ""
        self._saved = {_normalized(name): tensor for name, tensor in self._saved.items()}

    def check_absent(self, absent: list[str], rank: int) -> None:
        """Refuses absent weights, except LoRA's and a new head's, such as a classifier."""
        state = self._model.state_dict(keep_vars=True)
        adapters = lora.plain_adapters(self._model)
        absent = [name for name in absent if name in state and not lora.is_of(name, adapters)]
        needed = self._needed() if self._pretrained else set(state.values())
        self.report_absent(absent, [name for name in absent if state[name] in needed], rank)

    def _lookup(self, name: str, shape: Shape) -> LazyTensor | None:
        name = _normalized(name)
        # PEFT has moved the layers that it adapts, and the model itself.
        unwrapped = name.replace(".base_layer.", ".")
        spellings = *self._spellings(name), *self._spellings(unwrapped)
        for spelling in (*spellings, unwrapped.removeprefix("base_model.model.")):
            if found := self._saved.get(spelling) or self._stack_experts(spelling, shape):
                return found
        return None

    def _needed(self) -> set[Tensor]:
        owners = [self._pretrained.base_model, self._pretrained.get_output_embeddings()]
        needed: set[Tensor] = set()
        for owner in filter(None, owners):
            needed.update(owner.parameters(), owner.buffers())
        return needed

    def _spellings(self, name: str) -> Iterator[str]:
        """Yields the name, and those in a file of the `transformers` model with a head or none."""
        yield name
        if self._pretrained and name.startswith(self._prefix):
            inner = name.removeprefix(self._prefix)
            base = f"{self._pretrained.base_model_prefix}."
            yield from (inner, base + inner, inner.removeprefix(base))

    def _stack_experts(self, name: str, shape: Shape) -> LazyTensor | None:
        from elastic.checkpoint.convert import ops

        match = _STACKED.fullmatch(name)
        if match is None:
            return None
        experts, projection = match.groups()
        for kinds in _NAMES_IN_AN_EXPERT[projection]:
            keys_by_expert = [
                [f"{experts}.{number}.{kind}.weight" for kind in kinds]
                for number in range(shape[0])
            ]
            if all(key in self._saved for keys in keys_by_expert for key in keys):
                fused = [ops.concat([self._saved[key] for key in keys]) for keys in keys_by_expert]
                return ops.stack(fused)
        return None


def _normalized(name: str) -> str:
    """Renames Mixtral's block of experts, as its files and transformers 4.57 call it."""
    return name.replace(".block_sparse_moe.", ".mlp.")
