"""Gradients. Dispatch and combine are each other's transpose, and eager and traced calls share these rules.

In `ctx`, the first two inputs are the rows and the weights.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import once_differentiable

from ._arguments import as_matrix
from ._backend import Backend
from ._requests import CombineCall, Combined, DispatchCall
from ._results import Dispatched

if TYPE_CHECKING:
    from ._ops import Traced

MaybeTensor = torch.Tensor | None
Gradients = tuple[MaybeTensor, ...]


def placeholder_rows(scalars: torch.Tensor, row_dims: int) -> torch.Tensor:
    """Scalars can only travel beside rows. These are the shortest rows that take the fast path."""
    return scalars.new_zeros(4).expand(*scalars.shape[:row_dims], 4)


def _for_all_inputs(ctx: Any, of_rows: MaybeTensor, of_weights: MaybeTensor) -> Gradients:
    return of_rows, of_weights, *[None] * (len(ctx.needs_input_grad) - 2)


def _combine_scalars(ctx: Any, scalars: torch.Tensor, row_dims: int) -> MaybeTensor:
    call = CombineCall(ctx.route, placeholder_rows(scalars, row_dims), scalars=scalars)
    result: MaybeTensor = ctx.executor.combine(call)[1]
    return result


def after_dispatch(
    ctx: Any, executor: "Backend | Traced", call: DispatchCall, got: Dispatched
) -> list[torch.Tensor]:
    """Returns those of the output rows and weights that are not differentiable."""
    ctx.executor, ctx.route, ctx.row_dims = executor, got.route, got.x.dim() - 1
    ctx.for_x, ctx.for_weights = call.x.requires_grad, ctx.needs_input_grad[1]
    ctx.direct_gradient = call.direct_gradient
    constants = [] if ctx.for_x else [got.x]
    return constants if ctx.for_weights or got.weights is None else [*constants, got.weights]


def of_dispatch(ctx: Any, rows: torch.Tensor, weights: torch.Tensor) -> Gradients:
    scalars = weights.contiguous() if ctx.for_weights else None
    if ctx.for_x and not ctx.direct_gradient:
        both = ctx.executor.combine(CombineCall(ctx.route, as_matrix(rows), scalars=scalars))
        return _for_all_inputs(ctx, *both)
    # Rows that travel with scalars are never read in place.
    tokens = ctx.executor.combine(CombineCall(ctx.route, as_matrix(rows)))[0] if ctx.for_x else None
    return _for_all_inputs(
        ctx, tokens, None if scalars is None else _combine_scalars(ctx, scalars, ctx.row_dims)
    )


def after_combine(ctx: Any, executor: "Backend | Traced", call: CombineCall) -> None:
    ctx.executor, ctx.route = executor, call.route
    ctx.has_topk_weights = call.summation == "once" and call.weights is not None
    ctx.save_for_backward(call.y if ctx.needs_input_grad[1] else None, call.weights)


def of_combine(ctx: Any, tokens: torch.Tensor, *_: Any) -> Gradients:
    y, weights = ctx.saved_tensors
    topk_weights = weights if ctx.has_topk_weights else None
    got = ctx.executor.dispatch(DispatchCall(ctx.route, as_matrix(tokens), topk_weights, zero_unused=True))
    rows = got.x
    of_weights = None if y is None else (rows.float() * y).sum(-1)
    if topk_weights is not None:
        weights = got.weights
        if of_weights is not None:
            of_weights = _combine_scalars(ctx, of_weights, rows.dim() - 1)
    if not ctx.needs_input_grad[0]:
        return _for_all_inputs(ctx, None, of_weights)
    return _for_all_inputs(ctx, rows if weights is None else rows.mul_(weights[..., None]), of_weights)


class _Dispatch(torch.autograd.Function):
    backward: Any = staticmethod(once_differentiable(of_dispatch))

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: MaybeTensor, backend: Backend, call: DispatchCall, got: Dispatched
    ) -> tuple[torch.Tensor, MaybeTensor]:
        ctx.mark_non_differentiable(*after_dispatch(ctx, backend, call, got))
        return got.x, got.weights


class _Combine(torch.autograd.Function):
    backward: Any = staticmethod(once_differentiable(of_combine))

    @staticmethod
    def forward(
        ctx: Any, y: torch.Tensor, weights: MaybeTensor, backend: Backend, call: CombineCall, got: Combined
    ) -> torch.Tensor:
        # The weights' gradient needs `y`. Saving a copy leaves the direct pool free for the next layer.
        if ctx.needs_input_grad[1] and backend.in_pool(y):
            call = call._replace(y=y.clone())
        after_combine(ctx, backend, call)
        return got[0]


def public_result(backend: Backend, call: Any, result: Any, grad_enabled: bool) -> Any:
    """Ties an eager call into autograd, without torch's dispatcher. Returns what `Exchange` returns."""
    combines = type(call) is CombineCall
    if grad_enabled:
        rows, weights = call[1], call.weights
        if rows.requires_grad or (weights is not None and weights.requires_grad):
            if combines:
                return _Combine.apply(rows, weights, backend, call, result)
            result.x, result.weights = _Dispatch.apply(rows, weights, backend, call, result)
    return result[0] if combines else result
