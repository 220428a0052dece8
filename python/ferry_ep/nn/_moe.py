"""A whole layer: a router and its experts."""

from typing import Literal, NamedTuple, overload

import torch

from .. import _checks
from .._exchange import Exchange
from ._experts import Experts


class Routing(NamedTuple):
    """How one call routed this rank's tokens."""

    logits: torch.Tensor
    """[tokens, experts], without the bias. Gradients flow through them to the router."""
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor
    counts: torch.Tensor
    """int64 [experts]: how many of the tokens chose each. Their sum over the ranks is the experts' load."""

    def balancing_loss(self) -> torch.Tensor:
        """The Switch Transformer's, for this rank's tokens: 1 if the load is even, and 0 without tokens."""
        tokens, experts = self.logits.shape
        probabilities = self.logits.softmax(-1, dtype=torch.float32).sum(0) / max(tokens, 1)
        return experts * (probabilities * self.counts).sum() / max(self.topk_idx.numel(), 1)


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
        # Kept here, as an adapter may take the place of `experts`.
        self._hidden, self._topk = exchange._hidden, exchange._topk

    @overload
    def forward(
        self, x: torch.Tensor, *, bias: torch.Tensor | None = None, return_routing: Literal[False] = False
    ) -> torch.Tensor: ...
    @overload
    def forward(
        self, x: torch.Tensor, *, bias: torch.Tensor | None = None, return_routing: Literal[True]
    ) -> tuple[torch.Tensor, Routing]: ...
    def forward(
        self, x: torch.Tensor, *, bias: torch.Tensor | None = None, return_routing: bool = False
    ) -> torch.Tensor | tuple[torch.Tensor, Routing]:
        """`x` and the result are [..., hidden].

        Args:
            bias: [experts]. Added to the logits to choose the experts, but not to weight them.
            return_routing: Returns the `Routing` as well.
        """
        if x.shape[-1:] != (self._hidden,):
            raise ValueError(f"x has shape {list(x.shape)}; pass [..., hidden] = [..., {self._hidden}]")
        _checks.flag("return_routing", return_routing)
        tokens = x.reshape(-1, self._hidden)
        logits = self.router(tokens)
        if bias is None:
            chosen, ids = logits.topk(self._topk)
        else:
            _checks.tensor("bias", bias, logits.device, logits.shape[1:], "[experts]")
            ids = (logits.detach() + bias).topk(self._topk).indices
            chosen = logits.gather(1, ids)
        weights = chosen.softmax(-1, dtype=torch.float32)
        out: torch.Tensor = self.experts(tokens, ids, weights).view_as(x)
        if not return_routing:
            return out
        # Unlike `bincount`, this does not wait on the host.
        counts = ids.new_zeros(logits.shape[1]).scatter_add(0, ids.flatten(), torch.ones_like(ids).flatten())
        return out, Routing(logits, ids, weights, counts)
