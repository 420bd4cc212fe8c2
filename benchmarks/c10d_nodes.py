"""Nodes with torchrun's own rendezvous handler, given every advantage that we know of."""

import gc
import math
import os
import threading
import time
from datetime import timedelta
from multiprocessing.connection import Connection

from crowds import LEAVE, READY, MissError, Seated
from torch._C._distributed_c10d import TCPStore
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

_JOB = "benchmark"
_PATIENCE = timedelta(hours=1)

# With the store shared, a second round reads the first round's addresses.
os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
# The store looks up a name for each address, and a slow name server would hold up the nodes.
os.environ["RES_OPTIONS"] = "attempts:0"
# It walks the stack twice, to name an event that is then dropped. These nodes share their cores.
dynamic_rendezvous.get_method_name = lambda depth=2: ""


def serve_store(port: int, pipe: Connection, _: range) -> None:
    store = TCPStore("127.0.0.1", port, is_master=True, timeout=_PATIENCE)
    pipe.send(READY)
    pipe.recv()
    del store


def live(port: int, size: int, pipe: Connection, numbers: range) -> None:
    gc.disable()
    orders = threading.Barrier(len(numbers) + 1)
    seats: list[Seated] = []

    def report() -> None:
        last = max(seats, key=lambda seat: seat.at)
        ranks = tuple(seat.ranks[0] for seat in seats if seat.generation == last.generation)
        pipe.send(Seated(last.generation, last.nodes, ranks, last.at))
        seats.clear()

    seated = threading.Barrier(len(numbers), report)

    def take_seat(handler: dynamic_rendezvous.DynamicRendezvousHandler) -> None:
        info = handler.next_rendezvous()
        generation = handler._state_holder.state.round
        seats.append(Seated(generation, info.world_size, (info.rank,), time.monotonic()))
        seated.wait()

    def run_node() -> None:
        orders.wait()
        store = TCPStore("127.0.0.1", port, timeout=_PATIENCE)
        handler = dynamic_rendezvous.DynamicRendezvousHandler.from_backend(
            _JOB,
            store,
            C10dRendezvousBackend(store, _JOB),
            size,
            size,
            "127.0.0.1",
            dynamic_rendezvous.RendezvousTimeout(join=_PATIENCE),
            keep_alive_interval=int(_PATIENCE.total_seconds()),
        )
        take_seat(handler)
        orders.wait()
        if order == LEAVE:
            handler._op_executor.run(dynamic_rendezvous._RendezvousExitOp(), math.inf)
            pipe.send(READY)
            return
        # Knowing how many are left spares it the last call.
        for bound in ("min_nodes", "max_nodes"):
            object.__setattr__(handler.settings, bound, size - 1)
        take_seat(handler)
        orders.wait()

    threading.excepthook = lambda args: pipe.send(MissError(f"raised {args.exc_type.__name__}"))
    for _ in numbers:
        threading.Thread(target=run_node, daemon=True).start()
    pipe.send(READY)
    while order := pipe.recv():
        orders.wait()
