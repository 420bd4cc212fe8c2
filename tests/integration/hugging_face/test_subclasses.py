"""What a script's own subclass of `Trainer` does around the loop."""

import re
import textwrap
from pathlib import Path

import pytest

from tests.integration.hugging_face.outcomes import HERE, assert_same, outcome, run_plain

SCRIPT = """
    import os, signal, sys
    from torch.utils.data import DataLoader
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint
    from tuning import GENERATION, lora, trainer_of, write_outcome

    class Resuming(Trainer):
        def train(self, resume_from_checkpoint=None, *arguments):
            return super().train(get_last_checkpoint(self.args.output_dir), *arguments)

    class Killer(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert isinstance(trainer.get_train_dataloader(), DataLoader)
            if (name, GENERATION, state.global_step) == ("killed", 1, 7):
                os.kill(os.getpid(), signal.SIGKILL)

    name = sys.argv[1]
    os.makedirs(name, exist_ok=True)
    saving = {"save_strategy": "steps", "save_steps": 4}
    given = {"callbacks": [Killer()]}
    trainer = trainer_of(lora(), name, attach=True, kind=Resuming, given=given, **saving)
    trainer.train()
    write_outcome(trainer, name)
"""
THAWING = """
    import os, signal, sys, torch
    from transformers import TrainerCallback
    from tuning import GENERATION, RANK, llama, trainer_of, write_outcome

    class Thawing(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.model.norm.requires_grad_(False)
            torch.nn.init.constant_(model.model.norm.weight, 0.5)

        def on_epoch_begin(self, args, state, control, model, optimizer, **_):
            if state.epoch == 1:
                model.model.embed_tokens.requires_grad_(True)
                optimizer.add_param_group({"params": model.model.embed_tokens.parameters()})
            for group in optimizer.param_groups:
                group["lr"] /= 2

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.model.norm.requires_grad_(True)
            if (name, RANK) == ("killed", 0) and (GENERATION, state.global_step) in KILLS:
                os.kill(os.getpid(), signal.SIGKILL)

    KILLS = ((1, 4), (2, 6), (3, 9))
    name = sys.argv[1]
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    given = {"callbacks": [Thawing()], "optimizers": (optimizer, scheduler)}
    trainer = trainer_of(model, name, name != "oracle", given=given)
    trainer.train()
    write_outcome(trainer, name)
"""
CURRICULUM = """
    import os, signal, sys
    from transformers import TrainerCallback
    from tuning import GENERATION, RANK, collate, llama, passages, trainer_of, write_outcome

    class Passages:
        def __init__(self):
            self.rows, self.epoch, self.length = passages(23), 0, 3

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            tokens = self.rows[index]["input_ids"][: self.length]
            return {"input_ids": [(token + self.epoch) % 64 for token in tokens]}

        def set_epoch(self, epoch):
            self.epoch = epoch

        def lengthen(self):
            self.length = self.length + 2
            self.rows = self.rows[5:] + self.rows[:5]

    def repeat_last(samples):
        return samples[-1:] * len(samples)

    class Collator:
        ignored = 0

        def __init__(self):
            self.transform = None

        def __call__(self, samples):
            batch = collate(self.transform(samples) if self.transform else samples)
            batch["labels"][:, : self.ignored] = -100
            return batch

    class Curriculum(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **_):
            collator.ignored = 2 - int(state.epoch) % 2
            if state.epoch == 0:
                collator.transform = repeat_last

        def on_epoch_end(self, args, state, control, train_dataloader, **_):
            train_dataloader.dataset.lengthen()

        def on_step_end(self, args, state, control, **_):
            if (name, RANK, GENERATION, state.global_step) == ("killed", 0, 1, 6):
                os.kill(os.getpid(), signal.SIGKILL)

    name, collator = sys.argv[1], Collator()
    given = {"callbacks": [Curriculum()], "train_dataset": Passages(), "data_collator": collator}
    settings = {"num_train_epochs": 3, "dataloader_num_workers": 1}
    trainer = trainer_of(llama(), name, name != "oracle", given=given, **settings)
    trainer.train()
    write_outcome(trainer, name)
"""
MID_EPOCH = """
    import multiprocessing, os, signal, sys
    import torchmetrics
    from torch.utils.data import Subset
    from transformers import Trainer, TrainerCallback
    from tuning import GENERATION, RANK, collate, llama, passages, trainer_of, write_outcome

    class Passages:
        def __init__(self):
            self.rows, self.shift, self.settings = passages(43), 0, {"length": 3}

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            tokens = self.rows[index]["input_ids"][: self.settings["length"]]
            return {"input_ids": [(token + self.shift) % 64 for token in tokens]}

    class Collator:
        ignored = 0

        def __call__(self, samples):
            batch = collate(samples)
            batch["labels"][:, : self.ignored] = -100
            return batch

    class Measuring(Trainer):
        def compute_loss(self, model, inputs, *arguments, **keywords):
            self.tokens(inputs["attention_mask"].sum())
            return super().compute_loss(model, inputs, *arguments, **keywords) * weight.value

        def log(self, logs, start_time=None):
            super().log(logs | {"tokens": self.tokens.compute().item()}, start_time)

    class Curriculum(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            dataset.shift = state.global_step

        def on_step_end(self, args, state, control, **_):
            dataset.shift = state.global_step
            dataset.settings["length"] += 1
            collator.ignored = state.global_step % 3
            weight.value *= 0.9
            if (name, RANK) == ("killed", 0) and (GENERATION, state.global_step) in KILLS:
                os.kill(os.getpid(), signal.SIGKILL)

    KILLS = ((1, 3), (2, 9))
    name, dataset, collator = sys.argv[1], Passages(), Collator()
    weight = multiprocessing.Value("d", 1.0)
    data = {"train_dataset": Subset(dataset, range(43)), "data_collator": collator}
    given = {"callbacks": [Curriculum()], **data}
    settings = {"dataloader_num_workers": 1, "num_train_epochs": 3}
    trainer = trainer_of(llama(), name, name != "oracle", kind=Measuring, given=given, **settings)
    trainer.tokens = torchmetrics.SumMetric()
    trainer.train()
    write_outcome(trainer, name)
"""
OWN_OBJECTS = """
    import argparse, os, random, signal, sys
    import numpy as np, torch
    from curricula import Pace
    from transformers import Trainer, TrainerCallback
    from tuning import GENERATION, RANK, llama, trainer_of, write_outcome

    class Counting(Trainer):
        def compute_loss(self, model, inputs, *arguments, **keywords):
            self.deep["a"]["b"]["c"]["d"]["e"]["tokens"] += inputs["attention_mask"].sum().item()
            return super().compute_loss(model, inputs, *arguments, **keywords)

        def log(self, logs, start_time=None):
            super().log(logs | self.deep["a"]["b"]["c"]["d"]["e"], start_time)

    class Shaking(TrainerCallback):
        def __init__(self):
            self.generators = [np.random.default_rng(1), np.random.RandomState(2)]
            self.of_torch, self.late = torch.Generator().manual_seed(3), None
            self.probe = torch.nn.Linear(1, 1)
            self.pace, self.paces, self.late_pace = Pace(), [Pace()], None
            self.optimizer = torch.optim.Adam(self.probe.parameters(), lr=0.1)
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)

        def on_epoch_begin(self, args, state, control, **_):
            self.of_epoch = shared.random()

        def on_step_end(self, args, state, control, model, **_):
            if (name, RANK) == ("killed", 0) and (GENERATION, state.global_step) in KILLS:
                os.kill(os.getpid(), signal.SIGKILL)
            self.late = self.late or np.random.default_rng(4)
            drawn = [generator.random() for generator in (*self.generators, self.late, shared)]
            self.late_pace = self.late_pace or Pace()
            paces = [self.pace, *self.paces, pace, *[self.late_pace] * (name == "late")]
            options.noise *= 0.9
            drawn += [options.noise, *(each.advance() for each in paces)]
            noise = torch.rand(1, generator=self.of_torch) + sum(drawn) + self.of_epoch
            output = self.probe(noise)
            output.square().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            model.model.norm.weight.data += (noise + output.detach()) / 100

    KILLS = ((1, 4), (2, 6))
    name, shared, model = sys.argv[1], random.Random(0), llama()
    pace, options = Pace(), argparse.Namespace(noise=1.0)
    torch.manual_seed(0)
    given = {"callbacks": [Shaking()]}
    trainer = trainer_of(model, name, name != "oracle", kind=Counting, given=given)
    trainer.deep = {"a": {"b": {"c": {"d": {"e": {"tokens": 0}}}}}}
    trainer.train()
    write_outcome(trainer, name)
"""
CONTAINERS = """
    import threading

    class Link:
        __slots__ = ("value", "earlier")

    class Buffer:
        def __init__(self):
            self.lock, self.last, self.by_parity = threading.Lock(), None, {}

        def __len__(self):
            return len(self.by_parity)

        def __getitem__(self, parity):
            return self.by_parity[parity].value

        def push(self, value):
            link = Link()
            link.value, link.earlier = value, self.last
            with self.lock:
                self.last = self.by_parity[value % 2] = link

    class Stopper:
        def __init__(self):
            self.file, self.bad, self.token = open("stopper.log", "a"), 0, ""

        def close(self):
            self.file.close()
"""
OBJECTS = """
    import array, collections, concurrent.futures, dataclasses, datetime, io, logging
    import os, signal, sys, time
    from pathlib import Path
    import networkx, numpy as np, pandas as pd, torch, tqdm
    from containers import Buffer, Stopper
    from tuning import GENERATION, TrainerCallback, llama, trainer_of

    @dataclasses.dataclass
    class Record:
        step: int
        file: Path

    Point = collections.namedtuple("Point", "step loss")

    def late_rule():
        pass

    class Recording(TrainerCallback):
        def __init__(self):
            self.rows, self.steps = pd.DataFrame(), array.array("i")
            self.counts = pd.Series(0, index=["even", "odd"], name="steps")
            self.large = pd.DataFrame({"loss": np.zeros(70_000), "kind": pd.Categorical(["a"] * 70_000)})
            self.buffer, self.stopper, self.graph = Buffer(), Stopper(), networkx.Graph()
            self.slots, self.grown, self.records, self.best = [0.0] * 99, [], [], None
            self.sums, self.is_past_two = {}, False
            self.points, self.stamps, self.futures, self.rules = [], [], [], []
            self.rule, self.buffer.order = torch.nn.functional.l1_loss, iter(range(99))
            self.bar, self.logger = tqdm.tqdm(file=io.StringIO()), logging.getLogger("mine")

        def on_step_end(self, args, state, control, model, **_):
            step = state.global_step
            if name == "killed" and (GENERATION, step) in ((1, 4), (2, 8)):
                os.kill(os.getpid(), signal.SIGKILL)
            row = {"step": step, "note": f"at {step}", "day": pd.Timestamp(2020, 1, step)}
            self.rows = pd.concat([self.rows, pd.DataFrame([row])], ignore_index=True)
            self.counts.iloc[step % 2] += 1
            self.steps.append(step)
            shared.loc[len(shared)] = [step, step / 3]
            self.large.loc[step, "loss"] = scores[step] = on_host[step] = self.slots[step] = step / 3
            self.buffer.push(step)
            self.stopper.bad += 1
            self.stopper.token = "secret"
            self.graph.add_edge(step, step // 2, day=datetime.date(2020, 1, step))
            self.grown += [step] * 30
            self.records.append(Record(step, Path(str(step))))
            if step == 3:
                self.best, self.is_past_two = self.records[-1], True
                self.rule = (lambda: 0) if name == "replaced" else late_rule
                self.rules += [late_rule] * (name == "added")
                name == "drawn" and next(self.buffer.order)
            weight = model.model.norm.weight
            self.sums[weight] = self.sums.get(weight, 0) + weight.detach()
            self.points.append(Point(step, step / 3))
            self.stamps.append((row["day"], time.gmtime(step), weight.dtype, weight.shape))
            self.futures.append(concurrent.futures.Future())
            self.bar.update()
            self.logger.info("a step")
            if name == "hidden":
                hidden.append(np.ma.masked_array([step]))

    name, callback, hidden = sys.argv[1], Recording(), []
    shared = alias = pd.DataFrame(columns=["step", "third"])
    scores, on_host = np.zeros(70_000), torch.zeros(70_000)
    trainer_of(llama(), name, name != "oracle", given={"callbacks": [callback]}).train()
    for table in (callback.rows, callback.counts, alias, callback.large[:12]):
        print("value", repr(table.to_csv()), repr(str(table.dtypes)))
    buffer, graph = callback.buffer, callback.graph
    print("value", callback.steps, scores.sum(), on_host.sum(), callback.slots, callback.grown)
    print("value", buffer.last.earlier.earlier.earlier.value, buffer.last is buffer.by_parity[0])
    print("value", graph.edges(data=True), graph[1][2] is graph[2][1], callback.stopper.bad)
    print("value", callback.points, callback.stamps, callback.rule.__name__)
    print("value", callback.records, callback.best, callback.is_past_two)
    print("value", [total.sum().round(decimals=3) for total in callback.sums.values()])
"""  # noqa: E501
CURRICULA = """
    import random

    class Level:
        value = 0.0

    class Pace:
        def __init__(self):
            self.level, self.generator, self.seen = Level(), random.Random(0), []

        def advance(self):
            self.seen.append(self.generator.random())
            self.level.value += 0.1
            return self.level.value * sum(self.seen) / 10
"""
STOPPING = """
    import sys
    from tuning import TrainerCallback, collate, llama, trainer_of, write_outcome

    class Curriculum(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **_):
            self.length = 3 + int(state.epoch)

        def on_epoch_end(self, args, state, control, **_):
            control.should_training_stop |= name == "stopped" and state.epoch == 2

    def shortening(samples):
        return collate([{"input_ids": row["input_ids"][: curriculum.length]} for row in samples])

    name, curriculum = sys.argv[1], Curriculum()
    given = {"callbacks": [curriculum], "data_collator": shortening}
    trainer = trainer_of(llama(), name, name != "oracle", given=given, num_train_epochs=3)
    trainer.train()
    write_outcome(trainer, name)
"""
UNRESTORABLE = """
    import functools, shutil
    import elastic
    from tuning import Trainer, TrainerCallback, collate, llama, trainer_of

    class Drawing(Trainer):
        def compute_loss(self, *arguments, **keywords):
            return super().compute_loss(*arguments, **keywords) * next(weights)

    class Wrapping:
        def __init__(self):
            self.inner = collate

        def __call__(self, samples):
            return self.inner(samples)

    def after(event, change):
        return [type("Changing", (TrainerCallback,), {event: lambda *_, **__: change()})()]

    def replace():
        collator.inner = functools.partial(collate)

    weights, collator = iter(range(99)), Wrapping()
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    cases = {
        "iterator": {"kind": Drawing},
        "function": {"given": {"data_collator": collator, "callbacks": after("on_step_end", replace)}},
        "repeated": {"given": {"data_collator": collator, "callbacks": after("on_epoch_begin", replace)}},
        "best": {"given": {"callbacks": after("on_save", lambda: shutil.rmtree("best"))}, **best},
    }
    for name, settings in cases.items():
        try:
            trainer_of(llama(), name, True, samples=13, **settings).train()
            print(name, "trains")
        except elastic.TrainingError as error:
            print(name, error)
"""  # noqa: E501


