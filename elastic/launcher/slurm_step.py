"""What Slurm's variables say about the job step that this launcher is a task of."""

import contextlib
import os
import re
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from elastic.launcher import values
from elastic.launcher.errors import UsageError

# From here up, step ids stand for the batch script, salloc's shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports of outgoing connections, and below torchrun's.
_PORTS = range(20000, 29000)
# Neighbouring jobs and neighbouring steps of one job share machines, so they must lie apart.
_STEP_STRIDE = 4001
_SCONTROL_SECONDS = 30.0
_HOST_LIST = re.compile(r"(?:[\w.-]|\[\d+(?:[-,]\d+)*\])+(?=,|$)")


@dataclass(frozen=True)
class Step:
    job: int
    number: int
    requeues: int
    tasks: int
    task: int
    machines: int
    first_machine: str
    is_on_first_machine: bool
    local_tasks: int
    local_task: int

    @property
    def name(self) -> str:
        # Or a daemon would wait for the nodes that the job had before it was requeued.
        return f"slurm-{self.job}.{self.number}" + f"-{self.requeues}" * bool(self.requeues)

    @property
    def port(self) -> int:
        return _PORTS[(self.job + _STEP_STRIDE * self.number) % len(_PORTS)]


def read_step(environ: Mapping[str, str]) -> Step | None:
    """None unless srun has started this command, once for each task."""

    def number(name: str, default: str = "", least: int = 0) -> int:
        return values.whole_number(f"Slurm's {name}", environ.get(name, default), least, 2**32)

    needed = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")
    if not all(map(environ.get, needed)) or _is_typed_in_a_task(environ):
        return None
    if number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP or _is_in_batch_script():
        return None
    first = first_host(environ["SLURM_STEP_NODELIST"])
    return Step(
        job=number("SLURM_JOB_ID"),
        number=number("SLURM_STEP_ID"),
        requeues=number("SLURM_RESTART_COUNT", "0"),
        tasks=number("SLURM_STEP_NUM_TASKS", least=1),
        task=number("SLURM_PROCID"),
        machines=number("SLURM_STEP_NUM_NODES", least=1),
        first_machine=first,
        is_on_first_machine=environ.get("SLURMD_NODENAME") == first,
        local_tasks=environ.get("SLURM_GTIDS", "").count(",") + 1,
        local_task=number("SLURM_LOCALID", "0"),
    )


def first_host(hosts: str) -> str:
    """Of a list such as `rack[1-2]-gpu[008-011,14],login`."""
    if (match := _HOST_LIST.match(hosts)) is None:
        raise UsageError(
            f"Slurm's SLURM_STEP_NODELIST is {hosts!r}, which is not a list of hosts. "
            "Give --nnodes and --rdzv-endpoint."
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[0])


def address_of(machine: str, environ: Mapping[str, str]) -> str:
    """Slurm's name for a machine need not be a host name, as is common in clouds."""
    try:
        socket.getaddrinfo(machine, None)
    except (OSError, UnicodeError):
        return _ask_scontrol(machine, environ) or machine
    return machine


def _ask_scontrol(machine: str, environ: Mapping[str, str]) -> str | None:
    try:
        answer = subprocess.run(
            ["scontrol", "show", "node", machine],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SCONTROL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"\bNodeAddr=([\w.:-]+)", answer.stdout)
    return found[1].decode() if found else None


def _is_in_batch_script() -> bool:
    """One that a task has submitted inherits that task's variables."""
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if (title := " ".join(parent.cmdline()).strip()).startswith("slurmstepd: "):
                return title.endswith(".batch]")
    return False


def _is_typed_in_a_task(environ: Mapping[str, str]) -> bool:
    """In the shell of `srun --pty bash`, whose other tasks run no such command."""
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    # The tasks of an srun that is typed there inherit the variable, but not the terminal.
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
