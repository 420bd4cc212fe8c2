"""`cases.py RUN NAME...` trains each case. The run `oracle` is of plain Trainers."""

import os
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import torch
import transformers.trainer
from accelerate import skip_first_batches
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.utils.data import IterableDataset, SequentialSampler
from transformers import (
    EarlyStoppingCallback,
    PreTrainedTokenizerFast,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
)
from tuning import OPTIONS, RANK, collate, llama, lora, passages, trainer_of, write_outcome


def lora_case(make):
    return make(lora(), eval_strategy="epoch", include_num_input_tokens_seen="non_padding")


def whole_model(make):
    newer = "activation_checkpointing"
    checkpointing = newer if newer in OPTIONS else "gradient_checkpointing"
    return make(
        llama(tie_word_embeddings=True),
        max_steps=7,
        weight_decay=0.1,
        data_seed=5,
        dataloader_drop_last=True,
        **{checkpointing: True},
    )


def mean_loss(make):
    """Each micro-batch counts alike, whatever its tokens."""
    model = llama()
    model.accepts_loss_kwargs = False
    return make(model, num_train_epochs=1.5)


def batch_norm(make):
    """One is called twice, and one has a plain mean. The evaluation shows their statistics."""
    model = llama()
    model.norms = torch.nn.ModuleList(
        [torch.nn.BatchNorm1d(16), torch.nn.BatchNorm1d(16, momentum=None)]
    )

    def normalise(module, inputs, output):
        twice, once = model.norms
        return twice(once(twice(output.mT).square())).mT

    model.get_input_embeddings().register_forward_hook(normalise)
    return make(model, eval_strategy="epoch", optim="sgd")


def own_loss(make):
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).logits.square().mean()

    return make(lora(), kind=Weighted, max_grad_norm=0)


def sequential(make):
    rows = Dataset.from_list([row | {"unused": "text"} for row in passages(43)])
    make = partial(make, lora(), given={"train_dataset": rows}, label_smoothing_factor=0.1)
    if "train_sampling_strategy" in OPTIONS:
        return make(train_sampling_strategy="sequential")

    class InOrder(Trainer):
        def _get_train_sampler(self, dataset):
            return SequentialSampler(dataset)

    return make(kind=InOrder)


def tiny_epochs(make):
    """With fewer micro-batches than ranks."""
    return make(lora(), samples=3, num_train_epochs=4, logging_strategy="epoch")


def callbacks(make):
    class Counting(TrainerCallback):
        counts = dict.fromkeys(("steps", "epochs", "epoch_ends"), 0)

        def on_step_begin(self, *_, **__):
            self.counts["steps"] += 1

        def on_epoch_begin(self, *_, **__):
            self.counts["epochs"] += 1

        def on_epoch_end(self, *_, **__):
            self.counts["epoch_ends"] += 1

        def on_log(self, args, state, *_, **__):
            state.log_history[-1].update(self.counts)

    return make(lora(), given={"callbacks": [Counting()]}, eval_on_start=True, logging_steps=1)


def early_stop(make):
    return make(
        lora(),
        given={"callbacks": [EarlyStoppingCallback(3, 0.5)]},
        num_train_epochs=9,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
    )


def loaders(make):
    return make(lora(), dataloader_num_workers=1)


def own_optimizer(make):
    model = llama()
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(sgd, 3, 0.5)
    return make(model, given={"optimizers": (sgd, schedule)})


def skip_within_the_epoch(loader, batches):
    """A plain Trainer 4.57 forgets the epoch here, and resumes in the order of the first."""
    rest = skip_first_batches(loader, batches)
    rest.set_epoch(loader.iteration)
    return rest


def resumed(make):
    """From a plain Trainer's checkpoint, in the middle of the second epoch."""
    if run == "oracle":
        trainer_of(lora(), "plain", attach=False, save_strategy="steps", save_steps=6).train()
        transformers.trainer.skip_first_batches = skip_within_the_epoch
    trainer = make(lora())
    trainer.train = partial(trainer.train, resume_from_checkpoint="plain/checkpoint-6")
    return trainer


def twice(make):
    trainer = make(lora(), max_steps=3)
    trainer.train()
    return trainer


