"""What one generation's ranks know of the job, their means to agree, and this rank's agent."""

import itertools
import logging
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
from elastic.snapshot.client.agent import AgentClient
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.finite import FiniteChecker
from elastic.snapshot.client.replicas import ReplicaCheck
from elastic.snapshot.config import read_recovery_config, read_rescue_roots
from elastic.snapshot.metadata import SnapshotId, TrainingProgress
from elastic.snapshot.persist import rescue_folders
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir
from elastic.snapshot.persist.claim import FolderClaim
from elastic.snapshot.protocol.messages import NodeInfo

log = logging.getLogger(__name__)


def can_keep_state() -> bool:
    """Returns whether a state has anywhere to go, or to come from."""
    if os.environ.get(AGENT_VARIABLE):
        return True
    config = read_recovery_config(os.environ, {})
    return bool(config.directory or config.resume_from or config.skip_batches)


class RecoveryContext:
    """Every rank makes one together with the others, for each generation that it is part of."""

    @flatten.gc_paused()
    def __init__(self, mesh: JobMesh, generation: int, timeout: float) -> None:
        self.rank = mesh.rank
        self.size = mesh.sizes.world_size
        self.generation = generation
        self.timeout = timeout
        self.device = mesh.backend.device
        self.store = mesh.backend.store
        # Its own, and on the host whatever the back end, so that a sync waits for no device.
        self.group = GrpcGroup("recovery", range(self.size), self.rank, self.store, timeout)
        self.byte_gather = GroupByteGather(self.group)
        self.replica_check = ReplicaCheck(self.group)
        self._socket_name = os.environ.get(AGENT_VARIABLE, "")
        self.agent = connect_to_agent(self._socket_name) if self._socket_name else None
        self._snapshot_numbers = itertools.count(1)
        self._said: set[str] = set()
        self._claim: FolderClaim | None = None

        own_node = self.agent.join() if self.agent else _without_agent()
        self._agent_id = own_node.agent_id
        # One rank speaks for each node.
        self._is_first_on_node = own_node.first_rank == self.rank
        digests = RngState(self.device).digests()
        reports = self._exchange_reports(own_node, digests)
        nodes = [NodeInfo.from_json(report["node"]) for report in reports if "node" in report]

        # Names the launch.
        self.run = nodes[0].run
        self.script: str = reports[0]["script"]
        # Of the generators that the script has seeded unlike rank 0's.
        self.own_digests = dict(digests.items() - reports[0]["digests"].items())

        # Nodes may have been started with different flags, and must act alike.
        self.config = next(
            (node.config for node in nodes if node.config.directory), nodes[0].config
        )
        directory = own_node.config.directory or self.config.directory
        self.folder = CheckpointDir(directory) if directory else None
        # Where the state may go if there is no folder, or if that fails.
        self.rescue_folders = nodes[0].rescue_folders
        self.finite_checker = FiniteChecker(not self.config.keeps_non_finite)

        self._inventories = [node.inventory for node in nodes if node.inventory]
        self._holders = nodes[0].holders
        self.peers = [inventory.agent for inventory in self._inventories]
        self.locations = [node.location for node in nodes if node.inventory]
        node_of_agent = {peer.id: node for node, peer in enumerate(self.peers)}
        self.node_of_rank = [node_of_agent.get(report["id"], 0) for report in reports]

        # In an earlier generation, of which no node need be left.
        self.had_stepped = any(node.had_stepped for node in nodes)
        self.had_snapshot = any(node.had_snapshot for node in nodes)
        # The furthest loop and step so far.
        self.reached = divmod(max(node.reached for node in nodes), progress_page.STEPS_IN_A_LOOP)
        # Otherwise the job has nothing to lose yet, and a folder that will not do is refused.
        self.has_trained = self.had_snapshot or any(each.parts for each in self._inventories)

    def _exchange_reports(self, node: NodeInfo, digests: dict[str, int]) -> list[dict[str, Any]]:
        """Gathers what each rank knows. What a node's ranks have in common is sent once."""
        report: dict[str, Any] = {"id": node.agent_id}
        if self._is_first_on_node:
            report["node"] = node.to_json()
        if self.rank == 0:
            report["digests"] = digests
            report["script"] = _script_name()
        return self.rank_sync("begin the loop").gather(lambda: report)

    # Among the ranks

    def rank_sync(self, action: str) -> RankSync:
        """Returns a means to gather from all ranks. Its errors say that they tried to `action`."""
        return RankSync(self.byte_gather, action, DEFAULT_TIMEOUT)

    def from_rank_0(self, action: str, work: Callable[[], object]) -> Any:
        """Runs `work` on rank 0, and gives all ranks its result, through JSON, or its error."""
        each = self.rank_sync(action).gather(lambda: work() if self.rank == 0 else None)
        return each[0]

    # --checkpoint-dir

    def claim_folder(self, start: TrainingProgress) -> None:
        """Claims it before a loop's first step, unless a live job has it. All ranks call it."""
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
    def folder_conflict(self) -> str:
        """On rank 0, why the job must leave the folder to another. Otherwise empty."""
        return str(self._claim.conflict or "") if self._claim else ""

    # Snapshots

    def snapshot_catalog(self) -> SnapshotCatalog:
        """Returns a reader of what the agents held when this generation began."""
        security = this_process().settings.security
        return SnapshotCatalog(
            self._socket_name, self._agent_id, security, self._inventories, self._holders
        )

    def owed_checkpoint(self, restored: SnapshotId) -> tuple[SnapshotId, int] | None:
        """Returns a requested snapshot that may not be saved yet, and its step.

        Only one rank gets it: the first of the first node that has a part of it.
        """
        owed = [
            (node, part)
            for node, inventory in enumerate(self._inventories)
            for part in inventory.parts
            if part.to_save and part.progress.save_request and not part.is_copy
            if part.snapshot <= restored
        ]
        if not (owed and self._is_first_on_node):
            return None
        # Of equal ones, `max` returns the first.
        node, part = max(owed, key=lambda found: found[1].snapshot)
        if node != self.node_of_rank[self.rank]:
            return None
        return part.snapshot, part.progress.step

    def next_snapshot_id(self) -> SnapshotId:
        return SnapshotId(self.generation, next(self._snapshot_numbers))

    def commit(
        self, snapshot: SnapshotId, *, step: int, taken_at: float | None, to_save: bool
    ) -> None:
        """Tells the agent, if there is one, that a snapshot is whole."""
        if self.agent:
            self.agent.commit(
                snapshot, step=step, taken_at=taken_at, leads=self.rank == 0, to_save=to_save
            )

    def leave_loop(self, left_in: int | None = None) -> None:
        """Tells the agent that a loop is over, in the middle of step `left_in` if that is given."""
        if self.agent is None:
            return
        try:
            self.agent.end_loop(left_in)
        except OSError as error:
            log.debug("the agent is gone: %s", error)

    # The user

    def say(self, text: str) -> None:
        """Prints a line on each node. All ranks may call it."""
        if not self._is_first_on_node:
            return
        if self.agent:
            self.agent.say(text)
        else:
            print(f"[elastic] {text}", file=sys.stderr)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)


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


def connect_to_agent(socket_name: str) -> AgentClient:
    """Connects to this node's agent, or raises an error that says what to do."""
    try:
        return AgentClient.connect(socket_name)
    except OSError as error:
        raise TrainingError(
            f"cannot reach this node's launcher, which keeps the snapshots: {error.strerror}. "
            f"Workers must share its network namespace; or unset {AGENT_VARIABLE}, to use only "
            "the checkpoints in ELASTIC_CHECKPOINT_DIR."
        ) from None
