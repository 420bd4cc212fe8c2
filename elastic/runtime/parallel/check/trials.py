"""Running one layer of a cut model, or all that is around its layers, both cut and uncut.

A trial runs the live modules, with copies in place of their weights and buffers. Uncut, they get
their own `forward` back, and whole weights. Everything is put back afterwards.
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
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.parallel.check import side_outputs
from elastic.runtime.parallel.check.cut_model import CutModel
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.parallel.framework import tensors_in
from elastic.runtime.parallel.parts import Part
from elastic.runtime.parallel.plan import Module

Call = tuple[tuple[Any, ...], dict[str, Any]]

# For a weight that starts at zero, as an adapter's does, and would hide all that comes before it.
_STD_FOR_ZEROS = 0.05
# Relative. It moves a later attempt away from the ties that rounding may have broken differently.
_JITTER = 0.01


@dataclass(frozen=True)
class Settings:
    is_cut: bool = False
    # Whether all is in float32 or wider, and not as the script has it.
    widens: bool = True
    # Eval mode is the usual way to turn dropout off.
    is_eval: bool = False
    # Whether the framework's random operators give constants, and its dropout drops nothing.
    fixes_random: bool = False
    attempt: int = 0
    # Whether to keep the result of every module, to name the first that differs.
    traces: bool = False


@dataclass
class Outcome:
    results: list[Tensor] = field(default_factory=list)
    # By the name of a parameter, or a description of an input.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    side_outputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    # The modules that have returned, in order, each with its first tensor.
    trace: list[tuple[str, Tensor]] = field(default_factory=list)
    # The modules that have been called and have not returned, the innermost last.
    running: list[str] = field(default_factory=list)
    has_drawn: bool = False


@dataclass(frozen=True)
class _Recorded:
    """One call of a layer in the uncut model."""

    call: Call
    result: Any
    # Of arguments that the layer changes, such as a cache.
    state: ObjectState


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """torch's walk through a container leaves cycles, which would keep each layer's graph alive.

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


