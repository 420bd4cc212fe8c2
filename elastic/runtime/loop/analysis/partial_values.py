"""Refuses a script that takes one rank's part of a figure for the whole, and leaves padding out.

A rank runs only its own micro-batches, so a sum that the script keeps has only those. Whether the
script goes on to reduce it shows in its source, which is read once for each place in it.
"""

import contextlib
import copy
import ctypes
import itertools
import sys
from collections import deque
from collections.abc import Iterator, MutableMapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.analysis.partial_flow import CONTENTS, Part, PartialFlow, Use
from elastic.runtime.loop.analysis.variable_flow import MISSING, Variable
from elastic.runtime.parallel.check.checked_model import code_of, user_hooks_of
from elastic.runtime.parallel.framework import Framework
from elastic.runtime.script_code import is_run_by_integration, script_frames

# A longer list holds samples, and not a sum for each of a few classes.
_MAX_SUMS = 64
_IF_MEANT = "If this rank's own figure is meant, end that line with the comment `# per rank`."
_COLLECTS_PADDING = (
    "the script reduces what it has collected from step.batches in one expression, and this rank "
    "repeats a micro-batch as padding, which would count twice. Sum in a `for` statement over "
    "step.batches, where padding is left out."
)
_OWN_STATISTIC = (
    "{} keeps a running statistic of only this rank's micro-batches, so evaluation and the saved "
    "model would differ from one process's. Use the framework's batch norm, whose statistics are "
    f"merged, or update it between steps from all-reduced terms. {_IF_MEANT}"
)
_REDUCES_PADDING = (
    "{} runs for each micro-batch, and this rank repeats one as padding, which would count twice. "
    "Sum first, and reduce after the micro-batches. If the repeat may count, or the call stays "
    "within one copy of the model, end that line with the comment `# per rank`."
)


class _Padding(NamedTuple):
    """What a padding micro-batch needs, so that it does not count in what the script reduces."""

    takes_back_sums: bool = False
    # Whether the model or a hook keeps some of them.
    reads_modules: bool = False
    refusal: str | None = None


# For each place in the script that has passed.
_paddings: dict[tuple[object, ...], _Padding] = {}


class ShardedHook(NamedTuple):
    """A forward hook of the script's, on a module that takes or gives a shard."""

    hook: object
    name: str
    module: Any
    # Whether the module's inputs are shards, and whether its output is.
    sharded: Sequence[bool]


