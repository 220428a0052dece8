"""The arithmetic of the experts: multiplies each row of a dispatch by the matrix of its expert."""

import contextlib
from collections.abc import Callable
from typing import Any, Final

import torch

from .._exchange import Exchange
from .._ops import tracing

# What transformers' `use_experts_implementation` gives a module of experts.
_INTERFACE: Final = ("config", "has_gate", "has_bias", "is_transposed", "_apply_gate")


class _BiasOfEachRow(torch.autograd.Function):
    """Repeats each expert's bias for its rows.

    Torch's own gradient of that adds the rows one by one in their type, and on a GPU in any order. This one
    is a GEMM, which has a fixed order and sums in FP32.
    """

    @staticmethod
    def forward(ctx: Any, biases: torch.Tensor, counts: torch.Tensor, rows: int) -> torch.Tensor:
        ctx.save_for_backward(counts)
        return biases.repeat_interleave(counts, dim=0, output_size=rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        counts = ctx.saved_tensors[0][:, None]
        ends, rows = counts.cumsum(0), torch.arange(len(gradient), device=gradient.device)
        expert_has_row = (ends - counts <= rows) & (rows < ends)
        return expert_has_row.to(gradient.dtype) @ gradient, None, None


class Linear:
    """A grouped linear layer for the rows of one dispatch.

    The result always depends, in autograd, on the rows and on all the matrices, because a rank without rows
    must still take part in the backward pass.
    """

    def __init__(
        self,
        counts: torch.Tensor,
        dtype: torch.dtype,
        sizes: list[int] | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        """`sizes` are the counts, if the host knows them. The `last` result goes to the exchange's pool."""
        self._counts, self._dtype, self._sizes, self._exchange = counts, dtype, sizes, exchange

    def __call__(
        self,
        rows: torch.Tensor,
        matrices: torch.Tensor,
        biases: torch.Tensor | None = None,
        last: bool = False,
    ) -> torch.Tensor:
        """`rows` is [rows, in] or, masked, [experts, capacity, in]. `matrices` is [experts, in, out]."""
        rows, matrices = rows.to(self._dtype), matrices.to(self._dtype)
        exchange = self._exchange if last else None
        if biases is None:
            return self._multiply(rows, matrices, exchange)
        out, biases = self._multiply(rows, matrices, None), biases.to(self._dtype)
        biases = biases[:, None] if rows.dim() == 3 else _BiasOfEachRow.apply(biases, self._counts, len(rows))
        with memory_for_result(exchange, rows, matrices.shape[2]):
            return out + biases

    def _multiply(
        self, rows: torch.Tensor, matrices: torch.Tensor, exchange: Exchange | None
    ) -> torch.Tensor:
        columns = matrices.shape[2]
        if rows.dim() == 3:
            with memory_for_result(exchange, rows, columns):
                return rows.bmm(matrices)
        if len(rows) == 0:
            return rows.expand(len(matrices), -1, -1).bmm(matrices).flatten(0, 1)
        if _can_group(matrices):
            rows, ends = rows.contiguous(), self._counts.cumsum(0, dtype=torch.int32)
            with memory_for_result(exchange, rows, columns):
                return torch.nn.functional.grouped_mm(rows, matrices, offs=ends)
        if self._sizes is None:
            self._sizes = self._counts.tolist()
        parts = zip(rows.split(self._sizes), matrices.unbind(), strict=True)
        products = [part @ matrix for part, matrix in parts]
        with memory_for_result(exchange, rows, columns):
            return torch.cat(products)


def memory_for_result(
    exchange: Exchange | None, rows: torch.Tensor, columns: int
) -> contextlib.AbstractContextManager[None]:
    """Goes around the one operation that makes what a combine takes: such rows, of this many columns."""
    # Compiled code and selective checkpointing could keep the result for the backward pass.
    if exchange is None or tracing():
        return contextlib.nullcontext()
    return exchange.backend.pool(rows.shape[:-1].numel() * columns * rows.itemsize)


def _can_group(matrices: torch.Tensor) -> bool:
    """Whether torch's `grouped_mm`, one kernel for all the experts, accepts these matrices."""
    return (
        hasattr(torch.nn.functional, "grouped_mm")
        and matrices.dtype is torch.bfloat16
        and len(matrices) < 1024
        and all(size % 8 == 0 for size in matrices.shape[1:])
        and (not matrices.is_cuda or torch.cuda.get_device_capability(matrices.device) >= (8, 0))
    )


def is_stacked(module: torch.nn.Module) -> bool:
    """Whether it is the experts of a `transformers` model, as stacks of matrices."""
    return all(hasattr(module, attribute) for attribute in _INTERFACE)


class Stacked:
    """The arithmetic of one such module, on rows that are grouped by expert."""

    def __init__(self, module: Any) -> None:
        self._up = "gate_up_proj" if module.has_gate else "up_proj"
        self._is_transposed = module.is_transposed
        self._activation: Callable[[torch.Tensor], torch.Tensor] = (
            module._apply_gate if module.has_gate else module.act_fn
        )
        self.parameter_names = {self._up, "down_proj"}
        self.parameter_names |= {f"{name}_bias" for name in self.parameter_names if module.has_bias}

    def __call__(self, holder: Any, rows: torch.Tensor, linear: Linear) -> torch.Tensor:
        """`holder` has this rank's part of the parameters."""

        def project(rows: torch.Tensor, name: str, last: bool) -> torch.Tensor:
            matrices, biases = getattr(holder, name), getattr(holder, f"{name}_bias", None)
            return linear(rows, matrices if self._is_transposed else matrices.mT, biases, last)

        return project(self._activation(project(rows, self._up, False)), "down_proj", True)
