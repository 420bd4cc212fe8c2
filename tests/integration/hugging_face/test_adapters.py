"""`elastic-ckpt convert --to peft`, against PEFT's own `save_pretrained` and `from_pretrained`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, PeftModel
from safetensors.torch import load_file

from tests.integration.hugging_face import adapted
from tests.integration.hugging_face.outcomes import run_plain
from tests.integration.hugging_face.tuning import llama
from tests.support.cluster import DEADLINE, Cluster

WRITTEN = [*(name for name in adapted.CONFIGS if name != "prompt"), "resized", "wrapped", "two"]
CHECKPOINT = "{}-saved/step-000002-gen-1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("adapters"))
    try:
        llama(attention_bias=True).save_pretrained(cluster.folder / "base")
        names = (*WRITTEN, "injected", "unfrozen", "prompt")
        run_plain(cluster, adapted.__file__, *names, env={"OMP_NUM_THREADS": "1"})
    finally:
        cluster.close()
    return cluster.folder


def convert(folder, *arguments, code=0):
    command = [Path(sys.executable).with_name("elastic-ckpt"), "convert", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == code, done.stderr
    return done.stderr


def assert_gives_the_trained_logits(folder, name, adapter):
    base = adapted.base_of(name, folder)
    before = base(adapted.TOKENS).logits
    found = PeftModel.from_pretrained(base, adapter)(input_ids=adapted.TOKENS).logits
    torch.testing.assert_close(found, torch.load(folder / f"{name}.pt"), rtol=0, atol=1e-6)
    assert (found - before).abs().max() > 0.01


def contents(adapter):
    config = json.loads((adapter / "adapter_config.json").read_text())
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    return config, load_file(adapter / "adapter_model.safetensors")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WRITTEN)
def test_it_writes_what_peft_would(folder, tmp_path, name):
    said = convert(folder, CHECKPOINT.format(name), tmp_path / "ours", "--to", "peft")

    assert said == "elastic-ckpt: left out, since peft has no place for it: optimizer\n"
    assert_gives_the_trained_logits(folder, name, tmp_path / "ours")
    for part in ("", "other") if name == "two" else ("",):
        config, tensors = contents(tmp_path / "ours" / part)
        their_config, theirs = contents(folder / f"{name}-theirs" / part)
        if name == "embedding":
            # PEFT adds the frozen embedding, which the base model has.
            del theirs["base_model.model.model.embed_tokens.base_layer.weight"]
        if name == "own_biases" and not any("base_layer.bias" in key for key in theirs):
            # An older PEFT loses these trained biases. The logits above show that ours are right.
            tensors = {key: value for key, value in tensors.items() if "base_layer.bias" not in key}
        assert config == their_config
        torch.testing.assert_close(tensors, theirs, rtol=0, atol=0)


def test_an_injected_adapter_becomes_a_peft_models(folder, tmp_path):
    convert(folder, CHECKPOINT.format("injected"), tmp_path / "ours", "--to", "peft")

    assert_gives_the_trained_logits(folder, "injected", tmp_path / "ours")


def test_it_names_its_base_model_and_may_be_cast_and_replaced(folder, tmp_path):
    arguments = (CHECKPOINT.format("dora"), tmp_path / "ours", "--to", "peft")
    convert(folder, *arguments)

    assert isinstance(AutoPeftModel.from_pretrained(tmp_path / "ours"), PeftModel)
    convert(folder, *arguments, "--select", "tuned", "--dtype", "bfloat16", "--force")
    assert {tensor.dtype for tensor in contents(tmp_path / "ours")[1].values()} == {torch.bfloat16}


def test_it_says_which_trained_weights_peft_has_no_place_for(folder, tmp_path):
    said = convert(folder, CHECKPOINT.format("unfrozen"), tmp_path / "ours", "--to", "peft")

    assert "no place for it: tuned/base_model.model.model.norm.weight and optimizer" in said


@pytest.mark.parametrize("name", ["lora", "wrapped"])
def test_any_other_checkpoint_needs_to_be_given_the_config(folder, tmp_path, name):
    arguments = (f"{name}-by-hand", tmp_path / "ours", "--to", "peft")

    assert "give --adapter-config" in convert(folder, *arguments, code=2)
    convert(folder, *arguments, "--adapter-config", f"{name}-theirs/adapter_config.json")
    assert_gives_the_trained_logits(folder, name, tmp_path / "ours")


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (CHECKPOINT.format("prompt"), "", "is of type PROMPT_TUNING, and --to peft writes only"),
        ("base", "--adapter-config lora-theirs", "has no weights of a LORA adapter"),
        ("lora-by-hand", "--adapter-config base/config.json", "has no peft_type"),
        ("lora-by-hand", "--adapter-config nothing.json", "does not exist"),
        ("lora-by-hand", "--adapter-config lora-theirs --to torch", "is for --to peft"),
    ],
)
def test_what_it_cannot_write_is_refused(folder, tmp_path, source, flags, message):
    said = convert(folder, source, tmp_path / "ours", "--to", "peft", *flags.split(), code=2)

    assert message in said and not list(tmp_path.iterdir())
