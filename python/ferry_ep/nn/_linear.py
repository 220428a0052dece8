"""Multiplies each row of a dispatch by the matrix of its expert."""

import functools

import torch


class Linear:
    """A grouped linear layer for the rows of one dispatch.

    The result always depends, in autograd, on the rows and on all the matrices, because a rank without rows
    must still take part in the backward pass.
    """

    def __init__(self, counts: torch.Tensor, dtype: torch.dtype) -> None:
        self._counts, self._dtype = counts, dtype

    def __call__(
        self, rows: torch.Tensor, matrices: torch.Tensor, biases: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`rows` is [rows, in] or, masked, [experts, capacity, in]. `matrices` is [experts, in, out]."""
        out = self._multiply(rows.to(self._dtype), matrices.to(self._dtype))
        if biases is None:
            return out
        biases = biases.to(self._dtype)
        if rows.dim() == 3:
            return out + biases[:, None]
        return out + biases.repeat_interleave(self._counts, dim=0, output_size=len(rows))

    def _multiply(self, rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        if rows.dim() == 3:
            return rows.bmm(matrices)
        if len(rows) == 0:
            return rows.expand(len(matrices), -1, -1).bmm(matrices).flatten(0, 1)
        if _can_group(matrices):
            ends = self._counts.cumsum(0, dtype=torch.int32)
            return torch.nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
        parts = zip(rows.split(self._sizes), matrices.unbind(), strict=True)
        return torch.cat([part @ matrix for part, matrix in parts])

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return self._counts.tolist()


def _can_group(matrices: torch.Tensor) -> bool:
    """Whether torch's `grouped_mm`, one kernel for all the experts, accepts these matrices."""
    return (
        hasattr(torch.nn.functional, "grouped_mm")
        and matrices.dtype is torch.bfloat16
        and len(matrices) < 1024
        and all(size % 8 == 0 for size in matrices.shape[1:])
        and (not matrices.is_cuda or torch.cuda.get_device_capability(matrices.device) >= (8, 0))
    )
