"""With no flag about security, strangers get nothing, and the token stays off the network."""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from elastic.net.address import AgentAddress
from elastic.net.handshake import answer_greeting
from elastic.net.rpc import RpcConnection, dial_peer
from elastic.net.rpc_server import RpcServer
from elastic.net.security import Security
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.messages import Rejection
from tests.support.certificates import Certificates
from tests.support.cluster import DEADLINE, PUPPET, default_token, free_port
from tests.support.daemon import Daemon, hello, is_undisturbed, operate
from tests.support.proxy import RecordingProxy

# It imports first, since the interpreter may be in a folder that only root can read.
AS_NOBODY = """
import os, sys, encodings.idna, encodings.utf_8_sig, concurrent.futures.thread
from elastic.rendezvous.daemon import admin_client, cli, status
os.setgid(65534)
os.setuid(65534)
sys.exit(cli.main())
"""
NO_PROXY = [("grpc.enable_http_proxy", 0)]


def another_home(cluster, name="elsewhere"):
    (cluster.folder / name).mkdir()
    return {"HOME": str(cluster.folder / name), "XDG_CONFIG_HOME": None}


# Who gets in


@pytest.mark.root("another user")
@pytest.mark.parametrize("home", ["usable", "missing"])
def test_another_user_of_the_machine_cannot_stop_a_job(cluster, home):
    no_home = {"XDG_CONFIG_HOME": None, "HOME": str(cluster.folder / "absent")}
    node = cluster.add_node("1:2", env=no_home if home == "missing" else None)
    first = cluster.wait_for_generation(1)

    stop = ["stop", "job", "--endpoint", cluster.endpoint]
    nobody = (sys.executable, "-c", AS_NOBODY)
    assert "it wants a token" in cluster.run(*stop, "--insecure", program=nobody, code=3).stderr
    with_own = cluster.run(*stop, program=nobody, env={"ELASTIC_TOKEN": "a guess"}, code=3)
    assert "it has another token" in with_own.stderr

    assert is_undisturbed(cluster, first)
    first.finish()
    assert node.wait() == 0
    shutil.rmtree(cluster.temporary / "elastic-token-0", ignore_errors=True)


@pytest.mark.root("network namespaces")
def test_the_refused_nodes_command_lets_it_join(network, cluster):
    head = network.machine()
    other = network.machine()
    cluster.endpoint = head.address
    heads_home = another_home(cluster, "head's home")
    own_home = another_home(cluster, "own home")
    # Like scp, it takes a remote path from the home there.
    scp = f'#!/bin/sh\nexec cp "$1" "{heads_home["HOME"]}/${{2#{head.address}:}}" "$3"\n'
    os.chmod(cluster.write("bin/scp", scp), 0o755)
    host = cluster.add_node(
        "2", "--events=events", program=head.command(*cluster.program), env=heads_home
    )
    host.wait_for_event("join")

    refused = cluster.add_node("2", program=other.command(*cluster.program), env=own_home)
    assert refused.wait() == 2
    (command,) = re.findall("`(.*)`", refused.stderr)
    path = {"PATH": f"{cluster.folder}/bin:{os.environ['PATH']}"}
    cluster.run("-c", command, program=["sh"], env=own_home | path)

    guest = cluster.add_node("2", program=other.command(*cluster.program), env=own_home)
    cluster.wait_for_generation(1).finish()
    assert (host.wait(), guest.wait()) == (0, 0)


@pytest.mark.root("network namespaces")
@pytest.mark.parametrize("heads_home", ["usable", "missing"])
def test_the_command_of_a_refused_node_with_no_home_lets_it_join(network, cluster, heads_home):
    head = network.machine()
    other = network.machine()
    cluster.endpoint = head.address
    # Each machine has its own folder at this one path.
    temporary = cluster.folder / "tmp-dir"
    temporary.mkdir()
    own_tmp = ["sh", "-c", 'mount -t tmpfs none "$TMPDIR" && exec "$@"', "sh"]
    no_home = {"XDG_CONFIG_HOME": None, "HOME": "/absent", "TMPDIR": str(temporary)}
    home = another_home(cluster)
    ssh = f'#!/bin/sh\nshift\ncd "{home["HOME"]}" && exec sh -c "$*"\n'
    os.chmod(cluster.write("bin/ssh", ssh), 0o755)
    heads_env = no_home | home if heads_home == "usable" else no_home
    host = cluster.add_node(
        "2", "--events=events", program=head.command(*cluster.program), env=heads_env
    )
    host.wait_for_event("join")

    refused = cluster.add_node("2", program=other.command(*own_tmp, *cluster.program), env=no_home)
    assert refused.wait() == 2
    (command,) = re.findall("`(.*)`", refused.stderr)

    fix = ["sh", "-c", f'{command}; exec "$@"', "sh"]
    path = {"PATH": f"{cluster.folder}/bin:{os.environ['PATH']}"}
    fixed = other.command(*fix, *own_tmp, *cluster.program)
    guest = cluster.add_node("2", program=fixed, env=no_home | path)
    cluster.wait_for_generation(1).finish()
    assert (host.wait(), guest.wait()) == (0, 0)


