"""Wraps Lightning's Trainer in a worker. Any call but `fit(ckpt_path="last")` passes through."""

import functools
import importlib
import inspect
from typing import TYPE_CHECKING, Any

from elastic.frameworks.lightning import _compat

if TYPE_CHECKING:
    from elastic.frameworks.lightning.resume import ResumableFit

# By the id of its Trainer, which may be pickled and so gets no attribute of ours.
_running: dict[int, "ResumableFit"] = {}


@functools.cache
def install(package: str) -> None:
    """Wraps three methods of `lightning.pytorch` or `pytorch_lightning`."""
    kind = importlib.import_module(package).Trainer
    original_fit = kind.fit
    original_save = kind.save_checkpoint

    @functools.wraps(original_fit)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original_fit).bind(trainer, *args, **kwargs).arguments
        if given.get("ckpt_path") != "last" or trainer.fast_dev_run:
            return original_fit(trainer, *args, **kwargs)
        # Late, since most scripts never need it.
        from elastic.frameworks.lightning.resume import ResumableFit

        _running[id(trainer)] = ResumableFit(trainer)
        try:
            result = original_fit(trainer, *args, **kwargs)
            _running[id(trainer)].finish()
            return result
        finally:
            del _running[id(trainer)]

    @functools.wraps(original_save)
    def save(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original_save(trainer, *args, **kwargs)
        if id(trainer) in _running:
            given = inspect.signature(original_save).bind(trainer, *args, **kwargs).arguments
            if not given.get("weights_only"):
                _running[id(trainer)].note_checkpoint(given["filepath"])
        return result

    _compat.choose_checkpoint_by(package, _choose_checkpoint)
    kind.fit = fit
    kind.save_checkpoint = save


def _choose_checkpoint(trainer: Any, found: Any) -> Any:
    running = _running.get(id(trainer))
    return running.choose_checkpoint(found) if running else found
