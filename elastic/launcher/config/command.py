"""Decides what each worker runs, and checks that it can be run."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from elastic import options
from elastic.launcher.config.flags import Flags
from elastic.launcher.errors import UsageError
from elastic.launcher.forkserver.sources import find_module, import_path


@dataclass(frozen=True)
class WorkerCommand:
    """A script, a module or any program, with its arguments."""

    kind: Literal["script", "module", "program"]
    target: str
    arguments: tuple[str, ...]
    python: str = sys.executable

    @property
    def can_start_warm(self) -> bool:
        """Whether the fork server can run it."""
        if self.kind == "program" or self.python != sys.executable:
            return False
        # Python also runs folders, archives and bytecode. Those are left to it.
        packed = self.target.endswith((".pyc", ".pyz", ".zip", ".pex"))
        return self.kind == "module" or (os.path.isfile(self.target) and not packed)

    @property
    def first_import_folder(self) -> str:
        """What Python puts first on `sys.path`."""
        if self.kind == "module":
            return os.getcwd()
        return os.path.dirname(os.path.realpath(self.target))

    def arguments_for(self, local_rank: int) -> list[str]:
        """Returns the arguments with torchrun's `${local_rank}` filled in."""
        return [word.replace("${local_rank}", str(local_rank)) for word in self.arguments]

    def argv(self, local_rank: int) -> list[str]:
        """Returns the command line of a worker that starts cold."""
        interpreter = {
            "script": [self.python, "-u"],
            "module": [self.python, "-u", "-m"],
            "program": [],
        }[self.kind]
        return [*interpreter, self.target, *self.arguments_for(local_rank)]


def read_command(flags: Flags, words: Sequence[str], environ: Mapping[str, str]) -> WorkerCommand:
    """Makes the command from `words`, which are the script and its arguments."""
    target = words[0]
    arguments = tuple(words[1:])
    if flags.module and flags.no_python and not flags.run_path:
        raise UsageError("-m runs a Python module and --no-python any program. Give only one.")
    if flags.no_python and not flags.run_path:
        if not shutil.which(target, path=environ.get("PATH")):
            fix = "Check the name and PATH."
            if os.path.isfile(target):
                fix = f"Make it executable (chmod +x), and name it as {os.path.join('.', target)}."
            raise UsageError(f"cannot run the program {target!r}. {fix}")
        return WorkerCommand("program", target, arguments)

    wanted = options.path("PYTHON_EXEC", environ.get("PYTHON_EXEC") or sys.executable)
    python = shutil.which(wanted, path=environ.get("PATH"))
    if python is None:
        raise UsageError(f"PYTHON_EXEC is {wanted!r}, which cannot be run. Correct or unset it.")
    if flags.module and not flags.run_path:
        command = WorkerCommand("module", target, arguments, python)
        if python == sys.executable:
            _check_module(command)
        return command
    _check_script(target)
    return WorkerCommand("script", target, arguments, python)


def _check_module(command: WorkerCommand) -> None:
    # Only the top package: it may arrange for its submodules in ways that take running it.
    top = command.target.partition(".")[0]
    spec = find_module(top, import_path(command.first_import_folder))
    if spec is None or command.target.endswith(".py"):
        raise UsageError(
            f"there is no module named {command.target!r} here. "
            "With -m give a module's name, as to python -m; for a file leave -m out."
        )


def _check_script(path: str) -> None:
    if not os.path.exists(path):
        fix = "Give --no-python to run it." if shutil.which(path) else "Check the path."
        raise UsageError(f"there is no script {path!r} in {os.getcwd()}. {fix}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"the script {path!r} is not readable. Check its permissions.")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        raise UsageError(f"{path!r} is a folder. Name the script in it.")
