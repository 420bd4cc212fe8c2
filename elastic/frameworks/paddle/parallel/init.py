"""Fills a sharded model with initial weights that do not depend on the mesh.

A lazy model's are deferred if a restore is expected to replace them.
"""

import math
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from xxhash import xxh3_64_intdigest

from elastic.checkpoint.state.lazy import LazyTensor
from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, arrays, devices
from elastic.frameworks.paddle.arrays import FROM_PADDLE, from_numpy, to_numpy
from elastic.frameworks.paddle.parallel import context, first_use
from elastic.frameworks.paddle.training import seeds
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.runtime.parallel.pretrained import PretrainedWeights
from elastic.runtime.recovery.expectation import expects_restore
from elastic.sharding.layout import Layout

_HAVE_NAN = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)


class WeightInitializer:
    """Made while the model is whole. It refuses what it must before anything has changed."""

    def __init__(
        self,
        model: nn.Layer,
        mesh: JobMesh,
        placements: Sequence[ParamPlacement],
        *,
        pretrained: PretrainedWeights | None,
        opened: ExitStack,
    ) -> None:
        """`opened` has the files of `pretrained`."""
        self._mesh = mesh
        self._placements = placements
        self._place = devices.place_of(mesh.backend.device)
        self._buffers: dict[Tensor, list[str]] = {}
        saved = model.state_dict()
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if name in saved or not _is_workspace(buffer):
                self._buffers.setdefault(buffer, []).append(name)
        self._names = {placement.original: placement.names for placement in placements}
        self._names |= self._buffers
        self._seed = self._compare_ranks()
        self._saved = self._find(pretrained, model) if pretrained else {}
        for tensor, names in self._names.items():
            if _is_lazy(tensor) and not (tensor in self._saved or _compat.has_initializer(tensor)):
                raise TrainingError(
                    f"{names[0]} has no values, and no initializer. Pass weights=, or build the "
                    "model outside paddle.LazyGuard."
                )
        self._defers = any(map(_is_lazy, self._names)) and expects_restore()
        if self._defers:
            # The files stay open for as long as a weight may need them.
            weakref.finalize(self, opened.pop_all().close)

    def fill(self) -> None:
        """Writes this rank's shards one at a time, so that a lazy model is never whole."""
        mesh = self._mesh
        for placement in self._placements:
            spec = placement.spec(mesh.sizes)
            layout = spec.layout if spec.is_sharded else None
            is_held = placement.is_held(mesh.coordinates)
            if not (self._defers and is_held and self._defer(placement.original, layout)):
                self._fill(placement.original, is_held, layout)
        for buffer in self._buffers:
            self._fill(buffer, True, None)

    def _defer(self, tensor: Any, layout: Layout | None) -> bool:
        """Gives a lazy parameter a shard of NaN until its first use. False if it can have none."""
        shape = tuple(tensor.shape)
        shard = layout.shard(shape, self._mesh.rank) if layout else None
        local_shape = shard.shape if shard else shape
        if not _is_lazy(tensor) or tensor.dtype not in _HAVE_NAN or 0 in local_shape:
            return False
        # It has the whole shape and the initializer, which the parameter is about to lose.
        twin = _compat.lazy_copy(tensor)
        if layout and shard:
            context.set_layout(tensor, shape, layout)
        blank = np.full(local_shape, math.nan, FROM_PADDLE[tensor.dtype].numpy)
        _replace(tensor, _compat.copy_to(from_numpy(blank), self._place))
        _compat.drop_initializer(tensor)
        first_use.defer(tensor, partial(self._fill_late, twin, layout))
        return True

    def _fill_late(self, twin: Any, layout: Layout | None, tensor: Any) -> None:
        """Writes into the memory that it has, which a `ShardedOptimizer` may share by now."""
        source = self._saved.get(tensor)
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            if not source:
                whole = _compat.lazy_copy(twin)
                self._draw(whole, self._names[tensor][0])
                source = _in_memory(whole)
            arrays.assign(tensor, self._shard_of(source, layout, tensor.dtype))

    def _draw(self, tensor: Any, name: str) -> None:
        with seeds.seeded(derive_seed(self._seed, name), self._mesh.backend.device):
            tensor.initialize()

    def _fill(self, tensor: Any, is_held: bool, layout: Layout | None) -> None:
        mesh = self._mesh
        source = self._saved.get(tensor)
        whole = tensor
        if not (source or _is_lazy(tensor)):
            whole = tensor.detach().contiguous()
            if devices.device_of(whole) != mesh.backend.device:
                whole = _compat.copy_to(whole, self._place)
            if mesh.sizes.world_size > 1:
                mesh.group().broadcast(whole, 0)
        elif is_held and not source:
            self._draw(tensor, self._names[tensor][0])
        if is_held and (source or layout):
            self._read(source or _in_memory(whole), tensor, layout)
        elif is_held and whole is not tensor:
            _replace(tensor, whole)

    def _read(self, source: LazyTensor, tensor: Any, layout: Layout | None) -> None:
        values = self._shard_of(source, layout, tensor.dtype)
        if layout and layout.shard(source.shape, self._mesh.rank):
            context.set_layout(tensor, source.shape, layout)
        _replace(tensor, values)
        # Or a script's `initialize` would make it whole again.
        _compat.drop_initializer(tensor)

    def _shard_of(self, source: LazyTensor, layout: Layout | None, dtype: Any) -> Tensor:
        """Returns this rank's shard of the values, on its device."""
        shard = layout.shard(source.shape, self._mesh.rank) if layout else None
        if shard:
            array = np.empty(shard.shape, source.dtype.numpy)
            source.read_shard(shard, array)
        else:
            array = source.array()
        return _compat.copy_to(from_numpy(array).astype(dtype), self._place)

    def _find(self, pretrained: PretrainedWeights, model: nn.Layer) -> dict[Tensor, LazyTensor]:
        """Returns what the file has for each tensor. Only a classifier's new head may be absent."""
        state = model.state_dict()
        found = {}
        absent = []
        for tensor, names in self._names.items():
            if names[0] not in state:
                continue
            if source := pretrained.find(names, tuple(tensor.shape)):
                found[tensor] = source
            else:
                absent.append(names[0])
        needed = [name for name in absent if name.split(".")[-2:-1] != ["score"]]
        pretrained.report_absent(absent, needed, self._mesh.rank)
        return found

    def _compare_ranks(self) -> int:
        """Refuses ranks that have built different models, and returns rank 0's seed."""
        mesh = self._mesh
        described = repr(
            [
                (names, tensor.shape, tensor.dtype, _is_lazy(tensor))
                for tensor, names in self._names.items()
            ]
        )
        # Drawn on every mesh, so that what the script draws next does not depend on it.
        seed = int(paddle.randint(0, 2**31 - 1)[0])
        own = paddle.to_tensor([xxh3_64_intdigest(described.encode()) >> 1, seed], "int64")
        everyone = [own.clone() for _ in range(mesh.sizes.world_size)]
        if len(everyone) > 1:
            mesh.group().all_gather(everyone, own)
        model_hashes, drawn = paddle.stack(everyone, 1).numpy().tolist()
        validate.check_same_model(model_hashes, "under paddle.LazyGuard or outside it")
        if mesh.tp > 1:
            seeds.reseed(drawn[mesh.sizes.group("tp", mesh.rank)[0]], mesh.backend.device)
        return int(drawn[0])


def _is_lazy(tensor: Any) -> bool:
    return not (_compat.has_memory(tensor) or 0 in tensor.shape)


def _is_workspace(buffer: Tensor) -> bool:
    """Whether only a kernel gives it memory, as cuDNN does for an RNN's state of dropout."""
    return _is_lazy(buffer) and not _compat.has_initializer(buffer)


def _in_memory(whole: Tensor) -> LazyTensor:
    return LazyTensor.of_array(to_numpy(whole.detach().cpu(), FROM_PADDLE[whole.dtype]))


def _replace(tensor: Any, values: Any) -> None:
    """Gives a tensor new values. It stays the same object, with its name, ties and settings."""
    if 0 not in values.shape:
        _compat.become_view(tensor, of=values)
