"""The handle of DeepEP 2."""

import functools

import torch

from ferry_ep._native import Output

from ._handles import Later, Sources
from ._routes import Received
from ._sizes import align
from .utils import EventHandle


class EPHandle:
    """Where a dispatch put its rows. The attributes are for callers to read; changing one changes no row."""

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self,
        got: Received,
        topk_idx: torch.Tensor,
        num_max_tokens_per_rank: int,
        expert_alignment: int,
        num_sms: int,
        num_scaleup_ranks: int,
    ) -> None:
        self.do_expand = got.route.layout == "expert"
        self.num_experts: int = got.flight.call.num_experts
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_sms = num_sms
        self.topk_idx = topk_idx
        self.num_recv_tokens_per_expert_list = [
            align(each, expert_alignment) for each in got.host_counts or []
        ]

        counts, per_rank = got.device_counts(), got.output(Output.SOURCE_COUNTS)
        ranks = len(per_rank)
        aligned = align(counts, expert_alignment)
        ends = aligned.cumsum(0, dtype=torch.int32)
        if self.do_expand and expert_alignment > 1:
            ends += counts - aligned
        self.num_unaligned_recv_tokens_per_expert = counts
        self.psum_num_recv_tokens_per_expert = ends
        folded = per_rank if num_scaleup_ranks == ranks else per_rank.view(-1, num_scaleup_ranks).sum(0)
        self.psum_num_recv_tokens_per_scaleup_rank = folded.cumsum(0, dtype=torch.int32)
        self.dst_buffer_slot_idx = counts.new_empty(0)

        self._route, self._per_rank, self._most = got.route, per_rank, num_max_tokens_per_rank
        self._done: EventHandle | None = None
        self._tokens = got.output(Output.SOURCE_TOKENS)
        self._sources = Sources.of(got, ranks) if self.do_expand else None
        # A copy, since callers change the ids that they get in place.
        self._local_ids = None if self.do_expand else got.output(Output.TOPK_IDX).to(torch.int16)
        if got.host_counts is None:
            self.num_recv_tokens = ranks * num_max_tokens_per_rank
            self.num_expanded_tokens = most_expanded(
                self.num_recv_tokens, got.route.width, len(counts), expert_alignment
            )
        else:
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)
            if not self.do_expand:
                self.num_recv_tokens = got.route.rows

    @functools.cached_property
    def num_recv_tokens(self) -> int:
        return int(Later(self._per_rank.sum, self._done)())

    @functools.cached_property
    def recv_src_metadata(self) -> torch.Tensor:
        """For each token received: its global id, a private column, and the row of each choice or -1."""
        return Later(self._describe_tokens, self._done)()

    def _tensors(self) -> list[torch.Tensor]:
        return [value for value in vars(self).values() if isinstance(value, torch.Tensor)]

    def _describe_tokens(self) -> torch.Tensor:
        table = self._tokens.new_full((self.num_recv_tokens, self._route.width + 2), -1)
        if self._sources is None:
            ranks = torch.repeat_interleave(self._per_rank.long())
            table[: len(ranks), 0] = ranks * self._most + self._tokens[: len(ranks)]
        else:
            origins = self._sources.origins()
            tokens, token_of_row = (origins.rank * self._most + origins.token).unique(return_inverse=True)
            table[: len(tokens), 0] = tokens
            table[token_of_row, origins.column + 2] = origins.row.int()
        return table


def most_expanded(tokens: int, topk: int, local_experts: int, alignment: int) -> int:
    """The rows that so many received tokens can take, with each expert's padding."""
    return align(tokens * min(topk, local_experts) + (alignment - 1) * local_experts, alignment)
