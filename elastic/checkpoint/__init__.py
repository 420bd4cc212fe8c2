"""Checkpoints that are saved on one mesh and load on any other.

saving, save_plan   `save`: the ranks merge their tables of entries, and share out the writing
writer              writes the rank files and commits them, for `save`, snapshots and the CLI
loading, load_plan  `load`: matches a live state with a saved one, and fills it in place
sync                how the ranks of one call exchange results and errors
background          saves that run while training goes on
state/              a nested state as a flat table, for any framework
storage/            the files: safetensors, `index.json`, and folders of checkpoints
formats/            other programs' formats
convert/, cli/      `elastic-ckpt`
"""

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.loading import Mismatch, MismatchError, load
from elastic.checkpoint.saving import save
from elastic.checkpoint.storage.directory import latest

__all__ = ["CheckpointError", "DamagedError", "Mismatch", "MismatchError", "latest", "load", "save"]
