"""Measures what a launcher costs when nothing goes wrong: its help, a first start, and idling."""

import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass

import psutil

from benchmarks.recovery.example_job import ExampleJob, idle_script, training_script
from benchmarks.recovery.faults import Series, time_start
from benchmarks.support import processes
from benchmarks.support.errors import RunFailedError
from benchmarks.support.launchers import Launcher


@dataclass(frozen=True)
class Usage:
    """What one process of an idle launcher uses."""

    launcher: str
    role: str
    rss: int  # bytes
    cpu: float  # share of one core


def help_time(launcher: Launcher) -> float:
    """Times the launcher's `--help`."""
    start = time.monotonic()
    subprocess.run([launcher.path, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - start


def first_start(launcher: Launcher, *, nodes: int, repeats: int, timeout: float) -> Series:
    """Times new jobs from their launch to their first finished step."""
    series = Series(f"{launcher.name} start of {nodes}", planned=repeats)
    while len(series.runs) < repeats and not series.is_given_up:
        with ExampleJob(launcher, training_script(), nnodes=str(nodes), timeout=timeout) as job:
            try:
                series.add(time_start(job, nodes))
            except RunFailedError as error:
                series.add_failure(error, job)
    return series


def idle(launchers: list[Launcher], seconds: float, timeout: float) -> list[Usage]:
    """Watches the hosting node of a two-node job under each launcher, all at the same time."""
    with ExitStack() as running:
        watched = []
        for launcher in launchers:
            job = ExampleJob(launcher, idle_script(), nnodes="2", timeout=timeout)
            running.enter_context(job)
            try:
                agent = _start_idle_host(job)
            except RunFailedError as error:
                print(f"{launcher.name} idle: {error}\n{job.last_output()}", file=sys.stderr)
                continue
            watched += [(launcher, role, process) for role, process in processes.by_role(agent)]

        cpu_before = {process: processes.cpu_seconds([process]) for _, _, process in watched}
        time.sleep(seconds)
        usages = []
        for launcher, role, process in watched:
            used = processes.cpu_seconds([process]) - cpu_before[process]
            rss = process.memory_info().rss
            usages.append(Usage(launcher.name, role, rss=rss, cpu=used / seconds))
        return usages


def _start_idle_host(job: ExampleJob) -> psutil.Process:
    job.add_nodes(2)
    job.wait_for("idle workers", lambda: all(node.workers for node in job.nodes))
    return job.host().launcher
