"""What a stream gives, on any number of ranks and through any restarts."""

import dataclasses
import os
import random
import signal
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest

from elastic import TrainingError
from elastic.runtime.loop.step import LoopContext
from tests.support.streaming import Lines, as_bytes, unshuffled, write_corpus
from tests.unit.runtime.data.simulated_ranks import SimulatedJob, stream_of


def contents(job):
    return [
        {seed: list(map(as_bytes, batch)) for seed, batch in step.items()} for step in job.batches
    ]


def counting(shard, shards, position):
    for number in range(position or 0, 1000):
        yield (shard, number), number + 1


def any_job(rng, folder):
    shards = rng.randint(1, 6)
    files = write_corpus(folder, [rng.randint(1, 25) for _ in range(shards + rng.randrange(4))])
    sizes = {"global_batch": rng.randint(1, 13), "micro_batch": rng.randint(1, 5)}
    return files, sizes | {"shards": shards, "pack": rng.choice([None, 1, 7, 64])}


def restart_often(rng, job, steps):
    while left := steps - len(job.batches):
        job.run(rng.randint(1, min(left, 5)), ranks=rng.randint(1, 9))
    return job


@pytest.mark.parametrize("seed", range(25))
def test_unshuffled_it_is_the_files_in_turn_whatever_the_restarts(tmp_path, seed):
    rng = random.Random(seed)
    files, options = any_job(rng, tmp_path)
    job = restart_often(rng, SimulatedJob(Lines(files), shuffle=False, **options), 15)

    expected = unshuffled(files, 15, **options)
    assert [sorted(step.values()) for step in contents(job)] == list(map(sorted, expected))


@pytest.mark.parametrize("seed", range(25))
def test_shuffled_it_has_the_samples_and_seeds_of_one_undisturbed_rank(tmp_path, seed):
    rng = random.Random(seed)
    files, options = any_job(rng, tmp_path)
    options |= {"shuffle": rng.choice([True, 2, 5, 16]), "seed": seed}
    job = restart_often(rng, SimulatedJob(Lines(files), **options), 15)

    alone = SimulatedJob(Lines(files), **options).run(15)
    assert (contents(job), job.names, job.saved) == (contents(alone), alone.names, alone.saved)


def test_it_starts_again_in_each_epoch_with_that_epochs_shuffle():
    def whole_window(epoch):
        return SimulatedJob(counting, shards=1, shuffle=8, epoch=epoch).run(1).run(1, 3).samples

    orders = [tuple(whole_window(epoch)) for epoch in range(3)]

    assert len(set(orders)) == 3
    assert all(sorted(order) == [(0, number) for number in range(8)] for order in orders)


def test_the_order_and_the_stored_positions_never_change():
    job = SimulatedJob(counting, shuffle=4, seed=7).run(3)
    position = (
        '{"epoch":0,"start":4,"after":4,"size":4,"seed":544875424257993482,'
        '"first":"eb8a271e1e70f1b5","taken":2,"packed":0}'
    )
    assert [number for _, number in job.samples] == [1, 2, 2, 3, 3, 0, 0, 1, 6, 4, 4, 6]
    assert list(job.batches[2]) == [548045453263390040, 7580089535183707203]
    assert job.saved == {"batch": 3, "given": [6, 6], "positions": {0: position, 1: mock.ANY}}


def test_each_epoch_uses_each_sample_once_in_another_order(tmp_path):
    files = write_corpus(tmp_path, [12, 12])
    lines = sorted(line for file in files for line in file.read_bytes().splitlines(True))
    samples = SimulatedJob(Lines(files)).run(18).samples

    epochs = [samples[at : at + 24] for at in (0, 24, 48)]
    assert [sorted(epoch) for epoch in epochs] == [lines] * 3 and epochs[0] != epochs[2]
    assert SimulatedJob(Lines(files), seed=1).run(6).samples != epochs[0]


def test_a_short_shard_is_not_used_more_than_a_long_one(tmp_path):
    job = SimulatedJob(Lines(write_corpus(tmp_path, [2, 18]))).run(30)
    assert set(Counter(job.samples).values()) == {6}


@pytest.mark.parametrize("shuffle, pack, most", [(False, None, 1), (16, None, 16), (16, 32, 16)])
def test_resuming_reads_one_window_again_for_each_shard(tmp_path, shuffle, pack, most):
    files = write_corpus(tmp_path, [2000] * 4)
    options = {"shards": 4, "global_batch": 8, "shuffle": shuffle, "pack": pack}
    straight = Lines(files)
    resumed = Lines(files)
    SimulatedJob(straight, **options).run(301)
    SimulatedJob(resumed, **options).run(300).run(1, ranks=4)

    assert straight.read > 2400 and 0 < resumed.read - straight.read <= 4 * most


