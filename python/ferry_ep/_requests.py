"""Checked calls and their outputs, as flat tuples that also serve as the arguments of custom ops."""

from typing import Final, NamedTuple, Protocol

import torch

from ._native import Layout, RoutingKind, Summation

LAYOUTS: Final = {"expert": Layout.EXPERT, "rank": Layout.RANK, "masked": Layout.MASKED}
SUMMATIONS: Final = {
    "rank": Summation.BY_RANK,
    "column": Summation.BY_COLUMN,
    "once": Summation.ONCE,
    "flat": Summation.FLAT,
}
ROUTING_KINDS: Final = {
    torch.int32: RoutingKind.INT32,
    torch.int64: RoutingKind.INT64,
    torch.bool: RoutingKind.MAP,
}


class DispatchCall(NamedTuple):
    """It has a `routing`, or else the `plan` of the route that it repeats."""

    x: torch.Tensor
    weights: torch.Tensor | None
    scales: torch.Tensor | None
    routing: torch.Tensor | None
    plan: torch.Tensor | None
    layout: str
    capacity: int | None  # Always known for a repeat.
    local_experts: int
    cells: int = 0  # By rank: the columns of the output's ids and weights.
    align: int = 1
    quantize: str | None = None
    global_scale: torch.Tensor | None = None
    scale_layout: str = "row"
    zero_unused: bool = True
    num_sms: int = 0
    num_experts: int = 0  # With a routing.
    sources: bool = False
    drop: bool = False
    counted: bool = False  # Whether a repeat also returns the ids, the counts and the overflow.
    wide_ids: bool = False  # Of a repeat: whether its route was made from int64 ids.
    agreed: str = ""  # See `DispatchArgs` in the C++ API, for this and the next.
    expected_ranks: torch.Tensor | None = None


class CombineCall(NamedTuple):
    y: torch.Tensor
    weights: torch.Tensor | None  # One per row, or shaped like the routing if the summation is "once".
    plan: torch.Tensor
    tokens: int
    scalars: torch.Tensor | None = None  # Shaped like a dispatch's weights; they return as [tokens, width].
    width: int = 0
    ready: torch.Tensor | None = None
    ready_value: int = 1
    rank_partials: bool = False
    num_sms: int = 0
    summation: str = "rank"
    sum_scalars: bool = False
    bias: torch.Tensor | None = None
    second_bias: torch.Tensor | None = None
    ready_rows: int = 0  # If not 0, each block of this many rows has a signal in `ready`.
    topk_idx: torch.Tensor | None = None  # The ids that `weights` belong to, if they may be new.
    flag: bool = False


class Outputs(NamedTuple):
    """Of a dispatch. A repeat has no plan, and only the first three unless it is counted."""

    x: torch.Tensor
    weights: torch.Tensor | None
    scales: torch.Tensor | None
    topk_idx: torch.Tensor | None
    counts: torch.Tensor | None
    overflow: torch.Tensor | None
    plan: torch.Tensor | None


Combined = tuple[torch.Tensor, torch.Tensor | None]
"""The tokens and the scalars."""


class Issuer(Protocol):
    """Queues calls. Given the handle from a send half, `dispatch` or `combine` is the receive half."""

    def send_dispatch(self, call: DispatchCall) -> torch.Tensor: ...
    def dispatch(self, call: DispatchCall, sent: torch.Tensor | None) -> Outputs: ...
    def send_combine(self, call: CombineCall) -> torch.Tensor: ...
    def combine(self, call: CombineCall, sent: torch.Tensor | None) -> Combined: ...
