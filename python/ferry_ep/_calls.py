"""Checked calls on real tensors, without autograd."""

import atexit
import math
import sys
import weakref
from dataclasses import dataclass
from typing import Any, Final

import torch

from . import _handles, _inputs, _native, _outputs
from ._errors import Error
from ._native import Output, Quantize, Type
from ._requests import LAYOUTS, ROUTING_KINDS, SUMMATIONS, CombineCall, Combined, DispatchCall, Outputs

_TYPES: Final = {torch.bfloat16: Type.BFLOAT16, torch.float16: Type.FLOAT16, torch.float32: Type.FLOAT32}
_CACHED_BYTES: Final = 4 << 20
_SEVERAL_STREAMS: Final = -1
_MOST_OPEN: Final = 4
_EMPTY: Final = {
    Output.WEIGHTS: _outputs.empty_weights,
    Output.SCALES: _outputs.empty_scales,
    Output.TOPK_IDX: _outputs.empty_topk_idx,
}
_GUESSED: Final = (Output.WEIGHTS, Output.TOPK_IDX, Output.SOURCE_TOKENS, Output.SOURCE_COLUMNS)
_RETURNED: Final = (Output.X, Output.WEIGHTS, Output.SCALES, Output.TOPK_IDX, Output.COUNTS, Output.OVERFLOW)


@dataclass(slots=True)
class _Plan:
    """What the handle in a `Route` stands for."""

    native: _native.Route
    memory: list[torch.Tensor]
    stream: int  # That `memory` was allocated on.


def _describe(matrix: torch.Tensor) -> tuple[int, int, int, Type, int]:
    """A type that cannot be summed travels as bytes."""
    *outer, rows, columns = matrix.shape
    stride = matrix.stride(-2)
    if outer:
        rows, stride = outer[0] * rows, matrix.stride(0) if rows == 1 else stride
    size = matrix.element_size()
    kind = _TYPES.get(matrix.dtype)
    if kind is None:
        kind, columns = Type.BYTE, columns * size
    return matrix.data_ptr(), rows, columns, kind, stride * size


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _agreed(call: DispatchCall) -> str:
    """The library sees only bytes in a type that it cannot sum."""
    agreed = call.agreed
    if call.scales is not None:
        agreed = f"the dtype of scales={call.scales.dtype};{agreed}"
    return agreed if call.x.dtype in _TYPES else f"the dtype of x={call.x.dtype};{agreed}"


