"""Runs the embedded coordinator: `python -m elastic.rendezvous.embedded.host ADDRESS HOST_ID`.

It is not a thread of the launcher, so that a frozen launcher is one lost node and not a lost
coordinator. It reads a line of secrets from standard input, and writes its port to standard output
once it listens. A further byte of input stops it gracefully, and the end of input at once.
"""

import asyncio
import os
import signal
import sys

from elastic import logs
from elastic.net.security import Security
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.service import PortTakenError, RendezvousServer

_STDIN = 0
_STDOUT = 1


def main() -> None:
    # A scheduler signals every process of a job. This one has to outlive the others.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    logs.configure()
    with open(_STDIN, "rb", buffering=0, closefd=False) as launcher:
        secrets = launcher.readline()
    if secrets:
        address, host_id = sys.argv[1:]
        asyncio.run(_serve(address, host_id, Security.load(secrets)))


async def _serve(address: str, host_id: str, security: Security) -> None:
    server = RendezvousServer(security)
    serving = asyncio.create_task(server.serve(JobRegistry(host_id)))
    try:
        port = await server.start(address)
    except PortTakenError:
        return
    os.write(_STDOUT, f"{port}\n".encode())

    def read_launcher() -> None:
        if not os.read(_STDIN, 1):
            # The launcher was killed. Every moment that we keep the port delays the next host.
            os._exit(0)
        serving.cancel()

    asyncio.get_running_loop().add_reader(_STDIN, read_launcher)
    await asyncio.wait([serving])
    await server.stop()
    os._exit(0)


if __name__ == "__main__":
    main()
