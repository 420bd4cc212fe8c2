"""Under `srun`, fills in the flags that a command leaves out from Slurm's allocation.

It works on the flags' text, before they are parsed.
"""

import argparse
import logging
import os
import re
import signal
import socket
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psutil

from elastic.launcher.config.paddle_flags import DEVICE_FLAGS, text_of
from elastic.launcher.config.parsers import job_size
from elastic.launcher.errors import UsageError
from elastic.launcher.process.spawn_server import USER_SIGNALS
from elastic.net.address import host_and_port, is_loopback, split_host_and_port
from elastic.options import whole_number

_log = logging.getLogger(__name__)

# From here up, step ids stand for the batch script, salloc's shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports of outgoing connections, and below torchrun's.
_PORTS = range(20000, 29000)
# Neighbouring jobs and neighbouring steps of one job share machines, so they must lie apart.
_STEP_STRIDE = 4001
_SCONTROL_SECONDS = 30.0
_HOST_LIST = re.compile(r"(?:[\w.-]|\[\d+(?:[-,]\d+)*\])+(?=,|$)")
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")
_CUDA = "CUDA_VISIBLE_DEVICES"
_ROCR = "ROCR_VISIBLE_DEVICES"
_MASKS = (_CUDA, _ROCR, "ZE_AFFINITY_MASK")


@dataclass(frozen=True)
class SlurmStep:
    """The job step of which this launcher is a task."""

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
        name = f"slurm-{self.job}.{self.number}"
        # Or a daemon would wait for the nodes that the job had before it was requeued.
        return f"{name}-{self.requeues}" if self.requeues else name

    @property
    def port(self) -> int:
        return _PORTS[(self.job + _STEP_STRIDE * self.number) % len(_PORTS)]


def fill_in(
    typed: argparse.Namespace, environ: Mapping[str, str]
) -> tuple[argparse.Namespace, Mapping[str, str]]:
    """Returns the flags in full, and the variables with this task's share of the GPUs."""
    step = read_step(environ) if _leaves_something_out(typed, environ) else None
    if step is None or not _tasks_are_the_nodes(typed, step):
        return typed, environ
    _log.debug("taking the missing flags from %s", step)
    filled = argparse.Namespace(**vars(typed))
    if filled.nnodes is None:
        filled.nnodes = str(step.tasks)
    if not _has_name(filled):
        filled.rdzv_id = step.name
    if step.tasks > 1:
        _fill_in_rendezvous(filled, step, environ)
    if not any(text_of(filled, flag) for flag in DEVICE_FLAGS):
        gpus, masks = _own_gpus(step, environ)
        environ = {**environ, **masks}
        if gpus and filled.nproc_per_node is None:
            filled.nproc_per_node = str(gpus)
    return filled, environ


def warning(typed: argparse.Namespace, environ: Mapping[str, str]) -> str:
    """Returns a warning if the command seems meant for all the job's machines, but joins none."""
    machines = environ.get("SLURM_JOB_NUM_NODES", "")
    if typed.nnodes is not None or not machines.isdecimal() or machines == "1":
        return ""
    if _leaves_something_out(typed, environ) and read_step(environ) is None:
        return (
            f"this Slurm job has {machines} machines, and the command runs only on this one. "
            "To use them all, put srun in front of it"
        )
    if _has_only_a_port(typed) and not _is_separate_job(typed, environ):
        return (
            f"this Slurm job has {machines} machines, but with --master-port and no --nnodes each "
            "command is a job of its own. To make them one, add --nnodes; if not, --standalone"
        )
    return ""


def time_limit_signals(
    handled: Collection[signal.Signals], environ: Mapping[str, str]
) -> tuple[signal.Signals, ...]:
    """Returns the signals that sbatch's --signal may send, and that would kill the launcher."""
    if not environ.get("SLURM_JOB_ID"):
        return ()
    return tuple(
        number
        for number in USER_SIGNALS
        if number not in handled and signal.getsignal(number) != signal.SIG_IGN
    )


