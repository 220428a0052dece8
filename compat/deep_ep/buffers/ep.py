"""DeepEP 2.5's `EPBuffer`."""

from typing import Any

import torch

from .._arguments import MaybeTensor, Rows, public_call
from .._ep_base import Combined, Dispatched, EPBase
from .._ep_handle import EPHandle
from .._load_balancing import LoadBalancing
from ..utils import EventHandle, EventOverlap
from .allocator import BufferAllocator, new_storage, planned_bytes

__all__ = ["EPBuffer", "EPHandle"]


def _check_deferral(defer: bool, asynchronous: bool) -> None:
    if defer and not asynchronous:
        raise ValueError("defer_epilogue is True, which needs an event; pass async_with_compute_stream=True")


def _deferred(results: Dispatched | Combined) -> EventOverlap:
    """The call is queued in full. Waiting for the event hands its results over."""
    event, outputs = results[-1], results[:-1]
    event.register_hook_after_wait(lambda: outputs)
    return event


class EPBuffer(EPBase, LoadBalancing):
    @public_call
    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        """Collective. The shape only sizes the window, and the order of rows is always deterministic."""
        plan = lb_allocation_plan_or_num_bytes
        self.num_lb_bytes = planned_bytes("lb_allocation_plan_or_num_bytes", plan, 0)
        super().__init__(
            group,
            num_bytes,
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
        if self.num_lb_bytes > 0:
            self._connect_node(max(self.num_bytes, self.num_lb_bytes))
        assert self.runtime is not None
        self.runtime.lb_storage = new_storage(plan, self.num_lb_bytes, self._backend.device)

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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Dispatched | EventOverlap:
        """Returns the rows, their local ids and weights, a handle and an event.

        With `defer_epilogue` it returns only the event, whose `wait()` returns the others.
        """
        if do_handle_copy:
            raise ValueError("do_handle_copy is True; leave it out, as the handle keeps topk_idx itself")
        _check_deferral(defer_epilogue, async_with_compute_stream)
        results = self._dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            num_experts,
            num_max_tokens_per_rank,
            expert_alignment,
            num_sms,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
            allocate_on_comm_stream=allocate_on_comm_stream,
            handle=handle,
            do_handle_copy=False,
            do_cpu_sync=do_cpu_sync,
            do_expand=do_expand,
            use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf,
        )
        return _deferred(results) if defer_epilogue else results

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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
        use_fp32_output: bool = False,
    ) -> Combined | EventOverlap:
        """Returns the plain sum of each token's rows, each top-k weight from its expert, and an event.

        With `defer_epilogue` it returns only the event, whose `wait()` reads `bias` and returns the others.
        """
        _check_deferral(defer_epilogue, async_with_compute_stream)
        scope = self._scope(previous_event, async_with_compute_stream, allocate_on_comm_stream)
        inputs = x, handle, topk_weights, bias, num_sms
        if not defer_epilogue or bias is None:
            results = self._combine(scope, *inputs, use_fp32_output)
            return _deferred(results) if defer_epilogue else results

        # The caller may still write the bias, and a sum starts with it. So the whole call runs in the wait.
        @public_call
        def combine() -> tuple[torch.Tensor, MaybeTensor]:
            return self._combine(self._scope(None, False, True), *inputs, use_fp32_output)[:2]

        with scope:
            self._combine_inputs(*inputs)
        scope.event.register_hook_after_wait(combine)
        return scope.event
