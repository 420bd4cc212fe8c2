"""Lists what a script may call before an import without the import coming out differently."""

import argparse
import builtins
import logging
import pathlib
import re


def _in(module: str, names: str) -> set[str]:
    return {f"{module}.{name}" for name in names.split()}


# These may hand back a module, or something else that is not the script's to change.
LOOKUPS = frozenset({"builtins.getattr", "builtins.next", "builtins.type", "typing.cast"})
_CALLS = frozenset().union(
    LOOKUPS,
    {f"builtins.{name}" for name in dir(builtins) if name.endswith(("Error", "Exception"))},
    _in("builtins", "abs all any bool bytes callable chr classmethod dict enumerate exit float"),
    _in("builtins", "format frozenset hasattr int isinstance issubclass len list max min object"),
    _in("builtins", "ord print property range repr reversed round set slice sorted staticmethod"),
    _in("builtins", "str sum tuple zip SystemExit"),
    _in("os", "cpu_count fspath getcwd getenv getpid environb.get listdir makedirs"),
    _in("os.environ", "copy get items keys values"),
    _in("sys", "exit path.copy path.count path.index stderr.write stdout.write"),
    _in("sys", "stderr.flush stderr.isatty stdout.flush stdout.isatty"),
    _in("contextlib", "contextmanager nullcontext suppress"),
    _in("importlib", "metadata.version util.find_spec"),
    _in("json", "dumps load loads"),
    _in("logging", "FileHandler Formatter NullHandler StreamHandler basicConfig getLogger"),
    _in("pathlib", "Path Path.cwd Path.home PurePath"),
    _in("time", "monotonic perf_counter strftime time"),
    _in("warnings", "catch_warnings warn"),
    _in("yaml", "safe_load"),
    # An import that uses one of these generators is left to the workers.
    {"random.seed", "numpy.random.seed", "torch.manual_seed", "torch.cuda.manual_seed_all"},
    _in("paddle", "amp.auto_cast enable_grad is_compiled_with_cuda is_compiled_with_xpu no_grad"),
    _in("paddle", "device.is_compiled_with_cuda device.is_compiled_with_xpu seed"),
    _in("numpy", "arange array dtype ones zeros"),
    _in("torch", "amp.autocast autocast cuda.device_count cuda.is_available device enable_grad"),
    _in("torch", "distributed.is_available inference_mode no_grad set_float32_matmul_precision"),
    _in("torch", "tensor distributed.elastic.multiprocessing.errors.record"),
    _in("transformers.utils", "check_min_version versions.require_version"),
    _in("transformers", "logging.get_logger utils.logging.get_logger"),
    {"accelerate.logging.get_logger", "packaging.version.Version", "packaging.version.parse"},
    {"copy.copy", "copy.deepcopy", "socket.gethostname", "types.SimpleNamespace"},
)
_WHOLE_MODULES = (
    *("abc.", "argparse.", "collections.", "dataclasses.", "datetime.", "enum.", "functools."),
    *("itertools.", "math.", "os.path.", "platform.", "re.", "textwrap.", "typing."),
    "typing_extensions.",
)
_AVAILABILITY_CHECK = re.compile(r"transformers\.(.+\.)?is_\w+_available")
_TEXT_METHODS = ("endswith", "format", "lower", "rsplit", "split", "startswith", "strip", "upper")
_DATA_TYPES = (str, list, dict, set, pathlib.PurePath, re.Pattern, argparse.ArgumentParser)
_DATA_METHODS = {
    *(name for kind in (*_DATA_TYPES, logging.Logger, logging.Handler) for name in dir(kind)),
    *("absolute", "exists", "expanduser", "is_dir", "is_file", "mkdir", "resolve"),
    *("read", "read_text", "readlines", "strftime"),
}


def is_allowed_call(dotted: str) -> bool:
    """Whether calling the function of that full name is known to affect no import."""
    is_listed = dotted in _CALLS or dotted.startswith(_WHOLE_MODULES)
    return is_listed or bool(_AVAILABILITY_CHECK.fullmatch(dotted))


def is_allowed_method(name: str, of_data: bool) -> bool:
    """Whether calling a method is. Data is a literal, or what an allowed call has returned."""
    return not name.startswith("_") and name in (_DATA_METHODS if of_data else _TEXT_METHODS)
