import errno
import json
import os
import shutil
import subprocess
import sys

import pytest

from elastic.snapshot.persist import witness


def voter_set(number, ticket, names, started=False):
    voters = [{"id": name} for name in names]
    return {"number": number, "ticket": ticket, "voters": voters, "started": started, "gone": []}


RUNNING = voter_set(1, "first/1", "abcd", started=True)


def announce(folder, names, number=1, run="run", job="job"):
    for name in names:
        node = {"id": name, "job": job, "run": run, "number": number, "time": number}
        witness.announce(str(folder), node)


def request_of(name, *also_known, is_outvoted=True):
    proposal = voter_set(2, f"{name}/1", name)
    return {
        "run": "run",
        "asker": {"id": name, "announced": 1},
        "proposal": proposal,
        "known": [RUNNING, *also_known, proposal],
        "outvoted_in": [RUNNING] if is_outvoted else [],
    }


def refusal_of(folder, *arguments, **options):
    return witness.claim(str(folder), **request_of(*arguments, **options))["refusal"]


def test_of_many_sides_that_claim_at_once_exactly_one_wins(tmp_path):
    announce(tmp_path, "abcd")
    asked = {"action": "claim", "directory": str(tmp_path)}
    command = [sys.executable, "-m", witness.__name__]
    sides = {
        name: subprocess.Popen([*command, json.dumps(asked | request_of(name))], stdout=-1)
        for name in "abcd"
    }

    answers = {name: json.loads(process.communicate()[0]) for name, process in sides.items()}

    (winner,) = [name for name, answer in answers.items() if not answer["refusal"]]
    lost = {"refusal": witness.TAKEN, "unknown": [request_of(winner)["proposal"]]}
    lost["has_withdrawn"] = False
    assert [answers[name] for name in answers if name != winner] == [lost] * 3
    assert len(os.listdir(tmp_path / witness.FOLDER)) == 4 + 1


def test_a_majority_loses_to_an_earlier_claim_until_it_reckons_with_it(tmp_path):
    announce(tmp_path, "abcd")
    assert refusal_of(tmp_path, "a") == ""

    assert refusal_of(tmp_path, "b", is_outvoted=False) == witness.TAKEN
    assert refusal_of(tmp_path, "b", request_of("a")["proposal"], is_outvoted=False) == ""


@pytest.mark.parametrize("how", [{"number": 0}, {"run": "another"}, None])
def test_a_folder_in_which_a_voter_has_not_written_since_is_no_witness(tmp_path, how):
    announce(tmp_path, "abc")
    if how:
        announce(tmp_path, "d", **how)

    assert refusal_of(tmp_path, "a") == witness.NOT_SHARED
    assert refusal_of(tmp_path, "b", is_outvoted=False) == ""


def test_a_copy_that_a_new_node_has_brought_is_no_witness(tmp_path):
    announce(tmp_path / "original", "abc", number=0)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    announce(tmp_path / "original", "abc")
    announce(tmp_path / "copy", "d")

    assert refusal_of(tmp_path / "copy", "d") == witness.NOT_SHARED


def test_a_filesystem_with_no_hard_links_admits_only_a_majority(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    announce(tmp_path, "abcd")

    assert refusal_of(tmp_path, "a") == witness.NOT_SHARED
    assert refusal_of(tmp_path, "b", is_outvoted=False) == ""


def test_a_majority_does_not_claim_under_a_mount_that_has_dropped(tmp_path):
    announce(tmp_path / "real", "abcd")
    (tmp_path / "mount point").mkdir()

    assert refusal_of(tmp_path / "mount point", "a", is_outvoted=False) == witness.NOT_THE_SAME
    announce(tmp_path / "mount point", "a", number=2)
    assert refusal_of(tmp_path / "mount point", "a", is_outvoted=False) == witness.NOT_THE_SAME


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_majority_goes_on_with_a_full_disk_unless_a_rival_has(tmp_path, monkeypatch, has_rival):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    announce(tmp_path, "abcd")
    if has_rival:
        assert refusal_of(tmp_path, "d") == ""
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fail)
        assert refusal_of(tmp_path, "a", is_outvoted=False) == witness.TAKEN * has_rival

    announce(tmp_path, "a", number=2)
    assert refusal_of(tmp_path, "c") == (witness.TAKEN if has_rival else witness.NOT_SHARED)


def test_a_url_leads_to_the_job_and_admits_only_a_majority(tmp_path):
    url = f"memory://{tmp_path.name}"
    announce(url, "abcd")

    assert sorted(node["id"] for node in witness.list_nodes(url, "job")) == list("abcd")
    assert refusal_of(url, "a") == witness.NOT_SHARED
    assert refusal_of(url, "b", is_outvoted=False) == ""


def test_the_folder_keeps_the_newest_nodes_and_lists_only_this_jobs(tmp_path):
    for number in range(200):
        announce(tmp_path, [f"node-{number}"], number, job="job" if number % 2 else "other")

    listed = [node["number"] for node in witness.list_nodes(str(tmp_path), "job")]

    assert listed == list(range(199, 159, -2))
    assert len(os.listdir(tmp_path / witness.FOLDER)) <= 128


@pytest.mark.parametrize("text", ["", "{", "[]", '{"id": "d"}'])
def test_a_damaged_file_of_a_node_counts_as_missing(tmp_path, text):
    announce(tmp_path, "abcd")
    (tmp_path / witness.FOLDER / "d.node").write_text(text)

    assert sorted(node["id"] for node in witness.list_nodes(str(tmp_path), "job")) == list("abc")
    assert refusal_of(tmp_path, "a") == witness.NOT_SHARED
