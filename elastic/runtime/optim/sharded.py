"""The part of `ShardedOptimizer` that is the same in every framework."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sharded import GradStats
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.grad.views import scale
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout

# MERGED
# Which part of a parameter this rank's optimizer updates.


class ParamShard:
    """All that this rank holds of it, a slice of that, or nothing."""

    def __init__(self, spec: ParamSpec, bucket: Bucket, index: int, mesh: JobMesh) -> None:
        self.shape = spec.shape
        self._bucket = bucket
        self._index = index
        start, stop = (end - bucket.plan.starts[index] for end in bucket.owned(index))
        self._slice: slice | None = None
        # Of the holder, and of any state that has its shape.
        self.layout = spec.layout
        self.is_owned = True
        if bucket.shard_group and bucket.kind.is_whole:
            self.is_owned = start < stop
            self.layout = replace(self.layout, grid=_own_part(self.layout.grid, ["sharding"], mesh))
        elif bucket.shard_group:
            self._slice = slice(start, stop) if start < stop else slice(0, 0)
            axis = self.layout.grid.names.index("sharding")
            flat = Flat(axis, bucket.plan.starts[index], bucket.plan.bounds[1])
            self.layout = replace(self.layout, flat=flat)

    def prepare(self) -> None:
        """Before the step."""
        raise NotImplementedError

    def finish(self) -> None:
        """After the step."""
        raise NotImplementedError


class FullParamGather:
    """For a parameter that the mesh cuts, and an optimizer that must see it whole.

    One of the ranks that hold its parts gathers them, takes the step, and hands them back.
    """

    def __init__(self, shard: ParamShard, spec: ParamSpec, mesh: JobMesh) -> None:
        """The portion becomes that rank's alone."""
        grid = shard.layout.grid
        axes = spec.sharded_axes
        self.group = mesh.group_in(grid, axes, "whole parameters") if shard.is_owned else None
        proxies = grid.through(mesh.rank, axes).ranks
        # By a hash, since like parameters come at regular distances.
        self.root = derive_seed(spec.number) % len(proxies)
        shard.is_owned = self.group is not None and self.group.rank == self.root
        shard.layout = Layout(_own_part(grid, axes, mesh))
        self.shards = [
            spec.layout.shard_at(spec.shape, spec.layout.grid.coordinates(rank))
            for rank in (proxies if shard.is_owned else ())
        ]

    @staticmethod
    def state_is_cut() -> TrainingError:
        return TrainingError(
            "the optimizer already has state for a parameter that the mesh cuts. Wrap it before "
            "its first step, and load its state afterwards."
        )


@lru_cache(maxsize=64)
def replicated(grid: Grid) -> Layout:
    return Layout(grid)


def _own_part(grid: Grid, axes: Sequence[str], mesh: JobMesh) -> Grid:
    """The ranks that are where this one is on those axes."""
    return grid.through(mesh.rank, [name for name in grid.names if name not in axes])


log = logging.getLogger(__name__)


