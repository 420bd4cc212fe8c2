"""Guesses, before the first loop and on one rank alone, whether a state will be restored."""

import contextlib
import logging
import os

from elastic.checkpoint.errors import CheckpointError
from elastic.net.rpc import AGENT_VARIABLE
from elastic.snapshot.client.agent import AgentClient
from elastic.snapshot.config import read_recovery_config
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir

log = logging.getLogger(__name__)


def expects_restore() -> bool:
    """Whether the job has a snapshot or a checkpoint to go on from. A wrong guess costs time."""
    try:
        if socket_name := os.environ.get(AGENT_VARIABLE):
            with contextlib.closing(AgentClient.connect(socket_name)) as agent:
                identity = agent.run_identity()
            has_source = identity.had_snapshot or identity.has_resume_from
            directory = identity.directory
        else:
            config = read_recovery_config(os.environ, {})
            has_source = config.resume_from is not None
            directory = config.directory
        return has_source or bool(directory and CheckpointDir(directory).checkpoints())
    except (OSError, CheckpointError) as error:
        # The loop will meet the same error, and knows what to say.
        log.debug("cannot tell whether there is a state to restore: %s", error)
        return False
