"""The check's worker, of which one runs on each node: does the leader's tasks, and saves a verdict.

It is run as `python -m elastic.launcher.preflight.node CONFIG`.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import wait

from elastic import logs
from elastic.collectives.grpc.settings import read_security
from elastic.concurrency.backoff import Backoff
from elastic.concurrency.threads import in_thread, start_thread
from elastic.formatting import printable, seconds
from elastic.launcher.preflight import probes
from elastic.launcher.preflight.config import CheckConfig, CheckOutcome
from elastic.launcher.preflight.leader import TaskDispatcher, lead
from elastic.net.address import AgentAddress, host_and_port
from elastic.net.rpc import SIGN_OF_LIFE_INTERVAL, Message, RpcConnection, dial_peer
from elastic.net.rpc_server import RpcServer
from elastic.net.security import Security

_CLOCK_READINGS = 3


class TaskRunner:
    """Does what the leader may ask of a node."""

    def __init__(self, config: CheckConfig, rank: int, security: Security) -> None:
        self._config = config
        self._rank = rank
        self._security = security
        address = os.environ["ELASTIC_NODE_ADDRESS"]
        self._store: dict[str, str] = {}
        # A port like those that the job's snapshots and collectives will open.
        self._server = _start_server(security, self._serve_store).open_port(address)
        self._folder = probes.FolderTest(config, os.environ["TORCHELASTIC_RUN_ID"], rank)
        self._all_reduce = probes.AllReduceTest(config, address)
        # Each with what a message calls it.
        self._tasks: dict[str, tuple[Callable[..., Message], str]] = {
            "survey": (self._survey, "the survey"),
            "reach": (self._reach, "connecting"),
            "write": (self._folder.write, "writing to it"),
            "read": (self._folder.read, "reading from it"),
            "sweep": (self._folder.sweep, "cleaning up"),
            "all_reduce": (self._all_reduce.run, "it"),
        }

    def serve(self, leader: RpcConnection) -> Message:
        """Joins the leader, and does its tasks. Returns the verdict, or raises `OSError`."""
        with contextlib.closing(leader):
            leader.socket.settimeout(self._config.silence_timeout)
            leader.tell("join", rank=self._rank, clock=_clock_lead(leader))
            while True:
                arguments = leader.outlast()
                task = arguments.pop("request")
                if task == "verdict":
                    leader.send({})
                    return arguments
                leader.send(self._run(task, arguments, leader))

    def close(self) -> None:
        self._all_reduce.close()
        self._folder.remove_own()

    def _run(self, task: str, arguments: Message, leader: RpcConnection) -> Message:
        """Runs a task on a thread, since it may hang, and gives signs of life meanwhile."""
        function, subject = self._tasks[task]
        limit = self._config.longest_task if task == "survey" else self._config.task_timeout
        deadline = time.monotonic() + limit
        work = in_thread(lambda: function(**arguments))
        while not wait([work], SIGN_OF_LIFE_INTERVAL / 2).done:
            if time.monotonic() > deadline:
                return {"failure": f"{subject} did not finish in {seconds(limit)}"}
            leader.send({"is_working": True})
        try:
            return work.result()
        except OSError as error:
            return {"failure": f"{subject} failed ({error.strerror or error})"}

    def _survey(self) -> Message:
        node = probes.survey(self._config, self._server, self._all_reduce.store_port)
        if int(os.environ["WORLD_SIZE"]) > 1 and not self._server.port:
            node.problems.append("nodes serve each other, so TLS needs --tls-cert and --tls-key")
        return dataclasses.asdict(node)

    def _reach(self, peers: list[tuple[str, str, int]]) -> Message:
        attempts = [in_thread(self._connection_error, AgentAddress(*peer)) for peer in peers]
        return {"errors": [attempt.result() for attempt in attempts]}

    def _connection_error(self, peer: AgentAddress) -> str:
        try:
            dial_peer(peer, self._security, self._config.connect_timeout).close()
        except socket.gaierror:
            return "its name does not resolve"
        except OSError as error:
            text = error.strerror or str(error)
            return text[:1].lower() + text[1:]
        return ""

    def _serve_store(self, worker: RpcConnection) -> None:
        """Serves a key-value store to the ranks of an all-reduce that has no framework."""
        while True:
            request = worker.receive()
            if request["request"] == "set":
                self._store[request["key"]] = request["value"]
            worker.send({"value": self._store.get(request["key"])})


def _start_server(
    security: Security, serve: Callable[[RpcConnection], None], known_id: str = ""
) -> RpcServer:
    """Starts the agent's kind of server, which accepts on an event loop."""

    async def make() -> RpcServer:
        return RpcServer(security, serve, known_id)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(make())
    start_thread(loop.run_forever)
    return server


