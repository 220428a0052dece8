"""Copies experts' weights into other ranks' spare slots, and sums the slots' gradients into the experts'.

`slot_experts` is int32 [ranks, slots] on the device: each slot's expert id, or -1. The ranks compare it.
The slots are the experts of a dispatch, and the pieces of the weights are its tokens. So neither call waits
on the host, and each is the other's gradient. No matrix may be empty.
"""

import torch

from ._autograd import placeholder_rows
from ._backend import Backend
from ._long_rows import cut_into_tokens, join_tokens
from ._requests import CombineCall, DispatchCall, PieceMapCall
from ._results import Dispatched, new_route


def copy_to_slots(
    backend: Backend, weights: torch.Tensor, slot_experts: torch.Tensor, num_sms: int = 0
) -> torch.Tensor:
    """[local experts, length] of any type gives [slots, length]. An empty slot's row is undefined."""
    got = _dispatch(backend, cut_into_tokens(weights), slot_experts, weights.shape[1], num_sms)
    return join_tokens(got.x, slot_experts.shape[1], weights.shape[1])


def add_from_slots(
    backend: Backend, slots: torch.Tensor, totals: torch.Tensor, slot_experts: torch.Tensor, num_sms: int = 0
) -> None:
    """Adds each row of [slots, length] to its expert's row of `totals`, which is [local experts, length].

    A sum starts with the expert's own row. Each rank's slots follow as one term, by ascending rank.
    """
    tokens = cut_into_tokens(totals)
    route = _dispatch(backend, placeholder_rows(tokens, 2), slot_experts, totals.shape[1], num_sms).route
    sums = tokens.flatten(0, 1)
    # Only within one node can a combine add in place.
    bias = sums.clone() if max(backend.nodes) > 0 else sums
    backend.combine(CombineCall(route, cut_into_tokens(slots), out=sums, bias=bias, num_sms=num_sms))
    if tokens.data_ptr() != totals.data_ptr():
        totals.copy_(join_tokens(tokens, *totals.shape))


def _dispatch(
    backend: Backend, tokens: torch.Tensor, slot_experts: torch.Tensor, length: int, num_sms: int
) -> Dispatched:
    experts, pieces, _ = tokens.shape
    routing, checksum = backend.map_pieces(
        PieceMapCall(slot_experts, None, 0, 0, backend.rank * experts, experts, pieces, num_sms)
    )
    call = DispatchCall(
        new_route(routing, slot_experts.numel(), slot_experts.shape[1], "masked", pieces),
        tokens.flatten(0, 1),
        routing=routing,
        checksum=checksum,
        num_sms=num_sms,
        agreed=f"the number of local experts={experts};the length of an expert={length};"
        "the checksum of the mapping from slots to experts=#",
        auxiliary=True,
    )
    return backend.dispatch(call)
