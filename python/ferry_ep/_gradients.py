"""Dispatch and combine are each other's transpose. Eager and traced calls share these rules.

In `ctx`, the first two inputs are the rows and the weights.
"""

from typing import Any

import torch

from ._arguments import as_matrix
from ._requests import CombineCall, DispatchCall, Issuer, Outputs

Gradients = tuple[torch.Tensor | None, torch.Tensor | None]


def carrier(scalars: torch.Tensor, row_dims: int) -> torch.Tensor:
    """Scalars travel beside rows, so alone they get the shortest that are fast."""
    return scalars.new_zeros(4).expand(*scalars.shape[:row_dims], 4)


def after_dispatch(ctx: Any, call: DispatchCall, outputs: Outputs) -> list[torch.Tensor]:
    """Returns those of the output rows and weights that are not differentiable."""
    ctx.plan = outputs.plan if call.plan is None else call.plan
    ctx.tokens = call.x.shape[0]
    ctx.width = 0 if call.weights is None else call.weights.shape[1]
    ctx.row_dims = outputs.x.dim() - 1
    ctx.for_x, ctx.for_weights = call.x.requires_grad, ctx.needs_input_grad[1]
    constants = [] if ctx.for_x else [outputs.x]
    return constants if ctx.for_weights or outputs.weights is None else [*constants, outputs.weights]


def of_dispatch(ctx: Any, issuer: Issuer, rows: torch.Tensor, weights: torch.Tensor) -> Gradients:
    if not ctx.for_x:
        rows = carrier(weights, ctx.row_dims)
    scalars = weights.contiguous() if ctx.for_weights else None
    call = CombineCall(as_matrix(rows), None, ctx.plan, ctx.tokens, scalars, ctx.width)
    tokens, choices = issuer.combine(call, None)
    return tokens if ctx.for_x else None, choices


def after_combine(ctx: Any, call: CombineCall) -> None:
    ctx.plan, ctx.rows = call.plan, call.y.shape[:-1]
    ctx.tokens_weigh = call.summation == "once" and call.weights is not None
    ctx.save_for_backward(call.y if ctx.needs_input_grad[1] else None, call.weights)


def of_combine(ctx: Any, issuer: Issuer, tokens: torch.Tensor) -> Gradients:
    y, weights = ctx.saved_tensors
    # Without weights, a repeat by rank and one by expert are the same call.
    layout, experts = ("masked", ctx.rows[0]) if len(ctx.rows) == 2 else ("expert", 0)
    carried = weights if ctx.tokens_weigh else None
    call = DispatchCall(as_matrix(tokens), carried, None, None, ctx.plan, layout, ctx.rows[-1], experts)
    got = issuer.dispatch(call, None)
    rows = got.x
    factors = None if y is None else (rows.float() * y).sum(-1)
    if carried is not None:
        weights = got.weights
        if factors is not None:
            count, width = carried.shape
            back = CombineCall(carrier(factors, len(ctx.rows)), None, ctx.plan, count, factors, width)
            factors = issuer.combine(back, None)[1]
    if not ctx.needs_input_grad[0]:
        return None, factors
    return rows if weights is None else rows.mul_(weights[..., None]), factors
