"""Handles that look like DeepEP's tuples, and that callers may take apart and put together again.

The fields that callers rarely read cost nothing until they are fetched. A fetched tensor refers to its route.
A copy of one does not, so one private field holds all of the route.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, Final

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ferry_ep import Route
from ferry_ep.backend import Backend, copy_route, restore_route

from ._captures import Capture
from .utils import EventHandle

# These read no element, so they need no fresh values.
_READ_NOTHING: Final = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "is_cuda", "ndim", "shape")]
    + [getattr(torch.Tensor, name) for name in ("__len__", "dim", "numel", "size", "stride")]
)
# Of every tuple with private fields, this one is a `route_field`.
_ROUTE_INDEX: Final = 2
LOW_LATENCY: Final = "Buffer.low_latency_dispatch"
_LOW_LATENCY_FIELDS: Final = 5
_KIND_BY_LENGTH: Final = {
    6: "Buffer.dispatch",
    10: "Buffer.dispatch",
    7: "HybridEPBuffer.dispatch",
    11: "HybridEPBuffer.dispatch_with_permute",
}


def attach(tensor: torch.Tensor, **values: object) -> torch.Tensor:
    """An alias of `tensor` whose storage holds `values`, so that its views and detached forms do too.

    That storage is a new object over the same memory. So `values` may refer to `tensor` and make no cycle.
    """
    storage = tensor.untyped_storage()[:]
    vars(storage).update(values)
    with torch.inference_mode(False):  # Autograd must be able to save it.
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def attached(value: object, name: str) -> Any:
    """What `attach` gave to `value` under this name, or None."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return getattr(value.untyped_storage(), name, None)


def _capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


class LazyField:
    """A view of a dispatch's output, which is made at its first use."""

    def __init__(self, make: Callable[[], torch.Tensor]) -> None:
        self._make = make
        self._value: torch.Tensor | None = None

    def __call__(self, source: object) -> torch.Tensor:
        """The tensor holds `source`, by which a handle that was taken apart finds its dispatch again."""
        if self._value is None:
            self._value = attach(self._make(), ferry_source=source)
        return self._value


class ComputedField(LazyField):
    """A field that kernels compute from a dispatch's outputs, on the stream current at its first use.

    If the dispatch is in a `capture`, any replay may change those outputs. The field is then computed again
    for each use, and once it has been fetched, after each of torch's replays. `compute` must not wait for the
    device, must return new memory of a fixed shape, and must tolerate outputs that hold junk, as they do
    before the first replay.
    """

    def __init__(
        self, compute: Callable[[], torch.Tensor], capture: Capture | None, after: EventHandle | None = None
    ) -> None:
        self._make, self._value, self._capture, self._after = compute, None, capture, after

    def __call__(self, source: object) -> torch.Tensor:
        if self._capture is not None:
            return self._refreshing(source)
        if self._value is not None:
            return self._value
        if _capturing():
            # These kernels run only in a replay, so their result is no use to a later, eager read.
            return attach(self._make(), ferry_source=source)
        if self._after is not None:
            self._after.current_stream_wait()
        with torch.inference_mode(False):  # Autograd must be able to save it.
            self._value = self._make()
        # It keeps its own storage, unlike an alias, so that an offload can free that with `resize_`.
        vars(self._value.untyped_storage()).update(ferry_source=source)
        return self._value

    def _refreshing(self, source: object) -> torch.Tensor:
        """Each fetch computes it too, for extensions that read a tensor without torch's Python functions."""
        if self._value is not None:
            attached(self._value, "ferry_refresh")()
            return self._value
        compute = self._make
        with torch.inference_mode(False):  # Or it could not be written outside that mode.
            values = compute()
            alias = attach(values, ferry_source=source, ferry_refresh=lambda: values.copy_(compute()))
            self._value = alias.as_subclass(Refreshing)
        self._follow_replays(attached(alias, "ferry_refresh"))
        return self._value

    def _follow_replays(self, refresh: Callable[[], object]) -> None:
        """For an extension that keeps the tensor. Fetched in its own capture, it is part of the graph."""
        if self._capture is not None and self._capture.has_ended:
            self._capture.after_replay.add(refresh)


class _RouteField(ComputedField):
    def __call__(self, source: object) -> torch.Tensor:
        if self._capture is None and _capturing():  # A graph can copy only the form that it makes itself.
            return attach(self._make(), ferry_source=source)
        return super().__call__(source)

    def _follow_replays(self, refresh: Callable[[], object]) -> None:
        """Only Ferry reads it, and it cannot be computed once its exchange is closed."""


class Refreshing(torch.Tensor):
    """A derived field, or a view of one, that is computed again before each torch function that takes it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function not in _READ_NOTHING:
                refreshes = {attached(each, "ferry_refresh") for each in tree_leaves((args, kwargs))}
                for refresh in refreshes - {None}:
                    refresh()
            result = function(*args, **(kwargs or {}))
            has_tensors = any(isinstance(each, torch.Tensor) for each in tree_leaves(result))
            return tree_map_only(torch.Tensor, _keep_refreshing, result) if has_tensors else result


def _keep_refreshing(result: torch.Tensor) -> torch.Tensor:
    """A view follows the field, and a copy keeps the values that it has."""
    is_view = attached(result, "ferry_refresh") is not None
    return result.as_subclass(Refreshing) if is_view and not isinstance(result, Refreshing) else result


def placeholder(device: torch.device, rows: int = 0) -> LazyField:
    """Stands for a field that only DeepEP's own kernels read. It has no elements."""
    return ComputedField(lambda: torch.empty((rows, 0), dtype=torch.int32, device=device), None)


