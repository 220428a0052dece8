"""Events. Without a GPU every call is complete when it returns, and they do nothing."""

from collections.abc import Callable
from typing import Any

import torch

from ._arguments import ArgumentError

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle:
    """An event, recorded on the current stream."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """What a call returns. It holds an event if the call was asynchronous. `with` waits for it on exit."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._hook: Callable[[], object] | None = None
        self._release_on_exit = False

    def register_hook_after_wait(self, fn: Callable[[], object]) -> None:
        self._hook = fn

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise ArgumentError("event is None; wait only if the call was asynchronous, or use `with`")
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release)
