"""Reads a script and the user's modules in the order in which they would run, and runs nothing."""

import ast
import importlib
import os
import sys
import time
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec

from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.forkserver.analysis.effects import Blind, Import, OwnCall, Unknown, effects_of
from elastic.launcher.forkserver.analysis.scopes import Data, Definition, Named, Scope, own_nodes
from elastic.launcher.forkserver.import_plan import ImportPlan, ImportPlanner
from elastic.launcher.forkserver.sources import find_levels, import_path, is_library, stamp

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_CATCH_MISSING_MODULES = ("ImportError", "ModuleNotFoundError", "Exception")
_ATTACHED = "elastic.frameworks.hugging_face.preloaded"
_HAS_LAZY_IMPORTS = sys.version_info >= (3, 15)
# Of processor time, so that a slow filesystem does not cut the plan short.
_MOST_SECONDS = 5.0
_MOST_CALLS = 5_000


def plan_imports(command: WorkerCommand, environ: Mapping[str, str]) -> ImportPlan:
    importlib.invalidate_caches()
    planner = ImportPlanner(environ)
    if _HAS_LAZY_IMPORTS and environ.get("PYTHON_LAZY_IMPORTS") == "all":
        planner.apply(Blind("makes every import lazy"), "PYTHON_LAZY_IMPORTS", certain=True)
    reader = _Reader(import_path(command.first_import_folder), planner)
    try:
        if command.kind == "module":
            reader.read_main_module(command.target)
        else:
            reader.read_file(os.path.join(os.getcwd(), command.target), "__main__", "", _Flow())
        return reader.finish()
    except _TooMuchCodeError as error:
        planner.apply(Blind("is unread"), str(error), certain=True)
        caveat = f"there is too much of your own code to read, which stopped in {error}"
        return replace(planner.finish(reader.sources), caveat=caveat)
    except RecursionError:
        return ImportPlan((), "the script is nested too deeply to read", reader.sources)


class _TooMuchCodeError(Exception):
    """The time for reading has run out, in that file."""


@dataclass(frozen=True)
class _Flow:
    """How a statement is reached."""

    certain: bool = True
    # An exception here is caught.
    guarded: bool = False
    # In the `except` of imports that are all installed.
    fallback: bool = False

    def maybe(self) -> "_Flow":
        return replace(self, certain=False)