def test_a_position_is_small_however_long_the_document_that_is_being_packed():
    def books(shard, shards, position):
        for number in range(position or 0, 9):
            tokens = np.arange(100_000) + number
            yield {"input_ids": tokens, "labels": -tokens, "title": "A book"}, number + 1

    job = SimulatedJob(books, shards=1, pack=10, shuffle=False).run(2).run(1, ranks=2)

    assert len(job.saved["positions"][0]) < 200
    rows = sorted((row["input_ids"].tolist(), row["labels"].tolist()) for row in job.samples)
    assert rows == [(row.tolist(), (-row).tolist()) for row in np.arange(120).reshape(12, 10)]


def test_a_position_may_be_a_buffer_that_the_stream_goes_on_changing():
    def pairs(shard, shards, position):
        position = position or {"next": 0, "buffer": []}
        while True:
            while len(position["buffer"]) < 2:
                position["buffer"] += range(position["next"], position["next"] + 3)
                position["next"] += 3
            yield [position["buffer"].pop(0) for _ in "ab"], position

    job = SimulatedJob(pairs, shards=1, shuffle=False).run(1).run(2).run(1)
    assert job.samples == np.arange(32).reshape(16, 2).tolist()


def test_random_augmentation_follows_the_sample_and_leaves_the_scripts_generators():
    def noisy(shard, shards, position):
        for _, after in counting(shard, shards, position):
            yield (random.random(), np.random.random()), after

    before = random.getstate()
    job = SimulatedJob(noisy, shuffle=3).run(2, ranks=3).run(3, ranks=2)

    assert job.batches == SimulatedJob(noisy, shuffle=3).run(5).batches
    assert len(set(job.samples)) == 20 and random.getstate() == before


@pytest.mark.parametrize("ranks", range(1, 12))
@pytest.mark.parametrize("shards", [1, 8, 16])
def test_the_advised_numbers_of_shards_need_no_more_rounds_than_an_indexed_dataset(ranks, shards):
    job = SimulatedJob(counting, shards=shards, global_batch=16, shuffle=False).run(3, ranks)
    assert job.rounds == [-(-8 // ranks)] * 3


def test_a_step_names_its_samples_by_shard_and_number():
    job = SimulatedJob(counting, shards=3, global_batch=5, shuffle=False).run(2).run(2)
    assert [name for names in job.names for name in names] == job.samples


def test_other_sizes_or_another_seed_neither_repeat_nor_skip_a_sample(tmp_path):
    files = write_corpus(tmp_path, [30, 30])
    job = SimulatedJob(Lines(files), shuffle=7).run(3)
    job.run(2, global_batch=12, micro_batch=3, seed=5).run(12, 2, global_batch=2, micro_batch=1)
    assert len(job.samples) == len(set(job.samples)) == 60


def test_other_shards_are_refused():
    with pytest.raises(TrainingError, match=r"positions of 2 shards.* Go on with shards=2"):
        SimulatedJob(counting).run(1).run(1, shards=3)


@pytest.mark.parametrize("loaders", [0, 2])
@pytest.mark.parametrize("restart_at", [1, 3, 4])
def test_skipped_batches_are_read_and_dropped_once(restart_at, loaders):
    whole = SimulatedJob(counting).run(10)
    job = SimulatedJob(counting, loaders=loaders).run(restart_at, 2, skips=((3, 7),))
    job.run(6 - restart_at, skips=((3, 7),))

    assert job.batches == whole.batches[:3] + whole.batches[7:] and job.saved == whole.saved


@pytest.mark.parametrize("loaders", [1, 2, 9])
def test_loaders_change_neither_samples_nor_positions_and_end_with_the_loop(tmp_path, loaders):
    files = write_corpus(tmp_path, [20, 9, 31])
    options = {"shards": 3, "pack": 9, "shuffle": 4}
    lines = Lines(files)
    before = psutil.Process().children()
    job = SimulatedJob(lines, loaders=loaders, **options).run(4).run(5)

    plain = SimulatedJob(Lines(files), **options).run(9)
    assert (contents(job), job.saved) == (contents(plain), plain.saved)
    assert lines.read == 0 and psutil.Process().children() == before


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda: 1 / 0, "(?s)a loader has failed.*ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "a loader's process has died"),
        (lambda: None, "has returned None"),
    ],
)
def test_a_loaders_fault_reaches_the_worker(fault, message):
    with pytest.raises(RuntimeError, match=message):
        SimulatedJob(lambda *_: fault(), loaders=1).run(1)


def test_files_that_have_changed_are_refused(tmp_path):
    files = write_corpus(tmp_path, [30, 30])
    job = SimulatedJob(Lines(files)).run(2).run(1)

    files[1].write_bytes(b"a new line\n" + files[1].read_bytes())
    with pytest.raises(TrainingError, match="shard 1 of this Lines does not give what it gave"):
        job.run(1)


class Hundred:
    """A stream with a state of its own."""

    def __init__(self, first=0, stride=1):
        self.next = first
        self.stride = stride

    def shard(self, shards, shard):
        return type(self)(shard, shards)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]

    def __iter__(self):
        while self.next < 100:
            self.next += self.stride
            yield self.next - self.stride


