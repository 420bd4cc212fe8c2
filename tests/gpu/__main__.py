"""Puts this checkout on top of this Python's packages, in a temporary environment, and runs there.

It needs only the standard library: no installer, no build back end and no network. The Python that
runs it is left as it is.
"""

import os
import signal
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from tests.gpu import options
from tests.gpu.options import ROOT

# pip wrote the given Python's own for that interpreter, which does not see the checkout.
TORCHRUN = {"torchrun": "torch.distributed.run:main"}


def make_environment(folder, project, wheels):
    """Returns its Python. The wheels come first on its path, then the checkout, then the rest."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    inherited = [entry for entry in sys.path if os.path.isdir(entry)]
    lines = [str(ROOT), *(f"import site; site.addsitedir({entry!r})" for entry in inherited)]
    (packages / "inherited.pth").write_text("\n".join(lines) + "\n")
    write_metadata(packages, project)
    python = folder / "bin/python"
    for name, target in (project["scripts"] | TORCHRUN).items():
        write_program(folder / "bin" / name, target, python)
    return python


def write_metadata(packages, project):
    """torch finds the `grpc` back end through an entry point."""
    record = packages / f"elastic_run-{project['version']}.dist-info"
    record.mkdir()
    headers = [
        "Metadata-Version: 2.1",
        f"Name: {project['name']}",
        f"Version: {project['version']}",
    ]
    (record / "METADATA").write_text("\n".join(headers) + "\n")
    lines = []
    for group, targets in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in targets.items())]
    (record / "entry_points.txt").write_text("\n".join(lines) + "\n")


def write_program(path, target, python):
    module, _, function = target.partition(":")
    path.write_text(
        f"#!{python}\nimport sys\nfrom {module} import {function}\n"
        f"if __name__ == '__main__':\n    sys.exit({function}())\n"
    )
    path.chmod(0o755)


def add_strict_device(folder, count):
    """Every process of the environment then gets it with `import torch`."""
    from tests.support import strict_device

    # Not through PYTHONPATH, which tests do not hand on.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "strict.pth").write_text(f"{strict_device.built_folder()}\n")
    # It is built there, which takes a minute.
    (folder / "share").symlink_to(Path(sys.prefix, "share"))
    os.environ["STRICT_DEVICE_COUNT"] = str(count)


def main():
    given = options.parse()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"test-gpu: {sys.executable} is older than Python 3.11. Name another in GPU_PYTHON."
        )
    # Late, since an older Python lacks it.
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wheels = sorted(given.wheels.glob("*.whl")) if given.wheels else []
    if given.wheels and not wheels:
        sys.exit(f"test-gpu: {given.wheels} holds no wheel. CONTRIBUTING.md says how to fill it.")
    with tempfile.TemporaryDirectory(prefix="test-gpu-") as folder:
        python = make_environment(Path(folder), project, wheels)
        if given.rehearse == "strict":
            add_strict_device(Path(folder), given.devices or 1)
        path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
        command = [python, "-u", "-m", "tests.gpu.runner", *sys.argv[1:]]
        # What a killed part leaves in TMPDIR goes with the environment.
        runner = subprocess.Popen(command, env=os.environ | {"PATH": path, "TMPDIR": folder})
        # It ends what it has started, and only then may its environment go.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: runner.send_signal(number))
        sys.exit(runner.wait())


if __name__ == "__main__":
    main()
