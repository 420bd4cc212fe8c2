"""Who reduces which of a model's gradients, and when."""

import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.barrier import wait_for_ranks
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.collector import AllReduceGrads, Autograd, GradCollector
from elastic.runtime.grad.model_norms import ModelNorms
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sharded import ShardedGradients
from elastic.runtime.job_mesh import JobMesh

# MERGED
# When a model that `parallelize` has not seen, or has seen in part, cannot train on the mesh.


def check_needs_no_cuts(mesh: JobMesh) -> None:
    if mesh.data_size < mesh.sizes.world_size or mesh.ep > 1:
        raise TrainingError(
            f"the mesh {mesh} needs the model cut. Pass it through elastic.parallelize(model, "
            "job.mesh), after any other change to it."
        )


def check_has_no_strangers(names: Mapping[Any, str], placed: Container[Any]) -> None:
    if strangers := [name for parameter, name in names.items() if parameter not in placed]:
        raise TrainingError(
            f"{strangers[0]} was added to the model after elastic.parallelize. Call that last."
        )


_CAUGHT = "the script has caught an exception from a forward or backward pass, "
_LET_IT_END = "Let it end the worker: the job then restarts from its last snapshot."
_OUT_OF_STEP = f"{_CAUGHT}and the other ranks have not had one at the same place. {_LET_IT_END}"
_CANNOT_GO_ON = f"{_CAUGHT}after which neither a pipeline nor FSDP2 can go on. {_LET_IT_END}"
# The models whose passes an exception has ended, and whose ranks have not compared that yet.
_interrupted: WeakKeyDictionary[JobMesh, list["GradSync"]] = WeakKeyDictionary()


