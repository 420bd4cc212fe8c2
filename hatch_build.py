"""Compiles the one kernel, where there is a compiler. Without it, snapshots take longer."""

import os
import platform
import shlex
import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE, LIBRARY = "elastic/snapshot/client/copy.c", "elastic/snapshot/client/libcopy.so"


class Kernel(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return
        command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-shared", "-fPIC"]
        try:
            subprocess.run([*command, SOURCE, "-o", LIBRARY], cwd=self.root, check=True, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            self.app.display_warning(f"Going on without the kernel for snapshots: {error}")
            return
        build_data["artifacts"].append(LIBRARY)
        build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
