"""One name for a training, through its generations and its requeues."""

import contextlib
import os
import secrets

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage import place
from elastic.runtime.errors import TrainingError
from elastic.runtime.recovery import run_files
from elastic.runtime.recovery.line import AGENT_VARIABLE
from elastic.runtime.recovery.policy import read_policy
from elastic.runtime.recovery.team import dial


def find_run_id() -> str:
    """Any rank may ask, alone."""
    name = os.environ.get("TORCHELASTIC_RUN_ID") or secrets.token_hex(8)
    if agent := os.environ.get(AGENT_VARIABLE):
        with contextlib.closing(dial(agent)) as line:
            answer = line.ask("introduce")
        directory, fresh = answer["directory"], answer["run_id"]
    else:
        directory = read_policy(os.environ, {}).directory
        # What torchrun calls every job that has no name.
        fresh = secrets.token_hex(8) if name == "none" else name
    try:
        return run_files.run_id(place(directory), fresh) if directory else name
    except CheckpointError as error:
        raise TrainingError(str(error)) from None