def test_any_iterable_with_shards_and_a_state_is_a_stream():
    job = SimulatedJob(Hundred(), shuffle=7).run(11, ranks=3).run(14, ranks=2)
    assert sorted(job.samples) == list(range(100))


def kind(**methods):
    return type("Feed", (Hundred,), methods)()


def forgetful(shard, shards, position):
    yield from counting(shard, shards, None)


def one_behind(shard, shards, position):
    yield from ((sample, after - 1) for sample, after in counting(shard, shards, position))


def giving(*samples):
    """They are in shard 0 alone."""

    def given(shard, shards, position):
        numbered = list(enumerate(samples if shard == 0 else [[]]))
        return ((sample, number + 1) for number, sample in numbered[position or 0 :])

    return given


@pytest.mark.parametrize(
    "dataset, options, message",
    [
        (counting(0, 1, None), {}, r"generator counting\(...\) has been called already"),
        (iter([1]), {}, r"this list_iterator lacks shard\(\), state_dict\(\) and load_state"),
        (kind(state_dict=None), {}, r"this Feed lacks state_dict\(\)\."),
        (Hundred, {}, "the class Hundred. Give an instance"),
        (kind(shard=lambda self, *_: self), {}, "must return a new stream"),
        (kind(load_state_dict=lambda *_: None), {}, "this Feed cannot resume"),
        (lambda: iter([1]), {}, r"takes \(\), so it cannot be told where to resume"),
        (lambda *_: iter([b"text"]), {}, "yielded b'text', with no position"),
        (lambda *_: iter([(1, np.zeros(2))]), {}, "holds a numpy.ndarray"),
        (forgetful, {}, "the stream forgetful cannot resume"),
        (one_behind, {}, "the stream one_behind cannot resume"),
        (giving(), {}, "shard 0 of the stream given is empty"),
        (giving("text"), {"pack": 4}, "pack= needs token ids, .* has given 'text'"),
        (giving({"text": [1]}), {"pack": 4}, "pack= needs token ids"),
        (giving([0.5]), {"pack": 4}, "pack= needs token ids"),
        (giving({"input_ids": [1], "labels": [1, 2]}), {"pack": 4}, "as many labels"),
        (giving({"input_ids": [1], "labels": [1]}, [2]), {"pack": 4}, "only some samples"),
        (giving([], []), {"pack": 4}, "no tokens to pack"),
        (counting, {"shards": None}, "a stream needs shards=.* With shards=2,"),
        (counting, {"shards": 0}, "shards cannot be 0"),
        (counting, {"pack": 0}, "pack cannot be 0"),
        (counting, {"shuffle": -1}, "shuffle cannot be -1"),
        ([1, 2], {}, "this list has a length and is indexed. Leave them out"),
        ({"train": Hundred()}, {}, r"such as dataset\['train'\]"),
        ({"train": [1, 2]}, {"shards": None}, r"such as dataset\['train'\]"),
        (None, {}, "Give job.steps dataset= too"),
    ],
)
def test_what_cannot_work_is_named_with_its_fix(dataset, options, message):
    with pytest.raises(TrainingError, match=message):
        SimulatedJob(dataset, **options).run(1)


@pytest.mark.parametrize(
    "state, message", [([1], "must then be a dict"), ({"elastic.stream": 1}, "Rename that key")]
)
def test_the_state_must_have_room_for_the_positions(state, message):
    with pytest.raises(TrainingError, match=message):
        stream_of(counting).kept_with(state)


def test_a_stream_that_ignores_its_shard_is_refused_and_one_with_a_common_header_is_not():
    def lines(shard, shards, position, differs_at):
        for number in range(position or 0, 40):
            yield (number, shard * (number == differs_at)), number + 1

    SimulatedJob(partial(lines, differs_at=30)).run(2, ranks=3).run(1)

    with pytest.raises(TrainingError, match="shards 0 and 1 of the stream lines begin with the"):
        SimulatedJob(partial(lines, differs_at=None)).run(1, ranks=3)


@pytest.mark.parametrize("reads_batch_index", [True, False])
def test_skipping_is_refused_if_the_script_loads_its_data_by_the_step(reads_batch_index):
    data = stream_of(None, global_batch=None, micro_batch=None, shards=None)
    trained = []

    def train():
        for step in data.steps(LoopContext(range(4), print, skips=((2, 5),))):
            trained.append(step.batch_index if reads_batch_index else step.index)

    if reads_batch_index:
        train()
        assert trained == [0, 1, 5, 6]
    else:
        with pytest.raises(TrainingError, match=r"does not read step\.batch_index"):
            train()
        assert trained == [0, 1]


def test_the_trial_looks_into_a_dataclass_and_says_nothing_of_other_objects(capsys):
    def wrapped(stream, kind):
        return lambda *place: ((kind(sample), after) for sample, after in stream(*place))

    with pytest.raises(TrainingError, match="cannot resume"):
        SimulatedJob(wrapped(forgetful, dataclasses.make_dataclass("Row", ["ids"]))).run(1)
    SimulatedJob(wrapped(counting, lambda _: object())).run(1)

    assert capsys.readouterr().err == ""
