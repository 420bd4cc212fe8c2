"""A LoRA fine-tune with dropout, evaluation and Trainer's own checkpoints, for tests to disturb."""

import argparse
import os
import signal
import sys

from transformers import EarlyStoppingCallback, Trainer
from tuning import GENERATION, RANK, StepPrinter, lora, trainer_of, write_outcome

parser = argparse.ArgumentParser()
parser.add_argument("name")
parser.add_argument("--held", type=int, nargs="*", default=())
parser.add_argument("--dies-saving", type=int, help="the step in whose save rank 0 is killed")
parser.add_argument("--steps", type=int, default=23)
flags = parser.parse_args()


class Dying(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        """The weights have been written by now."""
        if (GENERATION, RANK, self.state.global_step) == (1, 0, flags.dies_saving):
            os.kill(os.getpid(), signal.SIGKILL)
        super()._save_optimizer_and_scheduler(output_dir)


# It never stops the training, and counts every evaluation but the first.
patience = EarlyStoppingCallback(100, 100.0)
trainer = trainer_of(
    lora(dropout=0.2),
    os.environ.get("DISK", flags.name),
    attach=True,
    kind=Dying,
    given={"callbacks": [StepPrinter(flags.held), patience]},
    max_steps=flags.steps,
    logging_steps=4,
    eval_strategy="epoch",
    eval_on_start=True,
    metric_for_best_model="loss",
    save_strategy="steps",
    save_steps=4,
    save_total_limit=2,
    include_num_input_tokens_seen="all",
)
warm = set(sys.modules)
trainer.train(resume_from_checkpoint=True)
trainer.log({"patience": patience.early_stopping_patience_counter})
write_outcome(trainer, flags.name)
print(
    "late imports:",
    sorted(name for name in sys.modules.keys() - warm if name.startswith("elastic")),
)
