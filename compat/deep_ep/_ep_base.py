"""What `ElasticBuffer` and `EPBuffer` share. The signatures here are those of `ElasticBuffer`."""

from collections.abc import Callable
from typing import Any, Final

import torch

from ferry_ep import Route
from ferry_ep.backend import adapt_group

from . import _arguments, _calls, _sizes, _terms
from ._arguments import MaybeTensor, Rows, at_least, public_call
from ._ep_handle import EPHandle, max_expanded, route_of
from .buffers.base import BufferBase
from .utils import EventHandle, EventOverlap

_MAX_SMALL_BATCH: Final = 512
Dispatched = tuple[Rows, MaybeTensor, MaybeTensor, EPHandle, EventOverlap]
Combined = tuple[torch.Tensor, MaybeTensor, EventOverlap]
Received = tuple[Rows, MaybeTensor, MaybeTensor, EPHandle]
Sums = tuple[torch.Tensor, MaybeTensor]


def _check_repeat(handle: EPHandle, route: Route, do_expand: bool, *sizes: int | None) -> None:
    if bool(do_expand) != (route.shape.layout == "expert"):
        raise ValueError(f"do_expand is {do_expand}, unlike in the handle's dispatch; pass the same")
    names = "num_experts", "num_max_tokens_per_rank", "expert_alignment"
    for name, value in zip(names, sizes, strict=True):
        if value is not None and value != getattr(handle, name):
            raise ValueError(f"{name} is {value}, but the handle has {getattr(handle, name)}; leave it out")


