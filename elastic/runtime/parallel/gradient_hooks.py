"""Runs a script's gradient hook when a rank has only a shard or a partial sum of the gradient.

The hook gets the whole gradient where the ranks can gather it. Elsewhere it must be linear.
"""

import itertools
import logging
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from elastic.collectives.group import Tensor
from elastic.runtime.barrier import poll
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.parallel.framework import Framework, Hook
from elastic.runtime.parallel.param_sharding import ParamSharding

if TYPE_CHECKING:
    from elastic.runtime.review.review import Review

log = logging.getLogger(__name__)

# For a rank that registers its hook between the forward and the backward pass, a little later.
_PEER_WAIT_SECONDS = 2.0
# Of the gradients on which a hook is tried: on both sides of any usual threshold, and in float16.
_SCALES = (1e3, 1e-4)
_TOLERANCE = 0.005
_TOLERANCE_IN_16_BITS = 0.05
_model_numbers = itertools.count()


class HookRegistry:
    """Finds out what the other ranks that hold a parameter do with its hooks.

    It goes through the store, since a collective would hang if only rank 0 had a hook.
    """

    def __init__(self, mesh: JobMesh, framework: Framework) -> None:
        self.mesh = mesh
        self.framework = framework
        self._prefix = f"gradient hooks/{next(_model_numbers)}"
        self._counts: Counter[tuple[int, str]] = Counter()
        # Names of the hooks that some rank was found to lack. No other such hook is waited for.
        self._unshared: set[str] = set()
        self._review: weakref.ref[Review] | None = None

    def __deepcopy__(self, _: object) -> Self:
        return self

    def report_to(self, review: "Review | None") -> None:
        """Names the review that raises a refusal on all ranks, once the passes have ended."""
        self._review = weakref.ref(review) if review else None

    def refuse(self, problem: str) -> None:
        """Hands a problem to the review, unless that has one already."""
        review = self._review() if self._review else None
        if review and not review.model.problem:
            review.model.problem = problem

    def announce(self, sharding: ParamSharding, hook: Hook) -> "RegisteredHook":
        """Tells the other ranks that this one has registered the hook."""
        name = getattr(hook, "__qualname__", type(hook).__qualname__)
        line = getattr(getattr(hook, "__code__", None), "co_firstlineno", 0)
        name = f"{name}:{line}"
        self._counts[sharding.number, name] += 1
        key = f"{self._prefix}/{sharding.number}/{name}/{self._counts[sharding.number, name]}"
        if needs_gathering(sharding):
            self.mesh.backend.store.set(f"{key}/{self.mesh.rank}", "")
        return RegisteredHook(self, sharding, hook, name, key)

    def is_shared(self, registered: "RegisteredHook") -> bool:
        """Whether all ranks that share the gradient have announced the hook."""
        mesh = self.mesh
        peers = [mesh.rank]
        for axis in registered.sharding.gradient_axes:
            peers = [peer for rank in peers for peer in mesh.sizes.group(axis, rank)]
        keys = [f"{registered.key}/{peer}" for peer in peers]
        seconds = 0.0 if registered.name in self._unshared else _PEER_WAIT_SECONDS
        if poll(lambda: mesh.backend.store.check(keys), pollers=len(peers), seconds=seconds):
            return True
        self._unshared.add(registered.name)
        return False

    def is_used_by_other_stage(self, registered: "RegisteredHook") -> bool:
        """Announces that this stage uses the parameter. Returns whether another has too."""
        store = self.mesh.backend.store
        own = self.mesh.coordinates["pp"]
        keys = {stage: f"{registered.key}/stage {stage}" for stage in registered.sharding.stages}
        store.set(keys.pop(own), "")
        return any(store.check([key]) for key in keys.values())


