"""What a loop of `job.steps` asks of its data."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LoopContext, Step


class DataSource(ABC):
    """The data of one call of `job.steps`."""

    def __init__(self, mesh: JobMesh) -> None:
        self._mesh = mesh

    @property
    def length(self) -> int | None:
        """The number of steps in one pass over the data, if it ends."""
        return None

    @property
    def fields(self) -> dict[str, Any] | None:
        """What decides the samples of a step. Ranks compare it, and checkpoints hold it."""
        return None

    def kept_with(self, state: object) -> object:
        """Returns the script's state, with whatever of the data's must be saved beside it."""
        return state

    @abstractmethod
    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        """Yields the loop's remaining steps. It is called once the state has been restored."""


def check_is_numbered(dataset: Any) -> None:
    """Refuses a dataset that is indexed by name, as `load_dataset` gives with no `split=`."""
    if isinstance(dataset, Mapping) and dataset:
        try:
            dataset[0]
        except KeyError:
            raise TrainingError(
                f"the dataset is a {type(dataset).__name__}, which has no sample 0. Give one of "
                f"its splits, such as dataset[{next(iter(dataset))!r}], or a list of samples."
            ) from None
