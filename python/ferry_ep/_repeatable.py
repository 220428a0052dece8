"""The calls of a `Recovery`, which can be made again after a failure from copies of their inputs."""

import dataclasses
from typing import Any, Final, NamedTuple

import torch

from ._backend import Backend
from ._launch import COPY_OF_Y, RETURNED, DispatchLaunch
from ._native import Output, PendingCall
from ._ownership import experts_per_rank, local_experts
from ._requests import CombineCall, DispatchCall
from ._results import Route, sources_of

_COPIED_OUTPUTS: Final = (*RETURNED, Output.SOURCE_TOKENS)


def without_ranks(ids: torch.Tensor, route: Route, flags: torch.Tensor) -> torch.Tensor:
    """A copy of `ids` with -1 for the experts of the ranks in `flags`. An id out of range stays.

    If the route has replicas, the ids are slots. A replica counts as its expert, wherever it is.
    """
    per_rank, experts = experts_per_rank(route.shape.num_experts, len(flags)), ids
    if route.replicas is not None:
        table, per_rank = route.replicas.slot_experts.flatten(), len(route.replicas.expert_rows)
        experts = table[ids.clamp(0, len(table) - 1)]
    owners = experts // per_rank
    known = owners.clamp(0, len(flags) - 1)
    return ids.masked_fill(flags[known] & (owners == known), -1)


@dataclasses.dataclass(eq=False)
class Membership:
    """Where calls go, from one regrouping to the next. A route serves only the one that it was made in."""

    backend: Backend
    # A rank that the others have excluded keeps its own experts, through an exchange of this rank alone.
    alone: Backend | None = None
    idle: bool = False  # This rank has masked itself, and has no experts at all.

    @property
    def in_group(self) -> bool:
        return self.alone is None and not self.idle

    def ids(self, ids: torch.Tensor, num_experts: int) -> torch.Tensor:
        if self.alone is None:
            return ids
        local = local_experts(num_experts, self.backend.ranks, self.backend.rank)
        return (ids - local.start).where((ids >= local.start) & (ids < local.stop), -1)

    def dispatch(self, call: DispatchCall, split: bool) -> PendingCall:
        if self.alone is None:
            return self.backend.start(call, split)
        assert call.routing is not None
        shape = call.route.shape
        route = Route(None, shape._replace(num_experts=shape.local_experts))
        ids = self.ids(call.routing, shape.num_experts)
        return self.alone.start(call._replace(route=route, routing=ids, wait_ns=None), split)

    def ranges(self, route: Route) -> torch.Tensor:
        """[local experts, ranks, 2]: how many rows each rank gave each expert, and the first of them."""
        ranges: torch.Tensor = sources_of(route)[2].view(route.shape.local_experts, -1, 2)
        if self.alone is None:
            return ranges
        rank, ranks = self.backend.rank, self.backend.ranks
        # The higher ranks have no rows, and start where this rank's rows end.
        higher = ranges.flip(2).expand(-1, ranks - 1 - rank, 2)
        return torch.cat([ranges.new_zeros(len(ranges), rank, 2), ranges, higher], 1)


class Repeatable:
    """The first `receive` that succeeds fills the outputs. Any further one only serves the peers."""

    index = 0  # Among the calls of all ranks.
    done = False
    waits_for_experts = False  # Whether its send half does, so that the host must not wait for that.

    def begin_again(self) -> None:
        """The ranks have regrouped, and will make this call again."""

    def send(self, members: Membership) -> None:
        """Queues the send half."""

    def sent(self) -> None:
        """The send half has succeeded."""

    def receive(self, members: Membership) -> None:
        """Queues the receive half."""

    def received(self, members: Membership) -> None:
        """The receive half has succeeded."""
        self.done = True


class Barrier(Repeatable):
    def send(self, members: Membership) -> None:
        if members.in_group:
            members.backend.barrier()


class _Current(NamedTuple):
    members: Membership
    route: Route
    ranges: torch.Tensor


@dataclasses.dataclass(eq=False)
class RepeatablePlan:
    """What a route keeps of its dispatch, so that its combine works after a regrouping."""

    call: DispatchCall  # With the masked ids, and with short rows in place of the real ones.
    flags: torch.Tensor  # The masks at that time.
    memory: list[Any] = dataclasses.field(default_factory=list)  # For `sources_of`.
    ranges: torch.Tensor | None = None  # Of the rows that the caller got, once it has them.
    current: _Current | None = None

    def use(self, members: Membership, route: Route) -> None:
        self.current = _Current(members, route, members.ranges(route))

    def route_for(self, members: Membership, y: torch.Tensor) -> tuple[Route, torch.Tensor]:
        """A route of this membership, and the rows of `y` where that has them. All ranks renew it alike."""
        if self.current is None or self.current.members is not members:
            self.use(members, members.dispatch(self.call, False).result.route)
        assert self.current is not None
        assert self.ranges is not None
        if self.current.ranges is self.ranges:
            return self.current.route, y
        counts, firsts = self.current.ranges.long().unbind(2)
        rows = torch.arange(y.shape[1], device=y.device).repeat(len(y), 1)
        sources = torch.searchsorted(firsts + counts, rows, right=True).clamp_(max=counts.shape[1] - 1)
        old_rows = (rows + (self.ranges[..., 1] - firsts).gather(1, sources)).clamp_(0, y.shape[1] - 1)
        return self.current.route, y.gather(1, old_rows[..., None].expand_as(y))


