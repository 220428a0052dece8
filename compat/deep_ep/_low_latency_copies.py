"""Serves a low-latency handle that has lost its route, as one that was pickled has.

Such a handle still says which token each row holds. The ranks dispatch the combine's ids again, which gives a
route, and move the rows to their places in it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ferry_ep.backend import Backend, checks

from ._arguments import at_least
from ._calls import experts_here


def sizes_in(handle: Sequence[Any], backend: Backend) -> tuple[int, int, int]:
    """Checks a handle's five fields. Returns its local experts, the rows of each, and its hidden size."""
    tokens, hidden, experts = (at_least(f"handle[{index}]", handle[index], 1) for index in (2, 3, 4))
    local, ranks, device = len(experts_here(backend, experts)), backend.ranks, backend.device
    checks.tensor("handle[0]", handle[0], device, (local, ranks * tokens), "the dispatch's", torch.int32)
    checks.tensor("handle[1]", handle[1], device, (local, ranks), "the dispatch's", torch.int64)
    return local, ranks * tokens, hidden


def fill_source_ranks(ranks: torch.Tensor, ranges: torch.Tensor) -> None:
    """The low half of a range is its count, and each rank's rows follow those of the rank before."""
    ends = (ranges & 0xFFFFFFFF).cumsum(1)
    rows = torch.arange(ranks.shape[1], device=ranks.device).repeat(len(ranks), 1)
    torch.searchsorted(ends, rows, right=True, out_int32=True, out=ranks)


def move_rows(y: torch.Tensor, old: Sequence[Any], new: Sequence[Any]) -> torch.Tensor:
    """`y` has the rows of the `old` handle. A row that only the `new` one has is NaN."""
    have, want = _keys(old), _keys(new)
    rows = torch.searchsorted(have, want).clamp_(max=have.shape[1] - 1)
    moved = y[torch.arange(len(y), device=y.device)[:, None], rows]
    return moved.masked_fill_((have.gather(1, rows) != want)[..., None], torch.nan)


def _keys(handle: Sequence[Any]) -> torch.Tensor:
    """They ascend in each expert: by source rank, then by token, with the unused rows last."""
    tokens: torch.Tensor = handle[0]
    ranges: torch.Tensor = handle[1]
    ranks = tokens.new_empty(tokens.shape)
    fill_source_ranks(ranks, ranges)
    return (ranks.long() << 32) + tokens.where(ranks < ranges.shape[1], 0)
