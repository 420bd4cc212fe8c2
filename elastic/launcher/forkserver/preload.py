"""Imports a library ahead of the workers, but only if they could not tell.

Each import is tried in a fork. If it reads a variable that differs between workers, or leaves
something behind that cannot be shared, that fork is thrown away. Otherwise the fork carries on
as the server, and its parent exits.
"""

import contextlib
import gc
import importlib.machinery
import logging
import os
import socket
import sys
import traceback
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from elastic.concurrency.exits import ProcessExit
from elastic.descriptors import memfd_create
from elastic.launcher.forkserver import rng
from elastic.launcher.forkserver.import_plan import PlannedImport, WarningFilter
from elastic.launcher.forkserver.sources import is_library
from elastic.launcher.process import descendants, spawn_server

# Modules that set `rank_zero_only.rank` at import, and from which variable. A worker corrects it.
_RANK_ZERO_MODULES = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
# By module and variable, the reads that are done again in the worker.
_REDONE_READS = {
    ("paddle.hapi.logger", "PADDLE_TRAINER_ID"),
    # Lightning falls back on LOCAL_RANK where, as in the fork server, RANK is unset.
    *((module, name) for module in _RANK_ZERO_MODULES for name in ("RANK", "LOCAL_RANK")),
}
# Native code can read any variable unseen. These are known to be read later, or only by Python.
_READ_AFTER_IMPORT = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_DEVICE_", "CUDA_LAUNCH_BLOCKING"),
    *("CUBLAS_WORKSPACE_CONFIG", "NCCL_", "TORCH_NCCL_", "GLOO_", "PYTHON", "HF_", "WANDB_"),
    *("TRANSFORMERS_", "TOKENIZERS_", "ACCELERATE_"),
)
_READ_BY_DRIVERS = ("CUDA_", "HIP_")
# jemalloc, which pyarrow brings, copes with a fork.
_ALLOWED_THREADS = ("jemalloc_bg_thd",)
_ALLOWED_FILES = ("/dev/null", "/dev/random", "/dev/urandom")


def restate_ranks() -> None:
    """Gives a new worker's rank to the libraries that noted one at import."""
    for module, variable in _RANK_ZERO_MODULES.items():
        decorator = getattr(sys.modules.get(module), "rank_zero_only", None)
        if decorator is not None and variable in os.environ:
            decorator.rank = int(os.environ[variable])


