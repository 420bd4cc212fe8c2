"""For `make test-gpu`: says what this Python's torch can test, and fails if that is nothing."""

import sys

REMEDY = (
    "Install a CUDA or XPU build of torch, as https://pytorch.org/get-started/locally/ shows, and "
    "run `make test-gpu GPU_PYTHON=/path/to/its/python`."
)


def main():
    try:
        import torch.distributed
    except ImportError:
        sys.exit(f"make test-gpu: {sys.executable} has no torch. {REMEDY}")
    build = f"torch {torch.__version__} of {sys.executable}"
    libraries = {"cuda": "NCCL", "xpu": "XCCL"}
    counts = {kind: getattr(torch, kind).device_count() for kind in libraries}
    found = {kind: count for kind, count in counts.items() if count}
    if not found:
        sys.exit(f"make test-gpu: {build} finds no CUDA or XPU device. {REMEDY}")
    for kind, count in found.items():
        if not hasattr(torch.distributed, f"ProcessGroup{libraries[kind]}"):
            sys.exit(f"make test-gpu: {build} has no {libraries[kind]}. {REMEDY}")
        print(f"{build} finds {count} of {getattr(torch, kind).get_device_name(0)}.")
        if count == 1:
            print("With one device, groups have one rank, and nothing travels.")


if __name__ == "__main__":
    main()