# What Slurm says


def read_step(environ: Mapping[str, str]) -> SlurmStep | None:
    """Reads the step from its variables. Returns None unless srun has started this command."""

    def number(name: str, default: str = "", least: int = 0) -> int:
        return whole_number(f"Slurm's {name}", environ.get(name, default), least=least, most=2**32)

    if not all(environ.get(name) for name in _STEP_VARIABLES) or _is_in_interactive_shell(environ):
        return None
    if number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP or _is_in_batch_script():
        return None
    first_machine = first_host(environ["SLURM_STEP_NODELIST"])
    return SlurmStep(
        job=number("SLURM_JOB_ID"),
        number=number("SLURM_STEP_ID"),
        requeues=number("SLURM_RESTART_COUNT", "0"),
        tasks=number("SLURM_STEP_NUM_TASKS", least=1),
        task=number("SLURM_PROCID"),
        machines=number("SLURM_STEP_NUM_NODES", least=1),
        first_machine=first_machine,
        is_on_first_machine=environ.get("SLURMD_NODENAME") == first_machine,
        local_tasks=environ.get("SLURM_GTIDS", "").count(",") + 1,
        local_task=number("SLURM_LOCALID", "0"),
    )


def zone(environ: Mapping[str, str]) -> str:
    """Returns the switches or the block that this machine is under, if Slurm has a topology.

    The address is like `spine.leaf3.gpu08` for the pattern `switch.switch.node`, `b2.gpu08` for
    `block.node`, and `gpu08` for `node`.
    """
    if "." not in environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", ""):
        return ""
    address = environ.get("SLURM_TOPOLOGY_ADDR", "")
    # A machine's name may have dots of its own.
    name = environ.get("SLURMD_NODENAME", "")
    if address.endswith(f".{name}"):
        return address.removesuffix(f".{name}")
    return address.rpartition(".")[0]


def first_host(hosts: str) -> str:
    """Returns the first host of a list such as `rack[1-2]-gpu[008-011,14],login`."""
    match = _HOST_LIST.match(hosts)
    if match is None:
        raise UsageError(
            f"Slurm's SLURM_STEP_NODELIST is {hosts!r}, which is not a list of hosts. "
            "Give --nnodes and --rdzv-endpoint."
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[0])


def _address_of(machine: str, environ: Mapping[str, str]) -> str:
    """Finds a machine's address. In clouds, Slurm's name for it is often not a host name."""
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
    except (OSError, subprocess.TimeoutExpired) as error:
        _log.debug("scontrol gave no address for %s: %s", machine, error)
        return None
    match = re.search(rb"\bNodeAddr=([\w.:-]+)", answer.stdout)
    return match[1].decode() if match else None


def _is_in_batch_script() -> bool:
    """Looks at our parents, since a script that a task has submitted inherits its variables."""
    try:
        for parent in psutil.Process().parents():
            title = " ".join(parent.cmdline()).strip()
            if title.startswith("slurmstepd: "):
                return title.endswith(".batch]")
    except psutil.Error as error:
        _log.debug("cannot tell whether this is a batch script: %s", error)
    return False


