"""The sizes of windows. Any batch passes through any window, so none needs to be large."""

from typing import Final, TypeVar

import torch

from ferry_ep import window_bytes_for

Number = TypeVar("Number", int, torch.Tensor)

MOST_BYTES: Final = 128 << 20  # Holds the largest batch that Ferry takes in one round.
_TYPICAL_EXPERTS: Final = 256
_GENEROUS_TOPK: Final = 16


def align(number: Number, multiple: int) -> Number:
    return number if multiple == 1 else (number + (multiple - 1)) // multiple * multiple


def hint(ranks: int, hidden: int, experts: int = _TYPICAL_EXPERTS, topk: int = 8, tokens: int = 4096) -> int:
    """A window that is fast for this shape."""
    return align(min(window_bytes_for(ranks, experts, hidden, topk, tokens), MOST_BYTES), 128)


def choices_hint(ranks: int, hidden: int, tokens: int, topk: int = 0, experts: int = _TYPICAL_EXPERTS) -> int:
    """The same if a combine may send a row for each choice, as if each were on a rank of its own."""
    topk = topk or _GENEROUS_TOPK
    return hint(max(ranks, topk), hidden, experts, topk, tokens)


def first_window(ranks: int, asked: int) -> int:
    """Before any shape is known. It holds the rows of common models, whatever was asked."""
    return max(min(asked, MOST_BYTES), hint(ranks, 8192, tokens=1))
