"""What `ElasticBuffer` and `EPBuffer` share: all but the signatures of their calls."""

import contextlib
from typing import Any, Final

import torch

from ferry_ep import _checks, _group
from ferry_ep._native import Output

from . import _arguments, _domains, _sizes
from ._arguments import MaybeTensor, Rows, at_least, entry
from ._ep_handle import EPHandle, most_expanded
from ._link import Link, alive
from ._routes import Route
from ._streams import Scope, Streams
from .utils import EventHandle, EventOverlap

PAGE_BYTES: Final = 2 << 20
_TIMEOUT_SECONDS: Final = 100.0  # DeepEP's default for `num_gpu_timeout_secs`.
Dispatched = tuple[Rows, MaybeTensor, MaybeTensor, EPHandle, EventOverlap]
Combined = tuple[torch.Tensor, MaybeTensor, EventOverlap]


def _check_handle(handle: Any) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise ValueError(f"handle is a {type(handle).__name__}; pass the EPHandle that dispatch returned")
    return handle


def _repeatable(handle: Any, do_expand: bool, **given: int | None) -> Route:
    route = _check_handle(handle)._route
    if bool(do_expand) != (route.layout == "expert"):
        raise ValueError(f"do_expand is {do_expand}, unlike in the handle's dispatch; pass the same")
    for name, value in given.items():
        if value is not None and value != getattr(handle, name):
            raise ValueError(f"{name} is {value}, but the handle has {getattr(handle, name)}; leave it out")
    return route


