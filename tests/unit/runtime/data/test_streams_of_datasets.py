"""Hugging Face's streams: each resumes exactly, or is refused. The oracle is plain iteration."""

import itertools
import json
import random
from unittest import mock

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import torch
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node

from elastic import TrainingError
from elastic.runtime.evaluate import evaluate
from tests.support.streaming import write_corpus
from tests.unit.runtime.data.simulated_ranks import SimulatedJob, stream_of


def marked(row):
    return {"text": row["text"] + "!"}


def regrouped(batch):
    return {"text": [text + end for text in batch["text"] for end in "ab"][1:]}


STAGES = {
    "plain": lambda stream: stream,
    "map": lambda stream: stream.map(marked),
    "indices": lambda stream: stream.map(
        lambda row, at: {"text": f"{row['text']}{at}"}, with_indices=True
    ),
    "batched": lambda stream: stream.map(regrouped, batched=True, batch_size=5),
    "dropping": lambda stream: stream.map(
        regrouped, batched=True, batch_size=3, drop_last_batch=True
    ),
    "filter": lambda stream: stream.filter(lambda row: sum(row["text"].encode()) % 3),
    "skip": lambda stream: stream.skip(5),
    "take": lambda stream: stream.take(21),
    "repeat": lambda stream: stream.repeat(2),
    "numpy": lambda stream: stream.with_format("numpy"),
    "interleave": lambda stream: interleave_datasets([stream, stream.map(marked)]),
    "mix": lambda stream: interleave_datasets([stream, stream.map(marked)], [0.7, 0.3], seed=1),
    "concatenate": lambda stream: concatenate_datasets([stream.map(), stream.map(marked)]),
}


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        patch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
        yield


def corpus_in(folder, lengths=(7, 10, 13, 16)):
    for file in write_corpus(folder, lengths):
        lines = file.read_text().splitlines()
        file.with_suffix(".json").write_text(
            "\n".join(json.dumps({"text": line}) for line in lines)
        )
        table = pyarrow.table({"text": lines})
        pyarrow.parquet.write_table(table, file.with_suffix(".parquet"), row_group_size=4)

    def load(kind="text"):
        files = f"{folder}/*.{kind.replace('text', 'txt')}"
        return datasets.load_dataset(kind, data_files=files, split="train", streaming=True)

    return load


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return corpus_in(tmp_path_factory.mktemp("corpus"))


def assert_resumes_exactly(stream):
    def plainly(shard):
        for epoch in itertools.count():
            part = stream.shard(2, (shard + epoch) % 2)
            part.set_epoch(epoch)
            yield from part

    rng = random.Random(0)
    job = SimulatedJob(stream, global_batch=6, micro_batch=3, shuffle=False)
    # As an earlier release began it, which took the stages that count rows too.
    with mock.patch("elastic.runtime.data.streams.hugging_face.check_counts_no_rows"):
        job.run(1)
    while len(job.batches) < 16:
        job.run(rng.randint(1, 3))
    for shard in range(2):
        found = [row for step in job.batches for row in list(step.values())[shard]]
        assert found == list(itertools.islice(plainly(shard), len(found)))


@pytest.mark.parametrize("stage", STAGES)
def test_a_stream_of_text_files_resumes_exactly_into_later_epochs(load, stage):
    assert_resumes_exactly(STAGES[stage](load()))


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_so_do_other_files(load, kind):
    assert_resumes_exactly(STAGES["batched"](load(kind)))


@pytest.mark.long
@pytest.mark.parametrize("first", STAGES)
def test_so_does_every_pair_of_stages(load, first):
    for second in STAGES.values():
        assert_resumes_exactly(second(STAGES[first](load())))


