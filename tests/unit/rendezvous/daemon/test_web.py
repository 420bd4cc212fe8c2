"""The HTTP port, with the real server and made-up jobs."""

import asyncio
import base64
import http.client
import select
import socket
import ssl
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
import trustme

from elastic.net.security import Security, Tls
from elastic.rendezvous.daemon import metrics, web
from elastic.rendezvous.daemon.status import as_json
from elastic.rendezvous.protocol.admin import Overview
from tests.unit.rendezvous.daemon.made_up import made_up_job

TOKEN = "s3cret:é"
GUARDED = [
    "/",
    "/page.js",
    "/mesh.js",
    "/page.css",
    "/theme.css",
    "/icon.svg",
    "/status.json",
    "/metrics",
]


class Site:
    """The server, on a thread of its own. It shows whatever `overview` is set to."""

    def __init__(self, loop, security):
        self.overview = Overview((made_up_job(),))
        self.security = security
        self.port = 0
        self._loop = loop

    def start(self):
        self._web = self._run(web.serve_web("127.0.0.1", self.port, self._describe, self.security))
        self.port = self._web.port
        self.url = f"http://127.0.0.1:{self.port}/"

    def stop(self):
        self._run(self._web.close())

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=5)

    def get(self, path, method="GET", tls=None, **headers):
        if tls:
            client = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=5, context=tls)
        else:
            client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        with closing(client):
            client.request(method, path, headers=headers)
            response = client.getresponse()
            response.body = response.read()
            return response

    def _describe(self):
        assert asyncio.get_running_loop() is self._loop
        return self.overview

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=5)


@contextmanager
def serving(**security):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    with ExitStack() as stack:
        stack.callback(loop.close)
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        site = Site(loop, Security(**security))
        site.start()
        stack.callback(site.stop)
        yield site


@pytest.fixture
def site():
    with serving() as site:
        yield site


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "us")
    authority.files = {"ca": str(tmp_path / "ca.pem"), "cert": str(tmp_path / "us")}
    return authority


@pytest.fixture(params=["plain", "tls"])
def either(request, authority):
    return Tls(**authority.files) if request.param == "tls" else None


def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def is_dropped(client):
    with suppress(ConnectionError):
        try:
            while client.recv(1 << 16):
                pass
        except TimeoutError:
            return False
    return True


def test_the_routes_give_the_overview_of_the_moment(site):
    site.overview = Overview((made_up_job("later"),))

    assert site.get("/status.json").body.decode() == as_json(site.overview)
    assert site.get("/metrics").body == metrics.render(site.overview)
    assert site.get("/healthz").body == b"ok\n"
    assert site.get("/../web.py").status == 404
    assert site.get("/status.json", "POST").status == 405


def test_an_unchanged_status_is_not_sent_again(site):
    known = {"If-None-Match": site.get("/status.json").headers["ETag"]}
    assert site.get("/status.json", **known).status == 304

    site.overview = Overview(())

    assert site.get("/status.json", **known).status == 200


def test_every_answer_confines_the_browser(site):
    for path in [*GUARDED, "/absent"]:
        headers = site.get(path).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert "unsafe" not in headers["Content-Security-Policy"]
        assert headers["X-Content-Type-Options"] == "nosniff"


def test_only_the_health_check_needs_no_token():
    right = [f"Bearer {TOKEN}".encode(), basic("", TOKEN), basic("anyone", TOKEN)]
    wrong = ["", "Bearer", "Bearer s3cret", b"Bearer \xff", "Basic !", basic(TOKEN, "")]
    with serving(token=TOKEN) as site:
        assert site.get("/healthz").status == 200
        for path in GUARDED:
            assert site.get(path).headers["WWW-Authenticate"].startswith("Basic ")
            assert {site.get(path, Authorization=each).status for each in wrong} == {401}
            assert {site.get(path, Authorization=each).status for each in right} == {200}


