"""The check's worker: `python -m elastic.launcher.check.node BRIEF`. One runs on each node.

It does the tasks that the first node gives it, and gives signs of life meanwhile.
"""

import os
import resource
import signal
import socket
import sys
import time
import traceback
from concurrent.futures import wait

from elastic.collectives.native.settings import read_settings
from elastic.launcher.background import in_thread
from elastic.launcher.check.brief import Brief
from elastic.launcher.check.hub import HUB_ID, Hub
from elastic.launcher.check.leader import lead
from elastic.launcher.check.outcomes import Outcome, keep_touching
from elastic.launcher.check.tasks import Tasks
from elastic.phrases import printable, seconds
from elastic.rendezvous.endpoint import host_and_port
from elastic.rendezvous.security import Security
from elastic.runtime.recovery.line import SIGN_OF_LIFE_INTERVAL, Line, Message, dial_peer
from elastic.runtime.recovery.parts import Contact

_CLOCK_READINGS = 3


def main(brief: Brief) -> None:
    in_thread(keep_touching, brief.outcomes)
    rank, size, generation = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "ELASTIC_GENERATION")
    )
    # As a job of one node, for which TLS needs no certificate. The survey tells of that lack.
    security = read_settings({**os.environ, "GROUP_WORLD_SIZE": "1", "ELASTIC_TRANSPORT": ""})
    first = Contact(HUB_ID, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    tasks = Tasks(brief, rank, size, security.security)
    where = f"the check's first node, at {host_and_port(first.address, first.port)}"
    trouble, advice = f"cannot reach {where}", "Check the firewalls, and that node's --local-addr."
    try:
        if rank == 0:
            hub = Hub(brief, size, first, security.security)
            line = hub.own_line()
            in_thread(_lead_or_crash, brief, hub, generation)
        else:
            line = _dial(brief, first, security.security)
        trouble, advice = f"has lost {where}", "Check that node."
        line.socket.settimeout(brief.silence)
        verdict = _serve(line, tasks, rank, brief)
        outcome = Outcome(True, generation, rank == 0, verdict["passed"], verdict["text"])
    except OSError as error:
        why = error.strerror or str(error)
        text = f"FAULT: {socket.gethostname()} {trouble}: {why}. {advice}"
        outcome = Outcome(False, generation, False, False, printable(text))
    finally:
        wait([in_thread(tasks.close)], brief.connect_timeout)
    outcome.leave_in(brief.outcomes)


def _dial(brief: Brief, first: Contact, security: Security) -> Line:
    deadline = time.monotonic() + brief.gathering
    while True:
        try:
            return dial_peer(first, security, brief.connect_timeout)
        except OSError:
            # Its process may not be listening yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _serve(line: Line, tasks: Tasks, rank: int, brief: Brief) -> Message:
    """Returns the verdict."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        before, theirs, after = time.time(), line.ask("time")["time"], time.time()
        readings.append((after - before, (before + after) / 2 - theirs))
    line.tell("join", rank=rank, clock=min(readings)[1])
    while (task := (fields := line.outlast()).pop("request")) != "verdict":
        limit = brief.longest_task if task == "survey" else brief.patience
        deadline = time.monotonic() + limit
        work = in_thread(tasks.do, task, fields)
        while not wait([work], SIGN_OF_LIFE_INTERVAL / 2).done and time.monotonic() < deadline:
            line.send({"is_working": True})
        late = f"{tasks.doing} did not finish in {seconds(limit)}"
        line.send(work.result() if work.done() else {"trouble": late})
    line.send({})
    if rank == 0:
        # The hub must outlast the others' verdicts.
        line.outlast()
    return fields


def _lead_or_crash(brief: Brief, hub: Hub, generation: int) -> None:
    """The hub's signs of life would outlast this thread, and keep every node waiting."""
    try:
        lead(brief, hub, generation)
    except Exception:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    # The first node holds a connection to each.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    main(Brief.load(sys.argv[1]))
    # Not waiting for a task that is stuck.
    os._exit(0)
