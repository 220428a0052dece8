"""A route as one tensor, which callers may clone, or move to the host and back, after the route is gone.

The tensor is int64: a header with the route's numbers, and then its memory. A graph can neither write that
header from the host nor read it there. So a copy that a graph makes is one column with only the memory,
and its length is the key to a header that stays on the host. A graph may also clone an ordinary copy, and
that clone holds nothing until a replay. So the lengths of recent ordinary copies are keys too.
"""

import ctypes
import threading
import weakref
from typing import Final

import torch

from ._backend import Backend
from ._requests import LAYOUTS
from ._results import Route, RouteShape, plan_of

_MAGIC: Final = int.from_bytes(b"FerryRt1", "little")
_HEADER_WORDS: Final = 64  # An even number, so that the memory is aligned to 16.
_POOLED_STREAMS: Final = 32  # Torch hands them out in turn, and some may be part of a capture.
_RELAXED_CAPTURE: Final = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_RECENT_FORMS: Final = 1024
_SERIAL: Final = 2  # Of the library's numbers for a route, this one only counts the dispatches, for the log.
_LAYOUT_NAMES: Final = tuple(LAYOUTS)

# By the first of the library's numbers for a route.
_backends: Final[weakref.WeakValueDictionary[int, Backend]] = weakref.WeakValueDictionary()
_headers_by_length: Final[dict[int, list[int]]] = {}


class _RecentForms:
    """Gives each form of ordinary copy a length of its own. A form is a header without its serial."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[int, ...], int] = {}  # The most recently used comes last.
        self._forms: dict[int, tuple[int, ...]] = {}
        self._lock = threading.Lock()

    def length_for(self, form: tuple[int, ...], least: int) -> int:
        with self._lock:
            length = self._lengths.pop(form, least)
            while self._forms.setdefault(length, form) != form:
                length += 1
            self._lengths[form] = length
            if len(self._lengths) > _RECENT_FORMS:
                del self._forms[self._lengths.pop(next(iter(self._lengths)))]
            return length

    def header_for(self, length: int) -> list[int]:
        return list(self._forms.get(length, ()))


_recent: Final = _RecentForms()


def copy_route(route: Route, for_graph: bool) -> torch.Tensor:
    """Copies on the current stream. `route.backend` must be set. A capture needs `for_graph`."""
    backend: Backend = route.backend
    numbers, size = backend.native.describe_route(plan_of(route))
    _backends[numbers[0]] = backend
    layout, *sizes = route.shape
    start = _MAGIC, size, len(numbers), _LAYOUT_NAMES.index(layout), *map(int, sizes)
    header = [*start, *numbers]
    assert len(header) < _HEADER_WORDS
    if for_graph:
        length = size // 8
        while _headers_by_length.setdefault(length, header) != header:
            length += 1
        memory = copy = torch.empty((length, 1), dtype=torch.int64, device=backend.device)
    else:
        form = *start, *numbers[:_SERIAL], 0, *numbers[_SERIAL + 1 :]
        length = _recent.length_for(form, _HEADER_WORDS + size // 8)
        header += [length] * (_HEADER_WORDS - len(header))
        copy = torch.empty(length, dtype=torch.int64, device=backend.device)
        words = torch.tensor(header, dtype=torch.int64, device="cpu", pin_memory=backend.on_gpu)
        copy[: len(header)].copy_(words, non_blocking=True)
        memory = copy[_HEADER_WORDS:]
    backend.native.copy_route(plan_of(route), memory.data_ptr(), backend.stream())
    return copy


def _read(words: torch.Tensor, backend: Backend) -> list[int]:
    """A capture gets what they held before it. Torch has waited for the device when it starts one."""
    if not (backend.on_gpu and backend.capturing()):
        return words.tolist()
    # Unless it is relaxed, a capture forbids this thread to wait for any stream.
    swap, mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED_CAPTURE)
    swap(ctypes.byref(mode))
    try:
        for _ in range(_POOLED_STREAMS):
            with torch.cuda.stream(torch.cuda.Stream(backend.device)):
                if not backend.capturing():
                    return words.tolist()
        return []
    finally:
        swap(ctypes.byref(mode))


def restore_route(name: str, copy: object, backend: Backend) -> Route:
    """The route in a tensor from `copy_route`. Unless that was for a graph, the host waits to read it.

    It belongs to the exchange that made it, or if that is closed or gone, to `backend`. `name` is for errors.
    """
    header: list[int] = []
    if isinstance(copy, torch.Tensor) and copy.dtype is torch.int64:
        if copy.device != backend.device:
            raise ValueError(f"{name} is on {copy.device}; move it back to {backend.device}")
        memory = copy.contiguous()
        if memory.data_ptr() % 16 != 0:
            memory = memory.clone()
        if memory.dim() == 2:
            header = _headers_by_length.get(memory.numel(), [])
        elif memory.dim() == 1 and len(memory) > _HEADER_WORDS:
            header, memory = _read(copy[:_HEADER_WORDS], backend), memory[_HEADER_WORDS:]
            # A header ends in its copy's length. A graph's clone may lie where another copy once did.
            if backend.capturing() and (header[:1] != [_MAGIC] or header[-1] != len(copy)):
                header = _recent.header_for(len(copy))
    if not header or header[0] != _MAGIC or header[1] > memory.nbytes:
        raise ValueError(f"{name} is not from a dispatch; pass what that returned, or an exact copy")

    _, size, count, layout, tokens, num_topk, rows, experts, local_experts, is_map, wide_ids, *numbers = (
        header
    )
    if (maker := _backends.get(numbers[0])) is not None and not maker.closed:
        backend = maker
    plan = backend.native.restore_route((numbers[:count], size), memory)
    kind = bool(is_map), bool(wide_ids)
    shape = RouteShape(_LAYOUT_NAMES[layout], tokens, num_topk, rows, experts, local_experts, *kind)
    return Route(plan, shape, backend)
