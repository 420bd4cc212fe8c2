"""`cases.py RUN NAME...` trains each case. The run `oracle` is of plain Trainers."""

import sys
from functools import partial

import torch
from datasets import Dataset
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from tuning import llama, lora, passages, trainer_of, write_outcome


def lora_case(make):
    return make(lora(), eval_strategy="epoch", include_num_input_tokens_seen="non_padding")


def whole_model(make):
    return make(
        llama(tie_word_embeddings=True),
        max_steps=7,
        weight_decay=0.1,
        data_seed=5,
        activation_checkpointing=True,
        dataloader_drop_last=True,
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
    given = {"train_dataset": rows}
    return make(
        lora(), given=given, train_sampling_strategy="sequential", label_smoothing_factor=0.1
    )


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


def resumed(make):
    """From a plain Trainer's checkpoint, in the middle of the second epoch."""
    if run == "oracle":
        trainer_of(lora(), "plain", attach=False, save_strategy="steps", save_steps=6).train()
    trainer = make(lora())
    trainer.train = partial(trainer.train, resume_from_checkpoint="plain/checkpoint-6")
    return trainer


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


def dropout(make):
    return make(lora(dropout=0.3), neftune_noise_alpha=1.0)


def grouped(make):
    return make(lora(), train_sampling_strategy="group_by_length")


def train(run, name):
    case = lora_case if name == "lora" else globals()[name]
    trainer = case(partial(trainer_of, output=f"{run}-{name}", attach=run != "oracle"))
    trainer.train()
    write_outcome(trainer, f"{run}-{name}")


run, *names = sys.argv[1:]
for name in names:
    train(run, name)
# Last, so that nothing of ours has been started when the oracles run.
for name in ("lora", "dropout", "grouped") if run == "oracle" else ():
    train("alone", name)
