"""The sums of metrics come through a kill and a resize, wherever the script keeps them."""

import json

import pytest

import elastic
from tests.support.learning import EVERY_STEP, FOLDER

pytestmark = pytest.mark.long

SCRIPT = """
    import json, os, sys
    from pathlib import Path
    import torch, torchmetrics as tm
    import elastic

    class Model(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.seen = tm.SumMetric()
            self.extremes = [tm.MaxMetric(), tm.MinMetric()]

    def main(name, last_step, kill_at):
        job = elastic.init()
        draw = torch.Generator().manual_seed(0)
        scores = torch.rand(12, 6, generator=draw)
        labels = torch.randint(2, (12, 6), generator=draw)
        torch.manual_seed(0)
        model, loss, pearson = Model(), tm.MeanMetric(), tm.PearsonCorrCoef()
        of_ranks, of_samples, of_rank_0 = tm.MeanMetric(), tm.MeanMetric(), tm.MeanMetric()
        error = tm.NormalizedRootMeanSquaredError("std")
        kinds = [tm.Accuracy, tm.Precision, tm.Recall, tm.AUROC]
        outside = {"train": [tm.MetricCollection([kind(task="binary") for kind in kinds])]}
        tracker = tm.MetricTracker(tm.SumMetric(), maximize=True)

        for epoch in job.epochs(3, {"model": model}):
            tracker.increment()
            of_epoch = tm.CatMetric()
            for step in job.steps(4):
                if step.global_index == last_step:
                    return
                if (step.global_index, os.environ["ELASTIC_GENERATION"]) == (kill_at, "1"):
                    os.kill(os.getpid(), 9)
                own = step.global_index, slice(job.rank, None, job.world_size)
                model.seen(torch.ones_like(scores[own]))
                for metric in [*model.extremes, tracker, of_epoch]:
                    metric.update(scores[own])
                outside["train"][0].update(scores[own], labels[own])
                loss.update(scores[step.global_index].mean())
                pearson.update(scores[own], labels[own].float())
                error.update(scores[own], labels[own].float())
                of_ranks.update(scores[own].mean())
                for score in scores[own]:
                    of_samples.update(score)
                if job.rank == 0:
                    of_rank_0.update(scores[step.global_index].max())
            last = of_epoch.compute().sort().values

        found = [model.seen, *model.extremes, loss, *outside["train"][0].values()]
        found += [of_ranks, of_samples, of_rank_0, pearson]
        results = [metric.compute().item() for metric in found]
        results += [*tracker.compute_all().tolist(), *last.tolist()]
        # On several ranks torchmetrics itself only comes near it.
        error = error.compute().item()
        if job.rank == 0:
            Path(name).write_text(json.dumps([results, error]))

    main(sys.argv[1], *map(int, sys.argv[2:]))
"""
UNMERGEABLE = """
    import sys, torch, torchmetrics as tm, elastic

    class Total(tm.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("total", torch.zeros(()))

        def update(self):
            self.total += 1

        def compute(self):
            return self.total.sum()

    job, of_step, of_run = elastic.init(), Total(), Total()
    for step in job.steps(9, {"weight": torch.zeros(1)}):
        of_step.reset()
        of_step.update()
        of_run.update()
        print("did", step.index)
"""
PADDLE = """
    import json, os, sys
    from pathlib import Path
    import numpy as np, paddle
    import elastic

    class Scores(paddle.metric.Metric):
        def __init__(self):
            self.recall, self.scores = paddle.metric.Recall(), []

        def update(self, scores, labels):
            self.recall.update(scores, labels)
            self.scores.extend(scores)

        reset = accumulate = name = None

    class Model(paddle.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.accuracy = paddle.metric.Accuracy(topk=(1, 2))

    name, last_step, kill_at = sys.argv[1], *map(int, sys.argv[2:])
    job = elastic.init()
    draw = np.random.default_rng(0)
    scores, labels = draw.random((9, 6)), draw.integers(2, size=(9, 6))
    paddle.seed(0)
    model, auc, custom = Model(), paddle.metric.Auc(num_thresholds=9), Scores()
    # Only rank 0 has one of them.
    of_batch = [paddle.metric.Precision() for _ in range(1 + (job.rank == 0))]

    for step in job.steps(9, {"model": model}):
        if step.index == last_step:
            break
        if (step.index, os.environ["ELASTIC_GENERATION"]) == (kill_at, "1"):
            os.kill(os.getpid(), 9)
        own = step.index, slice(job.rank, None, job.world_size)
        pairs = np.stack([1 - scores[own], scores[own]], axis=1)
        model.accuracy.update(pairs > 0.5)
        auc.update(pairs, labels[own])
        custom.update(scores[own], labels[own])
        for metric in of_batch:
            metric.update(scores[step.index], labels[step.index])

    sums = np.array([*model.accuracy.total, *model.accuracy.count, custom.recall.tp])
    sums = paddle.to_tensor(np.append(sums, sum(custom.scores)))
    job.mesh.group().all_reduce(sums)
    if job.rank == 0:
        results = [*sums.tolist(), *(metric.tp for metric in of_batch)]
        Path(name).write_text(json.dumps([results, auc.accumulate()]))
"""
PADDED = """
    import os, sys
    import numpy as np
    import elastic

    framework = __import__(sys.argv[1])
    job = elastic.init()
    if sys.argv[1] == "torch":
        import torchmetrics as tm

        total, listed = tm.SumMetric(), tm.CatMetric()
    else:
        precision = framework.metric.Precision()
    model = elastic.parallelize(framework.nn.Linear(1, 1), job.mesh)
    dataset = np.ones((18, 1), "float32")

    def loss_fn(output, batch):
        if sys.argv[1] == "torch":
            total.update(batch)
            listed.update(batch.flatten())
        else:
            precision.update(batch, batch)
        return output.mean()

    # Three micro-batches for two ranks, and then nine.
    for step in job.steps(3, {"model": model}, dataset=dataset, global_batch=6, micro_batch=2):
        if (step.index, job.generation, job.rank) == (2, 1, 0):
            os.kill(os.getpid(), 9)
        if step.index:
            step.forward_backward(model, loss_fn)
        else:
            for batch in step.batches:
                loss_fn(model(batch), batch).backward()
    job.evaluate(model, dataset, loss_fn, micro_batch=2)
    if sys.argv[1] == "torch":
        counts = [total.compute(), len(listed.compute())]
    else:
        counts = framework.to_tensor([precision.tp] * 2)
        job.mesh.group().all_reduce(counts)
    print("counted", *map(int, counts))
"""


