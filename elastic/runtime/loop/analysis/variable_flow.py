"""Follows values through one pass of a script's loop, by reading its source.

Each value has origins: the variables whose values from before the pass it depends on. Calls of the
script's own functions are followed, and so are the methods of a library's objects, such as an early
stopper's. Nothing of the script is run.
"""

import ast
import functools
import inspect
import itertools
import linecache
import random
import re
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from elastic.runtime.loop.analysis.conditions import implies, reads
from elastic.runtime.script_code import find_script_frame, is_script_file, parse, script_frames

# The value of a variable that has none before the loop, or one that is not known.
MISSING = object()
# How many calls are followed in all, since each may make several more.
_MAX_CALLS = 2000
# How many calls deep a library's methods are followed.
_LIBRARY_DEPTH = 3
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_CLOCKS = {"time", "monotonic", "perf_counter", "now"}
_GROWING_METHODS = {"append", "extend", "add", "insert"}
_WRITES_FILE = re.compile(
    r"(.*\.)?(save\w*|dump|write\w*|to_csv)|shutil\.\w+|os\.(replace|rename|remove)"
)
# Calls that decide the training or its end.
_TRAINS = re.compile(
    r".*\.(backward|forward_backward|step|set_lr|stop|exit|load_state_dict|set_state_dict)"
)
# What is written to these is no file.
_TERMINAL = re.compile(r"stdout|stderr|tqdm|bar\b")
# A library's other files are its logs, and its other steps are those of what it wraps.
_LIBRARY_EFFECT = re.compile(r"(torch|paddle)\.save|.*\.(load_state_dict|set_state_dict|set_lr)")
# Python's own modules, the frameworks, and ours.
_NEVER_FOLLOWED = re.compile(
    r"/lib/python3[^/]*/(?!(site|dist)-packages/)|/(site|dist)-packages/(torch|paddle|numpy)/"
    r"|/elastic/(runtime|frameworks|checkpoint)/"
)
# Methods that set a random generator, wherever it stood.
_RESEEDS = {"seed", "manual_seed", "set_state", "setstate"}
# The generator that one of these gets is resumed with it.
_MAKES_LOADER = re.compile(r".*(Loader|Sampler)")


class Source(Enum):
    """Origins that are no variable."""

    CLOCK = "a clock"
    CHANGE = "an assignment of anything but the value from before the loop"
    STATE = "a plain copy of what the state holds"
    WEIGHTS = "a copy of a model or of its weights"
    PASS = "the step or the epoch that the loop has yielded"


@dataclass(frozen=True)
class Variable:
    """A name, an attribute or an item. Two ways to reach one are equal."""

    owner: Hashable
    name: Hashable
    label: str = field(compare=False)
    # Before the loop.
    value: Any = field(compare=False)
    is_in_state: bool = field(default=False, compare=False)
    # Whether it was reached in a library's code, and not in the script's.
    is_in_library: bool = field(default=False, compare=False)


Origins = frozenset[Variable | Source]
_NONE: Origins = frozenset()
_NO_ARGUMENTS = ast.Call(ast.Name("function"), [], [])


@dataclass(eq=False)
class _Condition:
    """An `if` statement, with the origins at the end of its body and after the whole of it."""

    test: ast.expr
    if_true: dict[Variable, Origins] = field(default_factory=dict)
    afterwards: dict[Variable, Origins] = field(default_factory=dict)


@dataclass(eq=False)
class _Scope:
    """The variables of the loop's own function, or of one call that is followed."""

    filename: str
    globals: Mapping[str, Any]
    # The variables of the loop's function, or those that a called function closes over.
    outer: Mapping[str, Any]
    locals: dict[str, Any] = field(default_factory=dict)
    # The code of the calls that are under way.
    calls: tuple[CodeType, ...] = ()
    inner_loops: int = 0
    # What decides whether the current statement runs: the tests around it, and earlier jumps.
    tests: Origins = _NONE
    jumps: Origins = _NONE
    may_have_jumped: bool = False
    returned: Origins = _NONE
    # The earlier ones whose tests would still give what they gave.
    conditions: list[_Condition] = field(default_factory=list)

    @property
    def library_depth(self) -> int:
        return sum(not is_script_file(code.co_filename) for code in self.calls)


