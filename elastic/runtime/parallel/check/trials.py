"""Runs one layer of a sharded model, or all that is around its layers, sharded and unsharded.

A trial runs the live modules, with copies in place of their weights and buffers. Unsharded, they
get their own `forward` back, and whole weights. Everything is put back afterwards.
"""

import contextlib
import gc
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from elastic.collectives.group import Tensor
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.parallel.check import side_outputs
from elastic.runtime.parallel.check.checked_model import CheckedModel
from elastic.runtime.parallel.check.object_state import Location, ObjectState
from elastic.runtime.parallel.framework import Call, tensors_in
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.plan import Module

# For a weight that starts at zero, as an adapter's does, and would hide all that comes before it.
_STD_FOR_ZEROS = 0.05
# Relative. It moves a later attempt away from the ties that rounding may have broken differently.
_JITTER = 0.01


@dataclass(frozen=True)
class TrialSettings:
    """How one trial runs."""

    is_sharded: bool = False
    # Whether all is in float32 or wider, and not as the script has it.
    upcast: bool = True
    # Eval mode is the usual way to turn dropout off.
    is_eval: bool = False
    # Whether the framework's random operators give constants, and its dropout drops nothing.
    fixes_random: bool = False
    attempt: int = 0
    # Whether to keep the result of every module, to name the first that differs.
    traces: bool = False


