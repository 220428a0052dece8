"""Runs functions around each replay of a CUDA graph.

A handle's rare fields take many kernels, which would slow every replay if they were in the graph. So only a
field that a caller has fetched is computed, after the replay. And where DeepEP would have trapped, a failed
call gives NaN, so the next replay raises the failure. A rank that was unmasked returns before a replay,
since that takes the hosts. Torch 2.11 has no hook for these, so the first buffer on a GPU wraps two methods
of `torch.cuda.CUDAGraph`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Final

import torch

from ferry_ep.backend import Backend, raise_failures


class Capture:
    def __init__(self) -> None:
        self.before_replay: weakref.WeakSet[Callable[[], object]] = weakref.WeakSet()
        self.after_replay: weakref.WeakSet[Callable[[], object]] = weakref.WeakSet()

    @property
    def has_ended(self) -> bool:
        return self not in _open


_open: Final[list[Capture]] = []  # At most one, as torch allows a process one capture at a time.


def check_before_replays(backend: Backend) -> None:
    """From now on, a replay first raises the failures of all that was passed to `watch`."""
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
        graph.ferry_capture = _open.pop() if _open else None
        return plain_end(graph, *arguments, **keywords)

    @functools.wraps(plain_replay)
    def replay(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        raise_failures()
        capture: Capture | None = getattr(graph, "ferry_capture", None)
        for function in capture.before_replay if capture else ():
            function()
        result = plain_replay(graph, *arguments, **keywords)
        for function in capture.after_replay if capture else ():
            function()
        return result

    graph_type.capture_end, graph_type.replay = capture_end, replay
