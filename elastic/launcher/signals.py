"""Decides which signals a launcher takes and what they mean, also as a container's process 1."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from elastic.launcher.errors import shell_exit_code
from elastic.launcher.process import descendants
from elastic.launcher.process.spawn_server import STOP_SIGNALS, USER_SIGNALS

# Not at run time, since process 1 stays small.
if TYPE_CHECKING:
    from elastic.launcher.config.node import LaunchConfig

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80


def handle_signals(config: "LaunchConfig", handler: Callable[[signal.Signals], None]) -> None:
    """Has the running event loop call `handler` for each signal that the launcher takes."""
    numbers = {signal.SIGTERM, signal.SIGINT}
    numbers.update(config.flags.signals_to_handle, config.time_limit_signals)
    for number in numbers:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, handler, number)


def is_forwarded(config: "LaunchConfig", number: int) -> bool:
    """Whether the signal goes to the workers while the job goes on. Any other means stop."""
    return number in USER_SIGNALS and number in config.flags.signals_to_handle


def fork_and_act_as_init() -> None:
    """Forks, and returns in the child, which is the launcher. The parent does the work of init.

    Every orphan falls to process 1, and no signal has a default there. The launcher cannot reap
    them itself, since it would take the exit codes of its own children too.
    """
    watched = {*STOP_SIGNALS, signal.SIGCHLD}
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    launcher = os.fork()
    if launcher == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        return
    while True:
        info = signal.sigwaitinfo(watched)
        if info.si_signo == signal.SIGCHLD:
            for pid, code in descendants.reap_children():
                if pid == launcher:
                    os._exit(shell_exit_code(code))
            continue
        # The terminal has sent that to the launcher too, and a second Ctrl-C means kill.
        from_terminal = info.si_signo in _KEYBOARD_SIGNALS and info.si_code == _SI_KERNEL
        if not from_terminal:
            os.kill(launcher, info.si_signo)
