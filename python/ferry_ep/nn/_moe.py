"""A whole layer: a router and its experts."""

import torch

from .._exchange import Exchange
from ._experts import Experts


class MoE(torch.nn.Module):
    """Routes each token to its `topk` best experts, weighted by the softmax of their logits.

    It takes the arguments of `Experts`. Seed torch alike on all ranks, as each draws its own copy of the
    router.
    """

    def __init__(self, exchange: Exchange, intermediate: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.experts = Experts(exchange, intermediate, dtype)
        self.router = torch.nn.Linear(
            exchange._hidden, exchange._num_experts, bias=False, device=exchange._device, dtype=dtype
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`x` and the result are [..., hidden]."""
        hidden = self.router.in_features
        if x.shape[-1:] != (hidden,):
            raise ValueError(f"x has shape {list(x.shape)}; pass [..., hidden] = [..., {hidden}]")
        tokens = x.reshape(-1, hidden)
        logits, ids = self.router(tokens).topk(self.experts.exchange._topk)
        out: torch.Tensor = self.experts(tokens, ids, logits.softmax(-1, dtype=torch.float32))
        return out.view_as(x)
