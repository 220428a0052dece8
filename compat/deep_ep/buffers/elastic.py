"""DeepEP 2's `ElasticBuffer`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .._arguments import MaybeTensor, Rows, public_call
from .._ep_base import Combined, Dispatched, EPBase
from .._ep_handle import EPHandle
from ..utils import EventHandle

__all__ = ["EPHandle", "ElasticBuffer"]


def _missing(name: str) -> Callable[..., NoReturn]:
    def call(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} is one of DeepEP's Engram, PP and AGRS extras, which Ferry lacks; use torch.distributed"
        )

    return staticmethod(call)


class ElasticBuffer(EPBase):
    @public_call
    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        """Collective. The shape only sizes the window, and the order of rows is always deterministic."""
        super().__init__(
            group,
            num_bytes=num_bytes,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            hidden=hidden,
            num_topk=num_topk,
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            num_gpu_timeout_secs=num_gpu_timeout_secs,
            explicitly_destroy=explicitly_destroy,
        )

    @public_call
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """On the device. `with_cpu_sync` makes the host wait for it too."""
        self._barrier(use_comm_stream, with_cpu_sync)

    @public_call
    def dispatch(
        self,
        x: Rows,
        topk_idx: MaybeTensor = None,
        topk_weights: MaybeTensor = None,
        cumulative_local_expert_recv_stats: MaybeTensor = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> Dispatched:
        """Returns the rows, their local ids and weights, a handle and an event."""
        scope = self._streams.scope(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, previous_event_before_epilogue
        )
        return self._dispatch(
            scope,
            x,
            topk_idx,
            topk_weights,
            stats=cumulative_local_expert_recv_stats,
            num_experts=num_experts,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            expert_alignment=expert_alignment,
            num_sms=num_sms,
            handle=handle,
            do_handle_copy=do_handle_copy,
            do_cpu_sync=do_cpu_sync,
            do_expand=do_expand,
            column_scales=use_tma_aligned_col_major_sf,
        )

    @public_call
    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: MaybeTensor = None,
        bias: Rows | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Combined:
        """Returns the plain sum of each token's rows, each top-k weight from its expert, and an event."""
        scope = self._streams.scope(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, previous_event_before_epilogue
        )
        return self._combine(scope, x, handle, topk_weights, bias, num_sms)

    get_engram_storage_size_hint = _missing("get_engram_storage_size_hint")
    engram_write = _missing("engram_write")
    engram_fetch = _missing("engram_fetch")
    get_pp_buffer_size_hint = _missing("get_pp_buffer_size_hint")
    pp_set_config = _missing("pp_set_config")
    pp_send = _missing("pp_send")
    pp_recv = _missing("pp_recv")
    get_agrs_num_max_session_bytes = _missing("get_agrs_num_max_session_bytes")
    get_agrs_buffer_size_hint = _missing("get_agrs_buffer_size_hint")
    agrs_set_config = _missing("agrs_set_config")
    create_agrs_session = _missing("create_agrs_session")
    destroy_agrs_session = _missing("destroy_agrs_session")
    agrs_new_session = _missing("agrs_new_session")
    agrs_get_inplace_tensor = _missing("agrs_get_inplace_tensor")
    all_gather = _missing("all_gather")
