"""Workers that are forked with Paddle loaded, or that have loaded it while they stood by."""

import textwrap
from pathlib import Path
from signal import SIGSEGV, SIGTERM

import pytest

from tests.integration.paddle_jobs import plugin
from tests.support.cluster import PUPPET

AS_PUPPET = f"exec(open({PUPPET!r}).read())\n"
LIBRARIES = {"PYTHONPATH": "site-packages"}
# As a build for an accelerator: it takes its device, and starts a thread of the driver's.
DEVICE_LIBRARY = """
    import os, threading, time
    device, pid, at = os.environ.get("FLAGS_selected_gpus"), os.getpid(), time.monotonic()
    driver = threading.Thread(target=time.sleep, args=[999], daemon=True)
    driver.start()
    print("loaded for", device)
"""


def puppet(cluster, source):
    return cluster.write("train.py", textwrap.dedent(source) + AS_PUPPET)


def ask(generation, expression):
    for worker in generation.workers:
        worker.do(f"report(({expression}))")
    return [worker.next_report() for worker in generation.workers]


def test_fleet_in_forked_workers_through_a_crash(cluster):
    source = """
        import logging, os, sys
        was_warm = "paddle" in sys.modules
        os.environ["FLAGS_call_stack_level"] = "2"
        import paddle
        from paddle.distributed import fleet
        from elastic.frameworks.paddle.fleet import hybrid_configs
        os.environ["FLAGS_check_nan_inf_level"] = "3"
        drawn = paddle.rand([1]).item()

        def store_sockets():
            import psutil, socket
            port = int(os.environ["PADDLE_MASTER"].rpartition(":")[2])
            for connection in psutil.Process().net_connections():
                if connection.raddr and connection.raddr.port == port:
                    with socket.socket(fileno=os.dup(connection.fd)) as twin:
                        yield twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

        def catches(number):
            status = open("/proc/self/status").read()
            return bool(int(status.split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1)
    """
    join = """
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = hybrid_configs()
        report("joining")
        fleet.init(is_collective=True, strategy=strategy)
        groups = fleet.get_hybrid_communicate_group()
        total = paddle.to_tensor([fleet.worker_index() + 1])
        paddle.distributed.all_reduce(total, group=groups.get_model_parallel_group())
    """
    flags = ["--nproc_per_node=4", "--mesh=mp=2", "--max_restart=1", puppet(cluster, source)]
    node = cluster.launch(*flags, env={"FLAGS_paddle_num_threads": "3"})
    # As in a new interpreter, one that is set after the import comes too late.
    expected = {"paddle_num_threads": 3, "call_stack_level": 2, "check_nan_inf_level": 0}
    expected = {f"FLAGS_{name}": value for name, value in expected.items()}
    drawn = []
    for number in (1, 2):
        generation = cluster.wait_for_generation(number)
        for worker in reversed(generation.workers):
            worker.do(join)
            assert worker.next_report() == "joining"

        assert ask(generation, "was_warm, fleet.worker_num()") == [[True, 4]] * 4
        assert ask(generation, "total.item()") == [3, 3, 7, 7]
        assert ask(generation, "groups.get_data_parallel_group().ranks") == [[0, 2], [1, 3]] * 2
        assert ask(generation, f"paddle.get_flags({list(expected)})") == [expected] * 4
        assert ask(generation, "len(logging.getLogger('hapi').handlers)") == [1, 0, 0, 0]
        # Without it, each request to the store takes 40 ms, and gloo makes some for every peer.
        assert ask(generation, "set(store_sockets()) == {1}") == [True] * 4
        # Paddle's trace of a crash is worth having. Its trace of a SIGTERM can deadlock.
        assert ask(generation, f"catches({SIGSEGV}), catches({SIGTERM})") == [[True, False]] * 4
        drawn += ask(generation, "drawn")
        generation.workers[0].do("paddle.distributed.barrier()")
        generation.workers[1].do("raise ValueError('the cause')")

    assert node.wait() == 1
    assert len(set(drawn)) == 8
    assert node.stderr.count("first failure: rank 1 ") == 2
    # Rank 0 came last, and Paddle would have slept on that.
    assert "Retry to connect" not in node.stderr
    assert "slows restarts: paddle" not in node.stderr


@pytest.mark.long
def test_logging_that_is_set_up_before_paddles_import_stays_the_scripts(cluster):
    source = """
        import logging
        logging.basicConfig(format="mine: %(message)s")
        import paddle
        logging.warning("hello")
    """
    node = cluster.run(cluster.write("train.py", source))

    assert "mine: hello" in node.stderr
    assert "paddle configures logging" in node.stderr


@pytest.mark.long
def test_torch_and_paddle_in_one_script_each_have_their_store(cluster):
    source = """
        import paddle, torch
        torch.distributed.init_process_group("gloo")
        paddle.distributed.init_parallel_env()
        ones = torch.ones(1), paddle.ones([1])
        torch.distributed.all_reduce(ones[0]), paddle.distributed.all_reduce(ones[1])
        print("sums", *(one.item() for one in ones))
    """
    node = cluster.run("--nproc_per_node=2", cluster.write("train.py", source))

    assert node.stdout.count("sums 2.0 2.0") == 2


