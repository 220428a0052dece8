"""The normal mode of DeepEP 1's `Buffer`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

import torch

from ferry_ep import Route
from ferry_ep.backend import checks, sources_of

from . import _arguments, _calls, _sizes, _terms
from ._arguments import MaybeTensor, Rows, at_least, public_call
from ._captures import Capture, current_capture
from ._connection import NODE_RANKS
from ._handles import ComputedField, Handle, LazyField, placeholder, route_field
from ._normal_routing import Batch, dispatch_batch
from ._streams import StreamBuffer
from .utils import EventHandle, EventOverlap

_KIND: Final = "Buffer.dispatch"
Dispatched = tuple[Rows, MaybeTensor, MaybeTensor, list[int] | None, tuple[Any, ...] | None, EventOverlap]


@dataclass
class Config:
    """The tuning record of this mode. Only `num_sms` has a meaning on Ferry."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    @public_call
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            at_least(name, value, 0 if name == "num_sms" else 1)

    @public_call
    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        hidden = (at_least("hidden_bytes", hidden_bytes, 1) + 1) // 2
        return _sizes.hint(at_least("num_ranks", num_ranks, 1), hidden)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        size = self.get_nvl_buffer_size_hint(hidden_bytes, num_ranks)
        return size if num_ranks > NODE_RANKS else 0


def handle_fields(
    route: Route,
    rank: int,
    counts: torch.Tensor,
    tokens: torch.Tensor,
    in_rank: torch.Tensor,
    capture: Capture | None,
    done: EventHandle | None,
) -> tuple[Any, ...]:
    """`counts` has the rows from each rank, and `tokens` each row's index on its rank."""
    ranks, blank, private = len(counts), placeholder(counts.device), route_field(route, capture, done)

    def prefix() -> torch.Tensor:
        return counts.cumsum(0, dtype=torch.int32)

    def matrix() -> torch.Tensor:
        return torch.nn.functional.pad(prefix()[:, None], (rank, ranks - 1 - rank))

    if ranks > NODE_RANKS:
        per_row = placeholder(counts.device, len(tokens))  # Callers take its length for the number of rows.
        ends = ComputedField(prefix, capture, done)
        return in_rank, blank, private, blank, blank, blank, ends, per_row, blank, blank
    # A view follows a graph's replays by itself, but an offload cannot free it.
    sources = LazyField(lambda: tokens) if capture else ComputedField(tokens.clone, None, done)
    return ComputedField(matrix, capture, done), blank, private, sources, in_rank, blank


