"""Finds what the given Python lacks, before anything imports it."""

import re
import tomllib
from importlib import metadata

from elastic.versions import is_at_least
from tests.gpu.options import ROOT

# Only etcd and the daemon import these.
UNUSED = ("etcd-sdk-python", "grpcio-health-checking", "elastic-run")
OF_THE_TESTS = ("pytest>=8", "pytest-timeout")


def missing():
    """Returns each requirement that is not met, with the release that is installed or None."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    unmet = {}
    for line in (
        *project["dependencies"],
        *extras["torch"],
        *extras["hugging-face"],
        *OF_THE_TESTS,
    ):
        name, oldest = re.match(r"([\w-]+)(?:>=([\d.]+))?", line).groups("0")
        if name in UNUSED:
            continue
        try:
            installed = metadata.version(name)
        except metadata.PackageNotFoundError:
            installed = None
        if installed is None or not is_at_least(installed, oldest):
            unmet[line] = installed
    return unmet


def explain(unmet):
    """Says what is missing, and how to get it."""
    names = [f"{line} (it has {found})" if found else line for line, found in unmet.items()]
    problem = f"test-gpu: this Python lacks {', '.join(names)}."
    if any(line.startswith("torch") for line in unmet):
        return f"{problem} Name one with a CUDA or XPU build of torch in GPU_PYTHON."
    quoted = " ".join(f"'{line}'" for line in unmet)
    return (
        f"{problem} Install that, or on a machine of the same kind with a network run\n"
        f"    pip download --only-binary=:all: --no-deps --dest wheels {quoted}\n"
        "and bring the folder to `make test-gpu WHEELS=wheels`."
    )