def start_on_devices(cluster, source, *flags):
    cluster.write("site-packages/paddle_build.py", DEVICE_LIBRARY)
    source = f"import os, sys, time\nbegan = time.monotonic()\n{source}\n"
    flags = ["--gpus=4,6", "--max_restart=3", *flags, puppet(cluster, source)]
    return cluster.launch(*flags, env=LIBRARIES)


def standbys_of(cluster, generation):
    server = generation.workers[0].process.parent()
    workers = {worker.process for worker in generation.workers}

    def waiting():
        # The library's thread shows that its import has come far.
        found = [
            child
            for child in server.children()
            if child not in workers and child.num_threads() == 2
        ]
        return found if len(found) == len(workers) else None

    return cluster.wait_until(waiting, "the standbys", recheck=0.05)


def test_a_library_that_takes_a_device_is_imported_ahead_in_each_worker_to_be(cluster):
    node = start_on_devices(cluster, "import paddle_build as it")
    facts = "it.device, it.pid == os.getpid(), it.driver.is_alive(), it.at < began"
    first = cluster.wait_for_generation(1)
    assert ask(first, facts) == [["4", True, True, True], ["6", True, True, True]]

    kept, lost = standbys_of(cluster, first)
    kept.terminate()
    lost.kill()
    first.workers[0].do("sys.exit(1)")

    second = cluster.wait_for_generation(2)
    assert ask(second, facts) == [["4", True, True, True], ["6", True, True, True]]
    assert kept in [worker.process for worker in second.workers]
    # Too soon for any to be standing by.
    second.workers[1].do("raise ValueError('the cause')")
    third = cluster.wait_for_generation(3)
    assert ask(third, facts) == [["4", True, True, True], ["6", True, True, True]]
    third.finish()
    assert node.wait() == 0
    assert sorted(node.stdout.splitlines()) == [
        *["[rank0]: loaded for 4"] * 3,
        *["[rank1]: loaded for 6"] * 3,
    ]
    assert "  ValueError: the cause" in node.stderr
    assert "left to each worker" not in node.stderr


@pytest.mark.long
def test_paddle_on_a_custom_device_is_warm_through_a_crash(cluster, tmp_path):
    source = """
        import sys
        was_warm = "paddle" in sys.modules
        import paddle
        before = paddle.get_device()
        paddle.distributed.init_parallel_env()
        total = paddle.to_tensor([1.0 + paddle.distributed.get_rank()])
        paddle.distributed.all_reduce(total)
    """
    flags = ["--devices=3,1", "--max_restart=1", puppet(cluster, source)]
    node = cluster.launch(*flags, env=plugin.build(tmp_path))

    for number in (1, 2):
        generation = cluster.wait_for_generation(number)
        facts = ask(generation, "was_warm, before, str(total.place), total.item()")
        names = [f"{plugin.KIND}:{index}" for index in (3, 1)]
        assert facts == [[True, name, f"Place({name})", 3] for name in names]
        assert generation.variable("PADDLE_DISTRI_BACKEND") == "xccl"
        generation.workers[1].process.kill()

    assert node.wait() == 1
    assert "slows restarts" not in node.stderr
    assert "Retry to connect" not in node.stderr


@pytest.mark.long
def test_a_paddle_script_gets_a_worker_for_each_of_a_plug_ins_devices(cluster, tmp_path):
    script = cluster.write("train.py", "import paddle; print('on', paddle.get_device())")
    visible = {f"{plugin.KIND.upper()}_VISIBLE_DEVICES": "0,1"}

    node = cluster.run(script, env=plugin.build(tmp_path) | visible)

    assert sorted(node.stdout.splitlines()) == [f"[rank{n}]: on {plugin.KIND}:{n}" for n in (0, 1)]


def test_what_reads_a_generations_variable_is_still_left_to_the_worker(cluster):
    cluster.write("site-packages/ranked.py", "import os; rank = os.getenv('PADDLE_TRAINER_ID')")
    node = start_on_devices(cluster, "import paddle_build as it, ranked")

    generation = cluster.wait_for_generation(1)

    assert ask(generation, "it.at < began, ranked.rank") == [[True, "0"], [True, "1"]]
    node.wait_for("slows restarts: ranked reads PADDLE_TRAINER_ID")


def test_a_device_that_the_script_chooses_is_the_one_that_the_library_takes(cluster):
    source = "os.environ['FLAGS_selected_gpus'] = os.environ['RANK']\nimport paddle_build as it"
    start_on_devices(cluster, source)

    assert ask(cluster.wait_for_generation(1), "it.device") == ["0", "1"]


def test_an_edit_replaces_the_standbys(cluster):
    start_on_devices(cluster, "import paddle_build as it")
    first = cluster.wait_for_generation(1)
    script = Path(first.workers[0].argv[0])

    script.write_text(f"import os; os.environ['FLAGS_selected_gpus'] = '9'\n{script.read_text()}")
    first.workers[0].do("sys.exit(1)")

    assert ask(cluster.wait_for_generation(2), "it.device, it.at < began") == [["9", True]] * 2
