"""torchft's worker in the goodput benchmark: a replica group of one, with all of the state.

It builds everything, and then waits for SIGUSR1 to join. That makes it a spare that costs no
time on the cores, which one of torchft's own, running every step with no weight, would.
"""

# ruff: noqa: E402
import signal

from benchmarks.support.stamps import stamp

# Before any thread is started, so that none of them takes it.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
stamp("entered")

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.goodput import workload

stamp("imported")

REPLICAS = 2
TIMEOUT = timedelta(seconds=10)

args = workload.parser().parse_args()

model = workload.build_model(args.layers, args.width)
data = workload.tokens(args.length)
adamw = torch.optim.AdamW(model.parameters(), lr=workload.LEARNING_RATE)
# One all-reduce for the gradients and the loss. torchft 0.2.0's DistributedDataParallel would do
# the same, but fails an assertion when a peer's death breaks a gloo collective.
sizes = [parameter.numel() for parameter in model.parameters()]
reduced = torch.zeros(sum(sizes) + 1)
for parameter, gradient in zip(model.parameters(), torch.split(reduced[:-1], sizes), strict=True):
    parameter.grad = gradient.view_as(parameter)


def load(state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    adamw.load_state_dict(state["optimizer"])


# Left alone, the store and the manager would listen on every interface.
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())  # type: ignore[attr-defined]
server = torchft.manager.ManagerServer
torchft.manager.ManagerServer = lambda **given: server(**given | {"bind": "127.0.0.1:0"})

stamp("loaded")
signal.sigwait([signal.SIGUSR1])

group = torchft.ProcessGroupGloo(timeout=TIMEOUT)
manager = torchft.Manager(
    pg=group,
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": adamw.state_dict()},
    min_replica_size=REPLICAS,
    # So a new replica heals before its first step and takes part in it, and every batch is whole.
    use_async_quorum=False,
    timeout=TIMEOUT,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=port,
    hostname="127.0.0.1",
    checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    init_sync=False,
)
optimizer = torchft.Optimizer(manager, adamw)

while True:
    optimizer.zero_grad(set_to_none=False)
    step = manager.current_step()
    rank = manager.participating_rank() or 0
    loss = workload.loss_of(model, data, step=step, rank=rank)
    loss.backward()  # type: ignore[no-untyped-call]
    reduced[-1] = loss.detach()
    manager.allreduce(reduced).wait()
    torch.nn.utils.clip_grad_norm_(model.parameters(), workload.MAX_GRAD_NORM)
    optimizer.step()
    if manager.current_step() > step:
        stamp("stepped", loss=float(reduced[-1]), done=step + 1, rank=rank)
