"""The low-latency mode of DeepEP 1's `Buffer`. By default its calls launch no kernel but Ferry's."""

import functools
import math
from collections.abc import Callable
from typing import Any, Final, NoReturn

import torch

from ferry_ep import Recovery, Route
from ferry_ep.backend import (
    Backend,
    CombineCall,
    DispatchCall,
    LaunchCache,
    checks,
    new_route,
    sources_of,
)

from . import _arguments, _calls
from ._arguments import MaybeTensor, as_argument_error, at_least, public_call
from ._captures import current_capture
from ._handles import LOW_LATENCY, Handle
from ._low_latency_copies import fill_source_ranks, move_rows, sizes_in
from ._streams import StreamBuffer, StreamScope
from .utils import EventOverlap

_KIND: Final = LOW_LATENCY
Hook = Callable[[], None]
_CombineResults = tuple[torch.Tensor, EventOverlap, Hook | None]


class _Supply(list[Any]):
    """New objects for the results of later calls: see python/native/deep_ep_results.hpp.

    From cold caches, making one takes as long as making a batch.
    """

    __slots__ = ("_make",)

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def refill(self) -> Any:
        """Adds a batch, and returns one more."""
        self.extend(self._make() for _ in range(15))
        return self._make()


_EVENTS: Final = _Supply(EventOverlap)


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


class _WaitCosts:
    """Ferry counts nanoseconds, and DeepEP the GPU's cycles. Of a matrix, which DeepEP's documentation
    asks for, the first row is used.
    """

    def __init__(self, name: str, value: Any, backend: Backend) -> None:
        self.totals = self.nanoseconds = None
        self._cycles_per_ns = backend.info.cycles_per_ns
        if value is not None:
            shape = (backend.ranks,) * (2 if getattr(value, "ndim", 1) == 2 else 1)
            costs = checks.tensor(name, value, backend.device, shape, "[ranks]", torch.int64)
            self.totals = costs if len(shape) == 1 else costs[0]
            self.nanoseconds = costs.new_zeros(backend.ranks)

    def add(self) -> None:
        if self.totals is not None and self.nanoseconds is not None:
            self.totals.add_((self.nanoseconds.double() * self._cycles_per_ns).long())


@public_call
def _run_on(stream: tuple[int, int, int] | None, receive: Callable[[], object]) -> None:
    if stream is None or stream == torch._C._cuda_getCurrentStream(stream[1]):
        receive()
        return
    with torch.cuda.stream(
        torch.cuda.Stream(stream_id=stream[0], device_index=stream[1], device_type=stream[2])
    ):
        receive()


def make_hook(backend: Backend, receive: Callable[[], object]) -> Hook:
    """It runs `receive` on the stream that is current now. `torch.cuda.current_stream` is slow."""
    stream = torch._C._cuda_getCurrentStream(backend.device.index) if backend.on_gpu else None
    return functools.partial(_run_on, stream, receive)


def _raise_argument_error(error: ValueError) -> NoReturn:
    raise as_argument_error(error) from None


def _source_tokens(route: Route) -> Any:
    return sources_of(route)[1].view(route.shape.local_experts, route.shape.rows)


def _source_ranges(route: Route) -> Any:
    return sources_of(route)[2].view(torch.int64).view(route.shape.local_experts, -1)


@functools.lru_cache(64)
def _handles_with(fields: tuple[Any, ...]) -> _Supply:
    def make() -> tuple[EventOverlap, Handle, Route]:
        blank = Route(None, None)  # type: ignore[arg-type]
        return EventOverlap(), Handle.make(_KIND, blank, fields), blank

    return _Supply(make)


def handle_fields(max_tokens: int, hidden: int, experts: int) -> tuple[Any, ...]:
    return _source_tokens, _source_ranges, max_tokens, hidden, experts


class _Unmasking:
    """Runs before each replay. In DeepEP an unmasked rank takes part in the very next one."""

    def __init__(self) -> None:
        self.pending: Recovery | None = None

    def __call__(self) -> None:
        recovery, self.pending = self.pending, None
        if recovery is not None:
            with torch.no_grad():
                recovery.apply_unmasking()


