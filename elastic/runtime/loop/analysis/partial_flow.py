"""Follows the values that hold only this rank's part, from the passes to the end of the script.

`read_modules`, and then `read_batches` or `read_loss`, find what a micro-batch leaves in the
script's variables. `read_rest` then interprets what follows in each running function, to see what
those values decide, and whether a collective gets them first.
"""

import ast
import functools
import inspect
import itertools
import linecache
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from numbers import Number
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from elastic.runtime.grad.sync import MODEL_ATTRIBUTE
from elastic.runtime.loop.analysis.variable_flow import (
    MISSING,
    Origins,
    Source,
    Variable,
    VariableFlow,
    members_of,
    statements_around,
)
from elastic.runtime.recovery.state.contents import is_model
from elastic.runtime.script_code import is_marked_per_rank, is_script_file, parse

# `gather` and `reduce` alone are also a tensor's and functools' own.
_REDUCES = re.compile(
    r".*(all_?reduce|all_?gather|gather_\w+|reduce_\w+|synchronize_\w+|fleet\.metrics\.\w+)\w*"
    r"|.*(dist|accelerator|fabric|group).*\.(gather|reduce)"
)
# Fewer than those, which take in the script's helpers and calls within one copy of the model.
_SPANS_DATA_RANKS = re.compile(
    r"(?!.*('(tp|sp)'|([tsm]p|parallel)_?group|'max'|'min'|\.M(AX|IN)))"
    r"([^=]*\b(all_reduce|all_gather\w*)|accelerator\.(gather|reduce))\(.*"
)
_BROADCASTS = re.compile(r".*\b(broadcast(_object\w*)?|i?send)")
_REPORTS = re.compile(
    r"(.*\.)?(p?print|write|log(_\w+)?|info|warning|add_scalars?|set_postfix\w*|set_description)"
)
_MATH = re.compile(r"(math|np|numpy|torch|paddle)\.log")
_STEERS = re.compile(r".*\.(step|set_lr)|.*\['lr'\].*")
_ADDS = {"append", "extend", "add", "insert", "update", "add_batch"}
_ADDS_IN_PLACE = {"add_", "index_add_", "scatter_add_", "index_put_", "lerp_"}
_IN_PLACE = re.compile(r"[a-z]\w*_|set_value")
_NAMES_RANK = re.compile(r"(\w+_)?rank|process_index", re.IGNORECASE)
_NAMES_STAGE = {"next_stage", "world_size", "pp"}

# The name of the variable that stands for whatever is added to a container, a tensor or a metric.
CONTENTS = "<contents>"
_BATCH = Variable("pass", "batch", "the batch", MISSING)
_WHOLE = Variable("pass", "whole", "what all ranks have alike", MISSING)
_LAYERS = Variable("pass", "layers", "what a layer gives", MISSING)
_REDUCED = Variable("pass", "reduced", "a collective's result", MISSING)
_RANK = Variable("job", "rank", "the rank", MISSING)
_STAGE = Variable("job", "stage", "the stage", MISSING)
_NONE: Origins = frozenset()
# The `owner` of a module's attribute. The script may find the module again by a way that cannot be
# followed, so all modules' attributes of one name are one variable.
_ANY_MODULE = "a module"
_MODE = Variable(_ANY_MODULE, "training", "a module's mode", MISSING)


class Part(Enum):
    """What a partial value is. It is the `owner` of the origin that marks such a value."""

    SUM = "a sum or a list of what the micro-batches give"
    COUNT = "a count of the micro-batches"
    LAST = "what the last micro-batch has left"
    SHARD = "what a hook has taken from a sharded activation"


class Use(NamedTuple):
    """A statement that depends on a partial value."""

    value: Variable
    statement: str
    # Whether it only prints or stores the value.
    is_report: bool
    # By then, whether a collective has combined the data ranks' values, and the stages'.
    is_reduced: bool
    is_on_this_stage: bool


