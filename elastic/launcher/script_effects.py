"""What one statement of a script may do to the imports that follow it."""

import ast
import builtins
import os
import pathlib
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass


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
class OpaqueCall:
    """A call into code that may do either."""


@dataclass(frozen=True)
class Blind:
    """After this, nothing is known about what an import sees."""

    what: str


Effect = VariableChange | PathChange | OpaqueCall | Blind

_SETS_ANY_VARIABLE = Blind("may set any variable")
_BLINDING_CALLS = frozenset(
    {
        "builtins.exec",
        "os.sched_setaffinity",
        "site.addsitedir",
        "sys.meta_path.insert",
        "sys.setdlopenflags",
    }
)
_OPAQUE_STANDARD = ("builtins.__import__", "ctypes.", "importlib.import_module", "runpy.")
# Enough to work out a folder or a setting, and nothing that has an effect.
_PURE_NAMES: dict[str, object] = {
    "os": os,
    "os.path": os.path,
    "pathlib": pathlib,
    "pathlib.Path": pathlib.Path,
    "builtins.str": str,
}
_PURE_ATTRIBUTES = frozenset(
    "Path absolute abspath as_posix dirname expanduser fspath getcwd join normpath pardir parent "  # noqa: SIM905
    "parents path realpath resolve".split()
)
_PURE_NODES = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Load),
    *(ast.BinOp, ast.Add, ast.Div, ast.JoinedStr, ast.FormattedValue),
)


class Names:
    """What the names of one file stand for, as far as that can be told without running it."""

    def __init__(self, tree: ast.Module, path: str, trusted: Collection[str]) -> None:
        self._trusted = trusted
        self._constants: dict[str, object] = {"__file__": path}
        self._dotted: dict[str, str] = {}
        for node in ast.walk(tree):
            match node:
                case ast.Import(names=aliases):
                    for alias in aliases:
                        top = alias.name.partition(".")[0]
                        self._dotted[alias.asname or top] = alias.name if alias.asname else top
                case ast.ImportFrom(module=module, names=aliases):
                    for alias in aliases:
                        self._dotted[alias.asname or alias.name] = f"{module}.{alias.name}"
        for node in ast.walk(tree):
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    if self._resolve(value) in ("os.environ", "sys.path"):
                        self._dotted[name] = self._resolve(value)

    def effects(self, statement: ast.stmt, certain: bool) -> list[Effect]:
        """Of the statement itself, not of the statements inside it."""
        effects = [
            effect for node in _own_nodes(statement) for effect in self._effects_of(node, statement)
        ]
        value = None
        if certain and isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            value = self._evaluate(statement.value)
        for node in _own_nodes(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._constants[node.id] = value
        return effects

    def _effects_of(self, node: ast.AST, statement: ast.stmt) -> Iterator[Effect]:
        match node:
            case ast.Call():
                yield from self._effects_of_call(node, alone=getattr(statement, "value", 0) is node)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                container = self._resolve(node.value)
                if container == "os.environ":
                    plain = isinstance(statement, ast.Assign) and node in statement.targets
                    yield self._change(node.slice, getattr(statement, "value") if plain else None)  # noqa: B009
                elif container in ("sys.path", "sys.modules", "os.environb"):
                    yield Blind(f"changes {container}")
            case ast.Attribute(ctx=ast.Store()) if self._resolve(node) == "os.environ":
                yield _SETS_ANY_VARIABLE
            case ast.Attribute(ctx=ast.Store()) if self._resolve(node) == "sys.path":
                yield PathChange(None, in_front=not isinstance(statement, ast.AugAssign))

    def _effects_of_call(self, call: ast.Call, alone: bool) -> Iterator[Effect]:
        """`alone` is false for a call inside a larger expression, which may skip it."""
        callee, arguments = self._resolve(call.func), call.args
        match callee, arguments:
            case "os.environ.setdefault", [name, value]:
                yield self._change(name, value if alone else None, only_if_unset=True)
            case "os.environ.pop" | "os.putenv" | "os.unsetenv", [name, *_]:
                yield self._change(name, None)
            case "os.environ.update", [ast.Dict(keys=names, values=values)] if not call.keywords:
                for key, value in zip(names, values, strict=True):
                    yield self._change(key, value if alone else None)
            case "os.environ.update", []:
                for keyword in call.keywords:
                    yield self._change(ast.Constant(keyword.arg), keyword.value if alone else None)
            case "os.environ.update" | "os.environ.clear" | "os.environ.__setitem__", _:
                yield _SETS_ANY_VARIABLE
            case "sys.path.append" | "sys.path.extend", [folder]:
                yield PathChange(self._text(folder), in_front=False)
            case "sys.path.insert", [_, folder]:
                yield PathChange(self._text(folder), in_front=True)
            case _ if callee in _BLINDING_CALLS:
                yield Blind(f"calls {callee.removeprefix('builtins.')}")
            case _ if "dotenv" in callee:
                yield _SETS_ANY_VARIABLE
            case _ if self._is_opaque(call, callee):
                yield OpaqueCall()

    def _is_opaque(self, call: ast.Call, callee: str) -> bool:
        if not callee:
            # A method's object came from a call that was judged already.
            return not isinstance(call.func, ast.Attribute)
        top = callee.partition(".")[0]
        known = top in sys.stdlib_module_names or top in self._trusted
        return not known or callee.startswith(_OPAQUE_STANDARD)

    def _change(
        self, name: ast.expr | None, value: ast.expr | None, only_if_unset: bool = False
    ) -> Effect:
        variable = self._text(name)
        if not variable:
            return _SETS_ANY_VARIABLE
        return VariableChange(variable, self._text(value), only_if_unset)

    def _resolve(self, node: ast.expr) -> str:
        """The dotted name of an imported or built-in thing, or else nothing."""
        if isinstance(node, ast.Attribute):
            base = self._resolve(node.value)
            return base and f"{base}.{node.attr}"
        if isinstance(node, ast.Name):
            built_in = f"builtins.{node.id}" if hasattr(builtins, node.id) else ""
            return self._dotted.get(node.id, built_in)
        return ""

    def _text(self, node: ast.expr | None) -> str | None:
        value = self._evaluate(node) if node else None
        return value if isinstance(value, str) else None

    def _evaluate(self, expression: ast.expr) -> object:
        scope: dict[str, object] = {"__builtins__": {}}
        for node in ast.walk(expression):
            if not isinstance(node, _PURE_NODES):
                return None
            if isinstance(node, ast.Attribute) and node.attr not in _PURE_ATTRIBUTES:
                return None
            if isinstance(node, ast.Name):
                scope[node.id] = self._constants.get(node.id, _PURE_NAMES.get(self._resolve(node)))
                if scope[node.id] is None:
                    return None
        try:
            return eval(compile(ast.Expression(expression), "<script>", "eval"), scope)
        except Exception:
            return None


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield child
            yield from _own_nodes(child)
