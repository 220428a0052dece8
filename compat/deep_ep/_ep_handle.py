"""The handle of DeepEP 2."""

import functools
import inspect
from typing import Any

import torch

from ferry_ep import Dispatched, Route
from ferry_ep.backend import Backend, restore_route

from . import _calls
from ._arguments import MaybeTensor
from ._captures import Capture, current_capture
from ._handles import ComputedField, attached, copy_of, route_field
from ._sizes import align
from ._sources import Sources
from .utils import EventHandle


class EPHandle:
    """Where a dispatch put its rows. The attributes are for callers to read; changing one changes no row."""

    token_metadata_at_forward: MaybeTensor = None
    channel_linked_list: MaybeTensor = None
    _route: Route | None  # None if the handle was put together from copies.
    _sources: Sources
    _capture: Capture | None
    _done: EventHandle | None = None
    _metadata: ComputedField | torch.Tensor | None = None
    _private: ComputedField | torch.Tensor | None = None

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
        """Puts a handle together from the attributes of one that a dispatch returned, or from copies."""
        route = attached(dst_buffer_slot_idx, "ferry_source") or attached(recv_src_metadata, "ferry_source")
        self._route, self._metadata = route if isinstance(route, Route) else None, recv_src_metadata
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
        got: Dispatched,
        waited: bool,
        topk_idx: torch.Tensor,
        max_tokens: int,
        alignment: int,
        num_sms: int,
        scaleup_ranks: int,
    ) -> "EPHandle":
        self = cls.__new__(cls)
        self._route, self._sources = got.route, Sources.of(got.route)
        self._capture = current_capture(got.route.backend)
        self.do_expand, self.num_experts = got.route.shape.layout == "expert", got.route.shape.num_experts
        self.expert_alignment, self.num_max_tokens_per_rank = alignment, max_tokens
        self.num_sms, self.topk_idx = num_sms, topk_idx
        listed = got.counts.tolist() if waited else []
        self.num_recv_tokens_per_expert_list = [align(each, alignment) for each in listed]

        counts, per_rank = _calls.counts_on_device(got), self._sources.per_rank
        ranks = len(per_rank)
        aligned = align(counts, alignment)
        ends = aligned.cumsum(0, dtype=torch.int32)
        if self.do_expand and alignment > 1:
            ends += counts - aligned
        self.num_unaligned_recv_tokens_per_expert = counts
        self.psum_num_recv_tokens_per_expert = ends
        folded = per_rank if scaleup_ranks == ranks else per_rank.view(-1, scaleup_ranks).sum(0)
        self.psum_num_recv_tokens_per_scaleup_rank = folded.cumsum(0, dtype=torch.int32)

        if not waited:
            self.num_recv_tokens = ranks * max_tokens
            self.num_expanded_tokens = max_expanded(
                self.num_recv_tokens, got.route.shape.num_topk, len(counts), alignment
            )
        else:
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)
            if not self.do_expand:
                self.num_recv_tokens = got.route.shape.rows
        return self

    @functools.cached_property
    def num_recv_tokens(self) -> int:
        """Only a dispatch that expands and waits on the host leaves it open, so no replay changes it."""
        return int(ComputedField(self._sources.total, None, self._done)(None))

    @property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """Private. It holds the route."""
        if self._private is None:
            assert self._route is not None
            self._private = route_field(self._route, self._capture, self._done)
        return self._private(self._route) if isinstance(self._private, ComputedField) else self._private

    @dst_buffer_slot_idx.setter
    def dst_buffer_slot_idx(self, value: torch.Tensor) -> None:
        self._private = value

    @property
    def recv_src_metadata(self) -> torch.Tensor:
        """For each token received: its global id, a private column, and the row of each top-k entry or -1."""
        if self._metadata is None:
            assert self._route is not None
            shape = self.num_recv_tokens, self._route.shape.num_topk, self.num_max_tokens_per_rank
            compute = functools.partial(self._sources.metadata, *shape)
            self._metadata = ComputedField(compute, self._capture, self._done)
        return self._metadata(self._route) if isinstance(self._metadata, ComputedField) else self._metadata

    @recv_src_metadata.setter
    def recv_src_metadata(self, value: torch.Tensor) -> None:
        self._metadata = value

    def __copy__(self) -> "EPHandle":
        same = EPHandle.__new__(EPHandle)
        vars(same).update(vars(self))
        return same

    def __reduce__(self) -> tuple[Any, ...]:
        return EPHandle, self._copied_fields({})

    def __deepcopy__(self, memo: dict[int, Any]) -> "EPHandle":
        return EPHandle(*self._copied_fields(memo))

    def _copied_fields(self, memo: dict[int, Any]) -> tuple[Any, ...]:
        return tuple(copy_of(getattr(self, name), memo) for name in inspect.signature(EPHandle).parameters)

    def _tensors(self) -> list[torch.Tensor]:
        return [value for value in vars(self).values() if isinstance(value, torch.Tensor)]


def route_of(handle: Any, backend: Backend) -> Route:
    if not isinstance(handle, EPHandle):
        raise ValueError(f"handle is a {type(handle).__name__}; pass the EPHandle that dispatch returned")
    return handle._route or restore_route("handle.dst_buffer_slot_idx", handle._private, backend)


def max_expanded(tokens: int, topk: int, local_experts: int, alignment: int) -> int:
    """The rows that so many received tokens can take, with each expert's padding."""
    return align(tokens * min(topk, local_experts) + (alignment - 1) * local_experts, alignment)
