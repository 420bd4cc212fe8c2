"""`python -m tests.stacks [NAME...]` installs stacks, and runs its cross-section on each.

With no name it takes the whole table. What follows `--` goes to pytest.
"""

import os
import subprocess
import sys
import time

from tests.stacks.install import ROOT, find_conda, install
from tests.stacks.table import PARTS, STACKS


def run(stack, pytest_arguments):
    """Returns "passed", "FAILED", or why it has not run."""
    if stack.conda and not find_conda():
        reason = "needs micromamba, mamba or conda on PATH"
        return f"FAILED: {reason}" if os.environ.get("CI") else f"skipped: {reason}"
    try:
        python = install(stack)
    except subprocess.SubprocessError as error:
        return f"FAILED to install: {error}"
    subprocess.run([python.with_name("elastic-run"), "--version"], check=False)
    paths = [path for part in stack.parts for path in PARTS[part].paths]
    command = [python, "-m", "pytest", "-q", "-m", " or ".join(stack.parts), *paths]
    ended = subprocess.run([*command, *pytest_arguments], cwd=ROOT, check=False)
    return "passed" if ended.returncode == 0 else "FAILED"


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    names = arguments[:split] or list(STACKS)
    if unknown := [name for name in names if name not in STACKS]:
        sys.exit(f"There is no stack {unknown[0]}. Use {', '.join(STACKS)}.")

    lines = []
    for name in names:
        print(f"==== {name}", flush=True)
        began = time.monotonic()
        outcome = run(STACKS[name], arguments[split + 1 :])
        lines.append(f"{name:<12}{time.monotonic() - began:5.0f} s  {outcome}")
    print(*lines, sep="\n")
    sys.exit(any("FAILED" in line for line in lines))


main(sys.argv[1:])
