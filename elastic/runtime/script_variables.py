"""Finds the variables of a script's loop that a restart would lose, by reading its source."""

import ast
import copy
import functools
import inspect
import linecache
import time
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from elastic.phrases import listed
from elastic.runtime.recovery.state_watch import parts_of

# A number that is this many seconds behind a clock is taken for a timer's start.
_RECENT = 600.0
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_RUN_BACKWARDS = (
    *(ast.Assign, ast.AnnAssign, ast.NamedExpr),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


def describe_unkept_variables(state: object) -> list[str]:
    """Returns advice on the `for` statement that is asking for its first item."""
    frame = _find_script_frame()
    if frame is None:
        return []
    filename = frame.f_code.co_filename
    found = _find_loop(_parse(filename), frame.f_lineno)
    if found is None:
        return []
    loop, scope = found
    variables = frame.f_globals | frame.f_locals
    advice = []
    carried = {name for name in _carried(loop) if _is_progress(variables.get(name))}
    if names := sorted(carried | _stepped_objects(loop, variables, state)):
        advice.append(
            f"carries {listed(names)} from one pass to the next, outside the state, so a restart "
            "would reset that. Keep it in the state's dict, or work it out anew in each pass"
        )
    if names := _read_afterwards(loop, scope, variables):
        advice.append(
            f"sets {listed(names)} for the code after it, and a restart may skip the loop. Keep "
            "that in the state's dict"
        )
    return [f"the loop at {filename}:{loop.lineno} {text}" for text in advice]


def _find_script_frame() -> FrameType | None:
    """Passes over our own frames, and generators such as a progress bar's."""
    frame = inspect.currentframe()
    while frame:
        is_ours = frame.f_globals.get("__name__", "").startswith("elastic.")
        if not is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
        frame = frame.f_back
    return frame


@functools.cache
def _parse(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        # The file has been edited since the script started.
        return ast.Module([], [])


def _find_loop(scope: ast.AST, line: int) -> tuple[ast.For, ast.AST] | None:
    """Returns the loop whose header has that line, and the function or module that it is in."""
    for node in _walk(scope):
        if isinstance(node, ast.For) and node.lineno <= line < node.body[0].lineno:
            return node, scope
        if isinstance(node, _SCOPES) and (found := _find_loop(node, line)):
            return found
    return None


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes of one scope, in the order in which they run."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _RUN_BACKWARDS):
        children.reverse()
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield ast.Name(node.target.id, ast.Load(), lineno=node.lineno)
    for child in children:
        yield child
        if not isinstance(child, _SCOPES):
            yield from _walk(child)


def _names_in(node: ast.AST) -> list[ast.Name]:
    return [child for child in _walk(node) if isinstance(child, ast.Name)]


def _written(names: list[ast.Name]) -> set[str]:
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _read_first(names: list[ast.Name]) -> set[str]:
    first_uses = {name.id: name.ctx for name in reversed(names)}
    return {name for name, use in first_uses.items() if isinstance(use, ast.Load)}


def _carried(loop: ast.For) -> set[str]:
    """Returns the variables that one pass may read as an earlier pass has left them."""
    assigned = _written([loop.target] if isinstance(loop.target, ast.Name) else [])
    return _written(_names_in(loop)) & _read_unassigned(loop.body, assigned)


def _read_unassigned(statements: list[ast.stmt], assigned: set[str]) -> set[str]:
    """Returns what they may read before assigning it, and adds what they always assign."""
    read = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            branches = [(body, set(assigned)) for body in (statement.body, statement.orelse)]
            read |= _read_first(_names_in(ast.Expr(statement.test))) - assigned
            for body, own in branches:
                read |= _read_unassigned(body, own)
            assigned |= branches[0][1] & branches[1][1]
        elif isinstance(statement, ast.For | ast.While | ast.With):
            header = copy.copy(statement)
            header.body = []
            read |= _read_first(_names_in(header)) - assigned
            assigned |= _written(_names_in(header))
            read |= _read_unassigned(statement.body, assigned)
        else:
            read |= _read_first(_names_in(statement)) - assigned
            assigned |= _written(_names_in(statement))
    return read


def _is_progress(value: object) -> bool:
    if hasattr(value, "state_dict"):
        return True
    if not isinstance(value, int | float):
        return False
    clocks = time.time(), time.monotonic()
    return not (value and any(0 <= now - value < _RECENT for now in clocks))


def _stepped_objects(loop: ast.For, variables: Mapping[str, Any], state: object) -> set[str]:
    """Returns the optimizers and schedulers that the loop steps, and that the state lacks."""
    kept = set(map(id, parts_of(state)))
    stepped = {
        node.value.id
        for node in _walk(loop)
        if isinstance(node, ast.Attribute) and node.attr == "step"
        if isinstance(node.value, ast.Name)
    }
    objects = {name: variables.get(name) for name in stepped - _written(_names_in(loop))}
    return {
        name
        for name, value in objects.items()
        if hasattr(value, "state_dict") and id(value) not in kept
    }


def _read_afterwards(loop: ast.For, scope: ast.AST, variables: Mapping[str, Any]) -> list[str]:
    later = [name for name in _names_in(scope) if name.lineno > (loop.end_lineno or 0)]
    return sorted(_written(_names_in(loop)) & _read_first(later) - variables.keys())
