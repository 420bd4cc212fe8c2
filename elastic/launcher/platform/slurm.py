"""Under srun, the flags that a command leaves out come from its allocation."""

import argparse
import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psutil

from elastic.launcher.config import values
from elastic.launcher.config.paddle_flags import DEVICE_FLAGS, given
from elastic.launcher.errors import UsageError
from elastic.launcher.process.spawn_server import USER_SIGNALS
from elastic.net.address import host_and_port, is_loopback, split_host_and_port

# MERGED
# What Slurm's variables say about the job step that this launcher is a task of.


# From here up, step ids stand for the batch script, salloc's shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports of outgoing connections, and below torchrun's.
_PORTS = range(20000, 29000)
# Neighbouring jobs and neighbouring steps of one job share machines, so they must lie apart.
_STEP_STRIDE = 4001
_SCONTROL_SECONDS = 30.0
_HOST_LIST = re.compile(r"(?:[\w.-]|\[\d+(?:[-,]\d+)*\])+(?=,|$)")


@dataclass(frozen=True)
class SlurmStep:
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


def read_step(environ: Mapping[str, str]) -> SlurmStep | None:
    """None unless srun has started this command, once for each task."""

    def number(name: str, default: str = "", least: int = 0) -> int:
        return values.whole_number(f"Slurm's {name}", environ.get(name, default), least, 2**32)

    needed = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")
    if not all(map(environ.get, needed)) or _is_typed_in_a_task(environ):
        return None
    if number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP or _is_in_batch_script():
        return None
    first = first_host(environ["SLURM_STEP_NODELIST"])
    return SlurmStep(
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


_CUDA = "CUDA_VISIBLE_DEVICES"
_ROCR = "ROCR_VISIBLE_DEVICES"
_MASKS = (_CUDA, _ROCR, "ZE_AFFINITY_MASK")


def time_limit_signals(
    listed: Collection[signal.Signals], environ: Mapping[str, str]
) -> tuple[signal.Signals, ...]:
    """Those that sbatch's --signal may send, and that would otherwise just kill the launcher."""
    return tuple(
        number
        for number in USER_SIGNALS
        if environ.get("SLURM_JOB_ID")
        and number not in listed
        and signal.getsignal(number) != signal.SIG_IGN
    )


def fill_in(
    typed: argparse.Namespace, environ: Mapping[str, str]
) -> tuple[argparse.Namespace, Mapping[str, str]]:
    """The flags in full, and the variables with this task's share of the GPUs."""
    step = read_step(environ) if _leaves_room(typed, environ) else None
    if step is None or not _fits(typed, step):
        return typed, environ
    flags = argparse.Namespace(**vars(typed))
    flags.nnodes = str(step.tasks) if flags.nnodes is None else flags.nnodes
    if not _has_name(flags):
        flags.rdzv_id = step.name
    if step.tasks > 1:
        _meet(flags, step, environ)
    if not any(given(flags, flag) for flag in DEVICE_FLAGS):
        gpus, masks = _own_gpus(step, environ)
        environ = {**environ, **masks}
        if gpus and flags.nproc_per_node is None:
            flags.nproc_per_node = str(gpus)
    return flags, environ


def warning(flags: argparse.Namespace, environ: Mapping[str, str]) -> str:
    """If the command seems meant for all of the job's machines, and does not join them."""
    machines = environ.get("SLURM_JOB_NUM_NODES", "")
    if flags.nnodes is not None or not machines.isdecimal() or machines == "1":
        return ""
    if _leaves_room(flags, environ) and read_step(environ) is None:
        return (
            f"this Slurm job has {machines} machines, and the command runs only on this one. "
            "To use them all, put srun in front of it"
        )
    if _has_only_a_port(flags) and not _is_apart(flags, environ):
        return (
            f"this Slurm job has {machines} machines, but with --master-port and no --nnodes each "
            "command is a job of its own. To make them one, add --nnodes; if not, --standalone"
        )
    return ""


def _leaves_room(flags: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    """A command that is private, or that says it all, means what it would anywhere else."""
    if _is_apart(flags, environ):
        return False
    if _has_server(flags):
        return flags.nnodes is None or not _has_name(flags)
    if endpoint := flags.rdzv_endpoint or flags.master_addr:
        return flags.nnodes is None and not _is_private(endpoint)
    return flags.nnodes is not None or not _has_only_a_port(flags)


def _fits(flags: argparse.Namespace, step: SlurmStep) -> bool:
    """Whether the step's tasks are the nodes that the command has in mind."""
    if flags.nnodes is None:
        return step.tasks > 1 or not (flags.rdzv_endpoint or flags.master_addr)
    size = values.job_size(flags.nnodes)
    least = size.min_nodes
    most = size.max_nodes
    if _has_server(flags):
        return most > 1 and least <= step.tasks
    # With no endpoint, launchers meet on their own machine, and there may be enough there.
    if step.machines == 1 or most <= step.tasks // step.machines:
        return False
    if least > step.tasks:
        raise UsageError(
            f"--nnodes {flags.nnodes} needs {least} nodes, but srun has started {step.tasks}. "
            "Leave --nnodes out, or give --rdzv-endpoint if other nodes are to join."
        )
    return True


def _meet(flags: argparse.Namespace, step: SlurmStep, environ: Mapping[str, str]) -> None:
    if flags.node_rank is None:
        # Slurm orders its tasks by the network's topology.
        flags.node_rank = str(step.task)
        # With static, a spare's rank would be refused, and rank 0 would host any endpoint.
        if flags.rdzv_backend in (None, "static"):
            flags.rdzv_backend = "c10d"
    if step.machines == 1 or flags.rdzv_endpoint or flags.master_addr or _has_server(flags):
        return
    port = values.whole_number("--master-port", flags.master_port or str(step.port), 1, 65535)
    flags.rdzv_endpoint = host_and_port(address_of(step.first_machine, environ), port)
    if step.is_on_first_machine:
        flags.rdzv_conf = f"is_host=1,{flags.rdzv_conf or ''}"


def _own_gpus(step: SlurmStep, environ: Mapping[str, str]) -> tuple[int, dict[str, str]]:
    """How many this task has, and the masks that keep it off the other tasks'."""
    on_machine = values.whole_number(
        "Slurm's SLURM_GPUS_ON_NODE", environ.get("SLURM_GPUS_ON_NODE") or "0"
    )
    masks = {name: environ[name].split(",") for name in _MASKS if environ.get(name)}
    if not (on_machine and masks):
        return on_machine // step.local_tasks, {}
    seen = min(map(len, masks.values()))
    # Slurm shows each task all of them, or with binding those near it, or only its own.
    sharers = 1 if environ.get("SLURM_GPUS_PER_TASK") else step.local_tasks * seen // on_machine
    if min(sharers, step.local_tasks) <= 1:
        return seen, {}
    first, end = (seen * (step.local_task % sharers + i) // sharers for i in (0, 1))
    end = max(end, first + 1)
    if _CUDA in masks:
        # On AMD, CUDA's list indexes into this one.
        masks.pop(_ROCR, None)
    return end - first, {name: ",".join(mask[first:end]) for name, mask in masks.items()}


def _is_apart(flags: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    # In a worker, the variables describe the launcher above it.
    return bool(flags.standalone or flags.local_nodes or "ELASTIC_LAUNCHER" in environ)


def _has_name(flags: argparse.Namespace) -> bool:
    return flags.rdzv_id not in (None, "", "none")


def _has_only_a_port(flags: argparse.Namespace) -> bool:
    """Which is how torchrun's users keep several jobs on one machine apart."""
    return bool(flags.master_port) and not (flags.rdzv_endpoint or flags.master_addr)


def _has_server(flags: argparse.Namespace) -> bool:
    is_embedded = flags.rdzv_backend in (None, "static", "c10d")
    return not is_embedded or "," in (flags.rdzv_endpoint or "")


def _is_private(endpoint: str) -> bool:
    try:
        host, port = split_host_and_port(endpoint, -1)
    except ValueError:
        return False
    return port == 0 or is_loopback(host)