@pytest.mark.long
def test_changes_within_an_epoch_reach_loader_workers_at_the_next_through_kills(cluster):
    pytest.importorskip("torchmetrics")
    script = cluster.write("train.py", MID_EPOCH)
    flags = ("--nproc-per-node", 2, "--snapshot-every", 1, "--max-restarts", 2)

    run_plain(cluster, script, "oracle")
    node = cluster.run(*flags, script, "killed", env=HERE)

    assert node.stderr.count("from memory") == 2
    assert_same(outcome(cluster, "killed"), outcome(cluster, "oracle"))


@pytest.mark.long
def test_generators_optimizers_and_deep_counts_of_the_scripts_own_outlast_kills(cluster):
    library = cluster.write("site-packages/curricula.py", CURRICULA)
    path = f"import sys; sys.path.append({str(Path(library).parent)!r})\n"
    script = cluster.write("train.py", path + textwrap.dedent(OWN_OBJECTS))
    flags = ("--nproc-per-node", 2, "--snapshot-every", 1, "--max-restarts", 2)

    run_plain(cluster, script, "oracle")
    node = cluster.run(*flags, script, "killed", env=HERE)

    assert node.stderr.count("from memory") == 2
    assert_same(outcome(cluster, "killed"), outcome(cluster, "oracle"))
    late = cluster.run(script, "late", env=HERE, code=1)
    assert "late_pace, a Pace that is made during the training" in late.output


