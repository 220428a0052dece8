"""The low-latency mode of DeepEP 1's `Buffer`. By default its calls launch no kernel but Ferry's."""

import functools
from collections.abc import Callable
from typing import Any, Final

import torch

from ferry_ep import _checks
from ferry_ep._calls import Flight
from ferry_ep._native import Output
from ferry_ep._requests import DispatchCall

from . import _arguments
from ._arguments import MaybeTensor, Rows, at_least, entry
from ._gate import Gate
from ._handles import Handle
from ._layout import Stamp
from ._link import Link, alive, later
from ._masks import Masks
from ._rehearsals import Rehearsals, RehearsedCombine, RehearsedDispatch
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
        shape = (1,) * global_scale.dim() if isinstance(global_scale, torch.Tensor) else ()
        factor = _arguments.floats("x_global_scale", global_scale, device, shape, "a single value")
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


def _wait_costs(name: str, value: Any, link: Link) -> MaybeTensor:
    """Of a matrix, which upstream's documentation asks for, the first row is used."""
    if value is None:
        return None
    shape = (link.ranks,) * (2 if getattr(value, "ndim", 1) == 2 else 1)
    costs = _arguments.typed(name, value, link.device, shape, "[ranks]", torch.int64)
    if not costs.is_contiguous():
        raise ValueError(f"{name} has strides {list(costs.stride())}; pass a contiguous tensor")
    return costs


def _sms(link: Link, split: bool) -> int:
    """A receive half waits for no kernel that runs beside it, except for a relay's in a cluster."""
    return link.gpu_sms if link.share_sms == link.gpu_sms or (split and not link.across) else 0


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


def _handle(link: Link, flight: Flight, route: Route, topk_idx: torch.Tensor) -> Handle:
    local, rows, call = route.local_experts, route.rows, flight.call
    tokens = later(flight, Output.SOURCE_TOKENS, local, rows)
    ranges = later(flight, Output.SOURCE_RANGES, local, link.ranks, dtype=torch.int64)
    fields = tokens, ranges, rows // link.ranks, call.x.shape[1], call.num_experts
    return Handle.make(_KIND, route, fields, Stamp.of(topk_idx))


