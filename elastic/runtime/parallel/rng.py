"""Seeds under tp: each rank has its own where activations are sharded, and all share one elsewhere.

All state is kept in the generator's seed, so that recomputation, which restores that, replays it.
"""

from elastic.runtime.data.sampler import derive_seed

# A rank's own seed is this tag, then bits that the ranks share, then the rank.
_TAG = 0x7E1A57
_BITS_AFTER_TAG = 40
_RANK_BITS = 10


def diverged(seed: int, rank: int) -> int | None:
    """Returns this rank's own seed, or None if `seed` is one already."""
    if seed >> _BITS_AFTER_TAG == _TAG:
        return None
    shared = derive_seed(seed, "sharded") % (1 << (_BITS_AFTER_TAG - _RANK_BITS))
    return _TAG << _BITS_AFTER_TAG | shared << _RANK_BITS | rank


def converged(seed: int) -> int | None:
    """Returns a seed that all ranks share again, or None if `seed` is one already."""
    if seed >> _BITS_AFTER_TAG != _TAG:
        return None
    return derive_seed(seed >> _RANK_BITS, "replicated")
