"""`elastic-run --check` launches a job beside the real one, and shows what that has found."""

import argparse
import dataclasses
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping

from elastic.descriptors import memfd_create
from elastic.formatting import count, seconds
from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.config.node import LaunchConfig, LogConfig, read_config
from elastic.launcher.errors import ExitCode, GaveUpError, UsageError
from elastic.launcher.launch import launch
from elastic.launcher.preflight.config import CheckConfig, ResultFile
from elastic.rendezvous.coordinator.membership import MAX_NAME_LENGTH
from elastic.rendezvous.protocol.messages import CHECK_ROLE, JobSpec
from elastic.snapshot.config import read_recovery_config

FAULT_FOUND = 1
_SUFFIX = ":check"
_WAIT = 30.0
_PATIENCE = 120.0
# More than a check has, with the coordinator's own delays.
_MOST_TASKS = 20


def check(flags: argparse.Namespace, environ: Mapping[str, str]) -> int:
    config, problem = _read_config(flags, environ)
    outcomes = ResultFile()
    is_given = _gives_join_timeout(flags)
    brief = CheckConfig(
        events=f"/proc/{os.getpid()}/fd/{memfd_create('elastic-check-events')}",
        outcomes=outcomes.path,
        spec=config.spec,
        workers=config.workers,
        node_rank=None if config.flags.local_nodes else config.flags.node_rank,
        has_uneven_nodes=bool(flags.uneven_nodes),
        directory=config.recovery.directory,
        python=config.command.python,
        script=config.command.target if flags.command and config.command.kind == "script" else None,
        is_paddles=bool(config.paddle and config.paddle.is_certain),
        health_command=list(config.flags.health_command),
        health_timeout=config.flags.rdzv_conf.health_timeout,
        problem=problem,
        wait=config.flags.rdzv_conf.join_timeout if is_given else _WAIT,
        # The job's own limit is for a step, and may be far too short for importing a framework.
        patience=max(
            _PATIENCE,
            0 if config.flags.hang_timeout == math.inf else config.flags.hang_timeout or 0,
        ),
    )
    if config.spec.max_nodes > (config.flags.local_nodes or 1):
        print(
            f"[elastic] the check begins with {count(config.spec.max_nodes, 'node')}, or when no "
            f"other has come for {seconds(brief.wait)}",
            file=sys.stderr,
        )
    overdue = threading.Event()
    ended = threading.Event()
    threading.Thread(target=_watch, args=(brief, outcomes, ended, overdue), daemon=True).start()
    try:
        code = launch(_as_check(config, brief))
    finally:
        ended.set()
    if code > 128 and not overdue.is_set():
        return code
    if outcome := outcomes.best():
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
    """A node that lacks its devices takes part, so that the table can name it."""
    given = vars(flags) | {"command": list(flags.command)}
    if not flags.command:
        given |= {"command": ["elastic"], "module": True, "no_python": False, "run_path": False}
    try:
        return read_config(argparse.Namespace(**given), environ), ""
    except UsageError as error:
        if not str(error).startswith(("nvidia-smi ", f"--nproc-per-node {_kind(flags)} found no")):
            raise
        lenient = argparse.Namespace(**given | {"nproc_per_node": "1", "uneven_nodes": True})
        return read_config(lenient, environ), str(error)


def _kind(flags: argparse.Namespace) -> str:
    return str(flags.nproc_per_node).strip().lower()


def _gives_join_timeout(flags: argparse.Namespace) -> bool:
    keys = {item.partition("=")[0].strip() for item in (flags.rdzv_conf or "").split(",")}
    return bool(keys & {"join_timeout", "timeout"})


def _as_check(config: LaunchConfig, brief: CheckConfig) -> LaunchConfig:
    """It meets where the real job does, under another name, and writes none of its files."""
    job = config.rendezvous.job[: MAX_NAME_LENGTH - len(_SUFFIX)] + _SUFFIX
    module = ("-P", "-m", "elastic.launcher.preflight.node", brief.dump())
    flags = dataclasses.replace(
        config.flags,
        role=CHECK_ROLE,
        rdzv_conf=dataclasses.replace(config.flags.rdzv_conf, join_timeout=brief.wait),
        health_command=(),
        virtual_local_rank=False,
        hang_timeout=math.inf,
        events=brief.events,
    )
    return dataclasses.replace(
        config,
        flags=flags,
        command=WorkerCommand("program", sys.executable, module),
        rendezvous=dataclasses.replace(config.rendezvous, job=job, store_port=0),
        # Whoever has come by the last call is checked, and a loss begins the check anew.
        spec=JobSpec(
            min_nodes=1,
            max_nodes=config.spec.max_nodes,
            grow_interval=math.inf,
            last_call_timeout=brief.wait,
            heartbeat_timeout=config.spec.heartbeat_timeout,
            set_aside_after=0,
        ),
        workers=1,
        warm=False,
        shutdown_timeout=min(config.shutdown_timeout, config.abort_timeout),
        recovery=read_recovery_config({}, {}),
        logs=LogConfig(None, (0,), (3,), ((), ()), "[check] "),
        paddle=None,
        environment={
            name: value
            for name, value in config.environment.items()
            if name != "TORCHELASTIC_ERROR_FILE"
        },
    )


def _watch(
    brief: CheckConfig, outcomes: ResultFile, ended: threading.Event, overdue: threading.Event
) -> None:
    """A job ends only when every worker has, so one that hangs would hold all the launchers."""
    longest = 2 * brief.wait + _MOST_TASKS * (brief.longest_task + brief.silence)
    deadline = time.monotonic() + longest
    touched = outcomes.touched()
    while not ended.wait(0.2):
        now = time.monotonic()
        outcome = outcomes.best()
        if outcome and outcome.is_verdict:
            deadline = min(deadline, now + brief.connect_timeout)
        elif touched != (touched := outcomes.touched()):
            # Between generations there is no worker. One that has given up waits for the rest.
            deadline = now + (longest if outcome else brief.wait + brief.silence)
        if now > deadline:
            overdue.set()
            os.kill(os.getpid(), signal.SIGTERM)
            return
