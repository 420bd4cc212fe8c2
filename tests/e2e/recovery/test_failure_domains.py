"""All the launchers of one machine or zone are lost at once, and the job goes on from memory."""

import sys
import uuid

import numpy as np
import pytest

from tests.e2e.recovery.test_recovery import kill_together, resume_alone
from tests.support.cluster import ELASTIC_RUN
from tests.support.learning import EVERY_STEP, TOGETHER, finish, learner, train

SCRIPT = """
import sys, time
import numpy, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(5, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
model = model.double()
batches = torch.arange(320.0).double().view(8, 8, 5).sin()

if sys.argv[1] == "plain":
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = model.state_dict()
else:
    import elastic

    job = elastic.init()
    model = elastic.parallelize(model, job.mesh)
    optimizer = elastic.ShardedOptimizer(model, torch.optim.AdamW(model.parameters(), 0.01))
    state = {"model": model, "optimizer": optimizer}
    data = {"dataset": batches.view(64, 5), "global_batch": 8, "micro_batch": 2, "shuffle": False}
    for step in job.steps(8, state, **data):
        if (job.generation, step.index) == (1, 5):
            print("standing still")
            time.sleep(3600)
        step.forward_backward(model, lambda output, _: output.square().mean())
        optimizer.step()
        optimizer.zero_grad()
    weights = job.full_state_dict(model)
    if job.rank:
        sys.exit()
numpy.save(sys.argv[1], torch.cat([weight.flatten() for weight in weights.values()]).numpy())
"""


def start_on(cluster, places, *flags, script):
    """Nodes in rank order, each with the keywords of its place."""
    nodes = []
    for place in places:
        more = {"conf": TOGETHER, "script": script, **place}
        nodes += cluster.start(1, f"2:{len(places)}", *EVERY_STEP, *flags, **more)
        nodes[-1].wait_for_event("join", node=nodes[-1].name)
    return nodes


def test_the_job_outlives_a_machine_and_ends_with_one_plain_processs_weights(cluster):
    script = cluster.write("train.py", SCRIPT)
    places = [{"env": {"ELASTIC_MACHINE": name}} for name in ("a", "a", "b", " B")]
    a, b, c, d = start_on(cluster, places, "--mesh=sharding=auto", script=(script, "job"))
    for node in (a, b, c, d):
        node.wait_for("standing still")

    kill_together(c, d)

    assert resume_alone(a, workers=2)["step"] in (4, 5)
    assert (a.wait(), b.wait()) == (0, 0)
    cluster.run(script, "plain", program=[sys.executable])
    job, plain = (np.load(cluster.folder / f"{name}.npy") for name in ("job", "plain"))
    np.testing.assert_allclose(job, plain, rtol=0, atol=1e-7)


def under_switch(switch, name):
    return {
        "ELASTIC_MACHINE": name,
        "SLURMD_NODENAME": name,
        "SLURM_TOPOLOGY_ADDR": f"spine.{switch}.{name}",
        "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.switch.node",
    }


@pytest.mark.parametrize("told_by", ["Slurm", "ELASTIC_ZONE"])
@pytest.mark.long_except("Slurm")
def test_the_job_outlives_a_zone(cluster, told_by):
    places = []
    for name, zone in zip("abcd", "xxyy", strict=True):
        if told_by == "Slurm":
            places.append({"env": under_switch(zone, name)})
        else:
            places.append({"env": under_switch("one", name) | {"ELASTIC_ZONE": zone}})
    a, b, c, d = start_on(cluster, places, script=learner())
    train(cluster, 1)

    kill_together(c, d)

    resume_alone(a, workers=2)
    finish(cluster, a, b)


@pytest.mark.root("another boot id")
def test_containers_that_share_a_kernel_are_one_machine_whatever_their_names(cluster):
    enter = 'hostname $1 && mount --bind $2 /proc/sys/kernel/random/boot_id && shift 2 && exec "$@"'
    container = ["unshare", "--uts", "--mount", "sh", "-c", enter, "-"]
    boots = {machine: cluster.write(machine, str(uuid.uuid4())) for machine in "ab"}
    nodes = []
    for number, machine in enumerate("aabb"):
        program = [*container, f"pod-{number}", boots[machine], ELASTIC_RUN]
        more = {"conf": TOGETHER, "script": learner(), "program": program}
        nodes += cluster.start(1, "2:4", *EVERY_STEP, "--local-addr=127.0.0.1", **more)
        nodes[-1].wait_for_event("join", node=f"pod-{number}-{nodes[-1].pid}")
    train(cluster, 1)

    kill_together(*nodes[2:])

    resume_alone(nodes[0], workers=2)
    finish(cluster, *nodes[:2])
