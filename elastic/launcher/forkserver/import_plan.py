"""Which libraries to import ahead of a script, and what it will have done before each.

Changes to `os.environ`, `sys.path` and warning filters are noted, to be replayed. The plan ends at
the first statement that is not known to be harmless. What follows matters only to the modules that
torch, transformers and elastic import on first use.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from elastic.launcher.forkserver.analysis.effects import (
    Blind,
    LoggingSetUp,
    PathChange,
    Unknown,
    VariableChange,
    WarningFilter,
)
from elastic.launcher.forkserver.sources import stamp

# Slow to import, and importing one changes nothing for code that does not use it.
_WELL_KNOWN = frozenset({"numpy", "paddle", "scipy", "torch", "torchvision", "transformers"})
# Among the packages of a script that may call `torch.compile`.
_COMPILES = "torch.compile"
# What these import on first use, at a second or two each.
_IMPORTED_LATER = {
    "torch._dynamo": {"torch"},
    "transformers.modeling_utils": {"torch", "transformers"},
    "elastic.runtime.preloaded": {"elastic"},
    "elastic.frameworks.torch.preloaded": {"elastic", "torch"},
    "elastic.frameworks.torch.parallel.parallelize": {"elastic", "torch"},
    "elastic.frameworks.hugging_face.peft_configs": {"elastic", "peft"},
    "elastic.frameworks.torch.compile.preloaded": {"torch", _COMPILES},
    "elastic.frameworks.paddle.preloaded": {"elastic", "paddle"},
    "elastic.frameworks.paddle.parallel.parallelize": {"elastic", "paddle"},
}
# They patch other libraries, and must come before them.
_MUST_BE_FIRST = frozenset({"eventlet", "gevent", "unsloth"})


@dataclass(frozen=True)
class PlannedImport:
    module: str
    names: tuple[str, ...]
    # What the script has done by the time it gets there.
    variables: dict[str, str]
    # Those of `variables` that give way to a value set by an earlier import.
    defaults: tuple[str, ...]
    unknown_variables: tuple[str, ...]
    path_front: tuple[str, ...]
    path_back: tuple[str, ...]
    warning_filters: tuple[WarningFilter, ...]
    has_set_up_logging: bool


@dataclass(frozen=True)
class ImportPlan:
    imports: tuple[PlannedImport, ...]
    # Why a slow library is missing from the plan, if one is.
    caveat: str = field(default="", compare=False)
    sources: Mapping[str, tuple[int, int] | None] = field(default_factory=dict, compare=False)

    def sources_changed(self) -> bool:
        return any(stamp(path) != earlier for path, earlier in self.sources.items())


class ImportPlanner:
    """Is told what the script does, in order. `certain` is false for what it may skip."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path_front: list[str] = []
        self.path_back: list[str] = []
        self.path_is_known = True
        self.may_compile = False
        self.warning_filters: list[WarningFilter] = []
        # The statement at which the plan ended.
        self.end: str | None = None
        self._blind: str | None = None
        self._has_set_up_logging = False
        self._environ = environ
        self._variables: dict[str, str] = {}
        self._defaults: set[str] = set()
        self._unknown: set[str] = set()
        self._imports: dict[tuple[str, tuple[str, ...]], PlannedImport] = {}
        self._missed: list[str] = []
        self._later: dict[tuple[str, tuple[str, ...]], set[str]] = {}

    def apply(
        self,
        effect: VariableChange | PathChange | WarningFilter | LoggingSetUp | Unknown,
        where: str,
        certain: bool,
    ) -> None:
        certain = certain and self.end is None
        match effect:
            case VariableChange():
                self._change_variable(effect, certain)
            case PathChange(None, in_front=False):
                self.path_is_known = False
            case PathChange(str(folder), in_front=False):
                self.path_back.append(folder)
            case PathChange(str(folder)):
                # Even if it may not happen: a module found there is then left to the worker.
                self.path_front.insert(0, folder)
            case PathChange():
                self.apply(Blind("changes sys.path"), where, certain)
            case WarningFilter() if certain:
                self.warning_filters.append(effect)
            case WarningFilter():
                self.apply(Unknown("may filter warnings"), where, certain)
            case LoggingSetUp():
                self._has_set_up_logging = True
            case Unknown(what):
                self.end = self.end or f"{where} {what}"
                if isinstance(effect, Blind):
                    self._blind = self._blind or f"{where} {what}"

    def import_library(
        self, module: str, names: tuple[str, ...], where: str, certain: bool, fallback: bool
    ) -> None:
        """A `fallback` stands in for an import that is expected to succeed."""
        top = module.partition(".")[0]
        if top in _MUST_BE_FIRST:
            self.apply(Blind(f"imports {top}, which patches it"), where, certain)
        elif self.end is not None:
            self._missed.append(top)
        elif certain or top in _WELL_KNOWN:
            self._plan(module, names)
        elif not fallback and top not in self._packages():
            self.apply(Unknown(f"may import {top}"), where, certain)

    def import_later(self, module: str, names: tuple[str, ...], needs: set[str]) -> None:
        """It is imported on first use, by a package that `needs` has."""
        self._later[module, names] = needs

    def finish(self, sources: Mapping[str, tuple[int, int] | None]) -> ImportPlan:
        packages = self._packages() | ({_COMPILES} if self.may_compile else set())
        slow = [top for top in self._missed if top in _WELL_KNOWN - packages]
        # Both bring NumPy along.
        slow = [top for top in slow if top != "numpy" or not {"torch", "paddle"} & packages]
        caveat = f"{slow[0]} is imported after {self.end}" if slow else ""
        for module, needs in _IMPORTED_LATER.items():
            if needs <= packages and self._blind is None:
                self._plan(module, ())
            elif needs <= packages and (module, ()) not in self._imports:
                caveat = caveat or f"{module} is imported after {self._blind}"
        for lightning in {"lightning", "pytorch_lightning"} & packages:
            # For its default logger.
            self.import_later("torch.utils.tensorboard", (), {lightning})
        for (module, names), needs in self._later.items():
            if needs <= packages and self._blind is None:
                self._plan(module, names)
        return ImportPlan(tuple(self._imports.values()), caveat, sources)

    def _change_variable(self, change: VariableChange, certain: bool) -> None:
        name = change.name
        weak = change.only_if_unset
        if weak and (name in self._environ or name in self._variables):
            return
        if certain and change.value is not None and not (weak and name in self._unknown):
            self._variables[name] = change.value
            self._unknown.discard(name)
            self._defaults = self._defaults | {name} if weak else self._defaults - {name}
        else:
            self._unknown.add(name)

    def _packages(self) -> set[str]:
        return {module.partition(".")[0] for module, _ in self._imports}

    def _plan(self, module: str, names: tuple[str, ...]) -> None:
        planned = PlannedImport(
            module,
            names,
            dict(self._variables),
            tuple(sorted(self._defaults)),
            tuple(sorted(self._unknown)),
            tuple(self.path_front),
            tuple(self.path_back),
            tuple(self.warning_filters),
            self._has_set_up_logging,
        )
        self._imports.setdefault((module, names), planned)