class Preloader:
    """Does the planned imports, or gives a skip reason for each that is left to the workers.

    The reason is empty for an import that just fails, which is for the worker to report.
    """

    def __init__(self, per_worker: Collection[str]) -> None:
        self._per_worker = frozenset(per_worker)
        self._skipped_packages: set[str] = set()
        # An import that is left to the worker may set variables for the ones after it.
        self._set_by_skipped: set[str] = set()
        # Or change more than that, and so end the plan.
        self._has_ended = False
        self._is_standby = False
        # What imports print is kept, for each worker to print as its own.
        self._output = {fd: memfd_create("elastic-import-output") for fd in (1, 2)}

    def preload(self, imports: list[PlannedImport]) -> tuple[dict[str, str], list[PlannedImport]]:
        """Returns the skip reasons by module, and the imports that are left to standbys."""
        skip_reasons: dict[str, str] = {}
        for index, planned in enumerate(imports):
            module = sys.modules.get(planned.module)
            is_done = module and all(name in vars(module) for name in planned.names)
            package = planned.module.partition(".")[0]
            if is_done or self._has_ended or package in self._skipped_packages:
                continue
            reason = self._import_in_fork(planned)
            if reason is None:
                continue
            if package not in sys.modules:
                self._skipped_packages.add(package)
            if _needs_standby(planned.module, reason):
                return skip_reasons, imports[index:]
            if reason:
                skip_reasons[planned.module] = reason
        return skip_reasons, []

    def _import_in_fork(self, planned: PlannedImport) -> str | None:
        """Returns a skip reason in this process, or else None in the fork that has replaced it."""
        sizes = {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in self._output.values()}
        ours, theirs = spawn_server.channel_pair()
        trial = descendants.fork()
        if trial == 0:
            ours.close()
            with theirs:
                self._run_trial(planned, theirs)
            return None

        theirs.close()
        with ours:
            verdict, _ = spawn_server.receive(ours) or ({}, [])
        if verdict and verdict["reason"] is None:
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1])
        errors = self._output[2]
        printed = os.pread(errors, os.fstat(errors).st_size, sizes[errors])
        for fd, size in sizes.items():
            os.ftruncate(fd, os.lseek(fd, size, os.SEEK_SET))
        if not verdict:
            ending = ProcessExit(code, printed.decode(errors="replace"))
            return f"ends the process that tries it, which {ending.summary()}" if code else ""
        reason: str = verdict["reason"]
        self._set_by_skipped.update(verdict["variables"])
        if verdict["changes_more"]:
            self._has_ended = True
            return f"{reason or 'fails'}, and changes the folder or streams of later imports"
        return reason

    def _run_trial(self, planned: PlannedImport, parent: socket.socket) -> None:
        """Tries the import and tells the parent. Returns only if this fork may carry on."""
        environ = dict(os.environ)
        folder_and_streams = _folder_and_streams()
        try:
            reason = self.import_here(planned)
        except Exception as error:
            # The library may have broken anything that we use.
            reason = f"cannot be tried ({error!r})"
        verdict = {
            "reason": reason,
            "variables": list(_changed_variables(environ)),
            "changes_more": _folder_and_streams() != folder_and_streams,
        }
        spawn_server.send(parent, verdict)
        if reason is not None:
            descendants.kill_descendants(os.getpid())
            os._exit(0)

    def become_standby(self, known: Collection[str], errors: int) -> None:
        """Notes that this process now has those variables, and will never be forked.

        What imports print on stderr goes to the file `errors`, which outlives a crash.
        """
        self._per_worker -= set(known)
        self._set_by_skipped.clear()
        self._is_standby = True
        for target, shared in self._output.items():
            own = errors if target == 2 else memfd_create("elastic-import-output")
            self._output[target] = own
            os.write(own, os.pread(shared, os.fstat(shared).st_size, 0))
            os.close(shared)

    def replay_output(self) -> None:
        """Prints, in a new worker, what the imports printed."""
        for target, kept in self._output.items():
            with open(target, "wb", closefd=False) as stream:
                stream.write(os.pread(kept, os.fstat(kept).st_size, 0))
            os.close(kept)

    def import_here(self, planned: PlannedImport) -> str | None:
        """Imports in this process, which must exit if a skip reason is returned."""
        unknown = {*planned.unknown_variables, *self._set_by_skipped}
        modules = set(sys.modules)
        files = _open_files()
        handlers = len(logging.root.handlers)
        path = [*planned.path_front, *sys.path, *planned.path_back]
        try:
            with (
                self._capturing_output(),
                _replaying_script(planned) as overwritten,
                _watching_variables(self._per_worker | unknown) as read,
                rng.watching() as used,
                _filtering_warnings(planned.warning_filters),
            ):
                imported = __import__(planned.module, fromlist=planned.names)
                for name in set(planned.names) - {"*"}:
                    getattr(imported, name)
        except BaseException:
            return ""

        if read:
            return f"reads {min(read)}"
        if overwritten:
            return f"sets {min(overwritten)}, as the script does"
        if used:
            return f"seeds or draws from {min(used)}"
        # A library may write modules to a folder that it then puts on the path.
        generated = tuple(folder for folder in sys.path if folder not in path)
        origins = [_origin(name) for name in sys.modules.keys() - modules]
        for origin in filter(os.path.isabs, origins):
            if not is_library(origin, path) and not origin.startswith(generated):
                return f"imports {origin}"
        risky = [n for n in unknown - self._per_worker if not n.startswith(_READ_AFTER_IMPORT)]
        if self._is_standby:
            # It has woken the driver.
            risky += [name for name in unknown if name.startswith(_READ_BY_DRIVERS)]
        if risky and any(map(_is_third_party_extension, origins)):
            return f"may read {min(risky)}, which the script sets"
        if "paddle" in sys.modules.keys() - modules and not planned.has_set_up_logging:
            # Paddle always adds one, unless the script has done so first.
            handlers += 1
        # A handler there would turn an earlier logging.basicConfig() in the script into a no-op.
        if len(logging.root.handlers) > handlers:
            return "configures logging"
        if _has_children():
            return "starts a process"
        return None if self._is_standby else _unforkable_resource(files)

    @contextlib.contextmanager
    def _capturing_output(self) -> Iterator[None]:
        originals = {target: os.dup(target) for target in self._output}
        for target, kept in self._output.items():
            os.dup2(kept, target)
        try:
            yield
        finally:
            for target, original in originals.items():
                os.dup2(original, target)
                os.close(original)


