"""What a user installs works away from the checkout, with no framework."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from elastic.v1 import rendezvous_pb2

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, timeout=280, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(cluster, tmp_path, source):
    # A copy, so that this tests the files as they are and not as they were last committed.
    copy = tmp_path / "project"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".venv", ".git", "*_cache", "__pycache__")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            run(*git, *step)
        package = f"git+{copy.as_uri()}"
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        environment / "bin/python",
        "install",
        "-q",
        "--no-compile",
        package,
    )
    shutil.rmtree(copy)
    script = "import elastic, os; print(os.environ['WORLD_SIZE'], elastic.__file__)"

    program = [environment / "bin/elastic-run"]
    node = cluster.run("--local-nodes=2", cluster.write("train.py", script), program=program)

    assert node.stdout.count(f"]: 2 {environment}/lib") == 2


def test_the_generated_code_matches_the_protos(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos"]
    run(*protoc, f"-o{tmp_path}/set", "protos/elastic/v1/rendezvous.proto", cwd=ROOT)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in message.field:
            field.ClearField("json_name")

    committed = descriptor_pb2.FileDescriptorProto.FromString(
        rendezvous_pb2.DESCRIPTOR.serialized_pb
    )
    assert committed == compiled, "run `make protos`"
