"""What would break in a job of a thousand nodes, tried without one."""

import pytest


@pytest.mark.long
def test_the_store_takes_more_clients_than_the_usual_limit_of_open_files(cluster):
    script = cluster.write(
        "clients.py",
        """
        import os, resource
        from datetime import timedelta
        import torch.distributed as dist

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        clients = [dist.TCPStore(*where, timeout=timedelta(seconds=10)) for _ in range(200)]
        print("allowed", allowed, "served", [client.add("came", 1) for client in clients][-1])
        """,
    )

    node = cluster.run(script, program=["prlimit", "--nofile=128:", *cluster.program])

    assert "allowed 128 served 200" in node.stdout
