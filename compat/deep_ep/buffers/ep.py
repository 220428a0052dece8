"""DeepEP 2.5's `EPBuffer`."""

from typing import Any

import torch

from .. import _arguments, _calls, _first_window
from .._arguments import MaybeTensor, Rows, at_least, public_call
from .._deferred import Deferring
from .._ep_base import Combined, Dispatched, EPBase
from .._ep_handle import EPHandle
from .._load_balancing import LoadBalancing
from .._sizes import align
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


class EPBuffer(EPBase, LoadBalancing, Deferring):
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
        stats, waits = (
            cumulative_local_expert_recv_stats,
            handle is None if do_cpu_sync is None else do_cpu_sync,
        )
        if defer_epilogue and waits and not self._may_grow(x, topk_idx, num_experts):
            _calls.check_host_wait(self._backend)
            sizes = num_experts, num_max_tokens_per_rank, expert_alignment, num_sms
            flags = False, do_cpu_sync, do_expand, use_tma_aligned_col_major_sf
            with self._scope(previous_event, True) as scope:
                # It copies the inputs: the caller may find the device idle before the thread has begun.
                queue = self._checked_dispatch(x, topk_idx, topk_weights, stats, *sizes, handle, *flags, True)
                scope.keep((x, topk_idx, topk_weights, stats), ())
            return self._defer_to_thread(queue)
        results = self._dispatch(
            x,
            topk_idx,
            topk_weights,
            stats,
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
        with scope:
            finish = self._start_combine(
                x, handle, topk_weights, bias, num_sms, defer_epilogue, use_fp32_output
            )
            scope.keep((x, handle.topk_idx, topk_weights, bias), ())
            sums = None if defer_epilogue and _arguments.parts_of(bias) else finish()
            scope.keep((), sums or ())
        if sums is None:
            return self._defer_epilogue(scope.event, finish)
        return _deferred((*sums, scope.event)) if defer_epilogue else (*sums, scope.event)

    def _may_grow(self, x: Any, topk_idx: Any, num_experts: Any) -> bool:
        """Growth uses the group, which another thread must not do beside the caller's own collectives."""
        parts = x if isinstance(x, (tuple, list)) else (x,)
        if not parts or not all(torch.is_tensor(each) and each.dim() == 2 for each in (*parts, topk_idx)):
            return True  # The call's own checks will refuse it.
        topk = topk_idx.shape[1]  # The weights may travel beside a row too.
        scale_bytes = sum(align(each.shape[1] * each.element_size(), 16) for each in parts[1:]) + 4 * topk
        experts = at_least("num_experts", num_experts, 1)
        return not _first_window.holds_dispatch(self._backend, experts, topk, parts[0], scale_bytes)
