"""Dispatch and combine are each other's transpose. Eager and traced calls share these rules.

In `ctx`, the first two inputs are the rows and the weights.
"""

from typing import Any

import torch

from ._arguments import as_matrix
from ._requests import CombineCall, DispatchCall, Executor
from ._results import Dispatched

Gradients = tuple[torch.Tensor | None, torch.Tensor | None]


def placeholder_rows(scalars: torch.Tensor, row_dims: int) -> torch.Tensor:
    """Scalars can only travel beside rows. These are the shortest rows that take the fast path."""
    return scalars.new_zeros(4).expand(*scalars.shape[:row_dims], 4)


def after_dispatch(ctx: Any, call: DispatchCall, got: Dispatched) -> list[torch.Tensor]:
    """Returns those of the output rows and weights that are not differentiable."""
    ctx.route, ctx.row_dims = got.route, got.x.dim() - 1
    ctx.for_x, ctx.for_weights = call.x.requires_grad, ctx.needs_input_grad[1]
    constants = [] if ctx.for_x else [got.x]
    return constants if ctx.for_weights or got.weights is None else [*constants, got.weights]


def of_dispatch(ctx: Any, executor: Executor, rows: torch.Tensor, weights: torch.Tensor) -> Gradients:
    if not ctx.for_x:
        rows = placeholder_rows(weights, ctx.row_dims)
    scalars = weights.contiguous() if ctx.for_weights else None
    tokens, topk_weights = executor.combine(CombineCall(ctx.route, as_matrix(rows), scalars=scalars))
    return tokens if ctx.for_x else None, topk_weights


def after_combine(ctx: Any, call: CombineCall) -> None:
    ctx.route = call.route
    ctx.has_topk_weights = call.summation == "once" and call.weights is not None
    ctx.save_for_backward(call.y if ctx.needs_input_grad[1] else None, call.weights)


def of_combine(ctx: Any, executor: Executor, tokens: torch.Tensor) -> Gradients:
    y, weights = ctx.saved_tensors
    topk_weights = weights if ctx.has_topk_weights else None
    got = executor.dispatch(DispatchCall(ctx.route, as_matrix(tokens), topk_weights, zero_unused=True))
    rows = got.x
    of_weights = None if y is None else (rows.float() * y).sum(-1)
    if topk_weights is not None:
        weights = got.weights
        if of_weights is not None:
            back = CombineCall(ctx.route, placeholder_rows(of_weights, rows.dim() - 1), scalars=of_weights)
            of_weights = executor.combine(back)[1]
    if not ctx.needs_input_grad[0]:
        return None, of_weights
    return rows if weights is None else rows.mul_(weights[..., None]), of_weights
