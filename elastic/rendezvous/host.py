"""The embedded coordinator's process: `python -m elastic.rendezvous.host ADDRESS HOST_ID`.

It is not a thread of the launcher, so that a frozen launcher is one lost node and not a lost
coordinator. It lives for as long as its standard input is open.
"""

import asyncio
import os
import signal
import sys

from elastic.rendezvous.server import PortTakenError, RendezvousServer

FAREWELL_TIMEOUT = 2.0


async def serve(address: str, host_id: str) -> None:
    server = RendezvousServer(host_id)
    try:
        await server.start(address)
    except PortTakenError:
        return
    os.write(1, b"listening\n")

    loop, told_to_stop = asyncio.get_running_loop(), asyncio.Event()

    def read_launcher() -> None:
        if not os.read(0, 1):
            # The launcher was killed. Every moment that we keep the port delays the next host.
            os._exit(0)
        told_to_stop.set()

    loop.add_reader(0, read_launcher)
    running = asyncio.create_task(server.run())
    stopping = asyncio.create_task(told_to_stop.wait())
    await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
    if running.done():
        running.result()
    await server.stop(FAREWELL_TIMEOUT)
    os._exit(0)


if __name__ == "__main__":
    # A scheduler signals every process of a job. This one has to see the others out.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    asyncio.run(serve(*sys.argv[1:]))
