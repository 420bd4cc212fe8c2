"""The errors of a collective call. After any of them, its group can no longer be used."""


class CollectiveError(RuntimeError):
    """A call of a group has failed."""

    # The job's ranks that are to blame, if that is known.
    ranks: tuple[int, ...] = ()


class PeerLostError(CollectiveError):
    """A member has died, exited or closed the group while others still need it."""


class CallMismatchError(CollectiveError):
    """The members made different calls, or a message does not fit its receive."""


class CollectiveTimeoutError(CollectiveError):
    """A call did not finish within the group's timeout."""


class AbortedError(CollectiveError):
    """A member has aborted the group."""
