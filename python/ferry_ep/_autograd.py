"""Gradients: dispatch and combine are each other's transpose."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ._calls import Calls, Dispatched, Request, Route
from ._checks import SUMMABLE


def _needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def dispatch(
    calls: Calls,
    x: torch.Tensor,
    scales: torch.Tensor | None,
    weights: torch.Tensor | None,
    how: Request | Route,
) -> Dispatched:
    # Junk in unused rows would reach the gradients of the experts' parameters, as junk times zero.
    zero_unused = torch.is_grad_enabled()
    differentiable = x if x.dtype in SUMMABLE else None
    tracked = _needs_gradient(differentiable, weights)
    got = calls.dispatch(x, scales, weights, how, zero_unused)
    if tracked:
        got.x, got.weights = _Dispatch.apply(differentiable, weights, calls, got)
    return got


def combine(calls: Calls, y: torch.Tensor, route: Route, weights: torch.Tensor | None) -> torch.Tensor:
    if not _needs_gradient(y, weights):
        return calls.combine(y, route, weights)[0]
    out: torch.Tensor = _Combine.apply(y, weights, calls, route)
    return out


class _Dispatch(torch.autograd.Function):
    """Ties the outputs of a dispatch to its inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor | None, weights: torch.Tensor | None, calls: Calls, got: Dispatched
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.calls, ctx.route = calls, got.route
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(got.x)
        elif got.weights is not None and not ctx.needs_input_grad[1]:
            ctx.mark_non_differentiable(got.weights)
        return got.x, got.weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x, for_weights = ctx.needs_input_grad[:2]
        if not for_x:
            # The weights' gradients travel beside rows, so they get the shortest that are fast.
            rows = weights.new_zeros(4).expand(len(weights), 4)
        tokens, choices = ctx.calls.combine(rows, ctx.route, None, weights if for_weights else None)
        return tokens if for_x else None, choices, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: torch.Tensor, weights: torch.Tensor | None, calls: Calls, route: Route
    ) -> torch.Tensor:
        ctx.calls, ctx.route = calls, route
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None, weights)
        return calls.combine(y, route, weights)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tokens: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        y, weights = ctx.saved_tensors
        rows = ctx.calls.dispatch(tokens, None, None, ctx.route, zero_unused=True).x
        factors = None if y is None else (rows.float() * y).sum(1)
        if not ctx.needs_input_grad[0]:
            return None, factors, None, None
        return rows if weights is None else rows.mul_(weights[:, None]), factors, None, None
