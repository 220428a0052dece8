"""Calls of an `EPBuffer` with `defer_epilogue`, whose results come from the wait for their event."""

import contextlib
from collections.abc import Callable
from concurrent import futures
from typing import Any, Final

import torch

from ._arguments import public_call
from ._streams import StreamScope, keep_for
from .buffers.base import BufferBase
from .utils import EventHandle, EventOverlap

# So long the caller waits for a call in the thread. Its next kernels then follow that call's on all ranks,
# which they must if they are collective too and their streams share a hardware queue.
PATIENCE_SECONDS: Final = 2.0


class _ThreadsEvent(EventHandle):
    """The event that another thread records when it has queued its call."""

    def __init__(self, call: futures.Future[tuple[Any, EventHandle]]) -> None:
        self._call = call

    def current_stream_wait(self) -> None:
        self._call.result()[1].current_stream_wait()


def _use_stream(stream: torch.cuda.Stream | None) -> None:
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)


class Deferring(BufferBase):
    _thread: futures.ThreadPoolExecutor | None = None
    _running: futures.Future[Any] | None = None

    def _defer_to_thread(self, call: Callable[[], tuple[Any, Any]]) -> EventOverlap:
        """For a call that waits on the host for peers, which may be waiting for what the caller does next.

        It runs on the buffer's stream, and returns its results and all the tensors that it made.
        """
        if self._thread is None:
            self._thread = futures.ThreadPoolExecutor(1, "ferry", _use_stream, (self._stream,))
        inference, on_gpu = torch.is_inference_mode_enabled(), self._stream is not None

        def run() -> tuple[Any, EventHandle]:
            with torch.inference_mode(inference):
                return public_call(call)(), EventHandle()

        def hand_over() -> Any:
            (results, made), _ = running.result()
            if on_gpu:
                keep_for(torch.cuda.current_stream(), made)
            return results

        running = self._thread.submit(run)
        # Unlike `running`, it does not keep the results alive.
        self._running = self._thread.submit(lambda: None)
        with contextlib.suppress(futures.TimeoutError):
            running.result(PATIENCE_SECONDS)
        event = EventOverlap(_ThreadsEvent(running))
        event.register_hook_after_wait(hand_over)
        return event

    def _defer_epilogue(self, event: EventOverlap, epilogue: Callable[[], Any]) -> EventOverlap:
        """The wait runs `epilogue` on the buffer's stream, after the work on the current one."""

        @public_call
        def finish() -> Any:
            with self._scope(allocate=True) as scope:
                results = epilogue()
                scope.keep((), results)
            return results

        event.register_hook_after_wait(finish)
        return event

    def _catch_up(self) -> None:
        """Lets the calls so far be queued before the next."""
        if self._running is not None:
            self._running.result()
            self._running = None

    def _scope(self, *arguments: Any, **keywords: Any) -> StreamScope:
        self._catch_up()
        return super()._scope(*arguments, **keywords)

    def _barrier(self, *arguments: Any, **keywords: Any) -> None:
        self._catch_up()
        super()._barrier(*arguments, **keywords)

    def _release(self) -> None:
        try:
            self._catch_up()
        finally:
            super()._release()
