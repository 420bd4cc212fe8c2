"""Train a small LLaMA on any mesh, through any change of membership.

python examples/llama.py
elastic-run --nnodes 2:4 --mesh sharding=auto examples/llama.py
elastic-run --nproc-per-node 8 --mesh pp=2,sharding=2,tp=2 examples/llama.py
"""

import argparse

import torch
from prose import passages
from transformers import LlamaConfig, LlamaForCausalLM

import elastic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--shard-parameters", action="store_true", help="stage 3, which is FSDP2")
args = parser.parse_args()

job = elastic.init()
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=96,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
model = LlamaForCausalLM(config)
model = elastic.parallelize(model, job.mesh, shard_parameters=args.shard_parameters)
adamw = torch.optim.AdamW(model.parameters(), lr=1e-3)
optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=1.0)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps, eta_min=1e-4)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
for step in job.steps(args.steps, state, dataset=passages(), global_batch=24, micro_batch=6):
    loss = step.forward_backward(model)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if job.rank == 0:
        print(f"step {step.index}  loss {loss:.6f}  {job.mesh}")
