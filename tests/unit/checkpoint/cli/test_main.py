"""`elastic-ckpt`, as a user runs it."""

import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from huggingface_hub import snapshot_download

from elastic.checkpoint import latest, load, save
from tests.support.cluster import DEADLINE
from tests.unit.checkpoint.thread_ranks import fingerprint, flip_a_bit, save_all

ELASTIC_CKPT = str(Path(sys.executable).with_name("elastic-ckpt"))
WEIGHT = np.arange(24, dtype=np.float32).reshape(6, 4)
MOMENTS = {"step": np.array(3, np.float32), "exp_avg": WEIGHT / 2, "exp_avg_sq": WEIGHT / 4}
STATE = {
    "model": {"w": WEIGHT, "tied": WEIGHT, "b": np.ones(2, np.float32)},
    "optimizer": {"state": {"w": MOMENTS}, "param_groups": [{"lr": 0.5, "params": ["w", "b"]}]},
    "step": 3,
}


@pytest.fixture
def ckpt(tmp_path):
    """Runs the tool beside a checkpoint `c`, where no framework can be imported."""
    save_all([STATE] * 2, tmp_path / "c")
    (absent := tmp_path / ".absent").mkdir()
    for name in ("torch", "paddle", "transformers", "safetensors"):
        (absent / f"{name}.py").write_text("raise ImportError")

    def run(*words, code=0):
        done = subprocess.run(
            [ELASTIC_CKPT, *map(str, words)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(absent)},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_inspect_shows_a_tree_or_json(ckpt):
    ckpt("reshard", "c", "d", "--mesh", "sharding=4")

    head, *tree = ckpt("inspect", "d").splitlines()
    listing = json.loads(ckpt("inspect", "d", "--json"))

    assert head.startswith("d: elastic, 5 tensors, 300 B, saved by 4 ranks at ")
    assert [" ".join(line.split()) for line in tree[:3]] == [
        "model",
        "w float32 [6, 4] 96 B dim 0 over sharding=4",
        "tied tied to model/w",
    ]
    assert (listing["world_size"], listing["bytes"]) == (4, 300)
    assert listing["entries"][-1] == {"name": "step", "key": ["step"], "value": 3}
    assert listing["entries"][0]["shape"] == [6, 4]


def test_verify_names_every_damaged_file(ckpt, tmp_path):
    assert "c is good" in ckpt("verify", "c")
    first, second = sorted((tmp_path / "c").glob("rank*"))
    flip_a_bit(first, -40)
    second.unlink()

    report = ckpt("verify", "c", code=3)

    assert f"{first.name} is damaged: the checksum of" in report
    assert f"{second.name} is missing" in report


def test_diff_says_what_differs_and_by_how_much(ckpt, tmp_path):
    changed = WEIGHT.copy()
    changed[0, :2] = -0.0, 1.25
    model = {"w": changed, "tied": WEIGHT.astype(np.float16), "new": {}}
    save(STATE | {"model": model, "step": 3.0}, tmp_path / "d")

    assert ckpt("diff", "c", "d", code=1).splitlines() == [
        "model/w: 2 of 24 elements differ, by up to 0.25",
        "model/tied: float32[6, 4] in A, float16[6, 4] in B",
        "model/b: only in A",
        "step: 3 in A, 3.0 in B",
        "model/new: only in B",
        "5 differences",
    ]


@pytest.mark.parametrize(("kind", "name"), [("torch", "d.pt"), ("dcp", "d"), ("elastic", "d")])
@pytest.mark.long_except("dcp-d")
def test_a_whole_state_goes_there_and_back(ckpt, tmp_path, kind, name):
    before = contents(tmp_path / "c")

    assert ckpt("convert", "c", name, "--to", kind) == ""
    ckpt("convert", name, "back", "--to=elastic")

    assert ckpt("diff", "c", "back") == "identical\n"
    assert contents(tmp_path / "c") == before
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.parametrize("name", ["d.pdparams", "d"])
def test_paddle_formats_are_detected(ckpt, tmp_path, name):
    assert "left out, since paddle has no place for it: " in ckpt(
        "convert", "c", name, "--to=paddle"
    )
    ckpt("convert", name, "back", "--to=elastic")

    back = load(tmp_path / "back")
    assert fingerprint(back["model"]["w"]) == fingerprint(WEIGHT)
    assert fingerprint(back["optimizer"]["state"]["w"]["exp_avg"]) == fingerprint(WEIGHT / 2)


def test_an_old_optimizer_does_not_pass_for_a_new_paddle_models(ckpt, tmp_path):
    ckpt("convert", "c", "d.pdparams", "--to=paddle")
    (tmp_path / "d.pdparams").unlink()
    model_only = ["convert", "c", "d.pdparams", "--to=paddle", "--select=model"]

    assert "d.pdopt exists" in ckpt(*model_only, code=2)
    ckpt(*model_only, "--force")

    assert [path.name for path in tmp_path.glob("d.*")] == ["d.pdparams"]


def test_force_keeps_what_was_put_beside_an_export(ckpt, tmp_path):
    ckpt("convert", "c", "d", "--to=dcp")
    for name in ("tokenizer.json", "best.pt"):
        (tmp_path / "d" / name).write_text(name)

    ckpt("convert", "c", "d", "--to=safetensors", "--force")

    assert sorted(os.listdir(tmp_path / "d")) == ["best.pt", "model.safetensors", "tokenizer.json"]
    assert (tmp_path / "d/best.pt").read_text() == "best.pt"


def test_force_spares_a_file_that_the_source_needs(ckpt, tmp_path):
    ckpt("convert", "c", "real", "--to=safetensors")
    ckpt("convert", "c", "m.pdparams", "--to=paddle")
    (tmp_path / "view").mkdir()
    (tmp_path / "view/model.safetensors").symlink_to("../real/model.safetensors")

    for line in ("view real --to=elastic", "m.pdparams m.pdopt --to=paddle"):
        assert "a part of the source" in ckpt("convert", *line.split(), "--force", code=2)


def test_a_copy_beside_its_source_is_not_the_latest(ckpt, tmp_path):
    ckpt("convert", "c", "c-bf16", "--to=elastic", "--dtype=bfloat16")

    assert latest(tmp_path) == str(tmp_path / "c")


def test_the_configuration_travels_and_follows_a_cast(ckpt, tmp_path):
    (tmp_path / "c" / "config.json").write_text('{"dtype": "float32", "layers": 2}')

    ckpt("convert", "c", "d", "--to=safetensors", "--dtype=bfloat16")

    assert json.loads((tmp_path / "d/config.json").read_text()) == {
        "dtype": "bfloat16",
        "layers": 2,
    }


def test_select_dtype_and_what_is_left_out(ckpt, tmp_path):
    said = ckpt("convert", "c", "m.safetensors", "--to=safetensors", "--dtype=float16")
    ckpt("convert", "c", "o.safetensors", "--to=safetensors", "--select=optimizer/state/w")

    assert "optimizer and step" in said
    assert safetensors.numpy.load_file(tmp_path / "m.safetensors")["b"].dtype == np.float16
    assert set(safetensors.numpy.load_file(tmp_path / "o.safetensors")) == set(MOMENTS)


def test_a_destination_is_replaced_only_with_force_and_only_by_something_whole(ckpt, tmp_path):
    save({"old": 1}, tmp_path / "d")
    assert "d exists" in ckpt("reshard", "c", "d", "--mesh=sharding=2", code=2)
    ckpt("reshard", "c", "d", "--mesh=sharding=2", "--force")
    flip_a_bit(next((tmp_path / "c").glob("rank-00000*")), -40)
    before = contents(tmp_path)

    assert "is damaged" in ckpt("reshard", "c", "d", "--mesh=sharding=3", "--force", code=3)

    assert contents(tmp_path) == before and load(tmp_path / "d")["step"] == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("inspect absent", "absent does not exist"),
        ("inspect .", "is a folder of checkpoints. Name one, such as ./c"),
        ("inspect mine", "is not a checkpoint in a format that we read"),
        ("convert c d --to onnx", "invalid choice"),
        ("convert c c/ --to elastic --force", "c is the source"),
        ("convert c . --to elastic --force", "a folder that holds the source"),
        ("convert c c/index.json --to torch --force", "a part of the source"),
        ("convert c mine --to elastic --force", "holds more than a checkpoint"),
        ("convert c site --to elastic --force", "holds more than a checkpoint"),
        ("convert c d.safetensors --to torch", "is named like safetensors"),
        ("convert c d --to torch --select ema", "only model, optimizer and step"),
        ("convert c d --to torch --rules absent.toml", "absent.toml"),
        ("reshard c d --mesh sharding=auto", "Give a size"),
        ("reshard c d --mesh xp=2", "no axis 'xp'"),
        ("reshard c d --mesh dp=99999999", "Check its sizes"),
        ("reshard c d --mesh tp=2", "plan"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(ckpt, tmp_path, line, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.json").write_text("{}")
    (tmp_path / "mine" / "thesis.tex").write_text("years of work")
    before = contents(tmp_path)

    assert message in ckpt(*line.split(), code=2)

    assert contents(tmp_path) == before


def test_long_work_shows_a_bar_on_a_terminal_and_sigterm_leaves_nothing(ckpt, tmp_path):
    slow_disk = "import os, time; os.fsync = lambda _: time.sleep(0.3)"
    program = f"{slow_disk}\nfrom elastic.checkpoint.cli.main import main; exit(main())"
    save({"w": np.ones((500, 2))}, tmp_path / "rows")
    before = sorted(tmp_path.iterdir())
    (screen, terminal) = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-c", program, "reshard", "rows", "d", "--mesh=sharding=500"]

    with (
        subprocess.Popen(command, cwd=tmp_path, stderr=terminal) as tool,
        open(screen, "rb", 0) as seen,
    ):
        os.close(terminal)
        while b"%" not in seen.read(1000):
            pass
        tool.terminate()
        assert tool.wait(DEADLINE) == 143

    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.long
def test_real_weights_give_the_same_logits_after_two_meshes(ckpt, tmp_path):
    try:
        source = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")

    ckpt("reshard", source, "tp", "--mesh", "tp=3")
    ckpt("reshard", "tp", "fsdp", "--mesh", "sharding=5")
    ckpt("convert", "fsdp", "out", "--to", "safetensors")

    assert "dim 1 over tp=3" in ckpt("inspect", "tp")
    assert len(list((tmp_path / "fsdp").glob("rank*"))) == 5
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        "A long", return_tensors="pt"
    )
    models = map(transformers.AutoModelForCausalLM.from_pretrained, (source, tmp_path / "out"))
    assert torch.equal(*(model(**tokens).logits for model in models))
