"""Turns the arguments of Hybrid-EP's calls into a routing map, probs and rows of the route's length."""

from typing import Any

import torch

from ferry_ep import Route
from ferry_ep.backend import checks

from . import _arguments
from ._arguments import MaybeTensor, at_least


def indices_to_map(
    topk_idx: torch.Tensor, topk_weights: MaybeTensor, num_of_tokens: int, num_of_experts: int
) -> tuple[torch.Tensor, MaybeTensor]:
    """The [tokens, experts] routing map, and the weights in their experts' columns.

    An id that is no expert's, such as -1, selects nothing.
    """
    # Those go to one more column, which is cut off.
    columns = topk_idx.long().clamp(-1, num_of_experts).remainder_(num_of_experts + 1)
    shape = (num_of_tokens, num_of_experts + 1)
    routing = topk_idx.new_zeros(shape, dtype=torch.bool).scatter_(1, columns, True)[:, :-1].contiguous()
    if topk_weights is None:
        return routing, None
    probs = topk_idx.new_zeros(shape, dtype=torch.float32).scatter_add(1, columns, topk_weights.float())
    return routing, probs[:, :-1].contiguous()


def map_and_probs(
    x: torch.Tensor, routing: Any, probs: Any, ids: Any, weights: Any, experts: Any, route: Route | None
) -> tuple[MaybeTensor, MaybeTensor]:
    """A route replaces the map. The map goes before the ids, and the probs before the weights."""
    tokens, meaning = x.shape[0], "[tokens, experts]"
    if probs is not None:
        weights = None
    if routing is None and ids is not None and (route is None or weights is not None):
        ids = checks.tensor("topk_idx", ids, x.device, (tokens, None), "[tokens, topk]")
        if ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool:
            raise ValueError(f"topk_idx has dtype {ids.dtype}; pass integers, or a map as routing_map")
        if weights is not None:
            checks.tensor("topk_weights", weights, x.device, ids.shape, "[tokens, topk]")
        experts = route.shape.num_topk if route else at_least("num_of_experts", experts, 1)
        routing, spread = indices_to_map(ids, weights, tokens, experts)
        probs = probs if spread is None else spread
    if route is not None:
        return None, _arguments.floats("probs", probs, x.device, (tokens, route.shape.num_topk), meaning)
    if routing is None:
        raise ValueError("routing_map is None; pass it, or topk_idx and num_of_experts, or a handle")
    routing = checks.tensor("routing_map", routing, x.device, (tokens, None), meaning, torch.bool)
    return routing.contiguous(), _arguments.floats("probs", probs, x.device, routing.shape, meaning)


def token_slots(value: Any, tokens: int) -> int:
    """`num_of_tokens_per_rank`: the most tokens that any rank passes. By default, this rank's."""
    slots = tokens if value is None else at_least("num_of_tokens_per_rank", value, 0)
    if slots < tokens:
        raise ValueError(
            f"num_of_tokens_per_rank is {slots}, but hidden has {tokens} tokens; pass the most of any rank"
        )
    return slots


def with_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Cuts it to so many rows, or adds rows of zeros."""
    have = tensor.shape[0]
    if rows <= have:
        return tensor if rows == have else tensor[:rows]
    longer = tensor.new_zeros((rows, *tensor.shape[1:]))
    longer[:have] = tensor
    return longer
