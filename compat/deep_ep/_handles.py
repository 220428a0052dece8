"""Handles that look like DeepEP's tuples, and the sources of rows from which some of their fields follow."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ferry_ep._native import Output

from ._routes import Received, Route
from .utils import EventHandle


class Later:
    """A field that callers rarely read. It is computed at its first use, on the stream current then."""

    def __init__(self, compute: Callable[[], torch.Tensor], after: EventHandle | None = None) -> None:
        self._compute, self._after = compute, after
        self._value: torch.Tensor | None = None

    def __call__(self) -> torch.Tensor:
        if self._value is None:
            if self._after is not None:
                self._after.current_stream_wait()
            self._value = self._compute()
        return self._value


class Handle(tuple[Any, ...]):
    route: Route
    kind: str
    notes: Any

    @classmethod
    def make(cls, kind: str, route: Route, fields: Iterable[Any], notes: Any = None) -> "Handle":
        handle = cls(fields)
        handle.kind, handle.route, handle.notes = kind, route, notes
        return handle

    @classmethod
    def check(cls, value: Any, kind: str) -> "Handle":
        """`kind` names the call that must have made it."""
        if isinstance(value, cls) and value.kind == kind:
            return value
        what = f"from {value.kind}" if isinstance(value, cls) else f"a {type(value).__name__}"
        raise ValueError(f"handle is {what}; pass the very object that {kind} returned")

    def __getitem__(self, index: Any) -> Any:
        field = super().__getitem__(index)
        return tuple(map(_now, field)) if isinstance(index, slice) else _now(field)

    def __iter__(self) -> Iterator[Any]:
        return map(_now, super().__iter__())


def _now(field: Any) -> Any:
    return field() if isinstance(field, Later) else field


class Origins(NamedTuple):
    """For each row of the expert layout that holds a token."""

    row: torch.Tensor
    expert: torch.Tensor
    rank: torch.Tensor
    token: torch.Tensor
    column: torch.Tensor


class Sources(NamedTuple):
    ranges: torch.Tensor
    tokens: torch.Tensor
    columns: torch.Tensor
    ranks: int

    @classmethod
    def of(cls, got: Received, ranks: int) -> "Sources":
        ranges = got.output(Output.SOURCE_RANGES)
        return cls(ranges, got.output(Output.SOURCE_TOKENS), got.output(Output.SOURCE_COLUMNS), ranks)

    def origins(self) -> Origins:
        """Waits for the device."""
        counts, firsts = self.ranges.view(-1, 2).long().unbind(1)
        run = torch.repeat_interleave(counts)
        row = torch.arange(len(run), device=run.device) + (firsts - counts.cumsum(0) + counts)[run]
        return Origins(
            row, run // self.ranks, run % self.ranks, self.tokens[row].long(), self.columns[row].long()
        )
