"""A worker's place in its job, as its launcher has given it in the environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Membership:
    """What one generation of the job says about this worker. The defaults are a lone process."""

    rank: int = 0
    world_size: int = 1
    # These four are None where the launcher does not say.
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    nodes: int | None = None
    # As `--mesh` spells it.
    mesh: str = "dp=auto"
    # It rises each time the job's workers are started again.
    generation: int = 1
    # Empty if the launcher gives the job no name.
    job_name: str = ""
    # The host of the job's store, and the address at which other nodes reach this one.
    store_host: str = ""
    node_address: str = ""
    # Whether `elastic-run` has started this worker, and whether the job's size may change.
    has_launcher: bool = False
    is_resizable: bool = False
    # A folder that lasts as long as the launcher, through all generations.
    scratch: str = ""

    @classmethod
    def from_environment(
        cls, environ: Mapping[str, str], framework: str | None = None
    ) -> "Membership":
        """Reads torchrun's variables and ours, and for that framework Paddle's too."""

        def number(name: str) -> int | None:
            text = environ.get(name)
            return int(text) if text else None

        # A cluster may set Paddle's variables for each node, whatever runs there.
        if framework == "paddle" and "PADDLE_TRAINERS_NUM" in environ:
            rank = number("PADDLE_TRAINER_ID")
            world_size = number("PADDLE_TRAINERS_NUM")
        else:
            rank = number("RANK")
            world_size = number("WORLD_SIZE")
        local_rank = number("LOCAL_RANK")
        if framework == "paddle" and local_rank is None:
            local_rank = number("PADDLE_LOCAL_RANK")
        return cls(
            rank=rank or 0,
            world_size=world_size or 1,
            local_rank=local_rank,
            local_world_size=number("LOCAL_WORLD_SIZE"),
            node_rank=number("GROUP_RANK"),
            nodes=number("GROUP_WORLD_SIZE"),
            mesh=environ.get("ELASTIC_MESH") or cls.mesh,
            generation=number("ELASTIC_GENERATION") or cls.generation,
            job_name=environ.get("TORCHELASTIC_RUN_ID", ""),
            store_host=environ.get("MASTER_ADDR", ""),
            node_address=environ.get("ELASTIC_NODE_ADDRESS", ""),
            has_launcher="ELASTIC_LAUNCHER" in environ,
            is_resizable=bool(environ.get("ELASTIC_RESIZABLE")),
            scratch=environ.get("ELASTIC_SCRATCH", ""),
        )


_joined: Membership | None = None


def current(framework: str | None = None) -> Membership:
    """Returns the membership with which `elastic.init` has joined the job.

    Until then it is read afresh, since the fork server sets a worker's variables after our modules
    have been imported, and a script may set them itself. Ask again rather than keep the result.
    """
    return _joined or Membership.from_environment(os.environ, framework)


def save_mark(scratch: str, pid: int) -> str:
    """Returns the file by which a process tells its launcher that it is writing a checkpoint."""
    return os.path.join(scratch, f"saving-{pid}")


def join(membership: Membership) -> None:
    """Makes that the current membership. A process that outlives a generation calls it again."""
    global _joined
    _joined = membership
