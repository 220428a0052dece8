"""Ferry's exceptions. A bad argument is a ValueError instead."""

from collections.abc import Iterable


class Error(RuntimeError):
    """Set-up or a call failed."""

    __module__ = "ferry_ep"


class PeerError(Error):
    """The peers in `ranks` were silent for the whole timeout, or gave up on this rank."""

    __module__ = "ferry_ep"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
