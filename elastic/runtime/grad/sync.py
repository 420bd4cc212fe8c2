"""Decides which collector reduces which of a model's gradients, and tells each when."""

import abc
import contextlib
import itertools
import logging
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.barrier import wait_for_ranks
from elastic.runtime.grad.autograd import Autograd
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.collector import AllReduceGrads, GradCollector
from elastic.runtime.grad.model_norms import LateSquares, ModelNorms
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sharded import ShardedGradients
from elastic.runtime.job_mesh import JobMesh, reduce_numbers

log = logging.getLogger(__name__)

# The attribute of a model that holds its `GradSync`.
MODEL_ATTRIBUTE = "_elastic_grad_sync"

_CAUGHT = "the script has caught an exception from a forward or backward pass, "
_LET_IT_END = "Let it end the worker: the job then restarts from its last snapshot."
_OUT_OF_STEP = f"{_CAUGHT}and the other ranks have not had one at the same place. {_LET_IT_END}"
_CANNOT_GO_ON = f"{_CAUGHT}after which neither a pipeline nor FSDP2 can go on. {_LET_IT_END}"

# The models whose passes an exception has ended, and whose ranks have not compared that yet.
_interrupted: weakref.WeakKeyDictionary[JobMesh, list["GradSync"]] = weakref.WeakKeyDictionary()