def route_field(route: Route, capture: Capture | None, after: EventHandle | None = None) -> ComputedField:
    """The private field that makes a copy of a handle complete."""
    return _RouteField(lambda: copy_route(route, bool(capture) or route.backend.capturing()), capture, after)


def copy_of(field: Any, memo: dict[int, Any]) -> Any:
    """Torch's own deep copy would take all of a view's storage, and refuses a `Refreshing`."""
    return field.clone() if isinstance(field, torch.Tensor) else copy.deepcopy(field, memo)


class _Size(int):
    """A number in a low-latency handle. That has no private field, so its numbers lead to its route."""

    handle: "Handle"

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Size":
        return self


class Handle(tuple[Any, ...]):
    """Each `LazyField` becomes a tensor that holds the kind and the route, and not the handle itself.

    A function of the route stands for a `LazyField` too, and costs a decode call nothing.
    """

    route: Any  # A `Route`, or None if a low-latency handle was put together from copies.
    low_latency_route: (
        Route | None
    )  # The same, and only if it is of that kind. It spares a combine two tests.
    kind: str | None = None  # It stays None if a caller makes a `type(handle)` from fields.

    @classmethod
    def make(cls, kind: str, route: Route | None, fields: Iterable[Any]) -> "Handle":
        handle = cls(fields)
        handle.kind, handle.route = kind, route
        if kind == LOW_LATENCY:
            handle.low_latency_route = route
        return handle

    @classmethod
    def check(cls, value: Any, kind: str, backend: Backend | None = None) -> "Handle":
        """`value` is a handle, or a sequence of its fields. `kind` names the call that must have made it.

        With the buffer's `backend`, the fields may be copies that hold a `route_field`.
        """
        handle = value if isinstance(value, cls) and value.kind else cls._reassemble(value, kind, backend)
        if handle.kind != kind:
            raise ValueError(f"handle is from {handle.kind}; pass the one that {kind} returned")
        return handle

    @classmethod
    def _reassemble(cls, fields: Any, kind: str, backend: Backend | None) -> "Handle":
        name = type(fields).__name__
        if not isinstance(fields, (tuple, list)):
            raise ValueError(f"handle is a {name}; pass the one that {kind} returned")
        sources = [source for field in fields if (source := attached(field, "ferry_source"))]
        if not sources:
            return cls._from_copies(fields, kind, backend)
        made_by, route, length = sources[0]
        if any(source[1] is not route for source in sources):
            raise ValueError(f"handle is a {name} with fields of several dispatches; pass those of one")
        if len(fields) != length:
            raise ValueError(f"handle has {len(fields)} fields; pass all {length} that {made_by} returned")
        return cls.make(made_by, route, fields)

    @classmethod
    def _from_copies(cls, fields: Any, kind: str, backend: Backend | None) -> "Handle":
        original = next((each.handle for each in fields if isinstance(each, _Size)), None)
        if len(fields) == _LOW_LATENCY_FIELDS and (original or kind == LOW_LATENCY):
            if original and (original.route.backend.capturing() or all(map(_equal, fields, original))):
                return original
            return cls.make(LOW_LATENCY, None, fields)
        if backend is None or len(fields) not in _KIND_BY_LENGTH:
            raise ValueError(
                f"handle has {len(fields)} fields, and none is from {kind}; pass all that it returned, with "
                "only the tensors replaced by copies"
            )
        route = restore_route(f"handle[{_ROUTE_INDEX}]", fields[_ROUTE_INDEX], backend)
        return cls.make(_KIND_BY_LENGTH[len(fields)], route, fields)

    def _fetch(self, field: Any) -> Any:
        if isinstance(field, FunctionType):
            field = vars(self).setdefault(field.__name__, LazyField(functools.partial(field, self.route)))
        if isinstance(field, LazyField):
            return field((self.kind, self.route, len(self)))
        if isinstance(field, int) and self.kind == LOW_LATENCY and self.route is not None:
            field = _Size(field)
            field.handle = self
        return field

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[Any, ...]:
        return tuple(copy_of(each, memo) for each in self)

    def __copy__(self) -> "Handle":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.__deepcopy__({}),)

    def __getitem__(self, index: Any) -> Any:
        field = super().__getitem__(index)
        return tuple(map(self._fetch, field)) if isinstance(index, slice) else self._fetch(field)

    def __iter__(self) -> Iterator[Any]:
        return map(self._fetch, super().__iter__())

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*self, *other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*other, *self) if isinstance(other, tuple) else NotImplemented


def _equal(given: Any, field: Any) -> bool:
    if not isinstance(field, torch.Tensor):
        return bool(given == field)
    return isinstance(given, torch.Tensor) and torch.equal(given.to(field.device), field)
