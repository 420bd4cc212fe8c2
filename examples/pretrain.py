"""Pre-train a small LLaMA on text files that are streamed and packed, and log to TensorBoard.

python examples/pretrain.py
elastic-run --nnodes 2:4 --checkpoint-dir saved examples/pretrain.py --data 'corpus/*.txt'
tensorboard --logdir runs
"""

import argparse
import glob
import math
import os
import sysconfig

import datasets
import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import LlamaConfig, LlamaForCausalLM

import elastic

LENGTH = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--data",
    default=os.path.join(sysconfig.get_path("stdlib"), "[a-f]*.py"),
    help="a pattern for UTF-8 files, of which the first is held out",
)
parser.add_argument("--shards", type=int, default=6)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--evaluate-every", type=int, default=50)
parser.add_argument("--bfloat16", action="store_true")
parser.add_argument("--logs", default="runs")
args = parser.parse_args()
if len(files := sorted(glob.glob(args.data))) <= args.shards:
    parser.error(f"{args.data} has {len(files)} files. Each shard needs one, and one is held out.")

# Or each worker would report to the Hub at every start, and wait where there is no network.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
text = datasets.load_dataset(
    "text", data_files=files[1:], split="train", streaming=True, encoding="utf-8-sig"
)
# The tokens are bytes, so that there is no tokenizer to download.
stream = text.map(lambda row: {"input_ids": list(f"{row['text']}\n".encode())})
with open(files[0], encoding="utf-8-sig") as file:
    tokens = list(file.read(32 * LENGTH).encode())
held_out = [{"input_ids": row} for row in torch.tensor(tokens).unfold(0, LENGTH, LENGTH)]

job = elastic.init()
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=96,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    attention_dropout=0.1,
)
model = elastic.parallelize(LlamaForCausalLM(config), job.mesh)
adamw = torch.optim.AdamW(model.parameters(), lr=1e-3)
optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=1.0)
# A function is not part of the state, so this follows --steps when a run is extended.
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda done: 0.55 + 0.45 * math.cos(math.pi * done / args.steps)
)
writer = None

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
for step in job.steps(
    args.steps,
    state,
    dataset=stream,
    shards=args.shards,
    pack=LENGTH,
    global_batch=24,
    micro_batch=4,
):
    with torch.autocast(job.device.type, torch.bfloat16, enabled=args.bfloat16):
        figures = {"loss": step.forward_backward(model).item()}
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if (step.index + 1) % args.evaluate_every == 0:
        figures["held_out"] = job.evaluate(model, held_out, micro_batch=4)
    if job.rank != 0:
        continue
    # purge_step hides what an earlier rank 0 wrote from here on, so that each step shows once.
    writer = writer or SummaryWriter(os.path.join(args.logs, job.run_id), purge_step=step.index)
    for name, value in (figures | {"replay": step.is_replay}).items():
        writer.add_scalar(name, value, step.index)
    # A worker that is killed would take what is unwritten with it.
    writer.flush()
    if not step.is_replay:
        shown = (f"{name} {value:.6f}" for name, value in figures.items())
        print(f"step {step.index}", *shown, job.mesh, sep="  ")
