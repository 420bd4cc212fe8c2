"""A node's part in one all-reduce: new processes each time, so that a hung one can be killed."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from elastic.launcher.check.brief import Brief
from elastic.launcher.child_output import OutputTail
from elastic.launcher.endings import Ending
from elastic.phrases import seconds
from elastic.rendezvous.endpoint import is_loopback
from elastic.runtime.recovery.line import Message

_RANK = str(Path(__file__).with_name("rank.py"))


class AllReduce:
    def __init__(self, brief: Brief, address: str) -> None:
        self._brief = brief
        self._processes: list[subprocess.Popen[bytes]] = []
        # Bound but not listening, which keeps the port from everyone but torch's store.
        six = ":" in address if is_loopback(address) else socket.has_dualstack_ipv6()
        self._reservation = socket.socket(socket.AF_INET6 if six else socket.AF_INET)
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((address if is_loopback(address) else "", 0))
        self.port: int = self._reservation.getsockname()[1]

    def run(
        self, backend: str, name: str, store: Any, port: int, first: int, ranks: int, size: int
    ) -> Message:
        """This node has `ranks` of the `size`, from `first` on. `store` is the first node's."""
        patience = self._brief.patience
        command = [sys.executable if backend == "grpc" else self._brief.python, _RANK]
        command.append(json.dumps([backend, name, store, patience / 2]))
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": store[1], "MASTER_PORT": port}
        shared |= {"LOCAL_WORLD_SIZE": ranks, "PYTHONSAFEPATH": 1, "OMP_NUM_THREADS": 1}
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            outputs: list[OutputTail] = []
            for local_rank in range(ranks):
                own = shared | {"RANK": first + local_rank, "LOCAL_RANK": local_rank}
                outputs.append(output := stack.enter_context(OutputTail()))
                environment = os.environ | {key: str(value) for key, value in own.items()}
                self._processes.append(
                    subprocess.Popen(
                        command, env=environment, stdout=output.sink, stderr=output.sink
                    )
                )
            # Before the task's own limit, so that the next finds these gone.
            deadline = time.monotonic() + 0.9 * patience
            while None in (codes := [it.poll() for it in self._processes]) and not any(codes):
                if time.monotonic() > deadline:
                    return {"trouble": f"it did not finish in {seconds(0.9 * patience)}"}
                time.sleep(0.02)
            telling = next((place for place, code in enumerate(codes) if code), 0)
            return _answer(Ending(codes[telling] or 0, outputs[telling].text()))

    def close(self) -> None:
        while self._processes:
            (process := self._processes.pop()).kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)


def _answer(ending: Ending) -> Message:
    for line in reversed(ending.output.splitlines()):
        with contextlib.suppress(ValueError):
            if line.startswith(('{"speed"', '{"trouble"')):
                return dict(json.loads(line))
    return {"trouble": f"a worker {ending.summary()}"}