class LowLatencyMode:
    runtime: Link | None
    _streams: Streams
    _masks: Masks | None = None
    _gate: Gate | None = None
    _staging: MaybeTensor = None
    _staging_used = False

    def __init__(self) -> None:
        self._dispatches: Rehearsals[RehearsedDispatch] = Rehearsals()
        self._combines: Rehearsals[RehearsedCombine] = Rehearsals()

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
        link, form, split = alive(self.runtime), None, return_recv_hook
        tallies = cumulative_local_expert_recv_stats is not None or dispatch_wait_recv_cost_stats is not None
        if not (async_finish or use_nvfp4 or tallies or self._masks) and topk_weights is None:
            settings = num_max_dispatch_tokens_per_rank, num_experts, use_fp8, round_scale, use_ue8m0, split
            form, rehearsed = self._dispatches.find((x, topk_idx), settings)
            if rehearsed is not None:
                flight, route = rehearsed.again(x, topk_idx, split)
                made, handle = flight.made, _handle(link, flight, route, topk_idx)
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
            costs = _wait_costs("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats, link)
            if (masks := self._masks) is not None:
                ids = ids.masked_fill(masks.drops(ids, experts), -1)
            rows = link.ranks * most
            ue8m0 = use_ue8m0_for_sf if use_nvfp4 else use_ue8m0
            wire = _format(use_fp8, round_scale, ue8m0, use_nvfp4, x_global_scale, device)
            fields = (data, weights, None, ids, None, "masked", rows, local, ids.shape[1], 1, *wire)
            call = DispatchCall(*fields, False, _sms(link, split), num_experts=experts, sources=True)
            flight, route = (link.dispatch_masked if masks is None else masks.dispatch)(call, split, costs)
            if form is not None and RehearsedDispatch.can_follow(flight, x, topk_idx):
                self._dispatches.add(form, RehearsedDispatch(flight))
            made, handle = flight.made, _handle(link, flight, route, topk_idx)
            counts = made[Output.COUNTS]
            ranks = None if weights is None else counts.new_empty((local, rows))

            def finish() -> None:
                if split and masks is not None:
                    masks.receive_dispatch(flight, route)
                elif split:
                    route.receive(flight)
                if totals is not None:
                    totals.add_(counts)
                if ranks is not None:
                    _fill_source_ranks(ranks, handle[1])

            hook = _hook(link, finish) if split else None
            if hook is None:
                finish()
            inputs = (x, topk_idx, topk_weights, x_global_scale, totals, costs)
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
        *,
        overlap: bool = False,
        src_signals: MaybeTensor = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: MaybeTensor = None,
        comp_signal: MaybeTensor = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum, an event and a hook."""
        link, known = alive(self.runtime), Handle.check(handle, _KIND)
        route, device = known.route, link.device
        if use_logfmt and zero_copy:
            raise ValueError("use_logfmt and zero_copy are both True; choose one")
        form, split, unchanged = None, return_recv_hook, known.notes.fits(topk_idx)
        plain = not (async_finish or zero_copy or overlap or self._masks)
        if unchanged and plain and combine_wait_recv_cost_stats is None:
            tensors = (x, topk_weights) if out is None else (x, topk_weights, out)
            settings = route.local_experts, route.rows, route.tokens, route.width, split
            form, rehearsed = self._combines.find(tensors, settings)
            if rehearsed is not None:
                flight = rehearsed.again(x, topk_weights, route, out, split)
                hook = _hook(link, functools.partial(route.calls.receive, flight)) if split else None
                return flight.made[Output.X], EventOverlap(), hook

        with self._scope(async_finish, split) as scope:
            rows = self._staged(x) if zero_copy else x
            y = _arguments.expert_rows("x", rows, device, route.local_experts, route.rows)
            if overlap and y is not rows:
                raise ValueError(f"x has strides {list(rows.stride())}; with overlap, pass a contiguous one")
            ids = _arguments.ids(topk_idx, device, route.tokens, route.width)
            weights = _checks.weights("topk_weights", topk_weights, device, ids.shape, "[tokens, topk]")
            costs = _wait_costs("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats, link)
            if out is not None:
                _arguments.typed("out", out, device, (route.tokens, y.shape[2]), "[tokens, hidden]", y.dtype)
                if not out.is_contiguous():
                    raise ValueError(f"out has strides {list(out.stride())}; pass a contiguous tensor")
            if not unchanged:
                weights = weights.masked_fill(ids < 0, 0)
            if (masks := self._masks) is not None:
                weights = weights.masked_fill(masks.drops(ids, known[4]), 0)

            options: dict[str, Any] = {"num_sms": _sms(link, split)}
            if overlap and comp_signal is not None:
                self._await_blocks(y, comp_signal, packed_recv_count, block_m, threshold)
            elif overlap:
                # Ferry's own choice of SMs leaves the rest to the experts.
                options = {
                    "ready": _signals(
                        "src_signals", src_signals, device, route.local_experts, "local experts"
                    ),
                    "ready_value": _checks.integer("src_signal_expect_value", src_signal_expect_value, 32),
                }
            result = route.calls.empty_rows(y, (route.tokens, y.shape[2]), y.dtype) if out is None else out
            flights = []

            def start() -> None:
                flight = route.combining(y, weights, summation="once", rank_partials=True, **options)
                flight.wait_ns, flight.made[Output.X] = costs, result
                flights.append(route.calls.start(flight, split))

            def receive() -> None:
                route.calls.receive(flights[0])

            start() if masks is None else masks.combine(start, route, result)
            if form is not None and y is x and weights is topk_weights:
                self._combines.add(form, RehearsedCombine(flights[0]))
            self._staging_used = self._staging_used or zero_copy
            scope.keep(
                (rows, topk_idx, topk_weights, src_signals, comp_signal, packed_recv_count, result, costs),
                (result,),
            )
        finish = receive if masks is None else functools.partial(masks.combine, receive, route, result)
        return result, scope.event, _hook(link, finish) if split else None

    @entry
    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """Where the experts write their rows for the next combine with `zero_copy`."""
        link, known = alive(self.runtime), Handle.check(handle, _KIND)
        shape = (known.route.local_experts, known.route.rows, known[3])
        if self._staging is None or self._staging_used or self._staging.shape != shape:
            self._staging = None  # So that the allocator can reuse it.
            with torch.inference_mode(False):
                self._staging = torch.empty(shape, dtype=torch.bfloat16, device=link.device)
            self._staging_used = False
        return self._staging

    @entry
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Only a barrier on the current stream, as the two modes leave nothing for each other to clean."""
        link = alive(self.runtime)
        link.barrier() if self._masks is None else self._masks.step(link.barrier)

    @entry
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._shrinking().update(rank_to_mask, bool(mask))

    @entry
    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        self._shrinking().query(mask_status)

    @entry
    def low_latency_clean_mask_buffer(self) -> None:
        self._shrinking().clean()

    def _scope(self, asynchronous: bool, split: bool) -> Scope:
        if asynchronous and split:
            raise ValueError("async_finish and return_recv_hook are both True; choose one")
        return self._streams.scope(None, True) if asynchronous else Scope(None, [], False, False)

    def _shrinking(self) -> Masks:
        if self._masks is None:
            raise ValueError("enable_shrink is False; construct the buffer with enable_shrink=True")
        return self._masks

    def _staged(self, x: Any) -> torch.Tensor:
        if self._staging is None:
            raise ValueError(
                "zero_copy is True; first write the rows to get_next_low_latency_combine_buffer()"
            )
        _checks.tensor("x", x, self._staging.device, self._staging.shape, "the combine buffer's shape")
        return self._staging

    def _await_blocks(self, y: torch.Tensor, signals: Any, counts: Any, block_m: Any, threshold: Any) -> None:
        experts, rows, _ = y.shape
        block_rows = at_least("block_m", block_m, 1)
        blocks = -(-rows // block_rows)
        ready = _signals("comp_signal", signals, y.device, experts * blocks, "local experts * blocks")
        counts = _arguments.typed(
            "packed_recv_count", counts, y.device, (experts,), "[local experts]", torch.int32
        )
        value = _checks.integer("threshold", threshold, 32)
        if experts > 0:
            self._gate = self._gate or Gate()
            self._gate.wait(ready.view(experts, blocks), value, counts, block_rows)


def _signals(name: str, value: Any, device: torch.device, count: int, meaning: str) -> torch.Tensor:
    """The first `count` of them, in place: a copy would be taken before they are set."""
    if isinstance(value, torch.Tensor):
        if not value.is_contiguous():
            raise ValueError(f"{name} has strides {list(value.stride())}; pass a contiguous tensor")
        value = value.view(-1)[:count]
    return _arguments.typed(name, value, device, (count,), f"[{meaning}]", *_SIGNAL_TYPES)
