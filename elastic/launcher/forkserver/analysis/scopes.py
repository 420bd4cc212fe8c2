"""Tracks what a script's names stand for, as far as that can be told without running it."""

import ast
import builtins
import os
import pathlib
from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from elastic.launcher.forkserver.analysis.allowlist import LOOKUPS, is_allowed_call


@dataclass(frozen=True)
class Imported:
    """Something imported or built in."""

    dotted: str


@dataclass(frozen=True)
class Data:
    """A literal, or the result of an allowed call. The value is None if it is not known."""

    value: object = None


@dataclass(frozen=True)
class Definition:
    """A function or class of the user's."""

    node: ast.FunctionDef | ast.ClassDef
    scope: "Scope"


@dataclass(frozen=True)
class Instance:
    """An object of one of the user's classes."""


# None is anything else.
Meaning = Imported | Data | Definition | Instance | None

# Enough to work out a folder or a setting, and nothing that has an effect.
_PURE_NAMES: dict[str, object] = {"os": os, "os.path": os.path, "builtins.str": str}
_PURE_NAMES |= {"pathlib": pathlib, "pathlib.Path": pathlib.Path}
_PURE_NAMES |= {f"os.path.{f}": getattr(os.path, f) for f in ("abspath", "dirname", "join")}
_PURE_ATTRIBUTES = frozenset(
    "Path absolute abspath as_posix cwd dirname fspath getcwd join normpath pardir parent "  # noqa: SIM905
    "expanduser parents path realpath resolve".split()
)
_PURE_NODES = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Load),
    *(ast.BinOp, ast.Add, ast.Div, ast.JoinedStr, ast.FormattedValue),
)
_LITERALS = (
    *(ast.Constant, ast.JoinedStr, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.BinOp),
    *(ast.ListComp, ast.SetComp, ast.DictComp),
)


@dataclass(frozen=True, eq=False)
class Scope:
    """The names of one of the user's files, or of a function or class in it."""

    path: str
    package: str
    # The user's modules that have been read, by name.
    modules: dict[str, "Scope"]
    names: ChainMap[str, Meaning]

    def inside(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> "Scope":
        """Returns the scope of the definition's body."""
        parameters: dict[str, Meaning] = {}
        if not isinstance(node, ast.ClassDef):
            parameters = {a.arg: None for a in ast.walk(node.args) if isinstance(a, ast.arg)}
            if node.name in ("__init__", "__post_init__") and node.args.args:
                parameters[node.args.args[0].arg] = Instance()
        return Scope(self.path, self.package, self.modules, self.names.new_child(parameters))

    def bind(self, name: str, meaning: Meaning, certain: bool) -> None:
        """Gives the name a meaning. If that may not happen, a conflict makes it unknown."""
        earlier = self.names.maps[0].get(name, meaning)
        if not certain and earlier != meaning:
            both_data = isinstance(earlier, Data) and isinstance(meaning, Data)
            meaning = Data() if both_data else None
        self.names[name] = meaning

    def assign(self, statement: ast.stmt, certain: bool) -> None:
        """Binds the names that the statement itself does."""
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                decorators = [getattr(node, "func", node) for node in statement.decorator_list]
                plain = all(is_allowed_call(self.dotted(node)) for node in decorators)
                self.bind(name, Definition(statement, self) if plain else None, certain)
            case ast.AsyncFunctionDef(name=name):
                self.bind(name, None, certain)
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                | ast.With(items=[ast.withitem(value, ast.Name(id=name))])
            ):
                self.bind(name, self.meaning(value), certain)
            case ast.AugAssign(target=ast.Name(id=name)):
                if isinstance(self.names.get(name), Data):
                    self.names[name] = Data()
            case _:
                self.names.update(dict.fromkeys(_stored(node for node, _ in own_nodes(statement))))

    def forget_loop_variables(self, statement: ast.stmt) -> None:
        """Forgets what a loop assigns, since its body is read only once."""
        if isinstance(statement, ast.For | ast.While):
            nodes: Iterable[ast.AST] = ast.walk(statement)
        else:
            pairs = own_nodes(statement)
            nodes = (node for node, parent in pairs if isinstance(parent, ast.comprehension))
        for name in _stored(nodes):
            if name in self.names:
                self.names[name] = Data() if isinstance(self.names[name], Data) else None

    def meaning(self, node: ast.expr) -> Meaning:
        """Returns what an expression stands for."""
        match node:
            case ast.Name(id=name):
                built_in = Imported(f"builtins.{name}") if hasattr(builtins, name) else None
                return self.names.get(name, built_in)
            case ast.Attribute(value=value, attr=name):
                base = self.meaning(value)
                if isinstance(base, Imported):
                    return self.member(base.dotted, name)
                return Data(self._evaluate(node)) if isinstance(base, Data) else None
            case ast.Call():
                return self._result(node)
        known = self._evaluate(node)
        return Data(known) if known is not None or isinstance(node, _LITERALS) else None

    def member(self, module: str, name: str) -> Meaning:
        """Returns what `module.name` stands for."""
        own = self.modules[module].names if module in self.modules else ChainMap()
        return own.get(name, Imported(f"{module}.{name}"))

    def public_names(self, module: str) -> list[str]:
        """Lists what `from module import *` binds, if the module is the user's."""
        names = self.modules[module].names if module in self.modules else ChainMap()
        return [name for name in names if not name.startswith("_")]

    def dotted(self, node: ast.expr) -> str:
        """Returns the full name of something imported, such as "os.path.join", or nothing."""
        meaning = self.meaning(node)
        return meaning.dotted if isinstance(meaning, Imported) else ""

    def text(self, node: ast.expr | None) -> str | None:
        """Returns the value of an expression, if it is a string that is known."""
        meaning = self.meaning(node) if node else None
        value = meaning.value if isinstance(meaning, Data) else None
        return value if isinstance(value, str) else None

    def _result(self, call: ast.Call) -> Meaning:
        match self.meaning(call.func):
            case Definition(ast.ClassDef()):
                return Instance()
            case Imported(dotted) if dotted not in LOOKUPS:
                if is_allowed_call(dotted) or dotted == "builtins.open":
                    return Data(self._evaluate(call))
            case Data() if getattr(call.func, "attr", "") not in ("get", "pop", "setdefault"):
                return Data(self._evaluate(call))
        return None

    def _evaluate(self, expression: ast.expr) -> object:
        """Computes a path or a string from known values, or returns None."""
        values: dict[str, object] = {"__builtins__": {}}
        for node in ast.walk(expression):
            if not isinstance(node, _PURE_NODES):
                return None
            if isinstance(node, ast.Attribute) and node.attr not in _PURE_ATTRIBUTES:
                return None
            if isinstance(node, ast.Name):
                meaning = self.meaning(node)
                pure = _PURE_NAMES.get(self.dotted(node))
                values[node.id] = meaning.value if isinstance(meaning, Data) else pure
                if values[node.id] is None:
                    return None
        try:
            return eval(compile(ast.Expression(expression), "<script>", "eval"), values)
        except Exception:
            # The script's own error, which the worker will report.
            return None


def own_nodes(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yields the nodes outside any inner statement, each with its parent, children first."""
    for child in ast.iter_child_nodes(node):
        inner = child.value if isinstance(child, ast.keyword) else child
        if not isinstance(inner, ast.stmt):
            yield from own_nodes(inner)
            yield inner, node


def _stored(nodes: Iterable[ast.AST]) -> list[str]:
    return [n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)]
