from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AgentMessage(_message.Message):
    __slots__ = ("done", "refusal", "heartbeat", "join", "node_info", "version_mismatch", "get_run_identity", "run_identity", "restored", "begin_loop", "skip_to_loop", "end_loop", "get_status", "agent_status", "wait_for_release", "release", "say", "acquire_buffer", "buffer_acquired", "seal", "discard", "commit", "hand_over", "state_size", "snapshots_off", "wait_for_saves", "checkpoint_written", "subscribe", "stop_requested", "get_inventory", "inventory", "open_part", "part_opened", "read_part", "copy_part", "copy_accepted", "superseded", "save_last", "save_outcome", "save_ended", "write_share", "rescue_request", "rescue_outcome", "writer_task", "writer_result", "hold_claim")
    DONE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    NODE_INFO_FIELD_NUMBER: _ClassVar[int]
    VERSION_MISMATCH_FIELD_NUMBER: _ClassVar[int]
    GET_RUN_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    RUN_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    BEGIN_LOOP_FIELD_NUMBER: _ClassVar[int]
    SKIP_TO_LOOP_FIELD_NUMBER: _ClassVar[int]
    END_LOOP_FIELD_NUMBER: _ClassVar[int]
    GET_STATUS_FIELD_NUMBER: _ClassVar[int]
    AGENT_STATUS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_RELEASE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    SAY_FIELD_NUMBER: _ClassVar[int]
    ACQUIRE_BUFFER_FIELD_NUMBER: _ClassVar[int]
    BUFFER_ACQUIRED_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    HAND_OVER_FIELD_NUMBER: _ClassVar[int]
    STATE_SIZE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_OFF_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_SAVES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIBE_FIELD_NUMBER: _ClassVar[int]
    STOP_REQUESTED_FIELD_NUMBER: _ClassVar[int]
    GET_INVENTORY_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    OPEN_PART_FIELD_NUMBER: _ClassVar[int]
    PART_OPENED_FIELD_NUMBER: _ClassVar[int]
    READ_PART_FIELD_NUMBER: _ClassVar[int]
    COPY_PART_FIELD_NUMBER: _ClassVar[int]
    COPY_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    SAVE_LAST_FIELD_NUMBER: _ClassVar[int]
    SAVE_OUTCOME_FIELD_NUMBER: _ClassVar[int]
    SAVE_ENDED_FIELD_NUMBER: _ClassVar[int]
    WRITE_SHARE_FIELD_NUMBER: _ClassVar[int]
    RESCUE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    RESCUE_OUTCOME_FIELD_NUMBER: _ClassVar[int]
    WRITER_TASK_FIELD_NUMBER: _ClassVar[int]
    WRITER_RESULT_FIELD_NUMBER: _ClassVar[int]
    HOLD_CLAIM_FIELD_NUMBER: _ClassVar[int]
    done: Done
    refusal: Refusal
    heartbeat: Heartbeat
    join: Join
    node_info: NodeInfo
    version_mismatch: VersionMismatch
    get_run_identity: GetRunIdentity
    run_identity: RunIdentity
    restored: Restored
    begin_loop: BeginLoop
    skip_to_loop: SkipToLoop
    end_loop: EndLoop
    get_status: GetStatus
    agent_status: AgentStatus
    wait_for_release: WaitForRelease
    release: Release
    say: Say
    acquire_buffer: AcquireBuffer
    buffer_acquired: BufferAcquired
    seal: Seal
    discard: Discard
    commit: Commit
    hand_over: HandOver
    state_size: StateSize
    snapshots_off: SnapshotsOff
    wait_for_saves: WaitForSaves
    checkpoint_written: CheckpointWritten
    subscribe: Subscribe
    stop_requested: StopRequested
    get_inventory: GetInventory
    inventory: Inventory
    open_part: OpenPart
    part_opened: PartOpened
    read_part: ReadPart
    copy_part: CopyPart
    copy_accepted: CopyAccepted
    superseded: Superseded
    save_last: SaveLast
    save_outcome: SaveOutcome
    save_ended: SaveEnded
    write_share: WriteShare
    rescue_request: RescueRequest
    rescue_outcome: RescueOutcome
    writer_task: WriterTask
    writer_result: WriterResult
    hold_claim: HoldClaim
    def __init__(self, done: _Optional[_Union[Done, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., node_info: _Optional[_Union[NodeInfo, _Mapping]] = ..., version_mismatch: _Optional[_Union[VersionMismatch, _Mapping]] = ..., get_run_identity: _Optional[_Union[GetRunIdentity, _Mapping]] = ..., run_identity: _Optional[_Union[RunIdentity, _Mapping]] = ..., restored: _Optional[_Union[Restored, _Mapping]] = ..., begin_loop: _Optional[_Union[BeginLoop, _Mapping]] = ..., skip_to_loop: _Optional[_Union[SkipToLoop, _Mapping]] = ..., end_loop: _Optional[_Union[EndLoop, _Mapping]] = ..., get_status: _Optional[_Union[GetStatus, _Mapping]] = ..., agent_status: _Optional[_Union[AgentStatus, _Mapping]] = ..., wait_for_release: _Optional[_Union[WaitForRelease, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., say: _Optional[_Union[Say, _Mapping]] = ..., acquire_buffer: _Optional[_Union[AcquireBuffer, _Mapping]] = ..., buffer_acquired: _Optional[_Union[BufferAcquired, _Mapping]] = ..., seal: _Optional[_Union[Seal, _Mapping]] = ..., discard: _Optional[_Union[Discard, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., hand_over: _Optional[_Union[HandOver, _Mapping]] = ..., state_size: _Optional[_Union[StateSize, _Mapping]] = ..., snapshots_off: _Optional[_Union[SnapshotsOff, _Mapping]] = ..., wait_for_saves: _Optional[_Union[WaitForSaves, _Mapping]] = ..., checkpoint_written: _Optional[_Union[CheckpointWritten, _Mapping]] = ..., subscribe: _Optional[_Union[Subscribe, _Mapping]] = ..., stop_requested: _Optional[_Union[StopRequested, _Mapping]] = ..., get_inventory: _Optional[_Union[GetInventory, _Mapping]] = ..., inventory: _Optional[_Union[Inventory, _Mapping]] = ..., open_part: _Optional[_Union[OpenPart, _Mapping]] = ..., part_opened: _Optional[_Union[PartOpened, _Mapping]] = ..., read_part: _Optional[_Union[ReadPart, _Mapping]] = ..., copy_part: _Optional[_Union[CopyPart, _Mapping]] = ..., copy_accepted: _Optional[_Union[CopyAccepted, _Mapping]] = ..., superseded: _Optional[_Union[Superseded, _Mapping]] = ..., save_last: _Optional[_Union[SaveLast, _Mapping]] = ..., save_outcome: _Optional[_Union[SaveOutcome, _Mapping]] = ..., save_ended: _Optional[_Union[SaveEnded, _Mapping]] = ..., write_share: _Optional[_Union[WriteShare, _Mapping]] = ..., rescue_request: _Optional[_Union[RescueRequest, _Mapping]] = ..., rescue_outcome: _Optional[_Union[RescueOutcome, _Mapping]] = ..., writer_task: _Optional[_Union[WriterTask, _Mapping]] = ..., writer_result: _Optional[_Union[WriterResult, _Mapping]] = ..., hold_claim: _Optional[_Union[HoldClaim, _Mapping]] = ...) -> None: ...

class SnapshotId(_message.Message):
    __slots__ = ("generation", "number")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    generation: int
    number: int
    def __init__(self, generation: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class SnapshotStep(_message.Message):
    __slots__ = ("snapshot", "step")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    step: int
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., step: _Optional[int] = ...) -> None: ...

class AgentAddress(_message.Message):
    __slots__ = ("id", "address", "port")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    port: int
    def __init__(self, id: _Optional[str] = ..., address: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class Location(_message.Message):
    __slots__ = ("machine", "zone")
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    ZONE_FIELD_NUMBER: _ClassVar[int]
    machine: bytes
    zone: bytes
    def __init__(self, machine: _Optional[bytes] = ..., zone: _Optional[bytes] = ...) -> None: ...

class PartMetadata(_message.Message):
    __slots__ = ("snapshot", "rank", "progress", "plan_size", "under_replicated_at", "values_at", "generators_at", "size", "to_save", "is_copy", "base")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PLAN_SIZE_FIELD_NUMBER: _ClassVar[int]
    UNDER_REPLICATED_AT_FIELD_NUMBER: _ClassVar[int]
    VALUES_AT_FIELD_NUMBER: _ClassVar[int]
    GENERATORS_AT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TO_SAVE_FIELD_NUMBER: _ClassVar[int]
    IS_COPY_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    rank: int
    progress: str
    plan_size: int
    under_replicated_at: int
    values_at: int
    generators_at: int
    size: int
    to_save: bool
    is_copy: bool
    base: SnapshotId
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., rank: _Optional[int] = ..., progress: _Optional[str] = ..., plan_size: _Optional[int] = ..., under_replicated_at: _Optional[int] = ..., values_at: _Optional[int] = ..., generators_at: _Optional[int] = ..., size: _Optional[int] = ..., to_save: bool = ..., is_copy: bool = ..., base: _Optional[_Union[SnapshotId, _Mapping]] = ...) -> None: ...

class Inventory(_message.Message):
    __slots__ = ("agent", "parts", "committed", "committed_step", "is_leaving")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_STEP_FIELD_NUMBER: _ClassVar[int]
    IS_LEAVING_FIELD_NUMBER: _ClassVar[int]
    agent: AgentAddress
    parts: _containers.RepeatedCompositeFieldContainer[PartMetadata]
    committed: SnapshotId
    committed_step: int
    is_leaving: bool
    def __init__(self, agent: _Optional[_Union[AgentAddress, _Mapping]] = ..., parts: _Optional[_Iterable[_Union[PartMetadata, _Mapping]]] = ..., committed: _Optional[_Union[SnapshotId, _Mapping]] = ..., committed_step: _Optional[int] = ..., is_leaving: bool = ...) -> None: ...

class RecoveryConfig(_message.Message):
    __slots__ = ("directory", "checkpoint_steps", "checkpoint_seconds", "keep", "snapshot_steps", "replicas", "milestones", "resume_from", "skip_batches", "keeps_non_finite")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_STEPS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_STEPS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    MILESTONES_FIELD_NUMBER: _ClassVar[int]
    RESUME_FROM_FIELD_NUMBER: _ClassVar[int]
    SKIP_BATCHES_FIELD_NUMBER: _ClassVar[int]
    KEEPS_NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    directory: bytes
    checkpoint_steps: int
    checkpoint_seconds: float
    keep: int
    snapshot_steps: int
    replicas: int
    milestones: int
    resume_from: bytes
    skip_batches: str
    keeps_non_finite: bool
    def __init__(self, directory: _Optional[bytes] = ..., checkpoint_steps: _Optional[int] = ..., checkpoint_seconds: _Optional[float] = ..., keep: _Optional[int] = ..., snapshot_steps: _Optional[int] = ..., replicas: _Optional[int] = ..., milestones: _Optional[int] = ..., resume_from: _Optional[bytes] = ..., skip_batches: _Optional[str] = ..., keeps_non_finite: bool = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: bytes
    def __init__(self, reason: _Optional[bytes] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Join(_message.Message):
    __slots__ = ("protocol_version",)
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    def __init__(self, protocol_version: _Optional[int] = ...) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ("run", "config", "rescue_folders", "first_rank", "inventory", "holders", "had_stepped", "had_snapshot", "reached", "location")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    RESCUE_FOLDERS_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    HAD_STEPPED_FIELD_NUMBER: _ClassVar[int]
    HAD_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    run: str
    config: RecoveryConfig
    rescue_folders: _containers.RepeatedScalarFieldContainer[bytes]
    first_rank: int
    inventory: Inventory
    holders: _containers.RepeatedCompositeFieldContainer[AgentAddress]
    had_stepped: bool
    had_snapshot: bool
    reached: int
    location: Location
    def __init__(self, run: _Optional[str] = ..., config: _Optional[_Union[RecoveryConfig, _Mapping]] = ..., rescue_folders: _Optional[_Iterable[bytes]] = ..., first_rank: _Optional[int] = ..., inventory: _Optional[_Union[Inventory, _Mapping]] = ..., holders: _Optional[_Iterable[_Union[AgentAddress, _Mapping]]] = ..., had_stepped: bool = ..., had_snapshot: bool = ..., reached: _Optional[int] = ..., location: _Optional[_Union[Location, _Mapping]] = ...) -> None: ...

class VersionMismatch(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetRunIdentity(_message.Message):
    __slots__ = ("known_id",)
    KNOWN_ID_FIELD_NUMBER: _ClassVar[int]
    known_id: bytes
    def __init__(self, known_id: _Optional[bytes] = ...) -> None: ...

class RunIdentity(_message.Message):
    __slots__ = ("directory", "run_id", "known_id", "had_snapshot", "launch", "is_late_node", "record", "has_resume_from")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    KNOWN_ID_FIELD_NUMBER: _ClassVar[int]
    HAD_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    IS_LATE_NODE_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    HAS_RESUME_FROM_FIELD_NUMBER: _ClassVar[int]
    directory: bytes
    run_id: bytes
    known_id: bytes
    had_snapshot: bool
    launch: bytes
    is_late_node: bool
    record: bytes
    has_resume_from: bool
    def __init__(self, directory: _Optional[bytes] = ..., run_id: _Optional[bytes] = ..., known_id: _Optional[bytes] = ..., had_snapshot: bool = ..., launch: _Optional[bytes] = ..., is_late_node: bool = ..., record: _Optional[bytes] = ..., has_resume_from: bool = ...) -> None: ...

class Restored(_message.Message):
    __slots__ = ("peers", "config", "committed", "snapshot", "checkpoint", "step", "owed")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    OWED_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedCompositeFieldContainer[AgentAddress]
    config: RecoveryConfig
    committed: SnapshotStep
    snapshot: SnapshotId
    checkpoint: bytes
    step: int
    owed: SnapshotStep
    def __init__(self, peers: _Optional[_Iterable[_Union[AgentAddress, _Mapping]]] = ..., config: _Optional[_Union[RecoveryConfig, _Mapping]] = ..., committed: _Optional[_Union[SnapshotStep, _Mapping]] = ..., snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., checkpoint: _Optional[bytes] = ..., step: _Optional[int] = ..., owed: _Optional[_Union[SnapshotStep, _Mapping]] = ...) -> None: ...

class BeginLoop(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SkipToLoop(_message.Message):
    __slots__ = ("loop",)
    LOOP_FIELD_NUMBER: _ClassVar[int]
    loop: int
    def __init__(self, loop: _Optional[int] = ...) -> None: ...

class EndLoop(_message.Message):
    __slots__ = ("left_in",)
    LEFT_IN_FIELD_NUMBER: _ClassVar[int]
    left_in: int
    def __init__(self, left_in: _Optional[int] = ...) -> None: ...

class GetStatus(_message.Message):
    __slots__ = ("wait_for_replication", "step_time", "pause")
    WAIT_FOR_REPLICATION_FIELD_NUMBER: _ClassVar[int]
    STEP_TIME_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    wait_for_replication: bool
    step_time: float
    pause: float
    def __init__(self, wait_for_replication: bool = ..., step_time: _Optional[float] = ..., pause: _Optional[float] = ...) -> None: ...

class AgentStatus(_message.Message):
    __slots__ = ("stop", "leaving", "replication_pending", "replication_failed", "short_of_memory", "saving", "snapshot_cost", "failure_rate")
    STOP_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    REPLICATION_PENDING_FIELD_NUMBER: _ClassVar[int]
    REPLICATION_FAILED_FIELD_NUMBER: _ClassVar[int]
    SHORT_OF_MEMORY_FIELD_NUMBER: _ClassVar[int]
    SAVING_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_COST_FIELD_NUMBER: _ClassVar[int]
    FAILURE_RATE_FIELD_NUMBER: _ClassVar[int]
    stop: bool
    leaving: bool
    replication_pending: bool
    replication_failed: bool
    short_of_memory: bool
    saving: bool
    snapshot_cost: float
    failure_rate: float
    def __init__(self, stop: bool = ..., leaving: bool = ..., replication_pending: bool = ..., replication_failed: bool = ..., short_of_memory: bool = ..., saving: bool = ..., snapshot_cost: _Optional[float] = ..., failure_rate: _Optional[float] = ...) -> None: ...

class WaitForRelease(_message.Message):
    __slots__ = ("is_signalled", "all_leave")
    IS_SIGNALLED_FIELD_NUMBER: _ClassVar[int]
    ALL_LEAVE_FIELD_NUMBER: _ClassVar[int]
    is_signalled: bool
    all_leave: bool
    def __init__(self, is_signalled: bool = ..., all_leave: bool = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("is_released",)
    IS_RELEASED_FIELD_NUMBER: _ClassVar[int]
    is_released: bool
    def __init__(self, is_released: bool = ...) -> None: ...

class Say(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    def __init__(self, text: _Optional[bytes] = ...) -> None: ...

class Subscribe(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopRequested(_message.Message):
    __slots__ = ("leaving",)
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    leaving: bool
    def __init__(self, leaving: bool = ...) -> None: ...

class AcquireBuffer(_message.Message):
    __slots__ = ("rank", "size", "mapped", "base")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MAPPED_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    mapped: _containers.RepeatedScalarFieldContainer[int]
    base: SnapshotId
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., mapped: _Optional[_Iterable[int]] = ..., base: _Optional[_Union[SnapshotId, _Mapping]] = ...) -> None: ...

class BufferAcquired(_message.Message):
    __slots__ = ("number", "kept")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    number: int
    kept: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., kept: _Optional[_Iterable[int]] = ...) -> None: ...

class Seal(_message.Message):
    __slots__ = ("part", "receivers")
    PART_FIELD_NUMBER: _ClassVar[int]
    RECEIVERS_FIELD_NUMBER: _ClassVar[int]
    part: PartMetadata
    receivers: _containers.RepeatedCompositeFieldContainer[AgentAddress]
    def __init__(self, part: _Optional[_Union[PartMetadata, _Mapping]] = ..., receivers: _Optional[_Iterable[_Union[AgentAddress, _Mapping]]] = ...) -> None: ...

class Discard(_message.Message):
    __slots__ = ("rank",)
    RANK_FIELD_NUMBER: _ClassVar[int]
    rank: int
    def __init__(self, rank: _Optional[int] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("snapshot", "step", "taken_at", "leads", "to_save")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TAKEN_AT_FIELD_NUMBER: _ClassVar[int]
    LEADS_FIELD_NUMBER: _ClassVar[int]
    TO_SAVE_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    step: int
    taken_at: float
    leads: bool
    to_save: bool
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., step: _Optional[int] = ..., taken_at: _Optional[float] = ..., leads: bool = ..., to_save: bool = ...) -> None: ...

class HandOver(_message.Message):
    __slots__ = ("rank", "snapshots", "receiver")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    rank: int
    snapshots: _containers.RepeatedCompositeFieldContainer[SnapshotId]
    receiver: AgentAddress
    def __init__(self, rank: _Optional[int] = ..., snapshots: _Optional[_Iterable[_Union[SnapshotId, _Mapping]]] = ..., receiver: _Optional[_Union[AgentAddress, _Mapping]] = ...) -> None: ...

class StateSize(_message.Message):
    __slots__ = ("state_bytes", "nodes")
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    state_bytes: int
    nodes: int
    def __init__(self, state_bytes: _Optional[int] = ..., nodes: _Optional[int] = ...) -> None: ...

class SnapshotsOff(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WaitForSaves(_message.Message):
    __slots__ = ("timeout",)
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    timeout: float
    def __init__(self, timeout: _Optional[float] = ...) -> None: ...

class CheckpointWritten(_message.Message):
    __slots__ = ("step", "path")
    STEP_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    step: int
    path: bytes
    def __init__(self, step: _Optional[int] = ..., path: _Optional[bytes] = ...) -> None: ...

class GetInventory(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenPart(_message.Message):
    __slots__ = ("snapshot", "rank")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    rank: int
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., rank: _Optional[int] = ...) -> None: ...

class PartOpened(_message.Message):
    __slots__ = ("is_here",)
    IS_HERE_FIELD_NUMBER: _ClassVar[int]
    is_here: bool
    def __init__(self, is_here: bool = ...) -> None: ...

class ReadPart(_message.Message):
    __slots__ = ("snapshot", "rank", "start", "size")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    rank: int
    start: int
    size: int
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., rank: _Optional[int] = ..., start: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class CopyPart(_message.Message):
    __slots__ = ("part", "committed")
    PART_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    part: PartMetadata
    committed: SnapshotStep
    def __init__(self, part: _Optional[_Union[PartMetadata, _Mapping]] = ..., committed: _Optional[_Union[SnapshotStep, _Mapping]] = ...) -> None: ...

class CopyAccepted(_message.Message):
    __slots__ = ("has_memory",)
    HAS_MEMORY_FIELD_NUMBER: _ClassVar[int]
    has_memory: bool
    def __init__(self, has_memory: bool = ...) -> None: ...

class Superseded(_message.Message):
    __slots__ = ("committed",)
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    committed: SnapshotStep
    def __init__(self, committed: _Optional[_Union[SnapshotStep, _Mapping]] = ...) -> None: ...

class SaveLast(_message.Message):
    __slots__ = ("snapshot",)
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ...) -> None: ...

class SaveOutcome(_message.Message):
    __slots__ = ("error",)
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: bytes
    def __init__(self, error: _Optional[bytes] = ...) -> None: ...

class SaveEnded(_message.Message):
    __slots__ = ("snapshot", "is_stored", "seconds")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    IS_STORED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    is_stored: bool
    seconds: float
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., is_stored: bool = ..., seconds: _Optional[float] = ...) -> None: ...

class WriteShare(_message.Message):
    __slots__ = ("snapshot", "ranks", "target", "token", "is_staged", "inventories")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    IS_STAGED_FIELD_NUMBER: _ClassVar[int]
    INVENTORIES_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    ranks: _containers.RepeatedScalarFieldContainer[int]
    target: bytes
    token: str
    is_staged: bool
    inventories: _containers.RepeatedCompositeFieldContainer[Inventory]
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., ranks: _Optional[_Iterable[int]] = ..., target: _Optional[bytes] = ..., token: _Optional[str] = ..., is_staged: bool = ..., inventories: _Optional[_Iterable[_Union[Inventory, _Mapping]]] = ...) -> None: ...

class RescueRequest(_message.Message):
    __slots__ = ("snapshot", "asker", "is_over", "errors")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    ASKER_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    snapshot: SnapshotId
    asker: str
    is_over: bool
    errors: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., asker: _Optional[str] = ..., is_over: bool = ..., errors: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Rescue(_message.Message):
    __slots__ = ("step", "path", "host")
    STEP_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    step: int
    path: bytes
    host: bytes
    def __init__(self, step: _Optional[int] = ..., path: _Optional[bytes] = ..., host: _Optional[bytes] = ...) -> None: ...

class RescueOutcome(_message.Message):
    __slots__ = ("tried", "latest", "error")
    TRIED_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    tried: SnapshotId
    latest: Rescue
    error: bytes
    def __init__(self, tried: _Optional[_Union[SnapshotId, _Mapping]] = ..., latest: _Optional[_Union[Rescue, _Mapping]] = ..., error: _Optional[bytes] = ...) -> None: ...

class WriterTask(_message.Message):
    __slots__ = ("agent_socket", "security", "directory", "keep", "is_private", "snapshot", "share", "rescue")
    AGENT_SOCKET_FIELD_NUMBER: _ClassVar[int]
    SECURITY_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    IS_PRIVATE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    RESCUE_FIELD_NUMBER: _ClassVar[int]
    agent_socket: str
    security: bytes
    directory: bytes
    keep: int
    is_private: bool
    snapshot: SnapshotId
    share: WriteShare
    rescue: RescueTerms
    def __init__(self, agent_socket: _Optional[str] = ..., security: _Optional[bytes] = ..., directory: _Optional[bytes] = ..., keep: _Optional[int] = ..., is_private: bool = ..., snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., share: _Optional[_Union[WriteShare, _Mapping]] = ..., rescue: _Optional[_Union[RescueTerms, _Mapping]] = ...) -> None: ...

class RescueTerms(_message.Message):
    __slots__ = ("folders", "is_over", "time_left", "run_id")
    FOLDERS_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_FIELD_NUMBER: _ClassVar[int]
    TIME_LEFT_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    folders: _containers.RepeatedScalarFieldContainer[bytes]
    is_over: bool
    time_left: float
    run_id: bytes
    def __init__(self, folders: _Optional[_Iterable[bytes]] = ..., is_over: bool = ..., time_left: _Optional[float] = ..., run_id: _Optional[bytes] = ...) -> None: ...

class RankFile(_message.Message):
    __slots__ = ("rank", "size", "checksum")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    checksum: str
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., checksum: _Optional[str] = ...) -> None: ...

class WriterResult(_message.Message):
    __slots__ = ("error", "has_stalled", "written", "files", "is_rescue_needless", "leaving_agents")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    HAS_STALLED_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    IS_RESCUE_NEEDLESS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_AGENTS_FIELD_NUMBER: _ClassVar[int]
    error: bytes
    has_stalled: bool
    written: CheckpointWritten
    files: _containers.RepeatedCompositeFieldContainer[RankFile]
    is_rescue_needless: bool
    leaving_agents: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, error: _Optional[bytes] = ..., has_stalled: bool = ..., written: _Optional[_Union[CheckpointWritten, _Mapping]] = ..., files: _Optional[_Iterable[_Union[RankFile, _Mapping]]] = ..., is_rescue_needless: bool = ..., leaving_agents: _Optional[_Iterable[str]] = ...) -> None: ...

class HoldClaim(_message.Message):
    __slots__ = ("directory", "run")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    directory: bytes
    run: str
    def __init__(self, directory: _Optional[bytes] = ..., run: _Optional[str] = ...) -> None: ...
