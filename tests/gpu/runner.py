"""Runs the parts, each under a deadline, and writes the summary. `__main__.py` starts it.

The tests run side by side. The benchmark then has the machine to itself, and all the time left.
"""

import importlib.util
import json
import math
import os
import platform
import subprocess
import sys
import sysconfig
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu import options, requirements
from tests.gpu.options import ROOT, TEST_PARTS

# The imports below would name only the first.
if unmet := requirements.missing():
    sys.exit(requirements.explain(unmet))

import psutil

from benchmarks.support import markdown, processes
from elastic.snapshot.client.copy import LIBRARY
from tests.gpu import hardware as devices

PACKAGES = ("torch", "transformers", "accelerate", "numpy", "grpcio", "protobuf")
# Of the whole run: the moment by which the tests must end, if the benchmark follows them.
TESTS_SHARE = 0.45
# For ending a part, and for the summary.
RESERVED_SECONDS = 8
CORES_PER_PART = 3
# Of one wait in a test. A hang must leave its part time for the other tests.
WAIT_SECONDS = 75
NO_TESTS_CHOSEN = 5
GOOD = ("passed", "skipped")


@dataclass
class Part:
    name: str
    seconds: float
    # None if it was killed at its deadline.
    code: int | None
    log: Path
    # By test, the outcome and its reason.
    tests: dict = field(default_factory=dict)

    @property
    def verdict(self):
        return {0: "passed", None: "**out of time**"}.get(self.code, "**failed**")


def run(name, command, *, env, deadline, out):
    """Runs a part into its log. At the deadline it is killed, with all that it has started."""
    log = out / f"{name}.log"
    began = time.monotonic()
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-u", *command],
            cwd=ROOT,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        code = process.wait(max(deadline - began, 0))
    except psutil.TimeoutExpired:
        processes.kill(processes.tree(process))
        code = None
    part = Part(name, time.monotonic() - began, code, log)
    print(f"test-gpu: {name}: {part.verdict.strip('*')} after {part.seconds:.0f} s")
    return part


def run_tests(name, given, *, seconds):
    results = Path(sys.prefix, f"{name}.jsonl")
    results.touch()
    env = {
        "TEST_RESULTS": str(results),
        "OMP_NUM_THREADS": "1",
        # Others' plugins take seconds to import.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # It chooses the block of ports.
        "PYTEST_XDIST_WORKER": f"gw{4 + TEST_PARTS.index(name)}",
    }
    command = ["-m", "pytest", f"tests/gpu/test_{name}.py", "-k", given.pattern, "--long", "-v"]
    command += ["-p", "pytest_timeout", "-p", "no:cacheprovider", "--tb=short", "--durations=5"]
    command += ["--show-capture=no", f"--basetemp={sys.prefix}/{name}"]
    part = run(name, command, env=env, deadline=time.monotonic() + seconds, out=given.out)
    if given.pattern and part.code == NO_TESTS_CHOSEN:
        part.code = 0
    for line in results.read_text().splitlines():
        test, outcome, reason = json.loads(line)
        earlier, earlier_reason = part.tests.get(test, ("", ""))
        if earlier == "failed":
            # A rank's own error says more than that the rank has gone.
            part.tests[test] = earlier, "; ".join(filter(None, [earlier_reason, reason]))
        elif outcome != "log":
            part.tests[test] = outcome, reason
    return part


