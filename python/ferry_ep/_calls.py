"""Dispatch and combine on checked tensors, without autograd."""

from dataclasses import dataclass, field
from typing import Final

import torch

from . import _native
from ._errors import Error
from ._native import Layout, Output, RoutingKind, Type

_TYPES: Final = {torch.bfloat16: Type.BFLOAT16, torch.float16: Type.FLOAT16, torch.float32: Type.FLOAT32}
ROUTING_KINDS: Final = {
    torch.int32: RoutingKind.INT32,
    torch.int64: RoutingKind.INT64,
    torch.bool: RoutingKind.MAP,
}
_CACHED_BYTES: Final = 4 << 20


@dataclass(frozen=True)
class Request:
    """What a new dispatch is asked for."""

    routing: torch.Tensor
    layout: Layout
    align: int
    capacity: int | None


@dataclass(eq=False, repr=False)
class Route:
    """Where one dispatch put its rows. Opaque; it can be used any number of times."""

    _routing_shape: tuple[int, ...]
    _cells: tuple[int, ...]  # The shape of one output row's ids and weights.
    _stream: int
    _memory: list[torch.Tensor] = field(default_factory=list)
    _rows: int = field(init=False)
    _plan: _native.Route = field(init=False)
    _counts: torch.Tensor = field(init=False)
    _overflow: torch.Tensor = field(init=False)
    _topk_idx: torch.Tensor | None = field(init=False)


@dataclass(eq=False)
class Dispatched:
    """The rows that came to this rank's experts."""

    x: torch.Tensor
    scales: torch.Tensor | None
    weights: torch.Tensor | None
    """FP32: [rows] by expert; shaped like `topk_idx` by rank, and 0 where that is -1."""
    topk_idx: torch.Tensor | None
    """By rank only: local expert ids, or -1."""
    counts: torch.Tensor
    """int32: the unpadded rows of each local expert."""
    overflow: torch.Tensor
    """int32: how many rows `capacity` dropped."""
    route: Route


def _adjacent_columns(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _describe(matrix: torch.Tensor) -> tuple[int, int, int, Type, int]:
    """A type that cannot be summed travels as bytes."""
    rows, columns = matrix.shape
    kind = _TYPES.get(matrix.dtype, Type.BYTE)
    size = matrix.element_size()
    return (
        matrix.data_ptr(),
        rows,
        columns * size if kind is Type.BYTE else columns,
        kind,
        matrix.stride(0) * size,
    )


class Calls:
    def __init__(
        self, native: _native.Exchange, device: torch.device, num_experts: int, local_experts: int
    ) -> None:
        self._native: _native.Exchange | None = native
        self._device = device
        self._num_experts = num_experts
        self._local_experts = local_experts

    @property
    def native(self) -> _native.Exchange:
        if self._native is None:
            raise Error("the exchange is closed; make a new one")
        return self._native

    def detach(self) -> _native.Exchange | None:
        native, self._native = self._native, None
        return native

    def dispatch(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        weights: torch.Tensor | None,
        how: Request | Route,
        zero_unused: bool,
    ) -> Dispatched:
        x = _adjacent_columns(x)
        scales = None if scales is None else _adjacent_columns(scales)
        stream = self._stream(how)
        if isinstance(how, Route):
            route, plan, routing = how, how._plan, None
            layout, align, capacity, ids_dtype = Layout.EXPERT, 1, None, torch.int32
        else:
            kind = ROUTING_KINDS[how.routing.dtype]
            width = how.routing.shape[1]
            columns = self._local_experts if kind is RoutingKind.MAP else width
            route = Route(tuple(how.routing.shape), () if how.layout is Layout.EXPERT else (columns,), stream)
            plan, routing = None, (how.routing.data_ptr(), kind, width, self._num_experts)
            layout, align, capacity = how.layout, how.align, how.capacity
            ids_dtype = torch.int64 if kind is RoutingKind.INT64 else torch.int32

        # The shape after the rows, and the type. Worked out first, as the GPU idles during `allocate`.
        per_row = {
            Output.X: (x.shape[1:], x.dtype),
            Output.WEIGHTS: (route._cells, torch.float32),
            Output.TOPK_IDX: (route._cells, ids_dtype),
        }
        if scales is not None:
            per_row[Output.SCALES] = (scales.shape[1:], scales.dtype)
        made: dict[Output, torch.Tensor] = {}
        device = self._device

        def allocate(what: Output, rows: int, size: int) -> int:
            if what is Output.X and device.type == "cpu":
                tensor = self._rows_on_cpu(rows, x.shape[1], x.dtype)
            elif what in per_row:
                shape, dtype = per_row[what]
                tensor = torch.empty((rows, *shape), dtype=dtype, device=device)
            else:
                tensor = torch.empty(size // 4, dtype=torch.int32, device=device)
                if what is Output.ROUTE:
                    route._memory.append(tensor)
            made[what] = tensor
            return tensor.data_ptr()

        plan = self.native.dispatch(
            _describe(x),
            None if scales is None else _describe(scales),
            routing,
            None if weights is None else weights.data_ptr(),
            layout,
            align,
            capacity,
            plan,
            zero_unused,
            stream,
            allocate,
        )
        if route is not how:
            route._plan, route._rows, route._topk_idx = plan, len(made[Output.X]), made.get(Output.TOPK_IDX)
            for guessed in (made.get(Output.WEIGHTS), route._topk_idx):
                if guessed is not None:
                    guessed.resize_((route._rows, *route._cells))
            route._counts, route._overflow = made[Output.COUNTS], made[Output.OVERFLOW]
        return Dispatched(
            made[Output.X],
            made.get(Output.SCALES),
            made.get(Output.WEIGHTS),
            route._topk_idx,
            route._counts,
            route._overflow,
            route,
        )

    def combine(
        self, y: torch.Tensor, route: Route, weights: torch.Tensor | None, scalars: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`scalars`, shaped like a dispatch's weights, come back shaped like its routing."""
        y = _adjacent_columns(y)
        if self._device.type == "cpu":
            out = self._rows_on_cpu(route._routing_shape[0], y.shape[1], y.dtype)
        else:
            out = torch.empty((route._routing_shape[0], y.shape[1]), dtype=y.dtype, device=self._device)
        returned = addresses = None
        if scalars is not None:
            scalars = scalars.contiguous()
            returned = torch.empty(route._routing_shape, dtype=torch.float32, device=self._device)
            addresses = (scalars.data_ptr(), returned.data_ptr())
        factors = 0 if weights is None else weights.data_ptr()
        self.native.combine(
            _describe(y), route._plan, out.data_ptr(), factors, addresses, self._stream(route)
        )
        return out, returned

    def _rows_on_cpu(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """Torch caches no CPU memory, so a large output comes from the library, which does."""
        size = rows * columns * dtype.itemsize
        if size < _CACHED_BYTES:
            return torch.empty((rows, columns), dtype=dtype, device="cpu")
        # Not a view of the bytes, which autograd would not let anyone change in place.
        storage = self.native.allocate_on_cpu(size).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, (rows, columns), (columns, 1))

    def _stream(self, how: Request | Route) -> int:
        """The current stream, for which a route's memory is then kept from reuse."""
        if self._device.type == "cpu":
            return 0
        stream = torch.cuda.current_stream(self._device)
        handle: int = stream.cuda_stream
        if isinstance(how, Route) and how._stream != handle:
            for tensor in how._memory:
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        return handle