class GradSync:
    def __init__(
        self, autograd: Autograd, mesh: JobMesh, specs: dict[Tensor, ParamSpec], parameters: int
    ) -> None:
        """`parameters` is how many the whole model has."""
        self.autograd = autograd
        self.mesh = mesh
        self.specs = specs
        self.count = parameters
        self.model_norms = ModelNorms(autograd, mesh, specs, parameters)
        # Set by `parallelize`, if it has cut the model.
        self.parallel_context: Any = None
        # Set by the framework's subclass, on a mesh of several ranks.
        self.review: Any = None
        self.in_passes = False
        self._claimed: list[ShardedGradients] = []
        self._claims = itertools.count(1)
        self._returned: AllReduceGrads | None = None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the model, such as an average of its weights, is on no mesh."""
        return type(None), ()

    def claim(
        self, entries: dict[Tensor, BucketEntry], names: Mapping[Tensor, str], stage: int
    ) -> ShardedGradients:
        """From now on these are reduced for an optimizer, and no longer for an earlier one."""
        claimed = ShardedGradients(
            self.autograd,
            entries,
            names=names,
            mesh=self.mesh,
            model_norms=self.model_norms,
            purpose=f"gradients {next(self._claims)}",
            stage=stage,
        )
        for earlier in self._claimed:
            if not set(earlier.parameters).isdisjoint(claimed.parameters):
                earlier.close()
        self._claimed = [earlier for earlier in self._claimed if not earlier.is_closed] + [claimed]
        return claimed

    @property
    def wrapper_reduces(self) -> bool:
        """Whether the framework's own data-parallel wrapper sees to the gradients."""
        return False

    @property
    def averaged_by_wrapper(self) -> list[Tensor]:
        """The parameters whose gradients the script's own DDP or FSDP2 alone reduces."""
        if self.wrapper_reduces:
            return list(self.specs)
        claimed = {parameter for gradients in self._claimed for parameter in gradients.parameters}
        wrapped = [parameter for parameter, spec in self.specs.items() if spec.scale is None]
        return [parameter for parameter in wrapped if parameter not in claimed]

    @contextlib.contextmanager
    def managed_passes(self) -> Iterator[None]:
        """While `forward_backward` says where each round begins and ends."""
        self._begin_passes()
        try:
            yield
        except BaseException:
            self.interrupt()
            raise
        self._end_passes(reduces=True)

    @contextlib.contextmanager
    def round(self, is_last: bool) -> Iterator[None]:
        for gradients in self._all:
            gradients.begin_round(is_last)
        yield
        self._end_round()

    def begin_backward(self) -> bool:
        """For a script's own backward pass. If true, `end_backward` or `interrupt` must follow."""
        if self.in_passes:
            return False
        self._begin_passes()
        for claimed in self._claimed:
            # Most steps have one pass, whose norms are then known. Further ones wait for the step.
            claimed.begin_round(is_last=not claimed.passes_since_step)
        if self._returned:
            self._returned.begin_round(is_last=True)
        return True

    def end_backward(self) -> None:
        self._end_round()
        self._end_passes(reduces=False)

    def interrupt(self) -> None:
        """An exception has ended the passes. If the script goes on, `recover` comes first."""
        self.in_passes = False
        _interrupted.setdefault(self.mesh, []).append(self)
        for gradients in self._all:
            gradients.interrupt()

    def recover(self) -> None:
        """Before any more work on the gradients, in case the script has caught an exception."""
        check_interruptions(self.mesh)
        for gradients in self._all:
            gradients.drop_incomplete()

    @property
    def _all(self) -> Sequence[GradCollector]:
        return [*self._claimed, *filter(None, [self._returned])]

    def _begin_passes(self) -> None:
        self.recover()
        self._update_returned()
        for gradients in self._all:
            gradients.begin_passes()
        self.in_passes = True

    def _end_round(self) -> None:
        for gradients in self._all:
            gradients.sweep()
        for gradients in self._all:
            gradients.end_round()

    def _end_passes(self, reduces: bool) -> None:
        self.in_passes = False
        for claimed in self._claimed:
            claimed.end_passes(reduces)
        if self._returned:
            self._returned.end_passes()
        plain = self._returned.parameters if self._returned else []
        has_cut = any(self.specs[parameter].is_sharded for parameter in plain)
        if has_cut or self.model_norms.lacks_parameters:
            self.model_norms.measure(plain)

    def _update_returned(self) -> None:
        if self.mesh.sizes.world_size == 1:
            return
        claimed = {parameter for gradients in self._claimed for parameter in gradients.parameters}
        specs = {
            parameter: spec
            for parameter, spec in self.specs.items()
            if self.autograd.requires_grad(parameter)
            and parameter not in claimed
            and spec.scale is not None
        }
        if self.wrapper_reduces:
            specs = {}
        if self._returned and set(self._returned.parameters) == set(specs):
            return
        if self._returned:
            self._returned.close()
        # Another stage may have some, and would wait for this one's tally.
        if specs or self.mesh.pp > 1:
            self._returned = AllReduceGrads(self.autograd, specs, self.mesh, self.count)
        else:
            self._returned = None

    def _end_interrupted_passes(self) -> None:
        """Waits for the collectives under way, if every rank has started the same ones."""
        mesh = self.mesh
        if mesh.pp > 1 or any(spec.is_fully_sharded for spec in self.specs.values()):
            raise TrainingError(_CANNOT_GO_ON)
        if mesh.sizes.world_size > 1:
            ranks = mesh.world.ranks_along()
            wait_for_ranks(mesh, ranks, purpose="interrupted passes", problem=_OUT_OF_STEP)
            own = [0.0]
            for gradients in self._all:
                own += [gradients.reducer.scatters, gradients.has_new]
            extremes = self.autograd.float64_tensor(
                own + [-value for value in own], mesh.backend.device
            )
            # Its own group, since some ranks may have got as far as a call on any other.
            mesh.world.group(ranks, "interrupted passes").all_reduce(extremes, "max")
            largest = extremes.tolist()
            if largest[: len(own)] != [-value for value in largest[len(own) :]]:
                raise TrainingError(_OUT_OF_STEP)
        for gradients in self._all:
            gradients.reducer.abandon_round()


def check_interruptions(mesh: JobMesh) -> None:
    """Refuses to go on if the script has caught an exception that left the ranks out of step."""
    waiting = _interrupted.get(mesh, [])
    while waiting:
        waiting[0]._end_interrupted_passes()
        del waiting[0]