class Trials:
    def __init__(
        self,
        cut: CutModel,
        forward: Callable[..., Any],
        call: Call,
        keep_in_step: Callable[[int], None],
    ) -> None:
        """`keep_in_step` raises unless the ranks that share weights give it the same number."""
        self._cut = cut
        self._keep_in_step = keep_in_step
        self._framework = cut.framework
        self._forward = forward
        self._call = call[0], cut.framework.plain_keywords(cut.model, call[1])
        self._trains = {
            part.name: cut.framework.requires_grad(parameter)
            for parameter, part in cut.parts.items()
        }
        self._recorded: dict[str, list[_Recorded]] = {}
        # What the previous stage has handed on. Empty on the first.
        self._received: list[Tensor] = []
        # Paths of the results that are only a part in the cut model, and cannot be compared.
        self.cut_results: set[str] = set()
        # Where the layers have left tensors beside their results.
        self.stored_paths: set[str] = set()
        self.left_in_arguments: list[side_outputs.InArgument] = []
        self.has_recorded = False

    @property
    def units(self) -> list[str]:
        """The layers that have run, and then the empty name, for all that is around them."""
        return [*self._recorded, ""]

    def trains(self, name: str) -> bool:
        return self._trains.get(name, True)

    @_collecting_garbage()
    def record(self, settings: Settings, received: list[Tensor]) -> Any:
        """Runs the uncut model, notes what each layer gets and gives, and returns the output."""
        framework = self._framework
        self._recorded = {}
        self._received = received
        call = self._copy(self._call, settings)

        def note_stored(path: str, tensor: Tensor) -> Tensor:
            self.stored_paths.add(path)
            left = side_outputs.in_argument(path, self._cut.layers, tensor)
            if left and left not in self.left_in_arguments:
                self.left_in_arguments.append(left)
            return tensor

        with self._installed("", settings, call, as_in_training=True):
            for name, layer in self._cut.layers.items():
                layer.__dict__["forward"] = partial(
                    self._record_layer, name, layer.forward, settings
                )
            with (
                side_outputs.watching(framework, self._cut.layers, note_stored),
                self._on_stage(self._copy(received, settings)),
            ):
                output = self._forward(*call[0], **call[1])
        self._keep_in_step(len(self._cut.layers))
        self.has_recorded = True
        return output

    @_collecting_garbage()
    def run(self, unit: str, settings: Settings, outcome: Outcome) -> None:
        """Forward, and backward if gradients are on. `outcome` tells how far it got."""
        inputs: dict[str, Tensor] = {}
        if unit:
            recorded = self._recorded[unit][0]
            recorded.state.restore()
            call = self._with_leaves(recorded.call, f"of {unit}", inputs, settings)
        else:
            call = self._copy(self._call, settings)
        with self._installed(unit, settings, call) as weights:
            self._add_tracing(unit, settings, outcome)
            with self._framework.seeded(0), _python_generators_seeded():
                first_draws = self._draw()
            run = partial(self._run_layer, unit) if unit else partial(self._run_around, inputs)
            fixed = self._framework.fixed_random_operators if settings.fixes_random else None
            with (fixed or contextlib.nullcontext)(), run(call, settings, outcome):
                outcome.has_drawn = not fixed and self._draw() != first_draws
                self._backward(unit, outcome.results)
        self.stored_paths.update(outcome.side_outputs)
        outcome.results = [result.detach() for result in outcome.results]
        if self._framework.is_grad_enabled():
            for part, leaf in weights.items():
                outcome.gradients[part.name] = self._reduced(leaf, part, settings)
            for name, leaf in inputs.items():
                outcome.gradients[name] = self._reduced(leaf, None, settings)

    @_collecting_garbage()
    def is_unaffected(
        self, layer: str, settings: Settings, left: list[side_outputs.InArgument]
    ) -> bool:
        """Whether the layer gives no NaN when its arguments hold NaN in those places."""
        recorded = self._recorded[layer][0]
        recorded.state.restore()
        call = self._copy(recorded.call, settings)
        if not side_outputs.fill_with_nan(self._framework, call, left):
            return True
        with self._installed(layer, settings, call):
            result = self._cut.layers[layer].forward(*call[0], **call[1])
        found = tensors_in(self._framework, result)[0]
        usual = tensors_in(self._framework, recorded.result)[0]
        return bool(usual.isnan().any()) or not found.isnan().any()

    # The two kinds of unit

    @contextlib.contextmanager
    def _run_layer(
        self, name: str, call: Call, settings: Settings, outcome: Outcome
    ) -> Iterator[None]:
        framework = self._framework
        layer = self._cut.layers[name]
        sp = self._cut.cuts.sp if settings.is_cut else None
        if sp:
            whole = tensors_in(framework, call)[0]
            sp.check_length(whole.shape[1])
            own = sp.own_part(whole, 1).contiguous()
            call = framework.map_tensors(lambda given: own if given is whole else given, call)
        state = side_outputs.state_before_call(framework, name, layer, call)
        result = layer.forward(*call[0], **call[1])
        state.replace_new_tensors(partial(_note_side_output, outcome))
        outcome.results = tensors_in(framework, result)
        if sp and outcome.results:
            outcome.results[0] = sp.gather(outcome.results[0], 1, whole.shape[1])
        yield

    @contextlib.contextmanager
    def _run_around(
        self, inputs: dict[str, Tensor], call: Call, settings: Settings, outcome: Outcome
    ) -> Iterator[None]:
        """Each layer gives its recorded result, and what it gets counts as a result."""
        framework = self._framework
        cut = self._cut
        sp = cut.cuts.sp if settings.is_cut else None
        given_to_layers: list[Tensor] = []

        def replay(name: str, calls: Iterator[int], /, *arguments: Any, **keywords: Any) -> Any:
            # Activation checkpointing calls it again.
            number = next(calls) % len(self._recorded[name])
            recorded = self._recorded[name][number]
            # A copy, so that under a reentrant checkpoint neither trial has a graph behind it.
            given = [first.clone() for first in tensors_in(framework, (arguments, keywords))[:1]]
            result = self._with_leaves(recorded.result, f"after {name}/{number}", inputs, settings)
            if sp:
                given = [sp.gather(given[0], 1, result.shape[1])]
                result = sp.own_part(result, 1).contiguous()
            given_to_layers.extend(given)
            return self._depending_on((arguments, keywords), result)

        for name, layer in cut.layers.items():
            layer.__dict__["forward"] = partial(replay, name, itertools.count())
        # With a gradient, as in training, or a reentrant checkpoint around an earlier layer fails.
        received = self._with_leaves(self._received[:1], "received", {}, settings)
        if sp and received:
            received = [sp.own_part(received[0], 1).contiguous()]
        note = partial(_note_side_output, outcome)
        state = side_outputs.state_before_call(framework, "", cut.model, call)
        with self._on_stage(received):
            with side_outputs.watching(framework, cut.layers, note):
                result = self._forward(*call[0], **call[1])
            state.replace_new_tensors(note)
            # An earlier stage gives only what its last layer has given.
            results = self._results_in(result, settings) if cut.mesh.next_stage is None else []
            outcome.results = results + given_to_layers
        with self._on_stage(received), contextlib.ExitStack() as in_backward:
            if received:
                in_backward.enter_context(cut.cuts.pipeline.stage.in_backward(received[0]))
            yield

    def _results_in(self, output: Any, settings: Settings) -> list[Tensor]:
        """Where the logits stay cut, only the loss is read, or else the logits for it."""
        cuts = self._cut.cuts
        if cuts.gathers_outputs:
            return tensors_in(self._framework, output)
        if isinstance(output, Mapping) and output.get("loss") is not None:
            output = output["loss"]
        result = tensors_in(self._framework, output)[0]
        if settings.is_cut and result.ndim < 3:
            return [cuts.sp.fan_out(cuts.sp.sum(result)) / cuts.sp.size if cuts.sp else result]
        if settings.is_cut and cuts.tp and cuts.vocabulary:
            result = cuts.tp.gather(result, -1, cuts.vocabulary)
        if settings.is_cut and cuts.sp:
            tokens = cuts.sp.sum(self._framework.doubles([float(result.shape[1])]))
            result = cuts.sp.gather(result, 1, int(tokens.tolist()[0]))
        return [result]

    @_collecting_garbage()
    def _record_layer(
        self,
        name: str,
        forward: Callable[..., Any],
        settings: Settings,
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        self._keep_in_step(list(self._cut.layers).index(name))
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
        self, unit: str, settings: Settings, call: Call, as_in_training: bool = False
    ) -> Iterator[dict[Part, Tensor]]:
        """Yields the leaves that stand for this rank's parts of the unit's parameters."""
        framework = self._framework
        cut = self._cut
        top = cut.layers[unit] if unit else cut.model
        state = ObjectState(framework, {"module": top, "call": call})
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(cut.cuts.fanned_out.clear)
            afterwards.callback(state.restore)
            for _, module in top.named_modules():
                framework.prepare_for_trial(module)
                cut.fsdp_changes.undo(module, afterwards)
                if not settings.is_cut:
                    cut.changes.undo(module, afterwards)
                if settings.is_eval and not framework.needs_its_mode(module):
                    module.__dict__["training"] = False
            with (
                self._with_copies(unit, settings, as_in_training) as weights,
                framework.isolated(autocasts=not settings.widens),
                framework.seeded(0),
                _python_generators_seeded(),
            ):
                yield weights

    @contextlib.contextmanager
    def _with_copies(
        self, unit: str, settings: Settings, as_in_training: bool
    ) -> Iterator[dict[Part, Tensor]]:
        """With `as_in_training`, a frozen parameter's copy gets no gradient either."""
        framework = self._framework
        leaves: dict[Part, Tensor] = {}
        copies: dict[int, Tensor] = {}
        replaced = []
        for table, key, part in self._cut.tensors_of(unit):
            original = table[key]
            if id(original) not in copies and part is None:
                copies[id(original)] = framework.copy(original, widens=settings.widens)
            elif id(original) not in copies and part is not None:
                trains = self.trains(part.name) or not as_in_training
                leaves[part] = self._leaf_for(part, settings, trains)
                if settings.is_cut:
                    copies[id(original)] = framework.like_parameter(leaves[part], part.number)
                else:
                    copies[id(original)] = part.whole(leaves[part])
            _copy_marks(original, copies[id(original)])
            replaced.append((table, key, original))
            table[key] = copies[id(original)]
        # A recurrent layer also keeps its weights in a list, for its fused kernel.
        for module in self._cut.modules_of(unit).values():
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

    def _leaf_for(self, part: Part, settings: Settings, requires_grad: bool) -> Tensor:
        framework = self._framework
        shard = framework.local(self._cut.parameters[part])
        values = framework.copy(part.unsharded(shard), widens=settings.widens)
        if values.is_floating_point():
            places = [self._cut.mesh.coordinates[axis] for axis in part.cut_axes]
            seed = derive_seed(settings.attempt, part.number, *places)
            if self.trains(part.name) and not float(framework.finite(values).abs().sum()):
                values = framework.noise(values, seed) * _STD_FOR_ZEROS
            elif settings.attempt:
                values = values + values * framework.noise(values, seed) * _JITTER
        return framework.copy(values, widens=False, requires_grad=requires_grad)

    # Inputs and gradients

    def _copy(self, value: Any, settings: Settings) -> Any:
        """Of its tensors, with no history. One that is there twice stays one."""
        framework = self._framework
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                trains = framework.requires_grad(tensor)
                leaf = framework.copy(tensor, widens=settings.widens, requires_grad=trains)
                # A module may work in place, which a leaf forbids.
                copies[id(tensor)] = leaf.clone() if trains else leaf
            return copies[id(tensor)]

        return framework.map_tensors(copy, value)

    def _with_leaves(
        self, value: Any, where: str, leaves: dict[str, Tensor], settings: Settings
    ) -> Any:
        """A copy. Adds the tensors whose gradients are to be compared to `leaves`."""
        framework = self._framework
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                is_first = not copies
                # Its gradient is rightly a term, if a module with the role headwise has made it.
                may_be_term = self._cut.has_headwise_outside_layers and not is_first
                trains = is_first or framework.requires_grad(tensor)
                leaf = framework.copy(tensor, widens=settings.widens, requires_grad=trains)
                if framework.requires_grad(leaf) and not may_be_term:
                    leaf = leaves.setdefault(f"input {len(copies)} {where}", leaf)
                copies[id(tensor)] = leaf.clone()
            return copies[id(tensor)]

        return framework.map_tensors(copy, value)

    def _depending_on(self, call: Call, result: Any) -> Any:
        """The same values. Paddle's `recompute` crashes unless each input gets a gradient."""
        framework = self._framework
        trained = filter(framework.requires_grad, tensors_in(framework, call))
        zero = sum(tensor.sum() * 0 for tensor in trained)
        return framework.map_tensors(
            lambda tensor: tensor + zero if framework.requires_grad(tensor) else tensor, result
        )

    def _backward(self, unit: str, results: list[Tensor]) -> None:
        """From random gradients of the results, which are the same in every trial."""
        framework = self._framework
        terms = [
            framework.copy(framework.noise(result, index), widens=True).flatten() * result.flatten()
            for index, result in enumerate(results)
            if framework.requires_grad(result)
            and result.is_floating_point()
            and side_outputs.result_path(unit, index) not in self.cut_results
        ]
        for_backward = [term.sum().double() for term in terms]
        if for_backward and framework.is_grad_enabled():
            sum(for_backward[1:], for_backward[0]).backward()

    def _reduced(self, leaf: Tensor, part: Part | None, settings: Settings) -> Tensor:
        """Its gradient, as training would reduce it over sp and tp."""
        gradient = self._framework.gradient_of(leaf)
        if not (settings.is_cut and gradient.is_floating_point()):
            return gradient
        sp = self._cut.cuts.sp
        tp = self._cut.cuts.tp
        if sp:
            gradient = sp.sum(gradient) / sp.size
        if tp and not (part and part.tp_cut):
            gradient = tp.sum(gradient) / (1 if part and part.is_headwise else tp.size)
        return gradient

    def _draw(self) -> tuple[float, ...]:
        return self._framework.draw(), random.random(), np.random.random()

    def _on_stage(self, received: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        pipeline = self._cut.cuts.pipeline
        return pipeline.running(received) if pipeline else contextlib.nullcontext()

    def _add_tracing(self, unit: str, settings: Settings, outcome: Outcome) -> None:
        """The hooks go when the modules' state is put back."""

        def enter(name: str, *_: object) -> None:
            outcome.running.append(name)

        def leave(name: str, module: Module, arguments: Any, result: Any) -> None:
            outcome.running.pop()
            if settings.traces:
                first = tensors_in(self._framework, result)[:1]
                outcome.trace.extend((name, tensor.detach().clone()) for tensor in first)

        for name, module in self._cut.modules_of(unit).items():
            if name != unit:
                module.register_forward_pre_hook(partial(enter, name), prepend=True)
                module.register_forward_hook(partial(leave, name))


def _copy_marks(original: Tensor, copy: Tensor) -> None:
    """The attributes that the script has put on a tensor, which its `forward` may read."""
    for key, value in list(vars(original).items()):
        if not (key.startswith("_") or hasattr(type(copy), key)):
            setattr(copy, key, value)


def _note_side_output(outcome: Outcome, path: str, tensor: Tensor) -> Tensor:
    outcome.side_outputs[path].append(tensor.detach())
    return tensor


@contextlib.contextmanager
def _python_generators_seeded() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
