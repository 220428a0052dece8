"""The counts and the map of DeepEP 1's `get_dispatch_layout`."""

from typing import NamedTuple

import torch

from ._config import NODE_RANKS


class Stamp(NamedTuple):
    """Tells whether a tensor is still the one that was seen."""

    tensor: torch.Tensor
    version: int | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Stamp":
        return cls(tensor, None if tensor.is_inference() else tensor._version)

    def fits(self, other: torch.Tensor) -> bool:
        return other is self.tensor and (self.version is None or self.version == other._version)


def count(
    ids: torch.Tensor, experts: int, ranks: int
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The tokens for each rank, each 8 ranks and each expert, and the [tokens, ranks] map."""
    tokens, per_rank = ids.shape[0], -(-experts // ranks)
    # -1 lands in a spare bin. An id out of range lands in some bin, and the dispatch reports it.
    bins = ids.long().remainder(ranks * per_rank + 1)
    # Each kernel here adds some 5 us to a dispatch.
    zeros = ids.new_zeros(ranks * per_rank + 1 + tokens * (ranks + 1), dtype=torch.int32)
    per_expert = zeros[: ranks * per_rank + 1].scatter_(0, bins.reshape(-1), 1, reduce="add")
    hits = zeros[len(per_expert) :].view(tokens, ranks + 1).scatter_(1, bins // per_rank, 1)[:, :ranks]
    # An inference tensor would not count the changes made to it.
    with torch.inference_mode(False):
        in_rank = hits.to(torch.bool, memory_format=torch.contiguous_format)
    per_node = None
    if ranks > NODE_RANKS:
        nodes = -(-ranks // NODE_RANKS)
        whole = torch.nn.functional.pad(in_rank, (0, -ranks % NODE_RANKS))
        per_node = whole.view(tokens, nodes, NODE_RANKS).any(2).sum(0, dtype=torch.int32)
    return hits.sum(0, dtype=torch.int32), per_node, per_expert[:experts], in_rank


def remember(in_rank: torch.Tensor, ids: torch.Tensor, experts: int) -> None:
    in_rank.ferry_made_from = (in_rank._version, Stamp.of(ids), experts)  # type: ignore[attr-defined]


def follows_from(in_rank: torch.Tensor, ids: torch.Tensor, experts: int) -> bool:
    """Whether routing by the ids is routing by the map."""
    version, stamp, known = getattr(in_rank, "ferry_made_from", (None, None, None))
    return stamp is not None and known == experts and version == in_rank._version and stamp.fits(ids)
