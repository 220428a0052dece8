"""The low-latency mode of DeepEP 1's `Buffer`. By default its calls launch no kernel but Ferry's."""

import functools
import math
from collections.abc import Callable
from typing import Any, Final

import torch

from ferry_ep import _checks
from ferry_ep._calls import Flight
from ferry_ep._native import Output
from ferry_ep._requests import DispatchCall

from . import _arguments
from ._arguments import MaybeTensor, Rows, at_least, entry
from ._handles import Handle
from ._link import Link, alive, copied, later
from ._recovery import Recovery
from ._rehearsals import Rehearsals, RehearsedCombine, RehearsedDispatch
from ._repeatable import Barrier, Combine, Dispatch
from ._routes import Route
from ._streams import Scope, Streams
from .utils import EventOverlap

_KIND: Final = "Buffer.low_latency_dispatch"
_SIGNAL_TYPES: Final = (torch.int32, torch.uint32)
Hook = Callable[[], None]


def _format(
    fp8: bool, round_scale: bool, ue8m0: bool, nvfp4: bool, global_scale: Any, device: torch.device
) -> tuple[str | None, MaybeTensor, str]:
    """The format, its global scale, and the layout of its scales."""
    if nvfp4:
        if isinstance(global_scale, torch.Tensor):  # vLLM passes one for each local expert, all equal.
            global_scale = global_scale.flatten()[:1]
        factor = _arguments.floats("x_global_scale", global_scale, device, (1,), "one value or more")
        return "nvfp4_pow2" if ue8m0 else "nvfp4", factor, "tiled"
    if not fp8:
        return None, None, "row"
    if ue8m0 and not round_scale:
        raise ValueError("use_ue8m0 is True, which stores only powers of two; pass round_scale=True too")
    return "fp8_pow2" if round_scale else "fp8", None, "packed" if ue8m0 else "column"


def _rows(x: torch.Tensor, scales: MaybeTensor, nvfp4: bool) -> Rows:
    if scales is None:
        return x
    return (x.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)) if nvfp4 else (x, scales)


def _fill_source_ranks(ranks: torch.Tensor, ranges: torch.Tensor) -> None:
    """The low half of a range is its count, and each rank's rows follow those of the rank before."""
    ends = (ranges & 0xFFFFFFFF).cumsum(1)
    rows = torch.arange(ranks.shape[1], device=ranks.device).repeat(len(ranks), 1)
    torch.searchsorted(ends, rows, right=True, out_int32=True, out=ranks)


class _WaitCosts:
    """Ferry counts nanoseconds, and upstream the GPU's cycles. Of a matrix, which upstream's documentation
    asks for, the first row is used.
    """

    def __init__(self, name: str, value: Any, link: Link) -> None:
        self.totals = self.nanoseconds = None
        self._cycles_per_ns = link.cycles_per_ns
        if value is not None:
            shape = (link.ranks,) * (2 if getattr(value, "ndim", 1) == 2 else 1)
            costs = _arguments.typed(name, value, link.device, shape, "[ranks]", torch.int64)
            self.totals = costs if len(shape) == 1 else costs[0]
            self.nanoseconds = costs.new_zeros(link.ranks)

    def add(self) -> None:
        if self.totals is not None and self.nanoseconds is not None:
            self.totals.add_((self.nanoseconds.double() * self._cycles_per_ns).long())


@entry
def _run_on(stream: tuple[int, int, int] | None, receive: Callable[[], object]) -> None:
    if stream is None or stream == torch._C._cuda_getCurrentStream(stream[1]):
        receive()
        return
    with torch.cuda.stream(
        torch.cuda.Stream(stream_id=stream[0], device_index=stream[1], device_type=stream[2])
    ):
        receive()


def _hook(link: Link, receive: Callable[[], object]) -> Hook:
    """It runs `receive` on the stream that is current now. `torch.cuda.current_stream` is slow."""
    stream = torch._C._cuda_getCurrentStream(link.device.index) if link.on_gpu else None
    return functools.partial(_run_on, stream, receive)


