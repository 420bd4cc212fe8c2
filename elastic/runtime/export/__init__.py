"""Gathers a sharded model's whole weights, and refuses to save one rank's shard as the whole.

`full_state` is `job.full_state_dict`, built on `gathering`. `guard` wraps `torch.save` and its
like. It recognises a shard by `marks` on the keys, or else by `shard_sizes`, and before it raises,
`fallback_save` writes the whole weights, so that the mistake does not lose the training.
"""
