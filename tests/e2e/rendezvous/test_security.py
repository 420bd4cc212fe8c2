"""The token and TLS on each port of the daemon and of an embedded coordinator."""

import http.client
import ssl
from pathlib import Path

import grpc
import psutil
import pytest

from elastic.net.handshake import ClientHandshake
from elastic.net.security import SettingsError, read_secret
from elastic.rendezvous.protocol import codec
from tests.support.certificates import Certificates
from tests.support.cluster import DEADLINE, PUPPET, free_port, wait_until_gone
from tests.support.daemon import ELASTIC_RENDEZVOUS, Daemon, is_undisturbed, jobs_in, operate

TOKEN = "open sésame 7f3a9c"
WRONG = "open barley 51e0d2"
WARNING = "with no token, so anyone who can reach it"


class Guarded:
    """A job of one node, whose coordinator has been given `flags`."""

    def __init__(self, cluster, backend, *flags):
        self.cluster = cluster
        self._backend = f"--rdzv-backend={backend}"
        self.daemon = Daemon(cluster, *flags) if backend == "daemon" else None
        self.node = self.add_node(*flags)
        self.first = cluster.wait_for_generation(1)

    def add_node(self, *flags, **options):
        return self.cluster.add_node("1:2", self._backend, *flags, **options)

    def rejection(self, *flags, **options):
        """What a launcher says that cannot join, and knows that waiting will not help."""
        node = self.add_node(*flags, **options)
        assert node.wait() == 2
        (line,) = node.stderr.splitlines()
        return line

    def operate(self, *words, **options):
        return operate(self.cluster, *words, "--endpoint", self.cluster.endpoint, **options)

    def admits(self, *flags, **options):
        """And nothing before has disturbed the job."""
        assert is_undisturbed(self.cluster, self.first)
        (job,) = jobs_in(self.operate("status", "--json", *flags, **options)).values()
        assert [node["name"] for node in job["nodes"]] == [self.node.name]
        self.add_node(*flags, **options)
        return len(self.cluster.wait_for_generation(2).workers) == 2


@pytest.fixture(params=["daemon", "c10d"])
def backend(request):
    return request.param


