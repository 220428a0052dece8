"""Low-latency calls that can be made again after a failure, from copies of their inputs."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from ferry_ep._calls import Calls, Flight
from ferry_ep._native import Output
from ferry_ep._requests import DispatchCall

from ._link import Link
from ._routes import Route

_ROW_OUTPUTS = (Output.X, Output.SCALES, Output.WEIGHTS, Output.COUNTS, Output.SOURCE_TOKENS)


@dataclasses.dataclass(eq=False)
class Membership:
    """Where calls go, from one regrouping to the next. A route serves only the one that it was made in."""

    link: Link
    calls: Calls
    alone: Link | None = (
        None  # In its place, for a rank that the others have excluded: it keeps its own experts.
    )
    idle: bool = False  # This rank has masked itself, and has no experts at all.

    def ids(self, ids: torch.Tensor, experts: int) -> torch.Tensor:
        if self.alone is None:
            return ids
        local = self.link.local_experts(experts)
        return (ids - local.start).where((ids >= local.start) & (ids < local.stop), -1)

    def dispatch(self, call: DispatchCall, split: bool, wait_ns: torch.Tensor | None = None) -> Flight:
        assert call.routing is not None
        if self.alone is None:
            flight = Flight(self.calls, call)
            flight.wait_ns = wait_ns
        else:
            ids = self.ids(call.routing, call.num_experts)
            flight = Flight(self.alone.first, call._replace(routing=ids, num_experts=call.local_experts))
        return flight.calls.start(flight, split)

    def ranges(self, flight: Flight) -> torch.Tensor:
        """[local experts, ranks, 2]: how many rows each rank gave each expert, and the first of them."""
        ranges = flight.made[Output.SOURCE_RANGES].view(flight.call.local_experts, -1, 2)
        if self.alone is None:
            return ranges
        after = ranges.flip(2)  # The later ranks have no rows, from the end of this rank's.
        later = self.link.ranks - 1 - self.link.rank
        return torch.cat(
            [ranges.new_zeros(len(ranges), self.link.rank, 2), ranges, after.expand(-1, later, 2)], 1
        )


class Repeatable(ABC):
    """The first `receive` that succeeds fills the outputs. Later ones only serve the peers."""

    index = 0  # Among the calls of all ranks.
    done = False
    waits_for_experts = False  # Whether its send half does, so that the host must not wait for that.

    @abstractmethod
    def send(self, members: Membership) -> None: ...

    def sent(self) -> None:  # noqa: B027
        """The send half has succeeded."""

    @abstractmethod
    def receive(self, members: Membership) -> None: ...

    def received(self, members: Membership) -> None:
        """The receive half has succeeded."""
        self.done = True


class Barrier(Repeatable):
    def send(self, members: Membership) -> None:
        if members.alone is None and not members.idle:
            members.link.barrier()

    def receive(self, members: Membership) -> None:
        pass


class _Plan(NamedTuple):
    members: Membership
    route: Route
    ranges: torch.Tensor


@dataclasses.dataclass(eq=False)
class Origin:
    """What a handle keeps of its dispatch, so that its combine works after a regrouping."""

    call: DispatchCall  # With the masked ids, and rows that stand in for the real ones.
    flags: torch.Tensor  # The masks at that time.
    ranges: torch.Tensor | None = None  # Of the rows that the caller got, once it has.
    plan: _Plan | None = None

    def note(self, members: Membership, flight: Flight) -> None:
        self.plan = _Plan(members, Route.masked(flight), members.ranges(flight))

    def route_for(self, members: Membership, y: torch.Tensor) -> tuple[Route, torch.Tensor]:
        """A route of this membership, and the rows of `y` where that has them. All ranks renew it alike."""
        if self.plan is None or self.plan.members is not members:
            self.note(members, members.dispatch(self.call, False))
        assert self.plan is not None
        assert self.ranges is not None
        if self.plan.ranges is self.ranges:
            return self.plan.route, y
        counts, firsts = self.plan.ranges.long().unbind(2)
        rows = torch.arange(y.shape[1], device=y.device).repeat(len(y), 1)
        sources = torch.searchsorted(firsts + counts, rows, right=True).clamp_(max=counts.shape[1] - 1)
        old_rows = (rows + (self.ranges[..., 1] - firsts).gather(1, sources)).clamp_(0, y.shape[1] - 1)
        return self.plan.route, y.gather(1, old_rows[..., None].expand_as(y))


class Dispatch(Repeatable):
    def __init__(self, call: DispatchCall, flags: torch.Tensor, wait_ns: torch.Tensor | None) -> None:
        """`call` has tensors of its own."""
        self._call, self._wait_ns = call, wait_ns
        self._flight: Flight | None = None
        self.outputs: Flight | None = None  # The first attempt, whose tensors the caller gets.
        rows = call.x.new_empty((len(call.x), 4), dtype=torch.float32)
        small = call._replace(x=rows, weights=None, quantize=None, global_scale=None, scale_layout="row")
        self.origin = Origin(small, flags)

    def send(self, members: Membership) -> None:
        if self.outputs is None and (members.idle or members.alone is not None):
            self.outputs = members.link.dispatch_nothing(self._call)
        if members.idle:
            return
        self._flight = members.dispatch(self._call, True, None if self.done else self._wait_ns)
        self.outputs = self.outputs or (None if self.done else self._flight)

    def receive(self, members: Membership) -> None:
        if not members.idle:
            assert self._flight is not None
            self._flight.calls.receive(self._flight)

    def received(self, members: Membership) -> None:
        flight, self._flight = self._flight, None
        if not members.idle:
            assert flight is not None
            self.origin.note(members, flight)
        if self.done:
            return
        assert self.outputs is not None
        made, ranges = self.outputs.made, self.outputs.made[Output.SOURCE_RANGES]
        if members.idle:
            made[Output.COUNTS].zero_()
            self.origin.ranges = ranges.zero_().view(self._call.local_experts, -1, 2)
        else:
            assert flight is not None
            assert self.origin.plan is not None
            self.origin.ranges = self.origin.plan.ranges
            if flight is not self.outputs:
                ranges.copy_(self.origin.ranges.flatten())
                for what in made.keys() & _ROW_OUTPUTS:
                    made[what].untyped_storage().copy_(flight.made[what].untyped_storage())
        self.done = True

    def forget_outputs(self) -> None:
        """They are the caller's to keep or free."""
        self.outputs = None


