"""Decides which libraries to import ahead of a script, from what `analysis` says that it does.

The plan has the script's imports up to the first statement that might affect a later one. Then come
the modules that those libraries import on first use, unless the script may have set any variable.
"""

from collections.abc import Mapping
from typing import NamedTuple

from elastic.launcher.forkserver.sources import FileStamp, stamp

# Slow to import, and importing one changes nothing for code that does not use it.
_WELL_KNOWN = frozenset({"numpy", "paddle", "scipy", "torch", "torchvision", "transformers"})
# Counts as a package of a script that may call it.
_COMPILE = "torch.compile"
# Modules of a second or two each, and the packages that together import them on first use.
_IMPORTED_ON_USE = {
    "torch._dynamo": {"torch"},
    "transformers.modeling_utils": {"torch", "transformers"},
    "elastic.runtime.preloaded": {"elastic"},
    "elastic.frameworks.torch.preloaded": {"elastic", "torch"},
    "elastic.frameworks.torch.parallel.parallelize": {"elastic", "torch"},
    "elastic.frameworks.hugging_face.peft_configs": {"elastic", "peft"},
    "elastic.frameworks.torch.compile.preloaded": {"torch", _COMPILE},
    "elastic.frameworks.paddle.preloaded": {"elastic", "paddle"},
    "elastic.frameworks.paddle.parallel.parallelize": {"elastic", "paddle"},
}
# They patch other libraries, and must come before them.
_MUST_BE_FIRST = frozenset({"eventlet", "gevent", "unsloth"})


class WarningFilter(NamedTuple):
    """The arguments of `warnings.filterwarnings`, with the category by name."""

    action: str
    message: str = ""
    category: str = "builtins.Warning"
    module: str = ""


class PlannedImport(NamedTuple):
    """`from module import names`, and what the script has done by the time it gets there."""

    module: str
    names: tuple[str, ...]
    variables: dict[str, str]
    # Those of `variables` that give way to a value set by an earlier import.
    defaults: tuple[str, ...]
    # Those that it may have set, or has set to a value that only running it would tell.
    unknown_variables: tuple[str, ...]
    path_front: tuple[str, ...]
    path_back: tuple[str, ...]
    warning_filters: tuple[WarningFilter, ...]
    has_set_up_logging: bool


class ImportPlan(NamedTuple):
    """The imports in order, and the user's files that they were read from."""

    imports: tuple[PlannedImport, ...]
    # Why a slow library is missing from the plan, if one is.
    caveat: str
    sources: Mapping[str, FileStamp]

    def sources_changed(self) -> bool:
        return any(stamp(path) != earlier for path, earlier in self.sources.items())


class ImportPlanner:
    """Is told what the script does, in order. `certain` is false for what it may skip."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        # Of the statement that is being read, such as "train.py:3".
        self.location = "the script"
        # The statement at which the plan has stopped, and what it does.
        self.stopped_at = ""
        self.path_front: list[str] = []
        self.path_back: list[str] = []
        self.path_is_known = True
        self.warning_filters: list[WarningFilter] = []
        self.has_set_up_logging = False
        self.may_compile = False
        self._all_stopped_at = ""
        self._environ = environ
        self._variables: dict[str, str] = {}
        self._defaults: set[str] = set()
        self._unknown: set[str] = set()
        self._imports: dict[tuple[str, tuple[str, ...]], PlannedImport] = {}
        self._on_use = {(module, tuple[str, ...]()): by for module, by in _IMPORTED_ON_USE.items()}
        self._missed: list[str] = []

    def stop(self, action: str) -> None:
        """Leaves the script's later imports to the workers, since this may do anything."""
        self.stopped_at = self.stopped_at or f"{self.location} {action}"

    def stop_all(self, action: str) -> None:
        """Leaves them the imports on first use too, since this is meant to affect imports."""
        self.stop(action)
        self._all_stopped_at = self._all_stopped_at or f"{self.location} {action}"

    def set_variable(self, name: str, value: str | None, *, is_default: bool) -> None:
        """Notes a change to `os.environ`. `value` is None if it is unknown, or may not be set."""
        if is_default and (name in self._environ or name in self._variables):
            return
        if value is None or self.stopped_at or (is_default and name in self._unknown):
            self._unknown.add(name)
            return
        self._variables[name] = value
        self._unknown.discard(name)
        self._defaults = self._defaults | {name} if is_default else self._defaults - {name}

    def import_library(
        self, module: str, names: tuple[str, ...], *, certain: bool, is_fallback: bool
    ) -> None:
        """Notes an import. A fallback stands in for one that is expected to succeed."""
        package = module.partition(".")[0]
        if package in _MUST_BE_FIRST:
            self.stop_all(f"imports {package}, which patches it")
        elif self.stopped_at:
            self._missed.append(package)
        elif certain or package in _WELL_KNOWN:
            self._add(module, names)
        elif not is_fallback and package not in self._packages():
            self.stop(f"may import {package}")

    def import_on_use(self, module: str, names: tuple[str, ...] = (), *, by: set[str]) -> None:
        """Adds an import to the end of the plan, provided that the plan has those packages."""
        self._on_use[module, names] = by

    def finish(self, sources: Mapping[str, FileStamp]) -> ImportPlan:
        """Adds the imports on first use, and returns the plan."""
        packages = self._packages()
        if self.may_compile:
            packages.add(_COMPILE)
        for lightning in {"lightning", "pytorch_lightning"} & packages:
            # For its default logger.
            self.import_on_use("torch.utils.tensorboard", by={lightning})
        missing = _WELL_KNOWN - packages
        if {"torch", "paddle"} & packages:
            # Both bring it along.
            missing -= {"numpy"}
        caveats = [f"{m} is imported after {self.stopped_at}" for m in self._missed if m in missing]
        for (module, names), by in self._on_use.items():
            if not by <= packages or (module, names) in self._imports:
                continue
            if not self._all_stopped_at:
                self._add(module, names)
            elif module in _IMPORTED_ON_USE:
                caveats.append(f"{module} is imported after {self._all_stopped_at}")
        return ImportPlan(tuple(self._imports.values()), caveats[0] if caveats else "", sources)

    def _packages(self) -> set[str]:
        return {module.partition(".")[0] for module, _ in self._imports}

    def _add(self, module: str, names: tuple[str, ...]) -> None:
        planned = PlannedImport(
            module=module,
            names=names,
            variables=dict(self._variables),
            defaults=tuple(sorted(self._defaults)),
            unknown_variables=tuple(sorted(self._unknown)),
            path_front=tuple(self.path_front),
            path_back=tuple(self.path_back),
            warning_filters=tuple(self.warning_filters),
            has_set_up_logging=self.has_set_up_logging,
        )
        self._imports.setdefault((module, names), planned)
