"""The sizes of windows. Any batch passes through any window, so only low-latency mode needs a large one."""

from typing import Final, TypeVar

import torch

from ferry_ep import window_bytes_for

Number = TypeVar("Number", int, torch.Tensor)

# DeepEP's alignments: of its buffers, and of what its copy engines and its network move.
PAGE_BYTES: Final = 2 << 20
TMA_BYTES: Final = 32
RDMA_BYTES: Final = 64

MAX_BYTES: Final = 128 << 20  # Holds the largest batch that Ferry takes in one round.
_TYPICAL_EXPERTS: Final = 256
_GENEROUS_TOPK: Final = 16
# The experts, hidden size, top-k and tokens that a first window holds, however few bytes were requested.
FIRST_SHAPE: Final = _TYPICAL_EXPERTS, 8192, 8, 1
# Within a node it also holds DeepEP's most experts and top-k, with the ids and weights beside each row.
WIDEST_IN_A_NODE: Final = 2048, 8192 + 256, 32, 1
_MAX_LOW_LATENCY_TOKENS: Final = 1024

Shape = tuple[int, int, int, int]
# By the number of ranks. DeepEP's constructor takes only bytes, which do not tell what the messages between
# nodes must hold, so a low-latency buffer is sized for the batch of the last hint.
low_latency_shapes: dict[int, Shape | None] = {}
# The hidden size and top-k that each hint of DeepEP 2 was for, since its constructor may get only the bytes.
hinted_widths: dict[int, tuple[int, int]] = {}


def align(number: Number, multiple: int) -> Number:
    return number if multiple == 1 else (number + (multiple - 1)) // multiple * multiple


def hint(ranks: int, hidden: int, experts: int = _TYPICAL_EXPERTS, topk: int = 8, tokens: int = 4096) -> int:
    """A window that is fast for this shape."""
    return align(min(window_bytes_for(ranks, experts, hidden, topk, tokens), MAX_BYTES), 128)


def low_latency_hint(ranks: int, hidden: int, tokens: int, experts: int) -> int:
    size = _per_entry_hint(ranks, hidden, tokens, experts=experts)
    shape = int(experts), int(hidden), min(8, int(experts)), tokens
    low_latency_shapes[ranks] = shape if tokens <= _MAX_LOW_LATENCY_TOKENS else None
    return size


def elastic_hint(ranks: int, hidden: int, tokens: int, topk: int) -> int:
    size = align(_per_entry_hint(ranks, hidden, tokens, topk), PAGE_BYTES)
    before = hinted_widths.get(size, (0, 0))
    hinted_widths[size] = max(before[0], int(hidden)), max(before[1], topk)
    return size


def _per_entry_hint(
    ranks: int, hidden: int, tokens: int, topk: int = 0, experts: int = _TYPICAL_EXPERTS
) -> int:
    """The same if a combine may send a row for each top-k entry, as if each were on a rank of its own."""
    topk = topk or _GENEROUS_TOPK
    return hint(max(ranks, topk), hidden, experts, topk, tokens)
