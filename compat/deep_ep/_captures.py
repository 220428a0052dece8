"""Runs functions around each replay of a CUDA graph.

A handle's rare fields take many kernels, which would slow every replay if they were in the graph. So only a
field that a caller has fetched is computed, after the replay. And where DeepEP would have trapped, a failed
call gives NaN, so the next replay raises the failure. Torch 2.11 has no hook for either, so the first buffer
on a GPU wraps two methods of `torch.cuda.CUDAGraph`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Final, Protocol

import torch

from ferry_ep.backend import Backend


class Capture:
    def __init__(self) -> None:
        self.after_replay: weakref.WeakSet[Callable[[], object]] = weakref.WeakSet()

    @property
    def has_ended(self) -> bool:
        return self not in _open


class Fallible(Protocol):
    def raise_failure(self) -> None:
        """Raises if a call has failed. Until then it does not wait."""


_open: Final[list[Capture]] = []  # At most one, as torch allows a process one capture at a time.
_checked: Final[weakref.WeakSet[Fallible]] = weakref.WeakSet()


def check_before_replays(calls: Fallible, backend: Backend) -> None:
    _checked.add(calls)
    if backend.on_gpu:
        _wrap(torch.cuda.CUDAGraph)


def current_capture(backend: Backend) -> Capture | None:
    if not backend.capturing():
        return None
    _wrap(torch.cuda.CUDAGraph)
    if not _open:
        _open.append(Capture())
    return _open[0]


@functools.cache
def _wrap(graph_type: Any) -> None:
    plain_end, plain_replay = graph_type.capture_end, graph_type.replay

    @functools.wraps(plain_end)
    def capture_end(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        graph.ferry_after_replay = _open.pop().after_replay if _open else ()
        return plain_end(graph, *arguments, **keywords)

    @functools.wraps(plain_replay)
    def replay(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        for calls in list(_checked):
            calls.raise_failure()
        result = plain_replay(graph, *arguments, **keywords)
        for function in getattr(graph, "ferry_after_replay", None) or ():
            function()
        return result

    graph_type.capture_end, graph_type.replay = capture_end, replay
