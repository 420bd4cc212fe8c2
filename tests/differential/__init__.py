"""Random training scripts, run on a mesh and by the plain framework in one process.

`draws` turns a seed into a `Draw`. `torch_program` and `paddle_program` build its model and
optimizers, and `loop` trains them, by `in_one_process` and by `on_mesh`. `ranks` keeps the
processes, `verdicts` compares the results, and `refusals` lists what Elastic may refuse.
"""