def with_containers(cluster):
    pytest.importorskip("pandas")
    library = cluster.write("site-packages/containers.py", CONTAINERS)
    path = f"import sys; sys.path.append({str(Path(library).parent)!r})\n"
    return cluster.write("train.py", path + textwrap.dedent(OBJECTS))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_callbacks_objects_and_large_values_outlast_kills(cluster, workers):
    script = with_containers(cluster)
    flags = ("--nproc-per-node", workers, "--snapshot-every", 1, "--max-restarts", 2)

    oracle = cluster.run(script, "oracle", env=HERE)
    node = cluster.run(*flags, "--checkpoint-dir", "saved", script, "killed", env=HERE)

    expected = re.findall("value .*", oracle.stdout)
    assert len(expected) == 10
    assert node.stderr.count("from memory") == 2
    assert sorted(re.findall("value .*", node.stdout)) == sorted(expected * workers)
    stored = b"".join(file.read_bytes() for file in cluster.folder.glob("saved/step-*/*"))
    assert b"containers.Link" in stored
    assert b"secret" not in stored


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ("hidden", "changing hidden .*MaskedArray"),
        ("replaced", "replacing Recording.rule "),
        ("added", "changing Recording.rules .*function"),
        ("drawn", "changing Recording.buffer.order .*iterator"),
    ],
)
def test_a_change_that_cannot_be_saved_is_refused_with_no_fault(cluster, change, refusal):
    node = cluster.run("--snapshot-every", 1, with_containers(cluster), change, env=HERE, code=1)

    assert re.search(f"does not support {refusal}", node.output)


