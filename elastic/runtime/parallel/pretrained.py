"""Finds a model's initial weights in a file, from which each rank reads only its shards."""

import logging
import os
from contextlib import ExitStack

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.errors import TrainingError
from elastic.formatting import listed
from elastic.sharding.box import Shape

log = logging.getLogger(__name__)


class PretrainedWeights:
    """The lazy tensors of the model that `weights=` names."""

    def __init__(self, path: str | os.PathLike[str], opened: ExitStack) -> None:
        from elastic.checkpoint.formats.source import open_source

        self._path = path
        try:
            _, saved = discovery.find_model(open_source(storage_path(path), opened).state)
        except CheckpointError as error:
            raise TrainingError(f"cannot take the weights from {path}: {error}") from None
        self._saved = {
            name: tensor
            for name, tensor in saved.items()
            if isinstance(name, str) and isinstance(tensor, LazyTensor)
        }

    def find(self, names: list[str], shape: Shape) -> LazyTensor | None:
        """Returns the tensor saved under any of a parameter's names, and checks its shape."""
        for name in names:
            found = self._lookup(name, shape)
            if not found:
                continue
            if found.shape != shape:
                raise TrainingError(
                    f"{names[0]} has shape {list(shape)} in the model and {list(found.shape)} in "
                    f"{self._path}. Build the model from the config of those weights."
                )
            return found
        return None

    def report_absent(self, absent: list[str], needed: list[str], rank: int) -> None:
        """Warns of the weights that the file lacks, and raises if any of them is `needed`."""
        if needed:
            raise TrainingError(
                f"{self._path} lacks {listed(needed)}. Build the model from the weights' own "
                "config."
            )
        if absent and rank == 0:
            log.warning("%s lacks %s, which will start afresh", self._path, listed(absent))

    def _lookup(self, name: str, shape: Shape) -> LazyTensor | None:
        return self._saved.get(name)
