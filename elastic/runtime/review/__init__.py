"""Makes a step on several ranks equal one process's, in everything but the model's gradients.

One process runs a step's micro-batches one after another, and ranks run them side by side. So
whatever one micro-batch leaves for the next must be merged across ranks, or else refused. A model's
*review* does that on a mesh of several ranks, at the end of each `forward_backward`, and of each
backward pass that the script runs itself. Start at `review.Review`.

It merges:
    batch_norms      running statistics
    embeddings       the rows that `max_norm` has renormalised
    spectral_norms   the vectors of the power iteration. `loop_norms` finds both kinds of norm.
    outside          the gradients of parameters outside the model, such as a loss's temperature.
                     `leaves` finds those, and `matching` pairs them across ranks.

It refuses:
    replicas         a weight that differs between the ranks that hold it
    forward_changes  a forward pass that changes a weight or a buffer, if `repeats` shows that the
                     next pass depends on it
    loss_state       a `loss_fn` that depends on its earlier calls
    manual_updates   a tensor outside the model that is trained with no optimizer
    bare_models      a model that trains over `step.batches`, and is on no mesh and in no wrapper
    freezing         parameters that are frozen by their position in a pipeline stage

`operations` is what all of these ask of a framework's tensors.
"""
