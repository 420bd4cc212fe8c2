"""Deals the batches that `Trainer` has in one process to any number of ranks."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import send_to_device
from torch.utils.data import DistributedSampler, RandomSampler

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face.patching import patched
from elastic.frameworks.hugging_face.training import one_process
from elastic.frameworks.hugging_face.training.data_checks import DataChangeCheck, load_checked
from elastic.frameworks.torch.training.batches import on_device
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch, derive_seed
from elastic.runtime.data.source import DataSource
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LocalBatch, LoopContext, Step


class ElasticBatches(DataSource):
    """The data of one `train`. Each epoch begins a new step, and may end with a short one."""

    # The rest of the epoch under way. Set by `steps`.
    _loaded: Generator[list[LoadedMicroBatch], None, None]
    _is_started: bool

    def __init__(self, mesh: JobMesh, *, trainer: Any, loader: Any, global_batch: int) -> None:
        super().__init__(mesh)
        args = trainer.args
        self._trainer = trainer
        self._dataset = loader.dataset
        self._loader = loader
        self.data_changes = DataChangeCheck(loader)
        self._global_batch = global_batch
        self._micro_batch = int(args.train_batch_size)
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self.accumulation = global_batch // self._micro_batch
        self._sampler = self._resumable(loader.sampler)
        self._dataset_length = len(self._dataset)
        self._length = len(self._sampler)
        if args.dataloader_drop_last:
            self._length -= self._length % self._micro_batch
        if not self._length:
            raise TrainingError("the train_dataset has too few samples for one batch.")
        self._micro_batches = math.ceil(self._length / self._micro_batch)
        self.steps_in_epoch = math.ceil(self._length / global_batch)
        # The micro-batches that each rank runs in a whole step.
        self.rounds = math.ceil(self.accumulation / mesh.data_size)
        # The order of the latest epoch, by its number.
        self._shuffled: dict[int, list[int]] = {}
        # This rank's part of the current step, and how many micro-batches all ranks have in it.
        self.current: list[LoadedMicroBatch] = []
        self.micro_batches_in_step = 0
        # While the loop lasts.
        self.loop: LoopContext | None = None

    @property
    def fields(self) -> dict[str, Any]:
        sizes = {"global_batch": self._global_batch, "micro_batch": self._micro_batch}
        return {"length": self._length, **sizes, "seed": self._seed}

    def _count_micro_batches(self, number: int) -> int:
        before = number % self.steps_in_epoch * self.accumulation
        return min(self.accumulation, self._micro_batches - before)

    def epoch_after(self, steps: int) -> float:
        """Returns `TrainerState.epoch` after that many steps."""
        whole, rest = divmod(steps, self.steps_in_epoch)
        return whole + rest * self.accumulation / self._micro_batches

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        # Further on than the loop, if only one of Trainer's own checkpoints has been restored.
        indices = range(self._trainer.state.global_step, loop.indices.stop)
        with patched(self, loop=loop):
            for epoch, group in itertools.groupby(indices, lambda i: i // self.steps_in_epoch):
                numbers = {index: loop.batch_of(index) for index in group}
                self._loaded = self._load_epoch(epoch, list(numbers.values()))
                self._is_started = False
                with contextlib.closing(self._loaded):
                    for index, number in numbers.items():
                        self.current = []
                        self.micro_batches_in_step = self._count_micro_batches(number)
                        share = LocalBatch(self.current, partial(self._samples, number))
                        yield Step(index, self._mesh, loop, share)

    def start_epoch(self) -> None:
        """Fixes the epoch's order, and its loader workers' data. Only the first call counts."""
        if not self._is_started:
            self._is_started = True
            next(self._loaded)

    def load_step(self) -> list[LoadedMicroBatch]:
        """Loads the current step. Call it after the callbacks, which may change the dataset."""
        self.start_epoch()
        for batch, spec in next(self._loaded):
            self.current.append(LoadedMicroBatch(self._on_device(batch), spec))
        self.data_changes.accept()
        return self.current

    def _on_device(self, batch: Any) -> Any:
        """Moves it as a plain Trainer's loader does, but without a wait if it may pin."""
        device = self._mesh.backend.device
        if self._loader.pin_memory or device.type == "cpu":
            return on_device(batch, device)
        return send_to_device(batch, device)

    def _load_epoch(
        self, epoch: int, numbers: list[int]
    ) -> Generator[list[LoadedMicroBatch], None, None]:
        """Yields an empty list once the epoch has started, and then each step's micro-batches.

        It forks the loader's workers anew, so that they have this epoch's dataset and collator.
        """
        if self._loader.persistent_workers and not self.data_changes.is_frozen:
            # A plain Trainer's workers keep the data of the first epoch.
            self._set_epoch(0)
            self.data_changes.freeze()
        if epoch > 0 or not self._loader.persistent_workers:
            self._set_epoch(epoch)
        self.check_data()
        self._samples(numbers[0])
        loaded = load_checked(self._mesh, self._loader, map(self._deal, numbers))
        with contextlib.closing(loaded):
            # The workers are forked by the first load.
            first = [next(loaded)] if self._loader.num_workers else []
            yield []
            yield from itertools.chain(first, loaded)

    def _set_epoch(self, epoch: int) -> None:
        # Accelerate does so in one process, and on several only for some samplers.
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def check_data(self) -> None:
        """Refuses what callbacks or `set_epoch` have done to the data, if it cannot be resumed."""
        if len(self._dataset) != self._dataset_length:
            raise TrainingError(
                f"the train_dataset had {self._dataset_length} samples and now has "
                f"{len(self._dataset)}, but a step's number says its samples. Keep its length, or "
                "call train() once for each length."
            )
        self.data_changes.check()

    def _deal(self, number: int) -> list[MicroBatch]:
        """Returns this rank's micro-batches of a step. Padding gives each rank as many."""
        samples = self._samples(number)
        ranks = self._mesh.data_size
        total = self._count_micro_batches(number)
        dealt = []
        for turn in range(self._mesh.data_rank, math.ceil(total / ranks) * ranks, ranks):
            position = turn % total
            start = position * self._micro_batch
            seed = derive_seed(self._trainer.args.seed, "micro-batch", number, position)
            own = samples[start : start + self._micro_batch]
            dealt.append(MicroBatch(own, seed, is_padding=turn >= total))
        return dealt

    def _samples(self, number: int) -> list[int]:
        """Returns the indices of a step's global batch."""
        epoch, step = divmod(number, self.steps_in_epoch)
        if epoch not in self._shuffled:
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            seed = derive_seed(self._seed, "epoch", epoch)
            with one_process.seeded(seed, torch.device("cpu")):
                self._shuffled = {epoch: [*map(int, self._sampler)][: self._length]}
        start = step * self._global_batch
        return self._shuffled[epoch][start : start + self._global_batch]

    def _resumable(self, sampler: Any) -> Any:
        """Returns a sampler whose order depends only on the seed and the epoch, or refuses."""
        if isinstance(sampler, DistributedSampler):
            raise TrainingError(
                f"the train sampler, a {type(sampler).__name__}, gives each rank a part of the "
                "dataset, so the rest would be left out. Give one over all of it, such as a "
                "RandomSampler: elastic.attach deals out the data."
            )
        # Its order in one epoch would depend on how many had been drawn before.
        if getattr(sampler, "generator", None) is not None:
            raise TrainingError(
                f"the train sampler, a {type(sampler).__name__}, has a generator of its own, so it "
                "could not resume. Leave generator= out: each epoch is seeded from data_seed."
            )
        if type(sampler) is not RandomSampler:
            return sampler
        # As Accelerate does.
        return SeedableRandomSampler(
            self._dataset,
            replacement=sampler.replacement,
            num_samples=sampler.num_samples,
            data_seed=self._seed,
        )


class LoaderView:
    """Trainer's loader, with the length from which its loop works out an epoch's steps.

    The loop reads no batch from it. A callback that does gets those of the real loader.
    """

    def __init__(self, loader: Any, batches: ElasticBatches) -> None:
        self._loader = loader
        self.elastic_batches = batches

    def __len__(self) -> int:
        return self.elastic_batches.steps_in_epoch * self.elastic_batches.rounds

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the loop's `iter()` starts no worker.
        yield from self._loader

    def __getattr__(self, name: str) -> Any:
        # A copy is asked for attributes before it has a loader.
        return getattr(vars(self).get("_loader"), name)
