"""Sums that are rounded where DeepEP rounds them, if none of Ferry's summations does that.

DeepEP rounds a token's sum over each group of consecutive ranks, and then adds the groups. Here that takes
two combines. The inner one sums a group's rows on one of its ranks, the relay. The outer one adds the relays'
sums on the token's rank, with the summation "flat".

Each relay of a group serves a run of consecutive source ranks, and a later relay a later run. So the rows of
the inner route are in the order of the caller's own dispatch, and its `x` serves as it is.
"""

import torch

from ferry_ep import Route
from ferry_ep.backend import Backend, placeholder_rows

from . import _calls


def routes_by_ids(
    like: Route, ids: torch.Tensor, align: int, size: int, max_tokens: int, sms: int
) -> tuple[Route, Route]:
    """The inner and outer routes for groups of `size` ranks. `ids` and `align` are those of `like`."""
    backend, shape, ids = like.backend, like.shape, ids.int()
    per_group = size * shape.local_experts
    rows = backend.ranks // size * max_tokens
    align = align if shape.layout == "expert" else 1
    if size == 1:
        rows = min(rows, shape.rows)
    outer, ids = _to_relays(backend, ids, ids // per_group, size, per_group, rows, sms)
    return _route_like(like, ids, shape.num_experts, align, sms), outer


def _to_relays(
    backend: Backend, ids: torch.Tensor, groups: torch.Tensor, size: int, per_group: int, rows: int, sms: int
) -> tuple[Route, torch.Tensor]:
    """Sends each token's ids to its `groups`. Returns the route, and the ids of this group's experts."""
    relays = (groups * size + backend.rank * size // backend.ranks).where(groups >= 0, -1)
    got, _ = _calls.dispatch(
        backend, ids.contiguous(), relays.contiguous(), backend.ranks, "rank", rows, num_sms=sms
    )
    assert got.topk_idx is not None
    filled = (got.topk_idx >= 0).any(1, keepdim=True)
    return got.route, got.x.where(filled & (got.x // per_group == backend.rank // size), -1)


def _route_like(like: Route, routing: torch.Tensor, experts: int, align: int, sms: int) -> Route:
    shape, nothing = like.shape, placeholder_rows(routing.new_empty(len(routing), dtype=torch.float32), 1)
    return _calls.dispatch(
        like.backend, nothing, routing, experts, shape.layout, shape.rows, align=align, num_sms=sms
    )[0].route
