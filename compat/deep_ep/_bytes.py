"""Tensors of any type as plain bytes, and back."""

from collections.abc import Sequence

import torch


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """One dimension of uint8. It is a view if the tensor is contiguous."""
    # `view(-1)` may keep any stride for a single element, and a change of type needs a stride of 1.
    return tensor.contiguous().resolve_neg().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def join_columns(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """One matrix of bytes, in which each row has the same row of all of them."""
    return torch.cat([bytes_of(each).view(len(each), _row_bytes(each)) for each in matrices], 1)


def split_columns(joined: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Undoes `join_columns(like)`, for any number of rows."""
    matrices = [each.new_empty((len(joined), each.shape[1])) for each in like]
    for matrix, part in zip(matrices, joined.split([_row_bytes(each) for each in like], 1), strict=True):
        bytes_of(matrix).view(part.shape).copy_(part)
    return matrices


def _row_bytes(matrix: torch.Tensor) -> int:
    return matrix.shape[1] * matrix.element_size()
