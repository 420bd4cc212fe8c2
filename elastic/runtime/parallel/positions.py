"""Refuses a script that picks parameters by their position, where a rank lacks some of them.

With `pp`, or with `ep` over listed experts, `list(model.parameters())[:k]` is another `k` than in
the whole model, whether it is frozen or made a parameter group. Nothing in the result tells that
from a choice by name, so the statement that asks for the list is read.
"""

import ast
import functools
import inspect
import itertools
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from elastic.errors import TrainingError
from elastic.framework import FRAMEWORKS
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.runtime.parallel.plan import Module
from elastic.runtime.script_code import is_marked_per_rank, is_script_file, parse

_PARAMETERS = {"parameters", "named_parameters"}
_LISTS = {*_PARAMETERS, "modules", "named_modules", "sublayers", "named_sublayers"}
_KEEPS_POSITIONS = {"list", "tuple", "dict", "iter", "items", "keys", "values"}
_REORDERS = {"filter", "reversed", "sorted"}
_Loop = ast.For | ast.comprehension
# An expression that goes by position, and its bounds. None stands for one that cannot be known.
_Cut = tuple[ast.expr, list[ast.expr | None]]


def guard_positions(
    model: Module,
    placements: Sequence[ParamPlacement],
    method: str,
    *,
    is_compiling: Callable[[], bool] = bool,
) -> None:
    """Guards the modules of which ranks hold different parts.

    `method` names the framework's walk through modules, on which `parameters` and the like rest.
    """
    inside: dict[str, list[ParamPlacement]] = defaultdict(list)
    for placement in placements:
        parts = placement.names[0].split(".")
        for depth in range(len(parts)):
            inside[".".join(parts[:depth])].append(placement)
    for name, module in list(model.named_modules()):
        own = inside[name]
        stages = {stage for placement in own for stage in placement.stages}
        owners = {placement.owner for placement in own}
        everywhere = [
            placement.stages == stages and (placement.owner is None or len(owners) == 1)
            for placement in own
        ]
        if not all(everywhere):
            module.__dict__[method] = _GuardedWalk(
                module,
                method,
                is_compiling=is_compiling,
                leading=len(list(itertools.takewhile(bool, everywhere))),
                trailing=len(list(itertools.takewhile(bool, reversed(everywhere)))),
            )


