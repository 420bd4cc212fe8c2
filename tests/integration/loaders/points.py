"""A dataset and samplers that suit either framework."""

import numpy as np

LENGTH = 19
INPUTS = np.random.default_rng(0).normal(size=(LENGTH, 3))


class Points:
    """Each sample is an input, a target and its own index."""

    def __init__(self, script=None):
        self._script = script
        self.is_open = True

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        assert self.is_open
        if self._script:
            self._script.note("loaded", np.ravel(index).tolist())
        return INPUTS[index], INPUTS[index].sum(-1, keepdims=True), np.array(index)


class _Sampler:
    def __len__(self):
        return LENGTH


class Reshuffled(_Sampler):
    """Each order depends on all before it."""

    def __init__(self, generator):
        self.generator = generator
        self.indices = list(range(LENGTH))

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return iter(self.indices)


class Rotated(_Sampler):
    def set_epoch(self, epoch):
        self.shift = epoch

    def __iter__(self):
        return iter(np.roll(range(LENGTH), self.shift))


class Counting(_Sampler):
    """It counts its passes."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(range(LENGTH), self.passes))


class Unseeded(_Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(LENGTH))


class From(_Sampler):
    """The script tells it where to begin."""

    start = 0

    def __iter__(self):
        return iter(range(self.start, LENGTH))
