"""What only groups over Paddle's libraries do, and the choice of device and back end."""

import signal

import numpy as np
import paddle
import pytest

from elastic.checkpoint import load
from elastic.collectives.world import World, choose_backend
from elastic.frameworks.paddle import devices
from elastic.frameworks.paddle.distributed import store
from elastic.mesh import Mesh
from tests.integration.paddle_jobs import plugin
from tests.integration.paddle_jobs.test_conformance import start

on_a_cpu_build = pytest.mark.skipif(bool(devices.accelerators()), reason="needs a CPU build")
ON = {"gloo": "'cpu'", "xccl": f"f'{plugin.KIND}:{{RANK}}'"}


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "grpc"), ("gpu:1", "nccl"), ("xpu:0", "bkcl"), ("npu:3", "xccl")],
)
def test_the_device_chooses_the_back_end(device, backend):
    assert choose_backend("auto", device, "paddle") == backend


@on_a_cpu_build
@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        ("auto", "gpu:0", "nccl is not in Paddle .* Install a CUDA build"),
        ("auto", "xpu:0", "bkcl is not in Paddle .* Install an XPU build"),
        ("grpc", "gpu:0", "finds no gpu device. Install the device's driver and a CUDA build"),
        ("xccl", "cpu", "xccl is for custom devices, not cpu. .* back end gloo or grpc"),
        ("gloo", "xpu:0", "gloo is for cpu devices, not xpu:0. .* back end bkcl or grpc"),
        ("auto", "npu:0", "knows no device 'npu:0'. Use cpu, gpu, xpu, or install .* plug-in"),
        ("grpc", "cpu:x", "knows no device 'cpu:x'"),
    ],
)
def test_a_back_end_that_cannot_work_says_what_to_do(backend, device, message):
    with pytest.raises(ValueError, match=message):
        World(None, 0, Mesh(), backend, device, "paddle")


@on_a_cpu_build
@pytest.mark.parametrize(
    ("given", "variables", "chosen"),
    [
        (None, {"LOCAL_RANK": "2"}, "cpu"),
        (paddle.CPUPlace(), {}, "cpu"),
        ("gpu", {}, "gpu:0"),
        ("cuda", {"LOCAL_RANK": "2"}, "gpu:2"),
        ("xpu", {"PADDLE_LOCAL_RANK": "3"}, "xpu:3"),
        ("xpu", {"LOCAL_RANK": "0", "FLAGS_selected_xpus": "5,6"}, "xpu:5"),
        ("gpu:1", {"FLAGS_selected_gpus": "5"}, "gpu:1"),
    ],
)
def test_a_worker_takes_the_device_that_its_launcher_meant(monkeypatch, given, variables, chosen):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert devices.choose(given, "auto") == chosen


def test_a_group_of_one_needs_no_library_and_no_port():
    group = World(store.connect(1), 0, Mesh(), "gloo", "cpu", "paddle").along()
    given = paddle.to_tensor([[1, 2], [3, 4]], "bfloat16").t()
    outputs = [paddle.zeros([2, 2], "bfloat16") for _ in range(5)]

    group.all_reduce(given, "avg")
    group.all_gather([outputs[0]], given)
    group.all_to_all([outputs[1]], [given])
    group.reduce_scatter(outputs[2], [given], "max")
    group.scatter(outputs[3], [given], 0)
    group.send(given, 0, tag=4)
    group.receive(outputs[4], 0, tag=4)
    group.close()

    for output in outputs:
        np.testing.assert_array_equal(output.astype("float32"), [[1, 3], [2, 4]])


def working_group(cluster, backend, timeout="TIMEOUT"):
    job = start(cluster, 3, **plugin.build(cluster.folder))
    job.run(f"device = {ON[backend]}; make_world({backend!r}, device).along().barrier()")
    job.ask(f"(group := make_world({backend!r}, device, None, {timeout}).along()).barrier().done()")
    return job


@pytest.mark.long
@pytest.mark.parametrize("backend", ON)
def test_an_abort_reaches_ranks_inside_the_library_and_all_exit_cleanly(cluster, backend):
    job = working_group(cluster, backend)
    job.ask("(work := group.all_reduce(tensor_of([1], device), blocking=False)).done()", [0, 1])

    job.ask("group.abort('out of data')", [2])

    for kind, culprits, text in job.ask("error_of(work.result)", [0, 1]):
        assert (kind, culprits) == ("AbortedError", [2])
        assert "rank 2 has aborted the group: out of data" in text
    for worker in job.workers:
        worker.do("sys.exit(0)")
    assert job.node.wait() == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "kind"), [("gloo", "PeerLostError"), ("xccl", "CollectiveTimeoutError")]
)
def test_a_dead_rank_is_an_error_even_if_the_device_hangs(cluster, backend, kind):
    job = working_group(cluster, backend, timeout=10)
    # Or it would end the others before they have noticed.
    job.node.signal(signal.SIGSTOP)

    job.workers[2].process.kill()

    for error in job.ask("error_of(group.all_reduce, tensor_of([1] * 99, device))", [0, 1]):
        assert error[0] == kind
        assert "call 2: all_reduce(float32[99], op=sum)" in error[2]


@pytest.mark.long
def test_a_tensor_on_another_device_is_refused(cluster):
    job = working_group(cluster, "xccl")

    (error,) = job.ask("str(raised(group.all_reduce, tensor_of([1], 'cpu')))", [1])

    assert "is on host_dev:1, and cannot carry a tensor on cpu" in error
    (error,) = job.ask("str(raised(make_world, 'auto', 'host_dev:4'))", [1])
    assert "there is no device host_dev:4, since Paddle finds only 4" in error


TRAINING = """
    import sys
    import numpy as np
    import paddle
    import elastic

    job = elastic.init(device=sys.argv[1] if sys.argv[1] == "cpu" else None)
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 1))
    model = elastic.parallelize(model, job.mesh, plan={"0": "column", "2": "row"})
    adam = paddle.optimizer.AdamW(0.05, parameters=model.parameters())
    optimizer = elastic.ShardedOptimizer(model, adam, max_grad_norm=1.0)
    state = {"model": model, "optimizer": optimizer}
    points = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    for step in job.steps(4, state, dataset=points, global_batch=8, micro_batch=2):
        step.forward_backward(model, lambda y, x: (y - x.sum(1, keepdim=True)).square().mean())
        optimizer.step()
        optimizer.clear_grad()
    elastic.checkpoint.save(state, sys.argv[1])
    print(job.backend, job.device, model.parameters()[0].place)
"""


@pytest.mark.long
def test_a_job_on_custom_devices_trains_as_one_process_does(cluster):
    script = cluster.write("train.py", TRAINING)
    env = plugin.build(cluster.folder)

    cluster.run(script, "cpu")
    node = cluster.run("--nproc-per-node=4", "--mesh=sharding=2,tp=2", script, "custom", env=env)

    for index in range(4):
        assert f"xccl host_dev:{index} Place(host_dev:{index})" in node.stdout
    found, expected = (load(cluster.folder / name)["model"] for name in ("custom", "cpu"))
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, atol=1e-5)