class Combine(Repeatable):
    def __init__(
        self,
        origin: Origin,
        y: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
        wait_ns: torch.Tensor | None,
        options: dict[str, Any],
        keeps_rows: bool,
    ) -> None:
        """`ids` and `weights` are its own. With `keeps_rows` it also keeps a copy of the rows of `y`."""
        self._origin, self._y, self._ids, self._weights = origin, y, ids, weights
        self._out: torch.Tensor | None = out
        self._wait_ns, self._options, self._keeps_rows = wait_ns, options, keeps_rows
        self._flight: Flight | None = None
        self._copy: torch.Tensor | None = None
        self.waits_for_experts = "ready" in options

    def send(self, members: Membership) -> None:
        self._copy = None
        if members.idle:
            return
        route, y = self._origin.route_for(members, self._y)
        ids = members.ids(self._ids, self._origin.call.num_experts)
        flight = self._flight = route.combining_choices(y, ids, self._weights, **self._options)
        if self._out is not None:
            flight.made[Output.X] = self._out
            flight.wait_ns = self._wait_ns if members.alone is None else None
        # Rows that had to be moved are a copy already.
        if y is self._y:
            route.copy_rows_if_needed(flight, always=self._keeps_rows)
        self._copy = flight.copy if flight.copies_always else None
        if y is not self._y and self._keeps_rows:
            self._copy = self._y.clone()
        route.calls.send(flight)

    def sent(self) -> None:
        if self._copy is not None:
            self._y, self._keeps_rows = self._copy, False
            self._options = {name: value for name, value in self._options.items() if name == "num_sms"}
            self.waits_for_experts = False

    def receive(self, members: Membership) -> None:
        if not members.idle:
            assert self._flight is not None
            self._flight.calls.receive(self._flight)
        elif self._out is not None:
            self._out.zero_()

    def received(self, members: Membership) -> None:
        self.sent()
        self._flight = self._out = self._copy = None
        self.done = True
