"""Which signals a launcher takes, and what they mean."""

import asyncio
import signal
from collections.abc import Callable

from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.process.spawn_server import USER_SIGNALS


def is_passed_on(config: LaunchConfig, number: int) -> bool:
    """Then it reaches the workers and the job goes on. Any other that is handled means stop."""
    return number in USER_SIGNALS and number in config.flags.signals_to_handle


def handle_signals(config: LaunchConfig, handler: Callable[[signal.Signals], None]) -> None:
    for number in {
        signal.SIGTERM,
        signal.SIGINT,
        *config.flags.signals_to_handle,
        *config.time_limit_signals,
    }:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, handler, number)
