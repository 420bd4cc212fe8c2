"""What a loop of `job.steps` asks of its data."""

from collections.abc import Generator
from typing import Any

from elastic.runtime.course import Course
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.step import Step


class Data:
    """As it is, none: the script loads its own."""

    def __init__(self, mesh: JobMesh) -> None:
        self._mesh = mesh

    @property
    def fields(self) -> dict[str, Any] | None:
        """What decides the samples of a step. Ranks compare it, and checkpoints hold it."""
        return None

    def kept_with(self, state: object) -> object:
        """The script's state, and whatever of the data's must be kept with it."""
        return state

    def steps(self, course: Course) -> Generator[Step, None, None]:
        """Called once the state has been restored."""
        yield from (Step(index, self._mesh, course, None) for index in course.indices)