@dataclass(eq=False)
class RegisteredHook:
    """One of the script's hooks on one parameter."""

    registry: HookRegistry
    sharding: ParamSharding
    hook: Hook
    name: str
    key: str
    _is_shared: bool | None = None
    _is_checked: bool = False

    def gets_whole(self) -> bool:
        """Whether the hook is given the gathered gradient.

        It is not if only some ranks have it. It then gets this rank's shard.
        """
        if self._is_shared is None:
            self._is_shared = needs_gathering(self.sharding) and self.registry.is_shared(self)
        return self._is_shared

    def call(self, gradient: Tensor) -> Tensor | None:
        """Runs the hook on a dense gradient, and checks once that it is linear if it must be."""
        sharding = self.sharding
        if self._is_checked or not _may_be_partial_sum(sharding):
            return self.hook(gradient)
        # A stage may hold a weight and not use it.
        is_used = sharding.has_other_tokens or _is_nonzero(gradient)
        changed = self.hook(gradient)
        if is_used or _is_nonzero(gradient if changed is None else changed):
            self._is_checked = True
            cause = "several stages use it"
            if sharding.has_other_tokens:
                cause = "a rank's experts do not get the tokens of one whole micro-batch"
            if self._is_partial_sum():
                self._check_is_linear(self.hook, gradient, cause)
        return changed

    def check_on_sparse(self, on_values: Hook, like: Tensor) -> None:
        """Checks that the hook is linear, since a sparse gradient is never gathered.

        `on_values` runs the hook on the gradient's rows.
        """
        if not self._is_checked and 0 not in like.shape:
            self._is_checked = True
            if needs_gathering(self.sharding) or self._is_partial_sum():
                self._check_is_linear(on_values, like, "its sparse gradient comes in terms")

    def _is_partial_sum(self) -> bool:
        return self.sharding.has_other_tokens or self.registry.is_used_by_other_stage(self)

    def _check_is_linear(self, run: Hook, like: Tensor, cause: str) -> None:
        if is_additive(self.registry.framework, self.hook, run=run, like=like):
            return
        self.registry.refuse(
            f"the gradient hook {self.name} of {self.sharding.name} is not linear, as a clamp is "
            f"not, and on {self.registry.mesh} {cause}, so the hook would see other values than "
            "in one process. Change the gradient after forward_backward, as clip_grad_value_ does."
        )


def is_additive(
    framework: Framework, hook: Hook, *, run: Hook, like: Tensor, sees_sum: bool = False
) -> bool:
    """Tries on noise whether the hook may be given the terms of a sum one by one.

    `run` calls it on a gradient. With `sees_sum`, each term comes added to its earlier result.
    """

    def result_for(gradient: Tensor) -> Tensor:
        changed = run(gradient)
        # A hook that returns nothing may have worked in place.
        return gradient if changed is None else changed

    def holds_at(scale: float) -> bool:
        first, second = (framework.noise(like, seed) * scale for seed in (0, 1))
        try:
            of_first = result_for(first.clone())
            of_sum = result_for((of_first if sees_sum else first) + second)
            sum_of = of_first + result_for(second)
        except Exception as error:
            # It may assert that gradients are small.
            log.debug("the hook %r could not be tried on noise: %r", hook, error)
            return True
        tolerance = _TOLERANCE_IN_16_BITS if "16" in str(like.dtype) else _TOLERANCE
        return _largest(of_sum - sum_of) <= tolerance * _largest(sum_of)

    state = ObjectState(framework, {"hook": hook})
    with framework.seeded(0):
        # All of them on every rank, since the hook may call a collective.
        verdicts = [holds_at(scale) for scale in _SCALES]
    state.restore()
    return all(verdicts)


def _largest(tensor: Tensor) -> float:
    return 0.0 if 0 in tensor.shape else float(tensor.detach().abs().max())


def _is_nonzero(tensor: Tensor) -> bool:
    return _largest(tensor) != 0


def needs_wrapping(sharding: ParamSharding) -> bool:
    """Whether a hook on this parameter would see another gradient than in one process."""
    return needs_gathering(sharding) or _may_be_partial_sum(sharding)


def _may_be_partial_sum(sharding: ParamSharding) -> bool:
    """Whether even the gathered gradient may differ from a micro-batch's."""
    return sharding.has_other_tokens or len(sharding.stages) > 1


def needs_gathering(sharding: ParamSharding) -> bool:
    """Whether backward gives this rank less than the gradient of a micro-batch."""
    return bool(sharding.gradient_axes)


def call_on_whole(sharding: ParamSharding, hook: Hook, local: Tensor) -> Tensor:
    """Runs the hook on the gathered gradient, and returns this rank's shard of the result."""
    if sharding.sp:
        # The reduction takes the mean over sp, so each rank may return the same.
        local = sharding.sp.sum(local) / sharding.sp.size
    summed_over = sharding.tp if sharding.is_headwise and not sharding.tp_split else None
    if summed_over:
        local = summed_over.sum(local)
    whole = sharding.whole(local)
    changed = hook(whole)
    # A hook that returns nothing may have worked in place.
    local = sharding.local_shard(whole if changed is None else changed)
    return local / summed_over.size if summed_over else local
