"""The part of `elastic.ShardedOptimizer` that is the same in every framework."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from elastic.checkpoint.state import deferred
from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.grad.sharded import GradStats
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.grad.views import scale
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.param_shards import ParamShard
from elastic.runtime.optim.probe import UpdateDependence, check_may_step_subset

log = logging.getLogger(__name__)

Optimizer = TypeVar("Optimizer")
Shard = TypeVar("Shard", bound=ParamShard)


class ParamGroup(NamedTuple):
    """One parameter group of one of the user's optimizers."""

    parameters: Sequence[Tensor]
    # Whether the optimizer must see each parameter whole, and not a flat slice.
    needs_whole: bool


class ShardedOptimizerBase:
    """Reduces the gradients, has this rank's shards updated, and all-gathers the new weights.

    A framework's subclass calls `_init_sharding` and `_make_shards` when it is made.
    """

    param_shards: Mapping[Tensor, ParamShard]

    @deferred.needs_no_values
    def _init_sharding(
        self,
        grad_sync: GradSync,
        *,
        named_parameters: Iterable[tuple[str, Tensor]],
        groups: Sequence[ParamGroup],
        stage: int,
        max_grad_norm: float | None,
        sparse: Sequence[Tensor] = (),
    ) -> None:
        """Plans the buckets, and moves the weights into them.

        The gradients of the parameters in `sparse` must stay sparse, so those are not sharded.
        """
        self.grad_sync = grad_sync
        self.max_grad_norm = max_grad_norm
        # Of the last step, over the whole mesh and before clipping.
        self.grad_norm: float | None = None
        # Of the model's parameters. A tied one has several.
        self.names: dict[Tensor, list[str]] = {}
        for name, parameter in named_parameters:
            self.names.setdefault(parameter, []).append(name)
        # Each group's parameters, as the user gave them.
        self.original_params = [list(group.parameters) for group in groups]
        parameters = [parameter for group in groups for parameter in group.parameters]
        # Every rank steps these whole: any that is not the model's, such as a loss's temperature,
        # and the sparse ones.
        self.unsharded = [parameter for parameter in parameters if parameter not in self.names]
        self._check_parameters(parameters)
        self.unsharded += [parameter for parameter in sparse if parameter in self.names]

        autograd = grad_sync.autograd
        unsharded = set(self.unsharded)
        self._entries = {}
        self._frozen = []
        for group in groups:
            for parameter in group.parameters:
                if parameter in unsharded:
                    continue
                if autograd.requires_grad(parameter):
                    spec = grad_sync.specs[parameter]
                    entry = autograd.bucket_entry(parameter, spec, group.needs_whole)
                    self._entries[parameter] = entry
                else:
                    self._frozen.append(parameter)
        log.debug(
            "stage %d shards %d parameters, and leaves %d whole and %d frozen",
            stage,
            len(self._entries),
            len(unsharded),
            len(self._frozen),
        )

        names = {parameter: self.names[parameter][0] for parameter in self._entries}
        self.sharded_grads = grad_sync.shard_gradients(self._entries, names, stage)
        # Where each parameter lies in its bucket's buffer of weights.
        self._flat_views: dict[Tensor, Tensor] = {}
        # Those buffers, each split into the ranks' shards.
        self._flat_weights = {
            bucket: bucket.split(self._flatten_weights(bucket))
            for bucket in self.sharded_grads.reducer.buckets
            if bucket.shard_group
        }
        self._is_stepping = False

    @deferred.needs_no_values
    def _make_shards(
        self, local_class: Callable[..., Shard], gathered_class: Callable[..., Shard]
    ) -> dict[Tensor, Shard]:
        """Makes a shard for each parameter, of the second class if it must be gathered to step."""
        shards = {}
        for index, (parameter, entry) in enumerate(self._entries.items()):
            make = gathered_class if entry.is_whole and entry.spec.is_sharded else local_class
            bucket = self.sharded_grads.reducer.bucket_of[index]
            shards[parameter] = make(
                parameter, bucket=bucket, index=index, mesh=self.grad_sync.mesh
            )
        return shards

    # What a framework provides

    def _flatten_weights(self, bucket: Bucket) -> Tensor:
        """Moves the bucket's weights into one buffer, so that an all-gather needs no copy.

        Returns the buffer, and notes each parameter's place in `_flat_views`.
        """
        raise NotImplementedError

    def _clip(self, norm: float) -> None:
        """Clips the gradients, whose norm over the whole mesh is `norm`."""
        raise NotImplementedError

    def _step_optimizers(self) -> None:
        """Steps the user's optimizers on the proxies."""
        raise NotImplementedError

    def _can_step_outside_model(self, parameter: Tensor) -> bool:
        """Returns whether every rank can step a whole parameter that is not the model's."""
        raise NotImplementedError

    # The step

    def unscale_gradients(self, loss_scale: float) -> bool:
        """Divides the gradients, for a gradient scaler. Returns whether all ranks' are finite."""
        self.grad_norm = self._finalize_gradients().norm / loss_scale
        self._scale_gradients(1 / loss_scale)
        if not math.isfinite(self.grad_norm):
            # The squares of scaled gradients overflow long before those do.
            self.sharded_grads.invalidate_norms()
            self.grad_norm = self._finalize_gradients().norm
        return math.isfinite(self.grad_norm)

    def consume_gradients(self) -> None:
        """Frees the gradients, so that no later step uses them."""
        self.sharded_grads.consume()
        for parameter in self.unsharded:
            self.grad_sync.autograd.pop_gradient(parameter)

    def _step(self) -> None:
        # The all-gather writes to weights that this rank may not have used.
        deferred.initialize_all()
        self.grad_sync.model_norms.check_step()
        stats = self._finalize_gradients()
        self.grad_norm = stats.norm
        if math.isfinite(stats.norm):
            self._clip(stats.norm)
            self._update_shards(stats.used)
            self._all_gather_weights(stats.used)
        elif self.grad_sync.mesh.rank == 0:
            log.warning("a step is skipped, since its gradient's norm is %s", stats.norm)
        self.consume_gradients()

    def _finalize_gradients(self) -> GradStats:
        """Finishes the reduction. The norm includes the unsharded parameters' gradients."""
        self.grad_sync.recover()
        stats = self.sharded_grads.finalize()
        autograd = self.grad_sync.autograd
        with_gradient = filter(autograd.has_gradient, self.unsharded)
        gradients = [autograd.local_gradient(parameter) for parameter in with_gradient]
        if not gradients:
            return stats
        squares = stats.norm * stats.norm + sum(autograd.power_sums(gradients, 2.0))
        return stats._replace(norm=math.sqrt(squares))

    def _scale_gradients(self, factor: float) -> None:
        self.sharded_grads.scale_all(factor)
        autograd = self.grad_sync.autograd
        for parameter in filter(autograd.has_gradient, self.unsharded):
            autograd.apply_change(parameter.grad, scale(factor))

    def _update_shards(self, used: set[int]) -> None:
        shards = [shard for index, shard in enumerate(self.param_shards.values()) if index in used]
        for shard in shards:
            shard.before_step()
        self._is_stepping = True
        try:
            self._step_optimizers()
        finally:
            self._is_stepping = False
        for shard in shards:
            shard.after_step()

    def _all_gather_weights(self, used: set[int]) -> None:
        works = [
            bucket.shard_group.all_gather(parts, parts[bucket.rank], blocking=False)
            for bucket, parts in self._flat_weights.items()
            if bucket.shard_group and not used.isdisjoint(bucket.plan.starts)
        ]
        for work in works:
            work.result()

    # Checks

    @property
    def _place(self) -> str:
        return place_of(self.grad_sync.mesh, self.grad_sync.mesh.rank)

    def _check_place(self, state_dict: dict[str, Any]) -> None:
        """Raises unless the state dict is of the shards that this rank has."""
        mesh = self.grad_sync.mesh
        # Replicas have the same shards, unless ep divides the experts among them.
        alike = (mesh.rank,) if mesh.sharding % mesh.ep else mesh.sizes.group("dp", mesh.rank)
        if state_dict.get("place") not in [place_of(mesh, rank) for rank in alike]:
            raise TrainingError(
                f"this is {self._place}, and the state is of {state_dict.get('place') or 'no mesh'}"
                ". To go from one mesh to another, give the optimizer itself to elastic.checkpoint."
            )

    def _check_parameters(self, parameters: list[Tensor]) -> None:
        """Raises for a parameter that is another model's, or is given twice."""
        has_none_of_model = len(self.unsharded) == len(parameters)
        # A pipeline stage may have nothing that trains.
        is_of_another_model = has_none_of_model and self.grad_sync.mesh.pp == 1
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
        """Raises if the script steps one of the wrapped optimizers itself."""
        if not self._is_stepping:
            raise TrainingError(
                f"{type(optimizer).__name__} has no gradients of its own any more. Call step() of "
                "the ShardedOptimizer around it."
            )

    def _check_unchanged(self) -> None:
        """Raises if the model or its optimizers no longer fit the buckets."""
        if self.sharded_grads.is_closed:
            raise TrainingError("a later ShardedOptimizer has taken over these parameters.")
        for parameter in self._frozen:
            if self.grad_sync.autograd.requires_grad(parameter):
                raise TrainingError(
                    f"{self.names[parameter][0]} was frozen when the ShardedOptimizer was made. "
                    "Make it while all that will ever train requires gradients, and freeze "
                    "afterwards."
                )
        for parameter, entry in self._entries.items():
            if parameter.dtype != entry.dtype:
                raise self._moved_error(parameter)

    def _moved_error(self, parameter: Tensor) -> TrainingError:
        return TrainingError(
            f"{self.names[parameter][0]} has moved to other memory since the ShardedOptimizer was "
            "made. Cast or move the model before that."
        )


