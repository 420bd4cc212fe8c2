"""The port by which launchers watch each other, with a real process at its other end."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading

import pytest
import trustme

from elastic.net.security import Security, Tls
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.embedded import succession
from elastic.rendezvous.embedded.peer_client import PeerSurvey, PeerWatcher
from elastic.rendezvous.embedded.peer_server import PeerServer
from elastic.rendezvous.protocol.messages import (
    Ballot,
    Directive,
    JobState,
    Peer,
    PeerReport,
    VoterSet,
)
from tests.support.cluster import DEADLINE

# Each line of input is a command.
LAUNCHER = """
import asyncio, sys
from elastic.net.security import Security
from elastic.rendezvous.embedded.peer_server import PeerServer
from elastic.rendezvous.protocol.messages import JobState

async def main():
    server = PeerServer("peer", Security.load(sys.argv[1].encode()), report=None)
    server.publish(JobState("run", version=1))
    print(server.port, flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        exec(line)
        print("done", flush=True)

asyncio.run(main())
"""


@pytest.fixture(params=["token", "tls"])
def security(request, tmp_path):
    if request.param == "token":
        return Security("secret")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    return Security("secret", Tls(*(str(tmp_path / name) for name in ("ca", "own", "own"))))


class Launcher:
    def __init__(self, process):
        self.process = process
        self.port = int(process.stdout.readline())

    def run(self, code):
        print(code, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"


@pytest.fixture
def launcher(security):
    command = [sys.executable, "-c", LAUNCHER, security.dump()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield Launcher(it)
        it.kill()


class Watch:
    """Keeps what ends each of the watcher's connections: an error, or the last record."""

    def __init__(self, security, port):
        self.exits = asyncio.Queue()
        self.endings = asyncio.Queue()
        self.watcher = PeerWatcher(security, lambda _, record: self.exits.put_nowait(record))
        follow = self.watcher._follow

        async def follow_and_note(peer, tried):
            try:
                return await follow(peer, tried)
            finally:
                self.endings.put_nowait(sys.exception())

        self.watcher._follow = follow_and_note
        self.watcher.watch({"peer": Peer("peer", "peer", "127.0.0.1", port)})

    async def started(self):
        await self.watcher._tried["peer"].wait()


def run(story):
    asyncio.run(asyncio.wait_for(story(), DEADLINE))


@pytest.mark.parametrize("ending", ["killed", "left"])
def test_an_exit_is_seen_with_the_very_last_record(launcher, security, ending):
    async def story():
        watch = Watch(security, launcher.port)
        await watch.started()

        launcher.run('server.publish(JobState("run", version=2))')
        if ending == "killed":
            launcher.process.kill()
        else:
            launcher.run("server.close()")

        assert await watch.exits.get() == JobState("run", version=2)

    run(story)


def test_a_watcher_that_was_dropped_has_no_proof_of_a_later_exit(launcher, security):
    async def story():
        watch = Watch(security, launcher.port)
        await watch.started()

        launcher.run("server._server.close(); server._drop(*server._watchers)")

        assert isinstance(await watch.endings.get(), OSError)
        launcher.process.kill()
        assert isinstance(await watch.endings.get(), ConnectionRefusedError)
        assert watch.exits.empty()

    run(story)


@contextlib.contextmanager
def proxy_to(port):
    """Yields its own port, and the connections that it has accepted."""
    accepted = []

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                target.sendall(data)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                client = sockets.enter_context(listener.accept()[0])
                server = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
                accepted.append(client)
                for ends in [(client, server), (server, client)]:
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with contextlib.ExitStack() as sockets, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1], accepted
        listener.shutdown(socket.SHUT_RDWR)


def test_a_proxy_that_closes_an_idle_connection_proves_no_exit(launcher, security):
    async def story():
        with proxy_to(launcher.port) as (port, accepted):
            watch = Watch(security, port)
            await watch.started()
            watch.watcher._tried["peer"].clear()

            accepted[0].shutdown(socket.SHUT_WR)

            assert await watch.endings.get() is None
            await watch.started()
            assert watch.exits.empty()

    run(story)


def test_a_survey_brings_the_priority_of_a_launcher_that_could_host(security):
    async def story():
        participant = Participant()
        server = PeerServer("b", security, lambda: report)
        peers = (Peer("a", "a", "127.0.0.1", 1), Peer("b", "b", "127.0.0.1", server.port))
        running = VoterSet(1, "c/1", peers, started=True)
        record = JobState("run", host_id="b", voter_sets=(running,))
        participant.receive(Directive(record, ballot=Ballot("c/2")))
        report = PeerReport("job", "run", priority=succession.own_priority("b", participant))
        survey = PeerSurvey(security)

        while not (reports := await survey.ask(peers[1:])):
            await asyncio.wait(survey._requests.values())
        server.close()

        assert reports == {"b": PeerReport("job", "run", priority=(0, 1, -1))}

    run(story)
