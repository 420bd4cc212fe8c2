"""Why a call has failed. After any of these, its group is of no more use."""


class CollectiveError(RuntimeError):
    # The job's ranks that are to blame, if that is known.
    ranks: tuple[int, ...] = ()


class PeerLostError(CollectiveError):
    pass


class CallMismatchError(CollectiveError):
    pass


class CollectiveTimeoutError(CollectiveError):
    pass


class AbortedError(CollectiveError):
    pass