@contextlib.contextmanager
def _replaying_script(planned: PlannedImport) -> Iterator[set[str]]:
    """Applies the script's variables and paths, and undoes them, since a worker runs it itself.

    Yields a set, which afterwards has the script's variables that the import has overwritten.
    """
    variables = {
        name: value
        for name, value in planned.variables.items()
        if not (name in planned.defaults and name in os.environ)
    }
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    sys.path[:] = [*planned.path_front, *sys.path, *planned.path_back]
    before = dict(os.environ)
    overwritten: set[str] = set()
    yield overwritten
    overwritten |= _changed_variables(before) & {*variables, *planned.unknown_variables}
    for folder in [*planned.path_front, *planned.path_back]:
        sys.path.remove(folder)
    for name in earlier.keys() - overwritten:
        value = earlier[name]
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _filtering_warnings(filters: Sequence[WarningFilter]) -> Iterator[None]:
    """Applies filters for a while. `catch_warnings` would also drop those that a library adds."""
    earlier = list(warnings.filters)
    for action, message, category, module in filters:
        owner, _, name = category.rpartition(".")
        kind = getattr(importlib.import_module(owner), name)
        warnings.filterwarnings(action, message, kind, module)  # type: ignore[arg-type]
    added = [entry for entry in warnings.filters if entry not in earlier]
    yield
    warnings.filters[:] = [e for e in warnings.filters if e not in added]  # type: ignore[index]


def _changed_variables(before: dict[str, str]) -> set[str]:
    return {name for name, _ in before.items() ^ dict(os.environ).items()}


def _needs_standby(module: str, skip_reason: str) -> bool:
    holds_driver = skip_reason.startswith(("keeps", "starts a thread"))
    chooses_device = skip_reason.startswith("reads FLAGS_selected_")
    return chooses_device or (holds_driver and module.startswith("paddle"))


def _folder_and_streams() -> tuple[object, ...]:
    return os.stat(".").st_ino, sys.stdout, sys.stderr


class _Listed(str):
    """A name or value that came from listing the environment, and not from asking for it."""


@contextlib.contextmanager
def _watching_variables(names: Collection[str]) -> Iterator[set[str]]:
    """Yields a set, which afterwards has those of `names` that were read, or kept from a list."""
    seen: set[str] = set()
    listed: list[tuple[str, weakref.ref[_Listed]]] = []
    kind: Any = type(os.environ)
    get_item = kind.__getitem__
    iterate = kind.__iter__

    def marked(name: str, text: str) -> _Listed:
        value = _Listed(text)
        listed.append((name, weakref.ref(value)))
        return value

    def watched_get_item(environ: object, name: str | bytes) -> object:
        # Many libraries look through all variables for a prefix of their own, which is harmless.
        if isinstance(name, _Listed):
            return marked(str.__str__(name), "0")
        text = os.fsdecode(name) if isinstance(name, str | bytes) else ""
        if text in names and (_reading_module(), text) not in _REDONE_READS:
            seen.add(text)
        return get_item(environ, name)

    def watched_iterate(environ: object) -> Iterator[object]:
        yield from (name for name in iterate(environ) if name not in names)
        if environ is os.environ:
            yield from (marked(name, name) for name in names)

    kind.__getitem__ = watched_get_item
    kind.__iter__ = watched_iterate
    try:
        yield seen
    finally:
        kind.__getitem__ = get_item
        kind.__iter__ = iterate
    if any(reference() for _, reference in listed):
        gc.collect()
        seen.update(name for name, reference in listed if reference())


def _reading_module() -> str:
    stack = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    return next((name for name in modules if name not in (__name__, "os", "collections.abc")), "")


def _unforkable_resource(files_before: set[tuple[str, str]]) -> str | None:
    for _, target in sorted(_open_files() - files_before):
        if target not in _ALLOWED_FILES:
            return f"keeps {target} open"
    if _has_threads():
        # Some pools, such as OpenBLAS's, shut down for a fork and start again when needed.
        probe = descendants.fork()
        if probe == 0:
            os._exit(0)
        os.waitpid(probe, 0)
        if _has_threads():
            return "starts a thread"
    return None


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    return False


def _has_threads() -> bool:
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() not in _ALLOWED_THREADS:
                return True
    return False


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return files


def _origin(module: str) -> str:
    # Not getattr, which makes some lazy modules load.
    spec = getattr(sys.modules[module], "__dict__", {}).get("__spec__")
    return str(getattr(spec, "origin", ""))


def _is_third_party_extension(origin: str) -> bool:
    native = origin.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return native and "lib-dynload" not in origin
