"""The embedded coordinator's process: `python -m elastic.rendezvous.embedded.host ADDRESS HOST_ID`.

It is not a thread of the launcher, so that a frozen launcher is one lost node and not a lost
coordinator. It reads its secrets from standard input, and lives for as long as that is open.
"""

import asyncio
import os
import signal
import sys

from elastic.net.security import Security
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.service import PortTakenError, RendezvousServer


async def serve(address: str, host_id: str, security: Security) -> None:
    server = RendezvousServer(security)
    holding = asyncio.create_task(server.hold(JobRegistry(host_id)))
    try:
        await server.start(address)
    except PortTakenError:
        return
    os.write(1, b"listening\n")

    def read_launcher() -> None:
        if not os.read(0, 1):
            # The launcher was killed. Every moment that we keep the port delays the next host.
            os._exit(0)
        holding.cancel()

    asyncio.get_running_loop().add_reader(0, read_launcher)
    await asyncio.wait([holding])
    await server.stop()
    os._exit(0)


if __name__ == "__main__":
    # A scheduler signals every process of a job. This one has to see the others out.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    with open(0, "rb", buffering=0, closefd=False) as launcher:
        secrets = launcher.readline()
    if secrets:
        asyncio.run(serve(sys.argv[1], sys.argv[2], Security.load(secrets)))