class RunningLoop(NamedTuple):
    """A loop of the script's that is waiting for an item."""

    frame: FrameType
    # A `while` is given as the `for` that does the same.
    node: ast.For
    # The statements that follow it in its function.
    afterwards: list[ast.stmt]
    # Whether it gets its items by `next`, and not in its header.
    calls_next: bool = False


def find_running_loop(*, follows_next: bool = False) -> RunningLoop | None:
    """Returns the script's `for` that has called us, or else the loop that calls `next` on us."""
    frame = find_script_frame()
    if frame is None:
        return None
    statements = statements_around(frame)
    for node, afterwards in statements:
        if isinstance(node, ast.For) and frame.f_lineno < node.body[0].lineno:
            return RunningLoop(frame, node, afterwards)
    if not (follows_next and statements and _calls_next(statements[-1][0])):
        return None

    # The first item may be fetched ahead of the loop, or in a function that the loop calls.
    _, later = statements[-1]
    following = [(node, later[index + 1 :]) for index, node in enumerate(later)]
    statements = [pair for pair in reversed(following) if _calls_next(pair[0])] + statements
    callers = [caller for caller in script_frames() if caller is not frame]
    while True:
        for node, afterwards in reversed(statements):
            if isinstance(node, ast.For | ast.While):
                return RunningLoop(frame, _as_for(node), afterwards, calls_next=True)
        if not callers:
            return None
        frame = callers.pop()
        statements = statements_around(frame)


def statements_around(frame: FrameType) -> list[tuple[ast.AST, list[ast.stmt]]]:
    """Returns its function's running statements, outermost first, each with those after it."""
    statements: list[tuple[ast.AST, list[ast.stmt]]] = []
    node: ast.AST = parse(frame.f_code.co_filename)
    afterwards: list[ast.stmt] = []
    while found := _statement_at(node, frame.f_lineno):
        node, later = found
        afterwards = later + afterwards
        statements.append((node, afterwards))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            statements = []
            afterwards = []
    return statements


def _calls_next(statement: ast.AST) -> bool:
    callees = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(ast.unparse(callee).rpartition(".")[2] in ("next", "__next__") for callee in callees)


def _as_for(loop: ast.For | ast.While) -> ast.For:
    if isinstance(loop, ast.For):
        return loop
    leave = ast.copy_location(ast.Break(), loop)
    body = [ast.If(loop.test, [], [leave]), *loop.body]
    return ast.copy_location(ast.For(ast.Tuple([]), ast.Constant(None), body, []), loop)


def _statement_at(parent: ast.AST, line: int) -> tuple[ast.AST, list[ast.stmt]] | None:
    """Returns the child statement that has that line, and the rest of its block."""
    for _, block in ast.iter_fields(parent):
        for index, child in enumerate(block if isinstance(block, list) else ()):
            is_statement = isinstance(child, ast.stmt | ast.ExceptHandler)
            if is_statement and child.lineno <= line <= child.end_lineno:
                return child, block[index + 1 :]
    return None


