"""Four ranks on the test plug-in, forked from one import of Paddle.

`elastic-run` would import it in each worker, since a real device does not survive a fork.
"""

import ctypes
import os
import runpy
import signal
import sys
from pathlib import Path

from tests.integration.paddle_jobs import plugin
from tests.support.cluster import PUPPET, free_port
from tests.support.puppet_job import PuppetJob

SIZE = 4
PR_SET_PDEATHSIG = 1


def start(cluster, prelude, **variables):
    env = plugin.build(cluster.folder) | variables
    env |= {"PADDLE_XCCL_BACKEND": plugin.KIND, "PADDLE_MASTER": f"127.0.0.1:{free_port()}"}
    env |= {"OMP_NUM_THREADS": "1", "PADDLE_DISTRI_BACKEND": "xccl"}
    env |= {"PYTHONPATH": str(Path(__file__).parents[3])}
    script = f"import runpy; runpy.run_path({PUPPET!r})"
    return PuppetJob(cluster, script, prelude, env=env, program=(sys.executable, "-m", __name__))


def main(job, script):
    import paddle.distributed

    import elastic.frameworks.paddle.preloaded  # noqa: F401

    for rank in range(SIZE):
        if os.fork():
            continue
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        own = ["RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID", f"FLAGS_selected_{plugin.KIND}s"]
        os.environ.update(
            dict.fromkeys(own, str(rank)),
            WORLD_SIZE=str(SIZE),
            PADDLE_TRAINERS_NUM=str(SIZE),
            # Paddle wants them, and connects to none.
            PADDLE_CURRENT_ENDPOINT=f"127.0.0.1:{rank}",
            PADDLE_TRAINER_ENDPOINTS=",".join(f"127.0.0.1:{other}" for other in range(SIZE)),
            ELASTIC_GENERATION="1",
            TORCHELASTIC_RUN_ID=job.removeprefix("--rdzv-id="),
        )
        paddle.distributed.parallel._global_parallel_env = None
        paddle.distributed.collective._global_env = None
        runpy.run_path(script)
        return
    os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
