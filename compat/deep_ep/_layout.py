"""The counts and the map of DeepEP 1's `get_dispatch_layout`."""

from typing import NamedTuple

import torch

from ferry_ep._calls import Calls
from ferry_ep._requests import ROUTING_KINDS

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
    calls: Calls, ids: torch.Tensor, experts: int, ranks: int
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The tokens for each rank, each 8 ranks and each expert, and the [tokens, ranks] map.

    An id out of range counts nowhere, and the dispatch reports it.
    """
    lengths = experts, ranks, -(-ranks // NODE_RANKS)
    counts = ids.new_empty(sum(lengths), dtype=torch.int32)
    # An inference tensor would not count the changes made to it.
    with torch.inference_mode(False):
        in_rank = ids.new_empty((ids.shape[0], ranks), dtype=torch.bool)
    routing = ids.data_ptr(), ROUTING_KINDS[ids.dtype], ids.shape[0], ids.shape[1], experts
    calls.native.census(*routing, ranks, NODE_RANKS, counts.data_ptr(), in_rank.data_ptr(), calls.stream())
    per_expert, per_rank, per_node = counts.split_with_sizes(lengths)
    return per_rank, per_node if ranks > NODE_RANKS else None, per_expert, in_rank


def remember(in_rank: torch.Tensor, ids: torch.Tensor, experts: int) -> None:
    in_rank.ferry_made_from = (in_rank._version, Stamp.of(ids), experts)  # type: ignore[attr-defined]


def follows_from(in_rank: torch.Tensor, ids: torch.Tensor, experts: int) -> bool:
    """Whether routing by the ids is routing by the map."""
    version, stamp, known = getattr(in_rank, "ferry_made_from", (None, None, None))
    return stamp is not None and known == experts and version == in_rank._version and stamp.fits(ids)