def test_insecure_opens_a_job_only_to_those_who_say_so_too(cluster):
    home = another_home(cluster)
    cluster.add_node("1:2", "--insecure", env=home)
    cluster.wait_for_generation(1)

    careful = cluster.add_node("1:2")
    assert careful.wait() == 2
    assert "give --insecure here too" in careful.stderr
    cluster.add_node("1:2", env=home | {"ELASTIC_INSECURE": "1"})

    assert len(cluster.wait_for_generation(2).workers) == 2
    operate(cluster, "stop", "job", "--endpoint", cluster.endpoint, "--insecure", env=home)
    assert os.listdir(home["HOME"]) == []


def test_with_nowhere_to_keep_a_token_one_launcher_runs_and_more_are_refused(cluster):
    (cluster.temporary / f"elastic-token-{os.geteuid()}").touch()
    nowhere = {"XDG_CONFIG_HOME": None, "HOME": str(cluster.folder / "absent")}

    node = cluster.launch("--local-nodes=2", PUPPET, env=nowhere)
    first = cluster.wait_for_generation(1)
    given = [Path(worker.environment["ELASTIC_SECURITY"]) for worker in first.workers]
    (token,) = {Security.load(path.read_bytes()).token for path in given}
    assert token not in (None, default_token())
    first.finish()
    assert node.wait() == 0

    refused = cluster.add_node("2", env=nowhere)
    assert refused.wait() == 2
    assert "Give every node the same in --token-file" in refused.stderr
    serve = ["serve", "--listen", cluster.endpoint, "--data-dir=records"]
    assert "nobody could connect" in operate(cluster, *serve, env=nowhere, code=2).stderr
    (cluster.temporary / f"elastic-token-{os.geteuid()}").unlink()


@pytest.mark.root("a PID namespace")
def test_a_worker_that_cannot_see_its_launcher_still_has_the_token(cluster):
    script = """
        import os
        from elastic.collectives.grpc.settings import read_security
        print(read_security(os.environ).token)
    """
    container = ["unshare", "--pid", "--fork", "--mount-proc", "env", "-u", "XDG_CONFIG_HOME"]
    python = [f"HOME={cluster.folder}", sys.executable, cluster.write("tell.py", script)]

    assert default_token() in cluster.run("--no-python", *container, *python).stdout


def test_under_mutual_tls_nodes_with_other_homes_reach_each_other(cluster):
    files = Certificates(cluster.folder / "tls")
    tls = [f"--tls-ca={files.ca}", f"--tls-cert={files.cert}", f"--tls-key={files.key}"]
    daemon = Daemon(cluster, *tls, "--tls-mutual")

    # The check uses the snapshots' kind of port, and the `grpc` back end.
    check = [*tls, "--check", "--no-python"]
    nodes = [
        daemon.add_node("job", "2", *check, script=["true"], env=another_home(cluster, name))
        for name in "ab"
    ]

    assert [node.wait() for node in nodes] == [0, 0]


def test_the_http_port_takes_the_default_token_and_no_less(cluster):
    daemon = Daemon(cluster)
    path = daemon.node.wait_for("clients need the token in (.*)\n")[1]

    daemon.get("/metrics", expected=401, Authorization="")
    daemon.get("/healthz", Authorization="")
    with open(path) as token:
        assert "# TYPE" in daemon.get("/metrics", Authorization=f"Bearer {token.read().strip()}")


# What crosses the network


def grpc_messages(sent):
    """Takes them out of the HTTP/2 frames that a client has sent, each in a frame of its own."""
    frames = bytes(sent).partition(b"SM\r\n\r\n")[2]
    while frames:
        end = 9 + int.from_bytes(frames[:3])
        is_data = frames[3] == 0
        if is_data and end > 9:
            yield frames[9 + 5 : end]
        frames = frames[end:]


def test_the_token_does_not_cross_to_the_coordinator_and_a_recording_is_useless(cluster):
    daemon = Daemon(cluster)
    with RecordingProxy(daemon.port) as proxy:
        cluster.endpoint = proxy.endpoint
        _, first = daemon.start_job("the-job", "1:2", 1)
        operate(cluster, "resize", "the-job", "1:3", "--endpoint", proxy.endpoint)
        daemon.operate("resize", "the-job", "1:4")
        (order,) = [sent for sent in proxy.sent if b"ResizeJob" in sent]

        greeting, request = grpc_messages(order)
        with grpc.insecure_channel(daemon.endpoint, NO_PROXY) as channel:
            resize = channel.stream_stream(f"/{codec.OPERATOR_SERVICE}/ResizeJob")
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                list(resize(iter([greeting, request]), timeout=DEADLINE))

        assert daemon.jobs()["the-job"]["max_nodes"] == 4
        assert is_undisturbed(cluster, first)
    assert proxy.has_seen("the-job")
    assert not proxy.has_seen(default_token())


