"""Fills a sharded model with initial weights that do not depend on the mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from xxhash import xxh3_64_intdigest

from elastic.checkpoint.state.lazy import LazyTensor
from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.arrays import FROM_PADDLE, from_numpy, to_numpy
from elastic.frameworks.paddle.parallel import context
from elastic.frameworks.paddle.training import seeds
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.runtime.parallel.pretrained import PretrainedWeights
from elastic.sharding.layout import Layout


class WeightInitializer:
    """Made while the model is whole. It refuses what it must before anything has changed."""

    def __init__(
        self,
        model: nn.Layer,
        mesh: JobMesh,
        placements: Sequence[ParamPlacement],
        *,
        pretrained: PretrainedWeights | None,
    ) -> None:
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

    def fill(self) -> None:
        """Writes this rank's shards one at a time, so that a lazy model is never whole."""
        mesh = self._mesh
        for placement in self._placements:
            spec = placement.spec(mesh.sizes)
            layout = spec.layout if spec.is_sharded else None
            self._fill(placement.original, placement.is_held(mesh.coordinates), layout)
        for buffer in self._buffers:
            self._fill(buffer, True, None)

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
            with seeds.seeded(derive_seed(self._seed, self._names[tensor][0]), mesh.backend.device):
                tensor.initialize()
        if is_held and (source or layout):
            self._read(source or _in_memory(whole), tensor, layout)
        elif is_held and whole is not tensor:
            _replace(tensor, whole)

    def _read(self, source: LazyTensor, tensor: Any, layout: Layout | None) -> None:
        shard = layout.shard(source.shape, self._mesh.rank) if layout else None
        if layout and shard:
            array = np.empty(shard.shape, source.dtype.numpy)
            source.read_shard(shard, array)
            context.set_layout(tensor, source.shape, layout)
        else:
            array = source.array()
        values = from_numpy(array).astype(tensor.dtype)
        _replace(tensor, _compat.copy_to(values, self._place))
        # Or a script's `initialize` would make it whole again.
        _compat.drop_initializer(tensor)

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
