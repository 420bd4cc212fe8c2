"""A puppet that also trains: its ranks step together over TCP, and rank 0 notes each step."""

import os
import runpy
import socket
import threading
import time
import traceback
from pathlib import Path

STEPS = "steps.log"


def meet(address):
    if os.environ["RANK"] == "0":
        listener = socket.create_server(
            ("", address[1]), family=socket.AF_INET6, dualstack_ipv6=True
        )
        return [listener.accept()[0] for _ in range(int(os.environ["WORLD_SIZE"]) - 1)]
    while True:
        try:
            return [socket.create_connection(address)]
        except OSError:
            time.sleep(0.02)


def send(peer):
    peer.sendall(b"s")


def receive(peer):
    if not peer.recv(1):
        raise ConnectionError("connection closed by peer")


def train():
    try:
        peers = meet((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        while True:
            began = time.monotonic()
            # The others only answer, so a step proves that every rank was alive after it began.
            for turn in (send, receive) if os.environ["RANK"] == "0" else (receive, send):
                for peer in peers:
                    turn(peer)
            if os.environ["RANK"] == "0":
                time.sleep(0.02)
                with open(STEPS, "a") as log:
                    log.write(f"{os.environ['ELASTIC_GENERATION']} {began} {time.monotonic()}\n")
    except OSError:
        traceback.print_exc()
        os._exit(1)


class Steps:
    """What the test sees of them."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._path = cluster.folder / STEPS

    def read(self):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [(int(n), float(began), float(ended)) for n, began, ended in map(str.split, lines)]

    def wait_for(self, generation):
        """A step that begins after this call."""
        now = time.monotonic()
        self._cluster.wait_until(
            lambda: any(n == generation and began > now for n, began, _ in self.read()),
            f"a step in generation {generation}",
            recheck=0.02,
        )

    def check_one_generation_at_a_time(self):
        latest = 0
        steps = self.read()
        ends = [(ended, True, n) for n, _, ended in steps]
        for _, is_end, number in sorted(ends + [(began, False, n) for n, began, _ in steps]):
            assert is_end or number >= latest, f"generation {number} stepped after {latest} had"
            latest = max(latest, number * is_end)


if __name__ == "__main__":
    threading.Thread(target=train, daemon=True).start()
    runpy.run_path(str(Path(__file__).with_name("puppet.py")))
