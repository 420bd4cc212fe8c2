"""`job.run_id`: one name for a training, through its generations and its requeues."""

import contextlib
import logging
import os
import secrets

from elastic import membership
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.errors import TrainingError
from elastic.net.rpc import AGENT_VARIABLE
from elastic.runtime.recovery.context import connect_to_agent
from elastic.snapshot.config import read_recovery_config
from elastic.snapshot.persist import run_files

log = logging.getLogger(__name__)

# In seconds, for which a job that has trained waits for a folder that it cannot read.
_OUTAGE_TIMEOUT = 30.0
_POLL_INTERVAL = 0.5


def find_run_id(has_trained: bool) -> str:
    """Returns the id. Any rank may ask, alone.

    Once the job has trained, the folder cannot make this fail.
    """
    name = membership.current().job_name or secrets.token_hex(8)
    agent = os.environ.get(AGENT_VARIABLE)
    if not agent:
        directory = read_recovery_config(os.environ, {}).directory
        # What torchrun calls every job that has no name.
        proposed = secrets.token_hex(8) if name == "none" else name
        return _from_folder(directory, proposed, has_trained) if directory else name

    with contextlib.closing(connect_to_agent(agent)) as client:
        identity = client.run_identity()
        if not identity.directory:
            return identity.run_id
        if identity.known_id:
            return identity.known_id
        has_trained = has_trained or identity.had_snapshot
        run_id = _from_folder(identity.directory, identity.run_id, has_trained)
        # So that this node's later workers need no storage for it.
        client.run_identity(known_id=run_id)
        return run_id


def _from_folder(directory: str, proposed: str, has_trained: bool) -> str:
    try:
        folder = storage_path(directory)
        stored = _read_through_outage(folder) if has_trained else None
        return stored or run_files.keep_run_id(folder, proposed)
    except CheckpointError as error:
        if not has_trained:
            raise TrainingError(str(error)) from None
        log.warning("%s So job.run_id is %s, and a requeued job's may differ.", error, proposed)
        return proposed


def _read_through_outage(folder: StoragePath) -> str | None:
    def is_readable() -> bool:
        try:
            run_files.read_run_id(folder)
        except CheckpointError as error:
            log.debug("waiting for the folder: %s", error)
            return False
        return True

    wait_until(is_readable, _OUTAGE_TIMEOUT, Backoff(_POLL_INTERVAL, _POLL_INTERVAL))
    return run_files.read_run_id(folder)
