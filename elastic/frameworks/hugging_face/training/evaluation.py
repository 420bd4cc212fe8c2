"""Runs Trainer's evaluation of one process, with the batches dealt to any number of ranks.

Every rank runs Trainer's own loop over all the batches. It computes only its share of them, and is
sent the others' predictions. So no batch is filled up with other samples, and each loss has the
weight that it has in one process.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import (
    DataLoaderAdapter,
    DataLoaderDispatcher,
    DataLoaderShard,
    DataLoaderStateMixin,
)
from accelerate.state import GradientState, PartialState
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from elastic.frameworks.hugging_face.patching import patched, patched_class
from elastic.frameworks.hugging_face.script_state.counters import Changes, Counters
from elastic.frameworks.hugging_face.training import one_process
from elastic.frameworks.hugging_face.training.data_checks import load_checked
from elastic.frameworks.hugging_face.training.distributed import from_all_ranks, from_rank_0
from elastic.frameworks.hugging_face.validation import refuse
from elastic.runtime.data.sampler import MicroBatch, derive_seed
from elastic.runtime.job import Job

_CPU = torch.device("cpu")


def remember_whole_loaders(accelerator: Accelerator) -> None:
    """Has each loader that Accelerate shards from now on keep the one that it was made from."""
    prepare = accelerator.prepare_data_loader

    def prepare_and_remember(loader: Any, *args: Any, **kwargs: Any) -> Any:
        sharded = prepare(loader, *args, **kwargs)
        if sharded is not loader:
            sharded.elastic_whole_loader = loader
        return sharded

    accelerator.prepare_data_loader = prepare_and_remember


class CustomEvaluation:
    """Has each rank run all of an evaluation loop that a subclass has written itself.

    We cannot deal out its work. From its first batch to the end of that evaluation, a gather
    returns its input, as in one process.
    """

    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer = trainer
        self._job = job
        # One for each evaluation under way. They nest, as for a dict of datasets.
        self._evaluations: list[contextlib.ExitStack] = []

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Has Accelerate's sharded loaders give all the batches while the block runs."""
        with contextlib.ExitStack() as stack:
            self._evaluations.append(stack)
            stack.callback(self._evaluations.pop)
            # Or a batch's loss would depend on those of the other ranks.
            stack.enter_context(patched(self._trainer.args, average_tokens_across_devices=False))
            for kind, name, of_whole in (
                (DataLoaderShard, "__iter__", self._batches_of),
                (DataLoaderDispatcher, "__iter__", self._batches_of),
                (DataLoaderAdapter, "__len__", len),
                (DataLoaderDispatcher, "__len__", len),
            ):
                method = _preferring_whole_loader(getattr(kind, name), of_whole)
                stack.enter_context(patched_class(kind, **{name: method}))
            yield

    def _batches_of(self, whole_loader: Any) -> Iterator[Any]:
        trainer = self._trainer
        stack = self._evaluations[-1]
        seed = derive_seed(trainer.args.seed, "evaluation", trainer.state.global_step)
        stack.enter_context(one_process.seeded(seed, self._job.device))
        if self._job.world_size > 1:
            stack.enter_context(one_process.gathering_nothing(trainer))
            stack.enter_context(one_process.refusing_torch_collectives("an evaluation loop"))
            stack.enter_context(patched(PartialState(), wait_for_everyone=dist.barrier))
        for batch in whole_loader:
            yield send_to_device(batch, trainer.args.device)


def _preferring_whole_loader(
    method: Callable[[Any], Any], of_whole: Callable[[Any], Any]
) -> Callable[[Any], Any]:
    def call(loader: Any) -> Any:
        whole = vars(loader).get("elastic_whole_loader")
        return method(loader) if whole is None else of_whole(whole)

    return call


@dataclass
class _Batch:
    """A batch, with its position in the whole evaluation."""

    number: int
    inputs: Any
    is_last: bool


@dataclass
class _Prediction:
    """What the loop needs of one batch, on the CPU so that it can be sent."""

    # The loss, the logits and the labels.
    outputs: Any
    # The batch, or a stand-in of its length if no metric reads it.
    inputs: Any
    is_last: bool
    changes: Changes


