"""A `torch.cuda.MemPool` on Ferry's allocator, and how to end one safely in each version of torch."""

import ctypes
import functools
import sys
from typing import Any

import torch

from . import _native

PoolId = tuple[int, int]


@functools.cache
def is_supported() -> bool:
    """Before torch 2.11 a capture that begins within a pool could allocate from it."""
    return torch.__version__ >= (2, 11) and torch.cuda.get_allocator_backend() == "native"  # type: ignore[operator]


class _Number(int):
    """Unlike a small int, it is an object that nothing else refers to."""


def segments_of(pool: PoolId) -> list[dict[str, Any]]:
    """As in `torch.cuda.memory_snapshot`. The id (0, 0) stands for all pools.

    In torch 2.11 that drops a reference to each argument, which it does not own. This puts them back.
    """
    # With two references each, the numbers survive the loss of one.
    first, second = numbers = _Number(pool[0]), _Number(pool[1])
    before = sys.getrefcount(first)
    segments: list[dict[str, Any]] = torch.cuda.memory_snapshot(numbers, include_traces=False)
    if sys.getrefcount(first) < before:
        for argument in (first, second, False):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
    return segments


def current_pool(device: torch.device) -> PoolId | None:
    """The one that torch allocates from now, or None if its cache is off."""
    probe, segments = torch.empty(1, device=device), segments_of((0, 0))
    holders = [each for each in segments if 0 <= probe.data_ptr() - each["address"] < each["total_size"]]
    return tuple(holders[0]["segment_pool_id"]) if holders else None


def exists(device: torch.device, pool: PoolId) -> bool:
    """Torch forgets a pool when its graphs are gone and its cache is emptied."""
    try:
        torch._C._cuda_checkPoolLiveAllocations(device.index, pool, set())  # Much faster than a snapshot.
    except RuntimeError:
        return bool(segments_of(pool))
    return True


class MemPool:
    """It counts as used once more than it is, so that dropping torch's object frees nothing.

    That object's destructor ends the process if it frees during a capture. Older versions of torch take any
    pool that is in use, in any thread, for a capture.
    """

    def __init__(self, device: torch.device, segments: "_native.Segments") -> None:
        self.device, self.segments = device, segments
        # Each has an allocator of its own, which would not tell two segments at one address apart.
        allocator = torch._C._cuda_customAllocator(*_native.segment_functions())
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool(allocator)
        self.id = self._pool.id
        torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, self.id)
        torch._C._cuda_endAllocateToPool(device.index, self.id)

    def enter(self) -> None:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self.id)
        self.segments.enter()

    def leave(self) -> None:
        self.segments.leave()
        torch._C._cuda_endAllocateToPool(self.device.index, self.id)
        torch._C._cuda_releasePool(self.device.index, self.id)

    def end(self) -> None:
        """Frees the segments that hold no tensor, outside a capture. The rest go with torch's cache."""
        index = self.device.index
        with torch.cuda.device(self.device):
            capturing = torch.cuda.is_current_stream_capturing()
            if not capturing and not _takes_pools_for_captures(index):
                torch._C._cuda_releasePool(index, self.id)
                del self._pool
                return
            del self._pool
            torch._C._cuda_releasePool(index, self.id)
            if not capturing:
                _empty_cache_within_a_pool(index)


def _empty_cache_within_a_pool(index: int) -> None:
    """Where torch takes that for a capture, it frees only the pools that have ended."""
    empty = torch.cuda.graph_pool_handle()
    torch._C._cuda_beginAllocateCurrentThreadToPool(index, empty)
    try:
        torch.cuda.empty_cache()
    finally:
        torch._C._cuda_endAllocateToPool(index, empty)
        torch._C._cuda_releasePool(index, empty)


@functools.cache
def _takes_pools_for_captures(index: int) -> bool:
    before = torch.cuda.memory_stats(index)["num_sync_all_streams"]
    _empty_cache_within_a_pool(index)
    return bool(torch.cuda.memory_stats(index)["num_sync_all_streams"] == before)