class LowLatencyMode(StreamBuffer):
    _recovery: Recovery | None

    def _reset_low_latency(self) -> None:
        self._dispatches, self._combines = LaunchCache(), LaunchCache()
        # Python calls these faster than it would look up the methods.
        self._known_dispatch = self._dispatches.start_for_deep_ep
        self._known_combine = self._combines.start_for_deep_ep
        self._checked_calls = 0
        # As in DeepEP, calls take two buffers for `zero_copy` in turn. Each list ends with its largest.
        self._staging: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        self._unmasking = _Unmasking()

    @property
    def _turn(self) -> int:
        return (self._checked_calls + self._dispatches.started() + self._combines.started()) % 2

    # A call of a known form runs no torch operation that autograd would see. So these two do without
    # `public_call`, which would be a tenth of their time on the host. All else that they do is native.
    # Their `settings` also hold the options that no known form has, so those need no test here.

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
        tensors = x, None, topk_idx
        settings = (
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            use_fp8,
            round_scale,
            use_ue8m0,
            async_finish,
            return_recv_hook,
            use_nvfp4,
            topk_weights,
        )
        try:
            results: tuple[Any, ...] | None = self._known_dispatch(settings, tensors, None)
        except ValueError as error:
            raise as_argument_error(error) from None
        if results is None:
            return self._check_and_dispatch(settings, tensors, x_global_scale, use_ue8m0_for_sf)
        return results

    @public_call
    def _check_and_dispatch(
        self,
        settings: tuple[Any, ...],
        tensors: tuple[Any, ...],
        x_global_scale: MaybeTensor,
        use_ue8m0_for_sf: bool,
    ) -> tuple[Any, ...]:
        (
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            use_fp8,
            round_scale,
            use_ue8m0,
            async_finish,
            split,
            use_nvfp4,
            topk_weights,
        ) = settings
        (x, _, topk_idx), recovery = tensors, self._recovery
        backend = self._backend
        experts = at_least("num_experts", num_experts, 1)
        device, local = backend.device, len(_calls.experts_here(backend, experts))
        with self._low_latency_scope(async_finish, split) as scope:
            data = _arguments.matrix("x", x, device)
            tokens = data.shape[0]
            name = "num_max_dispatch_tokens_per_rank"
            max_tokens = _arguments.max_tokens_for(name, num_max_dispatch_tokens_per_rank, tokens)
            ids = _arguments.ids(topk_idx, device, tokens)
            weights = _arguments.floats("topk_weights", topk_weights, device, ids.shape, "[tokens, topk]")
            totals = _arguments.expert_totals(cumulative_local_expert_recv_stats, device, local)
            costs = _WaitCosts("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats, backend)
            rows = backend.ranks * max_tokens
            # DeepEP's branches spell this flag in two ways.
            ue8m0 = use_ue8m0 or (use_nvfp4 and use_ue8m0_for_sf)
            quantize, global_scale, scale_layout = _format(
                use_fp8, round_scale, ue8m0, use_nvfp4, x_global_scale, device
            )
            if quantize is not None and data.dtype not in checks.SUMMABLE:
                raise ValueError(
                    f"x has dtype {data.dtype}, which cannot be quantised; pass bfloat16, float16 or "
                    "float32, or turn use_fp8 and use_nvfp4 off"
                )
            call = DispatchCall(
                new_route(ids, experts, local, "masked", rows, backend),
                data,
                weights,
                ids,
                global_scale=global_scale,
                wait_ns=costs.nanoseconds,
                quantize=quantize,
                scale_layout=scale_layout,
                sources=True,
                agreed=f"{name}={max_tokens}",
                needs_overflow=False,
                max_tokens=max_tokens,  # As in DeepEP, the send half is the last to read the arguments.
            )
            fields = handle_fields(max_tokens, data.shape[1], experts)
            receive: Callable[[], object]
            if recovery is not None:
                got, receive = recovery.send_dispatch(call)
                if capture := current_capture(backend):
                    capture.before_replay.add(self._unmasking)
            else:
                pending = backend.start(call, split)
                got, receive = pending.result, pending.receive if split else lambda: None
                optional = totals, costs.totals, weights
                if not (async_finish or use_nvfp4) and all(each is None for each in optional):
                    pending.launch.supply = _handles_with(fields)
                    pending.launch.raise_from_hook = _raise_argument_error
                    self._dispatches.add(settings, tensors, call, pending)
            self._checked_calls += 1
            handle, counts = Handle.make(_KIND, got.route, fields), got.counts
            ranks = None if weights is None else counts.new_empty((local, rows))

            def finish() -> None:
                receive()
                costs.add()
                if totals is not None:
                    totals.add_(counts)
                if ranks is not None:
                    fill_source_ranks(ranks, handle[1])

            if not split:
                finish()
            inputs = (x, topk_idx, topk_weights, x_global_scale, totals, costs.totals)
            scope.keep(inputs, (ranks, _calls.tensors_of(got)))

        extras = () if weights is None else (got.weights, ranks)
        received = _calls.rows_of(got)
        if use_nvfp4:  # DeepEP puts the experts' dimension last.
            scales = received[1].view(torch.int8) if ue8m0 else received[1]
            received = received[0].permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)
        return received, counts, *extras, handle, scope.event, make_hook(backend, finish) if split else None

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
        try:
            if use_logfmt and zero_copy:
                raise ValueError("use_logfmt and zero_copy are both True; choose one")
            try:
                route = handle.low_latency_route  # type: ignore[attr-defined]
            except AttributeError:
                route = None
            if route is None and (route := Handle.check(handle, _KIND).route) is None:
                x, route = self._route_again(x, topk_idx, handle, zero_copy, overlap)
                zero_copy = False
            tensors = x, topk_weights, topk_idx, out
            settings = (
                route.shape,
                route.backend.id,
                zero_copy,
                async_finish,
                return_recv_hook,
                combine_wait_recv_cost_stats,
                overlap,
            )
            results: _CombineResults | None = self._known_combine(settings, tensors, route)
        except ValueError as error:
            raise as_argument_error(error) from None
        if results is None:
            return self._check_and_combine(
                settings,
                tensors,
                handle,
                route,
                src_signals,
                src_signal_expect_value,
                comp_signal,
                block_m,
                threshold,
                num_sms,
            )
        return results

    @public_call
    def _check_and_combine(
        self,
        settings: tuple[Any, ...],
        tensors: tuple[Any, ...],
        handle: tuple[Any, ...],
        route: Route,
        src_signals: MaybeTensor,
        src_signal_expect_value: int,
        comp_signal: MaybeTensor,
        block_m: int,
        threshold: int,
        num_sms: int,
    ) -> _CombineResults:
        _, _, zero_copy, async_finish, split, combine_wait_recv_cost_stats, overlap = settings
        (x, topk_weights, topk_idx, out), recovery = tensors, self._recovery
        backend = self._backend
        device = backend.device
        with self._low_latency_scope(async_finish, split) as scope:
            rows = self._staged(x, handle) if zero_copy else x
            y = _arguments.expert_rows("x", rows, device, route.shape.local_experts, route.shape.rows)
            if overlap and y is not rows:
                raise ValueError(f"x has strides {list(rows.stride())}; with overlap, pass a contiguous one")
            ids = _arguments.ids(topk_idx, device, route.shape.tokens)
            weights = checks.weights("topk_weights", topk_weights, device, ids.shape, "[tokens, topk]")
            costs = _WaitCosts("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats, backend)
            if out is not None:
                checks.tensor(
                    "out", out, device, (route.shape.tokens, y.shape[2]), "[tokens, hidden]", y.dtype
                )
                if not out.is_contiguous():
                    raise ValueError(f"out has strides {list(out.stride())}; pass a contiguous tensor")
            # As in DeepEP, the send half is the last to read the rows.
            options: dict[str, Any] = {"max_tokens": route.shape.rows // backend.ranks}
            if overlap and comp_signal is not None:  # Each block of rows has a signal.
                options["ready_rows"] = block_rows = at_least("block_m", block_m, 1)
                blocks = len(y) * -(-y.shape[1] // block_rows)
                options["ready"] = _signals("comp_signal", comp_signal, y, blocks, "local experts * blocks")
                options["ready_value"] = checks.integer("threshold", threshold, 32)
                options["num_sms"] = self._sms(at_least("num_sms", num_sms, 0))
            elif overlap:  # Ferry's own choice of SMs leaves the rest to the experts.
                name = "src_signal_expect_value"
                options["ready"] = _signals("src_signals", src_signals, y, len(y), "local experts")
                options["ready_value"] = checks.integer(name, src_signal_expect_value, 32)
            options["wait_ns"] = costs.nanoseconds
            call = CombineCall(route, y, weights, ids, out, summation="once", rank_partials=True, **options)

            receive: Callable[[], object]
            if recovery is not None:
                result, receive = recovery.send_combine(call)
            else:
                pending = route.backend.start(call, split)
                result, receive = pending.result[0], pending.receive if split else lambda: None
                if (
                    not (async_finish or zero_copy or overlap)
                    and costs.totals is None
                    and route.backend is backend
                ):
                    pending.launch.supply = _EVENTS
                    pending.launch.raise_from_hook = _raise_argument_error
                    self._combines.add(settings, tensors, call, pending)
            self._checked_calls += 1

            def finish() -> None:
                receive()
                costs.add()

            if not split:
                finish()
            scope.keep(
                (rows, topk_idx, topk_weights, src_signals, comp_signal, result, costs.totals), (result,)
            )
        return result, scope.event, make_hook(backend, finish) if split else None

    @public_call
    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """Where the experts write their rows, if the next low-latency call is a combine with `zero_copy`."""
        backend, route, buffers = self._backend, Handle.check(handle, _KIND).route, self._staging[self._turn]
        shape = (
            (route.shape.local_experts, route.shape.rows, handle[3]) if route else sizes_in(handle, backend)
        )
        # The smaller ones stay, as graphs and callers may hold them.
        if not buffers or len(buffers[-1]) < math.prod(shape):
            with torch.inference_mode(False):
                try:
                    buffer = backend.allocate(2 * math.prod(shape)).view(torch.bfloat16)
                except ValueError:  # The direct pool has no room.
                    buffer = torch.empty(math.prod(shape), dtype=torch.bfloat16, device=backend.device)
                buffers.append(buffer)
        return buffers[-1][: math.prod(shape)].view(shape)

    @public_call
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Only a barrier on the current stream, as the two modes leave nothing for each other to clean."""
        backend = self._backend
        (self._recovery or backend).barrier()

    @public_call
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._shrinking().update_mask(
            checks.rank("rank_to_mask", rank_to_mask, self._backend.ranks), bool(mask)
        )
        if not mask:
            self._unmasking.pending = self._recovery

    @public_call
    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        self._shrinking().query_masks(mask_status)

    @public_call
    def low_latency_clean_mask_buffer(self) -> None:
        self._shrinking().clear_masks()
        self._unmasking.pending = self._recovery

    def _low_latency_scope(self, asynchronous: bool, split: bool) -> StreamScope:
        if asynchronous and split:
            raise ValueError("async_finish and return_recv_hook are both True; choose one")
        return self._scope(None, True) if asynchronous else StreamScope()

    def _shrinking(self) -> Recovery:
        _ = self._backend  # It raises if the buffer was destroyed.
        if self._recovery is None:
            raise ValueError("enable_shrink is False; construct the buffer with enable_shrink=True")
        return self._recovery

    @public_call
    def _route_again(
        self, x: Any, topk_idx: Any, handle: tuple[Any, ...], zero_copy: bool, overlap: bool
    ) -> tuple[torch.Tensor, Route]:
        """Collective, for a handle without a route. Returns the rows and the route to combine."""
        if overlap:
            raise ValueError(
                "handle is a copy, whose rows cannot wait for signals; pass the original with overlap"
            )
        backend = self._backend
        rows = self._staged(x, handle) if zero_copy else x
        y = _arguments.expert_rows("x", rows, backend.device, *sizes_in(handle, backend)[:2])
        ids = _arguments.ids(topk_idx, backend.device)
        new = self.low_latency_dispatch(y.new_zeros(len(ids), 8), ids, handle[2], handle[4], use_fp8=False)[2]
        self._checked_calls += 1  # The caller made no dispatch, so this undoes its turn.
        return move_rows(y, handle, new), new.route

    def _staged(self, x: Any, handle: tuple[Any, ...]) -> torch.Tensor:
        if not self._staging[self._turn]:
            raise ValueError(
                "zero_copy is True; first write the rows to get_next_low_latency_combine_buffer(), with no "
                "other low-latency call between"
            )
        rows: torch.Tensor = self.get_next_low_latency_combine_buffer(handle)
        checks.tensor("x", x, rows.device, rows.shape, "the combine buffer's shape")
        return rows


def _signals(name: str, value: Any, y: torch.Tensor, count: int, meaning: str) -> torch.Tensor:
    """The first `count` of them, in place: a copy would be taken before they are set."""
    if isinstance(value, torch.Tensor):
        if not value.is_contiguous():
            raise ValueError(f"{name} has strides {list(value.stride())}; pass a contiguous tensor")
        value = value.view(-1)[:count]
    return checks.tensor(name, value, y.device, (count,), f"[{meaning}]", torch.int32, torch.uint32)
