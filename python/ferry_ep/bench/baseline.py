"""Dispatch and combine in plain torch: index, all_to_all_single, index_add.

Like Ferry, this baseline sends a token once to each rank, so both move the same rows.
"""

from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist

from .inputs import Inputs
from .session import Session


@dataclass
class Plan:
    """What a combine needs to know of its dispatch."""

    tokens: int
    sent: torch.Tensor  # The token of each row sent.
    sent_counts: list[int]
    received_counts: list[int]
    picked: torch.Tensor | None = None  # In the expert layout, the received row of each output row.
    weights: torch.Tensor | None = None


class Baseline:
    def __init__(self, session: Session) -> None:
        self._options = session.options
        nccl = session.on_gpu and not session.sharing
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="nccl")) if nccl else None
        self.name = "nccl" if nccl else "gloo"

    def _all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        wire = (rows if self._group is not None else rows.cpu()).view(torch.uint8)
        arrived = wire.new_empty((sum(received), wire.shape[1]))
        dist.all_to_all_single(arrived, wire, received, sent, group=self._group)
        return arrived.view(rows.dtype).to(rows.device)

    def dispatch(
        self, matrices: list[torch.Tensor], inputs: Inputs, by_expert: bool
    ) -> tuple[list[torch.Tensor], Plan]:
        ranks, per_rank = self._options.ranks, self._options.experts_per_rank
        is_token_in_rank = self._options.is_token_in_rank(inputs.topk_idx)
        counts = is_token_in_rank.sum(0)
        received = self._all_to_all(counts[:, None], [1] * ranks, [1] * ranks)
        plan = Plan(
            len(inputs.x), is_token_in_rank.T.nonzero()[:, 1], counts.tolist(), received.flatten().tolist()
        )
        *rows, ids, weights = (
            self._all_to_all(matrix.index_select(0, plan.sent), plan.sent_counts, plan.received_counts)
            for matrix in (*matrices, inputs.topk_idx, inputs.weights)
        )
        if by_expert:
            taken, columns = (ids // per_rank == dist.get_rank()).nonzero(as_tuple=True)
            order = ids[taken, columns].argsort(stable=True)
            plan.picked, plan.weights = taken[order], weights[taken, columns][order]
            rows = [matrix.index_select(0, plan.picked) for matrix in rows]
        return rows, plan

    def combine(self, y: torch.Tensor, plan: Plan) -> torch.Tensor:
        if plan.picked is not None and plan.weights is not None:
            partials = y.new_zeros((sum(plan.received_counts), y.shape[1]))
            y = partials.index_add_(0, plan.picked, y * plan.weights[:, None].to(y.dtype))
        arrived = self._all_to_all(y, plan.received_counts, plan.sent_counts)
        return y.new_zeros((plan.tokens, y.shape[1])).index_add_(0, plan.sent, arrived)
