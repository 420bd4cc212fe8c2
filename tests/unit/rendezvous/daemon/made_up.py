"""Made-up jobs, for the tests of the table, the page and the metrics."""

from dataclasses import replace

from elastic.mesh import Mesh
from elastic.rendezvous.protocol.admin import (
    GenerationView,
    JobView,
    NodeView,
    TrainingView,
)

STARTED = 1_700_000_000.0
SPARE = NodeView("extra", "10.0.1.1", 2, "spare", "the job has its 2 nodes")
TRAINING = TrainingView(1200, 0.4126, 0.9731, snapshot_step=1190, snapshot_age=4.2)
SLOW = NodeView("gpu7", "10.0.1.2", 2, "member", "slow: it works 400 ms a step", 4, slow=True)


def made_up_job(name="llama", mesh=None, workers=2, others=(), **changes):
    """Running its second generation, on as many nodes as `mesh` takes."""
    mesh = mesh or Mesh(dp=2, tp=2)
    size = mesh.world_size // workers
    members = [
        NodeView(f"node-{i}", f"10.0.{i // 256}.{i % 256}", workers, "member", "", i * workers)
        for i in range(size)
    ]
    first = GenerationView(1, STARTED, size, mesh.world_size, str(mesh), "")
    second = replace(first, number=2, started=STARTED + 90, reason="node-9 was lost")
    job = JobView(
        name=name,
        run="5f3a9c1e",
        state="running",
        reason="",
        min_nodes=1,
        max_nodes=size,
        mesh_spec="dp=auto,tp=2",
        restart_count=1,
        restarts_spent=0,
        max_restarts=3,
        nodes=(*members, *others),
        generations=(first, second),
    )
    return replace(job, **changes)
