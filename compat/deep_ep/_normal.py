"""The normal mode of DeepEP 1's `Buffer`."""

from typing import Any, Final

import torch

from ferry_ep._native import Output

from . import _arguments, _layout, _sizes
from ._arguments import MaybeTensor, Rows, at_least, entry
from ._config import NODE_RANKS, Config
from ._fields import Derived, Later, private
from ._handles import Handle
from ._link import Link, alive
from ._routes import Received
from ._streams import Streams
from .utils import EventHandle, EventOverlap

_KIND: Final = "Buffer.dispatch"
Dispatched = tuple[Rows, MaybeTensor, MaybeTensor, list[int] | None, tuple[Any, ...] | None, EventOverlap]


def handle_fields(
    rank: int,
    counts: torch.Tensor,
    tokens: torch.Tensor,
    in_rank: torch.Tensor,
    captured: bool,
    done: EventHandle | None,
) -> tuple[Any, ...]:
    """`counts` has the rows from each rank, and `tokens` each row's index on its rank."""
    ranks, blank = len(counts), private(counts.device)

    def prefix() -> torch.Tensor:
        return counts.cumsum(0, dtype=torch.int32)

    def matrix() -> torch.Tensor:
        return torch.nn.functional.pad(prefix()[:, None], (rank, ranks - 1 - rank))

    if ranks > NODE_RANKS:
        per_row = private(counts.device, len(tokens))  # Callers take its length for the number of rows.
        return in_rank, *[blank] * 5, Derived(prefix, captured, done), per_row, blank, blank
    return Derived(matrix, captured, done), blank, blank, Later(lambda: tokens), in_rank, blank


def _counts_from_peers(link: Link, per_expert: torch.Tensor) -> list[int]:
    link.check_host_wait()
    return link.all_to_all(per_expert.contiguous().view(link.ranks, -1)).sum(0).tolist()


def _localised(
    got: Received, weights: MaybeTensor, ids: torch.Tensor, local: range
) -> tuple[MaybeTensor, MaybeTensor]:
    """For a dispatch that was routed by the map. The ids travel as int64, as ranks may differ in the type."""
    sent = got.route.repeat(ids.long(), weights, num_sms=got.flight.call.num_sms)
    here = (sent.x >= local.start) & (sent.x < local.stop) & (got.output(Output.TOPK_IDX) >= 0)
    local_ids = (sent.x - local.start).where(here, -1).to(ids.dtype)
    return local_ids, None if sent.scales is None else sent.scales.where(here, 0)


class NormalMode:
    num_sms: int = 20
    runtime: Link | None
    _streams: Streams

    @entry
    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, MaybeTensor, torch.Tensor, torch.Tensor, EventOverlap]:
        """The tokens for each rank, each 8 ranks and each expert, and the [tokens, ranks] map. Local."""
        link, experts = alive(self.runtime), at_least("num_experts", num_experts, 1)
        link.local_experts(experts)  # Refuses a number that the ranks cannot share.
        with self._streams.scope(previous_event, async_finish, allocate_on_comm_stream) as scope:
            layout = _layout.count(link.first, _arguments.ids(topk_idx, link.device), experts, link.ranks)
            scope.keep((topk_idx,), layout)
        return *layout, scope.event

    @entry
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
        link = alive(self.runtime)
        device, sms = link.device, self._sms(link, config)
        with self._streams.scope(previous_event, async_finish, allocate_on_comm_stream) as scope:
            if handle is not None:
                route = Handle.check(handle, _KIND).route
                _arguments.leave_out("with handle", topk_idx=topk_idx, topk_weights=topk_weights)
                got = route.repeat(*_arguments.data_and_scales(x, device, route.tokens), num_sms=sms)
                scope.keep((x,), (got.rows,))
                return got.rows, None, None, None, None, scope.event

            data, scales = _arguments.data_and_scales(x, device)
            tokens = data.shape[0]
            in_rank = _arguments.typed(
                "is_token_in_rank",
                is_token_in_rank,
                device,
                (tokens, link.ranks),
                "[tokens, ranks]",
                torch.bool,
            )
            per_expert = _arguments.typed(
                "num_tokens_per_expert", num_tokens_per_expert, device, (None,), "[experts]", torch.int32
            )
            experts, alignment = per_expert.shape[0], at_least("expert_alignment", expert_alignment, 1)
            capacity = at_least("num_worst_tokens", num_worst_tokens, 0) or None
            local, wanted = link.local_experts(experts), in_rank.contiguous()
            ids = weights = None
            if topk_idx is None:
                _arguments.leave_out("without topk_idx", topk_weights=topk_weights)
            else:
                ids = _arguments.ids(topk_idx, device, tokens)
                weights = _arguments.floats("topk_weights", topk_weights, device, ids.shape, "[tokens, topk]")

            options: dict[str, Any] = {
                "scales": scales,
                "capacity": capacity,
                "sources": True,
                "num_sms": sms,
            }
            # The map decides where a token goes. The ids nearly always say the same, and one call by them
            # also gives the local ids and the counts. Only a host wait tells all ranks whether they did.
            by_ids = False
            if ids is not None and capacity is None:
                got = link.dispatch(
                    data, ids, experts, "rank", weights=weights, expected_ranks=wanted, **options
                )
                by_ids = not got.unexpected
            if by_ids:
                ids, weights, counts = got.output(Output.TOPK_IDX), got.weights, got.host_counts or []
            else:
                counts = _counts_from_peers(link, per_expert) if capacity is None else []
                got = link.dispatch(data, wanted, link.ranks, "rank", **options)
                if ids is not None:
                    ids, weights = _localised(got, weights, ids, local)
            scope.keep((x, in_rank, per_expert, topk_idx, topk_weights), (ids, weights, got.tensors()))

        sources = got.output(Output.SOURCE_COUNTS), got.output(Output.SOURCE_TOKENS)
        fields = handle_fields(link.rank, *sources, in_rank, link.capturing(), scope.event.event)
        aligned = [_sizes.align(count, alignment) for count in counts]
        return got.rows, ids, weights, aligned, Handle.make(_KIND, got.route, fields, by_ids), scope.event

    @entry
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
        link, known = alive(self.runtime), Handle.check(handle, _KIND)
        route, by_ids, sms = known.route, known.notes, self._sms(link, config)
        with self._streams.scope(previous_event, async_finish, allocate_on_comm_stream) as scope:
            y = _arguments.expert_rows("x", x, link.device, route.rows)
            biases = _arguments.biases(bias, y, route.tokens)
            shape = (route.rows, None)
            weights = _arguments.floats("topk_weights", topk_weights, link.device, shape, "[rows, topk]")
            if weights is None or (by_ids and weights.shape[1] == route.width):
                out, sums = route.combine(y, weights, biases, sum_scalars=True, num_sms=sms)
            else:
                out = route.combine(y, None, biases, num_sms=sms)[0]
                sums = route.combine(weights, num_sms=sms)[0]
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

    def _sms(self, link: Link, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise ValueError(f"config is a {type(config).__name__}; pass a deep_ep.Config, or None")
        return link.sms((config or self).num_sms)
