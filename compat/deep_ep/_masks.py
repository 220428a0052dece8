"""The masks of `enable_shrink`. Each rank has its own, and changes them when it likes.

A mask takes effect at once on this rank's tokens: their ids on the masked rank become -1. Whether the ranks
also stop waiting for that rank is settled when they regroup, which `_recovery.py` does.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ferry_ep import _checks

from ._link import Link


class Masks:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.wanted: set[int] = set()  # As the caller has set them, and as failures have.
        self.excluded: set[int] = set()  # These stay masked until they are back, whatever is wanted.
        with torch.inference_mode(False):
            # On the device, so that graphs follow it. They also set it for a rank that they skip.
            self.flags = torch.zeros(link.ranks, dtype=torch.bool, device=link.device)

    def update(self, rank: Any, masked: bool) -> None:
        number = _checks.integer("rank_to_mask", rank)
        if not 0 <= number < self._link.ranks:
            raise ValueError(f"rank_to_mask is {rank}; use a rank from 0 to {self._link.ranks - 1}")
        self.set(self.wanted | {number} if masked else self.wanted - {number}, self.excluded)

    def set(self, wanted: Iterable[int], excluded: Iterable[int]) -> None:
        before = self.wanted | self.excluded
        self.wanted, self.excluded = set(wanted), set(excluded)
        self.write_flags(before ^ (self.wanted | self.excluded))

    def write_flags(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.flags[rank].fill_(rank in self.wanted or rank in self.excluded)

    def apply(self, ids: torch.Tensor, experts: int, flags: torch.Tensor) -> torch.Tensor:
        """A copy of `ids` with -1 for the experts of the ranks in `flags`. An id out of range stays."""
        owners = ids // (experts // self._link.ranks)
        known = owners.clamp(0, self._link.ranks - 1)
        return ids.masked_fill(flags[known] & (owners == known), -1)