class EPBase:
    def __init__(
        self,
        group: Any,
        *,
        num_bytes: int | None,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int,
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        num_gpu_timeout_secs: float | None,
        explicitly_destroy: bool,
    ) -> None:
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self.group, self.num_bytes = group, at_least("num_bytes", num_bytes, 0)
        self.num_max_tokens_per_rank = at_least("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        self.num_allocated_qps = num_allocated_qps or (65 if allow_hybrid_mode else 17)
        timeout = num_gpu_timeout_secs
        if timeout is not None:
            timeout = _checks.seconds("num_gpu_timeout_secs", timeout)
        link = Link(_group.adapt(group), self.num_bytes, timeout, default_timeout=_TIMEOUT_SECONDS)
        self.runtime: Link | None = link
        _domains.remember(group, link)
        self._streams = Streams(link.device)
        self.rank_idx, self.num_ranks = link.rank, link.ranks
        self.num_rdma_ranks, self.num_nvlink_ranks = _domains.physical(link.nodes)
        self.num_scaleout_ranks, self.num_scaleup_ranks = _domains.logical(link.nodes, allow_hybrid_mode)
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(link.rank, self.num_scaleup_ranks)

    @entry
    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise ValueError("explicitly_destroy is False; pass True to the constructor, or drop the buffer")
        link, self.runtime = self.runtime, None
        if link is not None:
            link.close()

    @staticmethod
    @entry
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
        return _sizes.align(_sizes.choices_hint(_group.adapt(group).size, hidden, tokens, topk), PAGE_BYTES)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> Any:
        return self._streams.hand_out()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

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
        link = alive(self.runtime)
        sms = _sizes.align(max(link.default_sms, 4 if self.prefer_overlap_with_compute else 64), 2)
        return min(sms, link.gpu_sms // 2 * 2) if link.on_gpu else sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return max(1, min(num_sms, self.num_allocated_qps))

    def _barrier(self, use_comm_stream: bool, with_cpu_sync: bool) -> None:
        link = alive(self.runtime)
        with self._streams.scope() if use_comm_stream else contextlib.nullcontext():
            link.barrier()
        if with_cpu_sync and link.on_gpu:
            torch.cuda.synchronize(link.device)

    def _dispatch(
        self,
        scope: Scope,
        x: Rows,
        topk_idx: MaybeTensor,
        topk_weights: MaybeTensor,
        *,
        stats: MaybeTensor,
        num_experts: int | None,
        num_max_tokens_per_rank: int | None,
        expert_alignment: int | None,
        num_sms: int,
        handle: EPHandle | None,
        do_handle_copy: bool,
        do_cpu_sync: bool | None,
        do_expand: bool,
        column_scales: bool,
    ) -> Dispatched:
        link, repeats = alive(self.runtime), handle is not None
        device, sms = link.device, at_least("num_sms", num_sms, 0) or self.get_theoretical_num_sms(0, 0)
        with scope:
            if handle is None:
                data, scales = _arguments.data_and_scales(x, device)
                ids = _arguments.ids(topk_idx, device, data.shape[0])
                experts = at_least("num_experts", num_experts, 1)
                shape, local = tuple(ids.shape), len(link.local_experts(experts))
            else:
                route = _repeatable(
                    handle,
                    do_expand,
                    num_experts=num_experts,
                    num_max_tokens_per_rank=num_max_tokens_per_rank,
                    expert_alignment=expert_alignment,
                )
                _arguments.leave_out("with handle", topk_idx=topk_idx, do_cpu_sync=do_cpu_sync or None)
                data, scales = _arguments.data_and_scales(x, device, route.tokens)
                shape, local = (route.tokens, route.width), route.local_experts
            weights = _arguments.floats("topk_weights", topk_weights, device, shape, "[tokens, topk]")
            totals = _arguments.expert_totals(stats, device, local)
            options: dict[str, Any] = {
                "scales": scales,
                # A compact row keeps the weights of other ranks' experts too.
                "weights" if do_expand else "side": weights,
                "scale_layout": "column" if column_scales and scales is not None else "row",
                "num_sms": link.sms(sms),
            }

            if handle is None:
                cap = num_max_tokens_per_rank or self.num_max_tokens_per_rank
                most = _arguments.within_cap("num_max_tokens_per_rank", cap, shape[0])
                alignment = at_least(
                    "expert_alignment", 1 if expert_alignment is None else expert_alignment, 1
                )
                if do_expand:
                    options["align"] = alignment
                if do_cpu_sync is not None and not do_cpu_sync:
                    rows = link.ranks * most
                    options["capacity"] = (
                        most_expanded(rows, shape[1], local, alignment) if do_expand else rows
                    )
                layout = "expert" if do_expand else "rank"
                # Each rank sizes its outputs for what it takes to be the most tokens of the others.
                agreed = f"num_max_tokens_per_rank={most}"
                got = link.dispatch(data, ids, experts, layout, sources=True, agreed=agreed, **options)
                assert topk_idx is not None
                kept = ids.clone() if do_handle_copy else topk_idx
                scaleup = self.num_scaleup_ranks
                handle = EPHandle._of(got, kept, most, alignment, sms, scaleup, link.capturing())
            else:
                # Callers change the ids and counts that they get in place, so these come from the route.
                got = route.repeat(data, counted=not do_expand or totals is not None, **options)
            local_ids = None if do_expand else got.output(Output.TOPK_IDX)
            if totals is not None:
                totals.add_(got.device_counts() if repeats else handle.num_unaligned_recv_tokens_per_expert)
            outputs = got.tensors(), None if repeats else handle._tensors()
            scope.keep((x, topk_idx, topk_weights, totals), outputs)
        if not repeats:
            handle._done = scope.event.event
        return got.rows, local_ids, got.weights if do_expand else got.side, handle, scope.event

    def _combine(
        self,
        scope: Scope,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: MaybeTensor,
        bias: Rows | None,
        num_sms: int,
        in_fp32: bool = False,
    ) -> Combined:
        link = alive(self.runtime)
        summation = "flat" if link.across and self.num_scaleout_ranks == 1 else "column"
        if not self.allow_multiple_reduction:
            summation = "once"
        with scope:
            y, scalars, biases, sms = self._combine_inputs(x, handle, topk_weights, bias, num_sms)
            if in_fp32:  # A combine gives the type that it takes.
                y, biases = y.float(), [each.float() for each in biases]
            out, weights = handle._route.combine(y, scalars, biases, summation=summation, num_sms=sms)
            scope.keep((x, topk_weights, bias), (out, weights))
        return out, weights, scope.event

    def _combine_inputs(
        self, x: Any, handle: Any, topk_weights: Any, bias: Any, num_sms: Any
    ) -> tuple[torch.Tensor, MaybeTensor, list[torch.Tensor], int]:
        link, route = alive(self.runtime), _check_handle(handle)._route
        sms = link.sms(at_least("num_sms", num_sms, 0) or handle.num_sms)
        y = _arguments.expert_rows("x", x, link.device, route.rows)
        shape = (route.rows,) if route.layout == "expert" else (route.rows, route.width)
        scalars = _arguments.floats("topk_weights", topk_weights, link.device, shape, "dispatch's shape")
        return y, scalars, _arguments.biases(bias, y, route.tokens), sms