def _sums_by_eights(
    handle: Handle, y: torch.Tensor, weights: MaybeTensor, biases: list[torch.Tensor], sms: int
) -> tuple[torch.Tensor, MaybeTensor]:
    """DeepEP rounds the sum of each 8 ranks, also where a node has more."""
    ranks, tokens = handle.route.backend.ranks, handle.route.shape.tokens
    in_rank = checks.tensor("handle[0]", handle[0], y.device, (tokens, ranks), "[tokens, ranks]", torch.bool)
    route = _terms.route_by_ranks(handle.route, in_rank, NODE_RANKS, sms)

    def total(rows: torch.Tensor, starts: list[torch.Tensor]) -> torch.Tensor:
        terms = _calls.combine(route, rows, num_sms=sms)[0]
        return _terms.add(terms, ranks // NODE_RANKS, starts).to(rows.dtype)

    return total(y, biases), None if weights is None else total(weights, [])


class NormalMode(StreamBuffer):
    num_sms: int = 20

    @public_call
    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, MaybeTensor, torch.Tensor, torch.Tensor, EventOverlap]:
        """The tokens for each rank, each 8 ranks and each expert, and the [tokens, ranks] map. Local."""
        backend, experts = self._backend, at_least("num_experts", num_experts, 1)
        _calls.experts_here(backend, experts)  # Refuses a number that the ranks cannot share.
        with self._scope(previous_event, async_finish, allocate_on_comm_stream) as scope:
            ids = _arguments.ids(topk_idx, backend.device)
            per_expert, per_rank, per_node, in_rank = backend.dispatch_layout(
                ids, experts, backend.ranks, NODE_RANKS
            )
            layout = per_rank, per_node if backend.ranks > NODE_RANKS else None, per_expert, in_rank
            scope.keep((topk_idx,), layout)
        return *layout, scope.event

    @public_call
    def dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: MaybeTensor = None,
        num_tokens_per_rdma_rank: MaybeTensor = None,
        is_token_in_rank: MaybeTensor = None,
        num_tokens_per_expert: MaybeTensor = None,
        topk_idx: MaybeTensor = None,
        topk_weights: MaybeTensor = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """Returns the rows, their local ids and weights, each expert's count, a handle and an event."""
        backend = self._backend
        device, sms = backend.device, self._sms_in(config)
        with self._scope(previous_event, async_finish, allocate_on_comm_stream) as scope:
            if handle is not None:
                route = Handle.check(handle, _KIND, backend).route
                _arguments.leave_out("with handle", topk_idx=topk_idx, topk_weights=topk_weights)
                data, scales = _arguments.data_and_scales(x, device, route.shape.tokens)
                got, _ = _calls.repeat(route, data, scales, num_sms=sms)
                scope.keep((x,), (_calls.rows_of(got),))
                return _calls.rows_of(got), None, None, None, None, scope.event

            data, scales = _arguments.data_and_scales(x, device)
            tokens, shape = data.shape[0], (data.shape[0], backend.ranks)
            in_rank = checks.tensor(
                "is_token_in_rank", is_token_in_rank, device, shape, "[tokens, ranks]", torch.bool
            )
            per_expert = checks.tensor(
                "num_tokens_per_expert", num_tokens_per_expert, device, (None,), "[experts]", torch.int32
            )
            experts, alignment = per_expert.shape[0], at_least("expert_alignment", expert_alignment, 1)
            capacity = at_least("num_worst_tokens", num_worst_tokens, 0) or None
            _calls.experts_here(backend, experts)  # Refuses a number that the ranks cannot share.
            ids = weights = None
            if topk_idx is None:
                _arguments.leave_out("without topk_idx", topk_weights=topk_weights)
            else:
                ids = _arguments.ids(topk_idx, device, tokens)
                weights = _arguments.floats("topk_weights", topk_weights, device, ids.shape, "[tokens, topk]")
            batch = Batch(data, scales, ids, weights, in_rank.contiguous(), per_expert.contiguous())
            got, counts = dispatch_batch(backend, batch, capacity, sms)
            scope.keep((x, in_rank, per_expert, topk_idx, topk_weights), _calls.tensors_of(got))

        per_rank, sources, _, _ = sources_of(got.route)
        fields = handle_fields(
            got.route,
            backend.rank,
            per_rank,
            sources,
            in_rank,
            current_capture(backend),
            scope.event.event,
        )
        handle = Handle.make(_KIND, got.route, fields)
        aligned = [_sizes.align(count, alignment) for count in counts]
        return _calls.rows_of(got), got.topk_idx, got.weights, aligned, handle, scope.event

    @public_call
    def combine(
        self,
        x: torch.Tensor,
        handle: tuple[Any, ...],
        topk_weights: MaybeTensor = None,
        bias: Rows | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, MaybeTensor, EventOverlap]:
        """Returns the plain sums of each token's rows of `x` and of `topk_weights`, and an event."""
        backend = self._backend
        known, sms = Handle.check(handle, _KIND, backend), self._sms_in(config)
        route = known.route
        with self._scope(previous_event, async_finish, allocate_on_comm_stream) as scope:
            y = _arguments.expert_rows("x", x, backend.device, route.shape.rows)
            biases = _arguments.biases(bias, y, route.shape.tokens)
            shape = (route.shape.rows, None)
            weights = _arguments.floats("topk_weights", topk_weights, backend.device, shape, "[rows, topk]")
            if self._has_large_nodes:
                out, sums = _sums_by_eights(known, y, weights, biases, sms)
                scope.keep((known[0],), ())
            elif weights is None or (not route.shape.is_map and weights.shape[1] == route.shape.num_topk):
                out, sums = _calls.combine(route, y, weights, biases, sum_scalars=True, num_sms=sms)
            else:
                out = _calls.combine(route, y, None, biases, num_sms=sms)[0]
                sums = _calls.combine(route, weights, num_sms=sms)[0]
            scope.keep((x, topk_weights, bias), (out, sums))
        return out, sums, scope.event

    def internode_dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: MaybeTensor = None,
        num_tokens_per_rdma_rank: MaybeTensor = None,
        is_token_in_rank: MaybeTensor = None,
        num_tokens_per_expert: MaybeTensor = None,
        topk_idx: MaybeTensor = None,
        topk_weights: MaybeTensor = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        num_worst_tokens: int = 0,
    ) -> Dispatched:
        """The same as `dispatch`, which serves any number of nodes."""
        layout = num_tokens_per_rank, num_tokens_per_rdma_rank, is_token_in_rank, num_tokens_per_expert
        sizes, streams = (expert_alignment, num_worst_tokens), (async_finish, allocate_on_comm_stream)
        return self.dispatch(
            x, handle, *layout, topk_idx, topk_weights, *sizes, config, previous_event, *streams
        )

    internode_combine = combine

    @cached_property
    def _has_large_nodes(self) -> bool:
        return _terms.deep_ep_cuts_nodes(self._backend.nodes, NODE_RANKS)

    def _sms_in(self, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise ValueError(f"config is a {type(config).__name__}; pass a deep_ep.Config, or None")
        return self._sms((config or self).num_sms)