def test_resuming_opens_no_finished_file_and_maps_no_earlier_window(tmp_path):
    opened = []
    mapped = []

    def rows(files):
        for file in files:
            opened.append(file.name)
            yield from ({"text": line} for line in file.read_text().splitlines())

    def tokens(row):
        mapped.append(row)
        return {"input_ids": list(row["text"].encode())}

    files = write_corpus(tmp_path, [100] * 4)
    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": files}).map(tokens)
    job = SimulatedJob(stream, shuffle=8, pack=16).run(90)
    assert len(mapped) > 300
    opened.clear()
    mapped.clear()
    job.run(1, ranks=2)

    assert opened == ["part-01.txt", "part-03.txt"] and len(mapped) <= 2 * 2 * 8


# The last window begins in part-08. The state of `datasets` lags behind in files of one table.
@pytest.mark.parametrize("kind, last_unused", [("text", 7), ("parquet", 7), ("json", 6)])
def test_resuming_does_not_go_back_to_the_earlier_files(tmp_path, kind, last_unused):
    stream = corpus_in(tmp_path, [10] * 10)(kind)
    options = {"shards": 1, "shuffle": 4}
    straight = SimulatedJob(stream, **options).run(25)
    job = SimulatedJob(stream, **options).run(23)
    for file in tmp_path.glob(f"part-0[0-{last_unused}].*"):
        file.unlink()

    assert job.run(2, ranks=3).batches == straight.batches


def test_loaders_read_the_same(load):
    stream = load().map(marked)
    ahead = SimulatedJob(stream, loaders=2).run(5).run(9)
    assert ahead.batches == SimulatedJob(stream).run(14).batches


@pytest.mark.parametrize(
    "change, message",
    [
        (
            lambda stream: stream.shuffle(0, buffer_size=50).map(marked),
            r"of shuffle\(\).* shuffle=50\.",
        ),
        (lambda stream: interleave_datasets([stream, stream.shuffle(0)]), r"buffer of shuffle\(\)"),
        (lambda stream: interleave_datasets([stream, stream], [0.5, 0.5]), "Give it seed="),
        (
            lambda stream: concatenate_datasets([stream, stream.map(marked)]).map(marked),
            "on the other parts",
        ),
        (lambda stream: split_dataset_by_node(stream, 0, 2), r"split_dataset_by_node\(\) ties"),
        (lambda stream: stream.add_column("n", [*range(46)]), r"add_column\(\) counts rows from 0"),
        (lambda stream: stream.shard(4, 0), "has 1 file or other sources, too few for shards=2"),
        (lambda stream: datasets.IterableDatasetDict(train=stream), r"dataset\['train'\]"),
        (lambda stream: torch.utils.data.DataLoader(stream), r"Leave shards= out"),
    ],
)
def test_what_would_not_resume_exactly_is_refused(load, change, message):
    with pytest.raises(TrainingError, match=message):
        stream_of(change(load()))


def test_torchs_iterable_dataset_is_refused_even_with_a_length():
    class Feed(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

        def __len__(self):
            return 9

    with pytest.raises(TrainingError, match=r"this Feed lacks shard\(\), state_dict\(\) and load"):
        stream_of(Feed(), shards=None)


@pytest.mark.parametrize("stage", ["skip", "take", "indices"])
def test_a_stage_that_counts_rows_needs_one_shard(load, stage):
    stream = STAGES[stage](load()).map(marked)

    with pytest.raises(TrainingError, match="or use shards=1"):
        SimulatedJob(stream, shards=2).run(1)

    job = SimulatedJob(stream, shards=1, shuffle=False).run(2, ranks=3).run(2)
    assert job.samples == list(itertools.islice(stream, 16))


def test_an_evaluation_refuses_one_nodes_part_of_a_stream(load):
    with pytest.raises(TrainingError, match=r"Give job\.evaluate the whole stream"):
        evaluate(
            None,
            None,
            split_dataset_by_node(load(), 0, 2),
            loss_fn=None,
            weight=None,
            micro_batch=1,
            collate=None,
            loaders=0,
        )
