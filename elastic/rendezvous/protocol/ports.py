"""Lists an address and a port for every worker of a generation, which Paddle wants each to know.

The list travels as one text with a word for each node, since every member gets all of it.
"""

import re

from elastic.rendezvous.protocol.messages import ProposalAck

_ENTRY = re.compile(r"([0-9]+)@(\S+):([0-9]+)\+([0-9]+)")
# For a node that has offered no ports, or had left before a new coordinator could ask.
NOWHERE = "0.0.0.0:0"


def entry(ack: ProposalAck, workers: int) -> str:
    """Returns one node's word of the list."""
    assignment = ack.assignment
    return f"{assignment.first_rank}@{assignment.address}:{ack.first_port}+{workers}"


def endpoints(entries: str, world_size: int) -> list[str]:
    """Returns each rank's `address:port`, from the list."""
    found = [NOWHERE] * world_size
    for rank, address, port, workers in _ENTRY.findall(entries):
        for index in range(min(int(workers), world_size - int(rank))):
            found[int(rank) + index] = f"{address}:{int(port) + index}"
    return found
