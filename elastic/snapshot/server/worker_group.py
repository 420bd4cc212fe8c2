"""Where one generation's workers on this node are: in a loop, past one, or waiting to exit."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from elastic.snapshot.protocol.messages import Push

# In seconds. A scheduler that signals every process gets to the agent well within this.
_SIGNAL_SPREAD = 2.0


@dataclass
class WorkerGroupState:
    """Shared by the event loop and the workers' connections, each of which is one `worker`.

    Only its methods change it, under its lock. Any thread may read a public field.
    """

    # These never change.
    generation: int = 0
    first_rank: int = 0
    address: str = ""
    run: str = ""
    record: str = ""
    is_first_node: bool = True
    had_stepped: bool = False
    had_snapshot: bool = False
    reached: int = 0

    # The step in which the last loop was left, and the later loop that has yet to be restored.
    left_in: int | None = None
    skips_to: int | None = None
    # Seconds of the last step that a worker has reported.
    step_time: float = 0.0
    stop_wanted: bool = False
    # No node stays to hold the last snapshot.
    all_leave: bool = False
    # When a hand-over can no longer succeed, since another worker has gone.
    abandon_at: float = math.inf

    _looping: set[Hashable] = field(default_factory=set)
    # Those of them that wait to be told to exit.
    _waiting: set[Hashable] = field(default_factory=set)
    _has_left_a_loop: bool = False
    _has_left_since_stop: bool = False
    _subscribers: dict[Hashable, Callable[[Push], None]] = field(default_factory=dict)
    _released: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    # From a worker's connection

    def note_restored(self) -> None:
        with self._lock:
            self.skips_to = None

    def skip_to_loop(self, loop: int) -> None:
        with self._lock:
            self.skips_to = loop

    def begin_loop(self, worker: Hashable) -> None:
        with self._lock:
            self.left_in = None
            self._looping.add(worker)

    def end_loop(self, worker: Hashable, left_in: int | None) -> None:
        with self._lock:
            self.left_in = left_in
            self._looping.discard(worker)
            self._has_left_a_loop = True
            self._has_left_since_stop = True

    def is_in_loop(self, worker: Hashable) -> bool:
        with self._lock:
            return worker in self._looping

    def record_step_time(self, seconds: float) -> float:
        """Records a step's seconds, and returns those that were recorded before."""
        with self._lock:
            previous = self.step_time
            self.step_time = seconds
            return previous

    def note_waiting(self, worker: Hashable, *, all_leave: bool) -> None:
        """Records that a worker has taken its last snapshot."""
        with self._lock:
            self.all_leave = all_leave
            self._waiting.add(worker)

    def wait_for_release(self, *, is_signalled: bool) -> bool:
        """Blocks until `release`. Returns False if the agent has asked for no stop."""
        self._released.wait(_SIGNAL_SPREAD if is_signalled else None)
        if not self.stop_wanted:
            return False
        self._released.wait()
        return True

    def subscribe(self, worker: Hashable, push: Callable[[Push], None]) -> None:
        """Has `push`, which must not block, called with each message for the workers."""
        with self._lock:
            self._subscribers[worker] = push

    def unsubscribe(self, worker: Hashable) -> None:
        with self._lock:
            self._subscribers.pop(worker, None)

    # From the event loop

    @property
    def has_workers_in_loop(self) -> bool:
        with self._lock:
            return bool(self._looping)

    def request_stop(self, workers: int) -> bool:
        """Asks the workers to stop after their step, unless they are in no state to."""
        with self._lock:
            # Those that are still starting may need what only this node has.
            are_starting = self.had_snapshot and not self._has_left_a_loop
            if len(self._looping) < workers and not are_starting:
                return False
            self.stop_wanted = True
            self._has_left_since_stop = False
            return True

    def have_stopped(self, workers: int) -> bool:
        """Whether all of them have taken their last snapshot."""
        with self._lock:
            return len(self._waiting) == workers

    @property
    def has_stop_failed(self) -> bool:
        """Whether a worker has left its loop, or died, since `request_stop`."""
        with self._lock:
            return self._has_left_since_stop

    def abandon_stop_in(self, delay: float) -> None:
        with self._lock:
            self.abandon_at = min(self.abandon_at, time.monotonic() + delay)

    def release(self) -> None:
        """Lets the workers that wait exit."""
        self._released.set()

    def forget_ending(self) -> None:
        """Forgets how the last loop was left."""
        with self._lock:
            self.skips_to = None
            self.left_in = None

    def push(self, message: Push) -> None:
        """Sends a message to every worker that has subscribed, and waits for none."""
        with self._lock:
            subscribers = list(self._subscribers.values())
        for push in subscribers:
            push(message)
