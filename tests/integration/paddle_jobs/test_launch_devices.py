"""Which device each worker gets, on stand-ins for the machine and for Paddle's builds."""

import sys

import pytest

from elastic.launcher.errors import UsageError
from elastic.launcher.platform import devices, paddle_devices
from elastic.launcher.platform.paddle_devices import PaddleDevices, Selection, installed_paddle
from tests.unit.launcher.platform.test_devices import FOUR_GPUS, Machine

CUDA = "CUDA_VISIBLE_DEVICES"
XPU = "XPU_VISIBLE_DEVICES"
# What each build changes in the version file of the one for CPUs.
BUILDS = {
    "cpu": ("", ""),
    "gpu": ("cuda_version     = 'False'", "cuda_version     = '12.6'"),
    "rocm": ("hip_version      = None", "hip_version      = '6.2'"),
    "xpu": ("xpu_xre_version  = 'False'", "xpu_xre_version  = '5.0.21'"),
}


class PaddleMachine(Machine):
    def __init__(self, root):
        super().__init__(root)
        self.python = sys.executable

    def xpus(self, count):
        for name in ("ctrl", *range(count)):
            self.write(f"dev/xpu{name}")

    def plugin(self, script):
        self.write("site/paddle_custom_device/libnpu.so")
        self.python = self.write("bin/python", f"#!/bin/sh\n{script}\n")
        self.python.chmod(0o755)

    def paddle(self, build, **environ):
        text = (installed_paddle() / "version/__init__.py").read_text()
        old, new = BUILDS[build or "cpu"]
        assert old in text
        package = self.write("site/paddle/version/__init__.py", text.replace(old, new)).parents[1]
        environ["PATH"] = str(self.root / "bin")
        return PaddleDevices(package if build else None, self.python, environ, self.root)


@pytest.fixture
def machine(tmp_path):
    return PaddleMachine(tmp_path)


@pytest.mark.parametrize("build", ["gpu", "rocm", None])
def test_each_worker_gets_a_gpu(machine, build):
    machine.nvidia_smi(FOUR_GPUS)
    paddle = machine.paddle(build)

    assert paddle.count() == 4
    assert paddle.select("", [], 2) == Selection("gpu", ("0", "1"))
    assert paddle.select("", [], 1) == Selection("gpu", ("0,1,2,3",))
    assert paddle.select("--devices", ["3", "1"], 2) == Selection("gpu", ("3", "1"))


def test_devices_are_named_as_on_the_machine_and_selected_as_workers_see_them(machine):
    machine.nvidia_smi(FOUR_GPUS)
    paddle = machine.paddle("gpu", **{CUDA: "3,1,2"})

    assert paddle.count() == 3
    assert paddle.select("--gpus", ["2", "3"], 2).by_worker == ("2", "0")
    with pytest.raises(UsageError, match="device 0, but the visible gpu devices are 3,1,2"):
        paddle.select("--gpus", ["0"], 1)


@pytest.mark.parametrize(
    ("environ", "count"),
    [
        ({}, 4),
        ({XPU: "all"}, 4),
        ({XPU: "2,3"}, 2),
        ({XPU: ""}, 0),
        ({CUDA: "1"}, 1),
        ({XPU: "0,1,2", CUDA: "1"}, 3),
        ({"XPULINK_VISIBLE_DEVICES": "0,1", XPU: "0"}, 2),
    ],
)
def test_kunlunxins_devices_are_counted(machine, environ, count):
    machine.xpus(4)
    paddle = machine.paddle("xpu", **environ)

    assert paddle.count() == count
    assert paddle.select("", [], 1).kind == ("xpu" if count else "cpu")
    if count:
        for word in ("xpu", "auto"):
            found = devices.count_workers(word, {}, root=machine.root, of_paddle=paddle.count)
            assert found == count


@pytest.mark.parametrize(("build", "has_gpus"), [("cpu", True), ("gpu", False), (None, False)])
def test_without_a_device_that_paddle_can_use_workers_are_told_of_gloo(machine, build, has_gpus):
    if has_gpus:
        machine.nvidia_smi(FOUR_GPUS)

    assert machine.paddle(build).count() == 0
    assert machine.paddle(build).select("", [], 2) == Selection("cpu", (), "gloo")


def test_a_build_for_cpus_takes_any_list_of_devices(machine):
    assert machine.paddle("cpu").select("--gpus", ["5", "6"], 2) == Selection(
        "gpu", ("5", "6"), "gloo"
    )
    assert machine.paddle("cpu", **{XPU: "5,6"}).select("--devices", ["6"], 1) == Selection(
        "xpu", ("1",), "gloo"
    )


def test_named_devices_never_fall_back_to_the_cpu_of_a_broken_machine(machine):
    with pytest.raises(UsageError, match="Paddle can use no GPU here"):
        machine.paddle("gpu").select("--gpus", ["0"], 1)


def test_a_plug_ins_devices_come_first(machine):
    machine.nvidia_smi(FOUR_GPUS)
    machine.plugin("echo noise; echo 'custom device: npu 3'")
    paddle = machine.paddle("gpu", NPU_VISIBLE_DEVICES="4,6")

    assert paddle.select("--npus", ["6", "4"], 2) == Selection("npu", ("1", "0"), "xccl")
    for word in ("custom", "auto"):
        assert devices.count_workers(word, {}, root=machine.root, of_paddle=paddle.count) == 2
    assert machine.paddle("gpu", CUSTOM_DEVICE_ROOT="").count() == 4


@pytest.mark.parametrize(
    ("script", "why"),
    [("echo 'no driver' >&2; exit 1", "no driver"), ("exec /bin/sleep 60", "took over")],
)
def test_a_plug_in_that_does_not_load_is_named(machine, monkeypatch, script, why):
    if "sleep" in script:
        monkeypatch.setattr(paddle_devices, "PLUGIN_SECONDS", 0.05)
    machine.plugin(script)

    with pytest.raises(UsageError, match=f"plug-ins in .*paddle_custom_device: .*{why}"):
        machine.paddle("cpu").count()


def test_custom_devices_that_are_not_there_are_named(machine):
    with pytest.raises(UsageError, match="found no device of a Paddle plug-in"):
        devices.count_workers("custom", {}, of_paddle=machine.paddle("cpu").count)