class Flight:
    """One call and its memory, from its first half to its last."""

    __slots__ = (
        "args",
        "block",
        "call",
        "calls",
        "copies_always",
        "copy",
        "inputs",
        "made",
        "memory",
        "pending",
        "plan",
        "scratch",
        "stream",
        "unexpected",
        "wait_ns",
    )
    pending: _native.PendingDispatch | _native.PendingCombine

    def __init__(self, calls: "Calls", call: DispatchCall | CombineCall) -> None:
        self.calls: Calls = calls
        self.call: Any = call
        self.args: _native.DispatchArgs | _native.CombineArgs | None = None  # As the library takes `call`.
        self.stream = calls.stream()
        self.made: dict[Output, torch.Tensor] = {}
        self.memory: list[torch.Tensor] = []  # Of the route.
        self.plan: torch.Tensor | None = None  # Of a new route, once its dispatch is queued in full.
        self.block: _native.Block | None = None  # In `memory`.
        self.wait_ns: torch.Tensor | None = None
        self.inputs: list[_inputs.Input] = []  # Those to check between the halves.
        self.unexpected = False  # See `Dispatched` in the C++ API.
        # Of a combine: see `Choices` and `Copy` in the C++ API.
        self.scratch: torch.Tensor | None = None
        self.copy: torch.Tensor | None = None
        self.copies_always = False

    def use(self, handle: torch.Tensor) -> _native.Route:
        plan: _Plan = _handles.unwrap(handle)
        self.memory = plan.memory
        if plan.stream != self.stream:
            self.calls.keep_for_stream(plan.memory)
        return plan.native

    def take(self, got: _native.Dispatched | None) -> None:
        """Ends the call, with what the library returned."""
        if got is None or self.call.plan is not None:
            return
        self.plan = _handles.wrap(_Plan(got.route, self.memory, self.stream))
        if self.call.capacity is None:
            self.unexpected = got.unexpected
            for guessed in map(self.made.get, _GUESSED):
                if guessed is not None:
                    guessed.resize_((self.made[Output.X].shape[0], *guessed.shape[1:]))

    def __call__(self, what: Output, rows: int, size: int) -> int:
        """The allocator of a dispatch."""
        if what in _EMPTY:
            tensor = _EMPTY[what](self.call, rows)
        elif what is Output.X:
            tensor = self.calls.empty_rows(self.call.x, *_outputs.x_form(self.call, rows))
        else:
            tensor = self.call.x.new_empty(size // 4, dtype=torch.int32)
            if what is Output.ROUTE:
                self.memory.append(tensor)
        self.made[what] = tensor
        return tensor.data_ptr()


class Calls:
    def __init__(self, native: _native.Exchange, device: torch.device) -> None:
        self._native: _native.Exchange | None = native
        self._device, self._held_bytes = device, 0
        self._cuda_index = -1 if device.type == "cpu" else device.index
        # The library uses their memory and allocators even if the caller drops them.
        self._unreceived: dict[Flight, None] = {}
        _OPEN.add(self)

    @property
    def native(self) -> _native.Exchange:
        if self._native is None:
            raise Error("the exchange is closed; make a new one")
        return self._native

    def abandon(self) -> None:
        if self._native is not None:
            self._native.abandon()

    def held_bytes(self) -> int:
        """Once it is closed, what it held last."""
        if self._native is not None:
            self._held_bytes = self._native.window_bytes()
        return self._held_bytes

    def status(self) -> torch.Tensor:
        return self.native.status(self._cuda_index).view(torch.int32)

    def close(self) -> None:
        self.held_bytes()
        native, self._native = self._native, None
        try:
            if native is not None:
                native.finish()
        finally:
            self._unreceived.clear()

    def send_dispatch(self, call: DispatchCall, watch: bool = False) -> torch.Tensor:
        return self._send_held(*_inputs.hold(call), watch)

    def dispatch(self, call: DispatchCall, sent: torch.Tensor | None) -> Outputs:
        flight = self._finish(call, sent)
        return Outputs._make((*map(flight.made.get, _RETURNED), flight.plan))

    def send_combine(self, call: CombineCall, watch: bool = False) -> torch.Tensor:
        return self._send_held(*_inputs.hold(call), watch)

    def combine(self, call: CombineCall, sent: torch.Tensor | None) -> Combined:
        made = self._finish(call, sent).made
        return made[Output.X], made.get(Output.WEIGHTS)

    def run(self, flight: Flight) -> Flight:
        flight.take(self.native.run(flight.args or self._args(flight)))
        return flight

    def start(self, flight: Flight, split: bool) -> Flight:
        """The send half if `split`, or else the whole call."""
        return self.send(flight) if split else self.run(flight)

    def send(self, flight: Flight) -> Flight:
        flight.pending = self.native.send(flight.args or self._args(flight))
        self._unreceived[flight] = None
        if len(self._unreceived) > _MOST_OPEN:  # An exclusion has voided the oldest.
            del self._unreceived[next(iter(self._unreceived))]
        return flight

    def reads_late(self, flight: Flight, most_tokens: int) -> bool:
        """Whether the receive half may read the call's rows, if no rank has more than `most_tokens`."""
        return self.native.reads_late(flight.args or self._args(flight), most_tokens)

    def receive(self, flight: Flight) -> Flight:
        stream = self.stream()
        got = self.native.receive(flight.pending, stream)
        if stream != flight.stream:
            extras = flight.wait_ns, flight.scratch, flight.copy
            self.keep_for_stream([*flight.call, *flight.made.values(), *flight.memory, *extras])
            flight.stream = _SEVERAL_STREAMS
        del self._unreceived[flight]
        flight.take(got)
        return flight

    def allocate(self, size: int) -> torch.Tensor:
        """Bytes of the direct pool."""
        native = self.native
        if size == 0:
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        return native.allocate(size, self._cuda_index, self.stream())

    def empty_rows(self, like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Torch caches no CPU memory, so a large output comes from the library, which does."""
        if self._cuda_index >= 0 or (size := math.prod(shape) * dtype.itemsize) < _CACHED_BYTES:
            # As for the other outputs: from cold caches, each further kind of allocation costs 20 us.
            return like.new_empty(shape, dtype=dtype)
        # Not a view of the bytes, which autograd would not let anyone change in place.
        storage = self.native.allocate_on_cpu(size).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)

    def stream(self) -> int:
        """The current one. `torch.cuda.current_stream` takes several microseconds."""
        return 0 if self._cuda_index < 0 else torch._C._cuda_getCurrentRawStream(self._cuda_index)

    def keep_for_stream(self, values: list[Any]) -> None:
        """Keeps the GPU tensors among them from reuse until the current stream has done with them."""
        stream = torch.cuda.current_stream(self._device)
        for value in values:
            if isinstance(value, torch.Tensor) and value.is_cuda:
                value.record_stream(stream)

    def _finish(self, call: DispatchCall | CombineCall, sent: torch.Tensor | None) -> Flight:
        if sent is None:
            return self.run(Flight(self, call))
        flight: Flight = _handles.unwrap(sent)
        _inputs.check(flight.inputs)
        return self.receive(flight)

    def _send_held(
        self, call: DispatchCall | CombineCall, inputs: list[_inputs.Input], watch: bool
    ) -> torch.Tensor:
        flight = Flight(self, call)
        flight.inputs = inputs if watch else []
        return _handles.wrap(self.send(flight))

    def _args(self, flight: Flight) -> _native.DispatchArgs | _native.CombineArgs:
        if isinstance(flight.call, DispatchCall):
            flight.args = self._dispatch_args(flight, flight.call)
        else:
            flight.args = self._combine_args(flight, flight.call)
        return flight.args

    def _dispatch_args(self, flight: Flight, call: DispatchCall) -> _native.DispatchArgs:
        routing = call.routing
        how: _native.Route | tuple[int, _native.RoutingKind, int, int, _native.Layout, int, int | None]
        if routing is None:
            assert call.plan is not None
            how = flight.use(call.plan)
        else:
            how = (
                routing.data_ptr(),
                ROUTING_KINDS[routing.dtype],
                routing.shape[1],
                call.num_experts,
                LAYOUTS[call.layout],
                call.align,
                call.capacity,
            )
        return _native.DispatchArgs(
            _describe(call.x),
            None if call.scales is None else _describe(call.scales),
            Quantize.NONE if call.quantize is None else _outputs.FORMATS[call.quantize].native,
            _address(call.global_scale),
            _outputs.SCALE_LAYOUTS[call.scale_layout],
            how,
            None if call.weights is None else call.weights.data_ptr(),
            call.zero_unused,
            call.sources,
            _address(flight.wait_ns),
            call.num_sms,
            flight.stream,
            call.drop,
            call.counted,
            _agreed(call),
            _address(call.expected_ranks),
            flight,
            flight.block,
        )

    def _combine_args(self, flight: Flight, call: CombineCall) -> _native.CombineArgs:
        if Output.X not in flight.made:
            flight.made[Output.X] = self.empty_rows(call.y, (call.tokens, call.y.shape[-1]), call.y.dtype)
        once, scalars = call.summation == "once", None
        if call.scalars is not None:
            returned = flight.made[Output.WEIGHTS] = call.scalars.new_empty((call.tokens, call.width))
            scalars = (call.scalars.data_ptr(), returned.data_ptr(), call.sum_scalars)
        choices = None
        if (ids := call.topk_idx) is not None:
            flight.scratch = call.y.new_empty((call.tokens, call.width), dtype=torch.float32)
            choices = (ids.data_ptr(), ROUTING_KINDS[ids.dtype], ids.shape[1], flight.scratch.data_ptr())
        return _native.CombineArgs(
            _describe(call.y),
            flight.use(call.plan),
            flight.made[Output.X].data_ptr(),
            0 if once else _address(call.weights),
            scalars,
            None if call.ready is None else (call.ready.data_ptr(), call.ready_value, call.ready_rows),
            call.rank_partials,
            call.num_sms,
            SUMMATIONS[call.summation],
            _address(call.weights) if once else 0,
            (_address(call.bias), _address(call.second_bias)),
            _address(flight.wait_ns),
            flight.stream,
            choices,
            None if flight.copy is None else (flight.copy.data_ptr(), flight.copies_always),
            call.flag,
        )


_OPEN: Final[weakref.WeakSet[Calls]] = weakref.WeakSet()


@atexit.register
def _abandon_after_a_crash() -> None:
    """Or the process would outlive its traceback for as long as a queued call waits for a peer."""
    if hasattr(sys, "last_value"):
        for calls in _OPEN:
            calls.abandon()
