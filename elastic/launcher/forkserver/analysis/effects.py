"""What one statement of a script may do to the imports that follow it.

Whatever is neither understood here nor listed in `harmless` is `Unknown`.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from elastic.launcher.forkserver.analysis.allowlist import (
    is_harmless_call,
    is_harmless_method,
    is_harmless_setting,
)
from elastic.launcher.forkserver.analysis.scopes import (
    Data,
    Definition,
    Instance,
    Named,
    Scope,
    own_nodes,
)


@dataclass(frozen=True)
class VariableChange:
    name: str
    # None if only running the script would tell.
    value: str | None
    only_if_unset: bool = False


@dataclass(frozen=True)
class PathChange:
    folder: str | None
    in_front: bool


@dataclass(frozen=True)
class WarningFilter:
    action: str
    message: str = ""
    category: str = "builtins.Warning"
    module: str = ""


@dataclass(frozen=True)
class LoggingSetUp:
    """It may give the root logger a handler."""


@dataclass(frozen=True)
class Import:
    module: str
    certain: bool


@dataclass(frozen=True)
class OwnCall:
    callee: Definition
    certain: bool


@dataclass(frozen=True)
class Unknown:
    """It may do anything, so later imports are left to the workers."""

    what: str


@dataclass(frozen=True)
class Blind(Unknown):
    """And it is meant to change what imports see, so not even a library's own may come early."""


Effect = VariableChange | PathChange | WarningFilter | LoggingSetUp | Import | OwnCall | Unknown

_SETS_ANY_VARIABLE = Blind("may set any variable")
_ENVIRONMENTS = ("os.environ", "os.environb")
_IMPORT_STATE = (*_ENVIRONMENTS, "sys.path", "sys.modules", "sys.meta_path")
_BLINDING_CALLS = frozenset(
    {
        "builtins.exec",
        "os.sched_setaffinity",
        "site.addsitedir",
        "sys.meta_path.insert",
        "sys.setdlopenflags",
    }
)
_FILTER_PARAMETERS = {
    "warnings.filterwarnings": ("action", "message", "category", "module"),
    "warnings.simplefilter": ("action", "category"),
}


def effects_of(statement: ast.stmt, scope: Scope) -> Iterator[Effect]:
    """Of the statement itself, not of the statements inside it."""
    for node, parent in own_nodes(statement):
        if isinstance(node, ast.Call):
            alone = parent is statement and getattr(statement, "value", None) is node
            yield from _call(node, scope, alone)
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            if not isinstance(node.ctx, ast.Load):
                yield from _store(node, statement, scope)
            elif scope.dotted(node) in _IMPORT_STATE and not _stays_in_sight(node, parent, scope):
                yield Blind(f"hands on {scope.dotted(node)}")
    for decorator in getattr(statement, "decorator_list", ()):
        if not (isinstance(decorator, ast.Call) and is_harmless_call(scope.dotted(decorator.func))):
            yield from _other_call(decorator, scope, alone=False)
    match statement:
        case ast.Global() | ast.Nonlocal():
            yield Unknown(f"rebinds {statement.names[0]}")
        case ast.With(items=items) if not all(isinstance(i.context_expr, ast.Call) for i in items):
            yield Unknown("enters a context")