def _clock_lead(leader: RpcConnection) -> float:
    """Measures how far our clock is ahead of the leader's, by the quickest of a few round trips."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        before = time.time()
        theirs = float(leader.ask("time")["time"])
        after = time.time()
        readings.append((after - before, (before + after) / 2 - theirs))
    return min(readings)[1]


def _dial(config: CheckConfig, leader: AgentAddress, security: Security) -> RpcConnection:
    deadline = time.monotonic() + config.join_timeout
    backoff = Backoff(first=0.1, longest=0.1)
    while True:
        try:
            return dial_peer(leader, security, config.connect_timeout)
        except OSError:
            # Its process may not be listening yet.
            if time.monotonic() > deadline:
                raise
            backoff.sleep()


def check_node(config: CheckConfig) -> CheckOutcome:
    """Takes part in the check, and on rank 0 also leads it."""
    rank = int(os.environ["RANK"])
    generation = int(os.environ["ELASTIC_GENERATION"])
    security = read_security(os.environ)
    # It is no secret. Like the coordinator, the leader is guarded by the job's token and TLS.
    leader_id = f"check {generation} of {os.environ['TORCHELASTIC_RUN_ID']}"
    leader = AgentAddress(leader_id, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    runner = TaskRunner(config, rank, security)
    connection = None
    try:
        if rank == 0:
            dispatcher = TaskDispatcher(config, int(os.environ["WORLD_SIZE"]))
            server = _start_server(security, dispatcher.serve, leader_id)
            server.open_port(leader.address, leader.port)
            connection, other_end = map(RpcConnection, socket.socketpair())
            in_thread(dispatcher.serve, other_end)
            own_part = in_thread(runner.serve, connection)
            lead(config, dispatcher, generation)
            verdict = own_part.result()
        else:
            connection = _dial(config, leader, security)
            verdict = runner.serve(connection)
    except OSError as error:
        where = f"the check's first node, at {host_and_port(leader.address, leader.port)}"
        why = error.strerror or error
        text = f"cannot reach {where}: {why}. Check the firewalls, and that node's --local-addr."
        if connection is not None:
            text = f"has lost {where}: {why}. Check that node."
        text = printable(f"FAULT: {socket.gethostname()} {text}")
        return CheckOutcome(generation=generation, text=text)
    finally:
        wait([in_thread(runner.close)], config.connect_timeout)
    return CheckOutcome(is_verdict=True, generation=generation, has_all_rows=rank == 0, **verdict)


def _keep_touching(result_file: str) -> None:
    """Shows the launcher that this process does not hang."""
    while True:
        os.utime(result_file)
        time.sleep(SIGN_OF_LIFE_INTERVAL)


def main() -> None:
    logs.configure()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    # The first node holds a connection to each.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = CheckConfig.load(sys.argv[1])
    start_thread(_keep_touching, config.result_file)
    outcome = check_node(config)
    with open(config.result_file, "ab", buffering=0) as file:
        file.write(json.dumps(outcome).encode() + b"\n")
    # Not waiting for a task that is stuck.
    os._exit(0)


if __name__ == "__main__":
    main()