class ShardedOptimizerBase:
    """Reduces the gradients, has this rank's portions updated, and gathers the new weights."""

    param_shards: Mapping[Tensor, ParamShard]

    def _share_out(
        self,
        grad_sync: GradSync,
        named: Iterable[tuple[str, Tensor]],
        groups: Sequence[tuple[Sequence[Tensor], bool]],
        stage: int,
        max_grad_norm: float | None,
        sparse: Sequence[Tensor] = (),
    ) -> None:
        """With each group's parameters, whether its optimizer must see them whole.

        Those in `sparse` need their gradients to stay so, and are not sharded.
        """
        self.grad_sync = grad_sync
        self.max_grad_norm = max_grad_norm
        # Of the last step, over the whole mesh and before clipping.
        self.grad_norm: float | None = None
        self.names: dict[Tensor, list[str]] = {}
        for name, parameter in named:
            self.names.setdefault(parameter, []).append(name)
        # Each group's parameters, as the user gave them.
        self.original_params = [list(parameters) for parameters, _ in groups]
        everything = [parameter for given in self.original_params for parameter in given]
        # Outside the shards, such as a loss's temperature. Their gradients are whole.
        self.unsharded = [parameter for parameter in everything if parameter not in self.names]
        self._check_parameters(everything)
        self.unsharded += [parameter for parameter in sparse if parameter in self.names]
        sharded = set(everything) - set(self.unsharded)
        autograd = grad_sync.autograd
        self._entries = {
            parameter: autograd.bucket_entry(parameter, grad_sync.specs[parameter], is_whole)
            for parameters, is_whole in groups
            for parameter in parameters
            if autograd.requires_grad(parameter) and parameter in sharded
        }
        self._frozen = [
            parameter
            for parameter in everything
            if parameter in sharded and parameter not in self._entries
        ]
        names = {parameter: self.names[parameter][0] for parameter in self._entries}
        self.sharded_grads = grad_sync.claim(self._entries, names, stage)
        buckets = self.sharded_grads.reducer.buckets
        self._buffers = {bucket: self._flatten(bucket) for bucket in buckets if bucket.shard_group}
        self._is_stepping = False

    def _flatten(self, bucket: Bucket) -> list[Tensor]:
        """Moves the weights into one buffer, so that an all-gather fills them with no copy."""
        raise NotImplementedError

    def _clip(self, norm: float, used: set[int]) -> None:
        raise NotImplementedError

    def _step_optimizers(self) -> None:
        raise NotImplementedError

    def _can_step_outside_model(self, parameter: Tensor) -> bool:
        return False

    def _tally(self) -> GradStats:
        self.grad_sync.recover()
        norm, used = self.sharded_grads.finalize()
        autograd = self.grad_sync.autograd
        outside = map(autograd.local_gradient, filter(autograd.has_gradient, self.unsharded))
        squares = autograd.power_sums(list(outside), 2.0)
        return GradStats(math.sqrt(norm * norm + sum(squares)) if squares else norm, used)

    def _scale_gradients(self, factor: float) -> None:
        self.sharded_grads.scale_all(factor)
        autograd = self.grad_sync.autograd
        for parameter in filter(autograd.has_gradient, self.unsharded):
            autograd.apply_change(parameter.grad, scale(factor))

    def _unscale(self, loss_scale: float) -> bool:
        """For a gradient scaler: whether they are finite, on the whole mesh."""
        self.grad_norm = self._tally().norm / loss_scale
        self._scale_gradients(1 / loss_scale)
        if not math.isfinite(self.grad_norm):
            # The squares of scaled gradients overflow long before those do.
            self.sharded_grads.forget_norms()
            self.grad_norm = self._tally().norm
        return math.isfinite(self.grad_norm)

    def _step(self) -> None:
        self.grad_sync.model_norms.check_step()
        self.grad_norm, used = self._tally()
        if math.isfinite(self.grad_norm):
            self._clip(self.grad_norm, used)
            self._update(used)
        elif self.grad_sync.mesh.rank == 0:
            log.warning("a step is skipped, since its gradient's norm is %s", self.grad_norm)
        self._use_up()

    def _use_up(self) -> None:
        self.sharded_grads.use_up()
        for parameter in self.unsharded:
            self.grad_sync.autograd.pop_gradient(parameter)

    def _update(self, used: set[int]) -> None:
        param_shards = [
            shard for index, shard in enumerate(self.param_shards.values()) if index in used
        ]
        for shard in param_shards:
            shard.prepare()
        self._is_stepping = True
        try:
            self._step_optimizers()
        finally:
            self._is_stepping = False
        for shard in param_shards:
            shard.finish()
        works = [
            bucket.shard_group.all_gather(parts, parts[bucket.rank], blocking=False)
            for bucket, parts in self._buffers.items()
            if bucket.shard_group and not used.isdisjoint(bucket.plan.starts)
        ]
        for work in works:
            work.result()

    @property
    def _place(self) -> str:
        return place_of(self.grad_sync.mesh, self.grad_sync.mesh.rank)

    def _check_place(self, state_dict: dict[str, Any]) -> None:
        mesh = self.grad_sync.mesh
        # Replicas have the same share, unless ep spreads the experts over them.
        alike = (mesh.rank,) if mesh.sharding % mesh.ep else mesh.sizes.group("dp", mesh.rank)
        if state_dict.get("place") not in [place_of(mesh, rank) for rank in alike]:
            raise TrainingError(
                f"this is {self._place}, and the state is of {state_dict.get('place') or 'no mesh'}"
                ". To go from one mesh to another, give the optimizer itself to elastic.checkpoint."
            )

    def _check_parameters(self, parameters: list[Tensor]) -> None:
        # A pipeline stage may have nothing that trains.
        is_of_another_model = len(self.unsharded) == len(parameters) and self.grad_sync.mesh.pp == 1
        for parameter in self.unsharded:
            if is_of_another_model or not self._can_step_outside_model(parameter):
                raise TrainingError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not "
                    "the model's. Make the optimizer after elastic.parallelize, from "
                    "model.parameters(), and wrap it once. Give any other parameter a plain "
                    "optimizer of its own."
                )
        for parameter, uses in Counter(parameters).items():
            if uses > 1:
                name = self.names.get(parameter, ["a parameter"])[0]
                raise TrainingError(f"{name} is given to an optimizer twice. Keep one.")

    def _check_is_stepping(self, optimizer: object, *_: object) -> None:
        if not self._is_stepping:
            raise TrainingError(
                f"{type(optimizer).__name__} has no gradients of its own any more. Call step() of "
                "the ShardedOptimizer around it."
            )

    def _check_unchanged(self) -> None:
        if self.sharded_grads.is_closed:
            raise TrainingError("a later ShardedOptimizer has taken over these parameters.")
        if thawed := list(filter(self.grad_sync.autograd.requires_grad, self._frozen)):
            raise TrainingError(
                f"{self.names[thawed[0]][0]} was frozen when the ShardedOptimizer was made. Make "
                "it while all that will ever train requires gradients, and freeze afterwards."
            )

    def _has_moved(self, parameter: Tensor) -> TrainingError:
        return TrainingError(
            f"{self.names[parameter][0]} has moved to other memory since the ShardedOptimizer was "
            "made. Cast or move the model before that."
        )


def place_of(mesh: JobMesh, rank: int) -> str:
    """Says in a `ShardedOptimizer`'s state dict whose share it is."""
    return f"rank {rank} of {mesh}"


def unknown_scaler() -> TrainingError:
    return TrainingError(
        "GradScaler cannot see a ShardedOptimizer's gradients by itself. Give it to "
        "step.forward_backward as scaler=, which also scales the loss."
    )


def check_settings(stage: int, max_grad_norm: float | None, third_stage: str) -> None:
    if stage not in (1, 2):
        raise TrainingError(f"stage cannot be {stage!r}. Use 1 or 2; {third_stage}.")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise TrainingError(f"max_grad_norm cannot be {max_grad_norm!r}. Use above 0, or None.")
