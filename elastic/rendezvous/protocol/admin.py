"""Defines what an operator sees of jobs and asks of them. `protos/` mirrors it field by field."""

from dataclasses import dataclass

JOB_STATES = ("waiting", "running", "restarting", "finished", "failed", "stopped", "abandoned")
# A warm node with no ranks is a "spare" while a generation runs, and "waiting" while none does.
# A node is "missing" while a new coordinator waits to hear from it.
NODE_STATES = (
    "member",
    "finished",
    "spare",
    "waiting",
    "warming",
    "leaving",
    "set-aside",
    "missing",
)


@dataclass(frozen=True)
class NodeView:
    name: str
    address: str
    workers: int
    state: str
    # Why it is a spare, leaving or set aside.
    reason: str = ""
    # None unless it is a member of the job's current generation.
    first_rank: int | None = None
    # It is steadily slower than the other members, and `reason` says by how much.
    slow: bool = False


@dataclass(frozen=True)
class GenerationView:
    number: int
    # Unix time.
    started: float
    nodes: int
    world_size: int
    mesh: str
    # What ended the generation before it.
    reason: str
    # When it was told to stop, or finished. None while it runs, or if that is not known.
    ended: float | None = None
    # Why, with every node that went until the next generation.
    end_reason: str = ""
    # If a worker's failure ended it: the type and message in one line, and all that it left.
    error: str = ""
    # Only the newest few that differ are kept.
    traceback: str = ""


@dataclass(frozen=True)
class Departure:
    """A node that has gone, whether or not it was a member."""

    # Of its `leave` event.
    id: str
    node: str
    # Unix time.
    time: float
    # "lost", or "left" if it gave notice.
    state: str
    reason: str


@dataclass(frozen=True)
class TrainingView:
    # Steps finished. Times are in seconds.
    step: int
    step_time: float
    # Time in steps that were kept, over wall time.
    goodput: float
    snapshot_step: int | None = None
    snapshot_age: float | None = None


@dataclass(frozen=True)
class JobView:
    name: str
    run: str
    state: str
    # What it waits for, why it restarts, or how it ended.
    reason: str
    min_nodes: int
    max_nodes: int
    mesh_spec: str
    restart_count: int
    restarts_spent: int
    max_restarts: int
    # Members first, in rank order.
    nodes: tuple[NodeView, ...]
    # The latest hundred, oldest first. The last is the current one.
    generations: tuple[GenerationView, ...]
    # None until the script has begun a step of `job.steps`.
    training: TrainingView | None = None
    # If `--nnodes` is a list.
    node_counts: tuple[int, ...] = ()
    # The worker's error that `reason` is about, in one line.
    error: str = ""
    # The latest, oldest first.
    departures: tuple[Departure, ...] = ()


@dataclass(frozen=True)
class Overview:
    """The answer to `Describe`."""

    jobs: tuple[JobView, ...]
    # Set on a replica that does not lead, and so has no jobs: why, or who leads.
    standby: str = ""


@dataclass(frozen=True)
class Describe:
    """Asks for every job."""


@dataclass(frozen=True)
class Drain:
    """Has a node stop its workers and leave."""

    job: str
    node: str


@dataclass(frozen=True)
class Resize:
    """Changes a job's `--nnodes`."""

    job: str
    min_nodes: int
    max_nodes: int
    node_counts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Stop:
    """Stops a job's workers, and ends it."""

    job: str


@dataclass(frozen=True)
class ForceQuorum:
    """Has a job go on without the voters that do not answer, on the operator's word."""

    job: str


@dataclass(frozen=True)
class Done:
    """The answer to a request that was carried out."""

    message: str


# The requests that change a job.
AdminRequest = Drain | Resize | Stop | ForceQuorum
