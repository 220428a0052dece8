"""The further calls of a `Recovery` whose exchange has spare slots."""

from collections.abc import Callable

import torch

from ._backend import Backend
from ._repeatable import Membership, Repeatable
from ._requests import DispatchCall
from ._results import Replicas, new_route


class Balance(Repeatable):
    """Plans the replicas of the dispatch that follows it. All ranks must end up with the same plan.

    The ranks make it again only if one of them has not finished it, and then none has received the dispatch.
    So each attempt replaces the plan, in the tensors that the dispatch holds. A rank that is left out before
    any attempt succeeds has no replicas.
    """

    def __init__(self, backend: Backend, call: DispatchCall) -> None:
        shape, device = call.route.shape, backend.device
        self._own, self._slots = shape.num_experts // backend.ranks, shape.local_experts
        experts = torch.arange(shape.num_experts, dtype=torch.int32, device=device).view(-1, self._own)
        table = torch.nn.functional.pad(experts, (0, self._slots - self._own), value=-1)
        self._replicas = Replicas(table, experts.new_zeros(self._own), backend.rank, None)
        self._attempt: tuple[torch.Tensor, ...] | None = None

    def by_slots(self, call: DispatchCall) -> DispatchCall:
        """The dispatch to make in place of `call`. Until an attempt succeeds, its rows go to no replica."""
        ids, shape = call.routing, call.route.shape
        assert ids is not None
        known = (ids >= 0) & (ids < shape.num_experts)
        slots = self._replicas.slot_experts.numel()
        # An id that names no expert must name no slot either.
        unknown = ids.where(ids < 0, ids.clamp(min=slots))
        self._call = call
        self._slot_ids = (ids // self._own * self._slots + ids % self._own).where(known, unknown).contiguous()
        route = new_route(self._slot_ids, slots, self._slots, shape.layout, shape.rows)
        route.replicas = self._replicas
        return call._replace(route=route, routing=self._slot_ids)

    def begin_again(self) -> None:
        self.done = False

    def send(self, members: Membership) -> None:
        backend = members.backend
        self._attempt = backend.balance(self._call, backend.ranks, self._own) if members.in_group else None

    def received(self, members: Membership) -> None:
        if self._attempt is not None:
            outputs = self._slot_ids, self._replicas.slot_experts, self._replicas.expert_rows
            with torch.inference_mode():  # They may have been made in that mode.
                for output, planned in zip(outputs, self._attempt, strict=True):
                    output.copy_(planned)
        self._attempt, self.done = None, True


class Replicate(Repeatable):
    def __init__(self, copy: Callable[[], torch.Tensor]) -> None:
        """`copy` is the whole collective call."""
        self._copy = copy
        self._attempt: torch.Tensor | None = None
        self.result: torch.Tensor | None = None  # A rank that is left out gets none.

    def send(self, members: Membership) -> None:
        self._attempt = self._copy() if members.in_group else None

    def received(self, members: Membership) -> None:
        if not self.done:
            self.result = self._attempt
        self._attempt, self.done = None, True
