"""Sums whose last additions torch makes, where a combine alone cannot give DeepEP's result.

DeepEP rounds a token's sum over each group of ranks, and the token's rank then adds those *terms*.
"""

from collections.abc import Sequence
from typing import Final

import torch

from ferry_ep import Route
from ferry_ep.backend import placeholder_rows

from . import _calls

_MAX_DEEP_EP_NODES: Final = 20


def route_by_ranks(like: Route, in_rank: torch.Tensor, group_ranks: int, sms: int) -> Route:
    """Each term stands for a token in this route, so one combine brings them all.

    A term is a group of consecutive ranks, and `in_rank` is the [tokens, ranks] map of `like`. A token's row
    on a rank belongs to one term, so the rows of this route are those of `like`, in the same order.
    """
    ranks = in_rank.shape[1]
    groups = torch.arange(ranks, device=in_rank.device) // group_ranks
    routing = (in_rank[:, None, :] & (groups == groups[::group_ranks, None])).flatten(0, 1)
    nothing = placeholder_rows(routing.new_empty(len(routing), dtype=torch.float32), 1)
    shape = like.shape
    return _calls.dispatch(like.backend, nothing, routing, ranks, shape.layout, shape.rows, num_sms=sms)[
        0
    ].route


def add(terms: torch.Tensor, count: int, biases: Sequence[torch.Tensor]) -> torch.Tensor:
    """In FP32, from the biases on. Each token has `count` consecutive rows of `terms`."""
    by_token = terms.unflatten(0, (len(terms) // count, count))
    total = torch.zeros_like(by_token[:, 0], dtype=torch.float32, memory_format=torch.contiguous_format)
    for operand in (*biases, *by_token.unbind(1)):
        total += operand
    return total


def deep_ep_cuts_nodes(nodes: tuple[int, ...], node_ranks: int) -> bool:
    """Whether DeepEP 1 runs on ranks of these nodes, and takes one node for several of `node_ranks`."""
    count, rest = divmod(len(nodes), node_ranks)
    is_whole = all(node == nodes[rank - rank % node_ranks] for rank, node in enumerate(nodes))
    return rest == 0 and is_whole and max(nodes) + 1 < count <= _MAX_DEEP_EP_NODES
