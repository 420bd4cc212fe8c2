"""What the first node may ask of a node."""

import contextlib
import dataclasses
import os
import socket
from typing import Any

from elastic.launcher.background import in_thread
from elastic.launcher.check import survey
from elastic.launcher.check.all_reduce import AllReduce
from elastic.launcher.check.brief import Brief
from elastic.launcher.check.folder import FolderTest
from elastic.launcher.check.hub import open_doors
from elastic.rendezvous.security import Security
from elastic.runtime.recovery.line import Line, Message, dial_peer
from elastic.runtime.recovery.parts import Contact

_NAMES = {
    "survey": "the survey",
    "reach": "connecting",
    "write": "writing to it",
    "read": "reading from it",
    "sweep": "cleaning up",
    "all_reduce": "it",
}


class Tasks:
    def __init__(self, brief: Brief, rank: int, size: int, security: Security) -> None:
        # For the message, should it hang.
        self.doing = ""
        self._brief, self._size, self._security = brief, size, security
        self._address = os.environ["ELASTIC_NODE_ADDRESS"]
        # A port like those that the job's snapshots and collectives will open.
        self._contact = open_doors(security, self._keep_store).contact_at(self._address)
        self._store: dict[str, str] = {}
        self._folder = FolderTest(brief.directory or "", os.environ["TORCHELASTIC_RUN_ID"], rank)
        self._all_reduce = AllReduce(brief, self._address)

    def do(self, task: str, fields: Message) -> Message:
        self.doing = _NAMES[task]
        try:
            return dict(getattr(self, f"_{task}_task")(**fields))
        except OSError as error:
            return {"trouble": f"{self.doing} failed ({error.strerror or error})"}

    def close(self) -> None:
        self._all_reduce.close()
        with contextlib.suppress(OSError):
            self._folder.remove_own()

    def _survey_task(self) -> Message:
        facts = survey.survey(self._brief, self._contact, self._all_reduce.port)
        if self._size > 1 and not self._contact.port:
            facts.problems.append("nodes serve each other, so TLS needs --tls-cert and --tls-key")
        return dataclasses.asdict(facts)

    def _reach_task(self, peers: list[Any]) -> Message:
        def dial(contact: Contact) -> str:
            try:
                dial_peer(contact, self._security, self._brief.connect_timeout).close()
            except OSError as error:
                is_unknown = isinstance(error, socket.gaierror)
                return "its name does not resolve" if is_unknown else _why(error)
            return ""

        dialling = [in_thread(dial, Contact(*peer)) for peer in peers]
        return {"errors": [future.result() for future in dialling]}

    def _write_task(self, mark: int, leads: bool) -> Message:
        return self._folder.write(mark, leads)

    def _read_task(self, ranks: list[int]) -> Message:
        return {"seen": self._folder.read(ranks, self._brief.connect_timeout)}

    def _sweep_task(self) -> Message:
        self._folder.sweep()
        return {}

    def _all_reduce_task(self, **fields: Any) -> Message:
        return self._all_reduce.run(**fields)

    def _keep_store(self, line: Line) -> None:
        """For the ranks of an all-reduce that has no framework."""
        while True:
            fields = line.receive()
            if fields["request"] == "set":
                self._store[fields["key"]] = fields["value"]
            line.send({"value": self._store.get(fields["key"])})


def _why(error: OSError) -> str:
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]
