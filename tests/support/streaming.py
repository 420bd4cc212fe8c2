"""Streams over text files, and what they must give, worked out with no code of ours."""

import itertools
import random
import re
from collections import defaultdict
from pathlib import Path

from elastic.runtime.data.sampler import LoadedMicroBatch


def write_corpus(folder, sizes, seed=0):
    """A file of so many lines for each size. No two lines are alike."""
    rng = random.Random(seed)
    files = []
    for number, size in enumerate(sizes):
        lines = (f"{number}.{line} {'ab' * rng.randrange(12)}z\n" for line in range(size))
        files.append(Path(folder, f"part-{number:02}.txt"))
        files[-1].write_text("".join(lines))
    return files


class Lines:
    """The generator over files that the docs show, with a count of the lines that it has read."""

    def __init__(self, files):
        self.files = sorted(files)
        self.read = 0

    def __call__(self, shard, shards, position):
        first, offset = position or (0, 0)
        for number, path in list(enumerate(self.files[shard::shards]))[first:]:
            with open(path, "rb") as file:
                file.seek(offset if number == first else 0)
                for line in file:
                    self.read += 1
                    yield line, (number, file.tell())


def unshuffled(files, steps, shards, global_batch, micro_batch, pack=None):
    """For each step, its micro-batches."""

    def samples_of(shard):
        parts = (files[part % shards :: shards] for part in itertools.count(shard))
        lines = (
            line for part in parts for file in part for line in file.read_bytes().splitlines(True)
        )
        tokens = itertools.chain.from_iterable(lines)
        while True:
            yield bytes(itertools.islice(tokens, pack)) if pack else next(lines)

    turns = itertools.cycle([samples_of(shard) for shard in range(shards)])
    sizes = [min(micro_batch, global_batch - at) for at in range(0, global_batch, micro_batch)]
    return [[list(itertools.islice(next(turns), size)) for size in sizes] for _ in range(steps)]


class Plain:
    """A backend with no framework, whose `forward_backward` returns the rank's micro-batches."""

    @staticmethod
    def load(dataset, collate, steps, loaders):
        for specs in steps:
            yield [LoadedMicroBatch([dataset[at] for at in spec.samples], spec) for spec in specs]

    @staticmethod
    def forward_backward(mesh, model, batches, **_):
        return batches

    @staticmethod
    def prepare_loader():
        pass


def as_bytes(sample):
    return sample if isinstance(sample, bytes) else bytes(sample.tolist())


def told_batches(*nodes):
    """For each step, every micro-batch that a rank has printed with `tell_batches`."""
    found = defaultdict(set)
    for step, text in re.findall(
        r"trains (\d+) on (\S+)\.", "".join(node.stdout for node in nodes)
    ):
        found[int(step)].add(tuple(map(bytes.fromhex, text.split(","))))
    return [found[step] for step in range(len(found))]


def tell_batches(step):
    for batch, spec in step._local_batch.batches:
        if not spec.is_padding:
            print(f"trains {step.index} on {','.join(as_bytes(sample).hex() for sample in batch)}.")
