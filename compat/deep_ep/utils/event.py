"""Events. Without a GPU every call is complete when it returns, and they do nothing."""

from collections.abc import Callable
from typing import Any

import torch

from .._arguments import ArgumentError


class EventHandle:
    """An event, recorded on the current stream."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """What a call returns. It holds an event if the call was asynchronous. `with` waits for it on exit."""

    event: EventHandle | None = None
    extra_tensors: Any = None
    hook_after_wait: Callable[[], Any] | None = None
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        if self.hook_after_wait is not None:
            raise ArgumentError("hook_after_wait is set already; wait first, or register one that does both")
        self.hook_after_wait = hook_after_wait

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Returns what the hook returns: for a call with `defer_epilogue`, its results."""
        if self.event is None:
            raise ArgumentError("event is None; wait only if the call was asynchronous, or use `with`")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release)
