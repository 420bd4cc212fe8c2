"""The ranks that keep a state together, and this rank's agent if it has one."""

import contextlib
import itertools
import os
import secrets
import sys
from collections.abc import Callable
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import flatten
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, GroupByteGather, RankSync
from elastic.collectives.grpc.group import GrpcGroup, this_process
from elastic.errors import TrainingError
from elastic.net.rpc import AGENT_VARIABLE
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.monitor import progress_page
from elastic.runtime.recovery.state.rng import RngState
from elastic.snapshot.client.agent import AgentClient, NodeInfo
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.finite import FiniteChecker
from elastic.snapshot.client.replicas import ReplicaCheck
from elastic.snapshot.config import read_recovery_config, read_rescue_roots
from elastic.snapshot.metadata import (
    SnapshotId,
    TrainingProgress,
)
from elastic.snapshot.persist import rescue_folders
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir
from elastic.snapshot.persist.claim import FolderClaim


def is_kept() -> bool:
    """Whether a state has anywhere to go, or to come from."""
    if os.environ.get(AGENT_VARIABLE):
        return True
    policy = read_recovery_config(os.environ, {})
    return bool(policy.directory or policy.resume_from or policy.skip_batches)


class RecoveryContext:
    @flatten.gc_paused()
    def __init__(self, mesh: JobMesh, generation: int, timeout: float) -> None:
        """Every rank makes one, once."""
        self.rank = mesh.rank
        self.size = mesh.sizes.world_size
        self.generation = generation
        self.device = mesh.backend.device
        self.timeout = timeout
        # Its own, and on the host whatever the back end, so that a meeting waits for no device.
        self.group = GrpcGroup("recovery", range(self.size), self.rank, mesh.backend.store, timeout)
        self.ranks = GroupByteGather(self.group)
        self.replica_check = ReplicaCheck(self.group)
        self._socket_name = os.environ.get(AGENT_VARIABLE, "")
        self.agent = dial(self._socket_name) if self._socket_name else None
        self._numbers = itertools.count(1)
        self._said = set[str]()

        node = self.agent.join() if self.agent else _without_agent()
        own = node.config.directory
        self._own_id = node.agent_id
        # One rank speaks for each node.
        self._speaks = node.first_rank == self.rank
        mine: dict[str, Any] = {"id": self._own_id}
        if self._speaks:
            mine["node"] = node.to_json()
        digests = RngState(self.device).digests()
        if self.rank == 0:
            mine["digests"] = digests
            mine["script"] = _script_name()
        everyone = self.agreement("begin the loop").gather(lambda: mine)
        speakers = [NodeInfo.from_json(rank["node"]) for rank in everyone if "node" in rank]

        self.run = speakers[0].run
        self.script: str = everyone[0]["script"]
        # Of the generators that the script has seeded unlike rank 0's.
        self.own_digests = dict(digests.items() - everyone[0]["digests"].items())
        # Nodes may have been started with different flags, and must act alike.
        policies = [it.config for it in speakers]
        self.policy = next((it for it in policies if it.directory), policies[0])
        self.folder = CheckpointDir(own or self.policy.directory) if self.policy.directory else None
        # Where the state may go if there is no folder, or if that fails.
        self.rescue_folders = speakers[0].rescue_folders
        self.guard = FiniteChecker(not self.policy.keeps_non_finite)
        self.inventories = [it.inventory for it in speakers if it.inventory]
        self.peers = [inventory.agent for inventory in self.inventories]
        self._holders = speakers[0].holders
        numbers = {contact.id: node for node, contact in enumerate(self.peers)}
        self.nodes = [numbers.get(it.get("id"), 0) for it in everyone]
        # In an earlier generation, of which no node need be left.
        self.had_stepped = any(it.had_stepped for it in speakers)
        self.had_snapshot = any(it.had_snapshot for it in speakers)
        loop, step = divmod(max(it.reached for it in speakers), progress_page.STEPS_IN_A_LOOP)
        self.reached = loop, step
        # Otherwise the job has nothing to lose yet, and a folder that will not do is refused.
        self.has_trained = self.had_snapshot or any(it.parts for it in self.inventories)
        self._claim: FolderClaim | None = None

    def claim_folder(self, start: TrainingProgress) -> None:
        """Every rank calls it before a loop's first step. Raises if a live job has the folder."""
        is_first_start = not self.has_trained
        self.has_trained = True
        if self.folder is None:
            return
        is_new = self.rank == 0 and self._claim is None
        claim = FolderClaim(self.folder, start, self.say) if is_new else None
        if is_first_start:
            try:
                self.from_rank_0("begin the loop", claim.acquire if claim else lambda: None)
            except CheckpointError as error:
                raise TrainingError(str(error)) from None
        if claim:
            claim.hold()
            self._claim = claim

    @property
    def conflict(self) -> str:
        """On rank 0, why the job must leave the folder to another. Otherwise empty."""
        return str(self._claim.conflict or "") if self._claim else ""

    def memory(self) -> SnapshotCatalog:
        security = this_process().settings.security
        return SnapshotCatalog(
            self._socket_name, self._own_id, security, self.inventories, self._holders
        )

    def agreement(self, action: str) -> RankSync:
        return RankSync(self.ranks, action, DEFAULT_TIMEOUT)

    def from_rank_0(self, action: str, work: Callable[[], object]) -> Any:
        return self.agreement(action).gather(lambda: work() if self.rank == 0 else None)[0]

    def owed(self, restored: SnapshotId) -> tuple[SnapshotId, int] | None:
        """A snapshot that was wished for and may not be saved yet, if this rank is to see to it."""
        found = [
            (label.snapshot, -node, label.progress.step)
            for node, inventory in enumerate(self.inventories)
            for label in inventory.parts
            if label.to_save and label.progress.save_request and not label.is_copy
            if label.snapshot <= restored
        ]
        if not (found and self._speaks):
            return None
        name, node, step = max(found)
        return (name, step) if -node == self.nodes[self.rank] else None

    def next_name(self) -> SnapshotId:
        return SnapshotId(self.generation, next(self._numbers))

    def commit(self, name: SnapshotId, step: int, taken: float | None, to_save: bool) -> None:
        if self.agent:
            self.agent.commit(
                name, step=step, taken_at=taken, leads=self.rank == 0, to_save=to_save
            )

    def say(self, text: str) -> None:
        if self._speaks and self.agent:
            self.agent.say(text)
        elif self._speaks:
            print(f"[elastic] {text}", file=sys.stderr)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def leave_loop(self, left_in: int | None = None) -> None:
        """`left_in` is the step that a `break` or an exception has ended."""
        with contextlib.suppress(OSError):
            if self.agent:
                self.agent.end_loop(left_in)


def _without_agent() -> NodeInfo:
    config = read_recovery_config(os.environ, {})
    run = secrets.token_hex(8)
    folders = rescue_folders.of_run(read_rescue_roots(None, os.environ), _script_name(), run)
    return NodeInfo(run, config, folders)


def _script_name() -> str:
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    if spec and spec.name != "__main__":
        return rescue_folders.script_name(spec.name.removesuffix(".__main__"))
    return rescue_folders.script_name(getattr(main, "__file__", None) or "python")


def dial(agent: str) -> AgentClient:
    try:
        return AgentClient.connect(agent)
    except OSError as error:
        raise TrainingError(
            f"cannot reach this node's launcher, which keeps the snapshots: {error.strerror}. "
            f"Workers must share its network namespace; or unset {AGENT_VARIABLE}, to use only "
            "the checkpoints in ELASTIC_CHECKPOINT_DIR."
        ) from None
