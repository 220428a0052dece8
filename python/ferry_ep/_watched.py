"""The exchanges of this process, and other queues of calls, whose failures a serving engine must not miss.

On a GPU a failed call only gives NaN, from which an engine would sample. So its hooks ask here before a
step's results leave, and before a graph is replayed.
"""

import weakref
from typing import Final, Protocol

import torch

from ._exchange import Exchange


class Fallible(Protocol):
    def check(self) -> None:
        """Raises if a call has failed. Until then it does not wait."""


_WATCHED: Final[weakref.WeakSet[Fallible]] = weakref.WeakSet()


def watch(calls: Fallible) -> None:
    _WATCHED.add(calls)


def _open() -> list[Fallible]:
    return [each for each in list(_WATCHED) if not (isinstance(each, Exchange) and each.backend.closed)]


def raise_failures() -> None:
    """For the calls that have ended. It waits only after a failure."""
    for calls in _open():
        calls.check()


def any_failed() -> torch.Tensor | None:
    """A bool on the device, in stream order, or None if no exchange is watched."""
    statuses = [each.status for each in _open() if isinstance(each, Exchange)]
    return torch.cat(statuses).any() if statuses else None
