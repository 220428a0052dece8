"""Ties the results of eager calls into autograd. These calls skip torch's dispatcher."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import _gradients
from ._backend import Backend
from ._requests import CombineCall, Combined, DispatchCall
from ._results import Dispatched


def public_result(backend: Backend, call: Any, result: Any) -> Any:
    """What `Exchange.dispatch` or `Exchange.combine` returns, given the backend's result."""
    rows, weights = call[1], call.weights
    tracked = torch.is_grad_enabled() and (
        rows.requires_grad or (weights is not None and weights.requires_grad)
    )
    if isinstance(call, CombineCall):
        return _Combine.apply(rows, weights, backend, call, result) if tracked else result[0]
    if tracked:
        result.x, result.weights = _Dispatch.apply(rows, weights, backend, call, result)
    return result


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weights: torch.Tensor | None,
        backend: Backend,
        call: DispatchCall,
        got: Dispatched,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.backend = backend
        ctx.mark_non_differentiable(*_gradients.after_dispatch(ctx, call, got))
        return got.x, got.weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_gradients.of_dispatch(ctx, ctx.backend, rows, weights), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: torch.Tensor,
        weights: torch.Tensor | None,
        backend: Backend,
        call: CombineCall,
        result: Combined,
    ) -> torch.Tensor:
        ctx.backend = backend
        _gradients.after_combine(ctx, call)
        return result[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tokens: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_gradients.of_combine(ctx, ctx.backend, tokens), None, None, None
