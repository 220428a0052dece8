"""The handle of DeepEP 2."""

import functools

import torch

from ._arguments import MaybeTensor, entry
from ._fields import Derived, attached, private
from ._routes import Received, Route
from ._sizes import align
from ._sources import Sources
from .utils import EventHandle


class EPHandle:
    """Where a dispatch put its rows. The attributes are for callers to read; changing one changes no row."""

    token_metadata_at_forward: MaybeTensor = None
    channel_linked_list: MaybeTensor = None
    _route: Route
    _sources: Sources
    _captured: bool
    _done: EventHandle | None = None
    _metadata: Derived | torch.Tensor | None = None

    @entry
    def __init__(
        self,
        do_expand: bool,
        num_experts: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
        topk_idx: torch.Tensor,
        num_recv_tokens: int,
        num_expanded_tokens: int,
        num_recv_tokens_per_expert_list: list[int],
        psum_num_recv_tokens_per_scaleup_rank: torch.Tensor,
        psum_num_recv_tokens_per_expert: torch.Tensor,
        num_unaligned_recv_tokens_per_expert: torch.Tensor,
        recv_src_metadata: torch.Tensor,
        dst_buffer_slot_idx: torch.Tensor,
        token_metadata_at_forward: MaybeTensor,
        channel_linked_list: MaybeTensor,
    ) -> None:
        """Puts a handle together from the attributes of one that a dispatch returned."""
        route = attached(dst_buffer_slot_idx, "ferry_source") or attached(recv_src_metadata, "ferry_source")
        if not isinstance(route, Route):
            raise ValueError(
                "recv_src_metadata and dst_buffer_slot_idx are not from a dispatch's EPHandle; pass its own "
                "tensors, and not copies such as clone() or an offload to the host makes"
            )
        self._route, self._metadata = route, recv_src_metadata
        self.do_expand, self.num_experts, self.expert_alignment = do_expand, num_experts, expert_alignment
        self.num_max_tokens_per_rank, self.num_sms, self.topk_idx = num_max_tokens_per_rank, num_sms, topk_idx
        self.num_recv_tokens, self.num_expanded_tokens = num_recv_tokens, num_expanded_tokens
        self.num_recv_tokens_per_expert_list = num_recv_tokens_per_expert_list
        self.psum_num_recv_tokens_per_scaleup_rank = psum_num_recv_tokens_per_scaleup_rank
        self.psum_num_recv_tokens_per_expert = psum_num_recv_tokens_per_expert
        self.num_unaligned_recv_tokens_per_expert = num_unaligned_recv_tokens_per_expert
        self.dst_buffer_slot_idx = dst_buffer_slot_idx
        self.token_metadata_at_forward = token_metadata_at_forward
        self.channel_linked_list = channel_linked_list

    @classmethod
    def _of(
        cls,
        got: Received,
        topk_idx: torch.Tensor,
        most_tokens: int,
        alignment: int,
        num_sms: int,
        scaleup_ranks: int,
        captured: bool,
    ) -> "EPHandle":
        self = cls.__new__(cls)
        self._route, self._sources, self._captured = got.route, Sources.of(got), captured
        self.do_expand, self.num_experts = got.route.layout == "expert", got.flight.call.num_experts
        self.expert_alignment, self.num_max_tokens_per_rank = alignment, most_tokens
        self.num_sms, self.topk_idx = num_sms, topk_idx
        self.num_recv_tokens_per_expert_list = [align(each, alignment) for each in got.host_counts or []]

        counts, per_rank = got.device_counts(), self._sources.per_rank
        ranks = len(per_rank)
        aligned = align(counts, alignment)
        ends = aligned.cumsum(0, dtype=torch.int32)
        if self.do_expand and alignment > 1:
            ends += counts - aligned
        self.num_unaligned_recv_tokens_per_expert = counts
        self.psum_num_recv_tokens_per_expert = ends
        folded = per_rank if scaleup_ranks == ranks else per_rank.view(-1, scaleup_ranks).sum(0)
        self.psum_num_recv_tokens_per_scaleup_rank = folded.cumsum(0, dtype=torch.int32)

        if got.host_counts is None:
            self.num_recv_tokens = ranks * most_tokens
            self.num_expanded_tokens = most_expanded(
                self.num_recv_tokens, got.route.width, len(counts), alignment
            )
        else:
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)
            if not self.do_expand:
                self.num_recv_tokens = got.route.rows
        return self

    @functools.cached_property
    def num_recv_tokens(self) -> int:
        """Only a dispatch that expands and waits on the host leaves it open, so no replay changes it."""
        return int(Derived(self._sources.total, False, self._done)(None))

    @functools.cached_property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        return private(self.topk_idx.device)(self._route)

    @property
    def recv_src_metadata(self) -> torch.Tensor:
        """For each token received: its global id, a private column, and the row of each choice or -1."""
        if self._metadata is None:
            shape = self.num_recv_tokens, self._route.width, self.num_max_tokens_per_rank
            compute = functools.partial(self._sources.metadata, *shape)
            self._metadata = Derived(compute, self._captured, self._done)
        return self._metadata(self._route) if isinstance(self._metadata, Derived) else self._metadata

    @recv_src_metadata.setter
    def recv_src_metadata(self, value: torch.Tensor) -> None:
        self._metadata = value

    def _tensors(self) -> list[torch.Tensor]:
        return [value for value in vars(self).values() if isinstance(value, torch.Tensor)]


def most_expanded(tokens: int, topk: int, local_experts: int, alignment: int) -> int:
    """The rows that so many received tokens can take, with each expert's padding."""
    return align(tokens * min(topk, local_experts) + (alignment - 1) * local_experts, alignment)