def best_only(make):
    best = {"save_strategy": "best", "metric_for_best_model": "loss"}
    return make(lora(), eval_strategy="epoch", load_best_model_at_end=True, **best)


def stopped_after_an_epoch(make):
    class Stopping(TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            control.should_training_stop = True

    return make(lora(), given={"callbacks": [Stopping()]}, eval_strategy="epoch")


def evaluated_first(make):
    trainer = make(lora())
    trainer.evaluate()
    return trainer


def bfloat16(make):
    trainer = make(lora(), bf16=True)
    trainer.evaluate()
    return trainer


def model_init(make):
    return make(None, given={"model_init": lambda: lora()}, data_seed=5)


def plateau(make):
    schedule = {"patience": 0, "threshold": 0.5}
    return make(
        lora(),
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs=schedule,
        eval_strategy="steps",
        eval_steps=2,
    )


def augmented(make):
    """By a wrapper around the method, which is outside whatever `attach` mixes in."""
    trainer = make(lora())
    training_step = trainer.training_step

    def with_other_words(model, inputs, *arguments):
        words = (inputs["input_ids"] + 1) % 64
        return training_step(model, {**inputs, "input_ids": words}, *arguments)

    trainer.training_step = with_other_words
    return trainer


class Meter:
    def __init__(self):
        self.total = 0.0


class Gathering(Trainer):
    """Its loss and its logs use gathers, of one row for each sample."""

    samples = 0

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.metrics = defaultdict(list)
        self.sums = defaultdict(float)
        self.meter = Meter()
        self.tokens = torch.zeros((), dtype=torch.int64)
        self.latest = 0.0
        self.smooth = 0.0
        self.peak = torch.zeros(())

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        scores = outputs.logits.square().mean((1, 2))
        gathered = self.accelerator.gather(scores.detach())
        start = self.accelerator.process_index * len(scores)
        assert torch.equal(gathered[start : start + len(scores)], scores)
        assert self.is_world_process_zero() == self.accelerator.is_main_process == (RANK == 0)
        self.metrics["score"].append(gathered.mean().item())
        self.sums["score"] += gathered.sum().item()
        self.meter.total = self.meter.total + gathered.numpy().max()
        self.samples += len(gathered)
        self.tokens += self.accelerator.reduce(inputs["attention_mask"].sum())
        self.latest = gathered[-1].item()
        self.smooth = 0.9 * self.smooth + 0.1 * self.latest
        self.peak = torch.maximum(self.peak, gathered.max())
        if model.training and self.state.global_step == 4:
            self.log({"in_the_short_step": self.latest}, counted=False)
        loss = outputs.loss + (scores / gathered.max()).mean()
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, start_time=None, counted=True):
        if counted:
            scores = self.metrics.pop("score", [0])
            logs |= {"score": sum(scores) / len(scores), "first_score": scores[0]}
            logs |= {"sum": self.sums.pop("score", 0), "meter": float(self.meter.total)}
            logs |= {"samples": self.samples, "latest": self.latest}
            logs |= {"smooth": self.smooth, "peak": self.peak.item()}
            logs["tokens"] = self.accelerator.gather(self.tokens).sum().item()
        super().log(logs, start_time)


def gathering(make):
    given = {"eval_dataset": passages(7, seed=1)}
    return make(lora(), kind=Gathering, given=given, eval_strategy="epoch")


def own_evaluation(make):
    """Its mean over the batches would count the samples with which Accelerate fills the ranks."""

    class Looping(Trainer):
        def evaluate(self, *arguments, **keywords):
            loader = self.get_eval_dataloader()
            with torch.no_grad():
                total = sum(self.model.eval()(**batch).loss for batch in loader)
            self.log({"own": self.accelerator.reduce(total).item() / len(loader)})
            return super().evaluate(*arguments, **keywords)

    given = {"eval_dataset": passages(7, seed=1)}
    return make(lora(), kind=Looping, given=given, num_train_epochs=1, eval_strategy="epoch")


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(passages(self.count, seed=2))


