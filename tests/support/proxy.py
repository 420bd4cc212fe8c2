"""A TCP proxy on loopback that keeps every byte which passes."""

import base64
import contextlib
import socket
import threading

from tests.support.cluster import DEADLINE


class RecordingProxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.endpoint = f"127.0.0.1:{self.port}"
        # For each connection, what its client has sent, and what it has received.
        self.sent = []
        self.received = []
        self._sockets = []
        self._copiers = []
        self._acceptor = threading.Thread(target=self._accept)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(DEADLINE)
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._copiers:
            thread.join(DEADLINE)
        for each in (self._listener, *self._sockets):
            each.close()

    def has_seen(self, text):
        """As it is, or as gRPC may write it in a header."""
        forms = (text.encode(), base64.b64encode(text.encode()).rstrip(b"="))
        return any(form in data for data in self.sent + self.received for form in forms)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                server = socket.create_connection(self._target)
                self._sockets.append(server)
                for source, sink, records in [
                    (client, server, self.sent),
                    (server, client, self.received),
                ]:
                    records.append(bytearray())
                    self._copiers.append(
                        threading.Thread(target=_copy, args=[source, sink, records[-1]])
                    )
                    self._copiers[-1].start()


def _copy(source, sink, record):
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            record += chunk
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)
