"""Prepares the launch of a checked call: describes it to the library, and says what to allocate for it.

python/native/launch.cpp starts and receives the calls. It comes back here for what is rare.
"""

import math
from typing import TYPE_CHECKING, Any, Final, NoReturn

import torch

from . import _native, _outputs
from ._native import Output, PendingCall, Quantize, Summation, Type
from ._requests import LAYOUTS, ROUTING_KINDS, Call, CombineCall, DispatchCall
from ._results import Route, RouteShape, memory_of

if TYPE_CHECKING:
    from ._backend import Backend

_TYPES: Final = {torch.bfloat16: Type.BFLOAT16, torch.float16: Type.FLOAT16, torch.float32: Type.FLOAT32}
_DENSE: Final = -1

# A dispatch lists its outputs by `Output`, with the arena in the place of the route. The arena is one
# allocation for the route and for the outputs that are rarely read: see python/native/launch.hpp.
_ARENA: Final = Output.ROUTE.value
RETURNED: Final = (Output.X, Output.SCALES, Output.WEIGHTS, Output.TOPK_IDX, Output.COUNTS, Output.OVERFLOW)
_SIZED_BY_GUESS: Final = (Output.WEIGHTS, Output.TOPK_IDX, Output.SOURCE_TOKENS, Output.SOURCE_COLUMNS)
_ALLOCATORS: Final = {
    Output.WEIGHTS: _outputs.empty_weights,
    Output.SCALES: _outputs.empty_scales,
    Output.TOPK_IDX: _outputs.empty_topk_idx,
}
# The outputs of a combine.
_OUT, _SCALARS, _SCRATCH, COPY_OF_Y = range(4)


def _describe(matrix: torch.Tensor, dense: bool = False) -> tuple[int, int, Type, int]:
    """Its rows, columns, type and stride. A type that cannot be summed travels as bytes."""
    *outer, rows, columns = matrix.shape
    stride = matrix.stride(-2)
    if outer:
        rows, stride = outer[0] * rows, matrix.stride(0) if rows == 1 else stride
    size = matrix.element_size()
    kind = _TYPES.get(matrix.dtype)
    if kind is None:
        kind, columns = Type.BYTE, columns * size
    return rows, columns, kind, _DENSE if dense else stride * size


def describe_dispatch(call: DispatchCall, dense: bool = False) -> _native.DispatchArgs:
    shape, routing = call.route.shape, call.routing
    # The library sees only bytes in a type that it cannot sum, so the ranks compare such types by name.
    agreed = call.agreed
    if call.scales is not None:
        agreed = f"the dtype of scales={call.scales.dtype};{agreed}"
    if call.x.dtype not in _TYPES:
        agreed = f"the dtype of x={call.x.dtype};{agreed}"
    return _native.DispatchArgs(
        _describe(call.x, dense),
        None if call.scales is None else _describe(call.scales, dense),
        None if routing is None else (ROUTING_KINDS[routing.dtype], shape.num_topk, shape.num_experts),
        LAYOUTS[shape.layout],
        call.align,
        None if routing is None else shape.rows,
        Quantize[(call.quantize or "none").upper()],
        _outputs.SCALE_LAYOUTS[call.scale_layout],
        call.zero_unused,
        call.sources,
        call.num_sms,
        call.drop,
        call.counted,
        agreed,
        call.flag,
        0 if call.dropped is None else call.dropped.shape[1],
        call.auxiliary,
    )


def with_copied_inputs(call: DispatchCall) -> DispatchCall:
    copies: dict[str, Any] = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name in ("x", "weights", "routing", "scales", "global_scale")
        if (tensor := getattr(call, name)) is not None
    }
    return call._replace(**copies)


