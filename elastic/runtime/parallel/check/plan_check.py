"""Decides when a plan is checked, runs the trials, and has the ranks agree on the verdict."""

import contextlib
import inspect
import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from elastic.collectives.errors import CollectiveError
from elastic.collectives.group import Group, Tensor
from elastic.errors import TrainingError
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.job_mesh import reduce_numbers
from elastic.runtime.loop.analysis.partial_values import problem_with_hooks
from elastic.runtime.parallel.check import comparison
from elastic.runtime.parallel.check.checked_model import CheckedModel
from elastic.runtime.parallel.check.comparison import Comparison
from elastic.runtime.parallel.check.object_state import ObjectState, may_store
from elastic.runtime.parallel.check.side_outputs import ArgumentEntry, SideOutputGuard
from elastic.runtime.parallel.check.trials import TrialResult, TrialRunner, TrialSettings
from elastic.runtime.parallel.framework import Call, tensors_in

log = logging.getLogger(__name__)

# In the name of an argument that holds earlier keys and values.
_CACHE = re.compile("cache|past")
_Result = TypeVar("_Result")

# Rounding may send a token to another expert. That does not happen again with jittered weights.
_ATTEMPTS = 3
# An input may itself be computed, and rounded differently on each rank.
_INPUT_TOLERANCE = 1e-4
_UNCHECKED = "the plan cannot be checked"
_HOW_TO_SKIP = (
    "If you have compared this plan's losses with one process's, pass check_plan=False to "
    "elastic.parallelize."
)


class _Incomparable(Exception):
    """The unsharded model fails too, or draws random numbers."""


class _Kind(NamedTuple):
    """The modes of a call, on which all ranks that take part in it agree."""

    has_gradients: bool
    is_training: bool
    in_passes: bool
    gathers_outputs: bool


@dataclass(eq=False)
class CheckedForward:
    """Runs the check in place of the model's `forward`, so that the model's hooks run only once."""

    # Under this name, `inspect.signature` finds it.
    __wrapped__: Callable[..., Any]
    # None in a copy of the model.
    check: "PlanCheck | None"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.__wrapped__
        check = self.check
        if check is not None and check.before_call(forward, (arguments, keywords)):
            return check.after_call(_run_forward(forward, arguments, keywords))
        return _run_forward(forward, arguments, keywords)