def _call(call: ast.Call, scope: Scope, alone: bool) -> Iterator[Effect]:
    """`alone` is false for a call inside a larger expression, which may skip it."""
    callee = scope.dotted(call.func)
    if callee == "logging.basicConfig" or getattr(call.func, "attr", "") == "addHandler":
        yield LoggingSetUp()
    match callee, call.args:
        case "os.environ.setdefault", [name, value]:
            yield _change(name, value if alone else None, scope, only_if_unset=True)
        case "os.environ.pop" | "os.putenv" | "os.unsetenv", [name, *_]:
            yield _change(name, None, scope)
        case "os.environ.update", [ast.Dict() as changes] if not call.keywords:
            yield from _changes(changes, scope, alone)
        case "os.environ.update", []:
            for keyword in call.keywords:
                yield _change(ast.Constant(keyword.arg), keyword.value if alone else None, scope)
        case ("sys.path.append" | "sys.path.extend", [folder]):
            yield PathChange(scope.text(folder), in_front=False)
        case "sys.path.insert", [_, folder]:
            yield PathChange(scope.text(folder), in_front=True)
        case "importlib.import_module" | "builtins.__import__", [name] if scope.text(name):
            yield Import(scope.text(name) or "", alone)
        case "builtins.open", [_, *modes]:
            modes += [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
            if modes and scope.text(modes[0]) not in ("r", "rb", "rt"):
                yield Unknown("writes a file")
        case _ if callee in _FILTER_PARAMETERS and alone:
            yield _warning_filter(call, _FILTER_PARAMETERS[callee], scope)
        case "warnings.catch_warnings", _ if call.keywords:
            yield _warning_filter(call, (), scope)
        case _:
            yield from _other_call(call.func, scope, alone)


def _other_call(function: ast.expr, scope: Scope, alone: bool) -> Iterator[Effect]:
    meaning = scope.meaning(function)
    callee = scope.dotted(function)
    if isinstance(meaning, Definition):
        yield OwnCall(meaning, alone)
    elif callee.rpartition(".")[0] in _ENVIRONMENTS or "dotenv" in callee:
        if not is_harmless_call(callee) and callee != "os.environb.get":
            yield _SETS_ANY_VARIABLE
    elif callee in _BLINDING_CALLS:
        yield Blind(f"calls {ast.unparse(function)}")
    elif not is_harmless_call(callee) and not (
        isinstance(function, ast.Attribute)
        and is_harmless_method(function.attr, of_data=isinstance(meaning, Data))
    ):
        yield Unknown(f"calls {ast.unparse(function)}")


def _store(
    target: ast.Name | ast.Attribute | ast.Subscript, statement: ast.stmt, scope: Scope
) -> Iterator[Effect]:
    in_place = isinstance(statement, ast.AugAssign)
    if isinstance(target, ast.Name) and not (in_place and scope.dotted(target)):
        return
    changed = scope.dotted(target.value if isinstance(target, ast.Subscript) else target)
    match target, changed, statement:
        case ast.Subscript(slice=name), "os.environ", _:
            plain = isinstance(statement, ast.Assign) and target in statement.targets
            yield _change(name, getattr(statement, "value", None) if plain else None, scope)
        case _, "os.environ", ast.AugAssign(op=ast.BitOr(), value=ast.Dict() as changes):
            yield from _changes(changes, scope, alone=True)
        case ast.Attribute(), "sys.path", ast.AugAssign():
            yield PathChange(None, in_front=False)
        case _ if changed in _IMPORT_STATE:
            yield Blind(f"changes {changed}")
        case ast.Attribute(value=ast.Name() as owner) | ast.Subscript(
            value=ast.Name() as owner
        ), _, _ if isinstance(scope.meaning(owner), Data | Instance):
            pass
        case _ if not is_harmless_setting(changed):
            yield Unknown(f"changes {ast.unparse(target)}")


def _stays_in_sight(node: ast.expr, parent: ast.AST, scope: Scope) -> bool:
    """Whether whatever this use of `os.environ` or the like does to it will be noticed."""
    match parent:
        case ast.Attribute() | ast.Subscript() | ast.Compare() | ast.BinOp() | ast.FormattedValue():
            return True
        case ast.For() | ast.comprehension() | ast.Starred():
            return True
        case ast.Assign(targets=[ast.Name()]):
            return True
        case ast.Dict(keys=keys, values=values):
            return keys[values.index(node)] is None if node in values else False
        case ast.Call(func=function, keywords=keywords):
            callee = scope.dotted(function)
            unpacked = any(k.arg is None and k.value is node for k in keywords)
            if unpacked or callee.startswith("subprocess."):
                return True
            return callee.startswith(("builtins.", "json.", "copy.")) and is_harmless_call(callee)
    return False


def _changes(changes: ast.Dict, scope: Scope, alone: bool) -> Iterator[Effect]:
    for name, value in zip(changes.keys, changes.values, strict=True):
        yield _change(name, value if alone else None, scope)


def _change(
    name: ast.expr | None, value: ast.expr | None, scope: Scope, only_if_unset: bool = False
) -> Effect:
    variable = scope.text(name)
    if not variable:
        return _SETS_ANY_VARIABLE
    return VariableChange(variable, scope.text(value), only_if_unset)


def _warning_filter(call: ast.Call, positional: tuple[str, ...], scope: Scope) -> Effect:
    given = dict(zip(positional, call.args, strict=False))
    given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
    fields = {}
    for name, node in given.items():
        meaning = scope.meaning(node)
        is_class = name == "category" and isinstance(meaning, Named)
        text = scope.dotted(node) if is_class else scope.text(node)
        if text is not None and name in _FILTER_PARAMETERS["warnings.filterwarnings"]:
            fields[name] = text
    understood = len(fields) == len(call.args) + len(call.keywords)
    # In a worker the script's filters outrank those that libraries add, so an error would be fatal
    # where a library had meant to hide the warning.
    if not understood or fields.get("action", "error") == "error":
        return Unknown("changes what warnings do")
    return WarningFilter(**fields)
