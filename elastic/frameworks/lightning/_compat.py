"""The one private method of Lightning's that we use."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any


def choose_checkpoint_by(package: str, choose: Callable[[Any, Any], Any]) -> None:
    """Has a Trainer load `choose(trainer, path)`, once its ranks have met and it is set up.

    It is its own probe: it raises, and changes nothing, if this release lacks the method.
    """
    module = f"{package}.trainer.connectors.checkpoint_connector"
    kind = pkgutil.resolve_name(f"{module}:_CheckpointConnector")
    original = kind._restore_modules_and_callbacks

    @functools.wraps(original)
    def load(connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        original(connector, choose(connector.trainer, checkpoint_path), *args, **kwargs)

    kind._restore_modules_and_callbacks = load
