"""Which calls a buffer's first window holds, and how rows that are wider pass through it in parts.

A larger window cannot be opened during graph capture, where DeepEP may see a shape for the first time. So no
row that DeepEP could take asks for one. Calls outside a graph are cut alike, as a peer may be replaying one.
"""

import bisect
import functools
import weakref
from typing import Final, NamedTuple

import torch

from ferry_ep import Route, window_bytes_for
from ferry_ep.backend import Backend, message_bytes_for

from ._sizes import align

_MAX_DEEP_EP_ROW_BYTES: Final = 256 << 10  # Its kernels hold a row in shared memory, which is less.
_PART_COLUMNS: Final = 128  # Parts start at multiples of this, which keeps them aligned.
# On so few nodes, messages have this size unless a larger one was asked for.
_FEW_NODES: Final = 8
_MESSAGE_BYTES_ON_FEW_NODES: Final = 2 << 20


class _Window(NamedTuple):
    ranks: int
    window_bytes: int
    message_bytes: int | None  # None within one node.


_WINDOWS: Final[weakref.WeakKeyDictionary[Backend, _Window]] = weakref.WeakKeyDictionary()


def remember(backend: Backend, window_bytes: int, message_bytes: int) -> None:
    """The sizes that the exchange asked for."""
    nodes = max(backend.nodes) + 1
    if nodes <= _FEW_NODES:
        message_bytes = max(message_bytes, _MESSAGE_BYTES_ON_FEW_NODES)
    _WINDOWS[backend] = _Window(backend.ranks, window_bytes, message_bytes if nodes > 1 else None)


def holds_dispatch(backend: Backend, experts: int, topk: int, x: torch.Tensor, scale_bytes: int) -> bool:
    """Whether a dispatch by ids fits, whole or in parts."""
    columns = _dispatch_columns(_max_hidden(_WINDOWS[backend], experts, topk, False), x, scale_bytes)
    return x.shape[1] <= columns or _can_cut(x, columns)


def dispatch_parts(route: Route, x: torch.Tensor, scales: torch.Tensor | None) -> list[slice]:
    """The columns of each call, or none if one call serves. The scales travel with the first."""
    scale_bytes = 0 if scales is None else scales.shape[1] * scales.element_size()
    return _cut(x, _dispatch_columns(_max_hidden_of(route), x, scale_bytes))


def combine_parts(route: Route, y: torch.Tensor) -> list[slice]:
    return _cut(y, 4 * _max_hidden_of(route) // y.element_size())


def _dispatch_columns(hidden: int, x: torch.Tensor, scale_bytes: int) -> int:
    return (2 * hidden - scale_bytes) // min(x.element_size(), 2)


def _can_cut(rows: torch.Tensor, columns: int) -> bool:
    return columns >= _PART_COLUMNS and rows.shape[1] * rows.element_size() <= _MAX_DEEP_EP_ROW_BYTES


def _cut(rows: torch.Tensor, columns: int) -> list[slice]:
    width = rows.shape[1]
    if width <= columns or not _can_cut(rows, columns):
        return []
    count = -(-width // (columns // _PART_COLUMNS * _PART_COLUMNS))
    step = align(-(-width // count), _PART_COLUMNS)
    return [slice(start, start + step) for start in range(0, width, step)]


def _max_hidden_of(route: Route) -> int:
    shape = route.shape
    return _max_hidden(_WINDOWS[route.backend], shape.num_experts, shape.num_topk, shape.is_map)


@functools.lru_cache(64)
def _max_hidden(window: _Window, experts: int, topk: int, is_map: bool) -> int:
    """The most FP32 values in a row, by the rule of src/runtime/window_growth.hpp."""
    ranks, topk = window.ranks, 1 if is_map else topk
    listed = experts if is_map else min(experts, ranks)

    def is_too_wide(hidden: int) -> bool:
        return window_bytes_for(ranks, experts, hidden, topk, 1) > window.window_bytes or (
            window.message_bytes is not None
            and message_bytes_for(ranks, listed, hidden, topk, 1) > window.message_bytes
        )

    try:
        return bisect.bisect_left(range(1, _MAX_DEEP_EP_ROW_BYTES + 1), True, key=is_too_wide)
    except ValueError:  # The call refuses this shape too, and names its argument.
        return 0
