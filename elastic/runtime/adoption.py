"""When a model that `parallelize` has not seen, or has seen in part, cannot train on the mesh."""

from collections.abc import Container, Mapping
from typing import Any

from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh


def check_needs_no_cuts(mesh: JobMesh) -> None:
    if mesh.data_size < mesh.sizes.world_size or mesh.ep > 1:
        raise TrainingError(
            f"the mesh {mesh} needs the model cut. Pass it through elastic.parallelize(model, "
            "job.mesh), after any other change to it."
        )


def check_has_no_strangers(names: Mapping[Any, str], placed: Container[Any]) -> None:
    if strangers := [name for parameter, name in names.items() if parameter not in placed]:
        raise TrainingError(
            f"{strangers[0]} was added to the model after elastic.parallelize. Call that last."
        )
