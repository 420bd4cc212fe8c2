"""The framework's store has no authentication, so it listens on the node's address alone."""

import json

import pytest

# Rank 0 tells where anything listens on the store's port, and what it has open on every address.
REPORT = """
import json, os, psutil
if os.environ["RANK"] == "0":
    listening = [c.laddr for c in psutil.net_connections("tcp") if c.status == "LISTEN"]
    print("store:", json.dumps([ip for ip, found in listening if found == int(port)]))
    own = [c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"]
    print("everywhere:", [ip for ip in own if ip in ("0.0.0.0", "::")])
"""
TORCH = """
import os, torch, torch.distributed as dist
port = os.environ["MASTER_PORT"]
dist.init_process_group("gloo")
own = dist.TCPStore(os.environ["MASTER_ADDR"], int(port))
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
"""
PADDLE = """
import os, paddle, paddle.distributed as dist
port = os.environ["PADDLE_MASTER"].rpartition(":")[2]
"""
PADDLE_SUM = """
dist.init_parallel_env()
total = paddle.ones([1])
dist.all_reduce(total)
assert total.item() == 2
"""
# As in a sandbox whose /proc does not tell what an epoll watches.
HIDE_FDINFO = """
import os, subprocess
subprocess.run(["mount", "-t", "tmpfs", "none", f"/proc/{os.getpid()}/fdinfo"], check=True)
"""
CASES = {
    "torch-warm": (TORCH, []),
    "torch-cold": (TORCH, ["--start-method=spawn"]),
    "paddle-warm": (PADDLE + PADDLE_SUM, []),
    "paddle-sandbox": (PADDLE + HIDE_FDINFO + PADDLE_SUM, []),
    "paddle-without-libuv": (
        PADDLE + "paddle.set_flags({'FLAGS_tcp_store_using_libuv': False})" + PADDLE_SUM,
        [],
    ),
    "paddle-init": (
        PADDLE + "import elastic\nelastic.init()" + PADDLE_SUM,
        ["--start-method=spawn"],
    ),
}


@pytest.mark.root("network namespaces")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.long_except("torch-warm", "paddle-warm")
def test_the_store_listens_on_the_nodes_address_only(network, cluster, case):
    machines = [network.machine(), network.machine()]
    cluster.endpoint = machines[0].address
    text, flags = CASES[case]
    script = cluster.write("train.py", text + REPORT + "dist.barrier()")
    env = {"GLOO_SOCKET_IFNAME": "eth0", "PADDLE_DISTRI_BACKEND": "gloo"}

    first, second = [
        cluster.add_node(
            "2",
            f"--node-rank={rank}",
            *flags,
            conf="heartbeat_timeout=60",
            script=[script],
            program=machine.command(*cluster.program),
            env=env,
        )
        for rank, machine in enumerate(machines)
    ]

    assert (first.wait(), second.wait()) == (0, 0)
    assert json.loads(first.wait_for("store: (.*)")[1]) == [machines[0].address]
    assert "everywhere: []" in first.stdout


@pytest.mark.root("network namespaces")
def test_only_an_address_of_this_machine_is_bound(network, cluster):
    here = network.machine()
    gateway = network.machine()
    script = "import sys, elastic.net.listening as l; print(*map(l.address_to_bind, sys.argv[1:]))"
    hosts = [here.address, here.address6, gateway.address, "localhost"]

    bound = cluster.run("-c", script, *hosts, program=here.command(cluster.python)).stdout

    assert bound.split() == [here.address, here.address6, "None", "127.0.0.1"]
