"""Random numbers under tp: each rank's own where activations are sharded, and shared elsewhere.

All is kept in the generator's seed, so that recomputation, which restores that, replays it.
"""

from elastic.runtime.data.sampler import derive_seed

# A seed that starts with these bits belongs to one rank of a tensor-parallel group.
_OWN = 0x7E1A57
_REST_BITS = 40
_RANK_BITS = 10


def diverged(seed: int, rank: int) -> int | None:
    """The seed for where activations become sharded, or None if this is one."""
    if seed >> _REST_BITS == _OWN:
        return None
    shared = derive_seed(seed, "sharded") % (1 << (_REST_BITS - _RANK_BITS))
    return _OWN << _REST_BITS | shared << _RANK_BITS | rank


def converged(seed: int) -> int | None:
    """The seed for where they are replicated again, or None if this is one."""
    return derive_seed(seed >> _RANK_BITS, "replicated") if seed >> _REST_BITS == _OWN else None
