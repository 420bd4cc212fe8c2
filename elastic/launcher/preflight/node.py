"""The check's worker: `python -m elastic.launcher.preflight.node BRIEF`. One runs on each node.

It does the tasks that the first node gives it, and gives signs of life meanwhile.
"""

import contextlib
import dataclasses
import os
import resource
import signal
import socket
import sys
import time
import traceback
from concurrent.futures import wait
from typing import Any

from elastic.collectives.grpc.settings import read_security
from elastic.concurrency.threads import in_thread
from elastic.formatting import printable, seconds
from elastic.launcher.preflight import probes
from elastic.launcher.preflight.config import CheckConfig, CheckOutcome, keep_touching
from elastic.launcher.preflight.leader import HUB_ID, TaskDispatcher, lead, open_doors
from elastic.launcher.preflight.probes import AllReduce, FolderTest
from elastic.net.address import host_and_port
from elastic.net.rpc import SIGN_OF_LIFE_INTERVAL, AgentAddress, Message, RpcConnection, dial_peer
from elastic.net.security import Security

# MERGED
# What the first node may ask of a node.


_NAMES = {
    "survey": "the survey",
    "reach": "connecting",
    "write": "writing to it",
    "read": "reading from it",
    "sweep": "cleaning up",
    "all_reduce": "it",
}


class Tasks:
    def __init__(self, brief: CheckConfig, rank: int, size: int, security: Security) -> None:
        # For the message, should it hang.
        self.doing = ""
        self._brief = brief
        self._size = size
        self._security = security
        self._address = os.environ["ELASTIC_NODE_ADDRESS"]
        # A port like those that the job's snapshots and collectives will open.
        self._contact = open_doors(security, self._keep_store).contact_at(self._address)
        self._store: dict[str, str] = {}
        self._folder = FolderTest(brief.directory or "", os.environ["TORCHELASTIC_RUN_ID"], rank)
        self._all_reduce = AllReduce(brief, self._address)

    def do(self, task: str, fields: Message) -> Message:
        self.doing = _NAMES[task]
        try:
            return dict(getattr(self, f"_{task}_task")(**fields))
        except OSError as error:
            return {"trouble": f"{self.doing} failed ({error.strerror or error})"}

    def close(self) -> None:
        self._all_reduce.close()
        with contextlib.suppress(OSError):
            self._folder.remove_own()

    def _survey_task(self) -> Message:
        facts = probes.survey(self._brief, self._contact, self._all_reduce.port)
        if self._size > 1 and not self._contact.port:
            facts.problems.append("nodes serve each other, so TLS needs --tls-cert and --tls-key")
        return dataclasses.asdict(facts)

    def _reach_task(self, peers: list[Any]) -> Message:
        def dial(contact: AgentAddress) -> str:
            try:
                dial_peer(contact, self._security, self._brief.connect_timeout).close()
            except OSError as error:
                is_unknown = isinstance(error, socket.gaierror)
                return "its name does not resolve" if is_unknown else _why(error)
            return ""

        dialling = [in_thread(dial, AgentAddress(*peer)) for peer in peers]
        return {"errors": [future.result() for future in dialling]}

    def _write_task(self, mark: int, leads: bool) -> Message:
        return self._folder.write(mark, leads)

    def _read_task(self, ranks: list[int]) -> Message:
        return {"seen": self._folder.read(ranks, self._brief.connect_timeout)}

    def _sweep_task(self) -> Message:
        self._folder.sweep()
        return {}

    def _all_reduce_task(self, **fields: Any) -> Message:
        return self._all_reduce.run(**fields)

    def _keep_store(self, line: RpcConnection) -> None:
        """For the ranks of an all-reduce that has no framework."""
        while True:
            fields = line.receive()
            if fields["request"] == "set":
                self._store[fields["key"]] = fields["value"]
            line.send({"value": self._store.get(fields["key"])})


def _why(error: OSError) -> str:
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


_CLOCK_READINGS = 3


def main(brief: CheckConfig) -> None:
    in_thread(keep_touching, brief.outcomes)
    rank, size, generation = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "ELASTIC_GENERATION")
    )
    security = read_security(os.environ)
    first = AgentAddress(HUB_ID, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    tasks = Tasks(brief, rank, size, security)
    where = f"the check's first node, at {host_and_port(first.address, first.port)}"
    trouble = f"cannot reach {where}"
    advice = "Check the firewalls, and that node's --local-addr."
    try:
        if rank == 0:
            hub = TaskDispatcher(brief, size, first, security)
            line = hub.own_line()
            in_thread(_lead_or_crash, brief, hub, generation)
        else:
            line = _dial(brief, first, security)
        trouble = f"has lost {where}"
        advice = "Check that node."
        line.socket.settimeout(brief.silence)
        verdict = _serve(line, tasks, rank, brief)
        outcome = CheckOutcome(True, generation, rank == 0, verdict["passed"], verdict["text"])
    except OSError as error:
        why = error.strerror or str(error)
        text = f"FAULT: {socket.gethostname()} {trouble}: {why}. {advice}"
        outcome = CheckOutcome(False, generation, False, False, printable(text))
    finally:
        wait([in_thread(tasks.close)], brief.connect_timeout)
    outcome.leave_in(brief.outcomes)


def _dial(brief: CheckConfig, first: AgentAddress, security: Security) -> RpcConnection:
    deadline = time.monotonic() + brief.gathering
    while True:
        try:
            return dial_peer(first, security, brief.connect_timeout)
        except OSError:
            # Its process may not be listening yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _serve(line: RpcConnection, tasks: Tasks, rank: int, brief: CheckConfig) -> Message:
    """Returns the verdict."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        before = time.time()
        theirs = line.ask("time")["time"]
        after = time.time()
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


def _lead_or_crash(brief: CheckConfig, hub: TaskDispatcher, generation: int) -> None:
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
    main(CheckConfig.load(sys.argv[1]))
    # Not waiting for a task that is stuck.
    os._exit(0)
