"""Importing a library ahead of the workers, but only if they could not tell.

Each import is tried in a fork. If it reads a variable that differs between workers, or leaves
something behind that cannot be shared, that fork is thrown away. Otherwise the fork carries on
as the server, and its parent exits.
"""

import contextlib
import gc
import importlib.machinery
import os
import sys
import traceback
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from elastic.concurrency.exits import ProcessExit
from elastic.descriptors import memfd_create
from elastic.launcher.forkserver import rng
from elastic.launcher.forkserver.sources import is_library
from elastic.launcher.process import descendants

# MERGED
# Libraries that note their rank at import, which a warm worker can put right afterwards.


# By module, the variable that its `rank_zero_only.rank` comes from.
_SOURCES = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
# Lightning falls back on LOCAL_RANK where, as in the fork server, RANK is unset.
READS = frozenset((module, name) for module in _SOURCES for name in ("RANK", "LOCAL_RANK"))


def restate() -> None:
    for module, variable in _SOURCES.items():
        decorator = getattr(sys.modules.get(module), "rank_zero_only", None)
        if decorator is not None and variable in os.environ:
            decorator.rank = int(os.environ[variable])


# Native code can read any variable unseen. These are known to be read later, or only by Python.
_READ_AFTER_IMPORT = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_DEVICE_", "CUDA_LAUNCH_BLOCKING"),
    *("CUBLAS_WORKSPACE_CONFIG", "NCCL_", "TORCH_NCCL_", "GLOO_", "PYTHON", "HF_", "WANDB_"),
    *("TRANSFORMERS_", "TOKENIZERS_", "ACCELERATE_"),
)
_READ_BY_DRIVERS = ("CUDA_", "HIP_")
# jemalloc, which pyarrow brings, copes with a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
# By module and variable. That part of the import is done again in the worker.
_REDONE = frozenset({("paddle.hapi.logger", "PADDLE_TRAINER_ID"), *READS})
_HARMLESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
_ADOPTED = "\0"
# No variable has this name.
_MORE_THAN_VARIABLES = "="


