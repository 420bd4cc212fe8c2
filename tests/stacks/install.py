"""Makes the environment of a stack, under `.venv/stacks`, with this checkout installed in it."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SYSTEM_PYTHON = "/usr/bin/python3"
_TEST_TOOLS = ("pytest>=9", "pytest-timeout", "pytest-xdist", "trustme")
_INSTALL_SECONDS = 1800


def find_conda():
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def install(stack):
    """Returns the stack's Python. An environment that is up to date is left as it is."""
    home = ROOT / ".venv" / "stacks" / stack.name
    python = home / "bin" / "python"
    project = (ROOT / "pyproject.toml").read_text()
    base = _Stamp(home / "base.stamp", repr((stack.conda, _torch_pins(stack))))
    packages = _Stamp(home / "packages.stamp", f"{stack}\n{project}")

    if not base.is_current():
        shutil.rmtree(home, ignore_errors=True)
        _install_base(stack, home)
        base.write()
    if not packages.is_current():
        pins = oldest_dependencies(project) if stack.oldest_dependencies else []
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
        _run(*uv, "--compile-bytecode", "--editable", ROOT, *stack.pip, *pins, *_TEST_TOOLS)
        packages.write()
    return python


def oldest_dependencies(project):
    """Each dependency in the text of a pyproject.toml, pinned to its lower bound."""
    pins = []
    for line in tomllib.loads(project)["project"]["dependencies"]:
        requirement = Requirement(line)
        (bound,) = (clause for clause in requirement.specifier if clause.operator == ">=")
        pins.append(f"{requirement.name}=={bound.version}")
    return pins


def _install_base(stack, home):
    if stack.conda:
        channel = ["--override-channels", "--channel", "conda-forge"]
        _run(find_conda(), "create", "--yes", "--quiet", "--prefix", home, *channel, *stack.conda)
        return
    _run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", home)
    # By pip, which unlike uv follows this machine's settings for mirrors and local wheels.
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    _run(*pip, "install", "--quiet", "--no-compile", *_torch_pins(stack))


def _torch_pins(stack):
    return [pin for pin in stack.pip if pin.startswith("torch==")]


def _run(*command):
    subprocess.run([str(word) for word in command], check=True, timeout=_INSTALL_SECONDS)


class _Stamp:
    """A file that says what has been installed."""

    def __init__(self, path, text):
        self._path = path
        self._text = text

    def is_current(self):
        return self._path.exists() and self._path.read_text() == self._text

    def write(self):
        self._path.write_text(self._text)
