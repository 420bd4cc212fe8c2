"""What a user installs works away from the checkout, with no framework."""

import ast
import os
import platform
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from elastic import versions
from elastic.v1 import agent_pb2, rendezvous_pb2

ROOT = Path(__file__).parents[2]
NOT_SOURCE = shutil.ignore_patterns(".venv", ".git", "*_cache", "__pycache__", "*.so")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FEATURE_EXTRAS = ("torch", "paddle", "hugging-face")
# The folders that may import more than our own dependencies, and the extras that bring it.
EXTRAS_BY_FOLDER = {
    "frameworks/torch": ["torch"],
    "frameworks/paddle": ["paddle"],
    "frameworks/hugging_face": ["torch", "hugging-face"],
    "frameworks/lightning": ["torch"],
}


def declared(*extras):
    """Our own dependencies and those of the extras, by name."""
    lines = list(PROJECT["dependencies"])
    for extra in extras:
        lines += PROJECT["optional-dependencies"][extra]
    return {canonicalize_name(parsed.name): parsed for parsed in map(Requirement, lines)}


def foreign_imports(nodes):
    """The top-level packages that they import, other than Python's and ours."""
    modules = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    return packages - sys.stdlib_module_names - {"elastic"}


def test_every_package_that_we_import_is_declared():
    providers = metadata.packages_distributions()
    undeclared = []
    for path in (ROOT / "elastic").rglob("*.py"):
        folder = "/".join(path.relative_to(ROOT / "elastic").parts[:2])
        tree = ast.parse(path.read_text())
        needed = foreign_imports(tree.body)
        for package in foreign_imports(ast.walk(tree)):
            # An import inside a function is for a feature that may have an extra of its own.
            extras = EXTRAS_BY_FOLDER.get(folder, ()) if package in needed else FEATURE_EXTRAS
            names = {canonicalize_name(name) for name in providers.get(package, [package])}
            if names.isdisjoint(declared(*extras)):
                undeclared.append(f"{path.relative_to(ROOT)} imports {package}")

    assert undeclared == []


def test_the_declared_bounds_are_those_that_the_code_asks_for():
    requirements = declared(*FEATURE_EXTRAS)
    asked = [versions.TORCH, versions.PADDLE, *versions.CORE_DEPENDENCIES.values()]
    asked += [versions.TRANSFORMERS, versions.ACCELERATE, versions.PEFT]

    for requirement in asked:
        assert str(requirements[requirement.package].specifier) == f">={requirement.oldest}"


def test_no_extra_for_users_narrows_another():
    widest = declared(*FEATURE_EXTRAS)

    for extra in ("examples", "s3"):
        for name in declared(extra).keys() & widest.keys() - {"elastic-run"}:
            assert declared(extra)[name] == widest[name]


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, timeout=280, **options)


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.long)])
def test_a_copy_installed_from_a_wheel_or_from_git_runs_a_job(cluster, tmp_path, installer):
    # A copy, so that this tests the files as they are and not as they were last committed.
    copy = tmp_path / "project"
    shutil.copytree(ROOT, copy, ignore=NOT_SOURCE)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        run(*git, *step)
    run(*git, "clone", "-q", "--bare", ".", repository := tmp_path / "project.git")
    run(sys.executable, "-m", "build", f"--installer={installer}", "-o", tmp_path / "dist", copy)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    shutil.rmtree(copy)
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    there = ["--quiet", "--python", environment / "bin/python"]
    install, uninstall = {
        "uv": (["uv", "pip", "install", *there], ["uv", "pip", "uninstall", *there]),
        "pip": (["pip", *there, "install", "--no-compile"], ["pip", *there, "uninstall", "--yes"]),
    }[installer]
    script = "import elastic, os; print(os.environ['WORLD_SIZE'], elastic.__file__)"
    program = environment / "bin/elastic-run"

    # One environment, since the dependencies take longest to install.
    for package in (wheel, f"git+{repository.as_uri()}"):
        assert not program.exists()
        run(sys.executable, "-m", *install, package)

        node = cluster.run("--local-nodes=2", cluster.write("train.py", script), program=[program])

        assert node.stdout.count(f"]: 2 {environment}/lib") == 2
        run(sys.executable, "-m", *uninstall, "elastic-run")


@pytest.mark.parametrize(("compiler", "tag"), [("cc", "linux_x86_64"), ("no-such-cc", "any")])
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for x86-64")
def test_a_wheel_has_the_kernel_if_there_is_a_compiler(tmp_path, compiler, tag):
    copy = shutil.copytree(ROOT, tmp_path / "project", ignore=NOT_SOURCE)

    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel"]
    run(*build, cwd=copy, env=os.environ | {"CC": compiler})

    (wheel,) = (copy / "dist").glob(f"*-py3-none-{tag}.whl")
    with zipfile.ZipFile(wheel) as files:
        assert any(name.endswith(".so") for name in files.namelist()) == (compiler == "cc")


@pytest.mark.parametrize("generated", [agent_pb2, rendezvous_pb2])
def test_the_generated_code_matches_the_protos(tmp_path, generated):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos"]
    run(*protoc, f"-o{tmp_path}/set", f"protos/{generated.DESCRIPTOR.name}", cwd=ROOT)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in message.field:
            field.ClearField("json_name")

    committed = descriptor_pb2.FileDescriptorProto.FromString(generated.DESCRIPTOR.serialized_pb)
    assert committed == compiled, "run `make protos`"
