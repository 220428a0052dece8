"""The arithmetic of the experts: multiplies each row of a dispatch by the matrix of its expert."""

import contextlib
from collections.abc import Callable
from typing import Any, Final

import torch
from torch.autograd.function import once_differentiable

from .._exchange import Exchange
from .._ops import tracing

# What transformers' `use_experts_implementation` gives a module of experts.
_INTERFACE: Final = ("config", "has_gate", "has_bias", "is_transposed", "_apply_gate")


def _bias_of_each_row(biases: torch.Tensor, counts: torch.Tensor, rows: int) -> torch.Tensor:
    """A lookup's gradient adds an expert's rows in a fixed order. That of `repeat_interleave` does not."""
    experts = torch.repeat_interleave(counts, output_size=rows)
    return torch.nn.functional.embedding(experts, biases.float()).to(biases.dtype)


class _GradientOfRows(torch.autograd.Function):
    """Ties a product of detached rows to those rows, whose gradient then goes to the direct pool.

    Torch's own backward step would make the matrices' gradient there too, and that lives on.
    """

    @staticmethod
    def forward(
        ctx: Any, product: torch.Tensor, rows: torch.Tensor, matrices: torch.Tensor, linear: "Linear"
    ) -> torch.Tensor:
        ctx.linear = linear
        ctx.save_for_backward(matrices)
        ctx.mark_dirty(product)  # The result would otherwise be a view, which no activation may overwrite.
        return product

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        (matrices,), linear = ctx.saved_tensors, ctx.linear
        return gradient, linear._multiply(gradient, matrices.mT, linear._exchange), None, None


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
        """`sizes` are the counts, if the host knows them.

        The `last` result goes to the exchange's pool, and so does the gradient of the `first` rows.
        """
        self._counts, self._dtype, self._sizes, self._exchange = counts, dtype, sizes, exchange

    def __call__(
        self,
        rows: torch.Tensor,
        matrices: torch.Tensor,
        biases: torch.Tensor | None = None,
        *,
        first: bool = False,
        last: bool = False,
    ) -> torch.Tensor:
        """`rows` is [rows, in] or, masked, [experts, capacity, in]. `matrices` is [experts, in, out]."""
        direct = first and rows.dtype is self._dtype and has_direct_gradient(self._exchange, rows)
        rows, matrices = rows.to(self._dtype), matrices.to(self._dtype)
        exchange = self._exchange if last else None
        out = self._multiply(
            rows.detach() if direct else rows, matrices, exchange if biases is None else None
        )
        if direct:
            out = _GradientOfRows.apply(out, rows, matrices.detach(), self)
        if biases is None:
            return out
        biases = biases.to(self._dtype)
        biases = biases[:, None] if rows.dim() == 3 else _bias_of_each_row(biases, self._counts, len(rows))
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


def has_direct_gradient(exchange: Exchange | None, rows: torch.Tensor) -> bool:
    """Whether the gradient of a dispatch's rows belongs in the direct pool."""
    pooled = exchange is not None and exchange._all_have_pools and not tracing()
    return pooled and rows.requires_grad and rows.numel() > 0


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

        def project(rows: torch.Tensor, name: str, **place: bool) -> torch.Tensor:
            matrices, biases = getattr(holder, name), getattr(holder, f"{name}_bias", None)
            return linear(rows, matrices if self._is_transposed else matrices.mT, biases, **place)

        return project(self._activation(project(rows, self._up, first=True)), "down_proj", last=True)
