"""Cuts rows of any length, such as an expert's weights, into tokens that every window holds."""

from typing import Final

import torch

from ._checks import dense

_MAX_BYTES: Final = 16 << 10
_MIN_BYTES: Final = 1 << 10  # Shorter tokens would cost more than a padded copy.


def cut_into_tokens(matrix: torch.Tensor, max_bytes: int = _MAX_BYTES) -> torch.Tensor:
    """[rows, tokens of a row, width]: a view if the rows divide evenly, and otherwise a copy with padding."""
    rows, length = matrix.shape
    width = _width(length, matrix.element_size(), max(16, min(max_bytes, _MAX_BYTES) // 16 * 16))
    if length % width != 0:
        matrix = torch.nn.functional.pad(matrix, (0, -length % width))
    return dense(matrix).view(rows, matrix.shape[1] // width, width)


def join_tokens(tokens: torch.Tensor, rows: int, length: int) -> torch.Tensor:
    """A [rows, length] view of such tokens, without the padding."""
    return tokens.view(rows, -1)[:, :length]


def _width(length: int, element_bytes: int, max_bytes: int) -> int:
    longest = max_bytes // element_bytes
    if length <= longest:
        return length
    for width in range(longest, _MIN_BYTES // element_bytes - 1, -16 // element_bytes):
        if length % width == 0:
            return width
    return longest