def run_all_tests(given, deadline):
    names = [name for name in TEST_PARTS if name in given.only]
    if not names:
        return []
    at_once = max(len(os.sched_getaffinity(0)) // CORES_PER_PART, 1)
    seconds = (deadline - time.monotonic()) / math.ceil(len(names) / at_once)
    with ThreadPoolExecutor(at_once) as threads:
        parts = list(threads.map(lambda name: run_tests(name, given, seconds=seconds), names))
    processes.kill_descendants()
    return parts


def run_benchmark(given, hardware, deadline):
    seconds = deadline - time.monotonic() - RESERVED_SECONDS
    command = ["-m", "benchmarks.gpu", f"--device={hardware.kind}", f"--seconds={seconds:.0f}"]
    if given.rehearse:
        command.append("--tiny")
    part = run("benchmark", command, env={}, deadline=deadline, out=given.out)
    processes.kill_descendants()
    return part


def keep_bytecode():
    """Where torch's folder is read-only and has none, each process would compile all of it."""
    source = importlib.util.find_spec("torch").origin
    has_bytecode = os.path.exists(importlib.util.cache_from_source(source))
    if not has_bytecode and not os.access(os.path.dirname(source), os.W_OK):
        line = f"import sys; sys.pycache_prefix = {f'{sys.prefix}/bytecode'!r}\n"
        Path(sysconfig.get_path("purelib"), "bytecode.pth").write_text(line)


def build_kernel():
    """Does what `hatch_build.py` does in an install. Returns a line for the summary."""
    if not LIBRARY.exists() and platform.machine() == "x86_64":
        command = ["cc", "-O2", "-shared", "-fPIC", LIBRARY.with_name("copy.c"), "-o", LIBRARY]
        try:
            subprocess.run(command, check=True, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            print(f"test-gpu: going on without the kernel for snapshots: {error}")
    return (
        f"Snapshots of host memory {'have' if LIBRARY.exists() else 'lack'} their compiled kernel"
    )


def find_hardware(given, deadline):
    command = ["-m", "tests.gpu.hardware", given.rehearse or "", str(given.devices or 0)]
    probe = run("devices", command, env={}, deadline=deadline, out=given.out)
    output = probe.log.read_text()
    probe.log.unlink()
    if probe.code != 0:
        sys.exit(f"test-gpu: {output.strip() or 'torch did not list its devices in time.'}")
    (os.environ[devices.VARIABLE],) = (line for line in output.splitlines() if line[:1] == "{")
    return devices.current()


def summary(parts, *, hardware, notes):
    """Returns the results as Markdown."""
    lines = ["# make test-gpu", ""]
    if not hardware.is_real:
        lines += [f"**A rehearsal on {hardware.description}. No result here is a GPU's.**", ""]
    lines += [f"- {note}" for note in (f"Ran on {hardware.description}", *notes)]
    lines += [*markdown.machine(*PACKAGES), ""]
    lines += [markdown.row(["Part", "Result", "Seconds", "Tests"]), markdown.row(["---"] * 4)]
    for part in parts:
        counts = Counter(outcome for outcome, _ in part.tests.values())
        tests = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        lines.append(markdown.row([part.name, part.verdict, f"{part.seconds:.0f}", tests or "-"]))
    for part in parts:
        lines += details(part)
    return "\n".join(lines) + "\n"


def details(part):
    """Returns the benchmark's tables, or the tests that did not pass, by reason."""
    by_reason = defaultdict(list)
    for test, (outcome, reason) in part.tests.items():
        if outcome != "passed":
            by_reason[f"{outcome.capitalize()}{': ' * bool(reason)}{reason[:400]}"].append(test)
    lines = [f"- {reason}\n  - {', '.join(tests)}" for reason, tests in by_reason.items()]
    if part.name == "benchmark":
        lines = part.log.read_text().splitlines()
    elif part.code != 0 and all(outcome in GOOD for outcome, _ in part.tests.values()):
        lines += ["```", *part.log.read_text().splitlines()[-20:], "```"]
    return ["", f"## {part.name.capitalize()}", "", *lines] if lines else []


def main():
    given = options.parse()
    began = time.monotonic()
    deadline = began + given.seconds - RESERVED_SECONDS
    has_benchmark = "benchmark" in given.only
    tests_deadline = began + given.seconds * TESTS_SHARE if has_benchmark else deadline
    processes.adopt_orphans()
    processes.clean_up_on_signals()
    given.out = given.out.resolve()
    given.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not given.rehearse:
        os.environ.setdefault("TEST_DEADLINE", str(WAIT_SECONDS))

    keep_bytecode()
    notes = [build_kernel()]
    hardware = find_hardware(given, tests_deadline)
    print(f"test-gpu: running on {hardware.description}, with logs in {given.out}")
    parts = run_all_tests(given, tests_deadline)
    if has_benchmark:
        parts.append(run_benchmark(given, hardware, deadline))

    notes.append(f"Took {time.monotonic() - began:.0f} s of {given.seconds:.0f}")
    text = summary(parts, hardware=hardware, notes=notes)
    (given.out / "summary.md").write_text(text)
    print(f"\n{text}")
    sys.exit(any(part.code != 0 for part in parts))


if __name__ == "__main__":
    main()
