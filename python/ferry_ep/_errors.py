"""Ferry's exceptions. A bad argument is a ValueError instead."""

from collections.abc import Iterable


class Error(RuntimeError):
    """Set-up or a call failed."""

    __module__ = "ferry_ep"


class PeerError(Error):
    """`ranks` were silent for the whole timeout, or are gone. This rank is among them if it was too slow."""

    __module__ = "ferry_ep"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
