"""The sizes of windows. Any batch passes through any window, so only low-latency mode needs a large one."""

from collections.abc import Iterable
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
# What Ferry's low-latency mode takes from one rank, and what DeepEP's does.
_MAX_LOW_LATENCY_TOKENS: Final = 1024
_MAX_LOW_LATENCY_ENTRIES: Final = 8192
_DEEP_EP_TOKENS: Final = 512  # Unless NVSHMEM_QP_DEPTH is raised.
_DEEP_EP_TOPK: Final = 11
_DEEP_EP_HIDDEN: Final = 8192

Shape = tuple[int, int, int, int]
# By the number of ranks. DeepEP's constructor takes only bytes, which do not tell what the messages between
# nodes must hold, so a low-latency buffer is sized for the hints since the one before it. If there were none,
# it is sized like that one.
_new_batches: dict[int, Shape] = {}
_last_batches: dict[int, Shape] = {}
# The hidden size and top-k that each hint of DeepEP 2 was for, since its constructor may get only the bytes.
hinted_widths: dict[int, tuple[int, int]] = {}


def align(number: Number, multiple: int) -> Number:
    return number if multiple == 1 else (number + (multiple - 1)) // multiple * multiple


def hint(ranks: int, hidden: int, experts: int = _TYPICAL_EXPERTS, topk: int = 8, tokens: int = 4096) -> int:
    """A window that is fast for this shape."""
    return align(min(window_bytes_for(ranks, experts, hidden, topk, tokens), MAX_BYTES), 128)


def low_latency_hint(ranks: int, hidden: int, tokens: int, experts: int) -> int:
    size = _per_entry_hint(ranks, hidden, tokens, experts=experts)
    if tokens <= _MAX_LOW_LATENCY_TOKENS:
        batch = int(experts), int(hidden), 1, tokens
        _new_batches[ranks] = largest([batch, _new_batches.get(ranks, batch)])
    return size


def take_hinted_batch(ranks: int) -> Shape | None:
    if ranks in _new_batches:
        _last_batches[ranks] = _new_batches.pop(ranks)
    return _last_batches.get(ranks)


def batch_within(num_bytes: int, ranks: int) -> Shape:
    """It has as many bytes as any batch that DeepEP can take with so large a buffer.

    DeepEP keeps four copies of each token for each expert, and has at least one expert on each rank.
    """
    hidden = min(num_bytes // (8 * ranks * _DEEP_EP_TOKENS), _DEEP_EP_HIDDEN)
    return min(_DEEP_EP_TOPK * ranks, WIDEST_IN_A_NODE[0]), max(hidden, 1), 1, _DEEP_EP_TOKENS


def low_latency_shape(batches: Iterable[Shape | None]) -> Shape | None:
    """Holds all of them at DeepEP's largest top-k, as far as Ferry's low-latency mode can."""
    if not (given := [batch for batch in batches if batch is not None]):
        return None
    experts, hidden, _, tokens = largest(given)
    return experts, hidden, min(_DEEP_EP_TOPK, experts, _MAX_LOW_LATENCY_ENTRIES // tokens), tokens


def largest(shapes: Iterable[Shape]) -> Shape:
    experts, hidden, topk, tokens = map(max, zip(*shapes, strict=True))
    return experts, hidden, topk, tokens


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
