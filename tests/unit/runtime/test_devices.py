"""Which machines should have a device, on stand-ins for /dev and /sys."""

import os

import pytest

from elastic.runtime import devices

CUDA = "CUDA_VISIBLE_DEVICES"
DRIVER = {"dev/nvidia0": "", "dev/nvidiactl": ""}
CARD = {"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030200\n"}
SLURM = {"SLURM_GPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
    ("build", "environ", "files", "reason"),
    [
        ("cuda", {}, {}, ""),
        ("cuda", {CUDA: "0", "NVIDIA_VISIBLE_DEVICES": "all"}, {}, ""),
        ("cuda", {}, CARD, ""),
        ("cuda", {}, {"dev/nvidiactl": ""}, ""),
        ("cuda", {CUDA: ""} | SLURM, DRIVER | CARD, ""),
        ("cuda", {CUDA: "-1"}, DRIVER, ""),
        ("cuda", {CUDA: "NoDevFiles"}, DRIVER, ""),
        ("rocm", {}, DRIVER, ""),
        ("rocm", {"HIP_VISIBLE_DEVICES": ""}, {"dev/kfd": ""}, ""),
        (None, SLURM, DRIVER, ""),
        (None, {devices.DEVICE_FLAG_VARIABLE: "gpu"}, {}, "--nproc-per-node gpu"),
        ("xpu", SLURM, {}, "Slurm"),
        ("cuda", {}, DRIVER, "/dev/nvidia0"),
        ("rocm", {}, {"dev/kfd": ""}, "/dev/kfd"),
        ("kunlunxin", {}, {"dev/xpu0": ""}, "/dev/xpu0"),
        ("cuda", {"NVIDIA_VISIBLE_DEVICES": "GPU-aa11"}, {}, "NVIDIA_VISIBLE_DEVICES"),
        ("cuda", {CUDA: "0,1"}, CARD, CUDA),
    ],
)
def test_a_device_is_expected_only_on_evidence(tmp_path, build, environ, files, reason):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    found = devices.why_expected(build, environ, tmp_path)

    assert reason in found
    assert bool(found) == bool(reason)


@pytest.mark.parametrize(("error", "is_expected"), [(PermissionError, False), (OSError, True)])
def test_a_failed_device_counts_and_another_jobs_does_not(
    tmp_path, monkeypatch, error, is_expected
):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()

    def refuse(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        assert bool(devices.why_expected("cuda", {}, tmp_path)) == is_expected