class EPBase(BufferBase):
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
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self.num_bytes = at_least("num_bytes", num_bytes, 0)
        self.num_max_tokens_per_rank = at_least("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
        self.deterministic = deterministic
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (65 if allow_hybrid_mode else 17)
        self._num_cpu_bytes: int = at_least("num_cpu_bytes", num_cpu_bytes, 0)
        window = max(0, self.num_bytes - self._num_cpu_bytes)
        hinted = _sizes.hinted_widths.get(self.num_bytes, (0, 0))
        hidden, topk = at_least("hidden", hidden, 0), at_least("num_topk", num_topk, 0)
        hidden, topk = max(hidden, hinted[0]), max(topk, hinted[1])
        widest = 1, hidden + 2 * topk, topk, 1  # A weight beside the row takes the room of two values.
        super().__init__(
            group, window, num_gpu_timeout_secs, explicitly_destroy, allow_hybrid_mode, widest=widest
        )

    @staticmethod
    @public_call
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        tokens = at_least("num_max_tokens_per_rank", num_max_tokens_per_rank, 1)
        topk = at_least("num_topk", num_topk, 0)
        return _sizes.elastic_hint(adapt_group(group).size, hidden, tokens, topk)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """From Ferry's own model of the link, which takes none of these arguments."""
        backend = self._backend
        sms = _sizes.align(max(backend.num_sms, 4 if self.prefer_overlap_with_compute else 64), 2)
        if not backend.on_gpu:
            return sms
        gpu_sms: int = torch.cuda.get_device_properties(backend.device).multi_processor_count
        return min(sms, gpu_sms // 2 * 2)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return max(1, min(num_sms, self.num_allocated_qps))

    def _dispatch(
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
        scope = self._scope(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, previous_event_before_epilogue
        )
        with scope:
            queue = self._checked_dispatch(
                x,
                topk_idx,
                topk_weights,
                cumulative_local_expert_recv_stats,
                num_experts,
                num_max_tokens_per_rank,
                expert_alignment,
                num_sms,
                handle,
                do_handle_copy,
                do_cpu_sync,
                do_expand,
                use_tma_aligned_col_major_sf,
            )
            results, made = queue()
            scope.keep((x, topk_idx, topk_weights, cumulative_local_expert_recv_stats), made)
            # The outputs are new memory, so no one can see that they were written before.
            scope.begin_epilogue()
        if handle is None:
            results[3]._done = scope.event.event
        return *results, scope.event

    def _checked_dispatch(
        self,
        x: Rows,
        topk_idx: MaybeTensor,
        topk_weights: MaybeTensor,
        stats: MaybeTensor,
        num_experts: int | None,
        num_max_tokens_per_rank: int | None,
        expert_alignment: int | None,
        num_sms: int,
        handle: EPHandle | None,
        do_handle_copy: bool,
        do_cpu_sync: bool | None,
        do_expand: bool,
        column_major: bool,
        copies_inputs: bool = False,
    ) -> Callable[[], tuple[Received, Any]]:
        """Returns a function that queues the call, and gives its results and all tensors that it made."""
        backend = self._backend
        device, sms = backend.device, at_least("num_sms", num_sms, 0) or self.get_theoretical_num_sms(0, 0)
        if handle is None:
            data, scales = _arguments.data_and_scales(x, device)
            ids = _arguments.ids(topk_idx, device, data.shape[0])
            experts = at_least("num_experts", num_experts, 1)
            shape, local = tuple(ids.shape), len(_calls.experts_here(backend, experts))
            cap = num_max_tokens_per_rank or self.num_max_tokens_per_rank
            max_tokens = _arguments.max_tokens_for("num_max_tokens_per_rank", cap, shape[0])
            align = 1 if expert_alignment is None else at_least("expert_alignment", expert_alignment, 1)
        else:
            route = route_of(handle, backend)
            _check_repeat(handle, route, do_expand, num_experts, num_max_tokens_per_rank, expert_alignment)
            _arguments.leave_out("with handle", topk_idx=topk_idx, do_cpu_sync=do_cpu_sync or None)
            data, scales = _arguments.data_and_scales(x, device, route.shape.tokens)
            shape, local = (route.shape.tokens, route.shape.num_topk), route.shape.local_experts
        weights = _arguments.floats("topk_weights", topk_weights, device, shape, "[tokens, topk]")
        totals = _arguments.expert_totals(stats, device, local)
        if copies_inputs:
            scales, weights = (None if each is None else each.clone() for each in (scales, weights))
            data = data.clone()
        options: dict[str, Any] = {
            "scales": scales,
            # A compact row keeps the weights of other ranks' experts too.
            "weights" if do_expand else "extra": weights,
            "scale_layout": "column" if column_major and scales is not None else "row",
            "num_sms": self._sms(sms),
        }

        def queue() -> tuple[Received, Any]:
            if handle is None:
                waits, rows = do_cpu_sync is None or bool(do_cpu_sync), backend.ranks * max_tokens
                if do_expand:
                    options["align"], rows = align, max_expanded(rows, shape[1], local, align)
                # Each rank sizes its outputs for what it takes to be the most tokens of the others.
                options["agreed"] = f"num_max_tokens_per_rank={max_tokens}"
                layout, capacity = "expert" if do_expand else "rank", None if waits else rows
                got, extra = _calls.dispatch(
                    backend, data, ids, experts, layout, capacity, sources=True, **options
                )
                assert topk_idx is not None
                kept = ids.clone() if do_handle_copy else topk_idx
                result = EPHandle._of(got, waits, kept, max_tokens, align, sms, self.num_scaleup_ranks)
            else:
                # Callers change the ids and counts that they get in place, so these come from the route.
                counted, result = not do_expand or totals is not None, handle
                got, extra = _calls.repeat(route, data, counted=counted, **options)
            if totals is not None:
                totals.add_(
                    _calls.counts_on_device(got) if handle else result.num_unaligned_recv_tokens_per_expert
                )
            local_ids, got_weights = (None, got.weights) if do_expand else (got.topk_idx, extra)
            made = _calls.tensors_of(got), extra, None if handle else result._tensors()
            return (_calls.rows_of(got), local_ids, got_weights, result), made

        return queue

    def _start_combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: MaybeTensor,
        bias: Rows | None,
        num_sms: int,
        has_epilogue: bool,
        in_fp32: bool = False,
    ) -> Callable[[], Sums]:
        """The function that it returns ends the call. With `has_epilogue`, only that reads `bias`."""
        backend = self._backend
        route = route_of(handle, backend)
        sms = self._sms(at_least("num_sms", num_sms, 0) or handle.num_sms)
        y = _arguments.expert_rows("x", x, backend.device, route.shape.rows)
        shape = (len(y),) if route.shape.layout == "expert" else (len(y), route.shape.num_topk)
        scalars = _arguments.floats("topk_weights", topk_weights, backend.device, shape, "dispatch's shape")
        biases = _arguments.biases(bias, y, route.shape.tokens)
        summation = "flat" if max(backend.nodes) > 0 and self.num_scaleout_ranks == 1 else "by_column"
        if not self.allow_multiple_reduction:
            summation = "once"

        gathered = None
        # Beside the rows, the weights would keep a small batch from low-latency mode.
        is_small = max(backend.nodes) == 0 and handle.num_max_tokens_per_rank <= _MAX_SMALL_BATCH
        if scalars is not None and (is_small or summation != "by_column"):
            gathered, scalars = _calls.combine_scalars(route, scalars, sms), None

        # As in DeepEP, all rows travel now, so the epilogue waits for no peer. Ranks may differ in `terms`.
        terms = (
            backend.most_terms(route.shape.num_topk, summation) if in_fp32 or (has_epilogue and biases) else 0
        )
        out, weights = _calls.combine(
            route, y, scalars, () if terms else biases, summation=summation, num_sms=sms, terms=terms
        )
        dtype = torch.float32 if in_fp32 else y.dtype

        def epilogue() -> Sums:
            sums = _terms.add(out, terms, _arguments.parts_of(bias)).to(dtype) if terms else out
            return sums, gathered if weights is None else weights

        return epilogue
