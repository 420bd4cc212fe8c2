"""What PEFT has frozen is kept once, and comes back like the rest of the state."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import elastic
from tests.support.learning import EVERY_STEP, FOLDER, TOGETHER, checkpoints, snapshot_buffers

ELASTIC_CKPT = [str(Path(sys.executable).with_name("elastic-ckpt"))]
FROZEN_BYTES = 2 * 512 * 512 * 4
SCRIPT = """
import os, signal, sys, time
import peft, torch
import elastic

job = elastic.init()
hooks = dict(argument.split("=", 1) for argument in sys.argv[1:])
width = int(hooks.get("width", 512))

def build(seed):
    torch.manual_seed(seed)
    layers = (torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, width))
    config = peft.LoraConfig(r=2, target_modules=["0", "2"])
    model = elastic.parallelize(peft.get_peft_model(torch.nn.Sequential(*layers), config), job.mesh)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return model, elastic.ShardedOptimizer(model, torch.optim.AdamW(trained, 0.01))

def at(generation, index):
    return (job.generation, step.index) == (generation, index)

def hang():
    print("hanging")
    time.sleep(3600)

def await_sigterm():
    print("waiting")
    while not os.path.exists("signalled"):
        time.sleep(0.01)

# A later start has other weights, so the right ones can come only from what was kept.
model, optimizer = build(int(hooks.get("seed", job.generation)))
samples = torch.arange(16.0 * width).view(16, width).sin()
data = {"dataset": samples, "global_batch": 4, "micro_batch": 1}
for step in job.steps(int(hooks.get("total", 8)), {"model": model, "optimizer": optimizer}, **data):
    exec(hooks.get("early", ""))
    loss = step.forward_backward(model, lambda output, _: output.square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if job.rank == 0:
        print(f"step {step.index} loss {float(loss):.9f}")
"""


def losses(*nodes):
    found = re.findall(r"step (\d+) loss (\S+)", "".join(node.stdout for node in nodes))
    return {int(step): float(loss) for step, loss in found}


def plain(cluster, *hooks, folder="saved", code=0):
    env = {"ELASTIC_CHECKPOINT_DIR": folder, "ELASTIC_CHECKPOINT_EVERY": "2"}
    env["ELASTIC_CHECKPOINT_KEEP"] = "2"
    script = cluster.write("train.py", SCRIPT)
    return cluster.run(script, *hooks, program=[sys.executable], env=env, code=code)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("mesh", ["dp=auto", "sharding=auto"])
@pytest.mark.long
def test_they_outlive_the_loss_of_a_node_and_then_the_leaving_of_one(cluster, mesh):
    expected = losses(plain(cluster, folder=""))
    hooks = "early=at(1, 3) and hang(); at(2, 5) and await_sigterm()"
    script = cluster.write("train.py", SCRIPT), hooks
    flags = ("--mesh", mesh, *EVERY_STEP, "--max-restarts", 1)
    stays, leaves, lost = nodes = cluster.start(3, "1:3", *flags, conf=TOGETHER, script=script)
    stays.wait_for("hanging")
    *parts, base = snapshot_buffers(stays)
    assert max(parts) < FROZEN_BYTES / 10 and base >= FROZEN_BYTES / 3

    lost.kill()
    leaves.wait_for("waiting")
    leaves.signal(signal.SIGTERM)
    stays.wait_for_event("leave", node=leaves.name)
    (cluster.folder / "signalled").touch()

    assert stays.wait() == 0
    assert stays.stderr.count("from memory") == 2
    assert losses(*nodes) == pytest.approx(expected, rel=1e-5) and len(expected) == 8


def test_checkpoints_share_them_and_open_as_any_other(cluster):
    saved = cluster.folder / "saved"
    script = cluster.write("train.py", SCRIPT)
    flags = ("--nproc-per-node", 2, *FOLDER, "--checkpoint-milestones", 2)
    cluster.run(*flags, script, "total=4")
    plain(cluster, "total=6", "seed=9")

    *steps, last = sorted(saved.glob("step-*"))
    (frozen,) = (saved / "frozen").iterdir()
    assert len(steps) == 2
    assert all(size_of(checkpoint) < FROZEN_BYTES / 10 for checkpoint in [*steps, last])
    assert FROZEN_BYTES < size_of(frozen) < 1.1 * FROZEN_BYTES
    assert json.loads((last / "index.json").read_text())["version"] == 2
    assert Path(elastic.checkpoint.latest(saved)) == last

    import torch

    torch.manual_seed(1)
    loaded = elastic.checkpoint.load(last)["model"]["base_model.model.0.base_layer.weight"]
    assert np.array_equal(loaded, torch.nn.Linear(512, 512).weight.detach())

    shutil.copytree(last, cluster.folder / "elsewhere" / "copy")
    alone = cluster.run("verify", "elsewhere/copy", program=ELASTIC_CKPT, code=3)
    assert f"Copy frozen/{frozen.name} along" in alone.output

    cluster.run("reshard", last, "whole", "--mesh", "dp=1", program=ELASTIC_CKPT)
    assert size_of(cluster.folder / "whole") > FROZEN_BYTES
    some = np.asarray(loaded).tobytes()[4096:4104]
    (file,) = [path for path in frozen.glob("*.safetensors") if some in path.read_bytes()]
    file.write_bytes(file.read_bytes().replace(some, bytes(8)))
    assert file.name in cluster.run("verify", last, program=ELASTIC_CKPT, code=3).output


@pytest.mark.long
@pytest.mark.parametrize(
    "change",
    [
        "model.base_model.model[0].base_layer.weight.data.mul_(2)",
        "torch.nn.init.ones_(model.base_model.model[0].base_layer.bias)",
    ],
)
def test_a_change_to_them_is_kept_too_and_the_old_ones_are_pruned(cluster, change):
    changes = f"step.index == 3 and [{change}]"
    expected = losses(plain(cluster, f"early={changes}", folder="own"))
    assert len(checkpoints(cluster.folder / "own" / "frozen")) == 1

    dies = f"early={changes}; at(1, 6) and os.kill(os.getpid(), signal.SIGKILL)"
    node = cluster.run(*EVERY_STEP, "--max-restarts", 1, "train.py", dies)
    resumed = plain(cluster, "total=9", "seed=9", folder="own")

    assert "from memory" in node.stderr and losses(node) == pytest.approx(expected, rel=1e-5)
    longer = losses(plain(cluster, f"early={changes}", "total=9", folder=""))
    assert losses(resumed) == {8: longer[8]}


@pytest.mark.parametrize("width", [512, 1100], ids=["hashed first", "hashed in the background"])
@pytest.mark.parametrize("last", [3, 7], ids=["once", "in every step"])
@pytest.mark.long
def test_a_change_to_one_element_through_data_is_kept(cluster, width, last):
    weight = "model.base_model.model[2].base_layer.weight"
    changes = f"early=3 <= step.index <= {last} and [{weight}.data[0, 1].add_(50)]"
    dies = f"{changes}; at(1, 6) and os.kill(os.getpid(), signal.SIGKILL)"
    script = cluster.write("train.py", SCRIPT)

    node = cluster.run(*EVERY_STEP, *FOLDER, "--max-restarts", 1, script, dies, f"width={width}")

    import torch

    torch.manual_seed(1)
    layers = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
    expected = layers[1].weight.detach()
    expected[0, 1] += 50 * (last - 2)
    saved = elastic.checkpoint.load(elastic.checkpoint.latest(cluster.folder / "saved"))["model"]
    assert re.search(r"resuming at step [56], from memory", node.stderr)
    np.testing.assert_allclose(saved["base_model.model.2.base_layer.weight"], expected, atol=1e-4)


def test_a_devices_sums_show_a_change_to_any_one_element():
    import torch

    from elastic.frameworks.torch.state.device import sums_of_bits

    weights = torch.randn(20_001).bfloat16()[1:]
    before = torch.cat(sums_of_bits(weights))
    for index in (0, 8_191, 8_192, 19_999):
        changed = weights.clone()
        assert torch.equal(torch.cat(sums_of_bits(changed)), before)
        changed[index] += 1
        assert not torch.equal(torch.cat(sums_of_bits(changed)), before)
