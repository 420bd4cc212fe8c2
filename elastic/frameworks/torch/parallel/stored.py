"""First weights for a torch model, from a file that may spell their names otherwise."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack

from torch import Tensor, nn

from elastic.checkpoint.lazy import LazyTensor
from elastic.frameworks.torch.training.pretrained import prefix_of, pretrained_in
from elastic.runtime.parallel.stored import Stored

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
# As Qwen and Mixtral call one expert's weights in their files.
_OF_ONE_EXPERT = {
    "gate_up": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down": (("down_proj",), ("w2",)),
}


class TorchStored(Stored):
    def __init__(self, path: str | os.PathLike[str], model: nn.Module, opened: ExitStack) -> None:
        super().__init__(path, opened)
        self._model, self._pretrained = model, pretrained_in(model)
        self._prefix = prefix_of(self._pretrained, model) if self._pretrained else ""
        self._saved = {_usual(name): tensor for name, tensor in self._saved.items()}

    def check_absent(self, absent: list[str], rank: int) -> None:
        """Only a new head may be, such as a classifier on a language model."""
        saved = self._model.state_dict(keep_vars=True)
        absent = [name for name in absent if name in saved]
        needed = self._needed() if self._pretrained else set(saved.values())
        self.report_absent(absent, [name for name in absent if saved[name] in needed], rank)

    def _under(self, name: str, shape: tuple[int, ...]) -> LazyTensor | None:
        candidates = (
            self._saved.get(it) or self._stacked(it, shape) for it in self._spellings(_usual(name))
        )
        return next(filter(None, candidates), None)

    def _needed(self) -> set[Tensor]:
        owners = filter(
            None, [self._pretrained.base_model, self._pretrained.get_output_embeddings()]
        )
        return {it for owner in owners for it in (*owner.parameters(), *owner.buffers())}

    def _spellings(self, name: str) -> Iterator[str]:
        """The file may be of the `transformers` model alone, with a head or without."""
        yield name
        if self._pretrained and name.startswith(self._prefix):
            own, base = name.removeprefix(self._prefix), f"{self._pretrained.base_model_prefix}."
            yield from (own, base + own, own.removeprefix(base))

    def _stacked(self, name: str, shape: tuple[int, ...]) -> LazyTensor | None:
        from elastic.checkpoint.conversion import operations

        stacked = _STACKED.fullmatch(name)
        for kinds in _OF_ONE_EXPERT[stacked[2]] if stacked else ():
            assert stacked is not None
            each = [[f"{stacked[1]}.{n}.{kind}.weight" for kind in kinds] for n in range(shape[0])]
            if all(key in self._saved for keys in each for key in keys):
                fused = [operations.concat([self._saved[key] for key in keys]) for keys in each]
                return operations.stack(fused)
        return None


def _usual(name: str) -> str:
    """Mixtral has another name for its experts' block in its files, and in transformers 4.57."""
    return name.replace(".block_sparse_moe.", ".mlp.")
