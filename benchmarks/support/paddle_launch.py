"""Runs `paddle.distributed.launch`, patched to win a race on which its --max_restart depends.

A launcher whose worker has failed counts as done, and exits, unless a notice from etcd marks it as
restarting within the next millisecond or so. This marks it at once.
"""

from paddle.distributed.launch.context.status import Status
from paddle.distributed.launch.main import launch

if __name__ == "__main__":
    Status.fail = Status.restart  # type: ignore[method-assign]
    launch()
