"""Sums that are rounded where DeepEP rounds them, if none of Ferry's summations does that.

DeepEP rounds a token's sum over each group of ranks, and the token's rank then adds those *terms*. Here each
term stands for a token in a route of its own, so one combine brings them all, and torch adds them.

A token's rows on one rank belong to one term, or else keep the order of their columns. So the rows of that
route are in the order of the caller's own dispatch, and its `x` serves as it is.
"""

from collections.abc import Sequence
from typing import Final

import torch

from ferry_ep import Route
from ferry_ep.backend import placeholder_rows

from . import _calls

_MAX_DEEP_EP_NODES: Final = 20


def route_by_ids(like: Route, ids: torch.Tensor, group_experts: int, align: int, sms: int) -> Route:
    """A term for each top-k column: the group of experts whose last entry is there, if there is one.

    `ids` and `align` are those of `like`. Each group has `group_experts` consecutive experts.
    """
    ids = ids.int()
    groups, columns = ids // group_experts, torch.arange(ids.shape[1], device=ids.device)
    last_columns = ((groups[:, :, None] == groups[:, None, :]) * columns).amax(2)
    by_term = ids[:, None, :].where(last_columns[:, None, :] == columns[:, None], -1)
    return _route_like(like, by_term, like.shape.num_experts, align, sms)


def route_by_ranks(like: Route, in_rank: torch.Tensor, group_ranks: int, sms: int) -> Route:
    """A term for each group of consecutive ranks. `in_rank` is the [tokens, ranks] map of `like`."""
    groups = torch.arange(in_rank.shape[1], device=in_rank.device) // group_ranks
    by_term = in_rank[:, None, :] & (groups == groups[::group_ranks, None])
    return _route_like(like, by_term, in_rank.shape[1], 1, sms)


def _route_like(like: Route, by_term: torch.Tensor, experts: int, align: int, sms: int) -> Route:
    shape, routing = like.shape, by_term.flatten(0, 1)
    nothing = placeholder_rows(routing.new_empty(len(routing), dtype=torch.float32), 1)
    align = align if shape.layout == "expert" else 1
    return _calls.dispatch(
        like.backend, nothing, routing, experts, shape.layout, shape.rows, align=align, num_sms=sms
    )[0].route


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