def place_of(mesh: JobMesh, rank: int) -> str:
    """Returns the text that says whose shards a `ShardedOptimizer`'s state dict has."""
    return f"rank {rank} of {mesh}"


def unknown_scaler_error() -> TrainingError:
    """Returns the error for a gradient scaler that `forward_backward` has not been given."""
    return TrainingError(
        "GradScaler cannot see a ShardedOptimizer's gradients by itself. Give it to "
        "step.forward_backward as scaler=, which also scales the loss."
    )


def check_settings(stage: int, max_grad_norm: float | None, stage_3_advice: str) -> None:
    """Raises for an argument of `ShardedOptimizer` that is out of range."""
    if stage not in (1, 2):
        raise TrainingError(f"stage cannot be {stage!r}. Use 1 or 2; {stage_3_advice}.")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise TrainingError(f"max_grad_norm cannot be {max_grad_norm!r}. Use above 0, or None.")


def check_optimizers(
    optimizers: Iterable[Optimizer],
    grad_sync: GradSync,
    *,
    probe: Callable[[Optimizer], UpdateDependence],
    elementwise: bool | None,
) -> None:
    """Raises for an optimizer that needs all the parameters, where no rank would step them all."""
    mesh = grad_sync.mesh
    has_sharded = any(spec.is_sharded for spec in grad_sync.specs.values())
    if mesh.sharding > 1 or has_sharded or grad_sync.model_norms.lacks_parameters:
        for optimizer in optimizers:
            check_may_step_subset(optimizer, probe(optimizer), mesh, elementwise=elementwise)
