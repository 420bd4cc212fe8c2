"""Checkpoints that are saved on one mesh and open on any other."""

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.loading import Mismatch, MismatchError, load
from elastic.checkpoint.saving import save
from elastic.checkpoint.storage.directory import latest

__all__ = ["CheckpointError", "DamagedError", "Mismatch", "MismatchError", "latest", "load", "save"]
