"""Under srun, the flags that a command leaves out come from its allocation."""

import argparse
from collections.abc import Mapping

from elastic.launcher import values
from elastic.launcher.errors import UsageError
from elastic.launcher.paddle_flags import DEVICE_FLAGS, given
from elastic.launcher.slurm_step import Step, address_of, read_step
from elastic.rendezvous.endpoint import host_and_port, is_loopback, split_host_and_port

_CUDA, _ROCR = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_MASKS = (_CUDA, _ROCR, "ZE_AFFINITY_MASK")


def is_in_job(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("SLURM_JOB_ID"))


def fill_in(
    typed: argparse.Namespace, environ: Mapping[str, str]
) -> tuple[argparse.Namespace, Mapping[str, str]]:
    """The flags in full, and the variables with this task's share of the GPUs."""
    step = read_step(environ) if _leaves_room(typed, environ) else None
    if step is None or not _fits(typed, step):
        return typed, environ
    flags = argparse.Namespace(**vars(typed))
    flags.nnodes = str(step.tasks) if flags.nnodes is None else flags.nnodes
    if flags.rdzv_id in (None, "", "none"):
        flags.rdzv_id = step.name
    if step.tasks > 1:
        _meet(flags, step, environ)
    if not any(given(flags, flag) for flag in DEVICE_FLAGS):
        gpus, masks = _own_gpus(step, environ)
        environ = {**environ, **masks}
        if gpus and flags.nproc_per_node is None:
            flags.nproc_per_node = str(gpus)
    return flags, environ


def unused_machines(flags: argparse.Namespace, environ: Mapping[str, str]) -> str:
    """A warning, if srun seems to have been forgotten."""
    machines = environ.get("SLURM_JOB_NUM_NODES", "")
    is_plain = flags.nnodes is None and _leaves_room(flags, environ)
    if is_plain and machines.isdecimal() and machines != "1" and read_step(environ) is None:
        return (
            f"this Slurm job has {machines} machines, and the command runs only on this one. "
            "To use them all, put srun in front of it"
        )
    return ""


def _leaves_room(flags: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    """A command that is private, or that says it all, means what it would anywhere else."""
    # In a worker, the variables describe the launcher above it.
    if flags.standalone or flags.local_nodes or "ELASTIC_LAUNCHER" in environ:
        return False
    endpoint = flags.rdzv_endpoint or flags.master_addr
    if _has_server(flags):
        return flags.nnodes is None or not flags.rdzv_id
    if endpoint:
        return flags.nnodes is None and not _is_private(endpoint)
    return flags.nnodes is None or flags.nnodes.split(":")[-1].strip() != "1"


def _fits(flags: argparse.Namespace, step: Step) -> bool:
    if flags.nnodes is None or _has_server(flags):
        return True
    least = flags.nnodes.split(":")[0].strip()
    is_short = least.isdecimal() and values.whole_number("--nnodes", least) > step.tasks
    if is_short and step.machines > 1:
        raise UsageError(
            f"--nnodes {flags.nnodes} needs {least} nodes, but srun has started {step.tasks}. "
            "Leave --nnodes out, or give --rdzv-endpoint if other nodes are to join."
        )
    # Otherwise the rest are started by hand, and meet it on this machine.
    return step.tasks > 1 and not is_short


def _meet(flags: argparse.Namespace, step: Step, environ: Mapping[str, str]) -> None:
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


def _own_gpus(step: Step, environ: Mapping[str, str]) -> tuple[int, dict[str, str]]:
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


def _has_server(flags: argparse.Namespace) -> bool:
    is_embedded = flags.rdzv_backend in (None, "static", "c10d")
    return not is_embedded or "," in (flags.rdzv_endpoint or "")


def _is_private(endpoint: str) -> bool:
    try:
        host, port = split_host_and_port(endpoint, -1)
    except ValueError:
        return False
    return port == 0 or is_loopback(host)
