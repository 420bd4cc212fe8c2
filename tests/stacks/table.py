"""The combinations of Python, torch and transformers that are tested."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    needs: str
    # Where its tests are. Other tests import what a stack may lack, so are not collected.
    paths: tuple[str, ...]


# By the marker that picks each one's tests. Together they are a short cross-section.
PARTS = {
    "any_stack": Part(
        "Python",
        ("tests/stacks/test_launcher.py", "tests/unit/launcher/forkserver/test_import_plan.py"),
    ),
    "torch_stack": Part(
        "torch 2.4 or later",
        ("tests/stacks/test_unchanged_scripts.py", "tests/stacks/test_old_torch.py"),
    ),
    "full_stack": Part(
        "torch 2.7 or later, transformers, PEFT and Accelerate",
        (
            "tests/stacks/test_training.py",
            "tests/integration/collectives/test_torch.py",
            "tests/integration/torch_jobs",
            "tests/integration/hugging_face",
        ),
    ),
}
LAUNCHER_ALONE = ("any_stack",)
UNCHANGED_SCRIPTS = ("any_stack", "torch_stack")
EVERYTHING = tuple(PARTS)


@dataclass(frozen=True)
class Stack:
    name: str
    parts: tuple[str, ...]
    # From conda-forge, Python among them. With none, Python is the distribution's.
    conda: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    # Holds each of our own dependencies at the oldest version that pyproject.toml allows.
    oldest_dependencies: bool = False


def _conda(python, torch):
    return f"python={python}", f"pytorch={torch}=cpu_*"


def _hugging_face(transformers, peft, accelerate):
    return f"transformers=={transformers}", f"peft=={peft}", f"accelerate=={accelerate}", "datasets"


_TABLE = (
    Stack("no-torch", LAUNCHER_ALONE, conda=("python=3.15",)),
    Stack("torch-2.4", UNCHANGED_SCRIPTS, conda=_conda("3.12", "2.4.1")),
    Stack("torch-2.5", UNCHANGED_SCRIPTS, conda=_conda("3.11", "2.5.1")),
    Stack("torch-2.6", UNCHANGED_SCRIPTS, conda=_conda("3.13", "2.6.0")),
    Stack(
        "torch-2.7",
        EVERYTHING,
        conda=(*_conda("3.11", "2.7.1"), "numpy=1.26"),
        # Later releases of PyArrow need NumPy 2, and do not declare it.
        pip=(*_hugging_face("4.57.1", "0.17.0", "1.10.0"), "datasets==4.1.1", "pyarrow==21.*"),
        oldest_dependencies=True,
    ),
    Stack(
        "torch-2.8",
        EVERYTHING,
        conda=_conda("3.13", "2.8.0"),
        pip=_hugging_face("5.0.0", "0.18.1", "1.12.0"),
    ),
    Stack(
        "torch-2.9",
        EVERYTHING,
        conda=_conda("3.12", "2.9.1"),
        pip=_hugging_face("5.4.0", "0.19.1", "1.13.0"),
    ),
    Stack(
        "torch-2.10",
        EVERYTHING,
        conda=_conda("3.14", "2.10.0"),
        pip=_hugging_face("5.12.1", "0.19.1", "1.14.0"),
    ),
    Stack(
        "torch-2.12",
        EVERYTHING,
        conda=_conda("3.11", "2.12.1"),
        pip=_hugging_face("5.20.2", "0.21.3", "1.15.0"),
    ),
    # PyPI's build is for CUDA, and takes 5.5 GB.
    Stack(
        "torch-2.14",
        EVERYTHING,
        pip=("torch==2.14.1", *_hugging_face("5.27.1", "0.22.0", "1.16.0")),
    ),
)
STACKS = {stack.name: stack for stack in _TABLE}
