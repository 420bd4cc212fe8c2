"""What a launcher costs when nothing goes wrong: its help, a first start, and sitting idle."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import processes
import psutil
import stamps
from faults import Run, Series, phases
from job import Job, Missed
from launchers import Launcher


@dataclass(frozen=True)
class Usage:
    launcher: str
    role: str
    rss: int  # bytes
    cpu: float  # share of one core


def help_time(launcher: Launcher) -> float:
    start = time.monotonic()
    subprocess.run([launcher.path, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - start


def first_start(launcher: Launcher, nodes: int, repeats: int, deadline: float) -> Series:
    series = Series(repeats)
    label = f"{launcher.name} start of {nodes}"
    while len(series.runs) < repeats and not series.given_up:
        with Job(launcher, stamps.training_script(), str(nodes), deadline) as job:
            start = min(job.add_node() for _ in range(nodes))
            try:
                series.add(label, Run(phases(start, job.wait_for_step(start, nodes))))
            except Missed as why:
                series.miss(label, why, job)
    return series


def idle(launchers: list[Launcher], seconds: float, deadline: float) -> list[Usage]:
    """Watch the hosting node of a two-node job. Idle jobs can share one stretch of time."""
    with ExitStack() as running:
        watched = []
        for launcher in launchers:
            job = running.enter_context(Job(launcher, stamps.idle_script(), "2", deadline))
            try:
                watched += [(launcher.name, *entry) for entry in roles(_idle_host(job))]
            except Missed as why:
                print(f"{launcher.name} idle: {why}\n{job.last_output()}", file=sys.stderr)
        before = [processes.cpu_seconds([process]) for _, _, process in watched]
        time.sleep(seconds)
        return [
            Usage(name, role, it.memory_info().rss, (processes.cpu_seconds([it]) - used) / seconds)
            for (name, role, it), used in zip(watched, before, strict=True)
        ]


def _idle_host(job: Job) -> psutil.Process:
    job.add_node()
    job.add_node()
    job.wait_for("idle workers", lambda: all(node.workers for node in job.nodes))
    return job.host().launcher


def roles(agent: psutil.Process) -> Iterator[tuple[str, psutil.Process]]:
    yield "agent", agent
    for child in agent.children():
        # Without the interpreter, whose path could contain anything.
        arguments = " ".join(child.cmdline()[1:])
        if "elastic.rendezvous.embedded.host" in arguments:
            yield "coordinator", child
        elif "process.reaper" in arguments:
            yield "reaper", child
            yield from (("fork server", server) for server in child.children())
