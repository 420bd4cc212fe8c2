"""What each rank runs in the tests of a step's waits on the plug-in."""

import paddle

import elastic
from elastic.runtime import job as jobs
from tests.integration.paddle_jobs import plugin
from tests.integration.paddle_jobs.device_job import PLAN, POINTS, STEPS, Model, loss_of

# The first steps are reviewed more closely.
STEADY_STEP = 6


def train(mesh, *, sharded=False, own_passes=False, clips=False, scaled=False):
    """Returns our waits in a steady step, and the weights. With no mesh it is plain Paddle."""
    model = Model()
    if mesh:
        if jobs._job:
            jobs._job.mesh.world.close()
            jobs._job = None
        job = elastic.init(mesh=mesh)
        model = elastic.parallelize(Model(), job.mesh, plan=PLAN)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0) if clips else None
    optimizer = paddle.optimizer.AdamW(
        0.05, parameters=model.parameters(), epsilon=1e-4, grad_clip=clip
    )
    if not mesh:
        for points in paddle.to_tensor(POINTS[: 7 * STEPS]).split(STEPS):
            loss_of(model(points), points).backward()
            optimizer.step()
            optimizer.clear_grad()
        return {"weights": model.first.weight.tolist()}

    optimizer = elastic.ShardedOptimizer(model, optimizer) if sharded else optimizer
    scaler = paddle.amp.GradScaler(enable=scaled, init_loss_scaling=4)
    # Seven micro-batches, so that a rank has padding.
    data = {"dataset": POINTS[: 7 * STEPS], "global_batch": 7, "micro_batch": 1, "shuffle": False}
    waits = []
    for step in job.steps(STEPS, **data):
        with plugin.recording() as entries:
            if own_passes:
                for points in step.batches:
                    (loss_of(model(points), points) / len(step.batches)).backward()
            else:
                step.forward_backward(model, loss_of, scaler=scaler if scaled else None)
            if scaled:
                waits_of_passes = len(entries)
                scaler.step(optimizer)
                scaler.update()
                # Paddle's scaler waits by itself, to learn of an overflow.
                del entries[waits_of_passes:]
            else:
                optimizer.step()
            optimizer.clear_grad()
        if step.index == STEADY_STEP:
            ours = [entry for entry in entries if entry.where and entry.is_on_main_thread]
            waits += [entry.where for entry in ours if entry.kind in ("wait", "blocking_to_device")]
    return {"waits": waits, "weights": job.full_state_dict(model)["first.weight"].tolist()}
