"""Where a model's first weights come from: rank 0, a file, or a seed for each name."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from elastic.checkpoint import parts
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.lazy import LazyTensor
from elastic.checkpoint.storage import place
from elastic.frameworks.torch import tensors
from elastic.frameworks.torch.training import seeds
from elastic.frameworks.torch.training.objectives import pretrained_in
from elastic.phrases import listed
from elastic.runtime.errors import TrainingError
from elastic.runtime.order import derived

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
# As Qwen and Mixtral call one expert's weights in their files.
_OF_ONE_EXPERT = {
    "gate_up": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down": (("down_proj",), ("w2",)),
}


def in_memory(whole: Tensor) -> LazyTensor:
    return LazyTensor.of_array(tensors.hold(whole, is_buffer=False).memory.read())


class Stored:
    """Read piece by piece."""

    def __init__(self, path: str | os.PathLike[str], opened: ExitStack) -> None:
        from elastic.checkpoint.tool.sources import open_source

        self._path = path
        try:
            _, saved = parts.the_model(open_source(place(path), opened).state)
        except CheckpointError as error:
            raise TrainingError(f"cannot take the weights from {path}: {error}") from None
        self._saved = {
            name.replace(".block_sparse_moe.", ".mlp."): tensor
            for name, tensor in saved.items()
            if isinstance(name, str) and isinstance(tensor, LazyTensor)
        }

    def find(self, names: list[str], shape: tuple[int, ...]) -> LazyTensor | None:
        found = next((self._saved[name] for name in names if name in self._saved), None)
        found = found or self._stacked(names[0], shape)
        if found and found.shape != shape:
            raise TrainingError(
                f"{names[0]} has shape {list(shape)} in the model and {list(found.shape)} in "
                f"{self._path}. Build the model from the config of those weights."
            )
        return found

    def refuse(self, missing: list[str]) -> TrainingError:
        return TrainingError(
            f"{self._path} lacks {listed(missing)}. Build the model from the weights' own config."
        )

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


class Seeded:
    """For the meta device. One module at a time is made whole, on the CPU, and initialised."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed, self._pretrained = seed, pretrained_in(model)
        self._owned_by_transformers = set(self._pretrained.modules() if self._pretrained else ())
        self._modules = dict(model.named_modules(remove_duplicate=False))
        # As they are before any is cut.
        self._tensors = {name: dict(_own_tensors(it)) for name, it in self._modules.items()}
        self._made: tuple[str, dict[str, Tensor]] | None = None

    def whole(self, name: str) -> Tensor:
        owner, _, leaf = name.rpartition(".")
        if self._made is None or self._made[0] != owner:
            self._made = None
            self._made = owner, self._initialised(owner)
        if (found := self._made[1][leaf]).is_floating_point() and found.isnan().any():
            kind = type(self._modules[owner]).__name__
            raise TrainingError(
                f"{name} is on the meta device, and nothing gives it values. Set it in "
                f"{kind}.reset_parameters(), pass weights=, or build the model on the CPU."
            )
        return found

    def _initialised(self, owner: str) -> dict[str, Tensor]:
        module: Any = self._modules[owner]
        # The twin shares its settings, and none of its tensors or children.
        twin: Any = object.__new__(
            next(it for it in type(module).__mro__ if "FSDP" not in it.__name__)
        )
        vars(twin).update(vars(module), _parameters=dict(module._parameters))
        twin._buffers, twin._modules = dict(module._buffers), {}
        for name, like in self._tensors[owner].items():
            blank = torch.full(
                like.shape,
                torch.nan if like.is_floating_point() else 0,
                dtype=like.dtype,
                device="cpu",
            )
            is_buffer = name in twin._buffers
            (twin._buffers if is_buffer else twin._parameters)[name] = (
                blank if is_buffer else nn.Parameter(blank, like.requires_grad)
            )
        cpu = torch.device("cpu")
        with torch.no_grad(), cpu, seeds.seeded(derived(self._seed, owner), cpu):
            if module in self._owned_by_transformers:
                self._pretrained._init_weights(twin)
            elif hasattr(twin, "reset_parameters"):
                twin.reset_parameters()
        return dict(_own_tensors(twin))


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