@pytest.mark.long
def test_a_job_that_stopped_after_an_epoch_goes_on_with_what_the_next_sets(cluster):
    script = cluster.write("train.py", STOPPING)

    run_plain(cluster, script, "oracle")
    cluster.run("--checkpoint-dir", "saved", script, "stopped", env=HERE)
    node = cluster.run("--checkpoint-dir", "saved", script, "resumed", env=HERE)

    assert "resuming at step 10" in node.stderr
    assert_same(outcome(cluster, "resumed"), outcome(cluster, "oracle"))


@pytest.mark.long
def test_what_a_restart_could_not_bring_back_is_refused_on_one_worker_too(cluster):
    printed = cluster.run(cluster.write("train.py", UNRESTORABLE), env=HERE).stdout

    assert "iterator elastic.attach does not support drawing from the iterator weights" in printed
    assert "function elastic.attach does not support replacing collator" in printed
    assert "repeated trains" in printed
    assert "best load_best_model_at_end needs best/checkpoint-" in printed


@pytest.mark.long
def test_a_dataset_and_a_collator_that_change_with_the_epoch_do_so_through_a_kill(cluster):
    script = cluster.write("train.py", CURRICULUM)
    flags = ("--nproc-per-node", 2, "--snapshot-every", 1, "--max-restarts", 1)

    run_plain(cluster, script, "oracle")
    node = cluster.run(*flags, script, "killed", env=HERE)

    assert "generation 2" in node.stderr
    assert_same(outcome(cluster, "killed"), outcome(cluster, "oracle"))


