"""`Exchange.pool`: makes torch's caching allocator draw from the direct pool.

A `MemPool` keeps its segments for as long as it lasts, whatever their sizes, and also those in ordinary
memory. So each context gets a new one, which a later context ends once its tensors are freed. Graphs that
share their memory in torch also share a `MemPool` here, which lasts as long as they do.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import torch

from . import _mem_pool, _native
from ._errors import Error
from ._mem_pool import MemPool, PoolId

_MIB: Final = 1 << 20


def _segment_bytes(size: int) -> int:
    """What torch takes for a tensor of more than 1 MiB."""
    return 20 * _MIB if size < 10 * _MIB else size + -size % (2 * _MIB)


@dataclass(eq=False)
class _Use:
    pool: MemPool
    stream: torch.cuda.Stream
    graphs: PoolId | None  # The pool that torch gives its graphs, or None if it is for eager code.
    entered: bool = False
    retired: bool = False  # It must not be entered again.


class _Thread(threading.local):
    has_blas = False


_THREAD: Final = _Thread()


class Pool:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.RLock()
        self._uses: list[_Use] = []
        self._overflowed = self._closed = False
        # For each stream: when it has done with the segments that it returned.
        self._returned: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        self._capture: tuple[int, PoolId | None] = -1, None  # The latest, and its pool in torch.

    def context(
        self, memory: _native.DirectMemory, size: int | None
    ) -> contextlib.AbstractContextManager[None]:
        """`size` is that of the one tensor that it is for, if that is known."""
        fits = memory.bytes > 0 if size is None else size > _MIB and _segment_bytes(size) <= memory.bytes
        if fits and self._device.type == "cuda" and _mem_pool.is_supported():
            return self._context(memory)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _context(self, memory: _native.DirectMemory) -> Iterator[None]:
        with self._lock, torch.cuda.device(self._device):
            if (use := self._choose(memory)) is not None:
                use.pool.enter()
                use.entered = True
        if use is None:
            yield
            return
        try:
            yield
        finally:
            with self._lock:
                use.pool.leave()
                use.entered = False
                if use.graphs is None and use.pool.segments.overflowed:
                    self._overflowed = use.retired = True
                if self._closed:
                    self.close()

    def _choose(self, memory: _native.DirectMemory) -> _Use | None:
        stream, capturing = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
        # cuBLAS keeps a workspace for each thread and stream, which it must not get from the pool. It cannot
        # start during a capture.
        if _THREAD.has_blas or not capturing:
            torch.cuda.current_blas_handle()
            _THREAD.has_blas = True
        if capturing:
            if (capture := _native.capture_id(self._device.index, stream.cuda_stream)) != self._capture[0]:
                self._reclaim()
                self._capture = capture, _mem_pool.current_pool(self._device)
            if (graphs := self._capture[1]) is None:
                return None
            fitting = [use for use in self._uses if use.graphs == graphs]
        else:
            graphs, fitting = None, self._collect(stream, self._overflowed)
        for use in fitting:
            if not use.entered and not use.retired:
                return use
        segments = _native.Segments(memory, self._device.index, stream.cuda_stream, capturing)
        self._uses.append(use := _Use(MemPool(self._device, segments), stream, graphs))
        return use

    def _is_left(self, use: _Use) -> bool:
        """Whether only its tensors can still use its memory."""
        return not use.entered and (use.graphs is None or not _mem_pool.exists(self._device, use.graphs))

    def _collect(self, stream: torch.cuda.Stream, everything: bool) -> list[_Use]:
        """Ends the pools whose tensors are freed. Returns the stream's that only small tensors keep.

        It is better to enter those again, since their small segments would stay until torch's cache is
        emptied. Other streams keep their pools unless room is short, so that none waits for another.
        """
        kept, self._overflowed = [], False
        for use in list(self._uses):
            own = use.graphs is None and use.stream == stream
            if not ((everything or own or (use.retired and use.graphs is None)) and self._is_left(use)):
                continue
            live = [each for each in _mem_pool.segments_of(use.pool.id) if each["active_size"] > 0]
            if any(each["segment_type"] == "large" for each in live):
                continue
            if live and own and not (everything or use.retired):
                kept.append(use)
            else:
                self._returned[use.stream] = use.stream.record_event()
                self._uses.remove(use)
                use.pool.end()
        for other, event in self._returned.items():
            if other != stream:
                stream.wait_event(event)
        return kept

    def _reclaim(self) -> None:
        """During a capture no pool can end, so this takes back their free segments behind torch's back."""
        for use in filter(self._is_left, self._uses):
            use.graphs, use.retired = None, True
            for segment in _mem_pool.segments_of(use.pool.id):
                if segment["active_size"] == 0:
                    use.pool.segments.reclaim(segment["address"])

    def make_room(self) -> None:
        """Returns all that it can to the direct pool, for use on the current stream."""
        if not (self._uses or self._returned):
            return
        with self._lock, torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                self._reclaim()
            else:
                self._collect(torch.cuda.current_stream(), True)

    def before_regrouping(self, releases: bool) -> None:
        """The direct pool may move or lose its memory, so no segment that torch caches is used again."""
        with self._lock:
            if releases and any(use.entered for use in self._uses):
                raise Error("release cannot run while a pool() is entered; call it after the with block")
            self.make_room()
            for use in self._uses:
                use.retired = True

    def close(self) -> None:
        """It does nothing in a forked child, and stops at the error of a broken GPU, which runs no kernel."""
        if not ((self._uses or self._returned) and torch.cuda.is_initialized()):
            return
        with self._lock, contextlib.suppress(RuntimeError):
            self._closed = True
            self._returned.clear()
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(self._device)  # Unmapping the window waits for no kernel.
            for use in [use for use in self._uses if not use.entered]:
                self._uses.remove(use)
                use.pool.end()