@dataclass(eq=False)
class _GuardedWalk:
    """Replaces a module's walk through its submodules."""

    module: Module
    method: str
    is_compiling: Callable[[], bool]
    # How many parameters, from either end, are at the same positions as in the whole module.
    leading: int
    trailing: int

    def __call__(self, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        # A look at the frames would break a compiler's graph.
        frame = None if self.is_compiling() else _asking_frame()
        if frame and is_script_file(frame.f_code.co_filename):
            self._check(frame)
        # As a generator, it is among the callers of an inner module's walk.
        yield from getattr(type(self.module), self.method)(self.module, *arguments, **keywords)

    def _check(self, frame: FrameType) -> None:
        filename = frame.f_code.co_filename
        for use, bounds in _cuts_of(filename, frame.f_lineno):
            positions = [_value_of(bound, frame) for bound in bounds]
            if all(at is not None and -self.trailing <= at <= self.leading for at in positions):
                continue
            text = linecache.getline(filename, use.lineno).strip()
            raise TrainingError(
                f"`{text}` at {filename}:{use.lineno} goes by position, and with pp or ep a rank "
                "lacks some of the model's parameters, so it would pick other ones. "
                "Freeze by name, or before elastic.parallelize, and make parameter groups by name. "
                "If a position among this rank's own is meant, end that line with the comment "
                "`# per rank`."
            )


def _asking_frame() -> FrameType | None:
    """Returns the nearest caller of a `_GuardedWalk` that is not a framework's."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in FRAMEWORKS:
        frame = frame.f_back
    return frame


def _value_of(bound: ast.expr | None, frame: FrameType) -> int | None:
    match bound:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            value = frame.f_locals.get(name, frame.f_globals.get(name))
            return value if type(value) is int else None
        case ast.UnaryOp(ast.USub(), operand):
            positive = _value_of(operand, frame)
            return None if positive is None else -positive
        case ast.BinOp(ast.Call(ast.Name("len")), ast.Sub(), operand):
            return _value_of(ast.UnaryOp(ast.USub(), operand), frame)
    return None


@functools.cache
def _cuts_of(filename: str, line: int) -> list[_Cut]:
    """Returns where the list that a line asks for is cut."""
    module = parse(filename)
    scope: ast.AST = module
    lines = range(line, line + 1)
    for node in ast.walk(module):
        if isinstance(node, ast.stmt | ast.Lambda) and node.lineno <= line <= (
            node.end_lineno or 0
        ):
            body = getattr(node, "body", None)
            end = body[0].lineno - 1 if isinstance(body, list) else node.end_lineno
            lines = range(node.lineno, max(line, end or 0) + 1)
            scope = node if isinstance(node, ast.FunctionDef) else scope
    lists = _Lists(scope, lines, {})
    cuts = [*lists.cuts(), *lists.cuts_in_callees(module)]
    return [cut for cut in cuts if not is_marked_per_rank(filename, cut[0])]


class _Lists:
    """Knows the expressions of one function that hold the list which those lines ask for."""

    def __init__(self, scope: ast.AST, lines: range, variables: dict[str, bool]) -> None:
        self._nodes = list(ast.walk(scope))
        self._lines = lines
        # For each variable that holds it, whether its positions are those of `parameters()`.
        self._variables = variables
        for node in self._nodes:
            match node:
                case ast.Assign([target], value) if (is_exact := self._is_exact(value)) is not None:
                    self._variables[ast.unparse(target)] = is_exact

    def cuts(self) -> list[_Cut]:
        return [cut for node in self._nodes for cut in self._cuts_by(node)]

    def cuts_in_callees(self, module: ast.Module) -> Iterator[_Cut]:
        """Yields the cuts of the module's own functions that are given the list."""
        functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        for node in self._nodes:
            if isinstance(node, ast.Call) and (function := functions.get(ast.unparse(node.func))):
                for parameter, given in zip(function.args.args, node.args, strict=False):
                    if self._is_exact(given) is not None:
                        # Its bounds have no values yet.
                        yield from _Lists(function, range(0), {parameter.arg: False}).cuts()

    def _is_exact(self, node: ast.expr) -> bool | None:
        """Returns whether it has the positions of `parameters()`, or None if it is no such list."""
        match node:
            case ast.Name() | ast.Attribute() if node.lineno >= self._lines.start:
                return self._variables.get(ast.unparse(node))
            case ast.Call(ast.Attribute(_, method)) if method in _LISTS:
                return method in _PARAMETERS if node.lineno in self._lines else None
            case ast.Call(ast.Name(function), [*_, inner]) | ast.Call(
                ast.Attribute(inner, function), []
            ) if function in _KEEPS_POSITIONS | _REORDERS:
                return self._is_exact(inner) and function in _KEEPS_POSITIONS
            case ast.ListComp(_, [loop]) | ast.GeneratorExp(_, [loop]):
                return self._is_exact(loop.iter) and not loop.ifs
        return None

    def _cuts_by(self, node: ast.AST) -> Iterator[_Cut]:
        """Yields the cuts that this node makes."""
        match node:
            case ast.Subscript(items, ast.Slice(lower, upper, step)):
                bounds = [bound for bound in (lower, upper) if bound]
                is_strided = step is not None and ast.unparse(step) != "-1"
                yield from self._cut(node, items, [None] if is_strided else [*bounds])
            case ast.Subscript(items, ast.Constant(int(index))) if index > 0:
                yield from self._cut(node, items, [ast.Constant(index + 1)])
            case ast.Subscript(items, ast.UnaryOp() as index) if ast.unparse(index) != "-1":
                yield from self._cut(node, items, [index])
            case ast.Call(function, [items, *bounds]) if ast.unparse(function).endswith("islice"):
                yield from self._cut(node, items, [*bounds])
            case ast.Call(ast.Name("zip"), [ast.Call(ast.Name("range"), [bound]), items]):
                yield from self._cut(node, items, [bound])
            case ast.For():
                yield from self._cuts_in_loop(node, node.body)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                for loop in node.generators:
                    yield from self._cuts_in_loop(loop, [node])

    def _cuts_in_loop(self, loop: _Loop, body: Sequence[ast.AST]) -> Iterator[_Cut]:
        inside = [node for statement in body for node in ast.walk(statement)]
        items = loop.iter
        counters = {
            ast.unparse(node.target)
            for node in inside
            if isinstance(node, ast.AugAssign) and ast.unparse(node.value) == "1"
        }
        match loop.target, loop.iter:
            case ast.Tuple([index, _]), ast.Call(ast.Name("enumerate"), [items, *_]):
                counters.add(ast.unparse(index))
            case index, ast.Call(ast.Name("range"), bounds):
                # Over the whole of `range(len(items))`, only a comparison cuts.
                is_whole = re.fullmatch(r"range\(len\([\w.]+\)\)", ast.unparse(loop.iter))
                for node in inside:
                    if not isinstance(node, ast.Subscript):
                        continue
                    if ast.unparse(node.slice) == ast.unparse(index):
                        items = node.value
                        counters.add(ast.unparse(index))
                        yield from self._cut(node, items, [] if is_whole else [*bounds])
        for node in inside:
            if isinstance(node, ast.Compare):
                sides = [node.left, *node.comparators]
                names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
                if any(name.id in counters for name in names):
                    others = [side for side in sides if ast.unparse(side) not in counters]
                    yield from self._cut(node, items, [*others])

    def _cut(
        self, node: ast.expr, items: ast.expr, bounds: list[ast.expr | None]
    ) -> Iterator[_Cut]:
        is_exact = self._is_exact(items)
        if is_exact is not None and bounds:
            yield node, bounds if is_exact else [None]
