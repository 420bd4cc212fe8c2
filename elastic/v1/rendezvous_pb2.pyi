from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NodeFault(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NODE_FAULT_UNSPECIFIED: _ClassVar[NodeFault]
    NODE_FAULT_DEVICE: _ClassVar[NodeFault]
    NODE_FAULT_MISMATCH: _ClassVar[NodeFault]

class Urgency(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    URGENCY_UNSPECIFIED: _ClassVar[Urgency]
    URGENCY_PLANNED: _ClassVar[Urgency]
    URGENCY_BROKEN: _ClassVar[Urgency]

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_FINISHED: _ClassVar[Outcome]
    OUTCOME_FAILED: _ClassVar[Outcome]
    OUTCOME_STOPPED: _ClassVar[Outcome]

class ExitProgress(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EXIT_PROGRESS_UNSPECIFIED: _ClassVar[ExitProgress]
    EXIT_PROGRESS_RUNNING: _ClassVar[ExitProgress]
    EXIT_PROGRESS_SOME_SUCCEEDED: _ClassVar[ExitProgress]
    EXIT_PROGRESS_ALL_SUCCEEDED: _ClassVar[ExitProgress]

class JobEventKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JOB_EVENT_KIND_UNSPECIFIED: _ClassVar[JobEventKind]
    JOB_EVENT_KIND_JOIN: _ClassVar[JobEventKind]
    JOB_EVENT_KIND_LEAVE: _ClassVar[JobEventKind]
    JOB_EVENT_KIND_FAILURE: _ClassVar[JobEventKind]
    JOB_EVENT_KIND_GENERATION: _ClassVar[JobEventKind]
    JOB_EVENT_KIND_SET_ASIDE: _ClassVar[JobEventKind]
    JOB_EVENT_KIND_STRAGGLER: _ClassVar[JobEventKind]
    JOB_EVENT_KIND_SIZE_GIVEN_UP: _ClassVar[JobEventKind]
NODE_FAULT_UNSPECIFIED: NodeFault
NODE_FAULT_DEVICE: NodeFault
NODE_FAULT_MISMATCH: NodeFault
URGENCY_UNSPECIFIED: Urgency
URGENCY_PLANNED: Urgency
URGENCY_BROKEN: Urgency
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_FINISHED: Outcome
OUTCOME_FAILED: Outcome
OUTCOME_STOPPED: Outcome
EXIT_PROGRESS_UNSPECIFIED: ExitProgress
EXIT_PROGRESS_RUNNING: ExitProgress
EXIT_PROGRESS_SOME_SUCCEEDED: ExitProgress
EXIT_PROGRESS_ALL_SUCCEEDED: ExitProgress
JOB_EVENT_KIND_UNSPECIFIED: JobEventKind
JOB_EVENT_KIND_JOIN: JobEventKind
JOB_EVENT_KIND_LEAVE: JobEventKind
JOB_EVENT_KIND_FAILURE: JobEventKind
JOB_EVENT_KIND_GENERATION: JobEventKind
JOB_EVENT_KIND_SET_ASIDE: JobEventKind
JOB_EVENT_KIND_STRAGGLER: JobEventKind
JOB_EVENT_KIND_SIZE_GIVEN_UP: JobEventKind

class FromNode(_message.Message):
    __slots__ = ("hello", "status", "heartbeat")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    status: Status
    heartbeat: Heartbeat
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ...) -> None: ...

class ToNode(_message.Message):
    __slots__ = ("directive", "event", "rejection", "heartbeat", "reconnect")
    DIRECTIVE_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    REJECTION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    RECONNECT_FIELD_NUMBER: _ClassVar[int]
    directive: Directive
    event: JobEvent
    rejection: Rejection
    heartbeat: Heartbeat
    reconnect: Reconnect
    def __init__(self, directive: _Optional[_Union[Directive, _Mapping]] = ..., event: _Optional[_Union[JobEvent, _Mapping]] = ..., rejection: _Optional[_Union[Rejection, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., reconnect: _Optional[_Union[Reconnect, _Mapping]] = ...) -> None: ...

class JobSpec(_message.Message):
    __slots__ = ("min_nodes", "max_nodes", "mesh", "max_restarts", "grow_interval", "last_call_timeout", "heartbeat_timeout", "grace_period", "healthy_period", "set_aside_after", "node_counts")
    MIN_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    MAX_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    GROW_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    LAST_CALL_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    GRACE_PERIOD_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_PERIOD_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_AFTER_FIELD_NUMBER: _ClassVar[int]
    NODE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    min_nodes: int
    max_nodes: int
    mesh: str
    max_restarts: int
    grow_interval: float
    last_call_timeout: float
    heartbeat_timeout: float
    grace_period: float
    healthy_period: float
    set_aside_after: int
    node_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, min_nodes: _Optional[int] = ..., max_nodes: _Optional[int] = ..., mesh: _Optional[str] = ..., max_restarts: _Optional[int] = ..., grow_interval: _Optional[float] = ..., last_call_timeout: _Optional[float] = ..., heartbeat_timeout: _Optional[float] = ..., grace_period: _Optional[float] = ..., healthy_period: _Optional[float] = ..., set_aside_after: _Optional[int] = ..., node_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ("id", "name", "workers", "address", "endpoint_address", "role", "node_rank", "node_rank_is_exclusive", "wants_events", "arguments", "peer_port", "has_witness")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NODE_RANK_FIELD_NUMBER: _ClassVar[int]
    NODE_RANK_IS_EXCLUSIVE_FIELD_NUMBER: _ClassVar[int]
    WANTS_EVENTS_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    PEER_PORT_FIELD_NUMBER: _ClassVar[int]
    HAS_WITNESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    workers: int
    address: str
    endpoint_address: str
    role: str
    node_rank: int
    node_rank_is_exclusive: bool
    wants_events: bool
    arguments: str
    peer_port: int
    has_witness: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., workers: _Optional[int] = ..., address: _Optional[str] = ..., endpoint_address: _Optional[str] = ..., role: _Optional[str] = ..., node_rank: _Optional[int] = ..., node_rank_is_exclusive: bool = ..., wants_events: bool = ..., arguments: _Optional[str] = ..., peer_port: _Optional[int] = ..., has_witness: bool = ...) -> None: ...

class StoreAddress(_message.Message):
    __slots__ = ("address", "port", "served")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    address: str
    port: int
    served: bool
    def __init__(self, address: _Optional[str] = ..., port: _Optional[int] = ..., served: bool = ...) -> None: ...

class Generation(_message.Message):
    __slots__ = ("number", "ticket", "nodes", "world_size", "mesh", "store", "restart_count", "reason", "relaunched_at")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    RESTART_COUNT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    RELAUNCHED_AT_FIELD_NUMBER: _ClassVar[int]
    number: int
    ticket: str
    nodes: int
    world_size: int
    mesh: str
    store: StoreAddress
    restart_count: int
    reason: str
    relaunched_at: int
    def __init__(self, number: _Optional[int] = ..., ticket: _Optional[str] = ..., nodes: _Optional[int] = ..., world_size: _Optional[int] = ..., mesh: _Optional[str] = ..., store: _Optional[_Union[StoreAddress, _Mapping]] = ..., restart_count: _Optional[int] = ..., reason: _Optional[str] = ..., relaunched_at: _Optional[int] = ...) -> None: ...

class NodeAssignment(_message.Message):
    __slots__ = ("group_rank", "first_rank", "role_first_rank", "role_world_size", "address", "newcomer")
    GROUP_RANK_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    ROLE_WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NEWCOMER_FIELD_NUMBER: _ClassVar[int]
    group_rank: int
    first_rank: int
    role_first_rank: int
    role_world_size: int
    address: str
    newcomer: bool
    def __init__(self, group_rank: _Optional[int] = ..., first_rank: _Optional[int] = ..., role_first_rank: _Optional[int] = ..., role_world_size: _Optional[int] = ..., address: _Optional[str] = ..., newcomer: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("node", "rank", "local_rank", "pid", "exit_code", "out_of_memory", "traceback", "time", "secondary", "hang", "lasting", "asks_restart", "state_lost", "node_fault")
    NODE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANK_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_MEMORY_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    HANG_FIELD_NUMBER: _ClassVar[int]
    LASTING_FIELD_NUMBER: _ClassVar[int]
    ASKS_RESTART_FIELD_NUMBER: _ClassVar[int]
    STATE_LOST_FIELD_NUMBER: _ClassVar[int]
    NODE_FAULT_FIELD_NUMBER: _ClassVar[int]
    node: str
    rank: int
    local_rank: int
    pid: int
    exit_code: int
    out_of_memory: bool
    traceback: str
    time: float
    secondary: bool
    hang: str
    lasting: bool
    asks_restart: bool
    state_lost: bool
    node_fault: NodeFault
    def __init__(self, node: _Optional[str] = ..., rank: _Optional[int] = ..., local_rank: _Optional[int] = ..., pid: _Optional[int] = ..., exit_code: _Optional[int] = ..., out_of_memory: bool = ..., traceback: _Optional[str] = ..., time: _Optional[float] = ..., secondary: bool = ..., hang: _Optional[str] = ..., lasting: bool = ..., asks_restart: bool = ..., state_lost: bool = ..., node_fault: _Optional[_Union[NodeFault, str]] = ...) -> None: ...

class Halt(_message.Message):
    __slots__ = ("reason", "urgency", "blameless")
    REASON_FIELD_NUMBER: _ClassVar[int]
    URGENCY_FIELD_NUMBER: _ClassVar[int]
    BLAMELESS_FIELD_NUMBER: _ClassVar[int]
    reason: str
    urgency: Urgency
    blameless: bool
    def __init__(self, reason: _Optional[str] = ..., urgency: _Optional[_Union[Urgency, str]] = ..., blameless: bool = ...) -> None: ...

class Size(_message.Message):
    __slots__ = ("min_nodes", "max_nodes", "node_counts")
    MIN_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    NODE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    min_nodes: int
    max_nodes: int
    node_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, min_nodes: _Optional[int] = ..., max_nodes: _Optional[int] = ..., node_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class FailedSize(_message.Message):
    __slots__ = ("min_workers", "max_workers", "suspects", "reason")
    MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
    MAX_WORKERS_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    min_workers: int
    max_workers: int
    suspects: _containers.RepeatedScalarFieldContainer[str]
    reason: str
    def __init__(self, min_workers: _Optional[int] = ..., max_workers: _Optional[int] = ..., suspects: _Optional[_Iterable[str]] = ..., reason: _Optional[str] = ...) -> None: ...

class SizeHistory(_message.Message):
    __slots__ = ("healthy_nodes", "healthy_workers", "last_workers", "trial_workers", "trial_failures", "trial_restarts", "given_up", "given_up_in_a_row", "trained_workers")
    HEALTHY_NODES_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_WORKERS_FIELD_NUMBER: _ClassVar[int]
    LAST_WORKERS_FIELD_NUMBER: _ClassVar[int]
    TRIAL_WORKERS_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FAILURES_FIELD_NUMBER: _ClassVar[int]
    TRIAL_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    GIVEN_UP_FIELD_NUMBER: _ClassVar[int]
    GIVEN_UP_IN_A_ROW_FIELD_NUMBER: _ClassVar[int]
    TRAINED_WORKERS_FIELD_NUMBER: _ClassVar[int]
    healthy_nodes: int
    healthy_workers: int
    last_workers: int
    trial_workers: int
    trial_failures: int
    trial_restarts: int
    given_up: _containers.RepeatedCompositeFieldContainer[FailedSize]
    given_up_in_a_row: int
    trained_workers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, healthy_nodes: _Optional[int] = ..., healthy_workers: _Optional[int] = ..., last_workers: _Optional[int] = ..., trial_workers: _Optional[int] = ..., trial_failures: _Optional[int] = ..., trial_restarts: _Optional[int] = ..., given_up: _Optional[_Iterable[_Union[FailedSize, _Mapping]]] = ..., given_up_in_a_row: _Optional[int] = ..., trained_workers: _Optional[_Iterable[int]] = ...) -> None: ...

class QuarantineEntry(_message.Message):
    __slots__ = ("node_id", "reason", "ticket", "fault")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    reason: str
    ticket: str
    fault: NodeFault
    def __init__(self, node_id: _Optional[str] = ..., reason: _Optional[str] = ..., ticket: _Optional[str] = ..., fault: _Optional[_Union[NodeFault, str]] = ...) -> None: ...

class Quarantine(_message.Message):
    __slots__ = ("node_id", "strikes", "set_aside")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    STRIKES_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    strikes: int
    set_aside: _containers.RepeatedCompositeFieldContainer[QuarantineEntry]
    def __init__(self, node_id: _Optional[str] = ..., strikes: _Optional[int] = ..., set_aside: _Optional[_Iterable[_Union[QuarantineEntry, _Mapping]]] = ...) -> None: ...

class GoodputTotals(_message.Message):
    __slots__ = ("began", "step", "kept", "step_time")
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    STEP_TIME_FIELD_NUMBER: _ClassVar[int]
    began: float
    step: int
    kept: float
    step_time: float
    def __init__(self, began: _Optional[float] = ..., step: _Optional[int] = ..., kept: _Optional[float] = ..., step_time: _Optional[float] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("id", "name", "address", "port", "group_rank")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    GROUP_RANK_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    address: str
    port: int
    group_rank: int
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., address: _Optional[str] = ..., port: _Optional[int] = ..., group_rank: _Optional[int] = ...) -> None: ...

class VoterSet(_message.Message):
    __slots__ = ("number", "ticket", "voters", "started", "gone", "alternates", "alternates_version")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    VOTERS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    ALTERNATES_FIELD_NUMBER: _ClassVar[int]
    ALTERNATES_VERSION_FIELD_NUMBER: _ClassVar[int]
    number: int
    ticket: str
    voters: _containers.RepeatedCompositeFieldContainer[Peer]
    started: bool
    gone: _containers.RepeatedScalarFieldContainer[str]
    alternates: _containers.RepeatedCompositeFieldContainer[Peer]
    alternates_version: int
    def __init__(self, number: _Optional[int] = ..., ticket: _Optional[str] = ..., voters: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., started: bool = ..., gone: _Optional[_Iterable[str]] = ..., alternates: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., alternates_version: _Optional[int] = ...) -> None: ...

class JobState(_message.Message):
    __slots__ = ("run", "version", "generation", "halt", "settled", "outcome", "restarts_spent", "healthy_seconds", "host_id", "host_name", "host_seat", "gone_seats", "finished_seats", "some_stopped", "coordinator", "suspects", "resized", "stop_ordered", "short_of_nodes", "last_unfinished_seat", "tally", "has_snapshot", "sizes", "retry_waited", "voter_sets", "spares")
    RUN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    HALT_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_SPENT_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    HOST_NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_SEAT_FIELD_NUMBER: _ClassVar[int]
    GONE_SEATS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_SEATS_FIELD_NUMBER: _ClassVar[int]
    SOME_STOPPED_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    RESIZED_FIELD_NUMBER: _ClassVar[int]
    STOP_ORDERED_FIELD_NUMBER: _ClassVar[int]
    SHORT_OF_NODES_FIELD_NUMBER: _ClassVar[int]
    LAST_UNFINISHED_SEAT_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    HAS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    RETRY_WAITED_FIELD_NUMBER: _ClassVar[int]
    VOTER_SETS_FIELD_NUMBER: _ClassVar[int]
    SPARES_FIELD_NUMBER: _ClassVar[int]
    run: str
    version: int
    generation: Generation
    halt: Halt
    settled: bool
    outcome: Outcome
    restarts_spent: int
    healthy_seconds: float
    host_id: str
    host_name: str
    host_seat: int
    gone_seats: _containers.RepeatedScalarFieldContainer[int]
    finished_seats: _containers.RepeatedScalarFieldContainer[int]
    some_stopped: bool
    coordinator: str
    suspects: Quarantine
    resized: Size
    stop_ordered: bool
    short_of_nodes: bool
    last_unfinished_seat: int
    tally: GoodputTotals
    has_snapshot: bool
    sizes: SizeHistory
    retry_waited: int
    voter_sets: _containers.RepeatedCompositeFieldContainer[VoterSet]
    spares: _containers.RepeatedCompositeFieldContainer[Peer]
    def __init__(self, run: _Optional[str] = ..., version: _Optional[int] = ..., generation: _Optional[_Union[Generation, _Mapping]] = ..., halt: _Optional[_Union[Halt, _Mapping]] = ..., settled: bool = ..., outcome: _Optional[_Union[Outcome, str]] = ..., restarts_spent: _Optional[int] = ..., healthy_seconds: _Optional[float] = ..., host_id: _Optional[str] = ..., host_name: _Optional[str] = ..., host_seat: _Optional[int] = ..., gone_seats: _Optional[_Iterable[int]] = ..., finished_seats: _Optional[_Iterable[int]] = ..., some_stopped: bool = ..., coordinator: _Optional[str] = ..., suspects: _Optional[_Union[Quarantine, _Mapping]] = ..., resized: _Optional[_Union[Size, _Mapping]] = ..., stop_ordered: bool = ..., short_of_nodes: bool = ..., last_unfinished_seat: _Optional[int] = ..., tally: _Optional[_Union[GoodputTotals, _Mapping]] = ..., has_snapshot: bool = ..., sizes: _Optional[_Union[SizeHistory, _Mapping]] = ..., retry_waited: _Optional[int] = ..., voter_sets: _Optional[_Iterable[_Union[VoterSet, _Mapping]]] = ..., spares: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ...) -> None: ...

class Proposal(_message.Message):
    __slots__ = ("number", "ticket", "assignment")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    number: int
    ticket: str
    assignment: NodeAssignment
    def __init__(self, number: _Optional[int] = ..., ticket: _Optional[str] = ..., assignment: _Optional[_Union[NodeAssignment, _Mapping]] = ...) -> None: ...

class ProposalAck(_message.Message):
    __slots__ = ("number", "ticket", "assignment", "store", "first_port")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    FIRST_PORT_FIELD_NUMBER: _ClassVar[int]
    number: int
    ticket: str
    assignment: NodeAssignment
    store: StoreAddress
    first_port: int
    def __init__(self, number: _Optional[int] = ..., ticket: _Optional[str] = ..., assignment: _Optional[_Union[NodeAssignment, _Mapping]] = ..., store: _Optional[_Union[StoreAddress, _Mapping]] = ..., first_port: _Optional[int] = ...) -> None: ...

class Ballot(_message.Message):
    __slots__ = ("ticket", "asks_witness", "outvoted_in", "lost_members")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ASKS_WITNESS_FIELD_NUMBER: _ClassVar[int]
    OUTVOTED_IN_FIELD_NUMBER: _ClassVar[int]
    LOST_MEMBERS_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    asks_witness: bool
    outvoted_in: _containers.RepeatedScalarFieldContainer[str]
    lost_members: int
    def __init__(self, ticket: _Optional[str] = ..., asks_witness: bool = ..., outvoted_in: _Optional[_Iterable[str]] = ..., lost_members: _Optional[int] = ...) -> None: ...

class Vote(_message.Message):
    __slots__ = ("ticket", "refusal")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    refusal: str
    def __init__(self, ticket: _Optional[str] = ..., refusal: _Optional[str] = ...) -> None: ...

class WorkerGroupStatus(_message.Message):
    __slots__ = ("ticket", "assignment", "progress", "failures", "stopped")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    assignment: NodeAssignment
    progress: ExitProgress
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    stopped: bool
    def __init__(self, ticket: _Optional[str] = ..., assignment: _Optional[_Union[NodeAssignment, _Mapping]] = ..., progress: _Optional[_Union[ExitProgress, str]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., stopped: bool = ...) -> None: ...

class SnapshotHolder(_message.Message):
    __slots__ = ("id", "address", "port")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    port: int
    def __init__(self, id: _Optional[str] = ..., address: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("warm", "leaving", "ack", "worker_group", "cleared", "unhealthy", "has_snapshot", "holder", "vote", "voter_sets", "has_taken_part")
    WARM_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    WORKER_GROUP_FIELD_NUMBER: _ClassVar[int]
    CLEARED_FIELD_NUMBER: _ClassVar[int]
    UNHEALTHY_FIELD_NUMBER: _ClassVar[int]
    HAS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    VOTER_SETS_FIELD_NUMBER: _ClassVar[int]
    HAS_TAKEN_PART_FIELD_NUMBER: _ClassVar[int]
    warm: bool
    leaving: str
    ack: ProposalAck
    worker_group: WorkerGroupStatus
    cleared: str
    unhealthy: str
    has_snapshot: bool
    holder: SnapshotHolder
    vote: Vote
    voter_sets: _containers.RepeatedCompositeFieldContainer[VoterSet]
    has_taken_part: bool
    def __init__(self, warm: bool = ..., leaving: _Optional[str] = ..., ack: _Optional[_Union[ProposalAck, _Mapping]] = ..., worker_group: _Optional[_Union[WorkerGroupStatus, _Mapping]] = ..., cleared: _Optional[str] = ..., unhealthy: _Optional[str] = ..., has_snapshot: bool = ..., holder: _Optional[_Union[SnapshotHolder, _Mapping]] = ..., vote: _Optional[_Union[Vote, _Mapping]] = ..., voter_sets: _Optional[_Iterable[_Union[VoterSet, _Mapping]]] = ..., has_taken_part: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "job", "spec", "node", "session", "status", "record", "unreachable")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    job: str
    spec: JobSpec
    node: NodeInfo
    session: int
    status: Status
    record: JobState
    unreachable: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol_version: _Optional[int] = ..., job: _Optional[str] = ..., spec: _Optional[_Union[JobSpec, _Mapping]] = ..., node: _Optional[_Union[NodeInfo, _Mapping]] = ..., session: _Optional[int] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., record: _Optional[_Union[JobState, _Mapping]] = ..., unreachable: _Optional[_Iterable[str]] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("reason", "short_of_nodes", "lacks_quorum")
    REASON_FIELD_NUMBER: _ClassVar[int]
    SHORT_OF_NODES_FIELD_NUMBER: _ClassVar[int]
    LACKS_QUORUM_FIELD_NUMBER: _ClassVar[int]
    reason: str
    short_of_nodes: bool
    lacks_quorum: bool
    def __init__(self, reason: _Optional[str] = ..., short_of_nodes: bool = ..., lacks_quorum: bool = ...) -> None: ...

class HangVerdict(_message.Message):
    __slots__ = ("rank", "moves", "witness")
    RANK_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    WITNESS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    moves: int
    witness: str
    def __init__(self, rank: _Optional[int] = ..., moves: _Optional[int] = ..., witness: _Optional[str] = ...) -> None: ...

class Directive(_message.Message):
    __slots__ = ("record", "assignment", "proposal", "wait", "drain", "hang", "ports", "holders", "ballot")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    HANG_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    BALLOT_FIELD_NUMBER: _ClassVar[int]
    record: JobState
    assignment: NodeAssignment
    proposal: Proposal
    wait: Wait
    drain: bool
    hang: HangVerdict
    ports: str
    holders: _containers.RepeatedCompositeFieldContainer[SnapshotHolder]
    ballot: Ballot
    def __init__(self, record: _Optional[_Union[JobState, _Mapping]] = ..., assignment: _Optional[_Union[NodeAssignment, _Mapping]] = ..., proposal: _Optional[_Union[Proposal, _Mapping]] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., drain: bool = ..., hang: _Optional[_Union[HangVerdict, _Mapping]] = ..., ports: _Optional[str] = ..., holders: _Optional[_Iterable[_Union[SnapshotHolder, _Mapping]]] = ..., ballot: _Optional[_Union[Ballot, _Mapping]] = ...) -> None: ...

class CoordinatorInfo(_message.Message):
    __slots__ = ("generation", "has_quorum", "identity", "address", "port")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    HAS_QUORUM_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    generation: int
    has_quorum: bool
    identity: str
    address: str
    port: int
    def __init__(self, generation: _Optional[int] = ..., has_quorum: bool = ..., identity: _Optional[str] = ..., address: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class PeerReport(_message.Message):
    __slots__ = ("job", "run", "coordinator", "priority")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    job: str
    run: str
    coordinator: CoordinatorInfo
    priority: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, job: _Optional[str] = ..., run: _Optional[str] = ..., coordinator: _Optional[_Union[CoordinatorInfo, _Mapping]] = ..., priority: _Optional[_Iterable[int]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("name", "first_rank", "workers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    first_rank: int
    workers: int
    def __init__(self, name: _Optional[str] = ..., first_rank: _Optional[int] = ..., workers: _Optional[int] = ...) -> None: ...

class Pause(_message.Message):
    __slots__ = ("stopping", "forming")
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    FORMING_FIELD_NUMBER: _ClassVar[int]
    stopping: float
    forming: float
    def __init__(self, stopping: _Optional[float] = ..., forming: _Optional[float] = ...) -> None: ...

class JobEvent(_message.Message):
    __slots__ = ("id", "kind", "reason", "loud", "node", "generation", "members", "failure", "followers", "pause", "sent")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LOUD_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    id: str
    kind: JobEventKind
    reason: str
    loud: bool
    node: str
    generation: Generation
    members: _containers.RepeatedCompositeFieldContainer[Member]
    failure: Failure
    followers: str
    pause: Pause
    sent: float
    def __init__(self, id: _Optional[str] = ..., kind: _Optional[_Union[JobEventKind, str]] = ..., reason: _Optional[str] = ..., loud: bool = ..., node: _Optional[str] = ..., generation: _Optional[_Union[Generation, _Mapping]] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., followers: _Optional[str] = ..., pause: _Optional[_Union[Pause, _Mapping]] = ..., sent: _Optional[float] = ...) -> None: ...

class Rejection(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class StalledRank(_message.Message):
    __slots__ = ("rank", "moves", "place", "calls", "stopped", "holds_gil", "waiting", "outside")
    RANK_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    HOLDS_GIL_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    OUTSIDE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    moves: int
    place: int
    calls: int
    stopped: bool
    holds_gil: bool
    waiting: bool
    outside: bool
    def __init__(self, rank: _Optional[int] = ..., moves: _Optional[int] = ..., place: _Optional[int] = ..., calls: _Optional[int] = ..., stopped: bool = ..., holds_gil: bool = ..., waiting: bool = ..., outside: bool = ...) -> None: ...

class SnapshotMark(_message.Message):
    __slots__ = ("step", "time")
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    step: int
    time: float
    def __init__(self, step: _Optional[int] = ..., time: _Optional[float] = ...) -> None: ...

class ProgressReport(_message.Message):
    __slots__ = ("ticket", "launched", "first_step", "step", "steps", "seconds", "worked", "step_time", "snapshot", "overdue", "holds_from", "works_from", "witness")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    LAUNCHED_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORKED_FIELD_NUMBER: _ClassVar[int]
    STEP_TIME_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FROM_FIELD_NUMBER: _ClassVar[int]
    WORKS_FROM_FIELD_NUMBER: _ClassVar[int]
    WITNESS_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    launched: float
    first_step: int
    step: int
    steps: int
    seconds: float
    worked: float
    step_time: float
    snapshot: SnapshotMark
    overdue: StalledRank
    holds_from: int
    works_from: int
    witness: str
    def __init__(self, ticket: _Optional[str] = ..., launched: _Optional[float] = ..., first_step: _Optional[int] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., seconds: _Optional[float] = ..., worked: _Optional[float] = ..., step_time: _Optional[float] = ..., snapshot: _Optional[_Union[SnapshotMark, _Mapping]] = ..., overdue: _Optional[_Union[StalledRank, _Mapping]] = ..., holds_from: _Optional[int] = ..., works_from: _Optional[int] = ..., witness: _Optional[str] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("stall", "progress")
    STALL_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    stall: str
    progress: ProgressReport
    def __init__(self, stall: _Optional[str] = ..., progress: _Optional[_Union[ProgressReport, _Mapping]] = ...) -> None: ...

class Reconnect(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class NodeView(_message.Message):
    __slots__ = ("name", "address", "workers", "state", "reason", "first_rank", "slow")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    SLOW_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    workers: int
    state: str
    reason: str
    first_rank: int
    slow: bool
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ..., workers: _Optional[int] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., first_rank: _Optional[int] = ..., slow: bool = ...) -> None: ...

class GenerationView(_message.Message):
    __slots__ = ("number", "started", "nodes", "world_size", "mesh", "reason", "ended", "end_reason", "error", "traceback")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    END_REASON_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    number: int
    started: float
    nodes: int
    world_size: int
    mesh: str
    reason: str
    ended: float
    end_reason: str
    error: str
    traceback: str
    def __init__(self, number: _Optional[int] = ..., started: _Optional[float] = ..., nodes: _Optional[int] = ..., world_size: _Optional[int] = ..., mesh: _Optional[str] = ..., reason: _Optional[str] = ..., ended: _Optional[float] = ..., end_reason: _Optional[str] = ..., error: _Optional[str] = ..., traceback: _Optional[str] = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("id", "node", "time", "state", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: str
    node: str
    time: float
    state: str
    reason: str
    def __init__(self, id: _Optional[str] = ..., node: _Optional[str] = ..., time: _Optional[float] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class TrainingView(_message.Message):
    __slots__ = ("step", "step_time", "goodput", "snapshot_step", "snapshot_age")
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_TIME_FIELD_NUMBER: _ClassVar[int]
    GOODPUT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_STEP_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_AGE_FIELD_NUMBER: _ClassVar[int]
    step: int
    step_time: float
    goodput: float
    snapshot_step: int
    snapshot_age: float
    def __init__(self, step: _Optional[int] = ..., step_time: _Optional[float] = ..., goodput: _Optional[float] = ..., snapshot_step: _Optional[int] = ..., snapshot_age: _Optional[float] = ...) -> None: ...

class JobView(_message.Message):
    __slots__ = ("name", "run", "state", "reason", "min_nodes", "max_nodes", "mesh_spec", "restart_count", "restarts_spent", "max_restarts", "nodes", "generations", "training", "node_counts", "error", "departures")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MIN_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    MESH_SPEC_FIELD_NUMBER: _ClassVar[int]
    RESTART_COUNT_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_SPENT_FIELD_NUMBER: _ClassVar[int]
    MAX_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    NODE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DEPARTURES_FIELD_NUMBER: _ClassVar[int]
    name: str
    run: str
    state: str
    reason: str
    min_nodes: int
    max_nodes: int
    mesh_spec: str
    restart_count: int
    restarts_spent: int
    max_restarts: int
    nodes: _containers.RepeatedCompositeFieldContainer[NodeView]
    generations: _containers.RepeatedCompositeFieldContainer[GenerationView]
    training: TrainingView
    node_counts: _containers.RepeatedScalarFieldContainer[int]
    error: str
    departures: _containers.RepeatedCompositeFieldContainer[Departure]
    def __init__(self, name: _Optional[str] = ..., run: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., min_nodes: _Optional[int] = ..., max_nodes: _Optional[int] = ..., mesh_spec: _Optional[str] = ..., restart_count: _Optional[int] = ..., restarts_spent: _Optional[int] = ..., max_restarts: _Optional[int] = ..., nodes: _Optional[_Iterable[_Union[NodeView, _Mapping]]] = ..., generations: _Optional[_Iterable[_Union[GenerationView, _Mapping]]] = ..., training: _Optional[_Union[TrainingView, _Mapping]] = ..., node_counts: _Optional[_Iterable[int]] = ..., error: _Optional[str] = ..., departures: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ...) -> None: ...

class Overview(_message.Message):
    __slots__ = ("jobs", "standby")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    STANDBY_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobView]
    standby: str
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobView, _Mapping]]] = ..., standby: _Optional[str] = ...) -> None: ...

class Describe(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Drain(_message.Message):
    __slots__ = ("job", "node")
    JOB_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    job: str
    node: str
    def __init__(self, job: _Optional[str] = ..., node: _Optional[str] = ...) -> None: ...

class Resize(_message.Message):
    __slots__ = ("job", "min_nodes", "max_nodes", "node_counts")
    JOB_FIELD_NUMBER: _ClassVar[int]
    MIN_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    NODE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    job: str
    min_nodes: int
    max_nodes: int
    node_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, job: _Optional[str] = ..., min_nodes: _Optional[int] = ..., max_nodes: _Optional[int] = ..., node_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class ForceQuorum(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("message",)
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    message: str
    def __init__(self, message: _Optional[str] = ...) -> None: ...

class LeaderAddress(_message.Message):
    __slots__ = ("id", "name", "address", "port", "machine")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    address: str
    port: int
    machine: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., address: _Optional[str] = ..., port: _Optional[int] = ..., machine: _Optional[str] = ...) -> None: ...

class StoredJob(_message.Message):
    __slots__ = ("name", "spec", "record", "updated", "generations", "host", "members", "departures", "totals", "attended")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    DEPARTURES_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    ATTENDED_FIELD_NUMBER: _ClassVar[int]
    name: str
    spec: JobSpec
    record: JobState
    updated: float
    generations: _containers.RepeatedCompositeFieldContainer[GenerationView]
    host: LeaderAddress
    members: _containers.RepeatedCompositeFieldContainer[Member]
    departures: _containers.RepeatedCompositeFieldContainer[Departure]
    totals: GoodputTotals
    attended: float
    def __init__(self, name: _Optional[str] = ..., spec: _Optional[_Union[JobSpec, _Mapping]] = ..., record: _Optional[_Union[JobState, _Mapping]] = ..., updated: _Optional[float] = ..., generations: _Optional[_Iterable[_Union[GenerationView, _Mapping]]] = ..., host: _Optional[_Union[LeaderAddress, _Mapping]] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., departures: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., totals: _Optional[_Union[GoodputTotals, _Mapping]] = ..., attended: _Optional[float] = ...) -> None: ...