@pytest.mark.long
def test_a_callback_that_thaws_layers_and_sets_rates_does_so_once_through_kills(cluster):
    script = cluster.write("train.py", THAWING)
    flags = ("--nproc-per-node", 2, "--snapshot-every", 1, "--max-restarts", 3)

    run_plain(cluster, script, "oracle")
    node = cluster.run(*flags, script, "killed", env=HERE)

    assert "generation 4" in node.stderr
    assert_same(outcome(cluster, "killed"), outcome(cluster, "oracle"))


@pytest.mark.long
def test_one_that_chooses_its_own_checkpoint_resumes_from_a_later_snapshot(cluster):
    script = cluster.write("train.py", SCRIPT)
    flags = ("--snapshot-every", 1, "--max-restarts", 1)

    nodes = [cluster.launch(*flags, script, name, env=HERE) for name in ("killed", "undisturbed")]

    assert [node.wait() for node in nodes] == [0, 0]
    assert_same(outcome(cluster, "killed"), outcome(cluster, "undisturbed"))


@pytest.mark.long
def test_its_counts_and_those_of_callbacks_outlive_two_kills(cluster):
    script = Path(__file__).with_name("counting.py")
    flags = ("--nproc-per-node", 2, "--snapshot-every", 1, "--max-restarts", 2)

    run_plain(cluster, script, "oracle")
    node = cluster.run(*flags, script, "killed", env=HERE)

    assert node.stderr.count("from memory") == 2
    assert_same(outcome(cluster, "killed"), outcome(cluster, "oracle"))
