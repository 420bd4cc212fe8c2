"""A dataset or a collator that changes gives a plain Trainer's result, or is refused by name."""

import pytest

from tests.integration.hugging_face.outcomes import HERE, assert_same, outcome, run_plain
from tests.support.cluster import Cluster

pytestmark = pytest.mark.long
SCRIPT = """
    import itertools, random, sys
    import numpy as np
    import elastic
    from torch.utils.data import Subset
    from tuning import TrainerCallback, collate, llama, passages, trainer_of, write_outcome

    class Passages:
        def __init__(self):
            self.rows, self.order = passages(12), np.arange(12)
            self.cache, self.latest = [None] * 12, None

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.latest = index
            self.cache[index] = self.rows[self.order[index]]
            return self.cache[index]

    class Reordered(Passages):
        def set_epoch(self, epoch):
            self.order = np.random.default_rng(epoch).permutation(12)

    class Counted(Passages):
        def __getitem__(self, index):
            self.reads = getattr(self, "reads", 0) + 1
            return self.rows[index]

    class Collator:
        def __init__(self):
            self.calls = itertools.count()

        def __call__(self, samples):
            next(self.calls)
            return collate(samples)

    def counting(samples):
        global batches
        batches += 1
        return collate(samples)

    def shortening(samples):
        return collate([{"input_ids": sample["input_ids"][:length]} for sample in samples])

    def lengthen(_):
        global length
        length += 1

    def after_each_epoch(change):
        class Changing(TrainerCallback):
            def on_epoch_end(self, *_, train_dataloader, **__):
                change(train_dataloader.dataset)

        return {"callbacks": [Changing()]}

    batches, length = 0, 3
    workers = {"dataloader_num_workers": 1}
    persistent = {**workers, "dataloader_persistent_workers": True}
    cases = {
        "cache": ({}, {}),
        "new_order": ({"train_dataset": Reordered()}, {}),
        "persistent": ({}, persistent),
        "list": ({"train_dataset": passages(12), **after_each_epoch(random.shuffle)}, {}),
        "rows": (after_each_epoch(lambda data: random.shuffle(data.rows)), {}),
        "array": (after_each_epoch(lambda data: np.random.shuffle(data.order)), {}),
        "reads": ({"train_dataset": Subset(Counted(), range(11))}, {}),
        "calls": ({"data_collator": Collator()}, workers),
        "global": ({"data_collator": counting}, {}),
        "stale_epoch": ({"train_dataset": Reordered()}, persistent),
        "stale_global": ({"data_collator": shortening, **after_each_epoch(lengthen)}, persistent),
    }
    run, *names = sys.argv[1:]
    for name in names:
        given, settings = cases[name]
        given = {"train_dataset": Passages(), **given}
        trainer = trainer_of(llama(), "out", run != "oracle", given=given, **settings)
        try:
            trainer.train()
            write_outcome(trainer, f"{run}-{name}")
        except elastic.TrainingError as error:
            open(name, "w").write(str(error))
"""
ACCEPTED = ("cache", "new_order", "persistent")
REFUSED = {
    "list": "changing dataset in place",
    "rows": "changing dataset.rows in place",
    "array": "changing dataset.order in place",
    "reads": "a count that loading a batch changes, dataset.dataset.reads",
    "calls": ".calls, since each worker would have its own",
    "global": "a count that loading a batch changes, batches",
    "stale_epoch": "dataloader_persistent_workers with a change to dataset.order",
    "stale_global": "dataloader_persistent_workers with a change to length",
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("data"))
    try:
        script = cluster.write("train.py", SCRIPT)
        run_plain(cluster, script, "oracle", *ACCEPTED)
        cluster.run("--nproc-per-node", 2, script, "two", *ACCEPTED, *REFUSED, env=HERE)
    finally:
        cluster.close()
    return cluster


@pytest.mark.parametrize("name", ACCEPTED)
def test_caches_and_orders_made_from_the_epoch_train_as_in_a_plain_trainer(ran, name):
    assert_same(outcome(ran, f"two-{name}"), outcome(ran, f"oracle-{name}"))


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_change_is_refused_by_name(ran, name):
    assert REFUSED[name] in (ran.folder / name).read_text()
