"""How a new dispatch of DeepEP 1's normal mode is routed.

In DeepEP the map of tokens to ranks decides where a token goes, and its ids only travel with it. The ids
nearly always say the same as the map, and a call by them also gives the local ids and the counts. So the
ranks make that call first. If any rank's ids differ from its map, it raises a flag, and all dispatch again by
the map.

A rank with `num_worst_tokens` has no host wait, so it would not hear the flag. It raises the flag itself, in
a first call without tokens.
"""

from typing import Any, NamedTuple

import torch

from ferry_ep import Dispatched
from ferry_ep.backend import Backend, was_flagged

from . import _calls
from ._arguments import MaybeTensor
from ._bytes import join_columns, split_columns


class Batch(NamedTuple):
    x: torch.Tensor
    scales: MaybeTensor
    ids: MaybeTensor
    weights: MaybeTensor
    in_rank: torch.Tensor
    per_expert: torch.Tensor

    def without_tokens(self) -> "Batch":
        return Batch._make([*(None if each is None else each[:0] for each in self[:-1]), self.per_expert])


def dispatch_batch(
    backend: Backend, batch: Batch, capacity: int | None, sms: int
) -> tuple[Dispatched, list[int]]:
    """The result has DeepEP's ids and weights. The list has the local experts' counts, after a host wait."""
    if batch.ids is None:
        counts = _counts_from_peers(backend, batch.per_expert) if capacity is None else []
        got = _by_map(backend, batch, capacity, scales=batch.scales, num_sms=sms)
        got.topk_idx = None
        return got, counts

    if capacity is not None:
        _by_ids(backend, batch.without_tokens(), capacity=0, drop=True, flag=True, num_sms=sms)
        return _by_map_with_ids(backend, batch, capacity, sms), []

    got = _by_ids(backend, batch, expected_ranks=batch.in_rank, sources=True, num_sms=sms)
    if not was_flagged(got.route):
        return got, got.counts.tolist()
    got = _by_map_with_ids(backend, batch, None, sms)
    if not was_flagged(got.route):
        return got, _counts_from_peers(backend, batch.per_expert)
    # A rank without a host wait sends no counts.
    assert got.topk_idx is not None
    local_experts = len(batch.per_expert) // backend.ranks
    return got, (got.topk_idx.flatten() + 1).bincount(minlength=local_experts + 1)[1:].tolist()


def _by_ids(backend: Backend, batch: Batch, **options: Any) -> Dispatched:
    assert batch.ids is not None
    options.update(scales=batch.scales, weights=batch.weights)
    return _calls.dispatch(backend, batch.x, batch.ids, len(batch.per_expert), "rank", **options)[0]


def _by_map(backend: Backend, batch: Batch, capacity: int | None, **options: Any) -> Dispatched:
    options.update(sources=True, flag=capacity is not None)
    return _calls.dispatch(backend, batch.x, batch.in_rank, backend.ranks, "rank", capacity, **options)[0]


def _by_map_with_ids(backend: Backend, batch: Batch, capacity: int | None, sms: int) -> Dispatched:
    """The ids travel beside the scales, as int64, since ranks may differ in the type."""
    assert batch.ids is not None
    parts = [each for each in (batch.ids.long(), batch.weights, batch.scales) if each is not None]
    got = _by_map(backend, batch, capacity, scales=join_columns(parts), num_sms=sms)
    assert got.scales is not None
    assert got.topk_idx is not None
    ids, *others = split_columns(got.scales, parts)
    local = _calls.experts_here(backend, len(batch.per_expert))
    # A row that no token fills holds junk, and its id by the map is -1.
    here = (ids >= local.start) & (ids < local.stop) & (got.topk_idx >= 0)
    got.topk_idx = (ids - local.start).where(here, -1).to(batch.ids.dtype)
    got.weights = None if batch.weights is None else others[0].where(here, 0)
    got.scales = None if batch.scales is None else others[-1]
    return got


def _counts_from_peers(backend: Backend, per_expert: torch.Tensor) -> list[int]:
    _calls.check_host_wait(backend)
    return backend.all_to_all(per_expert.view(backend.ranks, -1)).sum(0).tolist()
