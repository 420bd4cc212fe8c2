"""Fills a sharded model with initial weights that do not depend on the mesh.

They come from a file, from rank 0, or on the meta device from a seed for each module's name. A meta
model's are deferred if a restore is expected to replace them.
"""

import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from xxhash import xxh3_64, xxh3_64_intdigest

from elastic.checkpoint.loading import fill_tensor
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import LocalTensor
from elastic.dtypes import as_bytes
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch import _compat, arrays
from elastic.frameworks.torch.grad.data_parallel import broadcast_from_rank_0
from elastic.frameworks.torch.parallel import first_use, lora, meta_changes, threaded_draws
from elastic.frameworks.torch.parallel.pretrained import TorchPretrainedWeights
from elastic.frameworks.torch.state import modules, tensors
from elastic.frameworks.torch.training import seeds
from elastic.frameworks.torch.training.pretrained import is_pretrained
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.runtime.recovery.expectation import expects_restore
from elastic.sharding.layout import Layout

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_META = torch.device("meta")


class _Source(NamedTuple):
    """Where the values of one parameter or buffer may come from."""

    names: list[str]
    # The tensor as the script has built it.
    built: Tensor
    saved: LazyTensor | None


class WeightInitializer:
    """Made while the model is whole, to fill it once it is sharded. Every rank makes one."""

    def __init__(
        self,
        model: nn.Module,
        mesh: JobMesh,
        placements: list[ParamPlacement],
        *,
        pretrained: TorchPretrainedWeights | None,
        opened: ExitStack,
    ) -> None:
        """`opened` has the files of `pretrained`."""
        self._mesh = mesh
        names_of = {placement.original: placement.names for placement in placements}
        buffer_names: dict[Tensor, list[str]] = {}
        for name, buffer in model.named_buffers(remove_duplicate=False):
            buffer_names.setdefault(buffer, []).append(name)
        self._sources: list[_Source] = []
        for tensor, names in [*names_of.items(), *buffer_names.items()]:
            saved = pretrained.find(names, tuple(tensor.shape)) if pretrained else None
            self._sources.append(_Source(names, tensor.data, saved))
        if pretrained:
            absent = [source.names[0] for source in self._sources if not source.saved]
            pretrained.check_absent(absent, mesh.rank)
        seed, self._ranks_are_equal = self._compare_ranks()
        has_meta = any(source.built.is_meta for source in self._sources)
        self._seeded = SeededInit(model, seed) if has_meta else None
        self._defers = has_meta and expects_restore()
        if self._defers:
            # The files stay open for as long as a weight may need them.
            weakref.finalize(self, opened.pop_all().close)

    def fill(self, model: nn.Module) -> None:
        """Writes this rank's shards, and lets go of each whole tensor as soon as it is used."""
        targets = dict(modules.named_parameters(model))
        parameters = set(targets.values())
        targets |= dict(model.named_buffers(remove_duplicate=False))
        self._sources.reverse()
        while self._sources:
            names, values, saved = self._sources.pop()
            target = next((targets[name] for name in names if name in targets), None)
            if saved is None and not values.is_meta and not self._ranks_are_equal:
                values = self._broadcast_buffer(values, target)
                broadcast_from_rank_0(values, self._mesh)
            if target is None:
                continue
            source = _Source(names, values, saved)
            # The script may have another way to memory that was not on the meta device.
            may_wait = self._defers and values.is_meta and target in parameters
            if may_wait and first_use.can_defer(target):
                layout = tensors.local_tensor(target, is_buffer=False).layout
                first_use.defer(target, partial(self._write_late, source, layout))
            elif saved or values.is_meta or not _is_same_memory(values, target):
                self._write(source, tensors.local_tensor(target, is_buffer=False))

    def _write(self, source: _Source, target: LocalTensor) -> None:
        names, values, saved = source
        if self._seeded and saved is None and values.is_meta:
            values = self._seeded.whole(names[0])
        fill_tensor(target, saved or _in_memory(values), self._mesh.rank)

    def _write_late(self, source: _Source, layout: Layout | None, shard: Tensor) -> None:
        target = tensors.local_tensor(shard, is_buffer=False)
        self._write(source, replace(target, shape=tuple(source.built.shape), layout=layout))

    def _broadcast_buffer(self, values: Tensor, target: Tensor | None) -> Tensor:
        """Returns the values on the device, in the target's own memory if that is unsharded."""
        if target is not None and tensors.local_of(target) is target:
            return target.data if _is_same_memory(values, target) else target.data.copy_(values)
        return values.to(self._mesh.backend.device)

    def _compare_ranks(self) -> tuple[int, bool]:
        """Refuses different models. Returns rank 0's seed, and whether all have its values."""
        mesh = self._mesh
        device = mesh.backend.device
        outline = [
            (names, built.shape, built.dtype, built.is_meta) for names, built, _ in self._sources
        ]
        # Drawn on every mesh, so that what the script draws next does not depend on it.
        seed = int(torch.randint(2**62, (), device="cpu"))
        model_hash = xxh3_64_intdigest(repr(outline).encode()) >> 1
        own = torch.tensor([model_hash, seed, self._hash_of_values()], device=device)
        everyone = own.repeat(mesh.sizes.world_size, 1)
        if len(everyone) > 1:
            mesh.group().all_gather(everyone.unbind(), own)
        model_hashes, drawn, value_hashes = everyone.t().tolist()
        validate.check_same_model(model_hashes, "on the meta device or off it")
        if mesh.tp > 1:
            seeds.reseed(drawn[mesh.sizes.group("tp", mesh.rank)[0]], device)
        return int(drawn[0]), len(set(value_hashes)) == 1

    def _hash_of_values(self) -> int:
        """Hashes the weights. Most scripts seed all ranks alike, which saves the broadcast."""
        built = [built for _, built, saved in self._sources if saved is None and not built.is_meta]
        if self._mesh.sizes.world_size == 1 or not all(map(_is_plain_on_host, built)):
            return self._mesh.rank
        digest = xxh3_64()
        for values in built:
            digest.update(as_bytes(arrays.to_numpy(values, arrays.FROM_TORCH[values.dtype])))
        return digest.intdigest() >> 1


