"""Goes through a script and the user's modules in the order in which they would run."""

import ast
import importlib
import logging
import os
import sys
import time
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.forkserver import sources
from elastic.launcher.forkserver.analysis.allowlist import is_allowed_call
from elastic.launcher.forkserver.analysis.effects import Effects
from elastic.launcher.forkserver.analysis.scopes import Data, Definition, Imported, Scope, own_nodes
from elastic.launcher.forkserver.import_plan import ImportPlan, ImportPlanner

_log = logging.getLogger(__name__)

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_CATCH_MISSING_MODULES = ("ImportError", "ModuleNotFoundError", "Exception")
_IMPORT_FUNCTIONS = ("importlib.import_module", "builtins.__import__")
_IMPORTED_BY_ATTACH = "elastic.frameworks.hugging_face.preloaded"
_HAS_LAZY_IMPORTS = sys.version_info >= (3, 15)
# Of processor time, so that a slow filesystem does not cut the plan short.
_MOST_SECONDS = 5.0


def plan_imports(command: WorkerCommand, environ: Mapping[str, str]) -> ImportPlan:
    """Reads the workers' script or module, and returns what to import ahead of it."""
    importlib.invalidate_caches()
    planner = ImportPlanner(environ)
    if _HAS_LAZY_IMPORTS and environ.get("PYTHON_LAZY_IMPORTS") == "all":
        planner.stop_all("runs with PYTHON_LAZY_IMPORTS=all")
    reader = _Reader(sources.import_path(command.first_import_folder), planner)
    try:
        reader.read_main(command)
    except (RecursionError, TimeoutError):
        planner.stop_all("is not read to its end")
        caveat = f"there is too much of your own code to read, which stopped at {planner.location}"
        return planner.finish(reader.stamps)._replace(caveat=caveat)
    _log.debug("read %d files; the plan stops as %s", len(reader.stamps), planner.stopped_at)
    return planner.finish(reader.stamps)


class _Flow(NamedTuple):
    """How a statement is reached."""

    certain: bool = True
    # An exception here is caught.
    guarded: bool = False
    # In the `except` of imports that are all installed.
    is_fallback: bool = False

    def maybe(self) -> "_Flow":
        return self._replace(certain=False)