def summary(prediction):
    """Depends on the order and the padding of all that `compute_metrics` is given."""
    names = ("predictions", "label_ids", "inputs", "losses")
    arrays = {name: getattr(prediction, name) for name in names}
    weights = {name: np.arange(1, array.size + 1) for name, array in arrays.items()}
    return {name: float(array.ravel() @ weights[name]) for name, array in arrays.items()}


def evaluation(make):
    """No set is a multiple of the batch, and some have fewer batches than there are ranks."""
    sets = {"list": passages(9), "tiny": passages(1), "stream": Stream(9), "short": Stream(3)}
    trainer = make(
        lora(),
        given={
            "eval_dataset": sets,
            "compute_metrics": summary,
            "preprocess_logits_for_metrics": lambda logits, _: logits.logsumexp(-1),
        },
        max_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        include_for_metrics=["inputs", "loss"],
    )
    for dataset in (passages(5), Stream(7)):
        predicted = trainer.predict(dataset)
        trainer.log({**predicted.metrics, "rows": len(predicted.predictions)})
    earlier = list(trainer.state.log_history)
    train = trainer.train
    trainer.train = lambda: (train(), trainer.state.log_history.extend(earlier))
    return trainer


def metrics_by_batch(make):
    sizes = []

    def count(prediction, compute_result):
        sizes.append(len(prediction.predictions))
        return {f"batch_{number}": size for number, size in enumerate(sizes) if compute_result}

    given = {"eval_dataset": passages(9), "compute_metrics": count}
    return make(
        lora(), given=given, num_train_epochs=1, eval_strategy="epoch", batch_eval_metrics=True
    )


def generation(make):
    """`Seq2SeqTrainer` gives a short last batch the weight of a whole one."""

    def compute_metrics(prediction):
        return {"words": float(prediction.predictions.clip(0).sum())}

    return make(
        llama(pad_token_id=0),
        kind=Seq2SeqTrainer,
        given={"eval_dataset": passages(7), "compute_metrics": compute_metrics},
        arguments_type=Seq2SeqTrainingArguments,
        num_train_epochs=1,
        eval_strategy="epoch",
        predict_with_generate=True,
        generation_max_length=14,
    )


def trl_trainer(make, name, row_of):
    import trl

    vocabulary = {str(number): number for number in range(64)}
    words = Tokenizer(WordLevel(vocabulary, unk_token="0"))
    words.pre_tokenizer = WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    texts = [" ".join(map(str, row["input_ids"])) + " " for row in passages(23)]
    rows = Dataset.from_list([row_of(*pair) for pair in zip(texts, texts[::-1], strict=True)])
    data = {"train_dataset": rows, "eval_dataset": rows.select(range(7)), "data_collator": None}
    return make(
        lora(),
        kind=getattr(trl, f"{name}Trainer"),
        given={**data, "processing_class": tokenizer},
        arguments_type=getattr(trl, f"{name}Config"),
        bf16=False,
        eval_strategy="epoch",
        logging_steps=2,
    )


def dpo(make):
    def row_of(text, other):
        return {"prompt": "2 3 ", "chosen": text, "rejected": other + "4 "}

    return trl_trainer(make, "DPO", row_of)


def sft(make):
    return trl_trainer(make, "SFT", lambda text, _: {"text": text})


def dropout(make):
    def masking(samples):
        batch = collate(samples)
        is_kept = torch.rand(batch["input_ids"].shape) > 0.3
        return batch | {"input_ids": batch["input_ids"] * is_kept}

    given = {"data_collator": masking}
    return make(lora(dropout=0.3), given=given, neftune_noise_alpha=1.0, eval_strategy="epoch")


def grouped(make):
    if "group_by_length" in OPTIONS:
        return make(lora(), group_by_length=True)
    return make(lora(), train_sampling_strategy="group_by_length")


def train(run, name):
    case = lora_case if name == "lora" else globals()[name]
    trainer = case(partial(trainer_of, output=f"{run}-{name}", attach=run != "oracle"))
    trainer.train()
    write_outcome(trainer, f"{run}-{name}")
    # In transformers 4.57, bf16=True would outlast its case there.
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


run, *names = sys.argv[1:]
for name in names:
    train(run, name)
# Last, so that nothing of ours has been started when the oracles run.
for name in ("lora", "dropout", "grouped") if run == "oracle" else ():
    train("alone", name)