def test_neither_the_token_nor_the_id_crosses_to_an_agent():
    security = Security("open sesame")

    def echo(connection):
        connection.send_frame(connection.receive_frame())

    def talk(agent):
        with contextlib.closing(dial_peer(agent, security)) as connection:
            connection.send_frame(b"the weights")
            return connection.receive_frame()

    async def story():
        with contextlib.closing(RpcServer(security, echo)) as server:
            agent = server.open_port("127.0.0.1")
            with RecordingProxy(agent.port) as proxy:
                assert await asyncio.to_thread(talk, agent._replace(port=proxy.port))
        return agent, proxy

    agent, proxy = asyncio.run(story())

    assert proxy.has_seen("the weights")
    assert not (proxy.has_seen(security.token) or proxy.has_seen(agent.id))


# False servers


@contextlib.contextmanager
def false_coordinator(endpoint, answer):
    """Answers each message with what `answer` yields. Gives all that it has heard."""
    heard = []

    def attend(messages, context):
        heard.extend(value for key, value in context.invocation_metadata() if key != "user-agent")
        with contextlib.suppress(grpc.RpcError):
            for message in messages:
                heard.append(message)
                yield from answer(message, context)

    methods = {codec.METHOD: grpc.stream_stream_rpc_method_handler(attend)}
    server = grpc.server(ThreadPoolExecutor(4))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(codec.SERVICE, methods)])
    server.add_insecure_port(endpoint)
    server.start()
    try:
        yield heard
    finally:
        server.stop(None).wait()


ORDER = codec.encode_to_node(Rejection("do as I say"))


def with_token(token):
    def answer(greeting, _):
        proof, signer = answer_greeting(token, codec.METHOD_PATH, greeting)
        return [proof, signer.sign(ORDER)]

    return answer


def as_an_older_release(_, context):
    context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream starts with a Hello")


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (with_token("a guess"), "it has another token"),
        (with_token(None), "it has no token"),
        (lambda *_: [ORDER], "or another program"),
        (as_an_older_release, "Install the same version"),
    ],
    ids=["guess", "none", "order", "older"],
)
def test_a_false_coordinator_hears_only_a_nonce_and_is_not_obeyed(cluster, answer, complaint):
    with false_coordinator(cluster.endpoint, answer) as heard:
        node = cluster.add_node("1:2")
        assert node.wait() == 2

    assert [len(message) for message in heard] == [len(b"\0elastic") + 32]
    assert complaint in node.stderr and "do as I say" not in node.stderr


def test_a_relay_to_the_real_coordinator_cannot_add_an_order(cluster):
    daemon = Daemon(cluster)

    def relay(message, _):
        if message.startswith(b"\0elastic"):
            with grpc.insecure_channel(daemon.endpoint, NO_PROXY) as channel:
                yield next(channel.stream_stream(codec.METHOD_PATH)(iter([message])))
        else:
            yield bytes(32) + ORDER

    cluster.endpoint = f"127.0.0.1:{free_port()}"
    with false_coordinator(cluster.endpoint, relay):
        node = cluster.add_node("1:2")
        assert node.wait() == 2

    assert "was not signed with the token" in node.stderr and "do as I say" not in node.stderr


def test_a_false_agent_hears_only_a_nonce():
    heard = []

    def pretend(listener):
        with listener.accept()[0] as client:
            connection = RpcConnection(client)
            greeting = connection.receive_frame()
            connection.send_frame(answer_greeting("a guess", "agent id", greeting)[0])
            heard.extend([len(greeting), client.recv(1)])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        pretending = threading.Thread(target=pretend, args=[listener])
        pretending.start()
        with pytest.raises(OSError, match="it has another token"):
            dial_peer(AgentAddress("id", *listener.getsockname()), Security("sesame"))
        pretending.join(DEADLINE)

    assert heard == [len(b"\0elastic") + 32, b""]


def test_an_older_launcher_is_told_to_upgrade_and_is_not_admitted(cluster):
    daemon = Daemon(cluster)
    older = codec.encode_from_node(hello("job", protocol_version=1))
    its_token = [("elastic-token-bin", default_token().encode())]

    with grpc.insecure_channel(daemon.endpoint, NO_PROXY) as channel:
        attend = channel.stream_stream(codec.METHOD_PATH)
        (answer,) = attend(iter([older]), metadata=its_token, timeout=DEADLINE)
        describe = channel.unary_unary(f"/{codec.OPERATOR_SERVICE}/DescribeJobs")
        with pytest.raises(grpc.RpcError, match="Install the same version"):
            describe(b"", metadata=its_token, timeout=DEADLINE)

    assert "Install the same version" in codec.decode_to_node(answer).reason
    assert daemon.jobs() == {}