def _is_plain_on_host(values: Tensor) -> bool:
    is_dense = type(values) is Tensor and values.layout is torch.strided
    return is_dense and values.dtype in arrays.FROM_TORCH and arrays.is_packed_on_host(values)


def _in_memory(whole: Tensor) -> LazyTensor:
    return LazyTensor.of_array(tensors.local_tensor(whole, is_buffer=False).memory.read())


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return tensors.identity_of(one) == tensors.identity_of(tensors.local_of(other))


class SeededInit:
    """Runs a meta model's initializers on a twin, in which one module at a time has values."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed = seed
        self._twins: dict[str, nn.Module] = {}
        self._initializers: dict[str, list[Callable[[], object]]] = {}
        self._made: tuple[str, dict[str, Tensor]] | None = None
        # How often each parameter was changed as the model was built.
        self._versions: dict[str, int] = {}
        # The parameters of `transformers` models that the script has changed.
        self._changed: set[str] = set()
        self._has_seen_build = meta_changes.has_seen_any()
        self._adapters = lora.plain_adapters(model)
        self._add_twin("", model, None)

    def whole(self, name: str) -> Tensor:
        """Returns a tensor's initial values, and refuses one whose values cannot be reproduced."""
        owner, _, leaf = name.rpartition(".")
        if self._made is None or self._made[0] != owner:
            # Frees the previous module's tensors first.
            self._made = None
            self._made = owner, self._initialized(owner, 0)
        found = self._made[1][leaf]
        # Integers have no NaN, so what is left unset shows by differing between two tries.
        is_set = not any(threaded_draws.map_blocks(lambda _, block: block.isnan().any(), found))
        if is_set and not found.is_floating_point():
            is_set = torch.equal(found, self._initialized(owner, 1)[leaf])
        if not is_set:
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
        if changes and changes > self._changes_by_initializers(owner, leaf, found):
            raise TrainingError(
                f"{name} is on the meta device, and what the model's __init__ has done to it "
                "cannot be repeated. Move that into the reset_parameters() of its module or of "
                "one around it, pass weights=, or build the model on the CPU."
            )
        return found

    def _add_twin(self, name: str, module: Any, pretrained: Any) -> nn.Module:
        prefix = f"{name}." if name else ""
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
        self._initializers[name] = _initializers(twin, pretrained)
        self._initializers[name] += lora.initializers(name, twin, self._adapters)
        return self._twins[name]

    def _initialized(self, owner: str, unset: int) -> dict[str, Tensor]:
        """Returns a module's tensors on the CPU, with NaN or `unset` where nothing wrote."""

        def blank(like: Tensor) -> Tensor:
            value = torch.nan if like.is_floating_point() or like.is_complex() else unset
            made = torch.empty(like.shape, dtype=like.dtype, device=_CPU)
            threaded_draws.map_blocks(lambda _, block: block.fill_(value), made)
            return made

        twin = self._twins[owner]
        own = [*twin.parameters(recurse=False), *twin.buffers(recurse=False)]
        has_large = any(map(threaded_draws.is_large, own))
        with threaded_draws.drawing_in_blocks() if has_large else nullcontext():
            return self._run_initializers(owner, blank, _CPU)

    def _changes_by_initializers(self, owner: str, leaf: str, made: Tensor) -> int:
        """Counts their writes on the meta device, where some do less and `data` is watched."""
        try:
            made = self._run_initializers(owner, torch.empty_like, _META)[leaf]
        except RuntimeError as error:
            log.debug("the initializers of %s need values: %s", owner, error)
        return _compat.version_of(made)

    def _run_initializers(
        self, owner: str, blank: Callable[[Tensor], Tensor], device: torch.device
    ) -> dict[str, Tensor]:
        twin = self._twins[owner]
        steps = owner.split(".") if owner else []
        seed = derive_seed(self._seed, owner)
        # A deferred one runs in whatever modes the script has on by then.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            device,
            seeds.seeded(seed, _CPU),
            host_seeded(seed),
        ):
            _replace_tensors(twin, blank)
            # Its own first and then its ancestors', as when the model is built.
            for depth in reversed(range(len(steps) + 1)):
                for initialize in self._initializers[".".join(steps[:depth])]:
                    initialize()
        own = {**_compat.own_parameters(twin), **_compat.own_buffers(twin)}
        made = {key: tensor for key, tensor in own.items() if tensor is not None}
        _replace_tensors(twin, partial(torch.empty_like, device="meta"))
        return made


def _initializers(twin: nn.Module, pretrained: Any) -> list[Callable[[], object]]:
    """Returns what initializes a module. transformers knows only its own modules and torch's."""
    found: list[Callable[[], object]] = []
    if pretrained:
        found.append(partial(hugging_face.initialize_weights, pretrained, twin))
    if not (pretrained and type(twin).__module__.startswith(("torch.", "transformers."))):
        reset = _compat.parameter_resetter(twin)
        if reset:
            found.append(reset)
    return found


def _replace_tensors(module: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    parameters = _compat.own_parameters(module)
    for key, parameter in parameters.items():
        if parameter is not None:
            parameters[key] = nn.Parameter(make(parameter), parameter.requires_grad)
    buffers = _compat.own_buffers(module)
    for key, buffer in buffers.items():
        buffers[key] = None if buffer is None else make(buffer)
