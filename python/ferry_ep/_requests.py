"""Checked calls. `DispatchArgs` and `CombineArgs` in the C++ API explain the fields.

python/native/arguments.hpp reads the tensors by their positions, and the custom ops take all fields in order.
"""

from typing import Final, NamedTuple

import torch

from ._native import Layout, RoutingKind
from ._results import Route

LAYOUTS: Final = {each.name.lower(): each for each in Layout}
ROUTING_KINDS: Final = {
    torch.int32: RoutingKind.INT32,
    torch.int64: RoutingKind.INT64,
    torch.bool: RoutingKind.MAP,
}


class DispatchCall(NamedTuple):
    """With a `routing`, its route comes from `new_route`. Without one, it repeats the route's dispatch."""

    route: Route
    x: torch.Tensor
    weights: torch.Tensor | None = None
    routing: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    out: torch.Tensor | None = None
    out_scales: torch.Tensor | None = None
    expected_ranks: torch.Tensor | None = None
    wait_ns: torch.Tensor | None = None
    dropped: torch.Tensor | None = None
    checksum: torch.Tensor | None = None
    align: int = 1
    quantize: str | None = None
    scale_layout: str = "row"
    zero_unused: bool = False
    num_sms: int = 0
    drop: bool = False
    counted: bool = False
    sources: bool = False
    agreed: str = ""
    flag: bool = False
    needs_overflow: bool = True  # If not, `Dispatched.overflow` may be None, which saves an allocation.
    # If not 0, the tensors may change after the send half, provided that no rank has more tokens than this.
    max_tokens: int = 0
    auxiliary: bool = False
    direct_gradient: bool = False  # For autograd: see `Exchange.dispatch`.


class CombineCall(NamedTuple):
    route: Route
    y: torch.Tensor
    weights: torch.Tensor | None = None  # One per row, or shaped like the routing if the summation is "once".
    topk_idx: torch.Tensor | None = None  # The ids of `weights`, if they may differ from the dispatch's.
    out: torch.Tensor | None = None
    ready: torch.Tensor | None = None
    scalars: torch.Tensor | None = None  # Shaped like a dispatch's weights. They return shaped like its ids.
    bias: torch.Tensor | None = None
    second_bias: torch.Tensor | None = None
    wait_ns: torch.Tensor | None = None
    ready_value: int = 1
    ready_rows: int = 0  # If not 0, each block of this many rows has a signal in `ready`.
    rank_partials: bool = False
    num_sms: int = 0
    summation: str = "by_rank"  # The name of a `Summation`, in lower case.
    sum_scalars: bool = False
    flag: bool = False
    max_tokens: int = 0  # As in a dispatch, but only `y` may change.
    always_copy: bool = False  # The send half copies `y` even if the receive half does not read it.
    quantize: str | None = None
    terms: int = 0  # If not 0, each token has this many consecutive rows of the output.


class PieceMapCall(NamedTuple):
    """`PieceMapArgs` in the C++ API explains the fields. It gives a dispatch's routing and its checksum."""

    slot_experts: torch.Tensor
    local_experts: torch.Tensor | None
    first_slot: int
    own_slots: int
    first_expert: int
    experts: int
    pieces: int
    num_sms: int = 0


Call = DispatchCall | CombineCall
Combined = tuple[torch.Tensor, torch.Tensor | None]
"""The tokens and the scalars."""
