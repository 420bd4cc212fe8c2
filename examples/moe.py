"""Train a small Mixtral that no rank ever holds whole, with Muon for its attention.

elastic-run --nproc-per-node 4 --mesh sharding=4,ep=2 examples/moe.py
"""

import argparse

import torch
from prose import passages
from transformers import MixtralConfig, MixtralForCausalLM

import elastic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

job = elastic.init()
torch.manual_seed(0)
config = MixtralConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
    output_router_logits=True,
)
with torch.device("meta"):
    model = MixtralForCausalLM(config)
model = elastic.parallelize(model, job.mesh, shard_parameters=True)

attention = [weight for name, weight in model.named_parameters() if "self_attn" in name]
others = [weight for name, weight in model.named_parameters() if "self_attn" not in name]
optimizers = [torch.optim.Muon(attention, lr=5e-3), torch.optim.AdamW(others, lr=2e-3)]
optimizer = elastic.ShardedOptimizer(model, optimizers, max_grad_norm=1.0)

state = {"model": model, "optimizer": optimizer}
for step in job.steps(args.steps, state, dataset=passages(), global_batch=24, micro_batch=6):
    loss = step.forward_backward(model)
    optimizer.step()
    optimizer.zero_grad()
    if job.rank == 0:
        print(f"step {step.index}  loss {loss:.6f}  {job.mesh}")
