"""What a dispatch returns. python/native/launch.cpp sets the slots of these classes by their positions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import _handles
from ._host_plan import HostPlan
from ._native import Output


class RouteShape(NamedTuple):
    layout: str
    tokens: int
    num_topk: int  # The columns of the routing, which for a map are all the experts.
    rows: Any  # In the masked layout, of each expert. It is None until a host wait has found it.
    num_experts: int
    local_experts: int
    is_map: bool
    wide_ids: bool  # Whether the ids are int64.


@dataclass(eq=False, repr=False, slots=True)
class Replicas:
    """The plan of a balanced dispatch. `BalanceOutputs` in the C++ API explains the first two fields."""

    slot_experts: torch.Tensor  # [ranks, slots of a rank]
    expert_rows: torch.Tensor
    rank: int
    on_host: HostPlan | None  # If the dispatch is eager, and has a host wait.


@dataclass(eq=False, repr=False, slots=True)
class Route:
    """Where one dispatch put its rows. It can be used any number of times."""

    # The library's call that made the route, or a handle that stands for it. It is None before the dispatch.
    _plan: Any
    shape: RouteShape
    backend: Any = None  # What was passed to `new_route`. The route keeps it alive.
    replicas: Replicas | None = None


@dataclass(eq=False, slots=True)
class Dispatched:
    """The rows that came to this rank's experts."""

    x: torch.Tensor
    """[rows, hidden], or in the masked layout [local experts, capacity, hidden]."""
    scales: torch.Tensor | None
    weights: torch.Tensor | None
    """FP32, one per row. By rank: shaped like `topk_idx`, and 0 where that is -1."""
    topk_idx: torch.Tensor | None
    """By rank only: local expert ids, or -1."""
    counts: torch.Tensor
    """int32: the unpadded rows of each local expert, and then of each spare slot."""
    overflow: torch.Tensor
    """int32: how many rows came beyond `capacity`."""
    route: Route

    @property
    def spare_experts(self) -> torch.Tensor | None:
        """int32, if the exchange has spare slots: the global id of the expert in each, or -1."""
        replicas = self.route.replicas
        if replicas is None:
            return None
        return replicas.slot_experts[replicas.rank, len(replicas.expert_rows) :].clone()


def new_route(
    routing: torch.Tensor,
    num_experts: int,
    local_experts: int,
    layout: str,
    capacity: int | None,
    backend: Any = None,
) -> Route:
    """The route that a new dispatch is asked to make. It has only a shape."""
    tokens, num_topk = routing.shape
    kind = routing.dtype is torch.bool, routing.dtype is torch.int64
    return Route(
        None, RouteShape(layout, tokens, num_topk, capacity, num_experts, local_experts, *kind), backend
    )


def plan_of(route: Route) -> Any:
    return _handles.unwrap(route._plan) if isinstance(route._plan, torch.Tensor) else route._plan


def sources_of(route: Route) -> list[Any]:
    """The counts, tokens, ranges and columns of `Dispatched::Sources` in the C++ API, as flat int32 tensors.

    The dispatch must have asked for `sources`. In the rank layout the last two are None.
    """
    plan = plan_of(route)
    memory = dict(plan.memory)
    wanted = Output.SOURCE_COUNTS, Output.SOURCE_TOKENS, Output.SOURCE_RANGES, Output.SOURCE_COLUMNS
    for what in wanted:
        if what not in memory and None in memory and (span := plan.span_in_arena(what)):
            memory[what] = memory[None][span[0] // 4 : span[1] // 4]
    return [memory.get(what) for what in wanted]


def memory_of(route: Route) -> list[torch.Tensor]:
    """The tensors that hold the route and its sources."""
    return [tensor for _, tensor in plan_of(route).memory]


def was_flagged(route: Route) -> bool:
    """After a host wait: whether any rank passed `flag`, or a routing that differs from `expected_ranks`."""
    return bool(plan_of(route).flagged)