def _is_in_interactive_shell(environ: Mapping[str, str]) -> bool:
    """Detects the shell of `srun --pty bash`, whose other tasks run no such command."""
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    # The tasks of an srun that is typed there inherit the variable, but not the terminal.
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _own_gpus(step: SlurmStep, environ: Mapping[str, str]) -> tuple[int, dict[str, str]]:
    """Returns how many GPUs this task has, and the masks that keep it off the other tasks'."""
    text = environ.get("SLURM_GPUS_ON_NODE") or "0"
    on_machine = whole_number("Slurm's SLURM_GPUS_ON_NODE", text)
    masks = {name: environ[name].split(",") for name in _MASKS if environ.get(name)}
    if not (on_machine and masks):
        return on_machine // step.local_tasks, {}
    visible = min(len(mask) for mask in masks.values())
    # Slurm shows each task all of them, or with binding those near it, or only its own.
    sharing_tasks = step.local_tasks * visible // on_machine
    if environ.get("SLURM_GPUS_PER_TASK") or sharing_tasks <= 1 or step.local_tasks == 1:
        return visible, {}
    index = step.local_task % sharing_tasks
    first = visible * index // sharing_tasks
    end = max(visible * (index + 1) // sharing_tasks, first + 1)
    if _CUDA in masks:
        # On AMD, CUDA's list indexes into this one.
        masks.pop(_ROCR, None)
    return end - first, {name: ",".join(mask[first:end]) for name, mask in masks.items()}


# What the command says


def _leaves_something_out(typed: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    """A command that is private, or that says it all, means what it would anywhere else."""
    if _is_separate_job(typed, environ):
        return False
    if _has_server(typed):
        return typed.nnodes is None or not _has_name(typed)
    endpoint = typed.rdzv_endpoint or typed.master_addr
    if endpoint:
        return typed.nnodes is None and not _is_private(endpoint)
    return typed.nnodes is not None or not _has_only_a_port(typed)


def _tasks_are_the_nodes(typed: argparse.Namespace, step: SlurmStep) -> bool:
    """Whether the step's tasks are the nodes that the command has in mind."""
    if typed.nnodes is None:
        return step.tasks > 1 or not (typed.rdzv_endpoint or typed.master_addr)
    size = job_size("--nnodes", typed.nnodes)
    if _has_server(typed):
        return size.max_nodes > 1 and size.min_nodes <= step.tasks
    # With no endpoint, launchers meet on their own machine, and there may be enough there.
    if step.machines == 1 or size.max_nodes <= step.tasks // step.machines:
        return False
    if size.min_nodes > step.tasks:
        raise UsageError(
            f"--nnodes {typed.nnodes} needs {size.min_nodes} nodes, but srun has started "
            f"{step.tasks}. Leave --nnodes out, or give --rdzv-endpoint if other nodes are to join."
        )
    return True


def _fill_in_rendezvous(
    typed: argparse.Namespace, step: SlurmStep, environ: Mapping[str, str]
) -> None:
    if typed.node_rank is None:
        # Slurm orders its tasks by the network's topology.
        typed.node_rank = str(step.task)
        # With static, a spare's rank would be refused, and rank 0 would host any endpoint.
        if typed.rdzv_backend in (None, "static"):
            typed.rdzv_backend = "c10d"
    if step.machines == 1 or typed.rdzv_endpoint or typed.master_addr or _has_server(typed):
        return
    port = whole_number("--master-port", typed.master_port or str(step.port), least=1, most=65535)
    typed.rdzv_endpoint = host_and_port(_address_of(step.first_machine, environ), port)
    if step.is_on_first_machine:
        # In front, so that the user's own key outranks it.
        typed.rdzv_conf = f"is_host=1,{typed.rdzv_conf or ''}"


def _is_separate_job(typed: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    # In a worker, the variables describe the launcher above it.
    return bool(typed.standalone or typed.local_nodes or "ELASTIC_LAUNCHER" in environ)


def _has_name(typed: argparse.Namespace) -> bool:
    return typed.rdzv_id not in (None, "", "none")


def _has_only_a_port(typed: argparse.Namespace) -> bool:
    """That is how torchrun's users keep several jobs on one machine apart."""
    return bool(typed.master_port) and not (typed.rdzv_endpoint or typed.master_addr)


def _has_server(typed: argparse.Namespace) -> bool:
    """Whether the command names etcd or a daemon, and not an embedded coordinator."""
    is_embedded = typed.rdzv_backend in (None, "static", "c10d")
    return not is_embedded or "," in (typed.rdzv_endpoint or "")


def _is_private(endpoint: str) -> bool:
    try:
        host, port = split_host_and_port(endpoint, -1)
    except ValueError:
        return False
    return port == 0 or is_loopback(host)
