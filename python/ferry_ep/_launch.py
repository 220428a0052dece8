"""Queues a checked call: describes it to the library, allocates its outputs, and keeps its memory alive.

`Launch.start` and `PendingCall.receive` run in every layer of a decode step, mostly from cold caches. There
each further kind of torch operation costs the host about 20 us, so they use as few kinds as they can.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Final

import torch

from . import _handles, _native, _outputs
from ._errors import Error
from ._native import Output, Quantize, Summation, Type
from ._requests import LAYOUTS, ROUTING_KINDS, Call, CombineCall, Combined, DispatchCall
from ._results import Dispatched, Route, memory_of, plan_of

if TYPE_CHECKING:
    from ._backend import Backend

_TYPES: Final = {torch.bfloat16: Type.BFLOAT16, torch.float16: Type.FLOAT16, torch.float32: Type.FLOAT32}
_DENSE: Final = -1
_SEVERAL_STREAMS: Final = -1
_MAX_OPEN_CALLS: Final = 4
_REMEDY: Final = "To go on, call exclude with no ranks on all ranks"

# A dispatch lists its outputs by `Output`, with the arena in the place of the route. The arena is one
# allocation for the route and for the outputs that are rarely read: see python/native/calls.cpp.
_ARENA: Final = Output.ROUTE.value
_NUM_OUTPUTS: Final = len(Output)
RETURNED: Final = (Output.X, Output.SCALES, Output.WEIGHTS, Output.TOPK_IDX, Output.COUNTS, Output.OVERFLOW)
_X, _SCALES, _WEIGHTS, _TOPK_IDX, _COUNTS, _OVERFLOW = (what.value for what in RETURNED)
_SIZED_BY_GUESS: Final = (Output.WEIGHTS, Output.TOPK_IDX, Output.SOURCE_TOKENS, Output.SOURCE_COLUMNS)
_ALLOCATORS: Final = {
    Output.WEIGHTS: _outputs.empty_weights,
    Output.SCALES: _outputs.empty_scales,
    Output.TOPK_IDX: _outputs.empty_topk_idx,
}
# The outputs of a combine.
_OUT, _SCALARS, _SCRATCH, COPY_OF_Y = range(4)

# An output's index, shape, strides and type. Without strides it comes from `Backend.empty_rows`.
Allocation = tuple[int, tuple[int, ...], tuple[int, ...] | None, torch.dtype]
# An argument's name, tensor and storage, the addresses of those two, and its version if writes are watched.
Held = tuple[str, torch.Tensor, torch.UntypedStorage, int, int, int | None]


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


def _describe_dispatch(call: DispatchCall, dense: bool = False) -> _native.DispatchArgs:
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
    )


def with_copied_inputs(call: DispatchCall) -> DispatchCall:
    copies: dict[str, Any] = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name in ("x", "weights", "routing", "scales", "global_scale")
        if (tensor := getattr(call, name)) is not None
    }
    return call._replace(**copies)


def dispatched(outputs: list[Any], route: Route) -> Dispatched:
    x, counts, overflow = outputs[_X], outputs[_COUNTS], outputs[_OVERFLOW]
    return Dispatched(x, outputs[_SCALES], outputs[_WEIGHTS], outputs[_TOPK_IDX], counts, overflow, route)


class PendingCall:
    """One call and its memory, from its first half to its last."""

    __slots__ = ("call", "held", "launch", "memory", "native", "outputs", "result", "stream")
    native: _native.Call

    def __init__(self, launch: "Launch", call: Any) -> None:
        self.launch, self.call, self.stream = launch, call, launch.backend.stream()
        self.outputs: list[Any] = [None] * _NUM_OUTPUTS
        self.memory: list[tuple[Output | None, torch.Tensor]] = []  # Of a new route. None marks the arena.
        self.held: list[Held] = []
        # A `Dispatched` or a `Combined`. A combine and a new dispatch with a capacity have it from their send
        # half on, although only the receive half fills its tensors.
        self.result: Any = None

    def hold(self, watch: bool) -> torch.Tensor:
        """Keeps the arguments' storages until the receive half, in which a large batch travels.

        With `watch`, writing to an argument is an error until then. Returns the call's handle.
        """
        call = self.call
        # With `ready`, the experts write their rows and their signals while the call is open.
        watch = watch and getattr(call, "ready", None) is None
        for name, given in zip(call._fields, call):  # noqa: B905
            if isinstance(given, torch.Tensor):
                storage = given.untyped_storage()
                # An inference tensor counts no writes.
                version = given._version if watch and not given.is_inference() else None
                self.held.append((name, given, storage, given.data_ptr(), storage.data_ptr(), version))
        if (
            self.result is None
        ):  # Aliases keep their shapes for the allocator, which runs in the receive half.
            self.call = call._make(each.detach() if isinstance(each, torch.Tensor) else each for each in call)
        return _handles.wrap(self.native)

    def _check_unchanged(self) -> None:
        """Runs before the receive half, so that no peer gets what was changed."""
        for field, given, storage, address, storage_address, version in self.held:
            name = "topk_idx" if field == "routing" else field
            if storage.data_ptr() != storage_address and given.numel() > 0:
                raise Error(
                    f"the storage of {name} was resized between the halves of a call, so its values are "
                    f"gone; free it only after receive(). {_REMEDY}"
                )
            if version is None or given._version == version:
                continue
            # A slice also counts the writes to the rest of its base. A tensor that was only pointed at other
            # memory has left the old values as they were.
            if (given._base is None or given._base.nbytes == given.nbytes) and given.data_ptr() == address:
                raise Error(
                    f"{name} was written between the halves of a call, which could send the new values; "
                    f"write to it only after receive(), or pass a copy. {_REMEDY}"
                )

    def receive(self) -> Any:
        """Queues the receive half on the current stream, and returns the result."""
        backend = self.launch.backend
        if self.held:
            self._check_unchanged()
        stream = backend.stream()
        backend.native.receive(self.native, stream)
        del backend.unreceived[self.native]
        if stream != self.stream:
            route = self.call.route
            memory = [tensor for _, tensor in self.memory] if route._plan is None else memory_of(route)
            held = [
                torch.empty(0, dtype=torch.uint8, device=each[2].device).set_(each[2]) for each in self.held
            ]
            backend.keep_for_stream([*self.call, *self.outputs, *memory, *held])
            self.native.stream = _SEVERAL_STREAMS
        if self.result is None:
            self.result = self.launch.result_of(self)
        return self.result

    def __call__(self, what: Output, rows: int, size: int) -> int:
        """The library calls this for each output of a dispatch that has no memory yet."""
        call, backend = self.call, self.launch.backend
        if what in _ALLOCATORS:
            tensor = _ALLOCATORS[what](call, rows)
        elif what is Output.X:
            tensor = backend.empty_rows(call.x, *_outputs.x_form(call, rows))
        else:
            tensor = call.x.new_empty(size // 4, dtype=torch.int32)
            if what not in RETURNED:
                self.memory.append((what, tensor))
        if what is not Output.ROUTE:
            self.outputs[what] = tensor
        return tensor.data_ptr()


class Launch(ABC):
    """All of a call but its tensors and its route, so that it can start any call of the same form."""

    args: _native.DispatchArgs | _native.CombineArgs
    has_result_after_send = True
    copies_inputs = False
    arena_bytes = 0
    pending_type = PendingCall

    def __init__(self, backend: "Backend", split: bool) -> None:
        self.backend, self.split = backend, split
        self.allocations: list[Allocation] = []

    def start(self, call: Any) -> PendingCall:
        """Queues the send half if the launch is `split`, and otherwise the whole call."""
        backend = self.backend
        pending = self.pending_type(self, with_copied_inputs(call) if self.copies_inputs else call)
        outputs, stream, like, plan = pending.outputs, pending.stream, call[1], call.route._plan
        for index, shape, strides, dtype in self.allocations:
            if strides is None:
                outputs[index] = backend.empty_rows(like, shape, dtype)
            else:
                outputs[index] = like.new_empty_strided(shape, strides, dtype=dtype)
        if plan is not None:
            if type(plan) is not _native.Call and type(plan := plan_of(call.route)) is not _native.Call:
                raise ValueError("route is not from a dispatch of this exchange; pass one that it returned")
            if plan.stream != stream:
                backend.keep_for_stream(memory_of(call.route))
        pending.native = backend.native.start(
            self.args, pending.call, outputs, self.arena_bytes, plan, stream, pending, self.split
        )
        if self.split:
            backend.unreceived[pending.native] = pending
            if len(backend.unreceived) > _MAX_OPEN_CALLS:  # An exclusion has voided the oldest.
                del backend.unreceived[next(iter(backend.unreceived))]
        if self.has_result_after_send or not self.split:
            pending.result = self.result_of(pending)
        return pending

    @abstractmethod
    def result_of(self, pending: PendingCall) -> Any: ...

    def allocate_like(self, pending: PendingCall) -> None:
        """Makes later calls allocate the outputs that this one had, all with one kind of operation."""
        allocations: list[Allocation] = []
        for index, tensor in enumerate(pending.outputs):
            # Scales can have padding that their shape does not show. The library then asks for them.
            if tensor is not None and tensor.untyped_storage().nbytes() == tensor.nbytes:
                pooled = tensor.is_contiguous() and self.backend.pools(tensor.nbytes)
                allocations.append((index, tensor.shape, None if pooled else tensor.stride(), tensor.dtype))
        self.allocations = allocations

    def must_copy(self, call: Call) -> bool:
        """Whether the caller may change an input between the halves, and the receive half would read it."""
        if not self.split or call.max_tokens == 0:
            return False
        backend, plan = self.backend, plan_of(call.route)
        return backend.native.receive_reads_input(self.args, call, plan, backend.stream(), call.max_tokens)


class DispatchLaunch(Launch):
    def __init__(self, backend: "Backend", call: DispatchCall, split: bool) -> None:
        super().__init__(backend, split)
        self.args = _describe_dispatch(call)
        self.has_result_after_send = call.routing is not None and call.route.shape.rows is not None
        if self.must_copy(call):
            self.args, self.copies_inputs = _describe_dispatch(call, dense=True), True

    def result_of(self, pending: PendingCall) -> Dispatched:
        outputs, route = pending.outputs, pending.call.route
        if route._plan is None:
            if outputs[_ARENA] is not None:
                pending.memory.append((None, outputs[_ARENA]))
            pending.native.memory = pending.memory
            route = Route(pending.native, route.shape, route.backend)
            if route.shape.rows is None:
                route.shape = route.shape._replace(rows=(rows := len(outputs[_X])))
                for what in _SIZED_BY_GUESS:
                    if outputs[what] is not None:
                        outputs[what].resize_((rows, *outputs[what].shape[1:]))
        return dispatched(outputs, route)

    def allocate_like(self, pending: PendingCall) -> None:
        call = pending.call
        if call.route.shape.rows is None:
            return
        separate = RETURNED if call.needs_overflow else RETURNED[:-1]
        super().allocate_like(pending)
        self.allocations = [each for each in self.allocations if each[0] in separate]
        if call.routing is not None:
            self.arena_bytes = pending.native.arena_bytes_needed
            self.allocations.append((_ARENA, (self.arena_bytes // 4,), (1,), torch.int32))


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
        )
        if call.out is None:
            self.allocations.append((_OUT, (shape.tokens, y.shape[-1]), None, y.dtype))
        for index, needed in ((_SCALARS, call.scalars), (_SCRATCH, ids)):
            if needed is not None:
                per_entry = shape.tokens, shape.num_topk
                self.allocations.append((index, per_entry, (shape.num_topk, 1), torch.float32))
        if call.always_copy or self.must_copy(call):
            self.allocations.append((COPY_OF_Y, y.shape, None, y.dtype))

    def result_of(self, pending: PendingCall) -> Combined:
        out = pending.call.out
        return pending.outputs[_OUT] if out is None else out, pending.outputs[_SCALARS]
