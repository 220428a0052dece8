"""What a dispatch returns."""

from dataclasses import dataclass
from typing import Any

import torch

from ._outputs import has_wide_ids
from ._requests import DispatchCall


@dataclass(eq=False, repr=False)
class Route:
    """Where one dispatch put its rows. Opaque; it can be used any number of times."""

    _plan: torch.Tensor
    _layout: str
    _tokens: int
    _width: int  # The columns of the routing.
    _rows: int  # In the masked layout, of each expert.
    _cells: int
    _wide_ids: bool


@dataclass(eq=False)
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
    """int32: the unpadded rows of each local expert."""
    overflow: torch.Tensor
    """int32: how many rows came beyond `capacity`."""
    route: Route


def dispatched(call: DispatchCall, outputs: tuple[Any, ...], route: Route | None) -> Dispatched:
    """`outputs` are the call's `Outputs`, and `route` is the one that it repeats, if any."""
    x, weights, scales, topk_idx, counts, overflow, plan = outputs
    if route is None:
        assert call.routing is not None
        tokens, width = call.routing.shape
        route = Route(plan, call.layout, tokens, width, x.shape[-2], call.cells, has_wide_ids(call))
    return Dispatched(x, scales, weights, topk_idx, counts, overflow, route)
