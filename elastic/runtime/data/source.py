"""What a loop of `job.steps` asks of its data."""

from collections.abc import Generator, Mapping
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LoopContext, Step


class DataSource:
    """As it is, none: the script loads its own."""

    def __init__(self, mesh: JobMesh) -> None:
        self._mesh = mesh

    @property
    def length(self) -> int | None:
        """The steps of one pass over it, if it ends."""
        return None

    @property
    def fields(self) -> dict[str, Any] | None:
        """What decides the samples of a step. Ranks compare it, and checkpoints hold it."""
        return None

    def kept_with(self, state: object) -> object:
        """The script's state, and whatever of the data's must be kept with it."""
        return state

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        """Called once the state has been restored."""
        yield from (Step(index, self._mesh, loop, None) for index in loop.indices)


def check_is_numbered(dataset: Any) -> None:
    """What `load_dataset` returns with no `split=` has a length and is indexed, but by name."""
    if isinstance(dataset, Mapping) and dataset:
        try:
            dataset[0]
        except KeyError:
            raise TrainingError(
                f"the dataset is a {type(dataset).__name__}, which has no sample 0. Give one of "
                f"its splits, such as dataset[{next(iter(dataset))!r}], or a list of samples."
            ) from None