class _Reader:
    def __init__(self, path: list[str], planner: ImportPlanner) -> None:
        self.stamps: dict[str, sources.FileStamp] = {}
        self._path = path
        self._planner = planner
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._modules: dict[str, Scope] = {}
        self._functions: dict[ast.FunctionDef | ast.AsyncFunctionDef, Scope] = {}
        # What a `lazy import` will import, by the file and the name whose first use does it.
        self._lazy_imports: dict[tuple[str, str], list[tuple[str, tuple[str, ...]]]] = {}
        self._call_stack: list[ast.AST] = []
        # An import has failed, and the exception is on its way to a handler.
        self._is_unwinding = False

    def read_main(self, command: WorkerCommand) -> None:
        """Reads all of the user's code. Raises `TimeoutError` if there is too much."""
        if command.kind == "module":
            self._read_main_module(command.target)
        else:
            self._read_file(os.path.join(os.getcwd(), command.target), "__main__", "", _Flow())
        # Any function may be called by now, which matters to the imports on first use.
        self._planner.location = "the script"
        self._planner.stop("ends")
        while self._functions:
            function, scope = self._functions.popitem()
            self._read(function.body, scope.inside(function), _Flow(certain=False))
        # Accelerate imports it to shard any loader. Many projects have a module of that name.
        _, datasets = self._find("datasets")[0]
        if datasets and datasets.origin and self._is_library(datasets):
            self._planner.import_on_use("datasets", by={"accelerate"})

    def _read_main_module(self, name: str) -> None:
        package = name.rpartition(".")[0]
        _, spec = self._find(name)[-1]
        if spec is not None and spec.submodule_search_locations is not None:
            package = name
            _, spec = self._find(f"{name}.__main__")[-1]
        if package:
            self._import(package, (), _Flow())
        if spec is not None and spec.origin:
            self._read_file(spec.origin, "__main__", package, _Flow())

    def _read_file(self, path: str, name: str, package: str, flow: _Flow) -> None:
        if name in self._modules:
            return
        scope = Scope(path, package, self._modules, ChainMap())
        scope.names.update(__file__=Data(path), __name__=Data(name))
        self._modules[name] = scope
        self.stamps[path] = sources.stamp(path)
        try:
            with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
                source = file.read()
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError):
            # Compiled code, or an error that is the worker's to report.
            self._planner.stop(f"runs {os.path.basename(path)}, which cannot be read")
            return
        if b"compile" in source and any(map(_may_compile, ast.walk(tree))):
            self._planner.may_compile = True
        self._read(tree.body, scope, flow)

    def _read(self, statements: Sequence[ast.stmt], scope: Scope, flow: _Flow) -> None:
        planner = self._planner
        callers_location = planner.location
        for statement in statements:
            planner.location = f"{os.path.basename(scope.path)}:{statement.lineno}"
            if time.thread_time() > self._deadline:
                raise TimeoutError
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._read_import(statement, scope, flow)
            else:
                filters = list(planner.warning_filters)
                self._read_expressions(statement, scope, flow)
                self._read_blocks(statement, scope, flow)
                if "warnings.catch_warnings" in _contexts(statement, scope):
                    planner.warning_filters = filters
            if self._is_unwinding or (self._call_stack and _contains(statement, ast.Return)):
                flow = flow.maybe()
        planner.location = callers_location

    def _read_expressions(self, statement: ast.stmt, scope: Scope, flow: _Flow) -> None:
        """Reads the statement itself, and not the statements inside it."""
        # Whatever came before it in a `try` may have raised.
        certain = flow.certain and not flow.guarded
        effects = Effects(statement, scope, self._planner, certain)
        scope.forget_loop_variables(statement)
        for node, parent in own_nodes(statement):
            if isinstance(node, ast.Call):
                # A larger expression may skip it.
                is_whole = node is getattr(statement, "value", None)
                self._call(node, effects, flow if is_whole else flow.maybe())
            elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
                self._note_lazy_import(node, scope, flow)
                if isinstance(node.ctx, ast.Load):
                    effects.load(node, parent)
                else:
                    effects.store(node)
        for decorator in getattr(statement, "decorator_list", ()):
            if not is_allowed_call(scope.dotted(getattr(decorator, "func", decorator))):
                self._call(ast.Call(decorator, [], []), effects, flow.maybe())
        match statement:
            case ast.Global() | ast.Nonlocal():
                self._planner.stop(f"rebinds {statement.names[0]}")
            case ast.With(items) if not all(isinstance(i.context_expr, ast.Call) for i in items):
                self._planner.stop("enters a context")
        scope.assign(statement, certain)

    def _note_lazy_import(self, node: ast.expr, scope: Scope, flow: _Flow) -> None:
        """Notes an import that happens only once this name is used."""
        package, _, name = scope.dotted(node).partition(".")
        if package == "transformers" and name.isidentifier() and name[0].isupper():
            self._planner.import_on_use(package, (name,), by={package})
        elif (package, name) == ("elastic", "attach"):
            self._planner.import_on_use(_IMPORTED_BY_ATTACH, by={"elastic", "transformers"})
        match node:
            case ast.Name("__lazy_modules__") if _HAS_LAZY_IMPORTS:
                self._planner.stop("makes imports lazy")
            case ast.Name(name, ast.Load()):
                for module, names in self._lazy_imports.pop((scope.path, name), ()):
                    # The name may be in a part of the statement that does not run.
                    self._import(module, names, flow.maybe())

    def _call(self, call: ast.Call, effects: Effects, flow: _Flow) -> None:
        scope = effects.scope
        match scope.meaning(call.func), call.args:
            case Definition() as callee, _:
                self._read_callee(callee, flow)
            case Imported(function), [name] if function in _IMPORT_FUNCTIONS and scope.text(name):
                self._import(scope.text(name) or "", (), flow)
            case _:
                effects._replace(certain=effects.certain and flow.certain).call(call)

    def _read_callee(self, callee: Definition, flow: _Flow) -> None:
        node = callee.node
        if isinstance(node, ast.ClassDef):
            methods = [child for child in node.body if isinstance(child, ast.FunctionDef)]
            functions = [method for method in methods if method.name in _CONSTRUCTORS]
            is_opaque = bool(node.bases or node.keywords)
        else:
            functions = [node]
            # A generator's body runs later, if at all.
            is_opaque = _contains(node, ast.Yield, ast.YieldFrom)
        if is_opaque or node in self._call_stack:
            self._planner.stop(f"calls {node.name}")
        if not self._planner.stopped_at:
            self._call_stack.append(node)
            for function in functions:
                self._read(function.body, callee.scope.inside(function), flow)
            self._call_stack.pop()

    def _read_blocks(self, statement: ast.stmt, scope: Scope, flow: _Flow) -> None:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._functions[statement] = scope
            case ast.ClassDef():
                self._read(statement.body, scope.inside(statement), flow)
            case ast.If(test) if ast.unparse(test) == "__name__ == '__main__'":
                is_main = scope.names["__name__"] == Data("__main__")
                self._read(statement.body if is_main else statement.orelse, scope, flow)
            case ast.If(test) if scope.dotted(test).endswith(".TYPE_CHECKING"):
                self._read(statement.orelse, scope, flow)
            case ast.Try():
                self._read_try(statement, scope, flow)
            case ast.With() if "contextlib.suppress" in _contexts(statement, scope):
                self._read_guarded(statement.body, scope, flow)
            case ast.With():
                self._read(statement.body, scope, flow)
            case _:
                for child in ast.iter_child_nodes(statement):
                    if isinstance(child, ast.stmt):
                        self._read([child], scope, flow.maybe())
                    elif isinstance(child, ast.match_case | ast.ExceptHandler):
                        self._read(child.body, scope, flow.maybe())

    def _read_try(self, statement: ast.Try, scope: Scope, flow: _Flow) -> None:
        failed = self._read_guarded(statement.body, scope, flow)
        simple = (ast.Import, ast.ImportFrom, ast.Assign)
        only_imports = all(isinstance(child, simple) for child in statement.body)
        is_fallback = flow.is_fallback or (only_imports and not failed)
        must_handle = flow.certain and failed and only_imports and len(statement.handlers) == 1
        for handler in statement.handlers:
            caught = ast.unparse(handler.type) if handler.type else "Exception"
            certain = must_handle and any(name in caught for name in _CATCH_MISSING_MODULES)
            self._read(handler.body, scope, _Flow(certain, flow.guarded, is_fallback))
        self._read(statement.orelse, scope, flow.maybe() if failed else flow._replace(guarded=True))
        self._read(statement.finalbody, scope, flow)

    def _read_guarded(self, statements: Sequence[ast.stmt], scope: Scope, flow: _Flow) -> bool:
        """Reads the body of a `try`. Returns whether it imports what is not there."""
        was_unwinding = self._is_unwinding
        self._is_unwinding = False
        self._read(statements, scope, flow._replace(guarded=True))
        failed = self._is_unwinding
        self._is_unwinding = was_unwinding
        return failed

    def _read_import(self, node: ast.Import | ast.ImportFrom, scope: Scope, flow: _Flow) -> None:
        is_lazy = getattr(node, "is_lazy", False)
        if isinstance(node, ast.ImportFrom):
            base = scope.package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [base, node.module]))
            if not is_lazy:
                self._import(module, tuple(alias.name for alias in node.names), flow)
            for alias in node.names:
                if is_lazy:
                    key = (scope.path, alias.asname or alias.name)
                    self._lazy_imports.setdefault(key, []).append((module, (alias.name,)))
                for name in scope.public_names(module) if alias.name == "*" else [alias.name]:
                    scope.bind(alias.asname or name, scope.member(module, name), flow.certain)
            return
        for alias in node.names:
            bound = alias.name if alias.asname else alias.name.partition(".")[0]
            if is_lazy:
                key = (scope.path, alias.asname or bound)
                self._lazy_imports.setdefault(key, []).append((alias.name, ()))
            else:
                self._import(alias.name, (), flow.maybe() if self._is_unwinding else flow)
            scope.bind(alias.asname or bound, Imported(bound), flow.certain)

    def _import(self, module: str, names: tuple[str, ...], flow: _Flow) -> None:
        """Plans the import of a library, or reads a module of the user's."""
        levels = self._find(module)
        top, spec = levels[0]
        if spec is None:
            self._is_unwinding |= flow.guarded and flow.certain
            is_optional = flow.guarded or not flow.certain
            # Unless it is an optional library, this is code that we cannot find.
            if not (is_optional and self._planner.path_is_known):
                self._planner.stop(f"imports {top} from elsewhere")
        elif not self._is_library(spec):
            submodules = [self._find(f"{module}.{name}")[-1] for name in names]
            for name, found in levels + submodules:
                if found is not None and found.origin:
                    is_package = found.submodule_search_locations is not None
                    package = name if is_package else name.rpartition(".")[0]
                    self._read_file(found.origin, name, package, flow)
        elif top not in sys.stdlib_module_names:
            self._planner.import_library(
                module, names, certain=flow.certain, is_fallback=flow.is_fallback
            )

    def _is_library(self, spec: ModuleSpec) -> bool:
        origin = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        return origin in ("built-in", "frozen") or sources.is_library(origin, self._search_path())

    def _find(self, module: str) -> list[tuple[str, ModuleSpec | None]]:
        return sources.find_levels(module, self._search_path())

    def _search_path(self) -> list[str]:
        return self._planner.path_front + self._path + self._planner.path_back


def _contexts(statement: ast.stmt, scope: Scope) -> set[str]:
    entered = [item.context_expr for item in getattr(statement, "items", ())]
    return {scope.dotted(call.func) for call in entered if isinstance(call, ast.Call)}


def _contains(tree: ast.AST, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(tree))


def _may_compile(node: ast.AST) -> bool:
    """Finds `torch.compile`, a module's `compile`, or a `Trainer`'s. A wrong guess costs time."""
    match node:
        case ast.Attribute(value=ast.Name(id="re" | "regex")):
            return False
        case ast.Attribute(attr="compile") | ast.keyword(arg="torch_compile"):
            return True
        case ast.ImportFrom(module="torch", names=names):
            return any(alias.name == "compile" for alias in names)
    return False
