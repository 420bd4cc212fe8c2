"""`~` is the home folder in every path that a command or a function takes."""

import argparse
import re
import sys

import numpy as np
import pytest

from elastic import checkpoint
from elastic.errors import TrainingError
from elastic.launcher.config.command_line import parse_flags
from elastic.launcher.config.node import read_config
from elastic.launcher.errors import UsageError
from elastic.rendezvous.daemon import cli as rendezvous
from elastic.snapshot.config import read_recovery_config
from tests.project.public_surface import programs

# A new placeholder goes either here or in `command_parser.PATH_PLACEHOLDERS`.
NOT_PATHS = {
    *("N", "N,...", "N|TIME", "MIN:MAX", "SECONDS", "A:B[,...]", "BOOL", "LEVEL", "VALUE"),
    *("HOST", "PORT", "HOST:PORT", "HOST:PORT,...", "[HOST:]PORT", "ADDRESS", "ADDRESS,..."),
    *("NAME", "JOB", "NODE", "KEY", "KEY=VALUE,...", "SPEC", "METHOD", "MODE", "DTYPE"),
    *("SIG,...", "STREAMS", "TEXT,...", "COMMAND", "stop|keep"),
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/train.py").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def config_of(*words, **environ):
    return read_config(parse_flags(words, environ), environ)


def parse_with_tildes(parser, actions):
    """Gives each of the arguments a path under `~`, and the required ones whatever they take."""
    words = []
    for action in parser._actions:
        if action in actions or action.required:
            value = next(iter(action.choices)) if action.choices else "~/x"
            words += [*action.option_strings[-1:], value]
    return parser.parse_args(words)


@pytest.mark.parametrize("program", programs())
def test_every_argument_is_expanded_or_known_to_be_no_path(home, program):
    parser = programs()[program]
    if any(isinstance(action, argparse._SubParsersAction) for action in parser._actions):
        assert all(action.nargs == 0 for action in parser._actions if action.option_strings)
        return
    free = [action for action in parser._actions if action.nargs != 0 and not action.choices]
    # These would refuse a path.
    free = [action for action in free if action.type is not float and action.dest != "fused_parts"]

    flags = parse_with_tildes(parser, free)

    for action in free:
        is_path = action.metavar not in NOT_PATHS or re.search("(file|dir|path)$", action.dest)
        expected = f"{home}/x" if is_path else "~/x"
        assert getattr(flags, action.dest) in (expected, [expected]), action.dest


def test_a_subcommand_is_expanded_through_its_program(home):
    flags = programs()["elastic-ckpt"].parse_args(["diff", "~/a", "~"])

    assert (flags.a, flags.b) == (f"{home}/a", str(home))


def test_the_script_is_expanded_and_its_arguments_are_not(home):
    command = config_of("~/train.py", "~/data", "--out=~/out").command

    assert command.target == f"{home}/train.py"
    assert command.arguments == ("~/data", "--out=~/out")


@pytest.mark.parametrize("variable", ["PET_LOG_DIR", "PADDLE_LOG_DIR"])
def test_a_flags_variable_is_expanded(home, variable):
    assert config_of("~/train.py", **{variable: "~/logs"}).logs.directory == f"{home}/logs"


def test_other_variables_are_expanded(home, monkeypatch):
    (home / "python").symlink_to(sys.executable)
    monkeypatch.setenv("XDG_STATE_HOME", "~/state")
    variables = {"ELASTIC_CHECKPOINT_DIR": "file://~/a", "ELASTIC_RESUME_FROM": "~/b@2"}

    config = config_of("~/train.py", PYTHON_EXEC="~/python", **variables)

    assert config.command.python == f"{home}/python"
    assert (config.recovery.directory, config.recovery.resume_from) == (f"{home}/a", f"{home}/b@2")
    assert rendezvous._default_data_dir() == f"{home}/state/elastic-rendezvous"


def test_paths_inside_a_value_are_expanded(home):
    conf = "--rdzv-conf=ca_cert=~/ca.pem,etcd_prefix=~/keys"

    config = config_of(conf, "--notice-command=test -e ~/notice -o ~x", "~/train.py")

    assert config.flags.rdzv_conf.etcd_flags == {
        "etcd_ca": f"{home}/ca.pem",
        "etcd_prefix": "~/keys",
    }
    assert config.flags.notice_command == ("test", "-e", f"{home}/notice", "-o", "~x")


def test_a_checkpoint_is_saved_found_and_loaded_at_home(home):
    checkpoint.save({"weight": np.ones(2)}, "~/run/step-1")

    assert checkpoint.latest("~/run") == f"{home}/run/step-1"
    assert checkpoint.load("~/run/step-1")["weight"].tolist() == [1, 1]
    assert not (home.parent / "~").exists()


def test_an_unknown_user_is_refused_unless_a_file_has_that_name(home):
    with pytest.raises(UsageError, match=r"--log-dir ~no-such-user/logs starts with ~no-such-user"):
        config_of("--log-dir=~no-such-user/logs", "~/train.py")
    with pytest.raises(checkpoint.CheckpointError, match="no user's home folder"):
        checkpoint.latest("~no-such-user/run")

    checkpoint.save({"step": 1}, "./~no-such-user/run/step-1")

    assert checkpoint.latest("~no-such-user/run") == "~no-such-user/run/step-1"


def test_checkpoints_in_a_folder_named_tilde_are_never_passed_over(home):
    checkpoint.save({"step": 7}, "./~/run/step-7")
    advice = r"an earlier release has saved to .*/~/run.*\. Move that to .*/home/run"

    with pytest.raises(checkpoint.CheckpointError, match=advice):
        checkpoint.latest("~/run")
    with pytest.raises(checkpoint.CheckpointError, match=advice):
        checkpoint.load("~/run/step-7")
    with pytest.raises(UsageError, match=advice):
        config_of("--checkpoint-dir=~/run", "~/train.py")
    with pytest.raises(TrainingError, match=advice):
        read_recovery_config({"ELASTIC_CHECKPOINT_DIR": "~/run"}, {})

    assert checkpoint.load(checkpoint.latest("./~/run")) == {"step": 7}
    (home.parent / "~/run").rename(home / "run")
    assert checkpoint.latest("~/run") == f"{home}/run/step-7"


def test_other_files_in_a_folder_named_tilde_do_not_matter(home):
    (home.parent / "~/run").mkdir(parents=True)
    (home.parent / "~/run/settings.json").touch()

    assert checkpoint.latest("~/run") is None


def test_a_link_named_tilde_to_the_home_folder_does_not_matter(home):
    (home.parent / "~").symlink_to(home)
    checkpoint.save({"step": 1}, "~/run/step-1")

    assert checkpoint.latest("~/run") == f"{home}/run/step-1"


def test_a_job_writes_only_at_home(cluster):
    home = cluster.folder / "home"
    cluster.write("home/train.py", "print('trained')")
    cluster.write("home/token", "a-token-that-is-long-enough")
    flags = ("--log-dir=~/logs", "--events=~/events", "--token-file=~/token")

    cluster.run(*flags, "~/train.py", env={"HOME": str(home)})

    assert {path.name for path in home.iterdir()} == {"train.py", "token", "logs", "events"}
    assert not (cluster.folder / "~").exists()