@pytest.fixture
def ours(tmp_path):
    return Certificates(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return Certificates(tmp_path / "theirs")


def tls_flags(trusted, own=None):
    identity = [f"--tls-cert={own.cert}", f"--tls-key={own.key}"] if own else []
    return [f"--tls-ca={trusted.ca}", *identity]


def tls_context(trusted, own=None):
    context = ssl.create_default_context(cafile=trusted.ca)
    if own:
        context.load_cert_chain(own.cert, own.key)
    return context


def bearer(token):
    return {"Authorization": f"Bearer {token}".encode()}


# The token


@pytest.mark.long_except("daemon")
def test_only_those_with_the_token_join_see_or_steer(cluster, backend):
    job = Guarded(cluster, backend, "--token-file", cluster.write("token", f"{TOKEN}\n"))

    assert "(it has another token). Give the job's token in --token-file" in job.rejection()
    assert "it wants a token. Leave out --insecure" in job.rejection("--insecure")
    assert "it has another token" in job.rejection(env={"ELASTIC_TOKEN": TOKEN[:-1]})
    assert "it has another token" in job.operate("stop", "job", code=3).stderr
    # The command asks for the status first, so it never gets as far as these.
    with grpc.insecure_channel(cluster.endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in codec.OPERATOR_METHODS.values():
            path = f"/{codec.OPERATOR_SERVICE}/{method}"
            messages = [ClientHandshake(None, path).greeting, bytes(32) + b"\x0a\x03job"]
            with pytest.raises(grpc.RpcError) as refused:
                list(channel.stream_stream(path)(iter(messages), timeout=DEADLINE))
            assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    if job.daemon:
        for path in ("/", "/status.json", "/metrics"):
            job.daemon.get(path, expected=401)
            job.daemon.get(path, expected=401, Authorization="")
            job.daemon.get(path, expected=401, **bearer(WRONG))
        assert job.node.name in job.daemon.get("/status.json", **bearer(TOKEN))

    assert job.admits(env={"ELASTIC_TOKEN": TOKEN})


def test_the_launcher_that_takes_over_as_host_demands_the_token_too(cluster):
    flags = ["--token-file", cluster.write("token", TOKEN)]
    host, _ = cluster.start(2, "1:2", *flags, conf="last_call_timeout=60")
    cluster.wait_for_generation(1)

    host.kill()

    cluster.wait_for_generation(2)
    refused = operate(cluster, "status", "--endpoint", cluster.endpoint, code=3)
    assert "it has another token" in refused.stderr


@pytest.mark.parametrize(("backend", "source"), [("daemon", "file"), ("c10d", "variable")])
@pytest.mark.long
def test_the_token_shows_nowhere(cluster, backend, source):
    by_file = ["--token-file", cluster.write("token", TOKEN)]
    flags, env = (by_file, None) if source == "file" else ([], {"ELASTIC_TOKEN": TOKEN})
    daemon = Daemon(cluster, *flags) if backend == "daemon" else None
    more = [f"--rdzv-backend={backend}", "--log-dir=logs", "--events=events", "--local-nodes=2"]
    node = cluster.add_node("2", *flags, *more, "--max-restarts=1", env=env)
    # Scripts log their environment, and a failure's last words go to every node and record.
    telling = "raise ValueError([each for each in os.environ.items() if 'ELASTIC' in each[0]])"
    cluster.wait_for_generation(1).workers[0].do(telling)
    second = cluster.wait_for_generation(2)
    where = ["--endpoint", cluster.endpoint]
    operate(cluster, "status", "job", *where, *by_file)
    operate(cluster, "status", "--json", *where, *by_file)
    operate(cluster, "status", *where, env={"ELASTIC_TOKEN": WRONG}, code=3)

    seen = [repr(worker.process.environ()) for worker in second.workers]
    seen += [" ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)]
    if daemon:
        seen += [daemon.get(path, **bearer(TOKEN)) for path in ("/", "/status.json", "/metrics")]
        seen.append(daemon.get("/", expected=401, **bearer(WRONG)))
    second.finish()
    assert node.wait() == 0
    files = [path for path in cluster.folder.rglob("*") if path.is_file() and path.name != "token"]
    seen += [path.read_text(errors="replace") for path in files]
    seen += [each.output for each in cluster.nodes]

    assert "'ELASTIC_MESH'" in (cluster.folder / "events").read_text()
    assert [text for text in seen if TOKEN[-6:] in text or WRONG[-6:] in text] == []


@pytest.mark.parametrize(
    "data",
    [
        f"{TOKEN}\r\n".encode(),
        f"\n  {TOKEN}\t\n\n".encode(),
        TOKEN.encode("utf-8-sig"),
    ],
    ids=["crlf", "spaces", "bom"],
)
def test_a_token_is_the_same_whatever_editor_saved_it(tmp_path, data):
    (tmp_path / "token").write_bytes(data)

    assert read_secret(str(tmp_path / "token"), WRONG, "ELASTIC_TOKEN") == TOKEN


def test_a_token_that_is_not_utf8_is_refused(tmp_path):
    (tmp_path / "token").write_bytes(f"{TOKEN}\r\n".encode("utf-16"))

    with pytest.raises(SettingsError, match="Save it as UTF-8"):
        read_secret(str(tmp_path / "token"), None, "ELASTIC_TOKEN")


def test_settings_that_would_not_protect_are_refused(cluster, ours, theirs):
    lines = cluster.write("lines", f"# the team's token\n{TOKEN}\n")
    for flags, message in [
        (["--token-file="], "--token-file is empty"),
        (["--token-file=absent"], "cannot read absent: No such file"),
        (["--token-file", cluster.write("blank", " \n")], "blank is empty"),
        (["--token-file", lines], "lines must be one line"),
        (["--token-file", cluster.write("long", "x" * 1025)], "at most 1024 characters"),
        ([f"--tls-ca={lines}"], "holds no certificate"),
        ([f"--tls-cert={ours.cert}"], "--tls-cert and --tls-key go together"),
        ([f"--tls-cert={ours.cert}", f"--tls-key={theirs.key}"], "not a certificate and its key"),
        (["--tls-mutual", *tls_flags(ours, ours)[1:]], "--tls-mutual needs --tls-ca"),
    ]:
        serving = operate(cluster, "serve", "--listen", free_port(), "--data-dir=d", *flags, code=2)
        for refused in (serving, cluster.run(*flags, PUPPET, code=2)):
            (line,) = refused.stderr.splitlines()
            assert message in line and TOKEN not in line

    words = ["serve", "--listen", free_port(), "--data-dir=d", *tls_flags(ours)]
    assert "to serve TLS, give --tls-cert" in operate(cluster, *words, code=2).stderr


# TLS


@pytest.mark.long_except("c10d")
def test_tls_is_spoken_only_with_a_coordinator_that_the_authority_vouches_for(
    cluster, backend, ours, theirs
):
    job = Guarded(cluster, backend, *tls_flags(ours, ours))

    assert "not signed by --tls-ca" in job.rejection(*tls_flags(theirs))
    assert "for another name" in job.rejection(*tls_flags(ours), "--tls-server-name=elsewhere")
    assert "not signed by" in job.operate("stop", "job", *tls_flags(theirs), code=3).stderr
    assert "if it uses TLS, give --tls-ca" in job.operate("stop", "job", code=3).stderr
    plain = job.add_node(conf="join_timeout=0.5")
    assert plain.wait() == 3
    assert "if it uses TLS, give --tls-ca" in plain.stderr
    if job.daemon:
        assert job.node.name in job.daemon.get("/status.json", tls=tls_context(ours))
        with pytest.raises((OSError, http.client.HTTPException)):
            job.daemon.get("/status.json")

    assert job.admits(*tls_flags(ours), "--tls-server-name=localhost")


@pytest.mark.long_except("c10d")
def test_a_client_that_wants_tls_never_falls_back_to_plain_text(cluster, backend, ours):
    job = Guarded(cluster, backend)

    assert "it does not use TLS" in job.rejection(*tls_flags(ours))
    assert "does not use TLS" in job.operate("stop", "job", *tls_flags(ours), code=3).stderr
    assert is_undisturbed(cluster, job.first)


@pytest.mark.long_except("daemon")
def test_mutual_tls_admits_only_certificates_of_the_authority(cluster, backend, ours, theirs):
    job = Guarded(cluster, backend, *tls_flags(ours, ours), "--tls-mutual")

    for own in (None, theirs):
        stranger = job.add_node(*tls_flags(ours, own), conf="join_timeout=0.5")
        assert "--tls-cert" in job.operate("stop", "job", *tls_flags(ours, own), code=3).stderr
        # Whether it is told why, or the connection just closes, is up to the TLS library.
        assert stranger.wait() in (2, 3)
        assert "--tls-cert" in stranger.stderr
        if job.daemon:
            with pytest.raises(OSError):
                job.daemon.get("/status.json", tls=tls_context(ours, own))
    if job.daemon:
        assert job.node.name in job.daemon.get("/status.json", tls=tls_context(ours, ours))

    assert job.admits(*tls_flags(ours, ours))


# Where the ports are


def serve(cluster, machine, *flags, **options):
    program = machine.command(*ELASTIC_RENDEZVOUS)
    daemon = cluster.launch("serve", "--data-dir=records", *flags, program=program, **options)
    daemon.wait_for("listening on")
    return daemon


def listening(pid):
    """Every TCP address that is listened on in this process's network namespace."""
    tables = [Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    local = [row[1].split(":") for row in rows if row[3] == "0A"]
    return {(address.endswith("0100007F"), int(port, 16)) for address, port in local}


def loopback(*ports):
    return {(True, port) for port in ports}


@pytest.mark.root("network namespaces")
def test_the_daemon_listens_on_loopback_unless_told_otherwise(network, cluster):
    here = network.machine()
    there = network.machine()

    daemon = serve(cluster, here, "--http=8080")

    assert listening(daemon.pid) == loopback(29400, 8080)
    assert "no jobs" in operate(cluster, "status", machine=here).stdout
    refused = operate(cluster, "status", "--endpoint", here.address, machine=there, code=3)
    assert "connection refused" in refused.stderr


@pytest.mark.root("network namespaces")
def test_off_loopback_the_daemon_is_closed_unless_told_that_it_need_not_be(
    network, cluster, tmp_path
):
    here = network.machine()
    there = network.machine()
    files = Certificates(tmp_path / "tls", [here.address])
    tls = tls_flags(files, files)
    token = ["--token-file", cluster.write("token", TOKEN)]

    stranger = {"XDG_CONFIG_HOME": str(tmp_path / "elsewhere"), "ELASTIC_TOKEN": ""}
    status = ["status", "--endpoint", here.address]

    # TLS alone says who the daemon is, and nothing of its clients.
    for flags in ([], tls):
        daemon = serve(cluster, here, "--listen=0.0.0.0", *flags, env={"ELASTIC_TOKEN": ""})
        refused = operate(cluster, *status, *flags, machine=there, env=stranger, code=3)
        assert "it has another token" in refused.stderr
        assert "no jobs" in operate(cluster, *status, *flags, machine=there).stdout
        daemon.kill()

    insecure = ["--insecure"]
    for server, client in [(insecure, insecure), (token, token), ([*tls, "--tls-mutual"], tls)]:
        daemon = serve(cluster, here, "--listen=[::]:29400", *server)
        assert "no jobs" in operate(cluster, *status, *client, machine=there, env=stranger).stdout
        assert ("anyone who can reach" in daemon.stderr) == (client == insecure)
        daemon.kill()


@pytest.mark.root("network namespaces")
def test_a_launcher_that_listens_off_loopback_with_no_token_warns_once(network, cluster):
    here = network.machine()
    there = network.machine()
    cluster.endpoint = here.address
    host, guest = (
        cluster.add_node(
            "2", "--max-restarts=1", "--insecure", program=machine.command(*cluster.program)
        )
        for machine in (here, there)
    )
    first = cluster.wait_for_generation(1)

    # It listens a second time, and starts a second generation.
    coordinator = host.helper("elastic.rendezvous.embedded.host")
    coordinator.kill()
    wait_until_gone([coordinator])
    first.workers[0].do("sys.exit(1)")
    cluster.wait_for_generation(2).finish()

    assert (host.wait(), guest.wait()) == (0, 0)
    assert (host.stderr.count(WARNING), guest.stderr.count(WARNING)) == (1, 0)


@pytest.mark.root("network namespaces")
def test_only_the_host_that_etcd_has_elected_warns(network, cluster, start_etcd):
    cluster.endpoint = start_etcd(machines=[network.machine()]).endpoints
    here = network.machine().command(*cluster.program)
    host, guest = cluster.start(2, "2", "--rdzv-backend=etcd", "--insecure", program=here)

    cluster.wait_for_generation(1).finish()

    assert (host.wait(), guest.wait()) == (0, 0)
    assert (host.stderr.count(WARNING), guest.stderr.count(WARNING)) == (1, 0)


@pytest.mark.root("network namespaces")
@pytest.mark.parametrize("case", ["token", "loopback"])
def test_a_launcher_does_not_warn_with_a_token_or_on_loopback(network, cluster, case):
    here = network.machine()
    cluster.endpoint = here.address if case == "token" else "localhost"
    env = None if case == "token" else {"ELASTIC_INSECURE": "1"}
    node = cluster.add_node("1:2", program=here.command(*cluster.program), env=env)
    first = cluster.wait_for_generation(1)

    ports = listening(node.pid)
    first.finish()

    assert node.wait() == 0
    assert WARNING not in node.stderr
    peer_ports = {(False, port) for _, port in ports if port != 29400}
    assert ports == {(case == "loopback", 29400), *peer_ports}
    assert len(peer_ports) == (0 if case == "loopback" else 1)
