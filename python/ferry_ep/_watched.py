"""The exchanges of this process whose failures a serving engine must not miss.

On a GPU a failed call only gives NaN, from which an engine would sample. So its hooks ask here before a
step's results leave, and before a graph is replayed.
"""

import weakref
from typing import Final

import torch

from ._exchange import Exchange

_WATCHED: Final[weakref.WeakSet[Exchange]] = weakref.WeakSet()


def watch(exchange: Exchange) -> None:
    _WATCHED.add(exchange)


def _open() -> list[Exchange]:
    return [exchange for exchange in list(_WATCHED) if not exchange.backend.closed]


def raise_failures() -> None:
    """For the calls that have ended. It waits only after a failure."""
    for exchange in _open():
        exchange.check()


def any_failed() -> torch.Tensor | None:
    """A bool on the device, in stream order, or None if no exchange is watched."""
    statuses = [exchange.status for exchange in _open()]
    return torch.cat(statuses).any() if statuses else None
