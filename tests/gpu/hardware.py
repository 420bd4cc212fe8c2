"""The devices that a run has, and how ranks are placed on them. As a program, it finds them."""

import json
import os
import sys
from dataclasses import asdict, dataclass

import pytest

VARIABLE = "TEST_HARDWARE"
# For each kind of device, the vendor's library and the variable that hides devices.
VENDORS = {"cuda": ("nccl", "CUDA_VISIBLE_DEVICES"), "xpu": ("xccl", "ZE_AFFINITY_MASK")}


@dataclass(frozen=True)
class Hardware:
    # As torch names the type of device.
    kind: str
    count: int
    # The back end that needs a device for each rank. In a rehearsal gloo stands in for it.
    library: str
    description: str

    @property
    def is_real(self):
        return self.kind in VENDORS

    def backend(self, choice, ranks):
        """Resolves `library` or `grpc` for that many ranks, or skips the test."""
        if choice == "grpc":
            return choice
        if not self.library:
            pytest.skip(f"a rehearsal on {self.kind} uses only grpc")
        if ranks > self.count:
            pytest.skip(f"{self.library} needs a device for each of {ranks} ranks")
        return self.library

    def device_for(self, ranks):
        """What the ranks of one node give `elastic.init`. Too many for a device each share one."""
        return self.kind if ranks <= self.count or self.kind == "cpu" else f"{self.kind}:0"

    def node_environment(self, index):
        """The variables of a node with one worker, which sees only its own device."""
        variables = {"TEST_DEVICE": self.kind}
        if self.is_real:
            _, mask = VENDORS[self.kind]
            visible = os.environ[mask].split(",") if os.getenv(mask) else range(self.count)
            variables[mask] = str(visible[index % self.count])
        return variables


def current():
    """Returns what the runner has found."""
    return Hardware(**json.loads(os.environ[VARIABLE]))


def find(rehearsal, most):
    """Returns this torch's devices, having used the first. Exits if there is none."""
    import torch.distributed

    if rehearsal == "cpu":
        return Hardware("cpu", most or 1, "gloo", "the CPU")
    if rehearsal == "strict":
        kind = torch.accelerator.current_accelerator().type
        return Hardware(kind, most or 1, "", "the strict test device")
    for kind, (library, _) in VENDORS.items():
        module = getattr(torch, kind)
        if not module.is_available():
            continue
        if not hasattr(torch.distributed, f"ProcessGroup{library.upper()}"):
            sys.exit(f"torch {torch.__version__} has no {library.upper()}. Install one that has.")
        torch.ones(2, device=kind).sum().item()
        count = min(module.device_count(), most or sys.maxsize)
        first = module.get_device_properties(0)
        description = f"{count} of {first.name}, with {first.total_memory / 2**30:.0f} GiB"
        if kind == "cuda":
            nccl = ".".join(map(str, torch.cuda.nccl.version()))
            description += f", CUDA {torch.version.cuda}, NCCL {nccl}"
        return Hardware(kind, count, library, description)
    sys.exit(
        f"torch {torch.__version__} finds no CUDA or XPU device. Name a Python with such a build "
        "of torch in GPU_PYTHON, or rehearse with `python -m tests.gpu --rehearse cpu`."
    )


if __name__ == "__main__":
    print(json.dumps(asdict(find(sys.argv[1], int(sys.argv[2])))))
