"""`Exchange.replicate`: copies experts' weights into the spare slots that a balanced dispatch gave them.

It is a dispatch whose tokens are pieces of the weights, and whose experts are the slots. So its gradient is
that of any dispatch: a combine. A rank's empty slots are its last, which lets the expert layout serve.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import torch
from torch._compile import _disable_dynamo

from . import _checks, _native
from ._autograd import public_result
from ._backend import Backend
from ._long_rows import cut_into_tokens
from ._ops import Traced, tracing
from ._requests import DispatchCall, PieceMapCall
from ._results import Replicas, Route, new_route, plan_of, was_flagged


class Moves(NamedTuple):
    """What a plan asks of this rank, as far as the host knows."""

    replicas: Replicas
    lent: torch.Tensor | None  # The local experts that have replicas. If it is None, any may.
    filled: int  # No later spare slot of this rank has an expert.
    none_anywhere: bool = False  # No rank has a replica, and all ranks' hosts know that.


def _none_anywhere(route: Route) -> bool:
    """See `Moves`. The answer is the same on all ranks."""
    assert route.replicas is not None
    if route.replicas.on_host is None or was_flagged(route):
        return False
    placed = [
        expert for slots in route.replicas.on_host.read().slot_experts for expert in slots if expert >= 0
    ]
    return len(placed) == len(set(placed))


_none_anywhere_outside_the_graph: Final = _disable_dynamo(_none_anywhere)


@dataclass(frozen=True)
class Replicator:
    backend: Backend
    traced: Traced
    device: torch.device
    rank: int
    first_expert: int
    own_experts: int
    spare_slots: int  # Of this rank.
    fewest_experts: int  # Of any rank.
    token_bytes: int  # The window holds rows of this size.

    def __call__(self, weight: Any, route: Any) -> torch.Tensor:
        self.check(weight)
        moves = self.moves(route)
        lent = weight if moves.lent is None else weight.index_select(0, moves.lent)
        return self.send(lent, moves, self.spare_slots)

    def check(self, weight: Any) -> None:
        rest = (None,) * (weight.dim() - 1) if isinstance(weight, torch.Tensor) else ()
        _checks.tensor("weight", weight, self.device, (self.own_experts, *rest), "[local experts, ...]")
        if weight.requires_grad and torch.is_grad_enabled() and weight.dtype not in _checks.SUMMABLE:
            raise ValueError(
                f"weight needs a gradient, but its dtype {weight.dtype} cannot be summed; use bfloat16, "
                "float16 or float32, or pass weight.detach()"
            )

    def moves(self, route: Any, may_wait: bool = False) -> Moves:
        """With `may_wait`, it reads the plan from the device if the host has no copy."""
        if not isinstance(route, Route) or route.replicas is None:
            raise ValueError(
                f"route is a {type(route).__name__} without a plan; pass the .route of what this exchange's "
                "dispatch returned"
            )
        replicas = route.replicas
        unknown = Moves(replicas, None, self.spare_slots)
        if torch.compiler.is_compiling():
            # After an eager dispatch the peers count on this host to know of a batch without replicas.
            if may_wait and replicas.on_host is not None and _none_anywhere_outside_the_graph(route):
                return Moves(replicas, None, 0, True)
            return unknown
        if tracing() and not may_wait:
            return unknown
        if not isinstance(plan := plan_of(route), _native.Call):
            raise ValueError("route is from a Recovery; call that Recovery's replicate")
        self.backend.native.describe_route(plan)  # It refuses another exchange's, and a void one.
        if self.backend.capturing():
            return unknown
        if self.backend.on_gpu:
            self.backend.keep_for_stream([replicas.slot_experts])
        if replicas.on_host is None and not may_wait:
            return unknown
        table = replicas.on_host.read().slot_experts if replicas.on_host else replicas.slot_experts.tolist()
        filled = sum(expert >= 0 for expert in table[self.rank]) - self.own_experts
        others = table[: self.rank] + table[self.rank + 1 :]
        elsewhere = {expert - self.first_expert for slots in others for expert in slots}
        lent = torch.tensor(sorted(elsewhere & {*range(self.own_experts)}), dtype=torch.int64, device="cpu")
        return Moves(replicas, lent.to(self.device, non_blocking=True), filled, _none_anywhere(route))

    def send(self, lent: torch.Tensor, moves: Moves, slots: int, masked: bool = False) -> torch.Tensor:
        """Collective. `lent` has the weights of `moves.lent`. Returns the first `slots` spare slots.

        `masked` chooses that layout, which needs all the spare slots, and ranks with equally many.
        """
        shape = lent.shape[1:]
        if (length := math.prod(shape)) == 0:
            return lent.new_empty((slots, *shape))
        summable = lent.dtype in _checks.SUMMABLE
        values = _checks.dense(lent) if summable else _checks.dense(lent)[..., None].view(torch.uint8)
        columns = length if summable else length * lent.element_size()
        tokens = cut_into_tokens(values.reshape(len(lent), columns), self.token_bytes)
        _, pieces, width = tokens.shape

        table, executor = moves.replicas.slot_experts, self.traced if tracing() else self.backend
        places = self.fewest_experts, self.own_experts, self.first_expert
        routing, checksum = executor.map_pieces(PieceMapCall(table, moves.lent, *places, len(lent), pieces))
        sizes = [operator.index(size) for size in shape]  # This makes the compiler fix any dynamic size.
        layout, capacity = ("masked", pieces) if masked else ("expert", slots * pieces)
        call = DispatchCall(
            new_route(routing, routing.shape[1], table.shape[1] - places[0], layout, capacity),
            tokens.flatten(0, 1),
            routing=routing,
            checksum=checksum,
            zero_unused=torch.is_grad_enabled(),
            agreed=f"the shape of an expert's weight={sizes};the dtype of weight={lent.dtype};"
            "the checksum of the spare experts in route=#",
            auxiliary=True,
        )
        if tracing():
            got = self.traced.dispatch(call)
        else:
            got = public_result(self.backend, call, self.backend.dispatch(call), torch.is_grad_enabled())
        rows: torch.Tensor = got.x.view(slots, pieces * width)[:, :columns].contiguous()
        return (rows if summable else rows.view(lent.dtype)).view(slots, *shape)
