"""Does a node's part in storage for an embedded coordinator that may move.

`snapshot/persist/witness.py` has the files, and runs in a child, since storage may hang.
"""

import asyncio
import json
import logging
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from typing import Any

from elastic.concurrency.exits import run_probe
from elastic.concurrency.threads import SerialExecutor, off_loop
from elastic.formatting import seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.rendezvous.protocol import codec, voters
from elastic.rendezvous.protocol.messages import Ballot, JobState, Peer, Proposal, VoterSet

_log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-m", "elastic.snapshot.persist.witness")
_TIMEOUT = 30.0


class WitnessClient:
    """With no `--checkpoint-dir`, it announces nothing and finds nobody.

    `save` writes what state this node and those in its reach hold, and returns why it could not.
    """

    def __init__(
        self, config: LaunchConfig, node_id: str, save: Callable[[], Coroutine[None, None, str]]
    ) -> None:
        self._config = config
        self._node_id = node_id
        self._directory = config.recovery.directory
        self._save = save
        # By the number of the generation whose state each is of, with the time at which it began.
        self._saves: dict[int, tuple[float, asyncio.Task[str]]] = {}
        # One at a time, since they all change this node's file. Its thread owns the next field.
        self._writes = SerialExecutor("witness")
        # The numbers of the proposals for which that file has been written.
        self._announced: list[int] = []

    @property
    def has_folder(self) -> bool:
        return self._directory is not None

    def announce(self, proposal: Proposal, record: JobState) -> None:
        """Writes this node's file in the background, if it is a voter of that generation."""
        voter_set = _find(record, proposal.ticket)
        own = [peer for peer in voter_set.voters if peer.id == self._node_id] if voter_set else []
        if not (own and self.has_folder):
            return
        node = asdict(own[0]) | {
            "job": self._config.rendezvous.job,
            "run": record.run,
            "number": proposal.number,
            "time": time.time(),
        }

        def write() -> None:
            if self._try_to("announce", node=node):
                self._announced.append(proposal.number)

        self._writes.submit(write)

    def save_once(self, record: JobState) -> tuple[float, asyncio.Task[str]]:
        """Saves the state, since this side may be all that is left. Returns as `_saves` has it."""
        number = voters.generation_number(record)
        if number not in self._saves:
            self._saves[number] = (time.monotonic(), asyncio.create_task(self._save()))
        return self._saves[number]

    def close(self) -> None:
        for _, save in self._saves.values():
            save.cancel()

    async def read_peers(self) -> list[Peer]:
        """Returns the launchers of this job that have been voters last."""
        if not self.has_folder:
            return []
        job = self._config.rendezvous.job
        nodes = await off_loop(lambda: self._try_to("list_nodes", job=job))
        return [
            Peer(node["id"], node["name"], node["address"], node["port"])
            for node in nodes or ()
            if node["port"]
        ]

    async def ask(self, ballot: Ballot, record: JobState) -> tuple[str, tuple[VoterSet, ...]]:
        """Asks for the witness's vote. Returns its refusal, if any, and the claims new to us."""
        may_lack_state = ballot.lost_members > self._config.recovery.replicas
        if ballot.outvoted_in and may_lack_state and await self._would_lose_state(record):
            return "this side cannot save all of the state, so it gives them time to come back", ()
        claim = self._writes.submit(lambda: self._claim(ballot, record))
        try:
            answer = await asyncio.wrap_future(claim)
        except OSError as error:
            return f"--checkpoint-dir, which is the witness, cannot be used ({error})", ()
        unknown = tuple(codec.from_json(VoterSet, fields) for fields in answer["unknown"])
        return answer["refusal"], unknown

    async def _would_lose_state(self, record: JobState) -> bool:
        """Whether going on would drop a state that the silent members may yet bring back."""
        began, save = self.save_once(record)
        error = await asyncio.shield(save)
        # In the end a checkpoint is better than nothing.
        patience = self._config.flags.rdzv_conf.join_timeout / 2
        return bool(error) and time.monotonic() < began + patience

    def _claim(self, ballot: Ballot, record: JobState) -> Any:
        known = {voter_set.ticket: codec.to_json(voter_set) for voter_set in record.voter_sets}
        started = voters.started_number(record.voter_sets)
        announced = [number for number in self._announced if number >= started]
        answer = self._run(
            "claim",
            run=record.run,
            asker={"id": self._node_id, "announced": min(announced, default=None)},
            proposal=known[ballot.ticket],
            known=list(known.values()),
            outvoted_in=[known[ticket] for ticket in ballot.outvoted_in],
        )
        if answer["has_withdrawn"]:
            self._announced.clear()
        return answer

    def _try_to(self, action: str, **arguments: object) -> Any:
        """As `_run`, for what the job can do without. Returns None on failure."""
        try:
            return self._run(action, **arguments)
        except OSError as error:
            _log.debug("%s has failed in %s: %s", action, self._directory, error)
            return None

    def _run(self, action: str, **arguments: object) -> Any:
        """Runs the child, and returns its answer. Blocks. Raises `OSError`."""
        request = json.dumps({"action": action, "directory": self._directory, **arguments})
        try:
            result = run_probe([*_COMMAND, request], _TIMEOUT, self._config.environment)
        except subprocess.TimeoutExpired:
            raise OSError(f"no answer for {seconds(_TIMEOUT)}") from None
        if result.ending.code:
            raise OSError(result.ending.output.rpartition("\n")[2] or result.ending.summary())
        return json.loads(result.stdout)


def _find(record: JobState, ticket: str) -> VoterSet | None:
    return next((known for known in record.voter_sets if known.ticket == ticket), None)