def _run_forward(forward: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
    """Is where torch.compile begins its graph. It would begin none in torch's own `forward`."""
    return forward(*arguments, **keywords)


class PlanCheck:
    """Checks the model at its first call of each kind and after new hooks, and guards it."""

    def __init__(
        self,
        sharded: CheckedModel,
        grad_sync: GradSync,
        *,
        compares: bool,
        after_trials: Callable[[], None] = lambda: None,
    ) -> None:
        """Installs itself on the model. `compares` is the script's `check_plan`."""
        self._compares = compares
        self._after_trials = after_trials
        self._sharded = sharded
        self._framework = sharded.framework
        self._grad_sync = grad_sync
        self._passed: set[_Kind] = set()
        # By kind of call, the script's hooks with which it has passed.
        self._passed_hooks: dict[_Kind, set[tuple[str, object]]] = defaultdict(set)
        self._is_running = False
        self._guard = SideOutputGuard(
            sharded.framework, sharded.model, layers=sharded.layers, refuse=self._refuse_side_output
        )
        # It waits for the real call, whose own exception says more if the model has a bug.
        self._refusal_after_call: str | None = None
        # Frozen parameters whose gradients would be wrong, each with what to say if it is thawed.
        self._must_stay_frozen: dict[Tensor, str] = {}
        self.before_call = sharded.framework.never_compiled(self._before_call)
        self.after_call = sharded.framework.never_compiled(self._after_call)
        grad_sync.before_managed_passes = self._notice_new_hooks
        if sharded.context.pipeline:
            sharded.context.pipeline.is_check_due = self._is_due
        sharded.model.__dict__["forward"] = CheckedForward(sharded.model.forward, self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    # When to check

    def _kind_of_call(self) -> _Kind:
        return _Kind(
            has_gradients=self._framework.is_grad_enabled(),
            is_training=self._sharded.model.training,
            in_passes=self._grad_sync.in_passes,
            gathers_outputs=self._sharded.context.gathers_outputs,
        )

    def _notice_new_hooks(self) -> None:
        """Makes the check due again if any rank has a hook that it has not run with.

        Such a hook may take a norm of an activation that is sharded, or feed it to the loss.
        """
        mesh = self._sharded.mesh
        if not self._compares or mesh.tp * mesh.sp == 1:
            return
        # Other ranks take part in the passes of `forward_backward` than in the script's own calls.
        in_passes = self._grad_sync.in_passes
        kinds = {kind for kind in self._passed if kind.in_passes}
        if not in_passes:
            kinds = self._passed & {self._kind_of_call()}
        hooks = self._sharded.user_hooks()
        has_new = any(not hooks <= self._passed_hooks[kind] for kind in kinds)
        if kinds and self._on_any_rank(self._caller_group(), has_new):
            self._passed -= kinds

    def _is_due(self) -> bool:
        return not self._is_running and self._kind_of_call() not in self._passed

    def _is_scheduled(self) -> bool:
        """Whether a pipeline's schedule makes this call, and not the script."""
        pipeline = self._sharded.context.pipeline
        return pipeline is not None and (pipeline.is_start_deferred or pipeline.is_running)

    def _are_stages_in_step(self) -> bool:
        """Whether all stages are in this call at once, as the check needs them to be."""
        pipeline = self._sharded.context.pipeline
        if pipeline is None or pipeline.is_start_deferred:
            return True
        return not (pipeline.is_running or self._framework.is_grad_enabled())

    def _before_call(self, forward: Callable[..., Any], call: Call) -> bool:
        """Checks if that is due. Returns whether the call needs `after_call`."""
        if self._is_running:
            return False
        self._guard.stop()
        self._refusal_after_call = None
        pipeline = self._sharded.context.pipeline
        is_training = self._framework.is_grad_enabled()
        if self._are_stages_in_step() and not (self._grad_sync.in_passes or self._is_scheduled()):
            self._notice_new_hooks()
        checks_now = self._are_stages_in_step() and self._is_due()
        # Sampling makes inputs differ only from the second call on, so each evaluation compares
        # them. Training is spared that wait after its first call.
        if not self._grad_sync.in_passes and (checks_now or not is_training):
            axes = ("sp", "tp") if self._is_scheduled() else ("pp", "sp", "tp")
            self._check_inputs_are_equal(_without_caches(forward, call), axes)
        if checks_now:
            self._check(forward, call)
        if pipeline:
            pipeline.start_deferred()
        for parameter, message in self._must_stay_frozen.items():
            if is_training and self._framework.requires_grad(parameter):
                raise TrainingError(message)
        is_guarded = is_training and self._guard.is_needed
        if is_guarded:
            self._guard.begin_call(call)
        return is_guarded or self._refusal_after_call is not None

    def _after_call(self, result: Any) -> Any:
        if self._refusal_after_call:
            raise TrainingError(self._refusal_after_call)
        return self._guard.end_call(result)

    def _refuse_side_output(self, message: str) -> None:
        """Refuses, during backward. A stage goes on, since the others would wait for it."""
        if not self._sharded.context.pipeline:
            raise TrainingError(message)
        # The review that ends the passes raises it on every rank.
        self._grad_sync.review.model.problem = message

    # Which ranks take part, and how they agree

    def _shares_weights(self) -> bool:
        """Whether data ranks need each other to run the model."""
        return self._sharded.mesh.ep > 1 or any(
            sharding.fsdp for sharding in self._sharded.shardings.values()
        )

    def _caller_group(self) -> Group:
        """Returns the ranks in this call. Outside `forward_backward`, a data rank may be alone."""
        if self._grad_sync.in_passes or self._shares_weights():
            return self._sharded.mesh.host_group()
        return self._sharded.mesh.host_group("pp", "sp", "tp")

    def _stage_group(self) -> Group:
        """Returns the ranks that run the same trials."""
        data_axes = ("dp", "sharding") if self._shares_weights() else ()
        return self._sharded.mesh.host_group(*data_axes, "sp", "tp")

    def _max_over(self, group: Group, own: float) -> float:
        return reduce_numbers(group, [own], "max")[0]

    def _on_any_rank(self, group: Group, is_true: bool) -> bool:
        return bool(self._max_over(group, is_true))

    def _check_same_layer(self, layer: int) -> None:
        """Raises if data ranks are at different layers: a gather would hang or mix weights."""
        if not self._shares_weights():
            return
        layers = self._all_gather_text(self._stage_group(), str(layer))
        if len(set(layers)) > 1:
            raise _Incomparable("the data ranks run different layers")

    def _all_gather_text(self, group: Group, own: str) -> list[str]:
        encoded = own.encode()
        length = int(self._max_over(group, len(encoded)))
        if not length or group.size == 1:
            return [own] * group.size
        padded = np.frombuffer(encoded.ljust(length), np.uint8)
        everyone = [np.empty_like(padded) for _ in range(group.size)]
        group.all_gather(everyone, padded)
        return [text.tobytes().decode().rstrip() for text in everyone]

    def _first_message(self, group: Group, own: str | None) -> str | None:
        """Returns the message of the first rank that has one."""
        return next(filter(None, self._all_gather_text(group, own or "")), None)

    # The checks

    def _check_inputs_are_equal(self, inputs: list[object], axes: tuple[str, ...]) -> None:
        framework = self._framework
        group = self._sharded.mesh.host_group(*axes)
        if group.size == 1:
            return
        checksum = 0.0
        squares = 0.0
        for tensor in tensors_in(framework, inputs):
            values = framework.finite(tensor)
            checksum += float((values * framework.noise(values, seed=0)).sum())
            squares += float(values.square().sum())
        # One all-reduce gives both the largest checksum and, negated, the least.
        own = [checksum, -checksum, squares]
        largest, negated_least, squares = reduce_numbers(group, own, "max")
        spread = largest + negated_least
        if spread > _INPUT_TOLERANCE * squares**0.5:
            raise TrainingError(
                "the ranks that share one copy of the model have called it on different inputs. "
                "Divide the data by job.mesh.data_rank and data_size, not by the rank, and seed "
                "what samples by data_rank too."
            )

    def _check(self, forward: Callable[..., Any], call: Call) -> None:
        sharded = self._sharded
        kind = self._kind_of_call()
        callers = self._caller_group()
        _, keywords = call
        needs_trials = self._compares and not sharded.is_tested(keywords)
        # Ranks may differ, as when only rank 0 has a hook.
        if self._on_any_rank(callers, needs_trials):
            log.debug("comparing the sharded model with the unsharded one on %s", sharded.mesh)
            trials = TrialRunner(sharded, forward, call, check_same_layer=self._check_same_layer)
            with self._sandbox():
                problem = self._find_problem(trials)
            problem = self._first_message(callers, problem)
            if problem and problem.startswith(_UNCHECKED) and not sharded.context.pipeline:
                self._refusal_after_call = problem
                return
            if problem:
                raise TrainingError(problem)
            self._prepare_guard(trials, callers)
            self._after_trials()
        self._passed.add(kind)
        self._passed_hooks[kind] |= sharded.user_hooks()

    def _prepare_guard(self, trials: TrialRunner, callers: Group) -> None:
        """Tells the guard where the trials have seen layers store tensors."""
        sharded = self._sharded
        guard = self._guard
        if sharded.context.pipeline:
            is_last = sharded.mesh.next_stage is None
            may_have_stored = bool(trials.stored_paths) or not trials.has_recorded
            earlier_stage_stores = self._on_any_rank(callers, may_have_stored and not is_last)
            if is_last and earlier_stage_stores:
                guard.misses_stages = True
        inside = (
            module for layer in sharded.layers.values() for _, module in layer.named_modules()
        )
        # Neither ep nor an earlier stage can make a part of what the loss gets.
        has_shards = (
            sharded.mesh.tp * sharded.mesh.sp > 1 or sharded.mesh.previous_stage is not None
        )
        kinds: set[type] = set(map(type, inside))
        if has_shards and any(map(may_store, kinds)):
            guard.checked_paths = trials.stored_paths | (guard.checked_paths or set())

    @contextlib.contextmanager
    def _sandbox(self) -> Iterator[None]:
        """Freezes the real parameters, lifts the experts' capacity, and restores all afterwards."""
        sharded = self._sharded
        framework = self._framework
        with contextlib.ExitStack() as undo:
            undo.callback(ObjectState(framework, {"model": sharded.model}).restore)
            for dispatcher in sharded.dispatchers:
                undo.callback(setattr, dispatcher, "capacity", dispatcher.capacity)
                dispatcher.capacity = None
            # A module may reach a parameter by another way than its table, as through a list.
            review = self._grad_sync.review
            leaves = [*sharded.shardings, *(review.other_leaves() if review else ())]
            for parameter in filter(framework.requires_grad, leaves):
                undo.callback(framework.set_requires_grad, parameter, True)
                framework.set_requires_grad(parameter, False)
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    def _find_problem(self, trials: TrialRunner) -> str | None:
        """Runs all the trials, and returns this stage's refusal, if it has one."""
        mesh = self._sharded.mesh
        # With only pp, the layers compute as they do unsharded.
        has_shards = mesh.tp * mesh.sp * mesh.ep > 1
        settings = None
        problem = None
        try:
            settings = self._record(trials, prefers_eval=has_shards)
        except _Incomparable as reason:
            problem = _unchecked("the model", reason) if has_shards else None
        # Every stage takes part in this, even one that could not run.
        left = self._left_by_earlier_stages(trials)
        if settings is None:
            return problem
        for layer in trials.layers:
            if left and self._reads(trials, layer, settings, left=left):
                return self._refusal(
                    f"{layer} reads a tensor that a layer of an earlier stage leaves in a dict or "
                    "a list among its arguments. Between stages only a layer's result passes. "
                    "Compute that tensor before the layers, or leave pp out of the mesh."
                )
        if not has_shards:
            return None
        # The empty name is for all that is around the layers.
        for unit in [*trials.layers, ""]:
            if problem := self._problem_in(trials, unit, settings):
                return problem
        return None

    def _left_by_earlier_stages(self, trials: TrialRunner) -> list[ArgumentEntry]:
        mesh = self._sharded.mesh
        texts = self._all_gather_text(mesh.host_group("pp"), json.dumps(trials.left_in_arguments))
        earlier = map(json.loads, texts[: mesh.coordinates["pp"]])
        return [ArgumentEntry(*left) for of_stage in earlier for left in of_stage]

    def _reads(
        self, trials: TrialRunner, layer: str, settings: TrialSettings, *, left: list[ArgumentEntry]
    ) -> bool:
        """Whether the layer reads an entry that an earlier stage has left in its arguments.

        No gradient would show it if the tensor is detached, or its layer is frozen.
        """
        try:
            is_unaffected = self._run_on_stage(partial(trials.is_unaffected, layer, settings, left))
        except _Incomparable:
            return True
        return self._on_any_rank(self._stage_group(), not is_unaffected)

    def _record(self, trials: TrialRunner, prefers_eval: bool) -> TrialSettings | None:
        """Returns the settings in which the unsharded model runs, or None if it has no input."""
        pipeline = self._sharded.context.pipeline
        received = pipeline.receive_activations() if pipeline else []

        candidates = [
            TrialSettings(upcast=upcast, is_eval=is_eval)
            for upcast in (True, False)
            for is_eval in (prefers_eval, not prefers_eval)
        ]
        if not received and self._sharded.mesh.previous_stage is not None:
            # An earlier stage that could not run sends nothing, and says why itself.
            candidates = []
        chosen = None
        failure = None
        output = []
        for settings in candidates:
            try:
                output = self._run_on_stage(partial(trials.record, settings, received))
            except _Incomparable as reason:
                failure = reason
            else:
                chosen = settings
                break
        if pipeline and self._sharded.mesh.next_stage is not None:
            pipeline.send_to_next_stage(output)
        if chosen is None and failure:
            raise failure
        return chosen

    def _problem_in(self, trials: TrialRunner, unit: str, settings: TrialSettings) -> str | None:
        """Compares one unit, and takes its randomness away step by step if it has any.

        The ranks draw other random numbers than the unsharded model does.
        """
        for is_eval in (False, True):
            try:
                return self._compare(trials, unit, replace(settings, is_eval=is_eval))
            except _Incomparable as reason:
                log.debug("%s cannot be compared as it is: %s", unit or "the model", reason)
        try:
            fixed = replace(settings, is_eval=False, fixes_random=True)
            problem = self._compare(trials, unit, fixed)
        except _Incomparable as reason:
            return _unchecked(unit or "the model around its layers", reason)
        if not problem:
            return None
        return f"{problem} Its random numbers may be the cause. {_HOW_TO_SKIP}"

    def _compare(self, trials: TrialRunner, unit: str, settings: TrialSettings) -> str | None:
        """Runs a unit both ways, and returns the same verdict on all the ranks of a stage."""
        stage = self._stage_group()
        attempt = 0
        while True:
            is_last = attempt == _ATTEMPTS - 1
            settings = replace(settings, attempt=attempt, traces=is_last)
            expected = TrialResult()
            found = TrialResult()
            self._run_on_stage(partial(trials.run, unit, settings, expected))
            error = _error_of(partial(trials.run, unit, replace(settings, is_sharded=True), found))
            if self._on_any_rank(stage, _is_out_of_memory(error)):
                raise _Incomparable("there is too little memory")
            problem = self._first_message(stage, self._describe(error, unit, found))
            if problem:
                return problem

            compared = Comparison(
                self._sharded, unit, expected=expected, found=found, is_upcast=settings.upcast
            )
            sharded_results = compared.sharded_results() - trials.sharded_results
            if self._on_any_rank(stage, bool(sharded_results)):
                # Those are only shards, so repeat the attempt with no gradient from them.
                trials.sharded_results |= sharded_results
                self._guard.sharded_paths |= sharded_results
                continue
            in_results = compared.problem_with_results()
            in_gradients = compared.problems_with_gradients()
            differs = bool(in_results or in_gradients)
            if is_last or not self._on_any_rank(stage, differs):
                break
            if self._on_any_rank(stage, expected.has_drawn):
                raise _Incomparable("it draws random numbers")
            attempt += 1

        self._note_sharded_side_outputs(compared)
        in_trained = self._set_aside_frozen(trials, in_gradients)
        problem = in_results or next(iter(in_trained), None)
        if problem:
            return self._first_message(stage, self._refusal(problem))
        return self._first_message(stage, problem_with_hooks(compared.sharded_hooks()))

    def _note_sharded_side_outputs(self, compared: Comparison) -> None:
        """Tells the guard which of the tensors that a unit stores are only this rank's shard."""
        replicas = self._sharded.mesh.host_group("sp", "tp")
        texts = self._all_gather_text(replicas, json.dumps(compared.side_output_sizes()))
        sizes = [json.loads(text) for text in texts]
        self._guard.sharded_paths |= comparison.sharded_side_outputs(sizes)

    def _set_aside_frozen(self, trials: TrialRunner, problems: dict[str, str]) -> list[str]:
        """Keeps a frozen parameter's problem for when it is thawed, and returns the others."""
        others = dict(problems)
        for parameter, sharding in self._sharded.shardings.items():
            if sharding.name in others and not trials.trains(sharding.name):
                self._must_stay_frozen[parameter] = self._refusal(others.pop(sharding.name))
        return list(others.values())

    def _run_on_stage(self, run_unsharded: Callable[[], _Result]) -> _Result:
        """Runs an unsharded trial. Raises `_Incomparable` on all of a stage if any rank fails."""
        results: list[_Result] = []
        error = _error_of(lambda: results.append(run_unsharded()))
        own_reason = None
        if error is not None:
            quoted = str(error)[: comparison.QUOTED_ERROR_LENGTH]
            own_reason = f"it raises {type(error).__name__} when unsharded: {quoted}"
        reason = self._first_message(self._stage_group(), own_reason)
        if reason:
            raise _Incomparable(reason)
        return results[0]

    def _describe(self, error: Exception | None, unit: str, outcome: TrialResult) -> str | None:
        if error is None:
            return None
        if isinstance(error, TrainingError):
            return str(error)
        name = outcome.running[-1] if outcome.running else unit
        return self._refusal(comparison.problem_with_error(self._sharded, name, error))

    def _refusal(self, problem: str) -> str:
        return f"the plan does not fit the model on {self._sharded.mesh}: {problem}"


def _unchecked(what: str, reason: _Incomparable) -> str:
    return f"{_UNCHECKED} for {what}, since {str(reason).rstrip('.')}. {_HOW_TO_SKIP}"


def _is_out_of_memory(error: Exception | None) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def _error_of(run: Callable[[], object]) -> Exception | None:
    """Returns what the script's model raises. A failed collective is not its fault, and passes."""
    try:
        run()
    except CollectiveError:
        raise
    except Exception as error:
        log.debug("a trial of the plan has failed", exc_info=True)
        return error
    return None


def _without_caches(forward: Callable[..., Any], call: Call) -> list[object]:
    """Returns the arguments that all ranks must share. A cache has only one rank's heads."""
    arguments, keywords = call
    names = itertools.chain(inspect.signature(forward).parameters, itertools.repeat(""))
    named = [*zip(names, arguments, strict=False), *keywords.items()]
    return [value for name, value in named if not _CACHE.search(name)]