class Preloader:
    def __init__(self, per_worker: Collection[str]) -> None:
        self._per_worker = frozenset(per_worker)
        # An import that is left to the worker may set variables for the ones after it.
        self._set_by_skipped: set[str] = set()
        self._skipped: set[str] = set()
        # Or change more than that, and so end the plan.
        self._ended = False
        self._is_standby = False
        # What imports print is kept, for each worker to print as its own.
        self._output = {fd: memfd_create("elastic-import-output") for fd in (1, 2)}

    def attempt(self, planned: dict[str, Any]) -> str | None:
        """Returns why the import is left to the workers, or None in the fork that has it."""
        module = sys.modules.get(planned["module"])
        if module and all(name in vars(module) for name in planned["names"]):
            return None
        top = planned["module"].partition(".")[0]
        if self._ended or top in self._skipped:
            return ""
        sizes = {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in self._output.values()}
        verdict_read, verdict_write = os.pipe()
        if (trial := descendants.fork()) == 0:
            os.close(verdict_read)
            before = dict(os.environ)
            surroundings = _surroundings()
            try:
                objection = self._try(planned)
            except Exception as error:
                objection = f"cannot be tried ({error!r})"
            if objection is None:
                os.write(verdict_write, _ADOPTED.encode())
                os.close(verdict_write)
                return None
            changed = [_MORE_THAN_VARIABLES] * (_surroundings() != surroundings)
            changed += _changed_variables(before)
            os.write(verdict_write, os.fsencode("\n".join([objection, *changed]))[:4096])
            descendants.kill_descendants(os.getpid())
            os._exit(0)

        os.close(verdict_write)
        verdict = os.fsdecode(os.read(verdict_read, 4096))
        if verdict == _ADOPTED:
            os._exit(0)
        os.close(verdict_read)
        code = os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1])
        if not verdict and code != 0:
            verdict = f"ends the process that tries it, which {self._summary(code, sizes)}"
        for fd, size in sizes.items():
            os.ftruncate(fd, os.lseek(fd, size, os.SEEK_SET))
        objection, *changed = verdict.split("\n")
        if _MORE_THAN_VARIABLES in changed:
            self._ended = True
            return f"{objection or 'fails'}, and changes the folder or streams of later imports"
        self._set_by_skipped.update(changed)
        if top not in sys.modules:
            self._skipped.add(top)
        return objection

    def become_standby(self, known: Collection[str], errors: int) -> None:
        """From now on this process has those variables, and is never forked.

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

    def import_here(self, planned: dict[str, Any]) -> str | None:
        """In a standby, which must exit if there is an objection."""
        return self._try(planned)

    def hand_over_output(self) -> None:
        """In a worker: print what the imports printed."""
        for target, kept in self._output.items():
            with open(target, "wb", closefd=False) as stream:
                stream.write(os.pread(kept, os.fstat(kept).st_size, 0))
            os.close(kept)

    def _summary(self, code: int, sizes_before: dict[int, int]) -> str:
        errors = self._output[2]
        printed = os.pread(errors, os.fstat(errors).st_size, sizes_before[errors])
        return ProcessExit(code, printed.decode(errors="replace")).summary()

    def _try(self, planned: dict[str, Any]) -> str | None:
        """An empty objection is an import that fails, which is for the worker to report."""
        unknown = {*planned["unknown_variables"], *self._set_by_skipped}
        modules = set(sys.modules)
        files = _open_files()
        handlers = _root_log_handlers()
        path = [*planned["path_front"], *sys.path, *planned["path_back"]]
        try:
            with (
                self._capturing_output(),
                _as_the_script_left_it(planned) as overwritten,
                _watching(self._per_worker | unknown) as seen,
                rng.watching() as used,
                _filtering_warnings(planned["warning_filters"]),
            ):
                imported = __import__(planned["module"], fromlist=planned["names"])
                for name in set(planned["names"]) - {"*"}:
                    getattr(imported, name)
        except BaseException:
            return ""

        if seen:
            return f"reads {min(seen)}"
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
        # Paddle always does, unless the script has done so first.
        is_paddles = "paddle" in sys.modules.keys() - modules and not planned["has_set_up_logging"]
        if _root_log_handlers() > handlers + is_paddles:
            return "configures logging"
        if _has_children():
            return "starts a process"
        return None if self._is_standby else _unshareable(files)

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
def _as_the_script_left_it(planned: dict[str, Any]) -> Iterator[set[str]]:
    """Undone afterwards, because the worker runs those lines of the script itself.

    It would then override the import, so the set gets the script's variables that were changed.
    """
    variables = {
        name: value
        for name, value in planned["variables"].items()
        if not (name in planned["defaults"] and name in os.environ)
    }
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    sys.path[:] = [*planned["path_front"], *sys.path, *planned["path_back"]]
    before = dict(os.environ)
    overwritten: set[str] = set()
    yield overwritten
    overwritten |= _changed_variables(before) & {*variables, *planned["unknown_variables"]}
    for folder in [*planned["path_front"], *planned["path_back"]]:
        sys.path.remove(folder)
    for name in earlier.keys() - overwritten:
        if (value := earlier[name]) is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _filtering_warnings(filters: list[dict[str, Any]]) -> Iterator[None]:
    """Not `catch_warnings`, which would also drop the filters that the library adds."""
    earlier = list(warnings.filters)
    for fields in filters:
        module, _, name = fields["category"].rpartition(".")
        category = getattr(importlib.import_module(module), name)
        warnings.filterwarnings(**fields | {"category": category})
    added = [entry for entry in warnings.filters if entry not in earlier]
    yield
    warnings.filters[:] = [e for e in warnings.filters if e not in added]  # type: ignore[index]


def _changed_variables(before: dict[str, str]) -> set[str]:
    return {name for name, _ in before.items() ^ dict(os.environ).items()}


def _surroundings() -> tuple[object, ...]:
    return os.stat(".").st_ino, sys.stdout, sys.stderr


class _Listed(str):
    """A name or value that came from listing the environment, and not from asking for it."""


@contextlib.contextmanager
def _watching(names: Collection[str]) -> Iterator[set[str]]:
    """Afterwards the set holds those of `names` that were read, or kept from a listing."""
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
        if text in names and (_reading_module(), text) not in _REDONE:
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
    return next((it for it in modules if it not in (__name__, "os", "collections.abc")), "")


def _unshareable(files_before: set[tuple[str, str]]) -> str | None:
    for _, target in sorted(_open_files() - files_before):
        if target not in _HARMLESS_FILES:
            return f"keeps {target} open"
    if _has_threads():
        # Some pools, such as OpenBLAS's, shut down for a fork and start again when needed.
        if (probe := descendants.fork()) == 0:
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
            if name.read().strip() not in _HARMLESS_THREADS:
                return True
    return False


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return files


def _root_log_handlers() -> int:
    # One there would turn an earlier logging.basicConfig() in the script into a no-op.
    logging = sys.modules.get("logging")
    return len(logging.root.handlers) if logging else 0


def _origin(module: str) -> str:
    # Not getattr, which makes some lazy modules load.
    spec = getattr(sys.modules[module], "__dict__", {}).get("__spec__")
    return str(getattr(spec, "origin", ""))


def _is_third_party_extension(origin: str) -> bool:
    native = origin.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return native and "lib-dynload" not in origin