class _Reader:
    def __init__(self, path: list[str], planner: ImportPlanner) -> None:
        self.sources: dict[str, tuple[int, int] | None] = {}
        self._path = path
        self._planner = planner
        self._modules: dict[str, Scope] = {}
        self._functions: dict[ast.FunctionDef | ast.AsyncFunctionDef, Scope] = {}
        # What a `lazy import` will import, by the file and the name whose first use does it.
        self._lazy_imports: dict[tuple[str, str], list[tuple[str, tuple[str, ...]]]] = {}
        self._stack: list[ast.AST] = []
        self._calls = 0
        self._deadline = time.thread_time() + _MOST_SECONDS
        # An import has failed, and the exception is on its way to a handler.
        self._failed = False

    def finish(self) -> ImportPlan:
        # Any function may be called by now, for all we know.
        self._planner.apply(Unknown("ends"), "the script", certain=True)
        while self._functions:
            function, scope = self._functions.popitem()
            self._follow(function.body, scope.inside(function), _Flow(certain=False))
        # Accelerate imports it to deal out any loader. Many projects have a module of that name.
        spec = self._locate("datasets")[0][1]
        if spec and spec.origin and is_library(spec.origin, self._search_path()):
            self._planner.import_later("datasets", (), {"accelerate"})
        return self._planner.finish(self.sources)

    def read_main_module(self, name: str) -> None:
        package = name.rpartition(".")[0]
        spec = self._locate(name)[-1][1]
        if spec is not None and spec.submodule_search_locations is not None:
            package = name
            spec = self._locate(f"{name}.__main__")[-1][1]
        if package:
            self._import(package, (), "-m", _Flow())
        if spec is not None and spec.origin:
            self.read_file(spec.origin, "__main__", package, _Flow())

    def read_file(self, path: str, name: str, package: str, flow: _Flow) -> None:
        if name in self._modules:
            return
        scope = Scope(path, package, name == "__main__", self._modules, ChainMap())
        scope.names.update(__file__=Data(path), __name__=Data(name))
        self._modules[name] = scope
        self.sources[path] = stamp(path)
        try:
            with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source := file.read())
        except (OSError, SyntaxError, ValueError):
            # Compiled code, or an error that is the worker's to report.
            self._planner.apply(Unknown("runs unread"), os.path.basename(path), flow.certain)
            return
        if b"compile" in source and any(map(_may_compile, ast.walk(tree))):
            self._planner.may_compile = True
        self._follow(tree.body, scope, flow)

    def _follow(self, statements: Sequence[ast.stmt], scope: Scope, flow: _Flow) -> None:
        for statement in statements:
            if time.thread_time() > self._deadline:
                raise _TooMuchCodeError(scope.path)
            where = f"{os.path.basename(scope.path)}:{statement.lineno}"
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._follow_import(statement, scope, where, flow)
            else:
                filters = list(self._planner.warning_filters)
                self._follow_effects(statement, scope, where, flow)
                self._follow_inside(statement, scope, flow)
                if "warnings.catch_warnings" in _contexts(statement, scope):
                    self._planner.warning_filters = filters
            if self._failed or (self._stack and _may_return(statement)):
                flow = flow.maybe()

    def _follow_effects(self, statement: ast.stmt, scope: Scope, where: str, flow: _Flow) -> None:
        scope.forget_loop_variables(statement)
        self._note_lazy_names(statement, scope)
        self._follow_lazy_imports(statement, scope, where, flow)
        for effect in effects_of(statement, scope):
            if isinstance(effect, Import):
                self._import(effect.module, (), where, flow if effect.certain else flow.maybe())
            elif isinstance(effect, OwnCall):
                self._call(effect.callee, where, flow if effect.certain else flow.maybe())
            else:
                # Whatever came before it in a `try` may have raised.
                self._planner.apply(effect, where, flow.certain and not flow.guarded)
        scope.assign(statement, flow.certain and not flow.guarded)

    def _follow_lazy_imports(
        self, statement: ast.stmt, scope: Scope, where: str, flow: _Flow
    ) -> None:
        for node, _parent in own_nodes(statement):
            match node:
                case ast.Name(id="__lazy_modules__") if _HAS_LAZY_IMPORTS:
                    self._planner.apply(Unknown("makes imports lazy"), where, flow.certain)
                case ast.Name(id=name, ctx=ast.Load()):
                    # The name may be in a part of the statement that does not run.
                    for module, names in self._lazy_imports.pop((scope.path, name), ()):
                        self._import(module, names, where, flow.maybe())

    def _note_lazy_names(self, statement: ast.stmt, scope: Scope) -> None:
        """These packages import a name's module only once the name is used."""
        for node, _parent in own_nodes(statement):
            if isinstance(node, ast.Name | ast.Attribute):
                package, _, name = scope.dotted(node).partition(".")
                if package == "transformers" and name.isidentifier() and name[0].isupper():
                    self._planner.import_later(package, (name,), {package})
                elif (package, name) == ("elastic", "attach"):
                    self._planner.import_later(_ATTACHED, (), {"elastic", "transformers"})

    def _follow_inside(self, statement: ast.stmt, scope: Scope, flow: _Flow) -> None:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._functions[statement] = scope
            case ast.ClassDef():
                self._follow(statement.body, scope.inside(statement), flow)
            case ast.If(test=test) if ast.unparse(test) == "__name__ == '__main__'":
                self._follow(statement.body if scope.is_main else statement.orelse, scope, flow)
            case ast.If(test=test) if scope.dotted(test).endswith(".TYPE_CHECKING"):
                self._follow(statement.orelse, scope, flow)
            case ast.Try():
                self._follow_try(statement, scope, flow)
            case ast.With() if "contextlib.suppress" in _contexts(statement, scope):
                self._follow_guarded(statement.body, scope, flow)
            case ast.With():
                self._follow(statement.body, scope, flow)
            case _:
                for child in ast.iter_child_nodes(statement):
                    if isinstance(child, ast.stmt):
                        self._follow([child], scope, flow.maybe())
                    elif isinstance(child, ast.match_case | ast.ExceptHandler):
                        self._follow(child.body, scope, flow.maybe())

    def _follow_try(self, statement: ast.Try, scope: Scope, flow: _Flow) -> None:
        failed = self._follow_guarded(statement.body, scope, flow)
        only_imports = all(
            isinstance(s, ast.Import | ast.ImportFrom | ast.Assign) for s in statement.body
        )
        for handler in statement.handlers:
            caught = ast.unparse(handler.type) if handler.type else "Exception"
            taken = failed and only_imports and len(statement.handlers) == 1
            taken = taken and any(name in caught for name in _CATCH_MISSING_MODULES)
            fallback = flow.fallback or (only_imports and not failed)
            self._follow(handler.body, scope, _Flow(flow.certain and taken, flow.guarded, fallback))
        otherwise = flow.maybe() if failed else replace(flow, guarded=True)
        self._follow(statement.orelse, scope, otherwise)
        self._follow(statement.finalbody, scope, flow)

    def _follow_guarded(self, statements: Sequence[ast.stmt], scope: Scope, flow: _Flow) -> bool:
        """Whether one of them imports what is not there."""
        earlier = self._failed
        self._failed = False
        self._follow(statements, scope, replace(flow, guarded=True))
        failed = self._failed
        self._failed = earlier
        return failed

    def _call(self, callee: Definition, where: str, flow: _Flow) -> None:
        node = callee.node
        self._calls += 1
        if self._planner.end is not None:
            return
        inherits = isinstance(node, ast.ClassDef) and (node.bases or node.keywords)
        # A generator's body runs later, if at all.
        waits = isinstance(node, ast.FunctionDef) and any(
            isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(node)
        )
        if inherits or waits or node in self._stack or self._calls > _MOST_CALLS:
            self._planner.apply(Unknown(f"calls {node.name}"), where, flow.certain)
            return
        functions = [node] if isinstance(node, ast.FunctionDef) else _constructors(node)
        self._stack.append(node)
        for function in functions:
            self._follow(function.body, callee.scope.inside(function), flow)
        self._stack.pop()

    def _follow_import(
        self, statement: ast.Import | ast.ImportFrom, scope: Scope, where: str, flow: _Flow
    ) -> None:
        def defer(bound_name: str, module: str, names: tuple[str, ...]) -> None:
            self._lazy_imports.setdefault((scope.path, bound_name), []).append((module, names))

        is_lazy = getattr(statement, "is_lazy", False)
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                bound = alias.name if alias.asname else alias.name.partition(".")[0]
                if is_lazy:
                    defer(alias.asname or bound, alias.name, ())
                else:
                    self._import(alias.name, (), where, flow.maybe() if self._failed else flow)
                scope.bind(alias.asname or bound, Named(bound), flow.certain)
            return
        base = scope.package.rsplit(".", statement.level - 1)[0] if statement.level else ""
        module = ".".join(filter(None, [base, statement.module]))
        if not is_lazy:
            self._import(module, tuple(alias.name for alias in statement.names), where, flow)
        for alias in statement.names:
            if is_lazy:
                defer(alias.asname or alias.name, module, (alias.name,))
            names = [alias.name]
            if alias.name == "*" and module in self._modules:
                names = [name for name in self._modules[module].names if name[0] != "_"]
            for name in names:
                scope.bind(alias.asname or name, scope.member(module, name), flow.certain)

    def _import(self, module: str, names: tuple[str, ...], where: str, flow: _Flow) -> None:
        levels = self._locate(module)
        top, spec = levels[0]
        if spec is None:
            self._failed = self._failed or (flow.guarded and flow.certain)
            # Unless it is an optional library, this is code that we cannot find.
            optional = (flow.guarded or not flow.certain) and self._planner.path_is_known
            if not optional:
                self._planner.apply(Unknown(f"imports {top} from elsewhere"), where, flow.certain)
            return
        origin = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        is_built_in = spec.origin in ("built-in", "frozen")
        if not is_built_in and not is_library(origin, self._search_path()):
            submodules = [self._locate(f"{module}.{name}")[-1] for name in names]
            for name, found in levels + submodules:
                if found is not None and found.origin:
                    is_package = found.submodule_search_locations is not None
                    package = name if is_package else name.rpartition(".")[0]
                    self.read_file(found.origin, name, package, flow)
        elif top not in sys.stdlib_module_names:
            self._planner.import_library(module, names, where, flow.certain, flow.fallback)

    def _locate(self, module: str) -> list[tuple[str, ModuleSpec | None]]:
        return find_levels(module, self._search_path())

    def _search_path(self) -> list[str]:
        return self._planner.path_front + self._path + self._planner.path_back


def _contexts(statement: ast.stmt, scope: Scope) -> set[str]:
    entered = [item.context_expr for item in getattr(statement, "items", ())]
    return {scope.dotted(call.func) for call in entered if isinstance(call, ast.Call)}


def _constructors(node: ast.ClassDef) -> list[ast.FunctionDef]:
    return [f for f in node.body if isinstance(f, ast.FunctionDef) and f.name in _CONSTRUCTORS]


def _may_compile(node: ast.AST) -> bool:
    """`torch.compile`, a module's `compile`, or a `Trainer`'s. A wrong guess costs only time."""
    match node:
        case ast.Attribute(value=ast.Name(id="re" | "regex")):
            return False
        case ast.Attribute(attr="compile") | ast.keyword(arg="torch_compile"):
            return True
        case ast.ImportFrom(module="torch", names=names):
            return any(alias.name == "compile" for alias in names)
    return False


def _may_return(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))