class Launch(_native.PreparedLaunch):
    """All of a call but its tensors and its route, so that it can start any call of the same form."""

    def __init__(self, backend: "Backend", split: bool) -> None:
        super().__init__(backend.launcher, split)
        self.backend, self.empty_rows = backend, backend.empty_rows

    def raise_from_hook(self, error: ValueError) -> NoReturn:
        """Runs if a `PendingCall` is called as a hook, and fails so. An interface may set its own."""
        raise error

    def allocate_like(self, pending: PendingCall) -> None:
        """Makes later calls allocate ahead the outputs that the library asked this one for."""

    def allocate_rows_ahead(self, index: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Makes each call allocate this output as `Backend.empty_rows` would."""
        strides = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
        pooled = self.backend.pools(math.prod(shape) * dtype.itemsize)
        self.allocate_ahead(index, tuple(shape), None if pooled else strides, dtype)

    def must_copy(self, call: Call) -> bool:
        """Whether the caller may change an input between the halves, and the receive half would read it."""
        return self.split and call.max_tokens != 0 and self.receive_reads_input(call, call.max_tokens)

    def keep_route(self, route: Route) -> None:
        """Runs before a call on another stream than its route's."""
        self.backend.keep_for_stream(memory_of(route))

    def keep_call(self, pending: PendingCall, storages: list[torch.UntypedStorage]) -> None:
        """Runs after a receive half on another stream than its send half's."""
        route = pending.call.route
        memory = [tensor for _, tensor in pending.memory] if route._plan is None else memory_of(route)
        held = [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in storages]
        self.backend.keep_for_stream([*pending.call, *pending.outputs, *memory, *held])


class DispatchLaunch(Launch):
    with_copied_inputs = staticmethod(with_copied_inputs)

    def __init__(self, backend: "Backend", call: DispatchCall, split: bool) -> None:
        super().__init__(backend, split)
        self.args = describe_dispatch(call)
        self.waits_on_host = call.route.shape.rows is None
        self.has_result_after_send = call.routing is not None and not self.waits_on_host
        if self.must_copy(call):
            self.args, self.copies_inputs = describe_dispatch(call, dense=True), True

    @staticmethod
    def with_aliased_inputs(call: Any) -> Any:
        return call._make(each.detach() if isinstance(each, torch.Tensor) else each for each in call)

    def allocate(self, call: DispatchCall, what: Output, rows: int, size: int) -> torch.Tensor:
        """The library asks for each output that has no memory yet."""
        if what in _ALLOCATORS:
            return _ALLOCATORS[what](call, rows)
        if what is Output.X:
            return self.backend.empty_rows(call.x, *_outputs.x_form(call, rows))
        return call.x.new_empty(size // 4, dtype=torch.int32)

    @staticmethod
    def fit_to_rows(shape: RouteShape, outputs: list[Any]) -> RouteShape:
        """After a host wait, cuts the outputs that were sized by a guess, and returns the route's shape."""
        rows = len(outputs[Output.X])
        for what in _SIZED_BY_GUESS:
            if outputs[what] is not None:
                outputs[what].resize_((rows, *outputs[what].shape[1:]))
        return shape._replace(rows=rows)

    def allocate_like(self, pending: PendingCall) -> None:
        if self.waits_on_host:
            return
        call, outputs = pending.call, pending.outputs
        for what in RETURNED if call.needs_overflow else RETURNED[:-1]:
            if call.out is not None and what in (Output.X, Output.SCALES):
                continue
            # Scales can have padding that their shape does not show. The library then asks for them.
            if (tensor := outputs[what]) is not None and tensor.untyped_storage().nbytes() == tensor.nbytes:
                pooled = tensor.is_contiguous() and self.backend.pools(tensor.nbytes)
                strides = None if pooled else tensor.stride()
                self.allocate_ahead(what, tuple(tensor.shape), strides, tensor.dtype)
        if call.routing is not None:
            self.arena_bytes = pending.started.arena_bytes_needed
            self.allocate_ahead(_ARENA, (self.arena_bytes // 4,), (1,), torch.int32)


class CombineLaunch(Launch):
    def __init__(self, backend: "Backend", call: CombineCall, split: bool) -> None:
        super().__init__(backend, split)
        y, shape, ids = call.y, call.route.shape, call.topk_idx
        self.args = _native.CombineArgs(
            _describe(y),
            None if ids is None else (ROUTING_KINDS[ids.dtype], ids.shape[1], 0),
            None if call.scalars is None else call.sum_scalars,
            None if call.ready is None else (call.ready_value, call.ready_rows),
            call.rank_partials,
            call.num_sms,
            Summation[call.summation.upper()],
            call.flag,
            call.always_copy,
            Quantize[(call.quantize or "none").upper()],
            call.terms,
        )
        if call.out is None:
            self.allocate_rows_ahead(_OUT, (shape.tokens * max(call.terms, 1), y.shape[-1]), y.dtype)
        for index, needed in ((_SCALARS, call.scalars), (_SCRATCH, ids)):
            if needed is not None:
                per_entry = shape.tokens, shape.num_topk
                self.allocate_ahead(index, per_entry, (shape.num_topk, 1), torch.float32)
        if call.always_copy or self.must_copy(call):
            self.allocate_rows_ahead(COPY_OF_Y, y.shape, y.dtype)