def _handle(link: Link, flight: Flight, route: Route) -> Handle:
    local, rows, call = route.local_experts, route.rows, flight.call
    tokens = later(flight, Output.SOURCE_TOKENS, local, rows)
    ranges = later(flight, Output.SOURCE_RANGES, local, link.ranks, dtype=torch.int64)
    fields = tokens, ranges, rows // link.ranks, call.x.shape[1], call.num_experts
    return Handle.make(_KIND, route, fields)


class LowLatencyMode:
    runtime: Link | None
    _streams: Streams
    _recovery: Recovery | None = None

    def __init__(self) -> None:
        self._dispatches: Rehearsals[RehearsedDispatch] = Rehearsals()
        self._combines: Rehearsals[RehearsedCombine] = Rehearsals()
        # As upstream, calls take two buffers for `zero_copy` in turn. Each list ends with its largest.
        self._staging: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        self._turn = 0

    @entry
    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: MaybeTensor = None,
        dispatch_wait_recv_cost_stats: MaybeTensor = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: MaybeTensor = None,
        use_ue8m0_for_sf: bool = False,
        topk_weights: MaybeTensor = None,
    ) -> tuple[Any, ...]:
        """Returns each local expert's rows, their counts, a handle, an event and a hook.

        With `topk_weights`, each row's weight and source rank follow the counts.
        """
        link, recovery, form, split = alive(self.runtime), self._recovery, None, return_recv_hook
        counting = cumulative_local_expert_recv_stats is not None or dispatch_wait_recv_cost_stats is not None
        if not (async_finish or use_nvfp4 or counting or recovery) and topk_weights is None:
            settings = num_max_dispatch_tokens_per_rank, num_experts, use_fp8, round_scale, use_ue8m0, split
            form, known = self._dispatches.find((x, topk_idx), settings)
            if known is not None:
                flight, route = known.again(x, topk_idx, split)
                self._turn ^= 1
                made, handle = flight.made, _handle(link, flight, route)
                received = _rows(made[Output.X], made.get(Output.SCALES), False)
                hook = _hook(link, functools.partial(route.receive, flight)) if split else None
                return received, made[Output.COUNTS], handle, EventOverlap(), hook

        experts = at_least("num_experts", num_experts, 1)
        device, local = link.device, len(link.local_experts(experts))
        with self._scope(async_finish, split) as scope:
            data = _arguments.matrix("x", x, device)
            tokens = data.shape[0]
            name = "num_max_dispatch_tokens_per_rank"
            most = _arguments.within_cap(name, num_max_dispatch_tokens_per_rank, tokens)
            ids = _arguments.ids(topk_idx, device, tokens)
            weights = _arguments.floats("topk_weights", topk_weights, device, ids.shape, "[tokens, topk]")
            totals = _arguments.expert_totals(cumulative_local_expert_recv_stats, device, local)
            costs = _WaitCosts("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats, link)
            rows = link.ranks * most
            # Upstream's branches spell this flag in two ways.
            ue8m0 = use_ue8m0 or (use_nvfp4 and use_ue8m0_for_sf)
            wire = _format(use_fp8, round_scale, ue8m0, use_nvfp4, x_global_scale, device)
            fields = (data, weights, None, ids, None, "masked", rows, local, ids.shape[1], 1, *wire)
            call = DispatchCall(*fields, False, num_experts=experts, sources=True, agreed=f"{name}={most}")
            if recovery is not None:
                flight, route, receive = _dispatch_repeatably(link, recovery, call, costs.nanoseconds)
            else:
                flight, route = link.dispatch_masked(call, split, costs.nanoseconds)
                receive = functools.partial(route.receive, flight) if split else lambda: None
                if (
                    form is not None
                    and data is x
                    and ids is topk_idx
                    and RehearsedDispatch.can_follow(flight)
                ):
                    self._dispatches.add(form, RehearsedDispatch(flight, x))
            self._turn ^= 1
            made, handle = flight.made, _handle(link, flight, route)
            counts = made[Output.COUNTS]
            ranks = None if weights is None else counts.new_empty((local, rows))

            def finish() -> None:
                receive()
                costs.add()
                if totals is not None:
                    totals.add_(counts)
                if ranks is not None:
                    _fill_source_ranks(ranks, handle[1])

            hook = _hook(link, finish) if split else None
            if hook is None:
                finish()
            inputs = (x, topk_idx, topk_weights, x_global_scale, totals, costs.totals)
            scope.keep(inputs, (ranks, *made.values(), flight.memory))

        extras = () if weights is None else (made[Output.WEIGHTS], ranks)
        received = _rows(made[Output.X], made.get(Output.SCALES), use_nvfp4)
        return received, counts, *extras, handle, scope.event, hook

    @entry
    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: MaybeTensor = None,
        combine_wait_recv_cost_stats: MaybeTensor = None,
        overlap: bool = False,
        src_signals: MaybeTensor = None,
        src_signal_expect_value: int = 0,
        *,
        packed_recv_count: MaybeTensor = None,
        comp_signal: MaybeTensor = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum, an event and a hook."""
        link, route, recovery = alive(self.runtime), Handle.check(handle, _KIND).route, self._recovery
        if use_logfmt and zero_copy:
            raise ValueError("use_logfmt and zero_copy are both True; choose one")
        device, form, split = link.device, None, return_recv_hook
        if not (async_finish or zero_copy or overlap or recovery) and combine_wait_recv_cost_stats is None:
            tensors = (x, topk_idx, topk_weights) if out is None else (x, topk_idx, topk_weights, out)
            settings = route.local_experts, route.rows, route.tokens, route.width, split
            form, known = self._combines.find(tensors, settings)
            if known is not None:
                flight = known.again(x, topk_idx, topk_weights, route, out, split)
                self._turn ^= 1
                hook = _hook(link, functools.partial(route.calls.receive, flight)) if split else None
                return flight.made[Output.X], EventOverlap(), hook

        with self._scope(async_finish, split) as scope:
            rows = self._staged(x, handle) if zero_copy else x
            y = _arguments.expert_rows("x", rows, device, route.local_experts, route.rows)
            if overlap and y is not rows:
                raise ValueError(f"x has strides {list(rows.stride())}; with overlap, pass a contiguous one")
            ids = _arguments.ids(topk_idx, device, route.tokens)
            weights = _checks.weights("topk_weights", topk_weights, device, ids.shape, "[tokens, topk]")
            costs = _WaitCosts("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats, link)
            if out is not None:
                _arguments.typed("out", out, device, (route.tokens, y.shape[2]), "[tokens, hidden]", y.dtype)
                if not out.is_contiguous():
                    raise ValueError(f"out has strides {list(out.stride())}; pass a contiguous tensor")
            options: dict[str, Any] = {}
            if overlap and comp_signal is not None:
                options = _block_signals(y, comp_signal, block_m, threshold)
                options["num_sms"] = link.sms(at_least("num_sms", num_sms, 0))
            elif overlap:
                # Ferry's own choice of SMs leaves the rest to the experts.
                options["ready"] = _signals("src_signals", src_signals, device, len(y), "local experts")
                options["ready_value"] = _checks.integer(
                    "src_signal_expect_value", src_signal_expect_value, 32
                )
            result = route.calls.empty_rows(y, (route.tokens, y.shape[2]), y.dtype) if out is None else out

            receive: Callable[[], object]
            if recovery is not None:
                origin, masks = route.origin, recovery.masks
                if origin.ranges is None:
                    route.planned()  # It raises.
                ids = masks.apply(ids, origin.call.num_experts, masks.flags | origin.flags)
                repeats = not link.capturing()
                call = Combine(origin, y, ids, weights.clone(), result, costs.nanoseconds, options, repeats)
                recovery.send(call)
                receive = functools.partial(recovery.receive, call)
            else:
                flight = route.combining_choices(y, ids, weights, **options)
                flight.wait_ns, flight.made[Output.X] = costs.nanoseconds, result
                if split:
                    route.copy_rows_if_needed(flight)
                route.calls.start(flight, split)
                receive = functools.partial(route.calls.receive, flight) if split else lambda: None
                if form is not None and y is x and ids is topk_idx and weights is topk_weights:
                    self._combines.add(form, RehearsedCombine(flight))
            self._turn ^= 1

            def finish() -> None:
                receive()
                costs.add()

            if not split:
                finish()
            scope.keep(
                (rows, topk_idx, topk_weights, src_signals, comp_signal, result, costs.totals), (result,)
            )
        return result, scope.event, _hook(link, finish) if split else None

    @entry
    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """Where the experts write their rows, if the next low-latency call is a combine with `zero_copy`."""
        link, route = alive(self.runtime), Handle.check(handle, _KIND).route
        shape, buffers = (route.local_experts, route.rows, handle[3]), self._staging[self._turn]
        # The smaller ones stay, as graphs and callers may hold them.
        if not buffers or len(buffers[-1]) < math.prod(shape):
            with torch.inference_mode(False):
                buffers.append(torch.empty(math.prod(shape), dtype=torch.bfloat16, device=link.device))
        return buffers[-1][: math.prod(shape)].view(shape)

    @entry
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Only a barrier on the current stream, as the two modes leave nothing for each other to clean."""
        link, recovery = alive(self.runtime), self._recovery
        if recovery is None:
            link.barrier()
            return
        recovery.prepare()
        recovery.send(barrier := Barrier())
        recovery.receive(barrier)

    @entry
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._shrinking().update_mask(rank_to_mask, bool(mask))

    @entry
    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        self._shrinking().query_masks(mask_status)

    @entry
    def low_latency_clean_mask_buffer(self) -> None:
        self._shrinking().clean_masks()

    def _scope(self, asynchronous: bool, split: bool) -> Scope:
        if asynchronous and split:
            raise ValueError("async_finish and return_recv_hook are both True; choose one")
        return self._streams.scope(None, True) if asynchronous else Scope(None, [], False, False)

    def _shrinking(self) -> Recovery:
        alive(self.runtime)
        if self._recovery is None:
            raise ValueError("enable_shrink is False; construct the buffer with enable_shrink=True")
        return self._recovery

    def _staged(self, x: Any, handle: tuple[Any, ...]) -> torch.Tensor:
        if not self._staging[self._turn]:
            raise ValueError(
                "zero_copy is True; first write the rows to get_next_low_latency_combine_buffer(), with no "
                "other low-latency call between"
            )
        rows: torch.Tensor = self.get_next_low_latency_combine_buffer(handle)
        _checks.tensor("x", x, rows.device, rows.shape, "the combine buffer's shape")
        return rows


def _dispatch_repeatably(
    link: Link, recovery: Recovery, call: DispatchCall, wait_ns: MaybeTensor
) -> tuple[Flight, Route, Callable[[], object]]:
    """Queues the send half under `enable_shrink`. The last result is the receive half."""
    assert call.routing is not None
    recovery.prepare(link.fit_masked(call))
    flags = recovery.masks.flags.clone()
    ids = recovery.masks.apply(call.routing, call.num_experts, flags)
    repeatable = Dispatch(copied(call._replace(routing=None))._replace(routing=ids), flags, wait_ns)
    recovery.send(repeatable)
    flight = repeatable.outputs
    assert flight is not None
    route = Route.masked(flight)
    route.plan, route.origin = None, repeatable.origin

    def receive() -> None:
        recovery.receive(repeatable)
        repeatable.forget_outputs()

    return flight, route, receive


def _block_signals(y: torch.Tensor, signals: Any, block_m: Any, threshold: Any) -> dict[str, Any]:
    """The options of a combine that reads each block of rows once the GEMM has signalled it."""
    experts, rows, _ = y.shape
    block_rows = at_least("block_m", block_m, 1)
    count = experts * -(-rows // block_rows)
    return {
        "ready": _signals("comp_signal", signals, y.device, count, "local experts * blocks"),
        "ready_value": _checks.integer("threshold", threshold, 32),
        "ready_rows": block_rows,
    }


def _signals(name: str, value: Any, device: torch.device, count: int, meaning: str) -> torch.Tensor:
    """The first `count` of them, in place: a copy would be taken before they are set."""
    if isinstance(value, torch.Tensor):
        if not value.is_contiguous():
            raise ValueError(f"{name} has strides {list(value.stride())}; pass a contiguous tensor")
        value = value.view(-1)[:count]
    return _arguments.typed(name, value, device, (count,), f"[{meaning}]", *_SIGNAL_TYPES)
