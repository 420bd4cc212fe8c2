"""Which libraries a script imports, and what it does to their environment first.

The script and the user's modules that it imports are read, never run. Up to the first call into
code that we cannot see, the order of imports and of changes to `os.environ` and `sys.path` is
certain, and is replayed. Beyond it only well-known libraries are taken, and every variable that
the user's code sets anywhere counts as unknown.
"""

import ast
import importlib
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder

from elastic.launcher.command import Command
from elastic.launcher.script_effects import (
    Blind,
    Effect,
    Names,
    OpaqueCall,
    PathChange,
    VariableChange,
)
from elastic.launcher.sources import find_module, import_path, is_library

# Slow to import, and importing one changes nothing for code that does not use it.
WELL_KNOWN = frozenset({"numpy", "scipy", "torch", "torchvision", "transformers"})
# What these import on first use, at a second or two each.
_IMPORTED_LATER = {
    "torch._dynamo": {"torch"},
    "transformers.modeling_utils": {"torch", "transformers"},
}
# They patch other libraries, and must come before them.
_MUST_BE_FIRST = frozenset({"eventlet", "gevent", "unsloth"})
_MOST_FILES = 2_000


@dataclass(frozen=True)
class PlannedImport:
    module: str
    names: tuple[str, ...]
    # What the script has done by the time it gets there.
    variables: dict[str, str]
    unknown_variables: tuple[str, ...]
    path_front: tuple[str, ...]
    path_back: tuple[str, ...]


@dataclass(frozen=True)
class ImportPlan:
    imports: tuple[PlannedImport, ...]
    # Why a slow library is missing from the plan, if one is.
    caveat: str = field(default="", compare=False)
    sources: Mapping[str, tuple[int, int] | None] = field(default_factory=dict, compare=False)

    def sources_changed(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self.sources.items())


def plan_imports(command: Command, environ: Mapping[str, str]) -> ImportPlan:
    importlib.invalidate_caches()
    reader = _Reader(import_path(command.first_import_folder), environ)
    try:
        if command.kind == "module":
            reader.read_main_module(command.target)
        else:
            reader.read_file(os.path.join(os.getcwd(), command.target), "", is_main=True)
        return reader.finish()
    except RecursionError:
        return ImportPlan((), "the script is nested too deeply to read", reader.sources)


@dataclass(frozen=True)
class _File:
    path: str
    package: str
    is_main: bool
    names: Names


