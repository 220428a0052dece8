"""The masks of a `Recovery`. Each rank has its own, and changes them when it likes.

A mask takes effect at once on this rank's tokens: their ids on the masked rank become -1. Whether the ranks
also stop waiting for that rank is decided when they regroup.
"""

from collections.abc import Iterable

import torch

from ._ownership import experts_per_rank


class Masks:
    def __init__(self, ranks: int, device: torch.device) -> None:
        self.wanted: set[int] = set()  # As the caller has set them, and as failures have.
        self.excluded: set[int] = set()  # These stay masked until they are back, whatever is wanted.
        with torch.inference_mode(False):
            # They are on the device so that graphs follow them. A graph also sets that of a rank it skips.
            self.flags = torch.zeros(ranks, dtype=torch.bool, device=device)

    def set(self, wanted: Iterable[int], excluded: Iterable[int]) -> None:
        before = self.wanted | self.excluded
        self.wanted, self.excluded = set(wanted), set(excluded)
        self.write_flags(before ^ (self.wanted | self.excluded))

    def write_flags(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.flags[rank].fill_(rank in self.wanted or rank in self.excluded)


def masked_ids(ids: torch.Tensor, num_experts: int, flags: torch.Tensor) -> torch.Tensor:
    """A copy of `ids` with -1 for the experts of the ranks in `flags`. An id out of range stays."""
    owners = ids // experts_per_rank(num_experts, len(flags))
    known = owners.clamp(0, len(flags) - 1)
    return ids.masked_fill(flags[known] & (owners == known), -1)
