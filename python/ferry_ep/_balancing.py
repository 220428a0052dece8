"""Turns a dispatch to experts into one to slots, for an exchange with spare ones. See docs/balancing.md."""

from dataclasses import dataclass
from typing import Any, Final

import torch

from . import _checks, _native, _ownership
from ._arguments import Arguments, Options
from ._backend import Backend
from ._host_plan import HostPlan
from ._ops import Traced, tracing
from ._replicator import Replicator
from ._requests import DispatchCall
from ._results import Replicas, Route, new_route

_FLAG: Final = DispatchCall._fields.index("flag")


def settings(num_experts: Any, spare_experts: Any, expert_bytes: Any) -> _native.Balancing | None:
    size = 0 if expert_bytes is None else _checks.at_least("expert_bytes", expert_bytes, 1)
    if spares := _checks.at_least("spare_experts", spare_experts, 0):
        return _native.Balancing(_checks.integer("num_experts", num_experts), spares, size)
    if size:
        raise ValueError(f"expert_bytes is {size}, but spare_experts is 0; pass both, or neither")
    return None


def _by_slot(weights: torch.Tensor, replicas: Replicas) -> torch.Tensor:
    """The weights of a map, with a column for each slot. A token selects one slot of an expert."""
    return weights.index_select(1, replicas.slot_experts.flatten().clamp(min=0))


@dataclass(frozen=True)
class BalancedArguments(Arguments):
    """Its `local_experts` are a rank's slots. After the checks of a new dispatch, it queues the plan.

    The call then has another routing than the caller's, so no `LaunchCache` takes it.
    """

    backend: Backend
    traced: Traced
    rank: int
    ranks: int
    own_experts: int

    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        route: Any,
        global_scale: Any,
        options: Options,
        out: Any = None,
        direct_gradient: Any = False,
    ) -> DispatchCall:
        if isinstance(route, Route) and route.replicas and route.shape.is_map and topk_weights is not None:
            shape = route.shape.tokens, self.num_experts
            _checks.weights("topk_weights", topk_weights, self.device, shape, "the routing's shape")
            topk_weights = _by_slot(topk_weights, route.replicas)
        call = Arguments.dispatch(
            self, x, topk_idx, topk_weights, route, global_scale, options, out, direct_gradient
        )
        return call if call.routing is None else self._balanced(call)

    def _balanced(self, call: DispatchCall) -> DispatchCall:
        shape, traces = call.route.shape, tracing()
        executor = self.traced if traces else self.backend
        routing, slot_experts, expert_rows = executor.balance(call, self.ranks, self.own_experts)
        on_host = HostPlan(slot_experts) if shape.rows is None and not traces else None
        replicas = Replicas(slot_experts, expert_rows, self.rank, on_host)
        route = new_route(routing, slot_experts.numel(), self.local_experts, shape.layout, shape.rows)
        route.replicas = replicas
        weights = (
            _by_slot(call.weights, replicas) if shape.is_map and call.weights is not None else call.weights
        )
        # The flag tells the peers that this rank's host will not have the plan: see `Moves.none_anywhere`.
        rest: tuple[Any, ...] = *call[4:_FLAG], on_host is None, *call[_FLAG + 1 :]
        return DispatchCall(route, call.x, weights, routing, *rest)


def parts(
    plain: Arguments, backend: Backend, traced: Traced, slots: int, hidden: int
) -> tuple[BalancedArguments, Replicator]:
    """What an exchange needs for so many slots in all."""
    rank, ranks, experts, own = backend.rank, backend.ranks, plain.num_experts, plain.local_experts
    arguments = BalancedArguments(
        plain.device, experts, slots // ranks, plain.hidden, plain.topk, backend, traced, rank, ranks, own
    )
    return arguments, Replicator(
        backend,
        traced,
        plain.device,
        rank,
        first_expert=rank * _ownership.experts_per_rank(experts, ranks),
        own_experts=own,
        spare_slots=slots // ranks - own,
        fewest_experts=len(_ownership.local_experts(experts, ranks, ranks - 1)),
        token_bytes=2 * hidden,
    )
