"""Every file in examples/ runs. The scenarios take the main ones through faults."""

import re
import shutil
import sys

import pytest

from tests.docs import stage
from tests.docs.pages import ROOT

EXAMPLES = ROOT / "examples"
# The mesh of its two ranks, or None for one process, and its arguments.
SCRIPTS = {
    "ddp.py": ("dp=2", "--log-every=1"),
    "llama.py": ("tp=2",),
    "lora.py": ("dp=2", "--model=tiny", "--length=16"),
    "moe.py": ("sharding=2,ep=2",),
    "pretrain.py": (None, "--evaluate-every=2"),
    "paddle_ddp.py": (None, "--log-every=1"),
    "paddle_llama.py": ("pp=2",),
}
# Needs no framework, and waits where the demo is to kill a node or to add two.
PRETENDER = """
    import os, pathlib, signal

    record = pathlib.Path("done")
    done = int(record.read_text()) if record.exists() else 0
    stops = {(0, "3"): 81, (81, "2"): 121, (121, "4"): 500, (0, None): 500}
    if os.environ.get("RANK", "0") != "0":
        raise SystemExit
    stop = stops.get((done, os.environ.get("WORLD_SIZE")), done)
    record.with_name("next").write_text(str(stop % 500))
    record.with_name("next").replace(record)
    print(*(f"step {step}  loss {1 / (step + 1)}\\n" for step in range(done, stop)), flush=True)
    if stop < 500:
        signal.pause()
"""


def test_no_file_is_left_out():
    scripts = "".join((EXAMPLES / name).read_text() for name in SCRIPTS)
    imported = {f"{name}.py" for name in re.findall(r"^from (\w+) import", scripts, re.MULTILINE)}
    tests_of_rules = (ROOT / "tests/checkpoint/test_rules.py").read_text()
    rules = {f"rules/{name}.toml" for name in re.findall(r'example\("(.*?)"\)', tests_of_rules)}
    files = [it for it in EXAMPLES.rglob("*") if it.is_file() and it.suffix != ".pyc"]

    names = {str(file.relative_to(EXAMPLES)) for file in files}
    assert names - {*SCRIPTS, *imported, *rules, "demo.py"} == set()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_for_two_steps(name, kept_jobs, tmp_path):
    mesh, *arguments = SCRIPTS[name]
    warm = kept_jobs.get(stage.Stage, "paddle" if "paddle" in name else "torch")

    output = warm.run(tmp_path, mesh=mesh, argv=[str(EXAMPLES / name), "--steps=2", *arguments])

    assert len(re.findall(r"\bloss'?:? '?\d", output)) == 2


def test_the_demo_kills_a_node_adds_two_and_draws_the_curve(cluster):
    demo = shutil.copy(EXAMPLES / "demo.py", cluster.folder)
    cluster.write("llama.py", PRETENDER)

    done = cluster.run(demo, program=[sys.executable], env={"PET_RDZV_CONF": "last_call_timeout=0"})

    rows = re.findall(r"^ +\d +(\d) +(\d+-\d+) +0\b", done.stdout, re.MULTILINE)
    assert rows == [("3", "0-80"), ("2", "81-120"), ("4", "121-499")]
    assert (cluster.folder / "demo.png").read_bytes().startswith(b"\x89PNG")
