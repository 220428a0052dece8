"""Runs experts on the rows of a dispatch: this rank's own, and the replicas in any spare slots.

Both have GEMMs of their own, as joining their weights would copy all of them.
"""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch

from .._exchange import Exchange
from .._results import Dispatched
from ._linear import Linear

Compute = Callable[[Any, torch.Tensor, Linear], torch.Tensor]
"""Takes what holds the weights as attributes, the rows, and the linear layer for those."""


class _Lend(torch.autograd.Function):
    """Gives all the experts' weights, and a copy of some.

    Their gradient is added to that of all in place. Autograd would pad it with zeros to the full size first.
    """

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, lent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.lent = lent
        return weight.view_as(weight), weight.index_select(0, lent)

    @staticmethod
    def backward(ctx: Any, of_all: torch.Tensor, of_lent: torch.Tensor) -> tuple[torch.Tensor, None]:
        # Only a `Linear` uses the first result, and nothing else holds the gradient that comes from it.
        return of_all.index_add_(0, ctx.lent, of_lent), None


class _Depend(torch.autograd.Function):
    """Makes a result depend on empty tensors, so that the backward pass makes their collective calls."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *empty: torch.Tensor) -> torch.Tensor:
        ctx.gradients = [torch.empty_like(each) for each in empty]
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradient, *ctx.gradients


def expert_rows(got: Dispatched) -> torch.Tensor:
    """How often the batch chose each local expert, wherever the rows went."""
    return got.counts if got.route.replicas is None else got.route.replicas.expert_rows


def run_experts(
    exchange: Exchange,
    got: Dispatched,
    holder: Any,
    names: Iterable[str],
    compute: Compute,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Collective with balancing. `names` are the attributes of `holder` that have a row for each expert."""
    replicator = exchange._replicator
    if replicator is None:
        return compute(holder, got.x, Linear(got.counts, dtype))
    moves, own, spare = replicator.moves(got.route), {}, {}
    for name in sorted(names):
        own[name] = lent = getattr(holder, name)
        replicator.check(lent)
        if moves.lent is not None:
            own[name], lent = _Lend.apply(lent, moves.lent)
        spare[name] = replicator.send(lent, moves, moves.filled)

    experts = replicator.own_experts
    own_linear = Linear(got.counts[:experts], dtype)
    if moves.filled == 0:
        y = compute(SimpleNamespace(**own), got.x, own_linear)
        return _Depend.apply(y, *spare.values())  # type: ignore[no-any-return]
    first_spare = experts if got.x.dim() == 3 else sum(own_linear.sizes)
    own_rows, spare_rows = got.x.split([first_spare, len(got.x) - first_spare])
    spare_linear = Linear(got.counts[experts : experts + moves.filled], dtype)
    return torch.cat(
        [
            compute(SimpleNamespace(**own), own_rows, own_linear),
            compute(SimpleNamespace(**spare), spare_rows, spare_linear),
        ]
    )