class PartialFlow(VariableFlow):
    """Interprets one pass, and then the rest of the script."""

    def __init__(self, frame: FrameType) -> None:
        super().__init__(frame, kept_ids=set())
        self.uses: list[Use] = []
        # The origins of what collectives have got: reductions, and any that spans the stages.
        self.reduced: set[Variable | Source] = set()
        self.shared: set[Variable | Source] = set()
        self.collectives = 0
        # What a pass adds to, and by a `Variable`'s owner, the dict that holds such a variable.
        self.accumulated: set[Variable] = set()
        self.namespaces: dict[Hashable, Any] = {}
        self.cells: dict[str, CellType] = {}
        # Marks what a comprehension has made of `step.batches`.
        self.collected: Variable | None = None
        # What the model and its hooks change, and of that what needs no other pipeline stage.
        self.of_modules: set[Variable] = set()
        self._of_stage: set[Variable] = set()
        # What modules' results depend on, and where each variable is changed in training mode.
        self._in_results: set[Variable | Source] = set()
        self._trained: dict[Variable, str] = {}
        # A collective of the data ranks that gets something of a micro-batch's.
        self.collective_in_pass: str | None = None
        # What the loss depends on, and the pass does not change.
        self._inputs: set[Variable | Source] = set()
        self._loops: set[ast.AST] = set()
        self._declared: set[Variable] = set()
        # By name, each attribute that a module's code has used, with one module's value.
        self._attributes: dict[str, object] = {}
        # The module whose `forward` or hook is being read.
        self._module: object = MISSING
        # By id, the objects whose methods the pass has called.
        self._instances: dict[int, object] = {}
        # The call that a frame is waiting for, and what it returns: one value, or a tuple's items.
        self._running_call: ast.Call | None = None
        self._result: list[Origins] = []
        self._returns: list[list[Origins]] = []
        self._is_in_loop = False
        self._is_in_pass = True
        self._enter(frame)

    # The pass

    def read_modules(self, model: Any, hooks: Iterable[tuple[object, object]]) -> None:
        """Interprets the script's `forward` of each class of module, and each module's hooks."""
        by_forward = {self._method_of(own, "forward"): own for _, own in model.named_modules()}
        for forward, module in by_forward.items():
            if isinstance(forward, FunctionType) and is_script_file(forward.__code__.co_filename):
                earlier = set(self.origins)
                inputs = [_BATCH] * forward.__code__.co_argcount
                self._in_results |= self._call_on(module, module, inputs)
                # Only the last stage has what the model makes of its layers' result.
                self._of_stage |= {
                    variable
                    for variable in self.origins.keys() - earlier
                    if module is not model or _LAYERS not in self.origins[variable]
                }
        self._inputs |= self.read
        earlier = set(self.origins)
        for module, hook in hooks:
            self._call_on(module, hook, [replace(_WHOLE, value=module), _BATCH, _BATCH])
        self._of_stage |= self.origins.keys() - earlier
        self.of_modules = set(self.origins)

    def read_batches(self, frames: Sequence[FrameType]) -> None:
        """Interprets the loop over `step.batches`, and any over a generator that it yields from."""
        for frame in frames:
            self._enter(frame)
            node, _ = [(None, []), *statements_around(frame)][-1]
            if isinstance(node, ast.For):
                self._loops.add(node)
                self._assign(node.target, frozenset([_BATCH]))
                self._run_inner_loop(_NONE, node.body)
            elif isinstance(node, ast.stmt) and not is_marked_per_rank(self._scope.filename, node):
                self.collected = Variable(Part.SUM, node, "step.batches", MISSING)
            inside = ast.walk(node) if node else ()
            if not any(isinstance(each, ast.Yield | ast.YieldFrom) for each in inside):
                break
            self.collected = None
        self._mark_partial()

    def read_loss(self, loss_fn: object) -> None:
        """Interprets a call of `loss_fn`."""
        self._inputs |= self._call_object(loss_fn, [_BATCH, _BATCH])
        self._mark_partial()

    def read_hook(self, hook: object, *, name: str, module: Any, sharded: Sequence[bool]) -> None:
        """Interprets a forward hook. `sharded` is for the module's inputs, and for its output."""
        shard = Variable(Part.SHARD, name, name, MISSING)
        given = [shard if is_sharded else _WHOLE for is_sharded in sharded]
        self._call_on(module, hook, [replace(_WHOLE, value=module), *given])
        for variable in self._declared:
            self.origins.pop(variable, None)

    def running_statistics(self) -> dict[Variable, str]:
        """Returns the sums that modules keep in training and use in evaluation, and their lines."""
        sums = self.accumulated & self._in_results
        return {
            variable: statement
            for variable, statement in self._trained.items()
            if variable in sums and _BATCH in self.origins[variable]
        }

    def summed_attributes(self) -> list[str]:
        """Returns the names of the modules' attributes that a pass adds to."""
        owners = {variable.owner for variable in self.accumulated}
        names = {variable.name for variable in self.accumulated if variable.owner == _ANY_MODULE}
        return [
            name for name, value in self._attributes.items() if name in names or id(value) in owners
        ]

    def _call_on(self, module: object, function: object, arguments: list[Variable]) -> Origins:
        self._module = module
        result = self._call_object(function, arguments)
        self._module = MISSING
        return result

    def _call_object(self, function: Any, arguments: list[Variable]) -> Origins:
        def constant(value: object) -> Variable:
            return Variable("pass", id(value), "an argument", value)

        keywords: dict[str, Any] = {}
        while isinstance(function, functools.partial):
            arguments = [*map(constant, function.args), *arguments]
            keywords |= function.keywords
            function = function.func
        instance = MISSING
        if isinstance(function, MethodType):
            instance = function.__self__
            function = function.__func__
        elif not isinstance(function, FunctionType):
            instance = function
            function = self._method_of(instance, "forward" if is_model(instance) else "__call__")
        call = ast.Call(
            ast.Name("function"),
            list(map(_Given, arguments)),
            [ast.keyword(key, _Given(constant(value))) for key, value in keywords.items()],
        )
        return self._run_function(inspect.unwrap(function), instance, call) or _NONE

    def _mark_partial(self) -> None:
        """Gives each variable that the pass has left a value in an origin that says of what."""
        carried = {each for each in self.accumulated if each in self.origins.get(each, ())}
        self.accumulated = set()
        self._inputs -= self.origins.keys()
        for variable, origins in self.origins.items():
            is_exempt = variable in self._declared or not origins.isdisjoint(
                [Source.CLOCK, _REDUCED]
            )
            if is_exempt or not (variable in carried or _BATCH in origins):
                continue
            part = Part.LAST
            if variable in carried:
                self.accumulated.add(variable)
                part = Part.SUM if _BATCH in origins else Part.COUNT
            self.origins[variable] |= {Variable(part, variable, variable.label, MISSING)}
        # A sum is reduced together with any copy of it, such as a mean so far.
        for variable, origins in self.origins.items():
            sums = [self.origins[each] for each in self.accumulated if each in origins]
            if sums and variable not in self.accumulated | self._declared:
                self.origins[variable] = (origins - _parts(origins)) | _parts(_NONE.union(*sums))

    # The rest of the script

    def read_rest(self, frames: Sequence[FrameType]) -> None:
        """Interprets what is left of each frame, innermost first."""
        self._is_in_pass = False
        generator = None
        for frame in frames:
            statements = statements_around(frame)
            if not statements:
                return
            self._enter(frame)
            self._running_call = _running_call(frame, statements[-1][0], generator)
            if self.collected and self.collected.name is statements[-1][0]:
                self._result = [item | {self.collected} for item in self._result]
            self._returns = []
            for depth in reversed(range(len(statements))):
                node, afterwards = statements[depth]
                outer = statements[:depth]
                self._is_in_loop = any(isinstance(each, ast.For | ast.While) for each, _ in outer)
                if depth == len(statements) - 1:
                    if isinstance(node, ast.stmt) and node not in self._loops:
                        self.run([node])
                elif isinstance(node, ast.For | ast.While):
                    self._run_next_iteration(node)
                self._running_call = None
                self.run(afterwards[: len(afterwards) - len(outer[-1][1] if outer else [])])
            self._leave(frame)
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            generator = frame.f_code.co_name if is_generator else None

    def _run_next_iteration(self, loop: ast.For | ast.While) -> None:
        if isinstance(loop, ast.While):
            self._note_use(loop.test, tests=self._evaluate(loop.test))
        self._run_branches(_NONE, [loop.body, []])
        self._scope.jumps = _NONE

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        outer = {}
        if frame.f_locals is not frame.f_globals:
            outer = dict.fromkeys(code.co_varnames + code.co_cellvars, MISSING) | dict(
                frame.f_locals
            )
        self._scope = type(self._scope)(code.co_filename, frame.f_globals, outer)

    def _leave(self, frame: FrameType) -> None:
        """Keeps what the frame returns, and forgets its variables: its caller may use the names."""
        items = itertools.zip_longest(*self._returns, fillvalue=_NONE)
        self._result = [_NONE.union(*item) for item in items] or [_NONE]
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            self.origins.pop(Variable("outer", name, name, MISSING), None)

    # Statements and expressions

    def _run_statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Return) and not self._scope.calls:
            self._note_result(node.value)
            if self._is_in_loop:
                self._note_use(node, tests=self._scope.tests)
        elif isinstance(node, ast.For) and node.iter is self._running_call:
            self._run_assignment([node.target], node.iter)
            self._run_inner_loop(_NONE, node.body)
        else:
            super()._run_statement(node)

    def _note_result(self, value: ast.expr | None) -> None:
        """Notes what a running function returns or yields."""
        items = value.elts if isinstance(value, ast.Tuple) else [value]
        self._returns.append([self._evaluate(item) | self._deciding() for item in items])

    def _run_assignment(self, targets: list[ast.expr], value: ast.expr) -> None:
        match targets:
            case [ast.Tuple(names)] if value is self._running_call and len(self._result) > 1:
                for name, origins in zip(names, self._result, strict=False):
                    self._assign(name, origins)
            case _:
                super()._run_assignment(targets, value)

    def _assign(self, target: ast.expr | None, origins: Origins) -> None:
        origins |= self._deciding()
        if target is not None:
            self._note_change(target, origins)
        if isinstance(target, ast.Attribute) and target.attr == "data":
            target = self._container_of(target)
        variable = self._find(target)
        if target is None or ast.unparse(target).endswith("['lr']"):
            super()._assign(target, origins)
        elif isinstance(target, ast.Subscript) and not variable:
            index = self._evaluate(target.slice)
            container = self._container_of(target.value)
            # As with `if length not in masks`.
            is_cache = self._find(container) in self._scope.tests
            is_by_sample = _BATCH in index and not is_cache
            self._add_to(container, origins | index, accumulates=is_by_sample or None)
        else:
            if variable:
                # The tests count for `if value > maximum: maximum = value`.
                if variable in origins | (self._scope.tests & self.compared):
                    self.accumulated.add(variable)
                self._note_write(variable, target)
            super()._assign(target, origins)

    def _update(self, target: ast.expr, origins: Origins) -> None:
        variable = self._find(target)
        # A parameter's list or tensor is its caller's.
        is_parameter = variable is not None and variable.owner is self._scope
        if is_parameter and _is_mutable(self._value_of(target)):
            self._add_to(target, origins, accumulates=True)
        else:
            self._assign(target, origins)

    def _add_to(self, target: ast.expr, origins: Origins, *, accumulates: bool | None) -> None:
        """Changes a part of an object. With None, it accumulates if the origins have the object."""
        variable = self._contents_of(target) or self._find(target)
        if variable is None:
            return
        is_unset = variable.value is None or (
            variable.value is MISSING and isinstance(target, ast.Name)
        )
        if is_unset and variable not in self.origins:
            # As with an optional metric, whose branch does not run.
            return
        if accumulates or (accumulates is None and variable in origins):
            self.accumulated.add(variable)
        self._note_write(variable, target)
        self.origins[variable] = self.origins.get(variable, frozenset([variable])) | origins

    def _container_of(self, node: ast.expr) -> ast.expr:
        """Returns the `sums` of `sums[name]`, `sums.setdefault(name, [])` or `sums.mul_(0.9)`."""
        match node:
            case ast.Attribute(parent, "data"):
                owner = self._value_of(parent)
                if owner is MISSING or hasattr(type(owner), "shape"):
                    return self._container_of(parent)
            case ast.Call(ast.Attribute(parent, method)) if _IN_PLACE.fullmatch(method):
                return self._container_of(parent)
            case ast.Subscript(parent) | ast.Call(ast.Attribute(parent, "setdefault")):
                if not _is_mutable(self._value_of(node)):
                    return self._container_of(parent)
        return node

    def _contents_of(self, node: ast.expr) -> Variable | None:
        value = self._value_of(node)
        if not _is_mutable(value):
            return None
        return Variable(id(value), CONTENTS, ast.unparse(node), value)

    def _note_write(self, variable: Variable, target: ast.expr) -> None:
        if hasattr(target, "lineno") and is_marked_per_rank(self._scope.filename, target):
            self._declared.add(variable)
        is_by_mode = _MODE in self._scope.tests | self._scope.jumps
        # Those of the frameworks' batch norms are merged.
        is_merged = hasattr(self._module, "track_running_stats")
        if is_by_mode and getattr(self._module, "training", False) and not is_merged:
            self._trained[variable] = self._describe(target)

    def _evaluate(self, node: ast.AST | None) -> Origins:
        if isinstance(node, _Given):
            return frozenset([node.variable])
        origins = super()._evaluate(node)
        match node:
            case ast.comprehension(iter=ast.Attribute(attr="batches")) if self.collected:
                return origins | {self.collected}
            case ast.Yield(value) if not self._scope.calls:
                self._note_result(value)
            case ast.Attribute(parent, name) if name in self._attributes:
                # It may be no module after all.
                origins |= self._evaluate(parent) & {_BATCH}
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return origins
        for held in [node] if isinstance(node, ast.Name) else [node, node.value]:
            if contents := self._contents_of(held):
                origins |= self.origins.get(contents, {contents})
        name = ast.unparse(node).rpartition(".")[2]
        if _NAMES_RANK.fullmatch(name):
            origins |= {_RANK}
        return origins | {_STAGE} if name in _NAMES_STAGE else origins

    def _call(self, node: ast.Call) -> Origins:
        callee = ast.unparse(node.func)
        if node is self._running_call and self._result:
            return _NONE.union(*self._result)
        if callee.endswith((".forward_backward", "job.evaluate")):
            return _NONE
        if callee == "map" and node.args:
            return self._call(ast.copy_location(ast.Call(node.args[0], node.args[1:], []), node))
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        earlier_collectives = self.collectives
        reduces = any(map(_REDUCES.fullmatch, self._names_of(node.func)))
        if reduces or _BROADCASTS.fullmatch(callee):
            self._note_collective(node, reduces=reduces)
        origins = super()._call(node)
        if self._module is not MISSING and callee.partition(".")[0] in self._scope.locals:
            is_layer = isinstance(node.func, ast.Name) or callee.startswith("self.")
            origins |= {_LAYERS} if is_layer else _NONE
        if self._is_in_pass and self.collectives > earlier_collectives:
            # It works in place, or fills a list.
            for argument in filter(self._find, given):
                if _BATCH in self._evaluate(argument):
                    self._assign(argument, frozenset([_REDUCED]))
            return origins | {_REDUCED}
        return origins | {_RANK} if callee.endswith("get_rank") else origins

    def _names_of(self, callee: ast.expr) -> Iterator[str]:
        """Yields what else a call goes by, since a function or its object may have any name."""
        yield ast.unparse(callee)
        function = self._value_of(callee)
        function = function.func if isinstance(function, functools.partial) else function
        if isinstance(function, FunctionType | MethodType):
            yield function.__name__
        if isinstance(function, FunctionType) and not is_script_file(function.__code__.co_filename):
            # A library's function is not followed.
            yield from (name for name in function.__code__.co_names if name.startswith("all_"))
        if isinstance(callee, ast.Attribute):
            yield f"{type(self._value_of(callee.value)).__name__.lower()}.{callee.attr}"

    def _note_collective(self, node: ast.Call, *, reduces: bool) -> None:
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        origins = self._evaluate_all([*receiver, *node.args, *node.keywords])
        self.collectives += 1
        if reduces:
            self.reduced |= origins
        text = ast.unparse(node)
        is_scripts = self._module is MISSING and not self._scope.library_depth
        has_batch = self._is_in_pass and _BATCH in origins
        is_meant = is_marked_per_rank(self._scope.filename, node)
        if is_scripts and has_batch and not is_meant and _SPANS_DATA_RANKS.match(text):
            self.collective_in_pass = self._describe(node)
        is_within_stage = "'sharding'" in text and "'pp'" not in text
        if not is_within_stage:
            self.shared |= origins

    def _call_unread(self, node: ast.Call) -> Origins:
        callee = ast.unparse(node.func)
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        if _REPORTS.fullmatch(callee) and not (
            _MATH.fullmatch(callee) or self._scope.library_depth
        ):
            self._note_use(node, given=self._evaluate_all(given))
        if isinstance(node.func, ast.Attribute) and _IN_PLACE.fullmatch(node.func.attr):
            self._note_change(node.func.value, self._evaluate_all(given) | self._deciding())
        match node.func:
            case ast.Attribute(receiver, method) if method in _ADDS | _ADDS_IN_PLACE:
                value = self._value_of(receiver)
                # A tensor's `add` changes nothing, and torchmetrics' `compute` reduces.
                is_pure = method == "add" and not isinstance(value, set)
                if not (is_pure or _is_torchmetrics(value) or self._has_own(value, method)):
                    origins = self._evaluate_all(given) | self._deciding()
                    is_overwritten = method == "update" and type(value) is dict
                    container = self._container_of(receiver)
                    self._add_to(container, origins, accumulates=not is_overwritten)
                    return origins
            case ast.Attribute(receiver, "copy_" | "set_value"):
                origins = self._evaluate_all(given)
                self._add_to(self._container_of(receiver), origins, accumulates=None)
            case ast.Attribute(receiver, "clear" | "reset" | "zero_"):
                if contents := self._contents_of(receiver):
                    self.origins[contents] = _NONE
                    return _NONE
        return super()._call_unread(node)

    def _has_own(self, value: object, method: str) -> bool:
        """Returns whether that method has been read, since it is in Python and not Paddle's."""
        function = self._method_of(value, method)
        return isinstance(function, FunctionType) and not str(function.__module__).startswith(
            ("paddle.", "collections", "evaluate.")
        )

    def _follow(self, node: ast.Call) -> tuple[Origins | None, bool]:
        """Also takes the `meter` of `for meter in meters: meter.sync()` for those of the pass."""
        match node.func:
            case ast.Attribute(receiver, name) if not self._is_in_pass:
                owners = self._instances.values() if self._value_of(receiver) is MISSING else ()
                calls = [(self._method_of(owner, name), owner) for owner in owners]
                results = [self._run_function(*call, node) for call in calls]
                if followed := [result for result in results if result is not None]:
                    # It may be another object's method of that name.
                    return _NONE.union(*followed), True
        function = self._value_of(node.func)
        if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
            return self._run_function(function, MISSING, node), True
        return super()._follow(node)

    def _may_follow(self, function: FunctionType, instance: object) -> bool:
        return not _is_torchmetrics(instance) and super()._may_follow(function, instance)

    def _run_function(self, function: object, instance: object, node: ast.Call) -> Origins | None:
        if isinstance(function, FunctionType):
            if self._is_in_pass and is_script_file(function.__code__.co_filename):
                self._instances[id(instance)] = instance
            self.namespaces[id(function.__globals__)] = function.__globals__
            cells = function.__closure__ or ()
            self.cells |= zip(function.__code__.co_freevars, cells, strict=True)
            if rest := inspect.getargs(function.__code__).varargs:
                named = function.__code__.co_argcount - (instance is not MISSING)
                packed = ast.keyword(rest, ast.Tuple(node.args[named:]))
                node = ast.Call(node.func, node.args, [*node.keywords, packed])
        return super()._run_function(function, instance, node)

    def _find(self, node: ast.AST | None) -> Variable | None:
        if isinstance(node, _Given):
            return node.variable
        if isinstance(node, ast.Attribute) and self._may_be_of_module(node):
            return Variable(_ANY_MODULE, node.attr, ast.unparse(node), self._attributes[node.attr])
        return super()._find(node)

    def _may_be_of_module(self, node: ast.Attribute) -> bool:
        if self._module is MISSING and node.attr not in self._attributes:
            return False
        owner = self._value_of(node.value)
        if owner is self._module is not MISSING:
            self._attributes.setdefault(node.attr, members_of(owner).get(node.attr, MISSING))
        return node.attr in self._attributes and (owner is MISSING or is_model(owner))

    def _flag(self, test: ast.expr) -> bool | None:
        """Also skips what an option such as `args.debug` or `DEBUG` turns off."""
        variable = self._find(test)
        if variable and variable.value is False and variable not in self.origins:
            name = str(variable.name)
            if name.isupper() or (isinstance(test, ast.Attribute) and name != "training"):
                return False
            # A parameter of the function that has made this one.
            if variable.owner == "outer" and not _is_assigned(name, self._scope.filename):
                return False
        return super()._flag(test)

    def _member(
        self, node: ast.AST, owner: object, members: Mapping[Any, Any], name: Hashable
    ) -> Variable | None:
        if isinstance(owner, list):
            # Its items count as its contents.
            return None
        self.namespaces[id(owner)] = members
        return super()._member(node, owner, members, name)

    def _find_function(self, callee: ast.expr) -> tuple[object, object]:
        value = self._value_of(callee)
        # A criterion may keep sums. A model on the mesh has a review of its own.
        if value is not MISSING and is_model(value) and MODEL_ATTRIBUTE not in members_of(value):
            return self._method_of(value, "forward"), value
        return super()._find_function(callee)

    # Uses

    def _deciding(self) -> Origins:
        """Returns the partial values whose size decides whether the current statement runs."""
        return _parts(self._scope.tests | self._scope.jumps) & self.compared

    def _note_effect(self, node: ast.stmt | ast.expr, origins: Origins) -> None:
        callee = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        # The passes are meant to differ between ranks, and an exit is not silent.
        if callee.endswith(("backward", "exit")):
            self._inputs |= origins if self._is_in_pass else _NONE
            return
        tests = self._scope.tests | self._scope.jumps
        if _STEERS.fullmatch(callee):
            self._note_use(node, tests=tests, steering=origins)
        else:
            self._note_use(node, tests=tests, given=origins)

    def _note_change(self, target: ast.expr, origins: Origins) -> None:
        """Notes that the origins steer the training, if the loss depends on the target."""
        if self._is_in_pass or not _parts(origins):
            return
        changed = self._container_of(target)
        is_weight = isinstance(changed, ast.Attribute) and changed.attr in ("weight", "bias")
        if is_weight or not self._inputs.isdisjoint([self._find(target), self._find(changed)]):
            self._note_use(target, steering=origins)

    def _note_use(
        self,
        node: ast.stmt | ast.expr,
        *,
        tests: Origins = _NONE,
        steering: Origins = _NONE,
        given: Origins = _NONE,
    ) -> None:
        """Notes a statement that runs by `tests`, trains by `steering`, or reports `given`."""
        scope = self._scope
        if is_marked_per_rank(scope.filename, node):
            return
        deciding = (_parts(tests) & self.compared) | _parts(steering)
        # One micro-batch's figure is a fair sample for a log, and so is one that names its rank.
        reported = _parts(given, [] if _RANK in given else [Part.SUM, Part.SHARD])
        is_for_a_stage = _STAGE in scope.tests | scope.jumps
        for value in sorted(deciding | reported, key=lambda part: part.label):
            use = Use(
                value,
                statement=self._describe(node),
                is_report=value not in deciding,
                is_reduced=value in self.reduced,
                is_on_this_stage=(
                    is_for_a_stage or value in self.shared or value.name in self._of_stage
                ),
            )
            self.uses.append(use)

    def _describe(self, node: ast.stmt | ast.expr) -> str:
        filename = self._scope.filename
        return f"`{linecache.getline(filename, node.lineno).strip()}` at {filename}:{node.lineno}"