class _Reader:
    def __init__(self, path: list[str], environ: Mapping[str, str]) -> None:
        self.sources: dict[str, tuple[int, int] | None] = {}
        self._path = path
        self._environ = environ
        self._front: list[str] = []
        self._back: list[str] = []
        self._variables: dict[str, str] = {}
        self._unknown: set[str] = set()
        self._in_order = True
        self._blind: str | None = None
        self._imports: dict[tuple[str, tuple[str, ...]], PlannedImport] = {}
        self._late: list[tuple[str, tuple[str, ...]]] = []
        self._definitions: list[tuple[list[ast.stmt], _File]] = []

    def finish(self) -> ImportPlan:
        self._in_order = False
        while self._definitions:
            self._follow(*self._definitions.pop(0), certain=False)
        packages = {module.partition(".")[0] for module, _ in [*self._imports, *self._late]}
        self._late += [(name, ()) for name, needs in _IMPORTED_LATER.items() if needs <= packages]
        if self._blind is None:
            for module, names in self._late:
                self._plan(module, names)
        caveat = ""
        if self._blind and self._late:
            caveat = f"{self._late[0][0]} is imported after {self._blind}"
        return ImportPlan(tuple(self._imports.values()), caveat, self.sources)

    def read_main_module(self, name: str) -> None:
        package = name.rpartition(".")[0]
        spec = self._locate(name)[-1][1]
        if spec is not None and spec.submodule_search_locations is not None:
            package, spec = name, self._locate(f"{name}.__main__")[-1][1]
        if package:
            self._import(package, (), certain=True)
        if spec is not None and spec.origin:
            self.read_file(spec.origin, package, is_main=True)

    def read_file(self, path: str, package: str, is_main: bool, certain: bool = True) -> None:
        if path in self.sources:
            return
        if len(self.sources) >= _MOST_FILES:
            self._blind = self._blind or f"more than {_MOST_FILES} modules of the script's own"
            return
        self.sources[path] = _stamp(path)
        try:
            with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read())
        except (OSError, SyntaxError, ValueError):
            # Compiled code, or an error that is the worker's to report.
            self._in_order = False
            return
        names = Names(tree, path, trusted=WELL_KNOWN)
        self._follow(tree.body, _File(path, package, is_main, names), certain)

    def _follow(self, statements: Sequence[ast.stmt], file: _File, certain: bool) -> None:
        for statement in statements:
            match statement:
                case ast.Import(names=aliases):
                    for alias in aliases:
                        self._import(alias.name, (), certain)
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    base = file.package.rsplit(".", level - 1)[0] if level else ""
                    name = ".".join(filter(None, [base, module]))
                    self._import(name, tuple(alias.name for alias in aliases), certain)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self._definitions.append((statement.body, file))
                case ast.If(test=test) if ast.unparse(test) == "__name__ == '__main__'":
                    taken = statement.body if file.is_main else statement.orelse
                    self._follow(taken, file, certain)
                case ast.If(test=test) if ast.unparse(test).endswith("TYPE_CHECKING"):
                    self._follow(statement.orelse, file, certain)
                case ast.Try():
                    self._follow(statement.body, file, certain)
                    for handler in statement.handlers:
                        self._follow(handler.body, file, certain=False)
                    self._follow(statement.orelse + statement.finalbody, file, certain=False)
                case _:
                    self._follow_other(statement, file, certain)

    def _follow_other(self, statement: ast.stmt, file: _File, certain: bool) -> None:
        for effect in file.names.effects(statement, certain):
            self._apply(effect, f"{os.path.basename(file.path)}:{statement.lineno}", certain)
        for child in ast.iter_child_nodes(statement):
            if isinstance(child, ast.stmt):
                self._follow([child], file, certain and isinstance(statement, ast.With))
            elif isinstance(child, ast.match_case | ast.ExceptHandler):
                self._follow(child.body, file, certain=False)

    def _apply(self, effect: Effect, where: str, certain: bool) -> None:
        certain = certain and self._in_order
        match effect:
            case VariableChange(name, value, only_if_unset):
                if only_if_unset and (name in self._environ or name in self._variables):
                    return
                if certain and value is not None and not (only_if_unset and name in self._unknown):
                    self._variables[name] = value
                    self._unknown.discard(name)
                else:
                    self._unknown.add(name)
            case PathChange(folder, in_front=False):
                self._back += [folder] if folder is not None else []
            case PathChange(folder) if folder is not None:
                # Even if it may not happen: a module found there is then left to the worker.
                self._front.insert(0, folder)
            case PathChange():
                self._blind = self._blind or f"{where} changes sys.path"
            case OpaqueCall():
                self._in_order = False
            case Blind(what):
                self._blind = self._blind or f"{where} {what}"

    def _import(self, module: str, names: tuple[str, ...], certain: bool) -> None:
        top = module.partition(".")[0]
        levels = self._locate(module)
        spec = levels[0][1]
        if spec is None:
            # Either an optional library, or code of the user's that we cannot find.
            return
        where = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if spec.origin not in ("built-in", "frozen") and not is_library(where):
            submodules = [self._locate(f"{module}.{name}")[-1] for name in names]
            for name, found in levels + submodules:
                self._read_module(name, found, certain)
            return
        if top in sys.stdlib_module_names:
            return
        if top in _MUST_BE_FIRST:
            self._blind = self._blind or f"{top}, which patches it"
        elif certain and self._in_order and self._blind is None:
            self._plan(module, names)
        elif top in WELL_KNOWN:
            self._late.append((module, names))

    def _read_module(self, name: str, spec: ModuleSpec | None, certain: bool) -> None:
        if spec is not None and spec.origin:
            is_package = spec.submodule_search_locations is not None
            self.read_file(
                spec.origin, name if is_package else name.rpartition(".")[0], False, certain
            )

    def _locate(self, module: str) -> list[tuple[str, ModuleSpec | None]]:
        """Each level of a dotted name, down to the first that is not found."""
        name, *parts = module.split(".")
        spec = find_module(name, self._front + self._path + self._back)
        levels = [(name, spec)]
        for part in parts:
            folders = list(spec.submodule_search_locations or ()) if spec else []
            name, spec = f"{name}.{part}", PathFinder.find_spec(part, folders) if folders else None
            levels.append((name, spec))
        return levels

    def _plan(self, module: str, names: tuple[str, ...]) -> None:
        planned = PlannedImport(
            module,
            names,
            dict(self._variables),
            tuple(sorted(self._unknown)),
            tuple(self._front),
            tuple(self._back),
        )
        self._imports.setdefault((module, names), planned)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
