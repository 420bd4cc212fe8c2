"""Runs `elastic-run --check`: launches a job beside the real one, and prints what it has found."""

import argparse
import dataclasses
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping

from elastic.concurrency.threads import start_thread
from elastic.descriptors import memfd_create
from elastic.formatting import count, seconds
from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.config.node import LaunchConfig, LogConfig, read_config
from elastic.launcher.errors import ExitCode, GaveUpError, UsageError
from elastic.launcher.forkserver.sources import stamp
from elastic.launcher.launch import launch
from elastic.launcher.preflight.config import CheckConfig, best_outcome
from elastic.rendezvous.coordinator.membership import MAX_NAME_LENGTH
from elastic.rendezvous.protocol.messages import CHECK_ROLE, JobSpec
from elastic.snapshot.config import read_recovery_config

FAULT_FOUND = 1
_SUFFIX = ":check"
_ARRIVAL_TIMEOUT = 30.0
_TASK_TIMEOUT = 120.0
_WATCH_INTERVAL = 0.2
# More than a check has, with the coordinator's own delays.
_MOST_TASKS = 20


def check(flags: argparse.Namespace, environ: Mapping[str, str]) -> int:
    """Checks the cluster that the flags describe, and returns the exit code."""
    job, problem = _read_config(flags, environ)
    # The job's own limit is for a step, and may be far too short for importing a framework.
    hang_timeout = job.flags.hang_timeout or math.inf
    task_timeout = _TASK_TIMEOUT if hang_timeout == math.inf else max(_TASK_TIMEOUT, hang_timeout)
    given = {item.partition("=")[0].strip() for item in (flags.rdzv_conf or "").split(",")}
    has_join_timeout = bool(given & {"join_timeout", "timeout"})
    config = CheckConfig(
        events=f"/proc/{os.getpid()}/fd/{memfd_create('elastic-check-events')}",
        result_file=f"/proc/{os.getpid()}/fd/{memfd_create('elastic-check-outcomes')}",
        spec=job.spec,
        workers=job.workers,
        node_rank=None if job.flags.local_nodes else job.flags.node_rank,
        has_uneven_nodes=bool(flags.uneven_nodes),
        directory=job.recovery.directory,
        python=job.command.python,
        script=job.command.target if flags.command and job.command.kind == "script" else None,
        uses_paddle=bool(job.paddle and job.paddle.is_certain),
        health_command=list(job.flags.health_command),
        health_timeout=job.flags.rdzv_conf.health_timeout,
        problem=problem,
        arrival_timeout=job.flags.rdzv_conf.join_timeout if has_join_timeout else _ARRIVAL_TIMEOUT,
        task_timeout=task_timeout,
    )
    if job.spec.max_nodes > (job.flags.local_nodes or 1):
        print(
            f"[elastic] the check begins with {count(job.spec.max_nodes, 'node')}, or when no "
            f"other has come for {seconds(config.arrival_timeout)}",
            file=sys.stderr,
        )
    overdue = threading.Event()
    ended = threading.Event()
    start_thread(_stop_if_overdue, config, ended, overdue)
    try:
        code = launch(_as_check(job, config))
    finally:
        ended.set()
    was_signalled = code > 128
    if was_signalled and not overdue.is_set():
        return code
    outcome = best_outcome(config.result_file)
    if outcome:
        print(outcome.text, flush=True)
        return 0 if outcome.passed else FAULT_FOUND
    if overdue.is_set():
        raise GaveUpError("this node's check hung, and was stopped. Check the machine.")
    if code == ExitCode.FINISHED:
        raise GaveUpError(
            "this node was not checked: it came after the check had begun, or it is a spare. To "
            "check spares too, count them in --nnodes."
        )
    return code


def _read_config(flags: argparse.Namespace, environ: Mapping[str, str]) -> tuple[LaunchConfig, str]:
    """Reads the real job's config. A lack of devices is returned, for the table to show."""
    given = vars(flags) | {"command": list(flags.command)}
    if not flags.command:
        given |= {"command": ["elastic"], "module": True, "no_python": False, "run_path": False}
    try:
        return read_config(argparse.Namespace(**given), environ), ""
    except UsageError as error:
        kind = str(flags.nproc_per_node).strip().lower()
        if not str(error).startswith(("nvidia-smi ", f"--nproc-per-node {kind} found no")):
            raise
        lenient = argparse.Namespace(**given | {"nproc_per_node": "1", "uneven_nodes": True})
        return read_config(lenient, environ), str(error)


def _as_check(job: LaunchConfig, config: CheckConfig) -> LaunchConfig:
    """Derives a job with the same rendezvous, another name, and none of the real one's files."""
    name = job.rendezvous.job[: MAX_NAME_LENGTH - len(_SUFFIX)] + _SUFFIX
    module = ("-P", "-m", "elastic.launcher.preflight.node", config.dump())
    flags = dataclasses.replace(
        job.flags,
        role=CHECK_ROLE,
        rdzv_conf=dataclasses.replace(job.flags.rdzv_conf, join_timeout=config.arrival_timeout),
        health_command=(),
        virtual_local_rank=False,
        hang_timeout=math.inf,
        events=config.events,
    )
    return dataclasses.replace(
        job,
        flags=flags,
        command=WorkerCommand("program", sys.executable, module),
        rendezvous=dataclasses.replace(job.rendezvous, job=name, store_port=0),
        # Whoever has come by the last call is checked, and a loss begins the check anew.
        spec=JobSpec(
            min_nodes=1,
            max_nodes=job.spec.max_nodes,
            grow_interval=math.inf,
            last_call_timeout=config.arrival_timeout,
            heartbeat_timeout=job.spec.heartbeat_timeout,
            set_aside_after=0,
        ),
        workers=1,
        warm=False,
        shutdown_timeout=min(job.shutdown_timeout, job.abort_timeout),
        recovery=read_recovery_config({}, {}),
        logs=LogConfig(None, (0,), (3,), ((), ()), "[check] "),
        paddle=None,
        environment={
            name: value
            for name, value in job.environment.items()
            if name != "TORCHELASTIC_ERROR_FILE"
        },
    )


def _stop_if_overdue(config: CheckConfig, ended: threading.Event, overdue: threading.Event) -> None:
    """Stops this launcher if a worker hangs, since a job ends only when every worker has."""
    for_a_task = config.longest_task + config.silence_timeout
    for_the_check = 2 * config.arrival_timeout + _MOST_TASKS * for_a_task
    # Between generations there is no worker.
    for_a_touch = config.arrival_timeout + config.silence_timeout
    deadline = time.monotonic() + for_the_check
    last_touched = stamp(config.result_file)
    while not ended.wait(_WATCH_INTERVAL):
        now = time.monotonic()
        outcome = best_outcome(config.result_file)
        if outcome and outcome.is_verdict:
            deadline = min(deadline, now + config.connect_timeout)
        elif stamp(config.result_file) != last_touched:
            last_touched = stamp(config.result_file)
            # A worker that has given up waits for the rest.
            deadline = now + (for_the_check if outcome else for_a_touch)
        if now > deadline:
            overdue.set()
            os.kill(os.getpid(), signal.SIGTERM)
            return