class GradSync(abc.ABC):
    """Synchronizes one model's gradients over the mesh.

    It has a `ShardedGradients` for each `ShardedOptimizer`, and one `AllReduceGrads` for the other
    parameters. `forward_backward` drives it through `managed_passes` and `round`. For a script's
    own `backward`, the framework's subclass calls `begin_backward` and `end_backward` from hooks.
    """

    def __init__(
        self,
        autograd: Autograd,
        model: Any,
        *,
        specs: dict[Tensor, ParamSpec],
        mesh: JobMesh,
        num_params: int,
    ) -> None:
        """`specs` has this rank's parameters, and `num_params` counts the whole model's."""
        self.autograd = autograd
        self.mesh = mesh
        self.specs = specs
        self.num_params = num_params
        self.model_norms = ModelNorms(autograd, specs, mesh=mesh, num_params=num_params)
        # The framework's `ParallelContext`, which `parallelize` sets.
        self.parallel_context: Any = None
        # The model's `Review`, which the framework's subclass sets on a mesh of several ranks.
        # That class is built on this one, so naming it here would make a circle of imports.
        self.review: Any = None
        # True from the beginning of the passes to their end, whoever runs them.
        self.in_passes = False
        # The plan check's. Every rank calls it once for each `forward_backward`.
        self.before_managed_passes: Callable[[], None] = lambda: None
        self._sharded: list[ShardedGradients] = []
        self._optimizer_numbers = itertools.count(1)
        self._plain: AllReduceGrads | None = None
        self._model = weakref.ref(model)
        # Not `self`, which the mesh would keep alive.
        self._plan_owner = object()
        self._has_hooked_parameters = False
        is_fully_sharded = any(spec.is_fully_sharded for spec in specs.values())
        if is_fully_sharded or synchronized_norms(model):
            mesh.joins_data_ranks_in_backward = True
        self._plan_groups()

    @classmethod
    def attached_to(cls, model: object) -> Self | None:
        """Returns the model's own, without looking inside a wrapper."""
        # Not `vars`, at which the compiler of torch 2.7 breaks its graph.
        grad_sync: Self | None = model.__dict__.get(MODEL_ATTRIBUTE)
        return grad_sync

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Copies as None: a copy of the model, such as an average of its weights, is on no mesh."""
        return type(None), ()

    def shard_gradients(
        self, entries: dict[Tensor, BucketEntry], names: Mapping[Tensor, str], stage: int
    ) -> ShardedGradients:
        """Reduces these gradients for a new `ShardedOptimizer`, and no more for an earlier one."""
        # Backward must not meet a placeholder, so now even a job of one rank needs the hooks.
        self._hook_parameters()
        sharded = ShardedGradients(
            self.autograd,
            entries,
            names=names,
            model_norms=self.model_norms,
            purpose=f"gradients {next(self._optimizer_numbers)}",
            stage=stage,
        )
        for earlier in self._sharded:
            if not entries.keys().isdisjoint(earlier.parameters):
                log.debug("a new ShardedOptimizer takes over the parameters of an earlier one")
                earlier.close()
        self._sharded = [earlier for earlier in self._sharded if not earlier.is_closed]
        self._sharded.append(sharded)
        self._plan_groups()
        return sharded

    @property
    def wrapper_reduces(self) -> bool:
        """Whether the framework's own data-parallel wrapper reduces the gradients."""
        return False

    @property
    def averaged_by_wrapper(self) -> list[Tensor]:
        """The parameters whose gradients the script's own DDP or FSDP2 alone reduces."""
        if self.wrapper_reduces:
            return list(self.specs)
        return [parameter for parameter, spec in self._plain_specs().items() if spec.scale is None]

    def covers(self, parameters: Mapping[Tensor, str]) -> bool:
        """Returns False if a data-parallel model has gained parameters, and needs a new one."""
        return bool(self.parallel_context) or self.specs.keys() >= parameters.keys()

    # Passes that `forward_backward` runs

    @contextlib.contextmanager
    def managed_passes(self) -> Iterator[None]:
        """Surrounds all passes of one step. Each backward pass among them must be in a `round`."""
        self._begin_passes()
        try:
            self.before_managed_passes()
            yield
        except BaseException:
            self.interrupt()
            raise
        self._end_passes(reduce_now=True)

    @contextlib.contextmanager
    def round(self, is_last: bool) -> Iterator[None]:
        """Surrounds one backward pass."""
        for collector in self._collectors:
            collector.begin_round(is_last)
        yield
        self._end_round()

    # A pass that the script runs

    @abc.abstractmethod
    def on_backward(self, _: Tensor) -> None:
        """Joins the backward pass that is running. It is a tensor hook."""

    def begin_backward(self, *, is_last: bool = False) -> bool:
        """Begins passes of one round, unless some are under way. `is_last` is of the step.

        If it returns True, `end_backward` or `interrupt` must follow.
        """
        if self.in_passes:
            return False
        self._begin_passes()
        for sharded in self._sharded:
            # Most steps have one pass, whose norms are then known. Further ones wait for the step.
            sharded.begin_round(is_last=is_last or not sharded.passes_since_step)
        if self._plain:
            self._plain.begin_round(is_last=True)
        return True

    def end_backward(self, late_squares: LateSquares | None = None) -> None:
        """Ends what `begin_backward` began, and reviews it.

        Give `late_squares` if the step has more passes, and this one must not wait for the device.
        """
        self._end_round()
        # Under DDP one rank may run a backward pass alone, as for a saliency map.
        review = None if self.wrapper_reduces else self.review
        if review:
            review.end_backward()
        self._end_passes(reduce_now=False, late_squares=late_squares)
        if review:
            review.finish_backward(may_wait=late_squares is None)

    def _hook_parameters(self) -> None:
        """Catches the passes of a script that calls another method than `forward`, or a part."""
        if self._has_hooked_parameters:
            return
        self._has_hooked_parameters = True
        for parameter, spec in self.specs.items():
            is_differentiable = parameter.is_floating_point() or parameter.is_complex()
            if is_differentiable and not spec.is_fully_sharded:
                self._register_hook(parameter, partial(note_gradient, self._model))

    @abc.abstractmethod
    def _register_hook(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
        """Hooks a frozen parameter too, which takes no hook and may be unfrozen later."""

    # Exceptions

    def interrupt(self) -> None:
        """Notes that an exception has ended the passes. Only `recover` may come next."""
        log.debug("an exception has ended the passes")
        self.in_passes = False
        _interrupted.setdefault(self.mesh, []).append(self)
        for collector in self._collectors:
            collector.interrupt()

    def recover(self) -> None:
        """Cleans up after any exception that the script has caught, or raises if it cannot."""
        check_interruptions(self.mesh)
        for collector in self._collectors:
            collector.drop_incomplete()

    def _abandon_passes(self) -> None:
        """Waits for the collectives in flight, if every rank has started the same ones."""
        if self.mesh.pp > 1 or any(spec.is_fully_sharded for spec in self.specs.values()):
            raise TrainingError(_CANNOT_GO_ON)
        if self.mesh.sizes.world_size > 1:
            self._check_ranks_stopped_alike()
        for collector in self._collectors:
            collector.reducer.abandon_round()

    def _check_ranks_stopped_alike(self) -> None:
        mesh = self.mesh
        ranks = mesh.world.ranks_along()
        wait_for_ranks(mesh, ranks, purpose="interrupted passes", problem=_OUT_OF_STEP)
        progress = [0.0]
        for collector in self._collectors:
            progress += [collector.reducer.scatters_started, collector.has_new_gradients]
        # With the negated values, one all-reduce gives both the maxima and the minima.
        negated = [-value for value in progress]
        # Its own group, since some ranks may have got as far as a collective on any other.
        group = mesh.world.host_group(ranks, "interrupted passes")
        values = reduce_numbers(group, progress + negated, "max")
        maxima = values[: len(progress)]
        minima = [-value for value in values[len(progress) :]]
        if maxima != minima:
            raise TrainingError(_OUT_OF_STEP)

    # Both kinds of passes

    @property
    def _collectors(self) -> Sequence[GradCollector]:
        return [*self._sharded, self._plain] if self._plain else self._sharded

    def _begin_passes(self) -> None:
        self.recover()
        self._update_plain_collector()
        # For a model or an optimizer that is newer than the loop. By now its collectors have asked
        # for the very groups that they need.
        self.mesh.plan_gradients(self._plan_owner, [])
        self.mesh.connect_planned()
        for collector in self._collectors:
            collector.begin_passes()
        self.in_passes = True

    def _end_round(self) -> None:
        # Ending one collector's round ends those of all, so they all sweep first.
        for collector in self._collectors:
            collector.sweep()
        for collector in self._collectors:
            collector.end_round()

    def _end_passes(self, reduce_now: bool, late_squares: LateSquares | None = None) -> None:
        self.in_passes = False
        for sharded in self._sharded:
            sharded.reducer.finish()
        if not late_squares:
            ShardedGradients.measure_shards(self._sharded)
        for sharded in self._sharded:
            sharded.end_passes(reduce_now, late_squares)
        if self._plain:
            self._plain.end_passes()
        plain = self._plain.parameters if self._plain else []
        has_sharded = any(self.specs[parameter].is_sharded for parameter in plain)
        if has_sharded or self.model_norms.lacks_parameters:
            self.model_norms.measure(plain, late_squares)

    def _plain_specs(self) -> dict[Tensor, ParamSpec]:
        """Returns the parameters that no `ShardedOptimizer` has."""
        taken = {parameter for sharded in self._sharded for parameter in sharded.parameters}
        return {parameter: spec for parameter, spec in self.specs.items() if parameter not in taken}

    def _plan_groups(self) -> None:
        """Tells the mesh which groups a plain optimizer would need."""
        sums = {
            (spec.layout.grid, spec.summed_axes)
            for parameter, spec in self._plain_specs().items()
            # Until there is an optimizer, the script may still thaw any.
            if not self._sharded or self.autograd.requires_grad(parameter)
        }
        self.mesh.plan_gradients(self._plan_owner, sums)

    def _update_plain_collector(self) -> None:
        """Makes a new one if its parameters have changed, as by freezing or a new optimizer."""
        if self.mesh.sizes.world_size == 1:
            return
        specs = {}
        if not self.wrapper_reduces:
            specs = {
                parameter: spec
                for parameter, spec in self._plain_specs().items()
                if self.autograd.requires_grad(parameter) and spec.scale is not None
            }
        if self._plain:
            if set(self._plain.parameters) == set(specs):
                return
            self._plain.close()
            self._plain = None
        # Another stage may have some, and would wait for this one when the passes end.
        if specs or self.mesh.pp > 1:
            self._plain = AllReduceGrads(
                self.autograd, specs, mesh=self.mesh, num_params=self.num_params
            )


def synchronized_norms(model: Any) -> list[Any]:
    """Returns the model's `SyncBatchNorm` modules."""
    modules = (module for _, module in model.named_modules())
    return [module for module in modules if type(module).__name__ == "SyncBatchNorm"]


def note_gradient(model_ref: weakref.ref[object], gradient: Tensor) -> None:
    """Tells the model's present `GradSync` that backward has reached one of its parameters."""
    model = model_ref()
    if model is not None:
        vars(model)[MODEL_ATTRIBUTE].on_backward(gradient)


def check_interruptions(mesh: JobMesh) -> None:
    """Raises if the script has caught an exception that left the ranks out of step."""
    waiting = _interrupted.get(mesh, [])
    while waiting:
        # It stays in the list if this raises, so that the script cannot go on by catching that.
        waiting[0]._abandon_passes()
        del waiting[0]


def check_is_data_parallel(mesh: JobMesh) -> None:
    """Raises unless a model that `parallelize` has not seen can train on the mesh."""
    if mesh.data_size < mesh.sizes.world_size or mesh.ep > 1:
        raise TrainingError(
            f"the mesh {mesh} needs the model sharded. Pass it through "
            "elastic.parallelize(model, job.mesh), after any other change to it."
        )


def check_no_new_parameters(names: Mapping[Tensor, str], known: Container[Tensor]) -> None:
    """Raises if the model has gained a parameter since `parallelize`."""
    for parameter, name in names.items():
        if parameter not in known:
            raise TrainingError(
                f"{name} was added to the model after elastic.parallelize. Call that last."
            )
