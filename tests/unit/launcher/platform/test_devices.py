import os
import subprocess
import sys

import pytest

from elastic.launcher.errors import UsageError
from elastic.launcher.platform import devices

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
CPUS = 24
UUIDS = ["GPU-aa11-0", "GPU-aa22-1", "GPU-bb33-2", "GPU-cc44-3"]
FOUR_GPUS = "".join(f"GPU {i}: NVIDIA H100 (UUID: {uuid})\n" for i, uuid in enumerate(UUIDS))
MIG_GPUS = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa11)
  MIG 3g.20gb     Device  0: (UUID: MIG-1111)
  MIG 3g.20gb     Device  1: (UUID: MIG-2222)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb22)
GPU 2: NVIDIA A100-SXM4-40GB (UUID: GPU-cc33)
"""
CUDA_MASKS = {
    "": 0,
    "-1": 0,
    "NoDevFiles": 0,
    "3,1": 2,
    "0, 1 ,+2,": 3,
    "0,2,-1,1": 2,
    "0,,1": 1,
    "1,4,2": 1,
    "1gpu2,2ampere": 2,
    "0,1,0": 0,
    "1,01": 0,
    "0,-1,0": 1,
    "0,GPU-bb": 1,
    "GPU-bb,0": 1,
    "GPU-aa11-0,GPU-c": 2,
    "GPU-b,GPU-aa,GPU-c": 1,
    "GPU-b,GPU-ff,GPU-c": 1,
    "GPU-b,GPU-bb33": 0,
}


class Machine:
    """A stand-in for /proc, /sys, /dev and the programs on PATH."""

    def __init__(self, root):
        self.root = root

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def nvidia_smi(self, listing, then="exit 0"):
        script = f"#!/bin/sh\n[ \"$*\" = -L ] && printf %s '{listing}'\n{then}\n"
        self.write("bin/nvidia-smi", script).chmod(0o755)

    def amd(self, unique_ids, withheld=()):
        nodes = "sys/class/kfd/kfd/topology/nodes"
        self.write("dev/kfd")
        self.write(f"{nodes}/0/properties", "cpu_cores_count 64\nsimd_count 0\n")
        for gpu, unique_id in enumerate(unique_ids):
            facts = f"simd_count 416\ndrm_render_minor {128 + gpu}\nunique_id {unique_id}\n"
            self.write(f"{nodes}/{8 + gpu}/properties", facts)
            if gpu not in withheld:
                self.write(f"dev/dri/renderD{128 + gpu}")

    def card(self, minor, slot, *files, vendor="0x8086", given=True):
        card = self.write(f"sys/devices/pci0000:00/{slot}/vendor", f"{vendor}\n").parent
        for name in files:
            self.write(card / name)
        node = self.write(f"sys/class/drm/renderD{minor}/dev").parent
        (node / "device").symlink_to(card)
        if given:
            self.write(f"dev/dri/renderD{minor}")

    def count(self, value, **environ):
        environ["PATH"] = str(self.root / "bin")
        return devices.count_workers(value, environ, root=self.root)

    def visible(self, kind, **environ):
        try:
            return self.count(kind, **environ)
        except UsageError as error:
            assert "found no" in str(error)
            return 0


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(CPUS)))
    return Machine(tmp_path)


def test_a_number_is_taken_as_it_is(machine):
    assert [machine.count(value) for value in ("1", " 300 ", "08")] == [1, 300, 8]


@pytest.mark.parametrize("value", ["", "0", "-1", "1.5", "1_0", "npu", "\N{SUPERSCRIPT TWO}"])
def test_a_bad_value_is_refused_with_the_choices(machine, value):
    with pytest.raises(UsageError, match=r"--nproc-per-node .* auto, cpu, gpu, xpu or custom"):
        machine.count(value)


@pytest.mark.parametrize(("quota", "workers"), [("max", CPUS), (9900, CPUS), (250, 2), (10, 1)])
def test_cpus_are_limited_by_affinity_and_by_quota(machine, quota, workers):
    machine.write("proc/self/cgroup", "0::/\n")
    machine.write("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
    machine.write("sys/fs/cgroup/cpu.max", f"{quota} 100\n")
    assert machine.count("cpu") == workers


def test_auto_prefers_gpus_then_intel_cards_then_cpus(machine):
    machine.card(128, "0000:00:02.0")
    assert machine.count("auto") == CPUS
    machine.card(129, "0000:03:00.0")
    assert machine.count("auto") == 1
    machine.nvidia_smi(FOUR_GPUS)
    assert machine.count("auto") == 4
    assert machine.count("auto", **{CUDA: ""}) == 1


def test_no_device_is_an_error_that_names_the_mask(machine):
    with pytest.raises(UsageError, match=r"no NVIDIA or AMD GPU .* Check the driver"):
        machine.count("gpu")
    with pytest.raises(UsageError, match=f"Check {CUDA}='-1', or give a number"):
        machine.count("gpu", **{CUDA: "-1"})
    with pytest.raises(UsageError, match=r"no Intel GPU .* Check ZE_AFFINITY_MASK='7'"):
        machine.count("xpu", ZE_AFFINITY_MASK="7")


@pytest.mark.parametrize(("mask", "count"), CUDA_MASKS.items())
def test_cuda_visible_devices(machine, mask, count):
    machine.nvidia_smi(FOUR_GPUS)
    assert machine.visible("gpu", **{CUDA: mask}) == count


def test_torch_counts_the_same_gpus(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: len(UUIDS))
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: UUIDS)
    for mask, count in CUDA_MASKS.items():
        monkeypatch.setenv(CUDA, mask)
        assert torch.cuda._device_count_nvml() == count, mask


@pytest.mark.parametrize(
    ("environ", "count"),
    [
        ({}, 1),
        ({CUDA: "0,1"}, 1),
        ({CUDA: "1,2"}, 2),
        ({CUDA: "MIG-1111,MIG-22"}, 2),
        ({CUDA: "MIG-1111,GPU-bb22"}, 1),
        ({CUDA: "MIG-9999"}, 0),
    ],
)
def test_mig_instances_count_one_by_one_only_when_named(machine, environ, count):
    machine.nvidia_smi(MIG_GPUS)
    assert machine.visible("gpu", **environ) == count


def test_one_failed_gpu_does_not_hide_the_rest(machine):
    failure = "Unable to determine the device handle for gpu 0000:CA:00.0: Unknown Error\n"
    machine.nvidia_smi(FOUR_GPUS + failure, then="exit 15")
    assert machine.count("gpu") == 4


def test_nvidia_smi_without_a_driver_means_no_gpus(machine):
    machine.nvidia_smi("NVIDIA-SMI has failed\n", then="exit 9")
    assert machine.count("auto") == CPUS


def test_a_failed_nvidia_smi_is_quoted_if_gpus_were_asked_for(machine):
    machine.nvidia_smi("Driver/library version mismatch\n", then="exit 18")
    with pytest.raises(UsageError, match=r"exited with code 18 \(Driver/library version mismatch"):
        machine.count("gpu")


def test_a_crashed_nvidia_smi_is_an_error_even_for_auto(machine):
    machine.nvidia_smi("", then="echo bad ioctl >&2; ulimit -c 0; kill -SEGV $$")
    with pytest.raises(UsageError, match=r"nvidia-smi was killed by SIGSEGV \(bad ioctl\)"):
        machine.count("auto")


def test_a_stuck_nvidia_smi_is_an_error_even_for_auto(machine, monkeypatch):
    monkeypatch.setattr(devices, "NVIDIA_SMI_SECONDS", 0.1)
    machine.nvidia_smi("", then="kill -STOP $$")
    with pytest.raises(UsageError, match=r"nvidia-smi did not list the GPUs within 0\.1 s"):
        machine.count("auto")


def test_without_nvidia_smi_the_gpus_that_open_are_counted(machine):
    for minor, uuid in enumerate([*UUIDS[:2], "GPU-????", "GPU-????"]):
        facts = f"Model: \t\t NVIDIA H100\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n"
        machine.write(f"proc/driver/nvidia/gpus/0000:0{minor}:00.0/information", facts)
    for name in ("nvidiactl", "nvidia1", "nvidia2", "nvidia3"):
        machine.write(f"dev/{name}")
    assert machine.count("gpu") == 3
    assert machine.count("gpu", **{CUDA: "GPU-aa22,GPU-aa11"}) == 1


@pytest.mark.parametrize(
    ("environ", "count"),
    [
        ({}, 4),
        ({ROCR: ""}, 0),
        ({ROCR: "3, 1,4,0"}, 2),
        ({ROCR: "0,1,0,2"}, 2),
        ({ROCR: "3,GPU-00000000000000ab"}, 2),
        ({ROCR: "0,GPU-00000000000000ab"}, 1),
        ({HIP: "0,1,0,2"}, 3),
        ({HIP: "0,-1,2"}, 1),
        ({HIP: ""}, 0),
        ({CUDA: "1,2"}, 2),
        ({HIP: "0,1,2", CUDA: "1"}, 3),
        ({ROCR: "2,3", HIP: "1,2"}, 1),
        ({ROCR: "2,3", CUDA: "2,3"}, 0),
    ],
)
def test_amd_masks_apply_one_after_the_other(machine, environ, count):
    machine.amd([0xAB, 0xCD, 0, 0])
    assert machine.visible("gpu", **environ) == count


def test_amd_gpus_count_only_if_their_device_files_open(machine):
    machine.amd([1, 2, 3], withheld=[0])
    assert machine.count("gpu") == 2
    (machine.root / "dev/kfd").unlink()
    assert machine.visible("gpu") == 0


@pytest.mark.parametrize(
    ("hierarchy", "mask", "count"),
    [
        ("FLAT", "", 4),
        ("FLAT", "3,0,3", 2),
        ("FLAT", "9,-1,1", 1),
        ("FLAT", "0,4", 1),
        ("FLAT", "4", 1),
        ("COMBINED", "default", 4),
        ("COMPOSITE", "", 2),
        ("COMPOSITE", "0.0,0.1", 1),
        ("COMPOSITE", "0.1,1", 2),
        ("COMPOSITE", "0.2", 0),
    ],
)
def test_intel_tiles_are_devices_unless_composite(machine, hierarchy, mask, count):
    machine.card(128, "0000:00:02.0", "drm/card0/gt/gt0/id", "drm/card0/gt/gt1/id")
    machine.card(129, "0000:18:00.0", "drm/card1/gt/gt0/id", "drm/card1/gt/gt1/id")
    machine.card(130, "0000:42:00.0", "tile0/gt0/id", "tile0/gt1/id", "tile1/gt2/id")
    machine.card(131, "0000:6c:00.0", given=False)
    machine.card(132, "0000:9a:00.0", vendor="0x10de")
    environ = {"ZE_FLAT_DEVICE_HIERARCHY": hierarchy, "ZE_AFFINITY_MASK": mask}
    assert machine.visible("xpu", **environ) == count


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, {CUDA: "1"}),
        ({CUDA: "4, 6,7"}, {CUDA: "6"}),
        ({CUDA: "MIG-1111,MIG-2222"}, {CUDA: "MIG-2222"}),
        ({HIP: "2,3"}, {CUDA: "3", HIP: "3"}),
        ({ROCR: "4,5"}, {CUDA: "1"}),
    ],
)
def test_a_virtual_rank_sees_only_its_own_gpu(environ, expected):
    assert devices.virtual_rank_environment(1, environ) == {"LOCAL_RANK": "0", **expected}


@pytest.mark.parametrize(
    ("name", "mask"), [(CUDA, ""), (CUDA, "0,"), (CUDA, "0,-1"), (HIP, "3"), (ROCR, "3")]
)
def test_a_virtual_rank_without_a_gpu_is_refused(name, mask):
    with pytest.raises(UsageError, match=f"{name}='{mask}' leaves none for local rank 1"):
        devices.virtual_rank_environment(1, {name: mask})


def test_counting_imports_no_framework():
    script = (
        "import sys; from elastic.launcher.platform import devices;"
        "print(devices.count_workers('cpu', {}) > 0, {'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"