class VariableFlow:
    """Interprets statements on origins in place of values, and collects what they decide."""

    def __init__(self, frame: FrameType, kept_ids: set[int]) -> None:
        """`kept_ids` are those of the objects that a restart restores."""
        self._kept_ids = kept_ids
        outer = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        self._scope = _Scope(frame.f_code.co_filename, frame.f_globals, outer)
        self._calls_followed = 0
        self.origins: dict[Variable, Origins] = {}
        # Those whose value from before the pass is read, and those where it is compared by size.
        self.read: set[Variable | Source] = set()
        self.compared: set[Variable | Source] = set()
        # Those that a scheduler's function reads.
        self.scheduled: set[Variable | Source] = set()
        # For each one that decides a file, the training or the loop's end, the first such place.
        self.effects: dict[Variable | Source, str] = {}

    def run_pass(self, loop: ast.For, *, counter: ast.Name | None = None) -> None:
        """Interprets the loop's body once. `counter` is a target that counts the passes."""
        self._assign(loop.target, frozenset([Source.PASS]))
        if variable := self._find(counter):
            del self.origins[variable]
            variable = replace(variable, value=0)
            self.origins[variable] = frozenset([variable, Source.CHANGE])
        self.run(loop.body)
        self._scope.jumps = _NONE

    def run(self, statements: Iterable[ast.stmt]) -> None:
        """Interprets those statements in order."""
        for statement in statements:
            self._run_statement(statement)

    def _run_statement(self, node: ast.stmt) -> None:
        scope = self._scope
        match node:
            case ast.Assign(targets, value):
                self._run_assignment(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._run_assignment([target], value)
            case ast.AugAssign(target, _, value):
                self._update(target, self._evaluate(target) | self._evaluate(value))
            case ast.If(test, body, orelse) if (flag := self._flag(test)) is not None:
                self.run(body if flag else orelse)
            case ast.If(test, body, orelse):
                self._run_if(test, body, orelse)
            case ast.Try(body, handlers, orelse, finalbody):
                self.run(body)
                self._run_branches(_NONE, [orelse, *(handler.body for handler in handlers)])
                self.run(finalbody)
            case ast.For(target, items, body):
                self._assign(target, self._evaluate(items))
                self._run_inner_loop(_NONE, body)
            case ast.While(test, body):
                self._run_inner_loop(self._evaluate(test), body)
            case ast.With(items, body):
                for item in items:
                    self._assign(item.optional_vars, self._evaluate(item.context_expr))
                self.run(body)
            case ast.Return(value):
                origins = self._evaluate(value)
                # A tuple's items cannot be told apart afterwards, and most are innocent.
                if not isinstance(value, ast.Tuple):
                    scope.returned |= origins | scope.tests
                self._jump(node, ends_loop=not scope.calls)
            case ast.Break():
                self._jump(node, ends_loop=not (scope.calls or scope.inner_loops))
            case ast.Continue():
                self._jump(node, ends_loop=False)
            case ast.Expr(value):
                self._evaluate(value)

    def _flag(self, test: ast.expr) -> bool | None:
        """Returns the value of a test that is only an option, so that an unused one is skipped."""
        value = self._value_of(test)
        return value if isinstance(value, bool) and self._trusts_flags() else None

    def _trusts_flags(self) -> bool:
        """Returns False where a later pass may well have changed one."""
        return self._scope.library_depth > 0

    def _run_assignment(self, targets: list[ast.expr], value: ast.expr) -> None:
        match targets, value:
            case [ast.Tuple(names)], ast.Tuple(values) if len(names) == len(values):
                for name, origins in zip(names, list(map(self._evaluate, values)), strict=True):
                    self._assign(name, origins)
                for name, item in zip(names, values, strict=True):
                    self._note_reset(name, item)
                return
        origins = self._evaluate(value)
        copied = self._find(value)
        if isinstance(value, ast.Constant):
            # As with `is_best = True`.
            origins |= self._scope.tests
        elif copied and copied.is_in_state:
            origins |= {Source.STATE}
        for target in targets:
            self._assign(target, origins)
            self._note_reset(target, value)

    def _note_reset(self, target: ast.expr, value: ast.expr) -> None:
        """Notes if the target has just got the value that a restart gives it too."""
        variable = self._find(target)
        if variable is None or variable not in self.origins or self._scope.may_have_jumped:
            return
        first = variable.value
        match value:
            case ast.Constant(constant):
                is_reset = type(first) in (int, float) and first == constant
            case ast.List([]):
                is_reset = type(first) is list and not first
            case _:
                is_reset = False
        if is_reset:
            self.origins[variable] -= {Source.CHANGE}

    def _run_if(self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        """Also knows that the body of an earlier `if` has run, if this test implies that one."""
        scope = self._scope
        origins = self._evaluate(test)
        known: dict[Variable, Origins] = {}
        for earlier in scope.conditions:
            if implies(test, earlier.test, self._value_of):
                known |= {
                    variable: if_true
                    for variable, if_true in earlier.if_true.items()
                    if self.origins.get(variable) == earlier.afterwards[variable]
                }
        condition = _Condition(test)
        scope.conditions.append(condition)
        condition.if_true = self._run_branches(origins, [body, orelse], known_in_first=known)
        condition.afterwards = dict(self.origins)

    def _run_branches(
        self,
        test: Origins,
        branches: list[list[ast.stmt]],
        known_in_first: Mapping[Variable, Origins] | None = None,
    ) -> dict[Variable, Origins]:
        """Interprets each branch, after which a variable has the origins of all of them.

        Returns the origins at the end of the first.
        """
        scope = self._scope
        outer_tests = scope.tests
        before = self.origins
        results = []
        outer_conditions = set(scope.conditions)
        scope.tests |= test
        for branch in branches:
            self.origins = {**before, **known_in_first} if known_in_first else dict(before)
            known_in_first = None
            self.run(branch)
            results.append(self.origins)
            # An `if` inside the branch may not have been reached.
            scope.conditions = [known for known in scope.conditions if known in outer_conditions]
        scope.tests = outer_tests
        self.origins = {
            variable: _NONE.union(*(result.get(variable, {variable}) for result in results))
            for variable in set().union(*results)
        }
        return results[0]

    def _run_inner_loop(self, test: Origins, body: list[ast.stmt]) -> None:
        scope = self._scope
        jumps = scope.jumps
        may_have_jumped = scope.may_have_jumped
        scope.inner_loops += 1
        self._run_branches(test, [body])
        scope.inner_loops -= 1
        scope.jumps = jumps
        scope.may_have_jumped = may_have_jumped

    def _jump(self, node: ast.stmt, *, ends_loop: bool) -> None:
        """Notes a `break`, `continue` or `return`, on whose tests later statements depend."""
        if ends_loop:
            self._note_effect(node, _NONE)
        else:
            self._scope.jumps |= self._scope.tests
            self._scope.may_have_jumped = True

    def _note_effect(self, node: ast.stmt | ast.expr, origins: Origins) -> None:
        """Notes that the origins, and the tests around that node, decide what it does."""
        scope = self._scope
        text = linecache.getline(scope.filename, node.lineno).strip()
        for origin in origins | scope.tests | scope.jumps:
            self.effects.setdefault(origin, f"`{text}` at {scope.filename}:{node.lineno}")

    def _update(self, target: ast.expr, origins: Origins) -> None:
        """Does as `_assign`, for a change in place."""
        variable = self._find(target)
        if variable and variable.is_in_state:
            self._note_effect(target, origins)
        else:
            self._assign(target, origins)

    def _assign(self, target: ast.expr | None, origins: Origins) -> None:
        if target is None:
            return
        self._scope.conditions = [
            earlier for earlier in self._scope.conditions if not reads(earlier.test, target)
        ]
        variable = self._find(target)
        is_in_state = variable and variable.is_in_state and not isinstance(target, ast.Name)
        if isinstance(target, ast.Tuple | ast.List):
            for item in target.elts:
                self._assign(item, origins)
        elif is_in_state or ast.unparse(target).endswith("['lr']"):
            self._note_effect(target, origins)
        elif variable:
            self.origins[variable] = origins | {Source.CHANGE}
            if variable.owner is self._scope:
                self._scope.locals[str(variable.name)] = MISSING

    def _evaluate(self, node: ast.AST | None) -> Origins:
        """Returns the origins of an expression's value."""
        if node is None:
            return _NONE
        if variable := self._find(node):
            return self._read(variable)
        match node:
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, orelse) if (flag := self._flag(test)) is not None:
                return self._evaluate(body if flag else orelse)
            case ast.BinOp(amount, ast.Div() | ast.FloorDiv(), divisor):
                origins = self._evaluate(amount)
                divisors = self._evaluate(divisor)
                # A speed differs from run to run in any case.
                return divisors if Source.CLOCK in divisors else origins | divisors
            case ast.NamedExpr(target, value):
                origins = self._evaluate(value)
                self._assign(target, origins)
                return origins
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                before = dict(self.origins)
                for generator in node.generators:
                    self._assign(generator.target, self._evaluate(generator.iter))
                origins = self._evaluate_all(ast.iter_child_nodes(node))
                self.origins = before
                return origins
        origins = self._evaluate_all(ast.iter_child_nodes(node))
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS):
            self.compared |= origins
        return origins

    def _evaluate_all(self, nodes: Iterable[ast.AST]) -> Origins:
        return _NONE.union(*map(self._evaluate, nodes))

    def _read(self, variable: Variable) -> Origins:
        if is_random_generator(variable.value) and not variable.is_in_state:
            # Whatever gets it draws from it, and so changes it.
            self.origins.setdefault(variable, frozenset([variable]))
        origins = self.origins.get(variable, frozenset([variable]))
        if isinstance(variable.value, dict | list):
            items = (item for item in self.origins if item.owner == id(variable.value))
            origins = origins.union(*(self.origins[item] for item in items))
        if variable in origins:
            self.read |= origins
        return origins - {Source.STATE, Source.CHANGE}

    def _call(self, node: ast.Call) -> Origins:
        returned, is_in_library = self._follow(node)
        if returned is None:
            return self._call_unread(node)
        # A library is read only in part, so its call also counts for what its name suggests.
        return returned | self._call_unread(node) if is_in_library else returned

    def _call_unread(self, node: ast.Call) -> Origins:
        """Interprets a call by its name alone."""
        callee = ast.unparse(node.func)
        method = callee.rpartition(".")[2]
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        owner = self._find(receiver)
        if method == "initial_seed":
            # It is no draw, and does not depend on any.
            return _NONE
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if _MAKES_LOADER.fullmatch(callee):
            arguments = [given for given in arguments if not self._is_random_generator(given)]
        origins = self._evaluate_all(arguments)
        if receiver and method in _RESEEDS and self._is_random_generator(receiver):
            self._assign(receiver, origins)
            return origins
        if receiver and owner and isinstance(owner.value, list | set | deque):
            if method in _GROWING_METHODS:
                self._update(receiver, origins | self.origins.get(owner, {owner}))
                return _NONE
            if method == "clear":
                self._update(receiver, _NONE)
                self._note_reset(receiver, ast.List([]))
                return _NONE
        origins |= self._evaluate(receiver)
        if owner and method == "step":
            origins |= self._run_schedule(owner.value)
        if self._has_effect(node, callee):
            self._note_effect(node, origins)
        if method in ("min", "max"):
            self.compared |= origins
        if method in _CLOCKS:
            return frozenset([Source.CLOCK])
        if method in ("state_dict", "deepcopy"):
            return frozenset([Source.WEIGHTS])
        if callee == "next" and node.args and self._is_count(node.args[0]):
            self._assign(node.args[0], origins)
            return origins
        # A script that counts its draws does so to find its place in the data again.
        return _NONE if callee == "next" else origins

    def _has_effect(self, node: ast.Call, callee: str) -> bool:
        """Returns whether the call writes a file, or decides the training or its end."""
        if self._scope.library_depth:
            return bool(_LIBRARY_EFFECT.fullmatch(callee))
        return bool(_TRAINS.fullmatch(callee)) or _writes_file(node, callee)

    def _is_count(self, node: ast.expr) -> bool:
        return type(self._value_of(node)) is itertools.count

    def _is_random_generator(self, node: ast.expr) -> bool:
        variable = self._find(node)
        return variable is not None and is_random_generator(variable.value)

    def _run_schedule(self, scheduler: object) -> Origins:
        """Returns the origins of what the functions of a `LambdaLR` return."""
        origins = _NONE
        for function in _functions_of(scheduler):
            origins |= self._run_function(function, MISSING, _NO_ARGUMENTS) or _NONE
        self.scheduled |= origins
        return origins

    def _follow(self, node: ast.Call) -> tuple[Origins | None, bool]:
        """Runs through the called function if it can, and returns whether that is a library's."""
        function, instance = self._find_function(node.func)
        # A lambda's source is known only by its line, which may have several.
        if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
            return None, False
        is_in_library = not is_script_file(function.__code__.co_filename)
        return self._run_function(function, instance, node), is_in_library

    def _may_follow(self, function: FunctionType, instance: object) -> bool:
        if function.__code__ in self._scope.calls or self._calls_followed >= _MAX_CALLS:
            return False
        if is_script_file(function.__code__.co_filename):
            return True
        # A library keeps its state in objects, and those of the script's state lose nothing.
        may_lose = instance is not MISSING and id(instance) not in self._kept_ids
        return may_lose and self._scope.library_depth < _LIBRARY_DEPTH

    def _run_function(self, function: object, instance: object, node: ast.Call) -> Origins | None:
        """Interprets a function's body with the call's arguments, if it is one to follow."""
        caller = self._scope
        if not (isinstance(function, FunctionType) and self._may_follow(function, instance)):
            return None
        body = _find_body(function.__code__)
        if body is None:
            return None
        self._calls_followed += 1
        code = function.__code__
        scope = _Scope(
            filename=code.co_filename,
            globals=function.__globals__,
            outer=_closure_of(function),
            locals=dict.fromkeys(code.co_varnames + code.co_cellvars, MISSING),
            calls=(*caller.calls, code),
            may_have_jumped=caller.may_have_jumped,
        )
        names = list(code.co_varnames[: code.co_argcount])
        if instance is not MISSING and names:
            scope.locals[names.pop(0)] = instance
        arguments = dict(zip(names, node.args, strict=False))
        arguments |= {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
        for name, argument in arguments.items():
            scope.locals[name] = self._value_of(argument)
            self.origins[Variable(scope, name, name, MISSING)] = self._evaluate(argument)
        scope.jumps = caller.tests | caller.jumps
        self._scope = scope
        self.run(body)
        self._scope = caller
        self.origins = {key: value for key, value in self.origins.items() if key.owner is not scope}
        return scope.returned

    def _find_function(self, callee: ast.expr) -> tuple[object, object]:
        """Returns what a call runs, and for a method its instance."""
        value = self._value_of(callee)
        if isinstance(value, FunctionType):
            return inspect.unwrap(value), MISSING
        method = "__call__"
        if value is MISSING and isinstance(callee, ast.Attribute):
            value = self._value_of(callee.value)
            method = callee.attr
        return self._method_of(value, method), value

    def _method_of(self, value: object, name: str) -> object:
        function = inspect.getattr_static(type(value), name, None)
        return inspect.unwrap(function) if isinstance(function, FunctionType) else None

    def _members_of(self, owner: object) -> Mapping[str, Any]:
        return members_of(owner)

    def _find(self, node: ast.AST | None) -> Variable | None:
        """Returns the variable that an expression names, if it is one."""
        scope = self._scope
        match node:
            case ast.Name(name) if name in scope.locals:
                return self._variable(scope, name, scope.locals[name])
            case ast.Name(name) if name in scope.outer:
                return self._variable("outer", name, scope.outer[name])
            case ast.Name(name):
                value = scope.globals.get(name, MISSING)
                return self._variable(id(scope.globals), name, value)
            case ast.Attribute(parent, name):
                owner = self._value_of(parent)
                return self._member(node, owner, self._members_of(owner), name)
            case ast.Subscript(parent, ast.Constant(key)) | ast.Call(
                ast.Attribute(parent, "get"), [ast.Constant(key), *_]
            ):
                owner = self._value_of(parent)
                if isinstance(owner, dict):
                    return self._member(node, owner, owner, key)
                # As in `best = [inf]`. In a list that the pass has changed, items may have moved.
                is_item = type(owner) is list and type(key) is int and key < len(owner)
                if is_item and self._find(parent) not in self.origins:
                    return self._member(node, owner, {key: owner[key]}, key)
        return None

    def _variable(self, owner: Hashable, name: str, value: object) -> Variable:
        return Variable(owner, name, name, value, is_in_state=id(value) in self._kept_ids)

    def _member(
        self, node: ast.AST, owner: object, members: Mapping[Any, Any], name: Hashable
    ) -> Variable | None:
        if not (members or isinstance(owner, dict)):
            return None
        value = members.get(name, MISSING)
        label = ast.unparse(node)
        if isinstance(node, ast.Attribute) and label.startswith("self."):
            label = f"{type(owner).__name__}.{node.attr}"
        is_in_state = bool({id(owner), id(value)} & self._kept_ids)
        is_in_library = self._scope.library_depth > 0
        return Variable(
            id(owner), name, label, value, is_in_state=is_in_state, is_in_library=is_in_library
        )

    def _value_of(self, node: ast.AST) -> Any:
        """Returns the object that an expression has now, or `MISSING`."""
        variable = self._find(node)
        return variable.value if variable and self._is_unchanged(variable) else MISSING

    def _is_unchanged(self, variable: Variable) -> bool:
        """Returns whether it may still hold the object that it held before the loop."""
        return variable.owner is self._scope or variable in self.origins.get(variable, {variable})


def is_random_generator(value: object) -> bool:
    """Returns whether it is one of Python's, NumPy's or torch's, other than the global ones."""
    kind = type(value)
    if kind in (random.Random, np.random.Generator, np.random.RandomState):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and kind is torch.Generator and value is not torch.default_generator


def members_of(value: object) -> Mapping[str, Any]:
    """Returns an object's attributes, without running any of its code."""
    try:
        members: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return members


@functools.cache
def _find_body(code: CodeType) -> list[ast.stmt] | None:
    """Returns the statements of a function, or None if it is not to be followed."""
    if code.co_flags & inspect.CO_GENERATOR or _NEVER_FOLLOWED.search(code.co_filename):
        return None
    # Several on one line cannot be told apart, so all of them count.
    lambdas: list[ast.stmt] = []
    for node in ast.walk(parse(code.co_filename)):
        match node:
            case ast.FunctionDef(name=code.co_name):
                first = node.decorator_list[0] if node.decorator_list else node
                if first.lineno == code.co_firstlineno:
                    return node.body
            case ast.Lambda(lineno=code.co_firstlineno) if code.co_name == "<lambda>":
                lambdas.append(ast.copy_location(ast.Return(node.body), node))
    return lambdas or None


def _functions_of(scheduler: object) -> list[object]:
    """Returns the functions of a torch or Paddle scheduler, and of those that it is made of."""
    members = members_of(scheduler)
    functions = [*members.get("lr_lambdas", ()), members.get("lr_lambda")]
    for part in members.get("_schedulers", ()):
        functions += _functions_of(part)
    return [
        function.func if type(function) is functools.partial else function for function in functions
    ]


def _closure_of(function: FunctionType) -> Mapping[str, Any]:
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        # One of them has not been assigned yet.
        return {}
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _writes_file(node: ast.Call, callee: str) -> bool:
    if callee == "print":
        files = [ast.unparse(keyword.value) for keyword in node.keywords if keyword.arg == "file"]
        return bool(files) and not _TERMINAL.search(files[0])
    return bool(_WRITES_FILE.fullmatch(callee)) and not _TERMINAL.search(callee)
