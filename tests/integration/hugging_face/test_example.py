"""`examples/lora.py` as its user runs it, through a join and a kill, to an adapter."""

import re
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.integration.hugging_face.outcomes import run_plain
from tests.integration.hugging_face.tuning import llama
from tests.support.daemon import wait_for_state

EXAMPLE = Path(__file__).parents[3] / "examples" / "lora.py"
# Holds the first generations after their second step, so that the faults fall inside the training.
HOLDING = """
    import os, runpy, sys, time
    import torch, peft, elastic
    from transformers import Trainer, TrainerCallback
    from transformers.trainer import DEFAULT_CALLBACKS

    generation, done = os.environ["ELASTIC_GENERATION"], []

    class Holding(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            done.append(state.global_step)
            print(f"generation {generation} did step {state.global_step}")
            while len(done) == 2 and generation < "3" and not os.path.exists(f"go-{generation}"):
                time.sleep(0.02)

    DEFAULT_CALLBACKS.append(Holding)
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def tiny(folder):
    llama().save_pretrained(folder)
    letters = {chr(ord("A") + number): number for number in range(64)}
    tokenizer = Tokenizer(models.WordLevel(letters, unk_token="_"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def real(_):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    return name


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("model_of", [tiny, real])
def test_it_ends_as_its_undisturbed_run_and_its_checkpoint_is_an_adapter(cluster, model_of):
    folder = cluster.folder
    model = model_of(cluster.folder / "tiny")
    flags = ("--model", model, "--steps", 7, "--length", 16)
    env = {"OMP_NUM_THREADS": "1"}
    script = (cluster.write("holding.py", HOLDING), EXAMPLE, *flags)
    keeping = ("--checkpoint-dir", "saved", "--checkpoint-every", 3, "--shutdown-timeout", 120)
    run_plain(cluster, EXAMPLE, *flags, "--output", "alone", env=env)

    first = cluster.add_node("1:2", *keeping, script=script, env=env)
    first.wait_for("generation 1 did step 2")
    second = cluster.add_node("1:2", *keeping, script=script, env=env)
    wait_for_state(first, "member", f"{second.name} joined")
    (folder / "go-1").touch()
    cluster.wait_until(lambda: second.stdout.count("did step") == 2, "steps of generation 2")
    first.kill()
    assert second.wait() == 0

    before, after = (re.findall(rf"n {n} did step (\d)", first.stdout) for n in (1, 2))
    assert int(after[0]) == int(before[-1]) + 1
    assert len(re.findall(r"resuming at step \d, from memory", second.stderr)) == 2
    theirs, ours = (
        load_file(folder / run / "adapter_model.safetensors") for run in ("alone", "lora")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)

    *earlier, last = sorted((folder / "saved").glob("step-*"))
    (frozen,) = (folder / "saved" / "frozen").iterdir()
    assert earlier and (model_of is tiny or bytes_in(last) < bytes_in(frozen) / 50)
    tool = [Path(sys.executable).with_name("elastic-ckpt")]
    cluster.run("convert", last, "converted", "--to", "peft", program=tool)

    def logits(adapter):
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return PeftModel.from_pretrained(base, folder / adapter)(torch.arange(20)[None]).logits

    assert torch.equal(logits("converted"), logits("lora"))
