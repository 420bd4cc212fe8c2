"""Train a small LLaMA in Paddle on any mesh, through any change of membership.

python examples/paddle_llama.py
elastic-run --nnodes 2:4 --mesh sharding=auto examples/paddle_llama.py
elastic-run --nproc-per-node 8 --mesh pp=2,sharding=2,tp=2 examples/paddle_llama.py
elastic-run --nproc-per-node 4 --mesh sharding=4,ep=2 examples/paddle_llama.py --experts 4
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import paddle
from paddle_llama_model import LlamaConfig, LlamaForCausalLM

import elastic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--experts", type=int, default=0, help="in each layer")
args = parser.parse_args()

# Python's own help topics, as bytes. Each position's label is the byte after it.
text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int64)
passages = np.lib.stride_tricks.sliding_window_view(text, 33)[::32]
dataset = [{"input_ids": passage[:-1], "labels": passage[1:]} for passage in passages]

job = elastic.init()
paddle.seed(0)
model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, num_experts=args.experts))
model = elastic.parallelize(model, job.mesh)
scheduler = paddle.optimizer.lr.CosineAnnealingDecay(1e-3, args.steps, eta_min=1e-4)
adamw = paddle.optimizer.AdamW(scheduler, parameters=model.parameters())
optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=1.0)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
for step in job.steps(args.steps, state, dataset=dataset, global_batch=24, micro_batch=6):
    loss = step.forward_backward(model)
    optimizer.step()
    optimizer.clear_grad()
    scheduler.step()
    if job.rank == 0:
        print(f"step {step.index}  loss {loss.item():.6f}  {job.mesh}")
