"""`cases.py RUN NAME...` trains each case. The run `oracle` is of plain Trainers."""

import os
import sys
from functools import partial

import torch
import transformers.trainer
from accelerate import skip_first_batches
from datasets import Dataset
from torch.utils.data import SequentialSampler
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from tuning import OPTIONS, llama, lora, passages, trainer_of, write_outcome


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


def dropout(make):
    return make(lora(dropout=0.3), neftune_noise_alpha=1.0)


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
