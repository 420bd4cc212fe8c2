"""What a user is told of a release that is too old, or that differs between nodes."""

import sys
from pathlib import Path

import pytest

COMMANDS = ("elastic-run", "elastic-ckpt", "elastic-rendezvous")
OLD_PROTOBUF = "Elastic needs protobuf 5.28.1 or later, and 3.20.3 is installed."


def seeming(cluster, **releases):
    """Variables under which those releases seem to be installed."""
    for name, version in releases.items():
        cluster.write(f"other/{name}-{version}.dist-info/METADATA", f"Version: {version}")
    return {"PYTHONPATH": str(cluster.folder / "other")}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_downgraded_dependency_is_named_in_one_line(cluster, command):
    program = [Path(sys.executable).with_name(command)]
    env = seeming(cluster, protobuf="3.20.3")

    refused = cluster.run("anything", program=program, env=env, code=2)

    (line,) = refused.stderr.splitlines()
    assert line.startswith(f"{command}: {OLD_PROTOBUF}")
    assert cluster.run("--version", program=program, env=env).stdout.startswith("elastic-run ")


def test_init_names_a_downgraded_dependency_in_one_line(cluster):
    script = "import elastic; elastic.init()"
    env = seeming(cluster, protobuf="3.20.3")

    refused = cluster.run("-c", script, program=[sys.executable], env=env, code=1)

    (line,) = refused.stderr.splitlines()
    assert line.startswith(f"elastic.TrainingError: {OLD_PROTOBUF}")


@pytest.mark.parametrize("call", ["elastic.init()", "exit(commands.ckpt())"])
def test_a_missing_dependency_is_named_in_one_line(cluster, call):
    script = f"from sys import exit; import elastic; from elastic import commands; {call}"
    env = {"PYTHONPATH": str(Path(__file__).parents[3])}

    # Without site-packages.
    refused = cluster.launch("-S", "-c", script, program=[sys.executable], env=env)

    assert refused.wait() != 0
    (line,) = refused.stderr.splitlines()
    assert "Elastic needs protobuf 5.28.1 or later, and none is installed." in line


def test_version_is_a_flag_like_any_other_but_not_after_the_script(cluster):
    script = cluster.write("train.py", "import sys; print(sys.argv[1:])")

    assert cluster.run("--nnodes=2", "--version", script).stdout.startswith("elastic-run ")
    assert cluster.run(script, "--version").stdout == "[rank0]: ['--version']\n"


def test_a_torch_too_old_to_fork_starts_cold(cluster):
    cluster.write("site-packages/torch/distributed.py", "def is_available(): return False")
    torch = """
        __version__ = "2.3.1"
        class default_generator:
            get_state = lambda: memoryview(b"")
    """
    cluster.write("site-packages/torch/__init__.py", torch)
    script = cluster.write("train.py", "import sys; print('torch' in sys.modules); import torch")

    node = cluster.run(script, env={"PYTHONPATH": "site-packages"})

    assert node.stdout == "[rank0]: False\n"
    assert node.stderr.count("a warm start needs torch 2.4 or later, and 2.3.1 is installed") == 1


def test_the_check_notes_a_release_that_is_too_old_for_a_feature(cluster):
    env = seeming(cluster, torch="2.5.1", transformers="4.40.0")

    node = cluster.run("--check", env=env)

    assert "elastic.init needs torch 2.7 or later, and 2.5.1 is installed" in node.stdout
    assert "elastic.attach needs transformers 4.57 or later, and 4.40.0 is" in node.stdout
    assert "a warm start needs" not in node.stdout
