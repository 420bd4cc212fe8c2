"""First weights for a model on the meta device, from a seed for each module's name."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from elastic.checkpoint.state.lazy import LazyTensor
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.parallel import meta_changes
from elastic.frameworks.torch.training import seeds
from elastic.frameworks.torch.training.pretrained import is_pretrained, prefix_of, pretrained_in
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.parallel.pretrained import PretrainedWeights

# MERGED
# First weights for a torch model, from a file that may spell their names otherwise.


_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
# As Qwen and Mixtral call one expert's weights in their files.
_OF_ONE_EXPERT = {
    "gate_up": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down": (("down_proj",), ("w2",)),
}


class TorchPretrainedWeights(PretrainedWeights):
    def __init__(self, path: str | os.PathLike[str], model: nn.Module, opened: ExitStack) -> None:
        super().__init__(path, opened)
        self._model = model
        self._pretrained = pretrained_in(model)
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
            own = name.removeprefix(self._prefix)
            base = f"{self._pretrained.base_model_prefix}."
            yield from (own, base + own, own.removeprefix(base))

    def _stacked(self, name: str, shape: tuple[int, ...]) -> LazyTensor | None:
        from elastic.checkpoint.convert import ops

        stacked = _STACKED.fullmatch(name)
        for kinds in _OF_ONE_EXPERT[stacked[2]] if stacked else ():
            assert stacked is not None
            each = [[f"{stacked[1]}.{n}.{kind}.weight" for kind in kinds] for n in range(shape[0])]
            if all(key in self._saved for keys in each for key in keys):
                fused = [ops.concat([self._saved[key] for key in keys]) for keys in each]
                return ops.stack(fused)
        return None


def _usual(name: str) -> str:
    """Mixtral has another name for its experts' block in its files, and in transformers 4.57."""
    return name.replace(".block_sparse_moe.", ".mlp.")


log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_META = torch.device("meta")


class SeededInit:
    """It keeps a twin of the unsharded model, in which one module at a time has real tensors."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed = seed
        self._twins: dict[str, nn.Module] = {}
        self._initialisers: dict[str, list[Callable[[], object]]] = {}
        self._made: tuple[str, dict[str, Tensor]] | None = None
        # How often each parameter was changed as the model was built.
        self._versions: dict[str, int] = {}
        # The parameters of `transformers` models that the script has changed.
        self._changed: set[str] = set()
        self._has_seen_build = meta_changes.has_seen_any()
        self._add_twin("", model, None)

    def whole(self, name: str) -> Tensor:
        owner, _, leaf = name.rpartition(".")
        if self._made is None or self._made[0] != owner:
            self._made = None
            self._made = owner, self._initialised(owner, 0)
        found = self._made[1][leaf]
        # Integers have no NaN, so what is left unset shows by differing between two tries.
        if found.isnan().any() or not (
            found.is_floating_point() or torch.equal(found, self._initialised(owner, 1)[leaf])
        ):
            raise TrainingError(
                f"{name} is on the meta device, and nothing gives it values. Set it in "
                f"{type(self._twins[owner]).__name__}.reset_parameters(), pass weights=, or build "
                "the model on the CPU."
            )
        if name in self._versions and not self._has_seen_build:
            raise TrainingError(
                f"{name} was made on the meta device before elastic.init(), so what the model's "
                "__init__ has done to it is unknown. Build the model after elastic.init()."
            )
        if name in self._changed:
            raise TrainingError(
                f"{name} is on the meta device, so the script's change to it would be lost. Make "
                "it after elastic.parallelize, or in the model's _init_weights."
            )
        changes = self._versions.get(name, 0)
        if changes and changes > self._changes_by_initialisers(owner, leaf, found):
            raise TrainingError(
                f"{name} is on the meta device, and what the model's __init__ has done to it "
                "cannot be repeated. Move that into the reset_parameters() of its module or of "
                "one around it, pass weights=, or build the model on the CPU."
            )
        return found

    def _add_twin(self, name: str, module: Any, pretrained: Any) -> nn.Module:
        prefix = f"{name}." * bool(name)
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise TrainingError(
                    f"{prefix}{key} is on the meta device, and is neither a parameter nor a buffer."
                    " Make it a buffer, and set it in reset_parameters()."
                )
        pretrained = module if is_pretrained(module) else pretrained
        for key, parameter in module.named_parameters(recurse=False):
            if not pretrained:
                self._versions[prefix + key] = _compat.version_of(parameter)
            elif meta_changes.has_changed_since_post_init(parameter):
                self._changed.add(prefix + key)
        twin = _compat.shallow_copy(module)
        for key, child in _compat.own_children(module).items():
            if child is not None:
                _compat.own_children(twin)[key] = self._add_twin(prefix + key, child, pretrained)
        _replace_tensors(twin, partial(torch.empty_like, device="meta"))
        self._twins[name] = twin
        self._initialisers[name] = _initialisers(twin, pretrained)
        return self._twins[name]

    def _initialised(self, owner: str, unset: int) -> dict[str, Tensor]:
        def blank(like: Tensor) -> Tensor:
            value = torch.nan if like.is_floating_point() or like.is_complex() else unset
            return torch.full(like.shape, value, dtype=like.dtype, device=_CPU)

        return self._run_initialisers(owner, blank, _CPU)

    def _changes_by_initialisers(self, owner: str, leaf: str, made: Tensor) -> int:
        """Counts them on the meta device, where some functions do less and `data` is watched."""
        try:
            made = self._run_initialisers(owner, torch.empty_like, _META)[leaf]
        except RuntimeError as error:
            log.debug("the initialisers of %s need values: %s", owner, error)
        return _compat.version_of(made)

    def _run_initialisers(
        self, owner: str, blank: Callable[[Tensor], Tensor], device: torch.device
    ) -> dict[str, Tensor]:
        twin = self._twins[owner]
        steps = owner.split(".") if owner else []
        _replace_tensors(twin, blank)
        with torch.no_grad(), device, seeds.seeded(derive_seed(self._seed, owner), _CPU):
            # Its own first and then its ancestors', as when the model is built.
            for depth in reversed(range(len(steps) + 1)):
                for initialise in self._initialisers[".".join(steps[:depth])]:
                    initialise()
        own = {**_compat.own_parameters(twin), **_compat.own_buffers(twin)}
        made = {key: tensor for key, tensor in own.items() if tensor is not None}
        _replace_tensors(twin, partial(torch.empty_like, device="meta"))
        return made


def _initialisers(twin: nn.Module, pretrained: Any) -> list[Callable[[], object]]:
    """transformers knows its own modules and torch's, but not one that the user has put in."""
    found: list[Callable[[], object]] = []
    if pretrained:
        found.append(partial(hugging_face.initialize_weights, pretrained, twin))
    if not (pretrained and type(twin).__module__.startswith(("torch.", "transformers."))):
        own = _compat.parameter_resetter(twin)
        found += [own] if own else []
    return found


def _replace_tensors(module: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    parameters = _compat.own_parameters(module)
    for key, parameter in parameters.items():
        if parameter is not None:
            parameters[key] = nn.Parameter(make(parameter), parameter.requires_grad)
    buffers = _compat.own_buffers(module)
    for key, buffer in buffers.items():
        buffers[key] = None if buffer is None else make(buffer)
