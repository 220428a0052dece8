"""The counts and the map of DeepEP 1's `get_dispatch_layout`."""

import torch

from ferry_ep._calls import Calls
from ferry_ep._requests import ROUTING_KINDS

from ._config import NODE_RANKS


def count(
    calls: Calls, ids: torch.Tensor, experts: int, ranks: int
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The tokens for each rank, each 8 ranks and each expert, and the [tokens, ranks] map.

    An id out of range counts nowhere, and the dispatch reports it.
    """
    lengths = experts, ranks, -(-ranks // NODE_RANKS)
    counts = ids.new_empty(sum(lengths), dtype=torch.int32)
    in_rank = ids.new_empty((ids.shape[0], ranks), dtype=torch.bool)
    routing = ids.data_ptr(), ROUTING_KINDS[ids.dtype], ids.shape[0], ids.shape[1], experts
    calls.native.dispatch_layout(
        *routing, ranks, NODE_RANKS, counts.data_ptr(), in_rank.data_ptr(), calls.stream()
    )
    per_expert, per_rank, per_node = counts.split_with_sizes(lengths)
    return per_rank, per_node if ranks > NODE_RANKS else None, per_expert, in_rank