@dataclass
class TrialResult:
    """What one trial has computed, filled in as it runs."""

    results: list[Tensor] = field(default_factory=list)
    # By the name of a parameter, or a description of an input.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    side_outputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    # The modules that have returned, in order, each with its first tensor.
    trace: list[tuple[str, Tensor]] = field(default_factory=list)
    # The modules that have been called and have not returned, the innermost last.
    running: list[str] = field(default_factory=list)
    has_drawn: bool = False
    # By a module's name, the shapes of its inputs and of its first result.
    shapes: dict[str, list[list[list[int]]]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Recorded:
    """One call of a layer in the unsharded model."""

    call: Call
    result: Any
    # Of arguments that the layer changes, such as a cache.
    state: ObjectState


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """Frees each trial's graph as soon as the trial ends.

    torch's walk through a container leaves cycles, which would keep each layer's graph alive.

    With the collector paused they stay in the youngest generation, which is quick to collect.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


class TrialRunner:
    """Runs the trials for one call of the model: first `record`, then `run` for each unit."""

    def __init__(
        self,
        sharded: CheckedModel,
        forward: Callable[..., Any],
        call: Call,
        *,
        check_same_layer: Callable[[int], None],
    ) -> None:
        """`check_same_layer` raises unless the ranks that share weights pass it one number."""
        self._sharded = sharded
        self._check_same_layer = check_same_layer
        self._framework = sharded.framework
        self._forward = forward
        arguments, keywords = call
        self._call = (arguments, sharded.framework.plain_keywords(sharded.model, keywords))
        self._trains = {
            sharding.name: sharded.framework.requires_grad(parameter)
            for parameter, sharding in sharded.shardings.items()
        }
        self._recorded: dict[str, list[_Recorded]] = {}
        # What the previous stage has handed on. Empty on the first.
        self._received: list[Tensor] = []
        # Paths of the results that are only a part in the sharded model, and cannot be compared.
        self.sharded_results: set[str] = set()
        # Where the layers have left tensors beside their results.
        self.stored_paths: set[str] = set()
        self.left_in_arguments: list[side_outputs.ArgumentEntry] = []
        self.has_recorded = False

    @property
    def layers(self) -> list[str]:
        """The names of the layers that have run."""
        return list(self._recorded)

    def trains(self, name: str) -> bool:
        """Whether the script trains that parameter."""
        return self._trains.get(name, True)

    @_collecting_garbage()
    def record(self, settings: TrialSettings, received: list[Tensor]) -> Any:
        """Runs the unsharded model, records each layer's call, and returns the output."""
        framework = self._framework
        self._recorded = {}
        self._received = received
        call = self._copy(self._call, settings)

        def note_stored(location: Location, tensor: Tensor) -> Tensor:
            self.stored_paths.add(location.path)
            left = side_outputs.in_argument(location, self._sharded.layers, tensor)
            if left and left not in self.left_in_arguments:
                self.left_in_arguments.append(left)
            return tensor

        with self._installed("", settings, call, as_in_training=True):
            for name, layer in self._sharded.layers.items():
                layer.__dict__["forward"] = partial(
                    self._record_layer, name, layer.forward, settings
                )
            with (
                side_outputs.watching(framework, self._sharded.layers, note_stored),
                self._on_stage(self._copy(received, settings)),
            ):
                output = self._forward(*call[0], **call[1])
        self._check_same_layer(len(self._sharded.layers))
        self.has_recorded = True
        return output

    @_collecting_garbage()
    def run(self, unit: str, settings: TrialSettings, trial: TrialResult) -> None:
        """Runs a unit forward, and backward if gradients are on. `trial` tells how far it got."""
        inputs: dict[str, Tensor] = {}
        if unit:
            recorded = self._recorded[unit][0]
            recorded.state.restore()
            call = self._with_leaves(recorded.call, settings, where=f"of {unit}", leaves=inputs)
        else:
            call = self._copy(self._call, settings)
        with self._installed(unit, settings, call) as weights:
            self._add_tracing(unit, settings, trial)
            # The generators give these numbers after the pass too, unless it has drawn any.
            with self._framework.seeded(0), host_seeded(0):
                first_draws = self._draw()
            with contextlib.ExitStack() as stack:
                if settings.fixes_random:
                    stack.enter_context(self._framework.fixed_random_operators())
                if unit:
                    self._run_layer(unit, call, settings=settings, trial=trial)
                else:
                    around = self._run_around(inputs, call, settings=settings, trial=trial)
                    stack.enter_context(around)
                trial.has_drawn = not settings.fixes_random and self._draw() != first_draws
                self._backward(unit, trial.results)
        self.stored_paths.update(trial.side_outputs)
        trial.results = [result.detach() for result in trial.results]
        if self._framework.is_grad_enabled():
            for sharding, leaf in weights.items():
                trial.gradients[sharding.name] = self._reduced(leaf, sharding, settings)
            for name, leaf in inputs.items():
                trial.gradients[name] = self._reduced(leaf, None, settings)

    @_collecting_garbage()
    def is_unaffected(
        self, layer: str, settings: TrialSettings, left: list[side_outputs.ArgumentEntry]
    ) -> bool:
        """Whether the layer gives no NaN when its arguments hold NaN in those places."""
        recorded = self._recorded[layer][0]
        recorded.state.restore()
        call = self._copy(recorded.call, settings)
        if not side_outputs.fill_with_nan(self._framework, call, left):
            return True
        with self._installed(layer, settings, call):
            result = self._sharded.layers[layer].forward(*call[0], **call[1])
        usual = tensors_in(self._framework, recorded.result)[0]
        if usual.isnan().any():
            # It gives NaN anyway, which shows nothing.
            return True
        found = tensors_in(self._framework, result)[0]
        return not found.isnan().any()

    # The two kinds of unit

    def _run_layer(
        self, name: str, call: Call, *, settings: TrialSettings, trial: TrialResult
    ) -> None:
        """Runs one layer forward, on this rank's tokens if sp shards them."""
        framework = self._framework
        layer = self._sharded.layers[name]
        sp = self._sharded.context.sp if settings.is_sharded else None
        if sp:
            whole = tensors_in(framework, call)[0]
            sp.check_length(whole.shape[1])
            own = sp.local_shard(whole, 1).contiguous()
            call = framework.map_tensors(lambda given: own if given is whole else given, call)
        state = side_outputs.state_before_call(framework, layer, call, name=name)
        result = layer.forward(*call[0], **call[1])
        state.replace_new_tensors(partial(_note_side_output, trial))
        trial.results = tensors_in(framework, result)
        if sp and trial.results:
            trial.results[0] = sp.gather(trial.results[0], 1, whole.shape[1])

    @contextlib.contextmanager
    def _run_around(
        self, inputs: dict[str, Tensor], call: Call, *, settings: TrialSettings, trial: TrialResult
    ) -> Iterator[None]:
        """Runs the model forward with its layers replayed, and then yields for backward.

        Each layer returns its recorded result, and its input counts as a result of the trial.
        """
        framework = self._framework
        sharded = self._sharded
        sp = sharded.context.sp if settings.is_sharded else None
        given_to_layers: list[Tensor] = []

        def replay(name: str, calls: Iterator[int], /, *arguments: Any, **keywords: Any) -> Any:
            # Activation checkpointing calls it again.
            number = next(calls) % len(self._recorded[name])
            recorded = self._recorded[name][number]
            # A copy, so that under a reentrant checkpoint neither trial has a graph behind it.
            tensors = tensors_in(framework, (arguments, keywords))
            given = [tensors[0].clone()] if tensors else []
            result = self._with_leaves(
                recorded.result, settings, where=f"after {name}/{number}", leaves=inputs
            )
            if sp:
                given = [sp.gather(given[0], 1, result.shape[1])]
                result = sp.local_shard(result, 1).contiguous()
            given_to_layers.extend(given)
            return self._depending_on((arguments, keywords), result)

        for name, layer in sharded.layers.items():
            layer.__dict__["forward"] = partial(replay, name, itertools.count())
        # With a gradient, as in training, or a reentrant checkpoint around an earlier layer fails.
        received = self._with_leaves(self._received[:1], settings, where="received", leaves={})
        if sp and received:
            received = [sp.local_shard(received[0], 1).contiguous()]
        note = partial(_note_side_output, trial)
        state = side_outputs.state_before_call(framework, sharded.model, call, name="")
        with self._on_stage(received):
            with side_outputs.watching(framework, sharded.layers, note):
                result = self._forward(*call[0], **call[1])
            state.replace_new_tensors(note)
            # An earlier stage gives only what its last layer has given.
            is_last_stage = sharded.mesh.next_stage is None
            results = self._results_in(result, settings) if is_last_stage else []
            trial.results = results + given_to_layers
        with self._on_stage(received), contextlib.ExitStack() as in_backward:
            pipeline = sharded.context.pipeline
            if pipeline and received:
                in_backward.enter_context(pipeline.stage.in_backward(received[0]))
            yield

    def _results_in(self, output: Any, settings: TrialSettings) -> list[Tensor]:
        """Returns the tensors to compare. If the logits stay sharded, that is the loss or them."""
        context = self._sharded.context
        if context.gathers_outputs:
            return tensors_in(self._framework, output)
        if isinstance(output, Mapping) and output.get("loss") is not None:
            output = output["loss"]
        result = tensors_in(self._framework, output)[0]
        if not settings.is_sharded:
            return [result]
        # Logits are [batch, tokens, vocabulary].
        is_loss = result.ndim < 3
        return [self._mean_over_sp(result) if is_loss else self._whole_logits(result)]

    def _mean_over_sp(self, loss: Tensor) -> Tensor:
        sp = self._sharded.context.sp
        return sp.fan_out(sp.sum(loss)) / sp.size if sp else loss

    def _whole_logits(self, logits: Tensor) -> Tensor:
        context = self._sharded.context
        if context.tp and context.vocabulary:
            logits = context.tp.gather(logits, -1, context.vocabulary)
        if context.sp:
            own_tokens = self._framework.doubles([float(logits.shape[1])])
            (tokens,) = context.sp.sum(own_tokens).tolist()
            logits = context.sp.gather(logits, 1, int(tokens))
        return logits

    @_collecting_garbage()
    def _record_layer(
        self,
        name: str,
        forward: Callable[..., Any],
        settings: TrialSettings,
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Runs a layer unsharded in place of its `forward`, and records the call."""
        self._check_same_layer(list(self._sharded.layers).index(name))
        call = self._copy((arguments, keywords), settings)
        state = ObjectState(self._framework, {"": call})
        # Only the tables are put back, since the model may go on to read what the layer stores.
        with self._with_copies(name, settings, as_in_training=True):
            result = self._copy(forward(*arguments, **keywords), settings)
        self._recorded.setdefault(name, []).append(_Recorded(call, result, state))
        return self._framework.map_tensors(lambda tensor: tensor.clone(), result)

    # Weights

    @contextlib.contextmanager
    def _installed(
        self, unit: str, settings: TrialSettings, call: Call, *, as_in_training: bool = False
    ) -> Iterator[dict[ParamSharding, Tensor]]:
        """Sets a unit up for a trial, and yields the leaves that replace its parameters' shards."""
        framework = self._framework
        sharded = self._sharded
        top = sharded.layers[unit] if unit else sharded.model
        state = ObjectState(framework, {"module": top, "call": call})
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(sharded.context.end_region)
            afterwards.callback(state.restore)
            for _, module in top.named_modules():
                framework.prepare_for_trial(module)
                sharded.fsdp_changes.undo(module, afterwards)
                if not settings.is_sharded:
                    sharded.changes.undo(module, afterwards)
                if settings.is_eval and not framework.needs_its_mode(module):
                    module.__dict__["training"] = False
            with (
                self._with_copies(unit, settings, as_in_training) as weights,
                framework.isolated(autocasts=not settings.upcast),
                framework.seeded(0),
                host_seeded(0),
            ):
                yield weights

    @contextlib.contextmanager
    def _with_copies(
        self, unit: str, settings: TrialSettings, as_in_training: bool
    ) -> Iterator[dict[ParamSharding, Tensor]]:
        """Puts copies in place of a unit's weights and buffers, and yields their leaves.

        With `as_in_training`, a frozen parameter's copy gets no gradient either.
        """
        framework = self._framework
        leaves: dict[ParamSharding, Tensor] = {}

        def copy_of(original: Tensor, sharding: ParamSharding | None) -> Tensor:
            if sharding is None:
                return framework.copy(original, upcast=settings.upcast)
            trains = self.trains(sharding.name) or not as_in_training
            leaf = self._leaf_for(sharding, settings, trains)
            leaves[sharding] = leaf
            if settings.is_sharded:
                return framework.like_parameter(leaf, sharding.number)
            return sharding.whole(leaf)

        # By the original's id, so that tied weights stay tied.
        copies: dict[int, Tensor] = {}
        replaced = []
        for table, key, sharding in self._sharded.tensors_of(unit):
            original = table[key]
            if id(original) not in copies:
                copies[id(original)] = copy_of(original, sharding)
            _copy_attributes(original, copies[id(original)])
            replaced.append((table, key, original))
            table[key] = copies[id(original)]
        # A recurrent layer also keeps its weights in a list, for its fused kernel.
        for module in self._sharded.modules_of(unit).values():
            attributes: dict[str, Any] = module.__dict__
            for key, listed in list(attributes.items()):
                if type(listed) is list and listed and id(listed[0]) in copies:
                    replaced.append((attributes, key, listed))
                    attributes[key] = [copies.get(id(item), item) for item in listed]
        try:
            yield leaves
        finally:
            for table, key, original in replaced:
                table[key] = original

    def _leaf_for(
        self, sharding: ParamSharding, settings: TrialSettings, requires_grad: bool
    ) -> Tensor:
        """Returns a copy of this rank's shard, with noise for zeros, and jitter on a retry."""
        framework = self._framework
        shard = framework.local(self._sharded.parameters[sharding])
        values = framework.copy(sharding.gather_fsdp(shard), upcast=settings.upcast)
        if values.is_floating_point():
            places = [self._sharded.mesh.coordinates[axis] for axis in sharding.sharded_axes]
            seed = derive_seed(settings.attempt, sharding.number, *places)
            if self.trains(sharding.name) and self._is_all_zero(values):
                values = framework.noise(values, seed) * _STD_FOR_ZEROS
            elif settings.attempt:
                values = values + values * framework.noise(values, seed) * _JITTER
        return framework.copy(values, upcast=False, requires_grad=requires_grad)

    def _is_all_zero(self, values: Tensor) -> bool:
        return float(self._framework.finite(values).abs().sum()) == 0

    # Inputs and gradients

    def _copy(self, value: Any, settings: TrialSettings) -> Any:
        """Copies the value's tensors, with no history. One that is there twice stays one."""
        framework = self._framework
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                trains = framework.requires_grad(tensor)
                leaf = framework.copy(tensor, upcast=settings.upcast, requires_grad=trains)
                # A module may work in place, which a leaf forbids.
                copies[id(tensor)] = leaf.clone() if trains else leaf
            return copies[id(tensor)]

        return framework.map_tensors(copy, value)

    def _with_leaves(
        self, value: Any, settings: TrialSettings, *, where: str, leaves: dict[str, Tensor]
    ) -> Any:
        """Copies the value, and adds to `leaves` the tensors whose gradients are to be compared."""
        framework = self._framework
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) in copies:
                return copies[id(tensor)]
            position = len(copies)
            # The first is the hidden state, whose gradient is compared even in a frozen model.
            trains = position == 0 or framework.requires_grad(tensor)
            leaf = framework.copy(tensor, upcast=settings.upcast, requires_grad=trains)
            # A module with the role headwise may have made another. Its gradient is then rightly
            # a partial sum.
            may_be_partial = position > 0 and self._sharded.has_headwise_outside_layers
            if framework.requires_grad(leaf) and not may_be_partial:
                leaf = leaves.setdefault(f"input {position} {where}", leaf)
            copies[id(tensor)] = leaf.clone()
            return copies[id(tensor)]

        return framework.map_tensors(copy, value)

    def _depending_on(self, call: Call, result: Any) -> Any:
        """Ties the result to the call's inputs: Paddle's `recompute` needs a gradient for each."""
        framework = self._framework
        trained = filter(framework.requires_grad, tensors_in(framework, call))
        zero = sum(tensor.sum() * 0 for tensor in trained)
        return framework.map_tensors(
            lambda tensor: tensor + zero if framework.requires_grad(tensor) else tensor, result
        )

    def _backward(self, unit: str, results: list[Tensor]) -> None:
        """Runs backward from random gradients of the results, the same in every trial."""
        framework = self._framework
        loss = None
        for index, result in enumerate(results):
            has_gradient = framework.requires_grad(result) and result.is_floating_point()
            if not has_gradient or side_outputs.result_path(unit, index) in self.sharded_results:
                continue
            gradient = framework.copy(framework.noise(result, index), upcast=True)
            term = (gradient.flatten() * result.flatten()).sum().double()
            loss = term if loss is None else loss + term
        if loss is not None and framework.is_grad_enabled():
            loss.backward()

    def _reduced(
        self, leaf: Tensor, sharding: ParamSharding | None, settings: TrialSettings
    ) -> Tensor:
        """Returns the leaf's gradient, reduced over sp and tp as in training."""
        gradient = self._framework.gradient_of(leaf)
        if not (settings.is_sharded and gradient.is_floating_point()):
            return gradient
        sp = self._sharded.context.sp
        tp = self._sharded.context.tp
        if sp:
            gradient = sp.sum(gradient) / sp.size
        if not tp or (sharding and sharding.tp_split):
            return gradient
        if sharding and sharding.is_headwise:
            # Each rank has the term of its own heads.
            return tp.sum(gradient)
        return tp.sum(gradient) / tp.size

    def _draw(self) -> tuple[float, ...]:
        return self._framework.draw(), random.random(), np.random.random()

    def _on_stage(self, received: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        pipeline = self._sharded.context.pipeline
        return pipeline.running(received) if pipeline else contextlib.nullcontext()

    def _add_tracing(self, unit: str, settings: TrialSettings, trial: TrialResult) -> None:
        """Adds hooks that note each module's call. They go when the state is restored."""

        def enter(name: str, *_: object) -> None:
            trial.running.append(name)

        def leave(name: str, module: Module, arguments: Any, result: Any) -> None:
            trial.running.pop()
            sides = tensors_in(self._framework, arguments), tensors_in(self._framework, result)[:1]
            trial.shapes[name] = [[list(tensor.shape) for tensor in side] for side in sides]
            if settings.traces:
                first = tensors_in(self._framework, result)[:1]
                trial.trace.extend((name, tensor.detach().clone()) for tensor in first)

        for name, module in self._sharded.modules_of(unit).items():
            if name != unit:
                module.register_forward_pre_hook(partial(enter, name), prepend=True)
                module.register_forward_hook(partial(leave, name))


def _copy_attributes(original: Tensor, copy: Tensor) -> None:
    """Copies the attributes that the script has put on a tensor, which `forward` may read."""
    for key, value in list(vars(original).items()):
        if not (key.startswith("_") or hasattr(type(copy), key)):
            setattr(copy, key, value)


def _note_side_output(trial: TrialResult, location: Location, tensor: Tensor) -> Tensor:
    trial.side_outputs[location.path].append(tensor.detach())
    return tensor
