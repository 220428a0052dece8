"""Which stream a call runs on, and what keeps its memory safe there."""

from collections.abc import Iterable
from typing import Any

import torch

from ferry_ep import Exchange

from ._connection import Connected, connect
from .utils import EventHandle, EventOverlap


def _event_in(value: Any) -> EventHandle | None:
    event = value.event if isinstance(value, EventOverlap) else value
    if event is not None and not isinstance(event, EventHandle):
        raise ValueError(f"previous_event is a {type(event).__name__}; pass what capture() returned")
    return event


def keep_for(stream: torch.cuda.Stream, values: Iterable[Any]) -> None:
    """Keeps the tensors among them from reuse until the stream has done with them."""
    for value in values:
        if isinstance(value, (tuple, list)):
            keep_for(stream, value)
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            value.record_stream(stream)


class StreamScope:
    """The body of a call: its checks, allocations and kernels all happen on one stream.

    Memory from the caller's stream could still be in use by work that a call on the buffer's stream does not
    wait for, such as the NaN fill of deterministic mode. So there, outputs belong to the buffer's stream.
    """

    def __init__(
        self,
        own: torch.cuda.Stream | None = None,
        after: EventHandle | None = None,
        asynchronous: bool = False,
        before_epilogue: EventHandle | None = None,
    ) -> None:
        self._own, self._after, self._asynchronous = own, after, asynchronous
        self._before_epilogue = before_epilogue
        self.event = EventOverlap()

    def __enter__(self) -> "StreamScope":
        if self._own is not None:
            self._callers = torch.cuda.current_stream(self._own.device)
            if self._after is None:
                self._own.wait_stream(self._callers)
            self._switch = torch.cuda.stream(self._own)
            self._switch.__enter__()
            if self._after is not None:
                self._after.current_stream_wait()
        return self

    def begin_epilogue(self) -> None:
        """Waits for `previous_event_before_epilogue`. It comes after all that peers wait for."""
        if self._before_epilogue is not None:
            self._before_epilogue.current_stream_wait()

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._asynchronous and failure is None:
                self.event.event = EventHandle()
            elif self._own is not None:
                self._callers.wait_stream(self._own)
        finally:
            if self._own is not None:
                self._switch.__exit__(None, None, None)

    def keep(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
        """Keeps the tensors among them from reuse until the stream that does not own them is done too."""
        if self._own is not None:
            keep_for(self._own, inputs)
            keep_for(self._callers, outputs)


class StreamBuffer(Connected):
    """A buffer with a stream of its own, as those of DeepEP 1 and 2 have."""

    def _connect(self, group: Any, num_bytes: int, timeout: float | None, **options: Any) -> Exchange:
        self.runtime, self._max_sms = connect(group, num_bytes, timeout, **options)
        backend = self.runtime.backend
        self._stream = torch.cuda.Stream(backend.device, priority=-1) if backend.on_gpu else None
        self.group, self._exposed = group, False
        return self.runtime

    def get_comm_stream(self) -> Any:
        self._exposed = True
        return torch.cpu.current_stream() if self._stream is None else self._stream

    def _scope(
        self,
        previous: Any = None,
        asynchronous: bool = False,
        allocate: bool = False,
        before_epilogue: Any = None,
    ) -> StreamScope:
        """A plain synchronous call stays on the caller's stream, which orders it alike with no events."""
        first, last = _event_in(previous), _event_in(before_epilogue)
        moves = asynchronous or allocate or first or last or self._exposed
        return StreamScope(self._stream if moves else None, first, asynchronous, last)