def _unsent(backend: Backend, call: DispatchCall) -> PendingCall:
    """The outputs of a masked dispatch, with undefined values. No peer hears of it."""
    pending, shape = PendingCall(DispatchLaunch(backend, call, False), call), call.route.shape
    local, rows = shape.local_experts, shape.local_experts * shape.rows
    sizes = {Output.X: 0, Output.COUNTS: local * 4, Output.OVERFLOW: 4, Output.SOURCE_TOKENS: rows * 4}
    sizes[Output.SOURCE_RANGES] = local * backend.ranks * 8
    if call.quantize is not None or call.scales is not None:
        sizes[Output.SCALES] = 0
    if call.weights is not None:
        sizes[Output.WEIGHTS] = 0
    for what, size in sizes.items():
        pending.allocate(what, rows, size)
    return pending


class Dispatch(Repeatable):
    def __init__(self, call: DispatchCall, flags: torch.Tensor) -> None:
        """`call` has tensors of its own."""
        self._call = call
        self._first: PendingCall | None = None  # The attempt whose tensors the caller gets.
        self._latest: PendingCall | None = None
        rows = call.x.new_empty((len(call.x), 4), dtype=torch.float32)
        short = DispatchCall(
            call.route, rows, None, call.routing, drop=call.drop, sources=True, agreed=call.agreed
        )
        self._plan = RepeatablePlan(short, flags)

    def result(self) -> Any:
        assert self._first is not None
        self._plan.memory = self._first.memory
        return self._first.dispatched(dataclasses.replace(self._call.route, _plan=self._plan))

    def send(self, members: Membership) -> None:
        needs_outputs = self._first is None and not self.done
        if needs_outputs and not members.in_group:
            self._first, needs_outputs = _unsent(members.backend, self._call), False
        if not members.idle:
            self._latest = members.dispatch(self._call, True)
            if needs_outputs:
                self._first = self._latest

    def receive(self, members: Membership) -> None:
        if not members.idle:
            assert self._latest is not None
            self._latest.receive()

    def received(self, members: Membership) -> None:
        latest, self._latest, plan = self._latest, None, self._plan
        if not members.idle:
            assert latest is not None
            plan.use(members, latest.result.route)
        if self.done:
            return
        assert self._first is not None
        outputs, ranges = self._first.outputs, self._first.outputs[Output.SOURCE_RANGES]
        if members.idle:
            outputs[Output.COUNTS].zero_()
            outputs[Output.OVERFLOW].zero_()
            plan.ranges = ranges.zero_().view(self._call.route.shape.local_experts, -1, 2)
        else:
            assert latest is not None
            assert plan.current is not None
            plan.ranges = plan.current.ranges
            if latest is not self._first:
                ranges.copy_(plan.ranges.flatten())
                for what in _COPIED_OUTPUTS:
                    if outputs[what] is not None:
                        outputs[what].untyped_storage().copy_(latest.outputs[what].untyped_storage())
        self._call, self.done = self._call._replace(wait_ns=None), True
        self._first = None  # The outputs are the caller's to keep or free.


class Combine(Repeatable):
    def __init__(self, call: CombineCall, flags: torch.Tensor) -> None:
        """`call` has an `out`, and ids and weights of its own. With `always_copy` its rows are kept too.

        `flags` are the masks, which a failure changes in place.
        """
        self._call, self._flags = call, flags
        self._pending: PendingCall | None = None
        self._copy: torch.Tensor | None = None
        self.waits_for_experts = call.ready is not None

    def send(self, members: Membership) -> None:
        self._copy, call = None, self._call
        if members.idle:
            return
        assert call.topk_idx is not None
        route, y = call.route._plan.route_for(members, call.y)
        ids = call.topk_idx
        if call.route.replicas is not None:  # A rank may have failed since, before it sent its weights.
            ids = without_ranks(ids, call.route, self._flags)
        ids = members.ids(ids, call.route.shape.num_experts)
        attempt = call._replace(route=route, topk_idx=ids)
        if members.alone is not None:
            attempt = attempt._replace(wait_ns=None)
        if y is not call.y:  # Rows that had to be moved are a copy already.
            attempt = attempt._replace(y=y, max_tokens=0, always_copy=False)
            self._copy = call.y.clone() if call.always_copy else None
        self._pending = (members.alone or members.backend).start(attempt, True)
        if attempt.always_copy:
            self._copy = self._pending.outputs[COPY_OF_Y]

    def sent(self) -> None:
        if self._copy is not None:
            self._call = self._call._replace(y=self._copy, always_copy=False, ready=None)
            self.waits_for_experts = False

    def receive(self, members: Membership) -> None:
        if not members.idle:
            assert self._pending is not None
            self._pending.receive()
        elif self._call.out is not None:
            self._call.out.zero_()

    def received(self, members: Membership) -> None:
        self.sent()
        self._call = self._call._replace(out=None, wait_ns=None)
        self._pending = self._copy = None
        self.done = True
