"""The job's mesh, for scripts that use Paddle's `fleet`."""

from typing import Any

import paddle.distributed

from elastic import membership
from elastic.errors import TrainingError
from elastic.formatting import count
from elastic.mesh import Mesh, MeshSpec
from elastic.runtime.job_mesh import JobMesh


def hybrid_configs(mesh: JobMesh | Mesh | None = None) -> dict[str, Any]:
    """Returns a mesh as `strategy.hybrid_configs`. The default is the launcher's mesh.

    `ep` is left out: it adds no ranks, and fleet would lay them all out differently for it.
    """
    mesh = mesh or _launchers_mesh()
    return {
        "dp_degree": mesh.dp,
        "pp_degree": mesh.pp,
        "sharding_degree": mesh.sharding,
        "sep_degree": mesh.sp,
        "cp_degree": 1,
        "mp_degree": mesh.tp,
        "order": ["dp", "pp", "sharding", "sep", "cp", "mp"],
    }


def _launchers_mesh() -> Mesh:
    spec = MeshSpec.parse(membership.current("paddle").mesh)
    size = paddle.distributed.get_world_size()
    mesh = spec.resolve(size)
    if mesh is None:
        raise TrainingError(
            f"ELASTIC_MESH needs {spec.requirement()}, and this job has {count(size, 'worker')}. "
            f"Start it with `elastic-run --mesh {spec}`."
        )
    return mesh
