"""`elastic.attach`, which imports transformers only once it is given a `Trainer`."""

import sys
from typing import Any, TypeVar

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.runtime.excepthook import show_without_traceback

Trainer = TypeVar("Trainer")


def attach(trainer: Trainer, *, global_batch: int | None = None) -> Trainer:
    """Makes `trainer.train()` elastic, with `global_batch` samples in each step on any size."""
    show_without_traceback()
    if not isinstance(trainer, getattr(sys.modules.get("transformers.trainer"), "Trainer", ())):
        given = trainer if isinstance(trainer, type) else type(trainer)
        what = f"{given.__module__}.{given.__qualname__}"
        raise TrainingError(
            "elastic.attach takes an instance of transformers.Trainer, and was given "
            f"{'the class' if given is trainer else 'a'} {what}. For any other loop use job.steps."
        )
    problem = _compat.problem_with_attaching(with_peft=_uses_peft(trainer))
    if problem:
        raise TrainingError(problem)
    from elastic.frameworks.hugging_face.training.trainer import mix_into

    mix_into(trainer, global_batch)
    return trainer


def _uses_peft(trainer: Any) -> bool:
    """Asks the model, since Trainer imports PEFT wherever it is installed."""
    return any(map(_compat.peft_configs_of, trainer.model.modules()))