def test_they_end_as_in_one_undisturbed_process(cluster):
    pytest.importorskip("torchmetrics")
    script = cluster.write("train.py", SCRIPT)

    def run(workers, *arguments):
        flags = ("--nproc-per-node", workers, "--max-restarts", 1, *EVERY_STEP)
        return cluster.run(*flags, *arguments)

    def read(name):
        return json.loads((cluster.folder / name).read_text())

    run(1, script, "oracle", -1, -1)
    killed = run(2, script, "killed", -1, 10)
    for workers, last_step in ((1, 2), (6, 5), (3, 7), (2, 9), (1, -1)):
        run(workers, *FOLDER, script, "resized", last_step, -1)

    results, error = read("oracle")
    assert "from memory" in killed.stderr and "carries" not in killed.stderr
    assert read("killed")[0] == pytest.approx(results, abs=1e-6)
    assert read("resized") == [pytest.approx(results, abs=1e-6), pytest.approx(error)]
    saved = elastic.checkpoint.load(max((cluster.folder / "saved").glob("epoch-3-*")))
    assert saved["model"].keys() == {"weight", "bias"}


def test_one_that_a_shrink_could_not_merge_is_refused_at_the_start(cluster):
    pytest.importorskip("torchmetrics")
    script = cluster.write("train.py", UNMERGEABLE)

    node = cluster.run(script, env={"ELASTIC_RESIZABLE": "1"}, code=1)

    assert "the metric of_run sums over several steps" in node.output
    assert "did 2" not in node.stdout


def test_paddles_end_as_in_one_undisturbed_process(cluster):
    pytest.importorskip("paddle")
    script = cluster.write("train.py", PADDLE)

    def run(workers, *arguments):
        flags = ("--nproc-per-node", workers, "--max-restarts", 1, *EVERY_STEP)
        return cluster.run(*flags, *arguments)

    def read(name):
        return json.loads((cluster.folder / name).read_text())

    run(1, script, "oracle", -1, -1)
    killed = run(2, script, "killed", -1, 5)
    for workers, last_step in ((2, 3), (3, 6), (1, -1)):
        run(workers, *FOLDER, script, "resized", last_step, -1)

    results, auc = read("oracle")
    assert "from memory" in killed.stderr
    assert read("killed")[0] == pytest.approx(results)
    assert read("resized") == [pytest.approx(results), pytest.approx(auc)]


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_metric_counts_no_padding(cluster, framework):
    script = cluster.write("train.py", PADDED)
    flags = ["--standalone", "--nproc-per-node", 2, "--max-restarts", 1, *EVERY_STEP]

    node = cluster.run(*flags, script, framework)

    assert node.stdout.count("counted 36 36") == 2
