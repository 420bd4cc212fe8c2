"""Being a container's first process, to which every orphan falls and no signal has a default."""

import os
import signal

from elastic.launcher.process import descendants
from elastic.launcher.process.spawn_server import STOP_SIGNALS

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80


def stay_behind_as_init() -> None:
    """Returns in a child, which is the launcher. Reaping in it would take its own children."""
    watched = {*STOP_SIGNALS, signal.SIGCHLD}
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    if (launcher := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        return
    while True:
        came = signal.sigwaitinfo(watched)
        if came.si_signo == signal.SIGCHLD:
            for pid, code in descendants.reap_children():
                if pid == launcher:
                    os._exit(code if code >= 0 else 128 - code)
        # The terminal has sent that to the launcher too, and a second Ctrl-C means kill.
        elif not (came.si_signo in _FROM_THE_KEYBOARD and came.si_code == _SI_KERNEL):
            os.kill(launcher, came.si_signo)
