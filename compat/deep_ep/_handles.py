"""Handles that look like DeepEP's tuples, and that callers may take apart and put together again."""

import functools
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from ferry_ep import Route

from ._fields import LazyField, attached


class Handle(tuple[Any, ...]):
    """Each `LazyField` becomes a tensor that holds the kind, route and details, and not the handle itself.

    A function of the route stands for a `LazyField` too, and costs a decode call nothing.
    """

    route: Route
    kind: str
    details: Any

    @classmethod
    def make(cls, kind: str, route: Route, fields: Iterable[Any], details: Any = None) -> "Handle":
        handle = cls(fields)
        handle.kind, handle.route, handle.details = kind, route, details
        return handle

    @classmethod
    def check(cls, value: Any, kind: str) -> "Handle":
        """`value` is a handle, or a sequence of its fields. `kind` names the call that must have made it."""
        handle = value if isinstance(value, cls) else cls._reassemble(value, kind)
        if handle.kind != kind:
            raise ValueError(f"handle is from {handle.kind}; pass the one that {kind} returned")
        return handle

    @classmethod
    def _reassemble(cls, fields: Any, kind: str) -> "Handle":
        name = type(fields).__name__
        if not isinstance(fields, (tuple, list)):
            raise ValueError(f"handle is a {name}; pass the one that {kind} returned")
        sources = [source for field in fields if (source := attached(field, "ferry_source"))]
        if not sources:
            raise ValueError(
                f"handle is a {name} with none of the tensors that {kind} returned; pass those, and not "
                "copies such as clone() or an offload to the host makes"
            )
        made_by, route, details, length = sources[0]
        if any(source[1] is not route for source in sources):
            raise ValueError(f"handle is a {name} with fields of several dispatches; pass those of one")
        if len(fields) != length:
            raise ValueError(f"handle has {len(fields)} fields; pass all {length} that {made_by} returned")
        return cls.make(made_by, route, fields, details)

    def _fetch(self, field: Any) -> Any:
        if isinstance(field, FunctionType):
            field = vars(self).setdefault(field.__name__, LazyField(functools.partial(field, self.route)))
        source = self.kind, self.route, self.details, len(self)
        return field(source) if isinstance(field, LazyField) else field

    def __getitem__(self, index: Any) -> Any:
        field = super().__getitem__(index)
        return tuple(map(self._fetch, field)) if isinstance(index, slice) else self._fetch(field)

    def __iter__(self) -> Iterator[Any]:
        return map(self._fetch, super().__iter__())

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*self, *other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*other, *self) if isinstance(other, tuple) else NotImplemented