class OwnSums:
    """The sums that the models keep, and `loss_fn` or else the loop that asks for a micro-batch."""

    def __init__(
        self, mesh: JobMesh, models: list[Any], loss_fn: object = MISSING, *, trains: bool = True
    ) -> None:
        """Raises if the script uses one as if it were whole."""
        self._models = models
        self._trains = trains
        self._loss_fn = loss_fn
        self._padding = _Padding()
        if mesh.data_size * mesh.pp == 1:
            return
        framework = mesh.backend.framework_type(mesh.backend.device)
        self._hooks = [list(_hooks_in(framework, model)) for model in models]
        frames = _frames()
        place = (
            mesh.sizes.describe(),
            *map(type, models),
            frozenset(code_of(hook) for hooks in self._hooks for _, hook in hooks),
            code_of(loss_fn),
            *((frame.f_code, frame.f_lasti) for frame in frames),
        )
        if place not in _paddings:
            _paddings[place] = self._check(mesh, frames)
        self._padding = _paddings[place]

    def _check(self, mesh: JobMesh, frames: list[FrameType]) -> _Padding:
        if not frames or (self._loss_fn is MISSING and is_run_by_integration()):
            return _Padding()
        flow = self._read_pass(frames, reads_modules=True)
        sums = set(flow.accumulated)
        statistics = flow.running_statistics() if self._trains and mesh.data_size > 1 else {}
        collectives_in_pass = flow.collectives
        flow.read_rest(frames)
        for use in flow.uses:
            # A count divides what is reduced, and a log may show a sum on its way there.
            is_reduced = use.is_reduced or (use.is_report and use.value in flow.reduced)
            is_reduced |= use.value.owner is Part.COUNT and bool(flow.reduced)
            if mesh.data_size > 1 and not is_reduced:
                raise TrainingError(_refusal(use, "only this rank's micro-batches"))
            if mesh.pp > 1 and not use.is_on_this_stage:
                raise TrainingError(_refusal(use, "micro-batches only on the last pipeline stage"))
        for variable, statement in statistics.items():
            if variable not in flow.reduced:
                raise TrainingError(_OWN_STATISTIC.format(statement))
        if flow.collected in flow.reduced:
            return _Padding(refusal=_COLLECTS_PADDING)
        if flow.collective_in_pass:
            return _Padding(refusal=_REDUCES_PADDING.format(flow.collective_in_pass))
        if flow.collectives == collectives_in_pass:
            return _Padding()
        # Most of a model's are caches, and reading it again for each padding takes time.
        reads_modules = bool(sums & flow.of_modules & flow.reduced)
        return _Padding(reads_modules or bool(sums - flow.of_modules), reads_modules)

    def _read_pass(self, frames: list[FrameType], *, reads_modules: bool) -> PartialFlow:
        flow = PartialFlow(frames[0])
        if reads_modules:
            for model, hooks in zip(self._models, self._hooks, strict=True):
                flow.read_modules(model, hooks)
        if self._loss_fn is not MISSING:
            flow.read_loss(self._loss_fn)
        else:
            flow.read_batches(frames)
        return flow

    @contextlib.contextmanager
    def uncounted(self, is_padding: bool) -> Iterator[None]:
        """Wraps a micro-batch, and takes back what padding adds to sums that will be reduced."""
        if is_padding and self._padding.refusal:
            raise TrainingError(self._padding.refusal)
        with contextlib.ExitStack() as undo:
            if is_padding and self._padding.takes_back_sums:
                self._keep_sums(undo)
            yield

    def _keep_sums(self, undo: contextlib.ExitStack) -> None:
        frames = _frames()
        flow = self._read_pass(frames, reads_modules=self._padding.reads_modules)
        modules = [module for model in self._models for _, module in model.named_modules()]
        for name, module in itertools.product(flow.summed_attributes(), modules):
            if name in vars(module) or name in dict(module.named_buffers("", False)):
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, _copied(getattr(module, name)))
        for variable in flow.accumulated:
            namespace = flow.namespaces.get(variable.owner)
            if variable.name == CONTENTS:
                _keep_contents(variable.value, undo)
            elif variable.value is not MISSING:
                # A copy, since `+=` works in place on a tensor or a list.
                self._set(flow, frames, variable, value=_copied(variable.value))
                undo.callback(self._set, flow, frames, variable, value=variable.value)
            elif isinstance(namespace, dict):
                # As with a `defaultdict`.
                undo.callback(namespace.pop, variable.name, None)

    def _set(
        self, flow: PartialFlow, frames: list[FrameType], variable: Variable, value: object
    ) -> None:
        name = str(variable.name)
        # A generator may lie between us and the script's loop.
        frame = next((frame for frame in frames if name in frame.f_locals), frames[0])
        if variable.owner == id(frame.f_globals):
            frame.f_globals[name] = value
        elif variable.owner != "outer":
            namespace = flow.namespaces.get(variable.owner)
            if isinstance(namespace, MutableMapping):
                namespace[variable.name] = value
        elif name in flow.cells:
            flow.cells[name].cell_contents = value
        else:
            frame.f_locals[name] = value
            if sys.version_info < (3, 13):
                # Until then, `f_locals` is a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def problem_with_hooks(hooks: Sequence[ShardedHook]) -> str | None:
    """Returns a refusal if the script reports or acts on what a hook takes from a shard."""
    frames = _frames()
    if not (hooks and frames):
        return None
    flow = PartialFlow(frames[0])
    for hook, name, module, sharded in hooks:
        flow.read_hook(hook, name=name, module=module, sharded=sharded)
    flow.read_rest(frames)
    for use in flow.uses:
        if use.value not in flow.reduced:
            return (
                f"a forward hook on {use.value.label} gets only this rank's features (tp) or "
                f"tokens (sp), and {use.statement} depends on what it takes from them. Hook a "
                "module whose activation is whole, or all-reduce the statistic's terms over "
                f'job.mesh.group("sp", "tp"). {_IF_MEANT}'
            )
    return None


def _hooks_in(framework: Framework, model: Any) -> Iterator[tuple[object, object]]:
    for _, module in model.named_modules():
        yield from ((module, hook) for hook in user_hooks_of(framework, module))


def _frames() -> list[FrameType]:
    """Returns the script's running functions, innermost first. A comprehension is not one."""
    return [
        frame
        for frame in reversed(script_frames())
        if not frame.f_code.co_name.endswith(("comp>", "<genexpr>"))
    ]


def _refusal(use: Use, extent: str) -> str:
    return (
        f"{use.value.label} covers {extent}, and {use.statement} depends on it, so that would "
        "differ from one process's. Use what step.forward_backward returns, return the figure in a "
        "dict from the loss_fn of job.evaluate, or first all-reduce its terms over "
        f'job.mesh.group("dp", "sharding", "pp"). {_IF_MEANT}'
    )


def _copied(value: Any) -> Any:
    return value.clone() if hasattr(type(value), "clone") else copy.copy(value)


def _keep_contents(value: Any, undo: contextlib.ExitStack) -> None:
    """Has `undo` put back a container's items, or an array's elements."""
    if isinstance(value, dict):
        undo.callback(dict.update, value, dict(value))
        undo.callback(value.clear)
        for key, item in list(value.items()):
            value[key] = _copied(item)
    elif isinstance(value, list | deque):
        undo.callback(value.extend, list(value))
        undo.callback(value.clear)
        for index in range(len(value) if len(value) <= _MAX_SUMS else 0):
            value[index] = _copied(value[index])
    elif isinstance(value, set):
        undo.callback(value.intersection_update, set(value))
    elif hasattr(type(value), "shape"):
        undo.callback(value.__setitem__, ..., _copied(value))
