"""Nodes with torchrun's own rendezvous handler, given every advantage that we know of."""

import gc
import math
import os
import threading
import time
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection

from torch._C._distributed_c10d import TCPStore
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from benchmarks.rendezvous.node_process import LEAVE, READY, RankReport
from benchmarks.support.errors import RunFailedError

_JOB = "benchmark"
_TIMEOUT = timedelta(hours=1)

# With the store shared, a second round reads the first round's addresses.
os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
# The store looks up a name for each address, and a slow name server would hold up the nodes.
os.environ["RES_OPTIONS"] = "attempts:0"
# It walks the stack twice, to name an event that is then dropped. These nodes share their cores.
dynamic_rendezvous.get_method_name = lambda depth=2: ""


def serve_store(port: int, pipe: Connection, _: range) -> None:
    """Runs the store, which is all the coordinator that c10d has."""
    store = TCPStore("127.0.0.1", port, is_master=True, timeout=_TIMEOUT)
    pipe.send(READY)
    pipe.recv()
    del store


def run(port: int, size: int, pipe: Connection, numbers: range) -> None:
    """Runs a thread for each node, and passes the benchmark's commands on to them."""
    gc.disable()
    command_received = threading.Barrier(len(numbers) + 1)
    reports: list[RankReport] = []

    def send_reports() -> None:
        last = max(reports, key=lambda report: report.at)
        ranks = tuple(report.ranks[0] for report in reports if report.generation == last.generation)
        pipe.send(replace(last, ranks=ranks))
        reports.clear()

    all_joined = threading.Barrier(len(numbers), action=send_reports)

    def join(handler: dynamic_rendezvous.DynamicRendezvousHandler) -> None:
        info = handler.next_rendezvous()
        report = RankReport(
            generation=handler._state_holder.state.round,
            nodes=info.world_size,
            ranks=(info.rank,),
            at=time.monotonic(),
        )
        reports.append(report)
        all_joined.wait()

    def run_node() -> None:
        command_received.wait()
        store = TCPStore("127.0.0.1", port, timeout=_TIMEOUT)
        handler = dynamic_rendezvous.DynamicRendezvousHandler.from_backend(
            run_id=_JOB,
            store=store,
            backend=C10dRendezvousBackend(store, _JOB),
            min_nodes=size,
            max_nodes=size,
            local_addr="127.0.0.1",
            timeout=dynamic_rendezvous.RendezvousTimeout(join=_TIMEOUT),
            keep_alive_interval=int(_TIMEOUT.total_seconds()),
        )
        join(handler)
        command_received.wait()
        if command == LEAVE:
            handler._op_executor.run(dynamic_rendezvous._RendezvousExitOp(), math.inf)
            pipe.send(READY)
            return
        # Knowing how many are left spares it the last call.
        for bound in ("min_nodes", "max_nodes"):
            object.__setattr__(handler.settings, bound, size - 1)
        join(handler)
        command_received.wait()

    def report_error(error: threading.ExceptHookArgs) -> None:
        pipe.send(RunFailedError(f"raised {error.exc_type.__name__}"))

    threading.excepthook = report_error
    for _ in numbers:
        threading.Thread(target=run_node, daemon=True).start()
    pipe.send(READY)
    while command := pipe.recv():
        command_received.wait()