class SharedEvaluation(DataLoaderStateMixin):  # type: ignore[misc]
    """The loader that Trainer's loop gets. Accelerate asks it whether a batch is the last."""

    def __init__(self, *, trainer: Any, job: Job, counters: Counters, loader: Any) -> None:
        self._trainer = trainer
        self._job = job
        self._counters = counters
        self._given_loader = loader
        self._loader = _whole_loader_of(loader, job)
        self.dataset = getattr(self._loader, "dataset", None)
        self.gradient_state = GradientState()
        self._is_indexed = isinstance(self._loader, DataLoader) and not (
            isinstance(self.dataset, IterableDataset) or self._loader.batch_sampler is None
        )
        # One draw from the script's generator, as a DataLoader makes.
        self._seed = from_rank_0(job, int(torch.empty((), dtype=torch.int64).random_()))
        # Set by `running`.
        self._predict: Callable[[Any], Any]
        self._current: _Prediction

    @contextlib.contextmanager
    def running(self, prediction_loss_only: bool, ignore_keys: list[str] | None) -> Iterator[None]:
        """Has the trainer's loop, which is to be given this loader, run as in one process."""
        trainer = self._trainer
        prediction_step = trainer.prediction_step
        preprocess = trainer.preprocess_logits_for_metrics

        def predict(inputs: Any) -> Any:
            loss, logits, labels = prediction_step(
                trainer.model, inputs, prediction_loss_only, ignore_keys=ignore_keys
            )
            # Here, since it is there to make the logits small before they are sent.
            if logits is not None and preprocess is not None:
                logits = preprocess(logits, labels)
            return loss, logits, labels

        self._predict = predict
        self.begin()
        try:
            with (
                one_process.gathering_nothing(trainer),
                patched(
                    trainer,
                    prediction_step=lambda *_, **__: self._current.outputs,
                    preprocess_logits_for_metrics=None,
                ),
            ):
                yield
        finally:
            self.end()
            # A callback may go on to read it, on one rank too.
            trainer.callback_handler.eval_dataloader = self._given_loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        device = self._trainer.args.device
        own_batches = self._deal_dataset() if self._is_indexed else self._deal_stream()
        for batch in own_batches:
            own = self._run(batch) if batch else None
            predictions = [found for found in from_all_ranks(self._job, own) if found]
            self._counters.merge([prediction.changes for prediction in predictions])
            for prediction in predictions:
                self._mark_position(prediction.inputs, is_last=prediction.is_last)
                prediction.outputs = send_to_device(prediction.outputs, device)
                self._current = prediction
                yield send_to_device(prediction.inputs, device)
        # The loop goes on to compute the metrics, by when a real loader has ended.
        self.reset()

    # Dealing. Both yield this rank's batch of each round, or None if there is none for it.

    def _deal_dataset(self) -> Iterator[_Batch | None]:
        loader = self._loader
        with self._seeded("order"):
            samples = [list(indices) for indices in loader.batch_sampler]
        numbers = range(self._job.rank, len(samples), self._job.world_size)
        dealt = (
            [MicroBatch(samples[number], derive_seed(self._seed, number))] for number in numbers
        )
        loaded = load_checked(self._job.mesh, loader, dealt)
        with contextlib.closing(loaded):
            for number, [(inputs, _)] in zip(numbers, loaded, strict=True):
                yield _Batch(number, inputs, is_last=number == len(samples) - 1)
        rounds = math.ceil(len(samples) / self._job.world_size)
        if len(numbers) < rounds:
            yield None

    def _deal_stream(self) -> Iterator[_Batch | None]:
        """Reads on rank 0 alone, as Accelerate does, so the ranks' streams may differ."""
        job = self._job
        stream = self._read_stream() if job.rank == 0 else iter(())
        while True:
            batches = from_rank_0(job, list(itertools.islice(stream, job.world_size)))
            if not batches:
                return
            yield batches[job.rank] if job.rank < len(batches) else None

    def _read_stream(self) -> Iterator[_Batch]:
        end = object()
        pairs = itertools.pairwise(itertools.chain(self._loader, [end]))
        for number, (inputs, following) in enumerate(pairs):
            yield _Batch(number, inputs, is_last=following is end)

    def _run(self, batch: _Batch) -> _Prediction:
        """Predicts one of this rank's batches."""
        trainer = self._trainer
        self._mark_position(batch.inputs, is_last=batch.is_last)
        size = _size_of(batch.inputs)
        inputs = send_to_device(batch.inputs, trainer.args.device)
        with (
            self._seeded(batch.number),
            one_process.running_micro_batch(trainer),
            self._counters.recording() as changes,
        ):
            outputs = self._predict(inputs)
        if "inputs" not in trainer.args.include_for_metrics:
            inputs = {} if size is None else {"samples": torch.empty(size, 0)}
        if self._job.world_size > 1:
            outputs = send_to_device(outputs, _CPU)
            inputs = send_to_device(inputs, _CPU)
        return _Prediction(outputs=outputs, inputs=inputs, is_last=batch.is_last, changes=changes)

    def _mark_position(self, inputs: Any, *, is_last: bool) -> None:
        """Sets what Accelerate's own loader sets in one process, by which the last loss counts."""
        self.end_of_dataloader = is_last
        batch_size = getattr(self._loader, "batch_size", None)
        if isinstance(self._given_loader, DataLoaderDispatcher):
            self.remainder = _size_of(inputs) or -1
        elif isinstance(self._given_loader, DataLoaderShard):
            batch_size = batch_size or getattr(self._loader.batch_sampler, "batch_size", None)
            if batch_size and hasattr(self.dataset, "__len__") and not self._loader.drop_last:
                self.remainder = len(self.dataset) % batch_size  # type: ignore[arg-type]

    def _seeded(self, purpose: int | str) -> contextlib.AbstractContextManager[None]:
        """Keeps sampling, as in `generate`, from depending on which rank has the batch."""
        return one_process.seeded(derive_seed(self._seed, purpose), self._job.device)


def _whole_loader_of(loader: Any, job: Job) -> Any:
    """Returns the loader as it was before Accelerate sharded it."""
    whole = vars(loader).get("elastic_whole_loader", loader) if _is_sharded(loader) else loader
    if job.world_size == 1:
        return whole
    if _is_sharded(whole):
        raise refuse(
            "an evaluation loader that Accelerate has sharded before elastic.attach",
            "Call elastic.attach first",
        )
    batch_sampler = getattr(whole, "batch_sampler", None)
    if isinstance(getattr(batch_sampler, "sampler", None), DistributedSampler):
        raise refuse(
            "an evaluation loader with a DistributedSampler, which repeats samples to fill ranks",
            "Give it a sampler over the whole dataset: elastic.attach deals out the batches",
        )
    return whole


def _size_of(inputs: Any) -> int | None:
    """Returns the number of samples, or None for a batch that holds no tensor."""
    size: int | None = find_batch_size(inputs)  # type: ignore[no-untyped-call]
    return size


def _is_sharded(loader: object) -> bool:
    return isinstance(loader, DataLoaderShard | DataLoaderDispatcher)
