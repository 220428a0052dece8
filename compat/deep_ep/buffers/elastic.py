"""DeepEP 2's `ElasticBuffer`."""

import contextlib
from collections.abc import Callable
from typing import Any, Final, NoReturn

import torch

from ferry_ep import _checks, _group
from ferry_ep._native import Output

from .. import _arguments, _sizes
from .._arguments import MaybeTensor, Rows, at_least, entry
from .._ep_handle import EPHandle, most_expanded
from .._link import Link, alive
from .._streams import Streams
from ..utils import EventHandle, EventOverlap

__all__ = ["EPHandle", "ElasticBuffer", "get_logical_domain_size", "get_physical_domain_size"]

_PAGE_BYTES: Final = 2 << 20


def _physical(link: Link) -> tuple[int, int]:
    nodes = max(link.nodes) + 1
    return nodes, max(map(link.nodes.count, range(nodes)))


def _logical(link: Link, hybrid: bool) -> tuple[int, int]:
    """Two levels need nodes of equally many consecutive ranks."""
    nodes, size = _physical(link)
    regular = nodes * size == link.ranks and link.nodes == sorted(link.nodes)
    return (nodes, size) if hybrid and regular else (1, link.ranks)


@entry
def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """Collective: the number of nodes, and the ranks of the largest."""
    with contextlib.closing(Link(_group.adapt(group), 0)) as link:
        return _physical(link)


@entry
def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Collective: the numbers of scale-out and of scale-up ranks."""
    with contextlib.closing(Link(_group.adapt(group), 0)) as link:
        return _logical(link, allow_hybrid_mode)


def _missing(name: str) -> Callable[..., NoReturn]:
    def call(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} is one of DeepEP's Engram, PP and AGRS extras, which Ferry lacks; use torch.distributed"
        )

    return staticmethod(call)


def _check_handle(handle: Any) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise ValueError(f"handle is a {type(handle).__name__}; pass the EPHandle that dispatch returned")
    return handle


class ElasticBuffer:
    @entry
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
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        """Collective. The shape only sizes the window, and the order of rows is always deterministic."""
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
        timeout = _checks.seconds("num_gpu_timeout_secs", num_gpu_timeout_secs)
        link = Link(_group.adapt(group), self.num_bytes, timeout)
        self.runtime: Link | None = link
        self._streams = Streams(link.device)
        self.rank_idx, self.num_ranks = link.rank, link.ranks
        self.num_rdma_ranks, self.num_nvlink_ranks = _physical(link)
        self.num_scaleout_ranks, self.num_scaleup_ranks = _logical(link, allow_hybrid_mode)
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
        return _sizes.align(_sizes.choices_hint(_group.adapt(group).size, hidden, tokens, topk), _PAGE_BYTES)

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

    @entry
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """On the device. `with_cpu_sync` makes the host wait for it too."""
        link = alive(self.runtime)
        with self._streams.scope() if use_comm_stream else contextlib.nullcontext():
            link.barrier()
        if with_cpu_sync and link.on_gpu:
            torch.cuda.synchronize(link.device)

    @entry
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
    ) -> tuple[Rows, MaybeTensor, MaybeTensor, EPHandle, EventOverlap]:
        """Returns the rows, their local ids and weights, a handle and an event."""
        link, repeats = alive(self.runtime), handle is not None
        device, sms = link.device, at_least("num_sms", num_sms, 0) or self.get_theoretical_num_sms(0, 0)
        with self._streams.scope(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, previous_event_before_epilogue
        ) as scope:
            if handle is None:
                data, scales = _arguments.data_and_scales(x, device)
                ids = _arguments.ids(topk_idx, device, data.shape[0])
                experts = at_least("num_experts", num_experts, 1)
                shape, local = tuple(ids.shape), len(link.local_experts(experts))
            else:
                route = self._repeatable(handle, topk_idx, do_cpu_sync, do_expand)._route
                data, scales = _arguments.data_and_scales(x, device, route.tokens)
                shape, local = (route.tokens, route.width), route.local_experts
            weights = _arguments.floats("topk_weights", topk_weights, device, shape, "[tokens, topk]")
            totals = _arguments.expert_totals(cumulative_local_expert_recv_stats, device, local)
            options: dict[str, Any] = {
                "scales": scales,
                # A compact row keeps the weights of other ranks' experts too.
                "weights" if do_expand else "side": weights,
                "scale_layout": "column" if use_tma_aligned_col_major_sf and scales is not None else "row",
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
                got = link.dispatch(data, ids, experts, layout, sources=True, **options)
                assert topk_idx is not None
                kept = ids.clone() if do_handle_copy else topk_idx
                handle = EPHandle(got, kept, most, alignment, sms, self.num_scaleup_ranks)
                local_ids = None if do_expand else got.output(Output.TOPK_IDX)
            else:
                got = route.repeat(data, **options)
                local_ids = None if handle._local_ids is None else handle._local_ids.to(handle.topk_idx.dtype)
            if totals is not None:
                totals.add_(handle.num_unaligned_recv_tokens_per_expert)
            held = handle._tensors()
            inputs = (x, topk_idx, topk_weights, totals, held if repeats else None)
            scope.keep(inputs, (local_ids, got.tensors(), held))
        if not repeats:
            handle._done = scope.event.event
        return got.rows, local_ids, got.weights if do_expand else got.side, handle, scope.event

    @entry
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
    ) -> tuple[torch.Tensor, MaybeTensor, EventOverlap]:
        """Returns the plain sum of each token's rows, each choice's weight from its owner, and an event."""
        link, route = alive(self.runtime), _check_handle(handle)._route
        sms, expanded = link.sms(at_least("num_sms", num_sms, 0) or handle.num_sms), route.layout == "expert"
        summation = "flat" if link.across and self.num_scaleout_ranks == 1 else "column"
        if not self.allow_multiple_reduction:
            summation = "once"
        with self._streams.scope(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, previous_event_before_epilogue
        ) as scope:
            y = _arguments.expert_rows("x", x, link.device, route.rows)
            shape = (route.rows,) if expanded else (route.rows, route.width)
            scalars = _arguments.floats("topk_weights", topk_weights, link.device, shape, "dispatch's shape")
            biases = _arguments.biases(bias, y, route.tokens)
            out, weights = route.combine(y, scalars, biases, summation=summation, num_sms=sms)
            scope.keep((x, topk_weights, bias), (out, weights))
        return out, weights, scope.event

    @staticmethod
    def _repeatable(handle: Any, topk_idx: Any, do_cpu_sync: bool | None, do_expand: bool) -> EPHandle:
        known = _check_handle(handle)
        _arguments.leave_out("with handle", topk_idx=topk_idx, do_cpu_sync=do_cpu_sync or None)
        if bool(do_expand) != (known._route.layout == "expert"):
            raise ValueError(f"do_expand is {do_expand}, unlike in the handle's dispatch; pass the same")
        return known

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