def test_without_a_token_only_loopback_names_are_answered(site):
    for host in ["localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8080"]:
        assert site.get("/status.json", Host=host).status == 200
    for host in ["rebound.example", "127.0.0.1.example", "localhost@a.example", ""]:
        assert site.get("/status.json", Host=host).status == 403


def test_with_a_token_any_name_is_answered():
    with serving(token=TOKEN) as site:
        assert site.get("/", Host="proxy.example", Authorization=basic("", TOKEN)).status == 200


def test_tls_turns_plain_clients_away(authority, caplog):
    with serving(tls=Tls(**authority.files)) as site:
        with pytest.raises((OSError, http.client.HTTPException)):
            site.get("/")
        assert site.get("/", tls=trusting(authority)).status == 200
    assert not caplog.records


def test_mutual_tls_wants_a_certificate_from_our_authority(authority):
    friend = trusting(authority)
    stranger = trusting(authority)
    authority.issue_cert("friend").configure_cert(friend)
    trustme.CA().issue_cert("stranger").configure_cert(stranger)

    with serving(tls=Tls(**authority.files, mutual=True)) as site:
        assert site.get("/", tls=friend).status == 200
        for context in (stranger, trusting(authority)):
            with pytest.raises(OSError):
                site.get("/", tls=context)


def test_a_port_in_use_is_an_os_error(site):
    with pytest.raises(OSError, match="in use"):
        site.start()


def test_garbage_is_refused_in_silence(site, caplog, capfd):
    for garbage in [
        b"\x16\x03\x01\x00\xff\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET / HTTP/1.1\r\nAuthorization: Bearer \0\r\n\r\n",
        b"GET /" + b"a" * 20000 + b" HTTP/1.1\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    ]:
        with site.connect() as client:
            client.sendall(garbage)
            assert is_dropped(client)

    assert site.get("/").status == 200
    assert not caplog.records
    assert capfd.readouterr() == ("", "")


def test_a_fault_of_our_own_is_logged(site, caplog):
    site.overview = None

    assert site.get("/status.json").status == 500
    assert "AttributeError" in caplog.text


def test_a_silent_client_is_dropped(either, monkeypatch, caplog):
    monkeypatch.setattr(web, "FIRST_REQUEST_DEADLINE", 0.1)
    with serving(tls=either) as site, site.connect() as client:
        assert is_dropped(client)
    assert not caplog.records


@pytest.mark.parametrize("served", [False, True])
def test_a_client_that_trickles_is_dropped(site, monkeypatch, served):
    monkeypatch.setattr(web, "NEXT_REQUEST_DEADLINE" if served else "FIRST_REQUEST_DEADLINE", 0.2)
    with site.connect() as client:
        if served:
            client.sendall(b"HEAD / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b" 200 " in client.recv(1 << 16)
        client.sendall(b"GET /")
        sent = 0
        with suppress(ConnectionError):
            while sent < 200 and not select.select([client], [], [], 0.02)[0]:
                sent += client.send(b"a")

        assert sent < 200
        assert is_dropped(client)


def test_a_crowd_of_idle_clients_displaces_only_its_own(site, monkeypatch):
    monkeypatch.setattr(web, "MOST_CONNECTIONS", 4)
    with ExitStack() as stack:
        reader = stack.enter_context(site.connect())
        reader.sendall(b"HEAD / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        reader.recv(1 << 16)
        crowd = [stack.enter_context(site.connect()) for _ in range(20)]

        assert site.get("/").status == 200
        assert all(map(is_dropped, crowd[:16]))
        reader.sendall(b"HEAD / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b" 200 " in reader.recv(1 << 16)


def test_closing_waits_for_no_client(either, authority, caplog):
    with serving(tls=either) as site, site.connect() as silent:
        assert site.get("/", tls=either and trusting(authority)).status == 200

        site.stop()

        assert is_dropped(silent)
        with pytest.raises(ConnectionRefusedError):
            site.connect()
    assert not caplog.records