class _Given(ast.Name):
    """An argument of a call that Elastic or the framework makes, and that has no source."""

    def __init__(self, variable: Variable) -> None:
        super().__init__("argument", ast.Load())
        self.variable = variable


def _parts(origins: Origins, kinds: Iterable[Part] = Part) -> frozenset[Variable]:
    wanted = list(kinds)
    return frozenset(
        each for each in origins if isinstance(each, Variable) and each.owner in wanted
    )


def _is_assigned(name: str, filename: str) -> bool:
    """Returns whether any statement of that file may give the name a value."""
    names = (node for node in ast.walk(parse(filename)) if isinstance(node, ast.Name))
    return any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)


def _is_mutable(value: object) -> bool:
    is_plain = value is MISSING or value is None or issubclass(type(value), Number | str | tuple)
    return not (is_plain or inspect.ismodule(value))


def _is_torchmetrics(value: object) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(value).__mro__)


def _running_call(frame: FrameType, statement: ast.AST, generator: str | None) -> ast.Call | None:
    """Returns the call that has made the generator of that name, or else the one under way."""
    position = inspect.getframeinfo(frame, context=0).positions
    end = (position.end_lineno, position.end_col_offset) if position else None
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    found = [call for call in calls if ast.unparse(call.func).rpartition(".")[2] == generator]
    found += [call for call in calls if (call.end_lineno, call.end_col_offset) == end]
    return next(iter(found), None)
