"""Runs experts on the rows of a dispatch: this rank's own, and the replicas in any spare slots.

Both have GEMMs of their own, as joining their weights would copy all of them.
"""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch

from .._exchange import Exchange
from .._results import Dispatched
from ._linear import Linear, has_direct_gradient, memory_for_result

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


class _SplitRows(torch.autograd.Function):
    """Cuts a dispatch's rows in two, and joins their gradients in the direct pool."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, cut: int, exchange: Exchange
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.exchange, ctx.like = exchange, torch.empty_like(rows, device="meta")
        return rows[:cut], rows[cut:]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        with memory_for_result(ctx.exchange, ctx.like, ctx.like.shape[-1]):
            return torch.cat(gradients), None, None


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
    direct: bool = True,
) -> torch.Tensor:
    """Collective with balancing. `names` are the attributes of `holder` that have a row for each expert.

    `direct` says that the result goes to the combine as it is, and so belongs in the direct pool, as does
    the gradient of the rows.
    """
    replicator, combiner = exchange._replicator, exchange if direct else None
    if replicator is None:
        return compute(holder, got.x, Linear(got.counts, dtype, None, combiner))
    masked, experts = got.x.dim() == 3, replicator.own_experts
    moves, own, lent = replicator.moves(got.route, may_wait=not masked), {}, {}
    for name in sorted(names):
        replicator.check(weight := getattr(holder, name))
        whole = moves.lent is None or moves.none_anywhere
        own[name], lent[name] = (weight, weight) if whole else _Lend.apply(weight, moves.lent)

    own_rows, own_sizes, spare_sizes = got.x, None, None
    if moves.filled > 0:
        first_spare = experts
        if not masked:
            sizes = got.counts.tolist() if (plan := moves.replicas.on_host) is None else plan.read().counts
            own_sizes, spare_sizes = sizes[:experts], sizes[experts : experts + moves.filled]
            first_spare = sum(own_sizes)
        if has_direct_gradient(combiner, got.x):
            own_rows, spare_rows = _SplitRows.apply(got.x, first_spare, combiner)
        else:
            own_rows, spare_rows = got.x.split([first_spare, len(got.x) - first_spare])

    # Beside the GEMMs, the copies would hold SMs while they wait for their peers. A persistent GEMM that
    # lacks even one SM takes twice as long, which costs more than the copies do.
    sent = {} if moves.none_anywhere else lent
    spare = {name: replicator.send(weight, moves, moves.filled) for name, weight in sent.items()}
    linear = Linear(got.counts[:experts], dtype, own_sizes, combiner if moves.filled == 0 else None)
    y = compute(SimpleNamespace(**own), own_rows, linear)
    if moves.none_anywhere:
        return y
    if moves.filled == 0:
        return _Depend.apply(y, *spare.values())  # type: ignore[no-any-return]
    linear = Linear(got.counts[experts : experts + moves.filled], dtype, spare_sizes)
    of_replicas = compute(SimpleNamespace(**spare), spare_rows, linear)
    with memory_for_result(combiner, got.x, y.shape[-1]):
        return torch.cat([y, of_replicas])
