"""Tables of the tokens that a dispatch received. Their shapes are fixed, and no index leaves its range."""

from typing import Final, NamedTuple

import torch

from ferry_ep import Route
from ferry_ep.backend import sources_of

_NO_TOKEN: Final = 1 << 62


class Origins(NamedTuple):
    """An entry for each row of the expert layout that holds a token, and then unused ones."""

    row: torch.Tensor
    expert: torch.Tensor
    rank: torch.Tensor
    token: torch.Tensor
    key: torch.Tensor  # See `_keys`.


class Sources(NamedTuple):
    """The outputs of a dispatch that say where its rows came from."""

    per_rank: torch.Tensor
    tokens: torch.Tensor
    ranges: torch.Tensor | None  # These two are None in the rank layout.
    columns: torch.Tensor | None

    @classmethod
    def of(cls, route: Route) -> "Sources":
        return cls(*sources_of(route))

    def total(self) -> torch.Tensor:
        return self.per_rank.sum(0, keepdim=True, dtype=torch.int32)

    def chosen_experts(
        self, rows: int, local_experts: int, dropped: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Which local experts each token chose, as [rows, local experts]. For the expert layout.

        `dropped` is the dispatch's table of the choices that got no row: [ranks, tokens, local experts].
        """
        origins = self._origins()
        table = self.tokens.new_zeros((rows + 1, local_experts), dtype=torch.bool)
        if dropped is None:
            positions = _positions(origins.key, rows)
        else:
            rank, token = (torch.arange(size, device=table.device) for size in dropped.shape[:2])
            keys = _keys(rank[:, None], token, ~dropped.any(2)).flatten()
            both = _positions(torch.cat([origins.key, keys]), rows)
            positions, of_dropped = both.split_with_sizes([len(origins.key), len(keys)])
            table.index_copy_(0, of_dropped, dropped.flatten(0, 1))
        table.view(-1).scatter_(0, positions * local_experts + origins.expert, True)
        return table[:rows]

    def metadata(self, rows: int, topk: int, max_tokens: int) -> torch.Tensor:
        """For each token: its global id, a private column, and the row of each top-k entry. Else -1."""
        width = topk + 2
        table = self.tokens.new_full((rows + 1, width), -1)
        if self.columns is None:
            tokens = self.tokens[:rows]
            ranks = _runs(self.per_rank, len(tokens))
            table[: len(tokens), 0] = (ranks * max_tokens + tokens).where(ranks < len(self.per_rank), -1)
        else:
            origins = self._origins()
            firsts = _positions(origins.key, rows) * width
            columns = self.columns[origins.row].clamp(0, topk - 1)
            table.view(-1).scatter_(0, firsts, (origins.rank * max_tokens + origins.token).int())
            table.view(-1).scatter_(0, firsts + 2 + columns, origins.row.int())
        return table[:rows]

    def _origins(self) -> Origins:
        assert self.ranges is not None
        # A run is the rows that one rank gave one expert.
        counts, firsts = self.ranges.view(-1, 2).long().unbind(1)
        ranks, rows = len(self.per_rank), len(self.tokens)
        run = _runs(counts, rows)
        unused, run = run >= len(counts), run.clamp(max=len(counts) - 1)
        row = torch.arange(rows, device=run.device) + (firsts + counts - counts.cumsum(0))[run]
        row = row.clamp(0, rows - 1)
        rank, token = run % ranks, self.tokens[row].long()
        return Origins(row, run // ranks, rank, token, _keys(rank, token, unused))


def _keys(rank: torch.Tensor, token: torch.Tensor, unused: torch.Tensor) -> torch.Tensor:
    """They sort as the tokens received do: by rank, and then by token."""
    return ((rank << 32) + token).masked_fill(unused, _NO_TOKEN)


def _positions(keys: torch.Tensor, table_rows: int) -> torch.Tensor:
    """The place of each key among the distinct ones. An unused key gets `table_rows`."""
    ascending, order = keys.sort()
    places = ascending.diff(prepend=ascending[:1]).ne(0).cumsum(0)
    positions = torch.empty_like(order).scatter_(0, order, places)
    return positions.clamp(max=table_rows).where(keys != _NO_TOKEN, table_rows)


def _runs(counts: torch.Tensor, length: int) -> torch.Tensor:
    """Like `repeat_interleave`, in a fixed length. Entries past the last run get the number of runs."""
    return torch.searchsorted(counts.cumsum(0), torch.arange(length, device=counts.device), right=True)
