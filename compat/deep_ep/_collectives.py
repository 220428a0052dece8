"""All-gather and reduce-scatter on Ferry's exchange. Each token goes to every rank, with no host wait."""

import torch

from ferry_ep import Dispatched
from ferry_ep.backend import Backend, cut_into_tokens, join_tokens, placeholder_rows

from . import _calls
from ._bytes import bytes_of


def all_gather(backend: Backend, tensor: torch.Tensor) -> torch.Tensor:
    """Gives [ranks, *shape], for any type."""
    shape, data = (backend.ranks, *tensor.shape), bytes_of(tensor)
    if len(data) == 0:
        return tensor.new_empty(shape)
    got = _send_to_all(backend, cut_into_tokens(data[None])[0], len(data), 0)
    return bytes_of(join_tokens(got.x, backend.ranks, len(data))).view(tensor.dtype).view(shape)


def reduce_scatter(backend: Backend, shards: torch.Tensor, num_sms: int) -> torch.Tensor:
    """Of each rank's [ranks, length], gives the sum of the rows for this rank, by ascending rank."""
    tokens = cut_into_tokens(shards)
    route = _send_to_all(backend, placeholder_rows(tokens[0], 1), shards[0].nbytes, num_sms).route
    sums = _calls.combine(route, tokens.flatten(0, 1), num_sms=num_sms)[0]
    return join_tokens(sums, 1, shards.shape[1])[0]


def _send_to_all(backend: Backend, tokens: torch.Tensor, size: int, num_sms: int) -> Dispatched:
    routing = tokens.new_ones((len(tokens), backend.ranks), dtype=torch.bool)
    rows, agreed = backend.ranks * len(tokens), f"the bytes of a rank's tensor={size}"
    return _calls.dispatch(
        backend, tokens, routing, backend.ranks, "rank", rows, agreed=agreed, num_sms=num_sms
    )[0]
