"""The token that a user has without giving one."""

import os
import stat
import subprocess
import sys
import tempfile

import pytest

from elastic.net.default_token import choose_security
from elastic.net.security import Security, SettingsError
from tests.support.cluster import DEADLINE

NOBODY = 65534
# Its processes all wait for one pipe to close.
AT_ONCE = """
import os
from elastic.net.default_token import choose_security

wait, start = os.pipe()
for _ in range(100):
    if os.fork() == 0:
        os.close(start)
        os.read(wait, 1)
        security = choose_security({})
        os.write(1, f"{security.token} {security.token_path}\\n".encode())
        os._exit(0)
os.close(start)
for _ in range(100):
    os.wait()
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "home"


@pytest.fixture
def path(home):
    return home / ".config/elastic/token"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_it_is_made_once_for_its_user_alone_whatever_the_umask(path):
    umask = os.umask(0)
    try:
        token = choose_security({}).token
    finally:
        os.umask(umask)

    assert len(bytes.fromhex(token)) == 32
    assert choose_security({}).token == token == path.read_text().strip()
    assert (mode(path), mode(path.parent)) == (0o600, 0o700)


def test_processes_that_start_at_once_agree(path):
    output = subprocess.check_output([sys.executable, "-c", AT_ONCE], text=True, timeout=DEADLINE)

    assert output.splitlines() == [f"{path.read_text().strip()} {path}"] * 100
    assert os.listdir(path.parent) == ["token"]


def test_a_node_that_loses_the_race_waits_until_nfs_shows_the_winners_token(path, monkeypatch):
    link = os.link
    attempts = []

    def link_with_stale_cache(draft, target):
        attempts.append(draft)
        if len(attempts) == 3:
            path.write_text("the winner's")
            link(draft, target)
        raise FileExistsError

    monkeypatch.setattr(os, "link", link_with_stale_cache)

    assert choose_security({}).token == "the winner's"


@pytest.mark.parametrize(
    ("variable", "folder"), [("{}/a/b", "a/b"), ("~/c", "c"), ("", ".config"), ("d", ".config")]
)
def test_it_follows_xdg_config_home(home, monkeypatch, variable, folder):
    monkeypatch.setenv("XDG_CONFIG_HOME", variable.format(home))

    assert choose_security({}).token_path == str(home / folder / "elastic/token")


def test_none_is_made_if_one_is_given_or_none_is_wanted(home):
    assert choose_security({"ELASTIC_TOKEN": "given"}) == Security("given")
    assert choose_security({"ELASTIC_TOKEN": "given"}, insecure=True) == Security("given")
    assert choose_security({}, insecure=True) == Security()
    assert choose_security({"ELASTIC_INSECURE": "True\r"}) == Security()
    assert os.listdir(home) == []


@pytest.mark.parametrize("text", ["", "0", "false"])
def test_a_variable_that_says_no_keeps_the_token(text):
    assert choose_security({"ELASTIC_INSECURE": text, "ELASTIC_TOKEN": ""}).token


def test_a_variable_that_says_neither_is_refused():
    with pytest.raises(SettingsError, match="ELASTIC_INSECURE must be true or false"):
        choose_security({"ELASTIC_INSECURE": "maybe"})


def test_one_that_others_can_read_is_refused_with_the_fix(path):
    token = choose_security({}).token
    path.chmod(0o644)
    # Its folder still keeps them out.
    assert choose_security({}).token == token
    path.parent.chmod(0o755)

    with pytest.raises(SettingsError, match="other users can read") as refusal:
        choose_security({})

    subprocess.run(str(refusal.value).rpartition("keep it: ")[2], shell=True, check=True)
    assert choose_security({}).token == token


@pytest.mark.root("another user's file")
@pytest.mark.parametrize("owned", ["file", "folder"])
def test_one_that_another_user_could_have_chosen_is_not_used(path, owned):
    planted = choose_security({}).token
    os.chown(path if owned == "file" else path.parent, NOBODY, NOBODY)

    assert choose_security({}).token not in (planted, None)


@pytest.mark.root("another user's folder")
def test_root_makes_nothing_in_another_users_home(home):
    os.chown(home, NOBODY, NOBODY)

    assert choose_security({}).token
    assert os.listdir(home) == []


@pytest.mark.parametrize("fault", ["missing", "file", "link"])
def test_with_no_usable_home_the_machines_processes_share_one(home, tmp_path, fault):
    if fault == "missing":
        home.rmdir()
    elif fault == "file":
        (home / ".config").touch()
    else:
        (home / ".config").symlink_to("nowhere")

    security = choose_security({})

    assert security == choose_security({})
    assert security.token_path.startswith(str(tmp_path / "tmp"))
    assert home.exists() == (fault != "missing")
