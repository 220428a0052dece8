"""Calls outside `torch.compile`. They skip torch's dispatcher, and autograd too unless it is needed."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import _gradients
from ._calls import Calls
from ._requests import CombineCall, Combined, DispatchCall, Outputs


def _wanted(for_rows: bool, weights: torch.Tensor | None) -> bool:
    return for_rows or (weights is not None and weights.requires_grad)


class Eager:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def send_dispatch(self, call: DispatchCall) -> torch.Tensor:
        return self._calls.send_dispatch(call, watch=True)

    def dispatch(self, call: DispatchCall, sent: torch.Tensor | None) -> Outputs:
        outputs = self._calls.dispatch(call, sent)
        if not (torch.is_grad_enabled() and _wanted(call.x.requires_grad, call.weights)):
            return outputs
        x, weights = _Dispatch.apply(call.x, call.weights, self._calls, call, outputs)
        return outputs._replace(x=x, weights=weights)

    def send_combine(self, call: CombineCall) -> torch.Tensor:
        return self._calls.send_combine(call, watch=True)

    def combine(self, call: CombineCall, sent: torch.Tensor | None) -> Combined:
        if not (torch.is_grad_enabled() and _wanted(call.y.requires_grad, call.weights)):
            return self._calls.combine(call, sent)
        return _Combine.apply(call.y, call.weights, self._calls, call, sent), None


class _Dispatch(torch.autograd.Function):
    """Ties the outputs of a dispatch to its inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weights: torch.Tensor | None,
        calls: Calls,
        call: DispatchCall,
        got: Outputs,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.calls = calls
        ctx.mark_non_differentiable(*_gradients.after_dispatch(ctx, call, got))
        return got.x, got.weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_gradients.of_dispatch(ctx, ctx.calls, rows, weights), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: torch.Tensor,
        weights: torch.Tensor | None,
        calls: Calls,
        call: CombineCall,
        sent: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.calls = calls
        _gradients.after_combine(ctx, call)
        return calls.combine(call, sent)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tokens: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_gradients.of_combine(ctx, ctx.calls, tokens), None, None, None
