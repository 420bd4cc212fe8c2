"""torchmetrics' sums come through a kill and a resize, wherever the script keeps them."""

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
            last = of_epoch.compute().sort().values

        found = [model.seen, *model.extremes, loss, *outside["train"][0].values()]
        results = [metric.compute().item() for metric in found]
        results += [*tracker.compute_all().tolist(), *last.tolist()]
        try:
            correlation = pearson.compute().item()
        except elastic.TrainingError as error:
            correlation = str(error)
        if job.rank == 0:
            Path(name).write_text(json.dumps([results, correlation]))

    main(sys.argv[1], *map(int, sys.argv[2:]))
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
    for workers, last_step in ((1, 2), (3, 9), (2, -1)):
        run(workers, *FOLDER, script, "resized", last_step, -1)

    results, correlation = read("oracle")
    assert "from memory" in killed.stderr and "carries" not in killed.stderr
    assert read("killed") == [pytest.approx(results), pytest.approx(correlation, abs=1e-5)]
    assert read("resized")[0] == pytest.approx(results)
    assert "PearsonCorrCoef has no reduction" in read("resized")[1]
    saved = elastic.checkpoint.load(max((cluster.folder / "saved").glob("epoch-3-*")))
    assert saved["model"].keys() == {"weight", "bias"}
